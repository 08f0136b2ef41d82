/* The simulated drive itself. If it lost too little, no power test could notice a missing sync. */
#include "tests/engine/rig.h"

#define SIZE (64 * KIB)
#define SEEDS 100

enum { ABSENT = 1 << 0, OLD = 1 << 1, NEW = 1 << 2, NEITHER = 1 << 3 };

static void sync_path(const char *path)
{
	int fd = assert_sys(open(path, O_RDONLY | O_CLOEXEC));

	assert_sys(fsync(fd));
	assert_sys(close(fd));
}

/* What power losses leave of a durable file with sample 1, after `change` has worked on it. */
static unsigned outcomes_of(void (*change)(int fd, const char *path))
{
	const char *folder = scratch_folder("disk"), *path = scratch_path("disk/f");
	struct drive *drive = drive_create(folder);
	unsigned outcomes = 0;

	for (uint64_t seed = 0; seed < SEEDS; seed++) {
		int fd = assert_sys(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600));

		assert_ok(sample_write_at(fd, 1, 0, SIZE));
		assert_sys(fsync(fd));
		sync_path(folder);
		change(fd, path);
		assert_sys(close(fd));
		drive_lose_power(drive, seed);
		outcomes |= !path_exists(path)              ? ABSENT
		            : !sample_verify(path, 1, SIZE) ? OLD
		            : !sample_verify(path, 2, SIZE) ? NEW
		                                            : NEITHER;
	}
	return outcomes;
}

static void overwrite(int fd, const char *path)
{
	(void)path;
	assert_ok(sample_write_at(fd, 2, 0, SIZE));
}

Test(drive, an_unsynced_write_is_kept_lost_or_torn)
{
	assert_equal(outcomes_of(overwrite), OLD | NEW | NEITHER);
}

static void overwrite_and_sync(int fd, const char *path)
{
	overwrite(fd, path);
	sync_path(path);
}

Test(drive, a_synced_write_is_kept)
{
	assert_equal(outcomes_of(overwrite_and_sync), NEW);
}

static void sync_again_after_failure(int fd, const char *path)
{
	overwrite(fd, path);
	fail_syscall(SYSCALL_SYNC, .path = "*", .error = EIO, .times = 1);
	assert_errno(fsync(fd), EIO);
	assert_sys(fsync(fd));
	assert_ok(sample_verify(path, 2, SIZE));
}

Test(drive, a_write_whose_sync_failed_is_lost_although_the_next_sync_succeeds)
{
	assert_equal(outcomes_of(sync_again_after_failure), OLD);
}

static void write_again_after_failure(int fd, const char *path)
{
	sync_again_after_failure(fd, path);
	overwrite_and_sync(fd, path);
}

Test(drive, writing_it_again_makes_it_durable)
{
	assert_equal(outcomes_of(write_again_after_failure), NEW);
}

static void punch(int fd, const char *path)
{
	(void)path;
	assert_sys(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, SIZE));
}

Test(drive, an_unsynced_hole_punch_may_be_undone)
{
	assert_equal(outcomes_of(punch), OLD | NEITHER);
}

/* The sweep of a slab punches all its free cells, most of which lie past the file's end. */
static void punch_far_past_the_end(int fd, const char *path)
{
	(void)path;
	assert_sys(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1024 * GIB));
}

Test(drive, a_hole_punch_costs_no_more_than_the_file_holds)
{
	assert_equal(outcomes_of(punch_far_past_the_end), OLD | NEITHER);
}

static void replace_without_syncing_folder(int fd, const char *path)
{
	(void)fd;
	assert_sys(unlink(path));
	assert_ok(sample_write(path, 2, SIZE));
	sync_path(path);
}

Test(drive, a_removal_and_a_creation_may_each_be_undone)
{
	assert_equal(outcomes_of(replace_without_syncing_folder), ABSENT | OLD | NEW);
}
