/* The server is killed at random points under load, and no program may notice. */
#include "tests/mount/exerciser.h"

#include "client/tierfs.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/fanotify.h>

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
	/* The last server's removed files lower the budget until it has seen them let go. */
	wait_until(test_mount_counter(mount, "memory_limit_bytes") == 24 * MIB);
	test_mount_stop(mount);
}

struct churn {
	const struct test_mount *mount;
	atomic_bool stopping;
	atomic_uint creates, removals;
	atomic_int error;
};

/* The kernel holds the directory's lock for as long as each of these calls waits. */
static void *create_names(void *argument)
{
	struct churn *churn = argument;
	const char *path = in_mount(churn->mount, "d");

	while (!churn->stopping && !mkdir(path, 0755) && !rmdir(path))
		churn->creates++;
	churn->error = churn->stopping ? 0 : errno;
	return NULL;
}

/* The server invalidates the name of an open file that the library removes, under that lock. */
static void *remove_open_files(void *argument)
{
	struct churn *churn = argument;
	const char *path = in_mount(churn->mount, "f");
	struct tierfs *client;

	if (tierfs_connect(churn->mount->path, NULL, &client))
		return NULL;
	while (!churn->stopping) {
		int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);

		churn->removals += !tierfs_remove(client, &(struct tierfs_item){.key = "f"}, 1);
		if (fd >= 0)
			(void)close(fd);
	}
	tierfs_disconnect(client);
	return NULL;
}

/* In some kernels, Linux 6.1 among them, no signal ends the server's wait for that lock. */
Test(crashes, end_in_a_new_server_while_names_are_being_invalidated)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	struct churn churn = {.mount = mount};
	pthread_t threads[2];

	assert_ok(-pthread_create(&threads[0], NULL, create_names, &churn));
	assert_ok(-pthread_create(&threads[1], NULL, remove_open_files, &churn));
	for (unsigned round = 0; round < 12; round++) {
		unsigned creates = churn.creates, removals = churn.removals;

		watchdog_set(4 * WAIT_MAX);
		wait_until(churn.creates > creates + 3 || churn.error);
		assert_ok(-churn.error);
		wait_until(churn.removals > removals + 3);
		test_mount_crash_server(mount, SIGKILL);
	}
	churn.stopping = true;
	for (size_t i = 0; i < COUNT_OF(threads); i++)
		assert_ok(-pthread_join(threads[i], NULL));
	test_mount_stop(mount);
}

Test(crashes, leave_no_short_block_between_an_answered_write_and_its_release)
{
	require_root();
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	int gate = assert_sys(fanotify_init(FAN_CLASS_CONTENT | FAN_CLOEXEC, O_RDONLY));

	/* The copy of the write has to open a memory file, and waits until `gate` is closed. */
	assert_sys(fanotify_mark(gate, FAN_MARK_ADD, FAN_OPEN_PERM | FAN_EVENT_ON_CHILD, AT_FDCWD,
	                         mount->memory_dir));
	assert_ok(sample_write(in_mount(mount, "block"), 1, KIB));
	/* The kernel hands requests over in order, so the release has been read by then. */
	assert_sys(mkdir(in_mount(mount, "later"), 0755));
	test_mount_crash_server(mount, SIGKILL);
	assert_sys(close(gate));
	assert_ok(sample_verify(in_mount(mount, "block"), 1, KIB));
	test_mount_stop(mount);
}
