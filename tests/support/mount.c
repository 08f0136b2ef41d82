#include "tests/support/mount.h"

#include "tests/support/check.h"
#include "tests/support/janitor.h"
#include "tests/support/scratch.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/magic.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define MAX_WORDS 64

static bool root_can_mount(void)
{
	const char *folder = scratch_folder(".probe");

	return mount("probe", folder, "tmpfs", 0, "size=4k") == 0 &&
	       umount2(folder, MNT_DETACH) == 0;
}

void require_fuse(void)
{
	static bool known;

	if (known)
		return;
	int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);

	if (fd < 0)
		test_skip("cannot open /dev/fuse: %s", strerror(errno));
	close(fd);
	if (geteuid() == 0 ? !root_can_mount() : !find_program("fusermount3"))
		test_skip("cannot mount: that takes CAP_SYS_ADMIN or fusermount3");
	known = true;
}

void allow_user_mounts(void)
{
	struct stat device;

	require_root();
	require_fuse();
	const char *folder = scratch_folder(".dev"), *node = strf("%s/fuse", folder);

	if (!find_program("fusermount3"))
		test_skip("fusermount3 is not installed");
	assert_sys(stat("/dev/fuse", &device));
	if (unshare(CLONE_NEWNS))
		test_skip("cannot make a mount namespace: %s", strerror(errno));
	assert_sys(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	/* Our copies of other tests' mounts would keep those alive after they are unmounted. */
	unmount_all("/var/tmp/");
	assert_sys(mount("dev", folder, "tmpfs", 0, "size=4k"));
	assert_sys(mknod(node, S_IFCHR, device.st_rdev));
	assert_sys(chmod(node, 0666));
	assert_sys(mount(node, "/dev/fuse", NULL, MS_BIND, NULL));
}

void become_ordinary_user(void)
{
	if (geteuid() != 0)
		return;
	allow_user_mounts();
	const char *programs = scratch_folder(".programs");

	succeeds(run_program("cp", built_program("tierfs"), built_program("tierctl"), programs));
	assert_sys(setenv("TIERFS_BUILD", programs, 1));
	succeeds(run_program("chown", "-R", strf("%d:%d", NOBODY, NOBODY), scratch_root()));
	assert_sys(chdir(scratch_root()));
	assert_sys(setgroups(0, NULL));
	assert_sys(setgid(NOBODY));
	assert_sys(setuid(NOBODY));
	/* The leak checker has to trace the process. */
	assert_sys(prctl(PR_SET_DUMPABLE, 1));
}

struct test_mount *test_mount_create(const struct test_mount_config *config)
{
	static unsigned count;
	struct test_mount *mount = test_alloc(sizeof(*mount));
	const char *name = strf("node%u", count++);

	mount->config = *config;
	mount->config.options = words_kept(config->options);
	mount->config.environment = words_kept(config->environment);
	mount->path = scratch_folder(strf("%s/mnt", name));
	mount->disk_dir = config->disk_dir ? config->disk_dir : scratch_path(strf("%s/disk", name));
	if (config->user) {
		require_root();
		assert_sys(chown(scratch_path(name), config->user, config->user));
		assert_sys(chown(mount->path, config->user, config->user));
	}
	return mount;
}

static void launch(struct test_mount *mount)
{
	const struct test_mount_config *config = &mount->config;
	const char *words[MAX_WORDS] = {config->program ? config->program : built_program("tierfs"),
	                                mount->path,
	                                "-f",
	                                "--disk-dir",
	                                mount->disk_dir,
	                                "--disk-size",
	                                config->disk_size ? config->disk_size : "256M"};
	size_t count = 0;

	require_fuse();
	while (words[count])
		count++;
	if (!config->memory || strcmp(config->memory, DAEMONS_DEFAULT) != 0) {
		words[count++] = "--memory";
		words[count++] = config->memory ? config->memory : "64M";
	}
	if (config->bucket) {
		words[count++] = "--remote";
		words[count++] = config->bucket->url;
		words[count++] = "--endpoint";
		words[count++] =
		        config->proxy ? proxy_endpoint(config->proxy) : config->bucket->endpoint;
	}
	for (const char *const *option = config->options; option && *option; option++) {
		assert_that(count < MAX_WORDS - 1);
		words[count++] = *option;
	}
	mount->daemon = process_start(&(struct command){
	        .words = words, .environment = config->environment, .user = config->user});
	show_on_failure(mount->daemon->err_path);
}

static struct outcome ask(const struct test_mount *mount, const char *const *words)
{
	return run_command(&(struct command){.words = words, .user = mount->config.user});
}

/* A user's mount is closed to everyone else, root included, so the user has to ask. */
static bool answers(const struct test_mount *mount)
{
	struct statfs status;

	if (mount->config.user)
		return is_mounted(mount->path) &&
		       ask(mount, WORDS("stat", "-f", mount->path)).status == 0 &&
		       is_mounted(mount->path);
	return statfs(mount->path, &status) == 0 && status.f_type == FUSE_SUPER_MAGIC;
}

static json_t *status_of(const struct test_mount *mount)
{
	return json_parsed(succeeds(
	        ask(mount, WORDS(built_program("tierctl"), "status", "--json", mount->path))));
}

/* Without root the memory tier lies outside the test's folder, and would outlive a kill. */
static void find_memory_tier(struct test_mount *mount)
{
	/* Asking for the status waits until the keeper could replace a server that crashes. */
	json_t *status = status_of(mount);

	mount->memory_dir = strf("%s/memory", mount->disk_dir);
	if (is_mounted(mount->memory_dir))
		return;
	const char *folder = json_string_value(json_find(status, "memory_dir"));

	assert_that(folder && strstr(folder, "tierfs"), "status gives no memory_dir of its own");
	mount->memory_dir = folder;
	janitor_add_folder(test_janitor(), folder);
}

struct test_mount *test_mount_start(struct test_mount *mount)
{
	launch(mount);
	wait_until(!process_running(mount->daemon) || answers(mount));
	assert_that(process_running(mount->daemon), "the daemon exited with %d",
	            process_wait(mount->daemon).status);
	find_memory_tier(mount);
	return mount;
}

struct test_mount *test_mount_await_listing(struct test_mount *mount)
{
	wait_until(test_mount_counter(mount, "indexed"));
	return mount;
}

const char *test_mount_refused(struct test_mount *mount)
{
	launch(mount);
	wait_until(!process_running(mount->daemon));
	assert_that(!is_mounted(mount->path));
	return fails(process_wait(mount->daemon));
}

void test_mount_stop(struct test_mount *mount)
{
	process_signal(mount->daemon, SIGTERM);
	assert_equal(process_wait(mount->daemon).status, 0);
	assert_that(!is_mounted(mount->path));
	assert_that(!is_mounted(mount->memory_dir));
}

pid_t test_mount_server(const struct test_mount *mount)
{
	char path[64], children[64];

	text_format(path, sizeof(path), "/proc/%d/task/%d/children", mount->daemon->pid,
	            mount->daemon->pid);
	return io_read_text(AT_FDCWD, path, children, sizeof(children))
	               ? 0
	               : (pid_t)strtol(children, NULL, 10);
}

/* The letter that ps shows for it, or X once it is gone. */
static char state_of(pid_t pid)
{
	char path[64], stat[1024];

	text_format(path, sizeof(path), "/proc/%d/stat", pid);
	return io_read_text(AT_FDCWD, path, stat, sizeof(stat)) || !strrchr(stat, ')')
	               ? 'X'
	               : strrchr(stat, ')')[2];
}

static int count_running_thread(void *context, int folder, const char *name)
{
	(void)context, (void)folder;
	return !strchr("TZX", state_of((pid_t)strtol(name, NULL, 10)));
}

/* Whether no thread of the process runs any more, as it is stopped or dead. */
static bool is_still(pid_t pid)
{
	char path[64];

	text_format(path, sizeof(path), "/proc/%d/task", pid);
	return io_each_entry(AT_FDCWD, path, count_running_thread, NULL) <= 0;
}

void test_mount_freeze(const struct test_mount *mount)
{
	pid_t server = test_mount_server(mount);

	assert_that(server);
	process_signal(mount->daemon, SIGSTOP);
	assert_sys(kill(server, SIGSTOP));
	wait_until(is_still(server));
}

void test_mount_thaw(const struct test_mount *mount)
{
	pid_t server = test_mount_server(mount);

	assert_that(server);
	assert_sys(kill(server, SIGCONT));
	process_signal(mount->daemon, SIGCONT);
}

void test_mount_crash_server(const struct test_mount *mount, int signal)
{
	pid_t server;

	wait_until((server = test_mount_server(mount)));
	assert_sys(kill(server, signal));
	wait_until(test_mount_server(mount) != server);
}

void test_mount_kill(struct test_mount *mount)
{
	pid_t server = test_mount_server(mount);

	process_signal(mount->daemon, SIGKILL);
	assert_equal(process_wait(mount->daemon).status, 128 + SIGKILL);
	wait_until(!server || (strchr("ZX", state_of(server)) && is_still(server)));
}

void test_mount_lose_memory(struct test_mount *mount)
{
	test_mount_kill(mount);
	remove_tree(mount->memory_dir);
}

const char *in_mount(const struct test_mount *mount, const char *format, ...)
{
	char name[PATH_MAX];
	va_list arguments;

	va_start(arguments, format);
	int length = vsnprintf(name, sizeof(name), format, arguments);

	va_end(arguments);
	assert_that(length >= 0 && (size_t)length < sizeof(name));
	return strf("%s/%s", mount->path, name);
}

const char *test_mount_log(const struct test_mount *mount)
{
	return read_text(mount->daemon->err_path);
}

void test_mount_sync(const struct test_mount *mount)
{
	succeeds(ask(mount,
	             WORDS(built_program("tierctl"), "sync", "--timeout", "60", mount->path)));
}

uint64_t test_mount_counter(const struct test_mount *mount, const char *name)
{
	return json_number_at(status_of(mount), name);
}

uint64_t test_mount_stat(const struct test_mount *mount, const char *path, const char *name)
{
	struct outcome outcome =
	        ask(mount, WORDS(built_program("tierctl"), "stat", "--json", path));

	return json_number_at(json_parsed(succeeds(outcome)), name);
}

json_t *json_parsed(const char *text)
{
	json_t **kept = test_alloc(sizeof(void *));
	json_error_t error;

	*kept = json_loads(text, 0, &error);
	assert_that(*kept, "%s in: %.2000s", error.text, text);
	return *kept;
}

/* Breadth first. */
static json_t *find_member(json_t *root, const char *name)
{
	json_t *queue[1024] = {root}, *found = NULL;

	for (size_t next = 0, end = 1; !found && next < end; next++) {
		const char *key;
		json_t *value;

		found = json_object_get(queue[next], name);
		json_object_foreach(queue[next], key,
		                    value) if (json_is_object(value) && end < COUNT_OF(queue))
		        queue[end++] = value;
	}
	return found;
}

json_t *json_find(json_t *root, const char *name)
{
	while (root && *name) {
		size_t length = strcspn(name, ".");

		root = find_member(root, strf("%.*s", (int)length, name));
		name += length + (name[length] == '.');
	}
	return root;
}

uint64_t json_number_at(json_t *root, const char *name)
{
	const json_t *value = json_find(root, name);

	assert_that(json_is_number(value) || json_is_boolean(value), "no number is called %s",
	            name);
	return json_is_boolean(value) ? json_is_true(value) : (uint64_t)json_number_value(value);
}
