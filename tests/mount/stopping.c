/* What a stop does to files that are still open, and to uploads that are still due. */
#include "tests/mount/helpers.h"

#include <signal.h>

Test(stopping, drops_a_cache_file_that_is_half_written_and_keeps_the_rest)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--class", "cache", "--set", "ckpt class=keep"));
	int block = opened(in_mount(mount, "half"), O_WRONLY | O_CREAT);
	int checkpoint = opened(in_mount(mount, "ckpt/half"), O_WRONLY | O_CREAT);

	assert_ok(sample_write_at(block, 1, 0, MIB));
	assert_ok(sample_write_at(checkpoint, 2, 0, MIB));
	assert_ok(sample_write(in_mount(mount, "whole"), 3, MIB));
	test_mount_stop(mount);
	close(block);
	close(checkpoint);
	test_mount_start(mount);
	assert_errno(access(in_mount(mount, "half"), F_OK), ENOENT);
	assert_ok(sample_verify(in_mount(mount, "ckpt/half"), 2, MIB));
	assert_ok(sample_verify(in_mount(mount, "whole"), 3, MIB));
	test_mount_stop(mount);
}

#define BACKLOG "f0 f1 f2 f3"

/* For "self", this counts the sockets that any program inherits from the test. */
static unsigned sockets_of(const char *process)
{
	const char *list = run_program("ls", "-l", strf("/proc/%s/fd/", process)).out;
	unsigned count = 0;

	for (; (list = strstr(list, "socket:")); list++)
		count++;
	return count;
}

/* Starts `tierctl unmount` while uploads are held, and returns once it is draining. */
static struct process *start_held_unmount(struct test_mount *mount)
{
	int hold = proxy_inject(mount->config.proxy, .kind = FAULT_HOLD, .target = KEY("f"));

	write_many(mount, "f", 4, KIB);

	struct process *unmount = process_start(
	        &(struct command){.words = WORDS(built_program("tierctl"), "unmount", "--json",
	                                         "--timeout=60", mount->path)});

	/* It has one socket to follow the stop, and then another for the drain. */
	wait_until(sockets_of(strf("%d", unmount->pid)) == sockets_of("self") + 2);
	wait_until(proxy_hits(mount->config.proxy, hold));
	return unmount;
}

static struct test_mount *mount_with_slow_drain(void)
{
	return mount_bucket(.options = WORDS("--upload-workers", "1", "--drain-timeout", "60"));
}

static void assert_drains(struct test_mount *mount)
{
	wait_until(!is_mounted(mount->path));
	let_pass(SECOND); /* a daemon that skips its drain exits meanwhile */
	proxy_heal(mount->config.proxy);
	assert_equal(process_wait(mount->daemon).status, 0);
	assert_text(test_bucket_files(mount->config.bucket), BACKLOG);
}

Test(stopping, by_a_signal_drains_while_tierctl_unmount_is_connected)
{
	struct test_mount *mount = mount_with_slow_drain();
	struct process *unmount = start_held_unmount(mount);

	process_signal(mount->daemon, SIGTERM);
	wait_until(!is_mounted(mount->path));
	process_signal(mount->daemon, SIGTERM);
	process_signal(mount->daemon, SIGINT);
	assert_drains(mount);
	assert_equal(json_number_at(json_parsed(succeeds(process_wait(unmount))), "stopped"), true);
}

Test(stopping, by_umount_drains_while_tierctl_unmount_is_connected)
{
	struct test_mount *mount = mount_with_slow_drain();
	struct process *unmount = start_held_unmount(mount);

	succeeds(run_program("fusermount3", "-uz", mount->path));
	assert_drains(mount);
	succeeds(process_wait(unmount));
}

Test(stopping, drains_after_tierctl_unmount_was_killed)
{
	struct test_mount *mount = mount_with_slow_drain();
	struct process *unmount = start_held_unmount(mount);

	process_signal(unmount, SIGKILL);
	process_wait(unmount);
	succeeds(run_program("fusermount3", "-uz", mount->path));
	assert_drains(mount);
}

Test(stopping, uploads_a_file_that_is_closed_after_the_drain_of_a_lazy_unmount)
{
	struct test_mount *mount = mount_with_slow_drain();
	int folder = opened(mount->path, O_RDONLY | O_DIRECTORY);
	struct process *unmount = process_start(&(struct command){
	        .words = WORDS(built_program("tierctl"), "unmount", "--lazy", mount->path)});

	wait_until(!is_mounted(mount->path));
	proxy_inject(mount->config.proxy, .kind = FAULT_DROP, .target = KEY("late"), .times = 2);
	assert_ok(sample_write(strf("/proc/self/fd/%d/late", folder), 1, KIB));
	assert_sys(close(folder));
	succeeds(process_wait(unmount));
	assert_equal(process_wait(mount->daemon).status, 0);
	assert_text(test_bucket_files(mount->config.bucket), "late");
}

Test(stopping, tierctl_unmount_fails_if_the_daemon_dies_under_it)
{
	struct test_mount *mount = mount_with_slow_drain();
	struct process *unmount = start_held_unmount(mount);

	test_mount_kill(mount);
	assert_contains(fails(process_wait(unmount)), "hung up");
	assert_that(!is_mounted(mount->path));
}
