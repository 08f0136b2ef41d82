/* Small files in the cells of slabs. */
#include "tests/engine/rig.h"

#define BLOCK (20 * KIB)
#define SLABS "*/data/slabs/*"

/* Unlike folder_bytes(), this is not misled by the simulated drive's hard links. */
static uint64_t real_bytes(struct rig *rig)
{
	uint64_t bytes = 0;
	struct stat file;

	for (const char **path = rig_disk_copies(rig); *path; path++)
		bytes += stat(*path, &file) ? 0 : (uint64_t)file.st_blocks * 512;
	return bytes;
}

static size_t count_files(struct rig *rig)
{
	size_t count = 0;

	for (const char **files = rig_disk_copies(rig); files[count];)
		count++;
	return count;
}

/* Unlike fsync() and `tierctl evict`, this syncs nothing and frees nothing. */
static void save(struct rig *rig, const char *path)
{
	assert_ok(engine_warm(rig->engine, within(WAIT_MAX), rig_ino(rig, path),
	                      &(struct warm_request){.to = TIER_DISK}, &(struct report){0}));
}

static void assert_whole_or_absent(struct rig *rig, const char *path, uint64_t seed)
{
	int err = rig_verify(rig, path, seed, BLOCK);

	assert_that(!err || err == -ENOENT, "%s: %s", path, strerror(-err));
}

static void remove_many(struct rig *rig, const char *prefix, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		int err = rig_unlink(rig, strf("%s%u", prefix, i));

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
	}
}

EngineTest(slabs, hold_small_files_with_one_inode_for_each_size)
{
	static const uint64_t sizes[] = {1, 4 * KIB, 4 * KIB + 1, 512 * KIB};
	struct rig *rig = start_engine(0);

	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		rig_put_many(rig, strf("%zu-", i), 10, sizes[i]);
	rig_stop(rig);
	rig_start(rig);
	assert_equal(count_files(rig), 3);
	assert_equal(gauge_of(rig, disk_used_bytes), 10 * (4 + 4 + 8 + 512) * KIB);
	/* The cells that the last run took are not given out again. */
	rig_put_many(rig, "later", 10, 100);
	rig_evict(rig, "", TIER_DISK);
	assert_equal(count_files(rig), 3);
	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		rig_verify_many(rig, strf("%zu-", i), 10, sizes[i]);
}

EngineTest(slabs, a_file_moves_out_of_its_cell_and_back_with_its_size)
{
	struct rig *rig = start_engine(0);
	struct handle *file = rig_opened(rig, "f", O_RDWR | O_CREAT);

	for (uint64_t size = 300 * KIB; size < 3 * MIB; size *= 2) {
		assert_ok(rig_write_at(file, 1, 0, size));
		rig_fsync(rig, "f");
	}
	assert_ok(rig_truncate(rig, "f", BLOCK));
	assert_ok(rig_write_at(file, 1, 0, 1));
	assert_ok(rig_close(file));
	rig_fsync(rig, "f");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "f", 1, BLOCK));
	assert_ok(rig_unlink(rig, "f"));
	advance_until(SECOND, !gauge_of(rig, disk_used_bytes) && !count_files(rig));
}

EngineTest(slabs, neighbours_are_written_in_one_request_and_synced_by_one_call)
{
	struct rig *rig = start_engine(0);

	fake_clock_stop();
	rig_put_many(rig, "f", 60, KIB);
	fail_syscall(SYSCALL_WRITE | SYSCALL_SYNC, .path = SLABS);
	rig_stop(rig);
	assert_equal(syscall_fault_hits(), 2);
	syscall_fault_clear();
	fake_clock_resume();
	rig_verify_many(rig_start(rig), "f", 60, KIB);
}

EngineTest(slabs, an_fsync_costs_one_sync_and_a_put_no_open)
{
	struct rig *rig = start_engine(0);

	fake_clock_stop();
	assert_ok(rig_put(rig, "first", 1, BLOCK));
	rig_fsync(rig, "first");
	fail_syscall(SYSCALL_SYNC | SYSCALL_SYNCFS, .path = "*/data*");
	assert_ok(rig_put(rig, "second", 2, BLOCK));
	rig_fsync(rig, "second");
	assert_equal(syscall_fault_hits(), 1);
	fail_syscall(SYSCALL_OPEN, .path = "data/*");
	assert_ok(rig_put(rig, "third", 3, BLOCK));
	save(rig, "third");
	assert_equal(syscall_fault_hits(), 0);
	syscall_fault_clear();
}

EngineTest(slabs, give_space_back_when_files_are_removed)
{
	struct rig *rig = start_engine(0);

	rig_put_many(rig, "f", 60, 100 * KIB);
	rig_sync(rig);
	for (unsigned i = 0; i < 60; i++)
		if (i % 3)
			assert_ok(rig_unlink(rig, strf("f%u", i)));
	/* The filesystem needs a few blocks to list the pieces. */
	advance_until(SECOND,
	              gauge_of(rig, disk_used_bytes) == 2000 * KIB && real_bytes(rig) < 2050 * KIB);
	rig_evict(rig, "", TIER_DISK);
	for (unsigned i = 0; i < 60; i += 3)
		assert_ok(rig_verify(rig, strf("f%u", i), i, 100 * KIB));
	remove_many(rig, "f", 60);
	advance_until(SECOND, !gauge_of(rig, disk_used_bytes) && !count_files(rig));
}

EngineTest(slabs, stay_within_the_disk_size_while_the_sizes_in_use_shift)
{
	static const uint64_t sizes[] = {100 * KIB, 300 * KIB, MIB, 200 * KIB};
	struct rig *rig = start_engine(.class = "cache", .memory = 8 * MIB, .disk = 8 * MIB);

	for (size_t round = 0; round < COUNT_OF(sizes); round++) {
		for (uint64_t i = 0; i < 20 * MIB / sizes[round]; i++) {
			assert_ok(
			        rig_put(rig, strf("%zu-%u", round, (unsigned)i), i, sizes[round]));
			assert_that(gauge_of(rig, disk_used_bytes) <= 8 * MIB);
		}
		/* What is on the drive holds still only once the engine has gone. */
		rig_kill(rig);
		assert_that(real_bytes(rig) <= 8 * MIB + 128 * KIB, "%ju KiB",
		            (uintmax_t)(real_bytes(rig) / KIB));
		rig_start(rig);
		rig_stop(rig);
		rig_start(rig);
	}
}

EngineTest(slabs, a_cell_is_not_reused_while_a_power_loss_could_bring_its_file_back)
{
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "anchor", 0, BLOCK));
	for (unsigned round = 1; round <= 24; round++) {
		watchdog_set(4 * WAIT_MAX - fake_clock_lead());
		assert_ok(rig_put(rig, "f", round, BLOCK));
		rig_fsync(rig, "f");
		assert_ok(rig_unlink(rig, "f"));
		assert_ok(rig_put(rig, "kv/other", 100 + round, BLOCK));
		save(rig, "kv/other");
		rig_cut_power(rig);
		assert_whole_or_absent(rig_start(rig), "f", round);
		int err = rig_unlink(rig, "kv/other");

		assert_that(!err || err == -ENOENT);
	}
}

/* A `cache` file's cell is reused without a sync, so its row may come back to another's bytes. */
EngineTest(slabs, a_reused_cell_never_serves_another_block)
{
	struct rig *rig = start_engine(.class = "cache");

	for (unsigned round = 0; round < 12; round++) {
		const char *old = strf("old%u", round), *new = strf("new%u", round);

		watchdog_set(4 * WAIT_MAX - fake_clock_lead());
		assert_ok(rig_put(rig, old, round, BLOCK));
		save(rig, old);
		rig_fsync(rig, "");
		assert_ok(rig_unlink(rig, old));
		/* The status makes a commit, which frees the cell. */
		rig_status(rig);
		assert_ok(rig_put(rig, new, 100 + round, BLOCK));
		save(rig, new);
		rig_cut_power(rig);
		assert_whole_or_absent(rig_start(rig), old, round);
		assert_whole_or_absent(rig, new, 100 + round);
	}
}

EngineTest(slabs, an_idle_cell_is_reused_before_the_slab_grows)
{
	struct rig *rig = start_engine(.class = "cache");

	fake_clock_stop();
	rig_put_many(rig, "f", 3, BLOCK);
	save(rig, "");
	assert_ok(rig_unlink(rig, "f1"));
	wait_until(gauge_of(rig, files) == 2);
	assert_ok(rig_put(rig, "g", 7, BLOCK));
	save(rig, "g");
	assert_equal(gauge_of(rig, disk_used_bytes), 3 * BLOCK);
	assert_that(real_bytes(rig) < 4 * BLOCK);
}

static void assert_nothing_leaks(void (*crash)(struct rig *rig))
{
	struct rig *rig = start_engine(0);

	rig_put_many(rig, "kept", 5, BLOCK);
	rig_sync(rig);
	/* No row ever points to the cells of a file that has no name. */
	for (uint64_t i = 0; i < 6; i++) {
		struct handle *file = rig_opened(rig, "open", O_RDWR | O_CREAT);

		assert_ok(rig_write_at(file, i, 0, i % 2 ? BLOCK : 2 * BLOCK));
		save(rig, "open");
		assert_ok(rig_unlink(rig, "open"));
	}
	rig_fsync(rig, "");
	crash(rig);
	if (!rig->engine)
		rig_start(rig);
	advance_until(SECOND, gauge_of(rig, disk_used_bytes) == 5 * BLOCK &&
	                              real_bytes(rig) < 6 * BLOCK && count_files(rig) == 1);
	rig_put_many(rig, "later", 10, BLOCK - 1);
	rig_evict(rig, "", TIER_DISK);
	rig_verify_many(rig, "kept", 5, BLOCK);
	rig_verify_many(rig, "later", 10, BLOCK - 1);
}

static void resume_with_no_handles(struct rig *rig)
{
	rig_crash_and_resume(rig, (struct resumption){0});
}

EngineTest(slabs, nothing_leaks_or_is_given_out_twice_after_a_crash)
{
	assert_nothing_leaks(rig_kill);
	assert_nothing_leaks(rig_cut_power);
	assert_nothing_leaks(resume_with_no_handles);
}

EngineTest(slabs, a_cell_that_only_the_journal_knows_is_kept)
{
	struct rig *rig = start_engine(0);
	struct handle *file = rig_opened(rig, "f", O_RDWR | O_CREAT);
	struct resumed_file resumed = {.ino = rig_ino(rig, "f"), .readable = true};

	assert_ok(rig_put(rig, "anchor", 0, BLOCK));
	assert_ok(rig_write_at(file, 1000, 0, BLOCK));
	assert_ok(rig_close(file));
	rig_evict(rig, "", TIER_DISK);
	rig_opened(rig, "f", O_WRONLY);
	assert_ok(rig_unlink(rig, "f"));
	rig_fsync(rig, "");
	rig_crash_and_resume(rig, (struct resumption){.files = &resumed, .file_count = 1});
	wait_for_idle_threads();
	rig_put_many(rig, "other", 5, BLOCK);
	rig_evict(rig, "", TIER_DISK);
	assert_ok(rig_verify_at(resumed.handle, 1000, 0, BLOCK));
	assert_ok(rig_close(resumed.handle));
}

EngineTest(slabs, a_failed_sync_puts_every_unsynced_cell_in_doubt)
{
	struct rig *rig = start_engine(0);

	fake_clock_stop();
	rig_put_many(rig, "f", 2, BLOCK);
	save(rig, "f1");
	fail_syscall(SYSCALL_SYNC, .path = SLABS, .error = EIO);
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f0")), EIO);
	syscall_fault_clear();
	rig_fsync(rig, "f1");
	rig_fsync(rig, "f0");
	fake_clock_resume();
	rig_cut_power(rig);
	rig_verify_many(rig_start(rig), "f", 2, BLOCK);
}

EngineTest(slabs, damage_to_one_cell_spares_its_neighbours)
{
	struct rig *rig = start_engine(.class = "cache");

	for (unsigned i = 0; i < 3; i++) {
		assert_ok(rig_put(rig, strf("f%u", i), i, BLOCK));
		rig_evict(rig, "", TIER_DISK);
	}
	damage_file(rig_disk_copies(rig)[0], BLOCK + 5);
	assert_ok(rig_verify(rig, "f0", 0, BLOCK));
	assert_error(rig_verify(rig, "f1", 1, BLOCK), ENOENT);
	assert_ok(rig_verify(rig, "f2", 2, BLOCK));
}

EngineTest(slabs, one_that_somebody_deleted_is_made_again_and_its_name_synced)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "first", 1, BLOCK));
	rig_fsync(rig, "first");
	fake_clock_stop();
	assert_sys(unlink(rig_disk_copies(rig)[0]));
	assert_ok(rig_put(rig, "second", 2, BLOCK));
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "second")), EIO);
	fail_syscall(SYSCALL_SYNC, .path = "*/data/slabs");
	rig_fsync(rig, "second");
	assert_equal(syscall_fault_hits(), 1);
	syscall_fault_clear();
	fake_clock_resume();
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "second", 2, BLOCK));
}
