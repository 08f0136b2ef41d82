/* More callers wait for a stalled remote than the server has threads. */
#include "tests/mount/helpers.h"

#include <signal.h>
#include <stdatomic.h>

#define READERS 1100
#define COLD_FILES 40

struct crowd {
	const struct test_mount *mount;
	pthread_t threads[READERS];
	atomic_uint started, finished, failed;
};

static void *read_cold_file(void *argument)
{
	struct crowd *crowd = argument;
	unsigned number = crowd->started++ % COLD_FILES;

	crowd->failed +=
	        sample_verify(in_mount(crowd->mount, "cold/f%u", number), number, KIB) != 0;
	crowd->finished++;
	return NULL;
}

static struct crowd *start_crowd(const struct test_mount *mount)
{
	struct crowd *crowd = test_alloc(sizeof(*crowd));
	pthread_attr_t small;

	assert_sys(mkdir(in_mount(mount, "cold"), 0755));
	write_many(mount, "cold/f", COLD_FILES, KIB);
	tierctl("evict", "--to", "remote", in_mount(mount, "cold"));
	proxy_inject(mount->config.proxy, .kind = FAULT_HOLD, .methods = "GET",
	             .target = KEY("cold/"));
	crowd->mount = mount;
	assert_that(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 2 * MIB));
	for (size_t i = 0; i < READERS; i++)
		assert_ok(-pthread_create(&crowd->threads[i], &small, read_cold_file, crowd));
	wait_until(crowd->started == READERS);
	wait_until(test_mount_counter(mount, "open_files") >= 200);
	return crowd;
}

static unsigned failures_of(struct crowd *crowd)
{
	for (size_t i = 0; i < READERS; i++)
		assert_ok(-pthread_join(crowd->threads[i], NULL));
	return crowd->failed;
}

Test(crowds, keep_nobody_else_waiting_and_are_served_in_the_end)
{
	struct test_mount *mount = mount_bucket();
	struct crowd *crowd = start_crowd(mount);

	write_many(mount, "hot", 20, 100 * KIB);
	test_mount_crash_server(mount, SIGKILL);
	verify_many(mount, "hot", 20, 100 * KIB);
	assert_equal(crowd->finished, 0);
	proxy_heal(mount->config.proxy);
	assert_equal(failures_of(crowd), 0);
	test_mount_stop(mount);
}

/* If the deadline began only once a request had a thread, this would take five times as long. */
Test(crowds, all_meet_the_one_deadline)
{
	struct test_mount *mount = mount_bucket();
	struct crowd *crowd = start_crowd(mount);

	wait_until(crowd->finished);
	wait_within(15 * SECOND, crowd->finished == READERS);
	assert_equal(failures_of(crowd), READERS);
	proxy_heal(mount->config.proxy);
	test_mount_stop(mount);
}
