/* Extra drives that go missing, give errors or freeze; and adding, emptying and replacing them. */
#include "tests/engine/rig.h"

#include <stdio.h>

#define FILES 12
#define SMALL (20 * KIB)

#define start_with_drives(...)                                               \
	start_engine(.memory = 16 * MIB, .disk = 96 * MIB, .extra_disks = 2, \
	             .sets = WORDS("kv class=cache upload=never", "own class=local"), __VA_ARGS__)

static const char *const prefixes[] = {"f", "kv/f", "own/f"};

static const char *nth_path(const char *prefix, unsigned i)
{
	return strf("%s%s%u", prefix, i < FILES ? "" : "small", i % FILES);
}

static uint64_t nth_size(unsigned i)
{
	return i < FILES ? MIB : SMALL;
}

/*
 * Each drive gets files of every class, some in slabs, and none stays in memory. They are saved one
 * at a time, since a drive that is busy is passed over.
 */
static int fill(struct rig *rig)
{
	for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
		for (unsigned j = 0; j < 2 * FILES; j++) {
			assert_ok(rig_put(rig, nth_path(prefixes[i], j), j % FILES, nth_size(j)));
			rig_evict(rig, nth_path(prefixes[i], j), TIER_DISK);
		}
	}
	rig_sync(rig);
	rig_evict(rig, "", TIER_DISK);
	return 0;
}

/* Every file is right, or gives that error. Returns how many do. */
static unsigned count_failures(struct rig *rig, const char *prefix, int allowed)
{
	unsigned failures = 0;

	for (unsigned i = 0; i < 2 * FILES; i++) {
		const char *path = nth_path(prefix, i);
		int err = rig_verify(rig, path, i % FILES, nth_size(i));

		assert_that(!err || err == -allowed, "%s: %s", path, strerror(-err));
		failures += err != 0;
	}
	return failures;
}

static void assert_all_whole(struct rig *rig)
{
	for (size_t i = 0; i < COUNT_OF(prefixes); i++)
		count_failures(rig, prefixes[i], 0);
}

static struct drive_status first_extra(struct rig *rig)
{
	return rig_status(rig).drives[1];
}

static void break_first_extra(struct rig *rig)
{
	fail_syscall(SYSCALL_READ | SYSCALL_WRITE | SYSCALL_SYNC | SYSCALL_SYNCFS,
	             .path = strf("%s/*", rig->extra_dirs[0]), .error = EIO);
}

static const char *pull_first_extra(struct rig *rig)
{
	assert_sys(rename(rig->extra_dirs[0], scratch_path("pulled")));
	return scratch_path("pulled");
}

static void assert_the_rest_serve(struct rig *rig)
{
	count_failures(rig, "f", 0);
	unsigned misses = count_failures(rig, "kv/f", ENOENT);
	unsigned errors = count_failures(rig, "own/f", EIO);

	assert_that(misses && misses < 2 * FILES && errors && errors < 2 * FILES);
	rig_put_many(rig, "own/new", 20, MIB);
	rig_sync(rig);
	rig_verify_many(rig, "own/new", 20, MIB);
	struct engine_status status = rig_status(rig);

	assert_that(!status.drives[0].failure && status.drives[1].failure &&
	            !status.drives[2].failure);
	assert_that(status.gauges.disk_limit_bytes <= 2 * rig->config.disk + status.drives[1].used);
	assert_equal(status.counters.healed_files + status.counters.dropped_files, 0);
}

EngineTest(failed_drives, one_that_gives_errors_loses_nothing_and_returns_by_itself)
{
	struct rig *rig = start_with_drives(.folder = scratch_folder("remote"));

	fill(rig);
	break_first_extra(rig);
	assert_the_rest_serve(rig);
	syscall_fault_clear();
	advance_until(SECOND, !first_extra(rig).failure);
	assert_all_whole(rig);
}

EngineTest(failed_drives, a_bare_mountpoint_is_not_filled)
{
	struct rig *rig = start_with_drives(.folder = scratch_folder("remote"));

	fill(rig);
	rig_stop(rig);
	const char *pulled = pull_first_extra(rig);

	assert_sys(mkdir(rig->extra_dirs[0], 0700));
	assert_the_rest_serve(rig_start(rig));
	assert_contains(first_extra(rig).failure, "missing");
	assert_text(folder_names(rig->extra_dirs[0]), "");
	assert_sys(rename(pulled, rig->extra_dirs[0]));
	advance_until(SECOND, !first_extra(rig).failure);
	assert_all_whole(rig);
}

EngineTest(failed_drives, one_that_is_left_out_loses_nothing)
{
	struct rig *rig = start_with_drives(0);

	fill(rig);
	rig->config.extra_disks = 1;
	rig_crash_and_resume(rig, (struct resumption){0});
	assert_contains(rig_status(rig).drives[2].failure, "--extra-disk");
	assert_that(count_failures(rig, "kv/f", ENOENT) && count_failures(rig, "own/f", EIO));
	rig_stop(rig);
	rig->config.extra_disks = 2;
	assert_all_whole(rig_start(rig));
}

EngineTest(failed_drives, one_bad_block_is_not_a_failed_drive)
{
	struct rig *rig = start_with_drives(.folder = scratch_folder("remote"));

	fill(rig);
	fail_syscall(SYSCALL_READ, .path = strf("%s/data/*", rig->extra_dirs[0]), .error = EIO,
	             .times = 1);
	count_failures(rig, "f", 0);
	assert_equal(counter_of(rig, healed_files), 1);
	assert_that(!first_extra(rig).failure);
}

EngineTest(failed_drives, one_that_is_read_only_can_still_be_read)
{
	struct rig *rig = start_with_drives(0);

	fill(rig);
	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->extra_dirs[0]), .error = EROFS);
	for (unsigned i = 0; i < 6; i++) {
		assert_ok(rig_put(rig, "own/new", i, 7 * MIB));
		rig_fsync(rig, "own/new");
	}
	assert_contains(first_extra(rig).failure, "refuses writes");
	assert_all_whole(rig);
}

EngineTest(failed_drives, what_was_changed_meanwhile_is_not_served_and_is_freed)
{
	struct rig *rig = start_with_drives(0);

	fill(rig);
	break_first_extra(rig);
	advance_until(SECOND, first_extra(rig).failure);
	for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
		for (unsigned j = 0; j < FILES; j++) {
			assert_ok(rig_put(rig, strf("%s%u", prefixes[i], j), 100 + j, KIB));
			assert_ok(rig_unlink(rig, strf("%ssmall%u", prefixes[i], j)));
		}
	}
	rig_sync(rig);
	advance_until(SECOND, !first_extra(rig).used);
	syscall_fault_clear();
	advance_until(SECOND, !folder_bytes(strf("%s/data", rig->extra_dirs[0])));
	rig_stop(rig);
	rig_start(rig);
	for (size_t i = 0; i < COUNT_OF(prefixes); i++)
		for (unsigned j = 0; j < FILES; j++)
			assert_ok(rig_verify(rig, strf("%s%u", prefixes[i], j), 100 + j, KIB));
}

static int save_much(struct rig *rig)
{
	for (unsigned i = 0; i < 4; i++) {
		assert_ok(rig_put(rig, strf("own/large%u", i), i, 12 * MIB));
		rig_fsync(rig, strf("own/large%u", i));
	}
	return 0;
}

static void run_while_time_passes(int (*call)(struct rig *rig), struct rig *rig, int64_t step)
{
	struct background *work = background_start(call, rig);

	advance_until(step, background_done(work));
	assert_ok(background_result(work));
}

static int check_restart(struct rig *rig)
{
	return engine_check_restart(rig->engine, &rig->problem) == -EBUSY ? 0 : -EINVAL;
}

EngineTest(failed_drives, writers_go_on_without_one_that_is_frozen)
{
	struct rig *rig = start_with_drives(.drives_time_out = true);

	fake_clock_stop();
	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->extra_dirs[0]), .freeze = true);
	run_while_time_passes(save_much, rig, 100 * MILLISECOND);
	run_while_time_passes(check_restart, rig, 100 * MILLISECOND);
	assert_contains(rig->problem.text, rig->extra_dirs[0]);
	syscall_fault_clear();
	fake_clock_resume();
	wait_until(!first_extra(rig).failure);
	rig_cut_power(rig);
	rig->config.drives_time_out = false;
	rig_verify_many(rig_start(rig), "own/large", 4, 12 * MIB);
}

EngineTest(failed_drives, one_that_is_frozen_does_not_hold_up_a_start)
{
	struct rig *rig = start_with_drives(0);

	fill(rig);
	rig_stop(rig);
	rig->config.drives_time_out = true;
	fake_clock_stop();
	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->extra_dirs[0]), .freeze = true);
	run_while_time_passes(rig_try_start, rig, 100 * MILLISECOND);
	run_while_time_passes(check_restart, rig, 100 * MILLISECOND);
	assert_contains(rig->problem.text, "does not answer");
	syscall_fault_clear();
	fake_clock_resume();
	wait_until(!first_extra(rig).failure && !rig_status(rig).drives[2].failure);
	assert_all_whole(rig);
}

EngineTest(failed_drives, check_names_the_files_that_are_on_one)
{
	struct rig *rig = start_with_drives(.folder = scratch_folder("remote"));
	struct findings *findings = findings_create();

	fill(rig);
	break_first_extra(rig);
	assert_error(engine_check(rig->engine, &as_root, ENGINE_ROOT, true, &findings->report),
	             EIO);
	assert_contains(findings->text, strf("failed drive %s; repaired", rig->extra_dirs[0]));
	assert_contains(findings->text,
	                strf("failed drive %s; there is no good", rig->extra_dirs[0]));
	syscall_fault_clear();
	advance_until(SECOND, !first_extra(rig).failure);
	assert_all_whole(rig);
}

EngineTest(failed_drives, a_blank_one_takes_its_place_once_it_is_marked)
{
	struct rig *rig = start_with_drives(.folder = scratch_folder("remote"));

	fill(rig);
	rig_stop(rig);
	pull_first_extra(rig);
	assert_sys(mkdir(rig->extra_dirs[0], 0700));
	assert_contains(first_extra(rig_start(rig)).failure, "new-drive");
	write_text(strf("%s/new-drive", rig->extra_dirs[0]), "");
	advance_until(SECOND, !first_extra(rig).failure);
	save_much(rig);
	assert_that(folder_bytes(rig->extra_dirs[0]) > 4 * MIB);
	count_failures(rig, "f", 0);
	assert_that(count_failures(rig, "kv/f", ENOENT) && count_failures(rig, "own/f", EIO));
	rig_stop(rig);
	rig_verify_many(rig_start(rig), "own/large", 4, 12 * MIB);
}

EngineTest(failed_drives, what_one_took_before_it_failed_is_written_again_for_an_fsync)
{
	/* Nothing must wait for an eviction, since the clock stands still. */
	struct rig *rig = start_engine(.memory = 64 * MIB, .extra_disks = 2,
	                               .sets = WORDS("own class=local"));

	assert_ok(rig_put(rig, "own/witness", 1, 12 * MIB));
	rig_fsync(rig, "own/witness");
	rig_evict(rig, "own/witness", TIER_DISK);
	fake_clock_stop();
	assert_ok(rig_put(rig, "own/f", 2, 12 * MIB));
	assert_ok(engine_warm(rig->engine, &as_root, rig_ino(rig, "own/f"),
	                      &(struct warm_request){.to = TIER_DISK}, &(struct report){0}));
	break_first_extra(rig);
	/* The read has the drive probed before any write-back is due. */
	assert_error(rig_verify(rig, "own/witness", 1, 12 * MIB), EIO);
	/* The drive gives up on its unsynced writes, and no later sync reports that. */
	drive_sync(rig->extra_drives[0], NULL, true);
	syscall_fault_clear();
	fake_clock_advance(SECOND);
	wait_for_idle_threads();
	advance_until(SECOND, !first_extra(rig).failure);
	rig_fsync(rig, "own/f");
	fake_clock_resume();
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "own/f", 2, 12 * MIB));
}

static void save_small_files(struct rig *rig, const char *prefix)
{
	for (unsigned i = 0; i < FILES; i++) {
		assert_ok(rig_put(rig, strf("%s%u", prefix, i), i, SMALL));
		rig_fsync(rig, strf("%s%u", prefix, i));
	}
}

EngineTest(failed_drives, a_slab_that_is_made_again_on_a_blank_one_has_its_name_synced)
{
	struct rig *rig = start_with_drives(0);

	save_small_files(rig, "own/old");
	pull_first_extra(rig);
	advance_until(SECOND, first_extra(rig).failure);
	assert_sys(mkdir(rig->extra_dirs[0], 0700));
	write_text(strf("%s/new-drive", rig->extra_dirs[0]), "");
	advance_until(SECOND, !first_extra(rig).failure);
	fail_syscall(SYSCALL_SYNC, .path = strf("%s/data/slabs", rig->extra_dirs[0]));
	save_small_files(rig, "own/new");
	assert_that(syscall_fault_hits());
	syscall_fault_clear();
}

EngineTest(failed_drives, a_new_one_takes_nothing_unless_the_catalog_has_recorded_it)
{
	struct rig *rig = start_engine(.class = "local");

	rig_put_many(rig, "old", 2, SMALL);
	rig_stop(rig);
	rig->config.extra_disks = 1;
	/* The disk fills just as the drive gets its identity. */
	fail_syscall(SYSCALL_SYNC, .path = strf("%s/drive.tmp", rig->extra_dirs[0]),
	             .freeze = true);
	struct background *start = background_start(rig_try_start, rig);

	wait_until(syscall_fault_hits());
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = ENOSPC, .times = 1);
	assert_ok(background_result(start));
	advance_until(SECOND, rig_status(rig).drive_count == 1 || !first_extra(rig).failure);
	assert_ok(rig_put(rig, "new", 1, 12 * MIB));
	rig_stop(rig);
	assert_ok(rig_verify(rig_start(rig), "new", 1, 12 * MIB));
	assert_that(rig_status(rig).drive_count == 2 && !first_extra(rig).failure);
}

EngineTest(failed_drives, a_copy_of_the_disk_folder_does_not_get_the_drives_of_the_original)
{
	struct rig *rig = start_with_drives(0);
	const char *original = rig->disk_dir;

	rig_put_many(rig, "f", 4, MIB);
	rig_stop(rig);
	rig->disk_dir = scratch_path("copy");
	succeeds(run_program("cp", "-a", original, rig->disk_dir));
	assert_error(rig_try_start(rig), EEXIST);
	assert_contains(rig->problem.text, original);
	remove_tree(original);
	rig_verify_many(rig_start(rig), "f", 4, MIB);
}

EngineTest(draining, moves_every_file_even_an_open_one_and_leaves_the_folder_blank)
{
	struct rig *rig = start_with_drives(0);

	fill(rig);
	assert_ok(rig_put(rig, "nameless", 7, 12 * MIB));
	rig_evict(rig, "nameless", TIER_DISK);
	struct resumed_file file = {.ino = rig_ino(rig, "nameless"), .readable = true};

	rig_opened(rig, "nameless", O_RDONLY);
	assert_ok(rig_unlink(rig, "nameless"));
	rig->config.drained = 1;
	rig_crash_and_resume(rig, (struct resumption){.files = &file, .file_count = 1});
	advance_until(SECOND, rig_status(rig).drive_count == 2);
	assert_text(folder_names(rig->extra_dirs[0]), "");
	assert_ok(rig_verify_at(file.handle, 7, 0, 12 * MIB));
	assert_ok(rig_close(file.handle));
	assert_all_whole(rig);
	rig_cut_power(rig);
	count_failures(rig_start(rig), "own/f", 0);
	assert_equal(rig_status(rig).drive_count, 2);
	rig_stop(rig);
	rig->config.drained = 0;
	assert_that(rig_status(rig_start(rig)).drive_count == 3 && !first_extra(rig).failure);
}

EngineTest(draining, keeps_what_has_nowhere_to_go_until_there_is_room)
{
	struct rig *rig = start_engine(.disk = 16 * MIB, .extra_disks = 1);

	rig_put_many(rig, "f", 24, MIB);
	rig_stop(rig);
	rig->config.drained = 1;
	rig_start(rig);
	advance_until(SECOND, rig_status(rig).drives[0].used > 14 * MIB);
	fake_clock_run_for(10 * SECOND);
	assert_that(first_extra(rig).draining && first_extra(rig).used);
	rig_verify_many(rig, "f", 24, MIB);
	for (unsigned i = 10; i < 24; i++)
		assert_ok(rig_unlink(rig, strf("f%u", i)));
	advance_until(SECOND, rig_status(rig).drive_count == 1);
	rig_cut_power(rig);
	rig_verify_many(rig_start(rig), "f", 10, MIB);
}

EngineTest(draining, gives_up_a_missing_drive_once_its_only_copies_are_deleted)
{
	struct rig *rig = start_with_drives(.folder = scratch_folder("remote"));

	fill(rig);
	rig_stop(rig);
	pull_first_extra(rig);
	rig->config.drained = 1;
	rig_start(rig);
	fake_clock_run_for(10 * SECOND);
	assert_that(first_extra(rig).draining && count_failures(rig, "own/f", EIO));
	for (unsigned i = 0; i < FILES; i++) {
		assert_ok(rig_unlink(rig, strf("own/f%u", i)));
		assert_ok(rig_unlink(rig, strf("own/fsmall%u", i)));
	}
	advance_until(SECOND, rig_status(rig).drive_count == 2);
	count_failures(rig, "f", 0);
}
