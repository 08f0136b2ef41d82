/* A disk tier of several drives: where the bytes go, and how each drive is known again. */
#include "tests/engine/rig.h"

#include <stdio.h>

#define LARGE (24 * MIB)

static const char *dir_of(const struct rig *rig, size_t drive)
{
	return drive ? rig->extra_dirs[drive - 1] : rig->disk_dir;
}

static uint64_t bytes_on(const struct rig *rig, size_t drive)
{
	return folder_bytes(strf("%s/data", dir_of(rig, drive)));
}

static struct rig *with_striped_file(struct rig *rig)
{
	assert_ok(rig_put(rig, "large", 1, LARGE));
	rig_fsync(rig, "large");
	for (size_t drive = 0; drive <= rig->config.extra_disks; drive++)
		assert_that(bytes_on(rig, drive) >= 2 * MIB, "drive %zu has too little", drive);
	return rig;
}

static void assert_refused(struct rig *rig, int error, const char *reason)
{
	assert_error(rig_try_start(rig), error);
	assert_contains(rig->problem.text, reason);
}

EngineTest(striping, drives_hold_more_together_than_one_can_and_each_keeps_to_its_size)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 12 * MIB, .extra_disks = 2);
	unsigned count = 0;
	int err;

	rig_put_many(rig, "small", 20, 200 * KIB);
	while (!(err = rig_put(rig, strf("f%u", count), count, 3 * MIB)))
		count++;
	assert_error(err, ENOSPC);
	assert_that(count >= 8, "only %u fit", count);
	rig_sync(rig);
	uint64_t used = gauge_of(rig, disk_used_bytes);

	rig_stop(rig);
	for (size_t drive = 0; drive < 3; drive++)
		assert_that(bytes_on(rig, drive) <= 12 * MIB + 64 * KIB);
	assert_equal(gauge_of(rig_start(rig), disk_used_bytes), used);
	rig_verify_many(rig, "small", 20, 200 * KIB);
	rig_verify_many(rig, "f", count, 3 * MIB);
}

EngineTest(striping, an_fsync_covers_every_drive)
{
	struct rig *rig = start_engine(.extra_disks = 2);

	for (unsigned round = 0; round < 4; round++) {
		assert_ok(rig_put(rig, "large", round, 12 * MIB));
		rig_fsync(rig, "large");
		for (unsigned i = 0; i < 6; i++) {
			assert_ok(rig_put(rig, strf("small%u", i), i, KIB + round));
			rig_fsync(rig, strf("small%u", i));
		}
		rig_cut_power(rig);
		assert_ok(rig_verify(rig_start(rig), "large", round, 12 * MIB));
		rig_verify_many(rig, "small", 6, KIB + round);
	}
}

EngineTest(striping, a_file_is_uploaded_checked_and_removed_on_all_its_drives)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .extra_disks = 2,
	                               .folder = scratch_folder("remote"));

	rig_sync(with_striped_file(rig));
	assert_ok(sample_verify(scratch_path("remote/large"), 1, LARGE));
	rig_evict(rig, "", TIER_DISK);
	const char *copy = folder_files(strf("%s/data", dir_of(rig, 2)))[0];
	int fd = assert_sys(open(copy, O_RDONLY | O_CLOEXEC));

	damage_file(copy, (uint64_t)assert_sys(lseek(fd, 0, SEEK_DATA)));
	assert_sys(close(fd));
	assert_ok(engine_check(rig->engine, &as_root, ENGINE_ROOT, true, &(struct report){0}));
	assert_equal(counter_of(rig, healed_files), 1);
	rig_stop(rig);
	assert_ok(rig_unlink(rig_start(rig), "large"));
	for (size_t drive = 0; drive < 3; drive++) {
		wait_until(!folder_files(strf("%s/data", dir_of(rig, drive)))[0]);
		assert_that(!folder_files(strf("%s/staging", dir_of(rig, drive)))[0]);
	}
}

EngineTest(striping, every_drive_is_swept_after_a_crash)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .extra_disks = 2);
	struct handle *file = rig_opened(rig, "f", O_RDWR | O_CREAT);

	assert_ok(rig_unlink(rig, "f"));
	assert_ok(rig_write_at(file, 1, 0, LARGE));
	rig_kill(rig);
	assert_that(bytes_on(rig, 1) && bytes_on(rig, 2));
	rig_start(rig);
	wait_until(!bytes_on(rig, 0) && !bytes_on(rig, 1) && !bytes_on(rig, 2));
}

EngineTest(striping, a_drive_is_known_by_its_identity_and_not_by_its_path)
{
	struct rig *rig = with_striped_file(start_engine(.extra_disks = 2));
	const char *first = rig->extra_dirs[0], *moved = scratch_path("moved");

	rig_stop(rig);
	assert_sys(rename(first, moved));
	assert_sys(rename(rig->extra_dirs[1], first));
	/* The third is new, and takes the path that the second had. */
	rig->extra_dirs[2] = moved;
	rig->config.extra_disks = 3;
	assert_ok(rig_verify(rig_start(rig), "large", 1, LARGE));
	assert_ok(rig_put(rig, "later", 2, LARGE));
	rig_fsync(rig, "later");
	assert_that(bytes_on(rig, 2) > 0);
}

EngineTest(striping, a_copy_a_stranger_and_a_swapped_drive_are_refused)
{
	struct rig *rig = with_striped_file(start_engine(.extra_disks = 1));
	struct rig *other = rig_create(&(struct rig_config){.extra_disks = 1});
	const char *main_dir = rig->disk_dir;

	rig_stop(rig);
	uint64_t held = bytes_on(rig, 1);

	other->extra_dirs[0] = rig->extra_dirs[0];
	assert_refused(other, EEXIST, "holds data of another disk folder");
	other->extra_dirs[0] = rig->disk_dir;
	assert_refused(other, EEXIST, "holds data of another disk folder");
	rig->disk_dir = rig->extra_dirs[0];
	assert_refused(rig, EINVAL, "is an extra drive");
	rig->disk_dir = main_dir;
	succeeds(run_program("cp", "-a", rig->extra_dirs[0], rig->extra_dirs[1]));
	rig->config.extra_disks = 2;
	assert_refused(rig, EINVAL, "one is a copy of the other");
	rig->config.extra_disks = 1;
	assert_equal(bytes_on(rig, 1), held);
	assert_ok(rig_verify(rig_start(rig), "large", 1, LARGE));
}

EngineTest(striping, a_lost_catalog_sets_every_drive_aside)
{
	struct rig *rig = with_striped_file(start_engine(.extra_disks = 1));

	rig_stop(rig);
	assert_sys(unlink(strf("%s/catalog.db", rig->disk_dir)));
	assert_text(rig_names(rig_start(rig), ""), "");
	with_striped_file(rig);
	rig_stop(rig);
	for (size_t drive = 0; drive < 2; drive++)
		assert_that(folder_bytes(dir_of(rig, drive)) >= bytes_on(rig, drive) + 2 * MIB);
	assert_contains(folder_names(dir_of(rig, 1)), "damaged-");
}

static int verify_large(struct rig *rig)
{
	return rig_verify(rig, "large", 1, LARGE);
}

static void assert_drives_do_not_wait_for_each_other(enum disk_io disk_io)
{
	struct rig *rig = start_engine(.memory = 64 * MIB, .disk_io = disk_io);

	rig_put_many(rig, "f", 4, 3 * MIB);
	rig_put_many(rig, "small", 4, KIB);
	rig_stop(rig);
	rig->config.extra_disks = 1;
	rig_evict(with_striped_file(rig_start(rig)), "", TIER_DISK);
	/* With the clock stopped, the frozen drive is never given up on. */
	fake_clock_stop();
	fail_syscall(SYSCALL_READ, .path = strf("*%s/*", strrchr(dir_of(rig, 1), '/')),
	             .freeze = true);
	struct background *reader = background_start(verify_large, rig);

	wait_until(syscall_fault_hits());
	rig_verify_many(rig, "f", 4, 3 * MIB);
	rig_verify_many(rig, "small", 4, KIB);
	assert_that(!background_done(reader));
	syscall_fault_clear();
	fake_clock_resume();
	assert_ok(background_result(reader));
}

EngineTest(striping, a_frozen_drive_holds_up_no_other)
{
	assert_drives_do_not_wait_for_each_other(DISK_IO_AUTO);
	assert_drives_do_not_wait_for_each_other(DISK_IO_THREADS);
}
