/* Drives of one tier that have been restored from backups of different times. */
#include "tests/engine/rig.h"

#include <stdio.h>

#define LARGE (12 * MIB)
#define SMALL (20 * KIB)
#define FILES 8

static void put_files(struct rig *rig, const char *prefix, uint64_t seed)
{
	assert_ok(rig_put(rig, prefix, seed, LARGE));
	for (unsigned i = 0; i < FILES; i++) {
		assert_ok(rig_put(rig, strf("%s%u", prefix, i), seed + i, SMALL));
		rig_evict(rig, "", TIER_DISK);
	}
	rig_sync(rig);
}

static void verify_files(struct rig *rig, const char *prefix, uint64_t seed)
{
	assert_ok(rig_verify(rig, prefix, seed, LARGE));
	for (unsigned i = 0; i < FILES; i++)
		assert_ok(rig_verify(rig, strf("%s%u", prefix, i), seed + i, SMALL));
}

static void back_up(const char *dir)
{
	succeeds(run_program("cp", "-a", dir, strf("%s.other", dir)));
}

/* Lets the folder and its backup change places. */
static void swap_with_backup(const char *dir)
{
	assert_sys(rename(dir, scratch_path("between")));
	assert_sys(rename(strf("%s.other", dir), dir));
	assert_sys(rename(scratch_path("between"), strf("%s.other", dir)));
}

static const char *extra_failure(struct rig *rig)
{
	return rig_status(rig).drives[1].failure;
}

/* Both folders have a backup with the "old" files, and have since been given the "new" ones. */
static struct rig *with_backups(void (*end)(struct rig *rig))
{
	struct rig *rig = start_engine(.extra_disks = 1);

	put_files(rig, "old", 100);
	rig_stop(rig);
	back_up(rig->disk_dir);
	back_up(rig->extra_dirs[0]);
	put_files(rig_start(rig), "new", 200);
	end(rig);
	return rig;
}

static void assert_mix_is_harmless(struct rig *rig, const char *restored)
{
	swap_with_backup(restored);
	assert_that(extra_failure(rig_start(rig)), "a drive of another time is in use");
	assert_contains(extra_failure(rig), "backup");
	put_files(rig, "stray", 300);
	rig_stop(rig);
	swap_with_backup(restored);
	assert_that(!extra_failure(rig_start(rig)));
	verify_files(rig, "old", 100);
	verify_files(rig, "new", 200);
}

EngineTest(backups, an_old_catalog_does_not_touch_a_newer_drive)
{
	struct rig *rig = with_backups(rig_cut_power);

	assert_mix_is_harmless(rig, rig->disk_dir);
}

EngineTest(backups, an_old_drive_is_not_used_by_a_newer_catalog)
{
	struct rig *rig = with_backups(rig_kill);

	assert_mix_is_harmless(rig, rig->extra_dirs[0]);
}

EngineTest(backups, of_one_time_go_together_and_others_once_the_generation_is_removed)
{
	struct rig *rig = with_backups(rig_stop);

	swap_with_backup(rig->disk_dir);
	swap_with_backup(rig->extra_dirs[0]);
	verify_files(rig_start(rig), "old", 100);
	rig_stop(rig);
	swap_with_backup(rig->extra_dirs[0]);
	assert_that(extra_failure(rig_start(rig)));
	assert_sys(unlink(strf("%s/generation", rig->extra_dirs[0])));
	advance_until(SECOND, !extra_failure(rig));
	verify_files(rig, "old", 100);
}

EngineTest(backups, a_newer_drive_that_an_old_catalog_gives_up_is_not_erased)
{
	struct rig *rig = start_engine(.extra_disks = 1);

	rig_stop(rig);
	back_up(rig->disk_dir);
	put_files(rig_start(rig), "new", 200);
	rig_stop(rig);
	swap_with_backup(rig->disk_dir);
	rig->config.drained = 1;
	rig_start(rig);
	advance_until(SECOND, rig_status(rig).drive_count == 1);
	rig_stop(rig);
	swap_with_backup(rig->disk_dir);
	rig->config.drained = 0;
	verify_files(rig_start(rig), "new", 200);
}

EngineTest(backups, a_drive_serves_on_whichever_generation_a_crash_has_left_it)
{
	struct rig *rig = start_engine(.extra_disks = 1);

	put_files(rig, "old", 100);
	rig_stop(rig);
	for (unsigned round = 0; round < 6; round++) {
		/* The catalog is then told of a generation that the drive never gets. */
		if (round < 3)
			fail_syscall(SYSCALL_SYNC, .path = "*/generation.tmp", .error = EIO);
		assert_that(!extra_failure(rig_start(rig)));
		assert_that(round >= 3 || syscall_fault_hits());
		syscall_fault_clear();
		rig_cut_power(rig);
	}
	verify_files(rig_start(rig), "old", 100);
}
