/* What outlives a server: open files, mappings, locks, directories, the memory tier and waits. */
#include "tests/mount/helpers.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>

#define NAMES_TO_SEEK 600

#define SIZE (3 * MIB)

static void crash(const struct test_mount *mount)
{
	uint64_t before = test_mount_counter(mount, "server_restarts");

	test_mount_crash_server(mount, SIGKILL);
	assert_equal(test_mount_counter(mount, "server_restarts"), before + 1);
}

static int open_sample(const struct test_mount *mount, const char *name, uint64_t seed)
{
	uint64_t already_open = test_mount_counter(mount, "open_files");

	assert_ok(sample_write(in_mount(mount, "%s", name), seed, SIZE));
	/* Passthrough begins only once the writer's release has arrived. */
	wait_until(test_mount_counter(mount, "open_files") == already_open);
	return opened(in_mount(mount, "%s", name), O_RDONLY);
}

static void check_open_files_outlive_a_crash(struct test_mount *mount)
{
	int locked = open_sample(mount, "locked", 1), unlinked = open_sample(mount, "unlinked", 2);
	int mapped = open_sample(mount, "mapped", 3);
	const char *view = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, mapped, 0);
	int writer = opened(in_mount(mount, "written"), O_RDWR | O_CREAT);

	assert_that(view != MAP_FAILED);
	assert_sys(close(mapped));
	assert_sys(flock(locked, LOCK_EX));
	assert_sys(unlink(in_mount(mount, "unlinked")));
	assert_ok(sample_write_at(writer, 4, 0, SIZE));
	crash(mount);
	crash(mount);

	/* This pushes out of memory whatever may leave it. */
	write_many(mount, "filler", 8, 4 * MIB);
	assert_ok(sample_verify_at(locked, 1, 0, SIZE));
	assert_ok(sample_verify(in_mount(mount, "locked"), 1, SIZE));
	assert_ok(sample_verify_at(unlinked, 2, 0, SIZE));
	assert_that(sample_matches(3, 0, view, SIZE));
	int rival = opened(in_mount(mount, "locked"), O_RDONLY);

	assert_errno(flock(rival, LOCK_EX | LOCK_NB), EWOULDBLOCK);
	assert_ok(sample_write_at(writer, 4, SIZE, SIZE));
	assert_sys(close(writer));
	assert_ok(sample_verify(in_mount(mount, "written"), 4, 2 * SIZE));
	assert_that(!close(rival) && !close(locked) && !close(unlinked) &&
	            !munmap((void *)view, SIZE));
	wait_until(!test_mount_counter(mount, "open_files"));
	wait_until(!test_mount_counter(mount, "memory_lent_bytes"));
	test_mount_stop(mount);
}

Test(keeper, open_files_outlive_a_crash)
{
	check_open_files_outlive_a_crash(mount_tierfs(.memory = "24M"));
}

Test(keeper, open_cache_files_outlive_a_crash)
{
	check_open_files_outlive_a_crash(
	        mount_tierfs(.memory = "24M", .options = WORDS("--class", "cache")));
}

Test(keeper, seekdir_finds_its_place_although_entries_have_changed)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	long places[NAMES_TO_SEEK];

	/* Long names, so that the stream's log has several parts. */
	for (unsigned i = 0; i < NAMES_TO_SEEK; i++)
		write_text(in_mount(mount, "%0250u", i), "");
	DIR *dir = opendir(mount->path);

	assert_that(dir && readdir(dir) && readdir(dir));
	for (unsigned i = 0; i < NAMES_TO_SEEK; i++) {
		places[i] = telldir(dir);
		assert_that(readdir(dir));
	}
	for (unsigned i = 0; i < NAMES_TO_SEEK; i += 2)
		assert_sys(unlink(in_mount(mount, "%0250u", i)));
	test_mount_crash_server(mount, SIGKILL);
	for (int i = NAMES_TO_SEEK - 1; i >= 0; i -= 7) {
		seekdir(dir, places[i]);
		const struct dirent *entry = readdir(dir);

		assert_that(entry);
		assert_text(entry->d_name, strf("%0250d", i | 1));
	}
	assert_sys(closedir(dir));
	test_mount_stop(mount);
}

Test(keeper, a_directory_that_is_being_emptied_lists_each_name_once)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	unsigned seen = 0;

	assert_sys(mkdir(in_mount(mount, "d"), 0755));
	write_many(mount, "d/f", 600, 1);
	DIR *dir = opendir(in_mount(mount, "d"));

	assert_that(dir);
	for (const struct dirent *entry; (entry = readdir(dir));) {
		if (entry->d_name[0] == '.')
			continue;
		assert_sys(unlinkat(dirfd(dir), entry->d_name, 0));
		if (++seen % 150 == 0)
			crash(mount);
	}
	assert_equal(seen, 600);
	assert_sys(closedir(dir));
	assert_sys(rmdir(in_mount(mount, "d")));
	test_mount_stop(mount);
}

Test(keeper, clean_files_stay_in_memory)
{
	struct test_mount *mount = mount_bucket();

	write_many(mount, "f", 8, SIZE);
	test_mount_sync(mount);
	crash(mount);
	assert_equal(test_mount_stat(mount, mount->path, "memory_bytes"), 8 * SIZE);
	verify_many(mount, "f", 8, SIZE);
	assert_equal(test_mount_counter(mount, "memory_hits"), 8);
	test_mount_stop(mount);
}

/* The kernel keeps a file open for each backing id, which would keep its pages for ever. */
Test(keeper, files_that_the_kernel_was_given_are_taken_back)
{
	struct test_mount *mount = mount_tierfs();

	write_many(mount, "f", 8, SIZE);
	wait_until(!test_mount_counter(mount, "open_files"));
	verify_many(mount, "f", 8, SIZE);
	crash(mount);
	for (unsigned i = 0; i < 8; i++)
		assert_sys(unlink(in_mount(mount, "f%u", i)));
	wait_until(!test_mount_counter(mount, "memory_used_bytes"));
	test_mount_stop(mount);
}

Test(keeper, direct_writers_carry_on)
{
	require_root();
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	bool offered = test_mount_counter(mount, "passthrough.on");

	test_mount_stop(mount);
	if (offered)
		mount->config.options = words_kept(WORDS("--class", "cache", "--direct-writes"));
	int fd = opened(in_mount(test_mount_start(mount), "f"), O_WRONLY | O_CREAT);

	assert_ok(sample_write_at(fd, 1, 0, SIZE));
	crash(mount);
	assert_ok(sample_write_at(fd, 1, SIZE, SIZE));
	test_mount_crash_server(mount, SIGKILL);
	assert_sys(close(fd));
	assert_ok(sample_verify(in_mount(mount, "f"), 1, 2 * SIZE));
	test_mount_stop(mount);
}

static int verify_cold(void *mount)
{
	return -sample_verify(in_mount(mount, "cold"), 1, SIZE);
}

/* Returns the fault that holds up every download of the file `cold`. */
static int make_cold_file(const struct test_mount *mount)
{
	assert_ok(sample_write(in_mount(mount, "cold"), 1, SIZE));
	tierctl("evict", "--to", "remote", in_mount(mount, "cold"));
	return proxy_inject(mount->config.proxy, .kind = FAULT_HOLD, .methods = "GET",
	                    .target = KEY("cold"));
}

Test(keeper, a_call_that_waits_for_the_remote_outlasts_any_number_of_crashes)
{
	struct test_mount *mount = mount_bucket();
	struct proxy *proxy = mount->config.proxy;
	int fault = make_cold_file(mount);
	struct process *reader = process_fork(verify_cold, mount, 0);

	for (unsigned round = 0, hits = 0; round < 6; round++) {
		wait_until(proxy_hits(proxy, fault) > hits);
		hits = proxy_hits(proxy, fault);
		test_mount_crash_server(mount, SIGKILL);
	}
	proxy_heal(proxy);
	assert_equal(process_wait(reader).status, 0);
	test_mount_stop(mount);
}

/* A worker that waits in the engine wakes now and then, to see if its caller has gone. */
static pid_t find_waiting_worker(pid_t server)
{
	const char *tasks = strf("/proc/%d/task", server), *names = folder_names(tasks);
	const char *const label = "\nvoluntary_ctxt_switches:";

	for (char *rest = (char *)names; *rest;) {
		long thread = strtol(rest, &rest, 10);
		const char *path = strf("%s/%ld/status", tasks, thread), *status = read_text(path);

		if (!status || !strstr(status, "Name:\tfuse\n"))
			continue;
		long before = strtol(strstr(status, label) + strlen(label), NULL, 10);

		let_pass(SECOND);
		if ((status = read_text(path)) &&
		    strtol(strstr(status, label) + strlen(label), NULL, 10) > before + 2)
			return (pid_t)thread;
	}
	return 0;
}

Test(keeper, a_call_that_brings_down_two_servers_gets_eio)
{
	struct test_mount *mount = mount_bucket();
	int fault = make_cold_file(mount);
	struct process *reader = process_fork(verify_cold, mount, 0);

	for (unsigned round = 0, hits = 0; round < 2; round++) {
		wait_until(proxy_hits(mount->config.proxy, fault) > hits);
		pid_t server = test_mount_server(mount), worker;

		wait_until((worker = find_waiting_worker(server)));
		hits = proxy_hits(mount->config.proxy, fault);
		assert_sys(tgkill(server, worker, SIGABRT));
		wait_until(test_mount_server(mount) != server);
	}
	proxy_heal(mount->config.proxy);
	assert_equal(process_wait(reader).status, EIO);
	assert_equal(verify_cold(mount), 0);
	assert_equal(test_mount_counter(mount, "server_restarts"), 2);
	test_mount_stop(mount);
}

Test(keeper, a_server_that_hangs_is_replaced)
{
	struct test_mount *mount = mount_tierfs();

	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	assert_sys(kill(test_mount_server(mount), SIGSTOP));
	assert_ok(sample_write(in_mount(mount, "g"), 2, SIZE));
	assert_ok(sample_verify(in_mount(mount, "f"), 1, SIZE));
	assert_equal(test_mount_counter(mount, "server_restarts"), 1);
	assert_contains(test_mount_log(mount), "stopped answering");
	test_mount_stop(mount);
}

Test(keeper, a_stop_that_comes_between_two_servers_is_not_lost)
{
	struct test_mount *mount = mount_tierfs();

	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	test_mount_crash_server(mount, SIGKILL);
	test_mount_stop(mount);
	assert_ok(sample_verify(in_mount(test_mount_start(mount), "f"), 1, SIZE));
	test_mount_stop(mount);
}

Test(keeper, a_later_server_can_be_unmounted)
{
	struct test_mount *mount = mount_tierfs();

	crash(mount);
	tierctl("unmount", mount->path);
	assert_equal(process_wait(mount->daemon).status, 0);
	assert_that(!is_mounted(mount->path) && !is_mounted(mount->memory_dir));
}

Test(keeper, that_is_killed_after_a_crash_leaves_what_was_closed)
{
	struct test_mount *mount = mount_tierfs();
	int unlinked = open_sample(mount, "unlinked", 1);

	assert_sys(unlink(in_mount(mount, "unlinked")));
	write_many(mount, "before", 4, SIZE);
	crash(mount);
	write_many(mount, "after", 4, SIZE);
	test_mount_kill(mount);
	(void)close(unlinked);
	verify_many(test_mount_start(mount), "before", 4, SIZE);
	verify_many(mount, "after", 4, SIZE);
	assert_that(!path_exists(in_mount(mount, "unlinked")));
	test_mount_stop(mount);
}

Test(keeper, gives_up_if_no_server_can_start)
{
	struct test_mount *mount = mount_tierfs();
	const char *catalog = strf("%s/catalog.db", mount->disk_dir);

	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	assert_sys(rename(catalog, scratch_path("catalog.db")));
	assert_sys(mkdir(catalog, 0700));
	test_mount_crash_server(mount, SIGKILL);
	assert_that(mkdir(in_mount(mount, "d"), 0755) &&
	            (errno == ECONNABORTED || errno == ENOTCONN));
	assert_contains(fails(process_wait(mount->daemon)), "run tierfs again");
	assert_sys(rmdir(catalog));
	assert_sys(rename(scratch_path("catalog.db"), catalog));
	assert_ok(sample_verify(in_mount(test_mount_start(mount), "f"), 1, SIZE));
	test_mount_stop(mount);
}

Test(keeper, a_new_server_does_not_repeat_what_only_a_first_start_must_do)
{
	const char *logs = scratch_folder("logs");
	struct test_mount *mount =
	        mount_tierfs(.options =
	                             WORDS("--set", "gone class=cache", "--set", "link class=cache",
	                                   "--access-log", strf("%s/requests", logs)));

	assert_sys(rmdir(in_mount(mount, "gone")));
	assert_sys(rmdir(in_mount(mount, "link")));
	assert_sys(symlink("elsewhere", in_mount(mount, "link")));
	remove_tree(logs);
	crash(mount);
	assert_text(folder_names(mount->path), "link");
	assert_contains(test_mount_log(mount), "logs/requests");
	test_mount_stop(mount);
}
