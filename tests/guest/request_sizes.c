/*
 * The size of the kernel's requests follows fs.fuse.max_pages_limit. These tests set that, so they
 * run only where TIERFS_TEST_OWN_SYSCTLS says that the machine is theirs, and one at a time.
 */
#include "tests/support/support.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define FILE_SIZE (6 * MIB)
#define WRITERS 3

/* So that the daemon sees the reads too. */
#define NO_PASSTHROUGH "--passthrough", "off"

static void allow_requests_of(uint64_t size)
{
	require_root();
	if (!getenv("TIERFS_TEST_OWN_SYSCTLS"))
		test_skip("it sets a sysctl, so only `make check-large-requests` runs it");
	watchdog_set(300 * SECOND);
	write_text("/proc/sys/fs/fuse/max_pages_limit", strf("%d", (int)size / getpagesize()));
}

/* Writes a sample with one call, and reads it with one. 0 or -errno. Safe on any thread. */
static int round_trip(const char *path, uint64_t seed)
{
	/* A buffer that begins within a page would make the first request shorter. */
	char *buffer = aligned_alloc(MIB, FILE_SIZE);

	if (!buffer)
		return -ENOMEM;
	int fd = open(path, O_RDWR | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0644);
	int err = fd < 0 ? -errno : 0;

	if (!err) {
		sample_fill(seed, 0, buffer, FILE_SIZE);
		if (write(fd, buffer, FILE_SIZE) != FILE_SIZE)
			err = -EIO;
		memset(buffer, 0, FILE_SIZE);
	}
	if (!err &&
	    (pread(fd, buffer, FILE_SIZE, 0) != FILE_SIZE || lseek(fd, 0, SEEK_END) != FILE_SIZE ||
	     !sample_matches(seed, 0, buffer, FILE_SIZE)))
		err = -EILSEQ;
	if (fd >= 0 && close(fd) && !err)
		err = -errno;
	free(buffer);
	return err;
}

static uint64_t answered(const struct test_mount *mount, const char *op)
{
	return test_mount_counter(mount, strf("requests.%s.count", op));
}

/* Checks both what the status says and what the kernel sends. */
static void assert_requests_of(const struct test_mount *mount, uint64_t size)
{
	assert_equal(test_mount_counter(mount, "max_request_bytes"), size);
	assert_equal(answered(mount, "write") + answered(mount, "read"), 0);
	assert_ok(round_trip(in_mount(mount, "counted"), 1));
	/* A request is counted after its reply. */
	wait_until(answered(mount, "write") == FILE_SIZE / size);
	wait_until(answered(mount, "read") == FILE_SIZE / size);
}

Test(request_sizes, follow_the_limit_up_to_2_mib)
{
	static const uint64_t limits[] = {128 * KIB, MIB, 1536 * KIB, 2 * MIB, 16 * MIB};

	for (size_t i = 0; i < COUNT_OF(limits); i++) {
		allow_requests_of(limits[i]);
		struct test_mount *mount = mount_tierfs(.options = WORDS(NO_PASSTHROUGH));

		assert_requests_of(mount, min_u64(limits[i], 2 * MIB));
		test_mount_stop(mount);
	}
}

static void assert_size_outlasts_limit(uint64_t at_mount, uint64_t later)
{
	allow_requests_of(at_mount);
	struct test_mount *mount = mount_tierfs(.options = WORDS(NO_PASSTHROUGH));

	allow_requests_of(later);
	test_mount_crash_server(mount, SIGKILL);
	assert_requests_of(mount, at_mount);
	succeeds(run_tierctl("restart", mount->path));
	assert_requests_of(mount, at_mount);
	test_mount_stop(mount);
}

Test(request_sizes, stay_as_they_were_at_the_mount)
{
	assert_size_outlasts_limit(2 * MIB, MIB);
	assert_size_outlasts_limit(MIB, 2 * MIB);
}

struct writer {
	const char *path;
	pthread_t thread;
	atomic_uint trips;
	atomic_int error;
	atomic_bool stopping;
};

static void *make_trips(void *argument)
{
	struct writer *writer = argument;

	while (!writer->stopping && !writer->error) {
		writer->error = round_trip(writer->path, (uintptr_t)writer + writer->trips);
		writer->trips++;
	}
	return NULL;
}

static void await_trip(const struct writer *writer)
{
	unsigned trips = writer->trips;

	wait_until(writer->trips > trips || writer->error);
	assert_ok(writer->error);
}

/* Several writers fill several slots, which the next server finds only if it knows their size. */
Test(request_sizes, of_2_mib_outlast_kills_and_restarts)
{
	allow_requests_of(2 * MIB);
	struct test_mount *mount = mount_tierfs(.options = WORDS(NO_PASSTHROUGH));
	struct writer writers[WRITERS] = {0};
	uint64_t random = test_seed();

	assert_requests_of(mount, 2 * MIB);
	for (size_t i = 0; i < WRITERS; i++) {
		writers[i].path = in_mount(mount, "f%zu", i);
		assert_ok(-pthread_create(&writers[i].thread, NULL, make_trips, &writers[i]));
	}
	for (unsigned round = 0; round < 16; round++) {
		await_trip(&writers[round % WRITERS]);
		let_pass((int64_t)random_below(&random, 200) * MILLISECOND);
		if (round % 4 == 3)
			succeeds(run_tierctl("restart", mount->path));
		else
			test_mount_crash_server(mount, SIGKILL);
	}
	for (size_t i = 0; i < WRITERS; i++) {
		await_trip(&writers[i]);
		writers[i].stopping = true;
		assert_ok(-pthread_join(writers[i].thread, NULL));
		assert_ok(writers[i].error);
	}
	succeeds(run_tierctl("check", mount->path));
	test_mount_stop(mount);
}
