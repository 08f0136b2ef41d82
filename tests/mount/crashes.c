/* The server is killed at random points under load, and no program may notice. */
#include "tests/mount/exerciser.h"

#include <signal.h>

#define FOLDERS "--set", "keep class=keep", "--set", "cache class=cache"

static void kill_under_load(struct test_mount *mount)
{
	uint64_t random = test_seed();
	struct load *load = load_start(mount, random_next(&random));
	unsigned kills = soaking() ? 1000 : 20;

	for (unsigned round = 0; round < kills; round++) {
		watchdog_set(4 * WAIT_MAX);
		/* Some kills hit a server that is starting, and some come after write-backs begin.
		 */
		if (round % 4)
			load_await_progress(load);
		let_pass((int64_t)random_below(&random, round % 20 == 7 ? 2500000 : 80000) *
		         MICROSECOND);
		test_mount_crash_server(mount, SIGKILL);
	}
	load_await_progress(load);
	uint64_t steps = load_finish(load);

	printf("%u kills in %llu steps\n", kills, (unsigned long long)steps);
	/* A server that is killed for its hang or crashes by itself would hide a fault. */
	assert_that(!strstr(test_mount_log(mount), "stopped answering") &&
	            !strstr(test_mount_log(mount), "Abort"));
	wait_until(!test_mount_counter(mount, "open_files"));
	wait_until(!test_mount_counter(mount, "memory_lent_bytes"));
	test_mount_sync(mount);
	tierctl("check", mount->path);
	test_mount_stop(mount);
}

Test(crashes, go_unnoticed_with_a_bucket_and_little_memory)
{
	kill_under_load(mount_bucket(.memory = "32M", .options = WORDS(FOLDERS)));
}

Test(crashes, go_unnoticed_without_passthrough)
{
	kill_under_load(
	        mount_tierfs(.memory = "16M", .options = WORDS(FOLDERS, "--passthrough", "off")));
}

Test(crashes, go_unnoticed_by_an_ordinary_user)
{
	become_ordinary_user();
	kill_under_load(mount_tierfs(.options = WORDS(FOLDERS)));
}

Test(crashes, and_restarts_go_unnoticed_while_memory_is_resized)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS(FOLDERS));
	struct load *load = load_start(mount, test_seed());

	for (unsigned round = 0; round < (soaking() ? 200 : 6); round++) {
		watchdog_set(4 * WAIT_MAX);
		load_await_progress(load);
		tierctl("restart", mount->path, "--memory", round % 2 ? "24M" : "128M");
	}
	load_finish(load);
	assert_equal(test_mount_counter(mount, "memory_limit_bytes"), 24 * MIB);
	test_mount_stop(mount);
}
