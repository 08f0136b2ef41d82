/* Replacing the server on purpose: with other options, another program, or another keeper. */
#include "tests/mount/exerciser.h"

#include <signal.h>

#define SIZE (3 * MIB)

static uint64_t memory_limit_of(const struct test_mount *mount)
{
	return test_mount_counter(mount, "memory_limit_bytes");
}

static const char *refused_restart(const struct test_mount *mount, const char *option,
                                   const char *value)
{
	return fails(run_tierctl("restart", mount->path, option, value));
}

Test(restart, reads_the_configuration_again_and_a_crash_does_not)
{
	const char *config = scratch_path("tierfs.conf");

	write_text(config, "memory = 32M\n");
	struct test_mount *mount =
	        mount_tierfs(.memory = DAEMONS_DEFAULT, .options = WORDS("--config", config));

	write_text(config, "memory = half of it\n");
	test_mount_crash_server(mount, SIGKILL);
	assert_equal(memory_limit_of(mount), 32 * MIB);
	assert_contains(fails(run_tierctl("restart", mount->path)), "tierfs.conf:1");
	write_text(config, "memory = 48M\n");
	tierctl("restart", mount->path);
	assert_equal(memory_limit_of(mount), 48 * MIB);
	test_mount_stop(mount);
}

Test(restart, keeps_its_changes_through_crashes_and_other_restarts)
{
	struct test_mount *mount = mount_tierfs();
	const char *folder = scratch_folder("elsewhere");

	succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierctl"), "restart", mount->path, "--memory=40M",
	                       "--set", "kv class=cache", "--access-log", "requests"),
	        .folder = folder}));
	test_mount_crash_server(mount, SIGKILL);
	tierctl("restart", mount->path, "--upload-workers", "3");
	assert_equal(memory_limit_of(mount), 40 * MIB);
	assert_equal(test_mount_counter(mount, "upload_workers"), 3);
	assert_contains(tierctl("set", in_mount(mount, "kv")), "cache");
	assert_sys(mkdir(in_mount(mount, "logged"), 0755));
	wait_until(strstr(read_text(strf("%s/requests", folder)), "logged"));
	test_mount_stop(mount);
}

Test(restart, refuses_what_cannot_change_and_leaves_the_server_alone)
{
	struct test_mount *mount = mount_tierfs();

	assert_contains(refused_restart(mount, "--disk-dir", scratch_folder("other")),
	                "--disk-dir");
	assert_contains(refused_restart(mount, "--memory-dir", "/dev/shm"), "--memory-dir");
	assert_contains(refused_restart(mount, "--passthrough", "off"), "--passthrough");
	assert_contains(refused_restart(mount, "--memroy", "1G"), "did you mean --memory");
	assert_contains(refused_restart(mount, "--log-file", in_mount(mount, "log")), "hidden");
	assert_equal(test_mount_counter(mount, "server_restarts"), 0);
	test_mount_stop(mount);
}

Test(restart, goes_back_to_the_old_settings_if_it_fails_late)
{
	struct test_mount *mount = mount_tierfs();
	int fd = opened(in_mount(mount, "f"), O_RDWR | O_CREAT);

	assert_ok(sample_write_at(fd, 1, 0, SIZE));
	assert_contains(refused_restart(mount, "--set", "f class=cache"), "--set");
	assert_equal(test_mount_counter(mount, "server_restarts"), 1);
	assert_ok(sample_write_at(fd, 1, SIZE, SIZE));
	assert_sys(close(fd));
	tierctl("restart", mount->path);
	assert_ok(sample_verify(in_mount(mount, "f"), 1, 2 * SIZE));
	test_mount_stop(mount);
}

static ino_t program_of(const struct test_mount *mount)
{
	struct stat program;

	assert_sys(
	        stat(strf("/proc/%d/exe", (int)test_mount_counter(mount, "server_pid")), &program));
	return program.st_ino;
}

static ino_t install(const char *program, const char *path)
{
	succeeds(run_program("cp", program, scratch_path("new")));
	assert_sys(rename(scratch_path("new"), path));
	return stat_of(path).st_ino;
}

Test(restart, runs_the_installed_program_and_a_crash_runs_the_same_again)
{
	struct test_mount *mount = test_mount_create(&(struct test_mount_config){0});
	const char *installed = mount->config.program = scratch_path("tierfs");
	ino_t first = install(built_program("tierfs"), installed);

	assert_ok(sample_write(in_mount(test_mount_start(mount), "f"), 1, SIZE));
	install(find_program("false"), installed);
	assert_contains(fails(run_tierctl("restart", mount->path)), "exited with status 1");
	test_mount_crash_server(mount, SIGKILL);
	assert_equal(program_of(mount), first);

	ino_t second = install(built_program("tierfs"), installed);

	tierctl("restart", mount->path);
	assert_equal(program_of(mount), second);
	test_mount_crash_server(mount, SIGKILL);
	assert_equal(program_of(mount), second);
	assert_ok(sample_verify(in_mount(mount, "f"), 1, SIZE));
	test_mount_stop(mount);
}

Test(restart, is_for_root_and_whoever_mounted)
{
	require_root();
	struct test_mount *mount = mount_tierfs();

	assert_contains(fails(run_command(&(struct command){
	                        .words = WORDS(built_program("tierctl"), "restart", mount->path),
	                        .user = NOBODY})),
	                "only root");
	test_mount_stop(mount);
}

/* Starts a keeper as a new container would, with mount and PID namespaces of its own. */
static struct process *start_successor(const struct test_mount *mount, const char *option)
{
	return process_start(&(struct command){
	        .words = WORDS("unshare", "--mount", "--pid", "--kill-child", "--mount-proc",
	                       built_program("tierfs"), "-f", "--take-over", mount->path,
	                       "--disk-dir", mount->disk_dir, "--disk-size", "256M", "--memory",
	                       "48M", option)});
}

Test(take_over, from_other_namespaces_goes_unnoticed)
{
	require_root();
	struct test_mount *mount = mount_tierfs(.options = WORDS("--set", "keep class=keep",
	                                                         "--set", "cache class=cache"));
	struct load *load = load_start(mount, test_seed());

	load_await_progress(load);
	struct process *second = start_successor(mount, "--linger");

	show_on_failure(second->err_path);
	succeeds(process_wait(mount->daemon));
	load_await_progress(load);
	/* The last server's removed files lower the budget until the load has let go of them. */
	wait_until(memory_limit_of(mount) == 48 * MIB);
	assert_equal(test_mount_counter(mount, "pid"), 1);
	tierctl("restart", mount->path);
	load_await_progress(load);

	/* The mount comes back to this namespace, and then the second one goes altogether. */
	mount->config.options = WORDS("--take-over");
	test_mount_start(mount);
	wait_until(strstr(read_text(second->err_path), "has taken the mount over"));
	assert_that(process_running(second));
	process_signal(second, SIGKILL);
	process_wait(second);
	test_mount_crash_server(mount, SIGKILL);
	load_await_progress(load);
	load_finish(load);
	assert_equal(test_mount_counter(mount, "server_restarts"), 4);
	test_mount_stop(mount);
}

Test(take_over, that_fails_leaves_the_running_keeper_serving)
{
	require_root();
	struct test_mount *mount = mount_tierfs();
	int fd = opened(in_mount(mount, "f"), O_RDWR | O_CREAT);

	assert_ok(sample_write_at(fd, 1, 0, SIZE));
	assert_contains(fails(process_wait(start_successor(mount, "--passthrough=off"))),
	                "--passthrough cannot change");
	assert_equal(test_mount_counter(mount, "server_restarts"), 0);
	assert_contains(fails(process_wait(start_successor(mount, "--set=f class=cache"))),
	                "--set");
	assert_ok(sample_verify_at(fd, 1, 0, SIZE));
	assert_equal(test_mount_counter(mount, "pid"), mount->daemon->pid);
	assert_sys(close(fd));
	test_mount_stop(mount);
}

Test(take_over, with_no_keeper_running_is_an_ordinary_start)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--take-over"));

	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	test_mount_kill(mount);
	assert_ok(sample_verify(in_mount(test_mount_start(mount), "f"), 1, SIZE));
	test_mount_stop(mount);
}

Test(take_over, by_a_server_that_hangs_leaves_the_running_keeper_serving)
{
	struct test_mount *mount = mount_tierfs();
	struct test_mount successor = *mount;
	const char *pipe = scratch_path("pipe"), *catalog = strf("%s/catalog.db", mount->disk_dir);
	pid_t old = test_mount_server(mount), next;

	/* The new server blocks as it opens this in place of the catalog, after the old has gone.
	 */
	assert_sys(mkfifo(pipe, 0600));
	assert_sys(renameat2(AT_FDCWD, pipe, AT_FDCWD, catalog, RENAME_EXCHANGE));
	successor.daemon = process_start(&(struct command){
	        .words = WORDS(built_program("tierfs"), "-f", "--take-over", mount->path,
	                       "--disk-dir", mount->disk_dir, "--memory", "48M")});
	wait_until(test_mount_server(mount) != old && (next = test_mount_server(&successor)));
	assert_sys(kill(next, SIGSTOP));
	assert_sys(renameat2(AT_FDCWD, pipe, AT_FDCWD, catalog, RENAME_EXCHANGE));
	assert_contains(fails(process_wait(successor.daemon)), "stopped answering");
	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	assert_equal(test_mount_counter(mount, "pid"), mount->daemon->pid);
	test_mount_stop(mount);
}
