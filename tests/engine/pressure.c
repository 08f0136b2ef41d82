/* Tiers that are full or failing. Writers must wait or be refused, and no thread may spin. */
#include "tests/engine/rig.h"

#include <stdatomic.h>

EngineTest(pressure, a_file_that_was_never_synced_can_be_overwritten_in_place)
{
	struct rig *rig = start_engine(.disk = 16 * MIB);

	assert_ok(rig_put(rig, "f", 1, 12 * MIB));
	rig_evict(rig, "f", TIER_DISK);
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(file, 2, 0, 12 * MIB));
	assert_ok(rig_close(file));
	assert_ok(rig_verify(rig, "f", 2, 12 * MIB));
}

static atomic_bool overwritten;

static int keep_syncing(struct rig *rig)
{
	struct stat status;
	int err = rig_stat(rig, "f", &status);

	while (!err && !overwritten) {
		err = engine_fsync(rig->engine, &as_root, status.st_ino);
		wait_until(overwritten || gauge_of(rig, unsaved_files));
	}
	return err;
}

EngineTest(pressure, an_overwrite_waits_for_the_write_back_that_frees_its_old_copy)
{
	struct rig *rig = start_engine(.disk = 16 * MIB);

	assert_ok(rig_put(rig, "f", 0, 12 * MIB));
	rig_fsync(rig, "f");
	struct handle *file = rig_opened(rig, "f", O_WRONLY);
	struct background *syncer = background_start(keep_syncing, rig);
	int err = 0;

	for (uint64_t seed = 1; !err && seed <= 2; seed++)
		err = rig_write_at(file, seed, 0, 12 * MIB);
	overwritten = true;
	assert_ok(background_result(syncer));
	assert_ok(err);
	assert_ok(rig_close(file));
	assert_ok(rig_verify(rig, "f", 2, 12 * MIB));
}

static int put_4_mib(struct rig *rig)
{
	return rig_put(rig, "new", 2, 4 * MIB);
}

/* Fills the disk with a `cache` file, and returns a reader that keeps it from being dropped. */
static struct handle *fill_with_open_block(struct rig *rig)
{
	assert_ok(rig_put(rig, "kv/block", 1, 6 * MIB));
	rig_evict(rig, "kv", TIER_DISK);
	return rig_opened(rig, "kv/block", O_RDONLY);
}

EngineTest(pressure, a_writer_waits_a_moment_for_a_cache_file_that_is_being_read)
{
	struct rig *rig = start_engine(.disk = 8 * MIB, .sets = WORDS("kv class=cache"));
	struct handle *reader = fill_with_open_block(rig);

	fake_clock_stop();
	struct background *writer = background_start(put_4_mib, rig);

	wait_until(counter_of(rig, space_waits));
	fake_clock_run_for(SECOND / 2);
	assert_that(!background_done(writer));
	engine_close(reader);
	fake_clock_resume();
	assert_ok(background_result(writer));
}

EngineTest(pressure, a_writer_is_refused_if_the_cache_file_in_its_way_stays_open)
{
	struct rig *rig = start_engine(.disk = 8 * MIB, .sets = WORDS("kv class=cache"));
	struct handle *reader = fill_with_open_block(rig);
	struct background *writer = background_start(put_4_mib, rig);

	advance_until(SECOND / 4, background_done(writer));
	assert_error(background_result(writer), ENOSPC);
	assert_ok(rig_verify_at(reader, 1, 0, 6 * MIB));
	engine_close(reader);
}

EngineTest(pressure, a_disk_that_takes_no_writes_gives_an_error_and_not_a_hang)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);

	fail_syscall(SYSCALL_WRITE, .path = DATA_FILES, .error = EIO);
	assert_ok(rig_put(rig, "old", 1, 6 * MIB));
	struct background *writer = background_start(put_4_mib, rig);

	advance_until(SECOND / 10, background_done(writer));
	assert_error(background_result(writer), ENOSPC);
	syscall_fault_clear();
	wait_until(put_4_mib(rig) == 0);
	assert_ok(rig_verify(rig, "old", 1, 6 * MIB));
}

EngineTest(pressure, a_slow_download_does_not_make_memory_count_as_full)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .bucket = test_bucket_create());
	int loan;

	assert_ok(rig_put(rig, "far", 1, 4 * MIB));
	rig_evict(rig, "far", TIER_REMOTE);
	assert_ok(rig_put(rig, "lent", 3, 4 * MIB));
	struct handle *borrower = rig_opened(rig, "lent", O_RDONLY);

	assert_ok(engine_lend(borrower, 0, &loan));
	engine_close(borrower);
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "GET",
	                        .target = KEY("far"));

	fake_clock_stop();
	engine_prefetch(rig->engine, &(struct prefetch){.ino = rig_ino(rig, "far")}, 1);
	wait_until(proxy_hits(rig->proxy, hold));
	struct background *writer = background_start(put_4_mib, rig);

	fake_clock_run_for(2500 * MILLISECOND);
	proxy_heal(rig->proxy);
	fake_clock_resume();
	assert_ok(background_result(writer));
	assert_ok(rig_verify(rig, "far", 1, 4 * MIB));
	assert_sys(close(loan));
}

EngineTest(pressure, a_catalog_that_cannot_be_written_is_retried_at_leisure)
{
	struct rig *rig = start_engine(.class = "cache");

	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
	rig_put_many(rig, "f", 2200, 0);
	wait_until(counter_of(rig, disk_errors));
	fake_clock_stop();
	uint64_t before = counter_of(rig, disk_errors);

	fake_clock_run_for(SECOND / 2);
	assert_that(counter_of(rig, disk_errors) - before <= 6);
	syscall_fault_clear();
	fake_clock_advance(SECOND);
	fake_clock_resume();
	wait_until(gauge_of(rig, files) == 2200);
}

EngineTest(pressure, the_catalogs_spare_room_is_set_aside_again_after_use)
{
	struct rig *rig = start_engine(0);
	const char *ballast = strf("%s/ballast", rig->disk_dir);

	assert_that(path_exists(ballast));
	assert_sys(unlink(ballast));
	assert_ok(rig_mkdir(rig, "d"));
	wait_until(path_exists(ballast));
}

#define WRITERS 24

static int64_t ends_at;
static atomic_uint next_writer;

/* Each writer has a file of its own, which it overwrites and reads back in turn. */
static int churn(struct rig *rig)
{
	const char *path = strf("f%u", next_writer++);
	struct handle *file;
	int err = rig_open(rig, path, O_RDWR, &file);

	if (err)
		return err;
	for (uint64_t seed = 100; !err && clock_now() < ends_at; seed++) {
		err = rig_write_at(file, seed, 0, 3 * MIB);
		if (!err)
			err = rig_verify_at(file, seed, 0, 3 * MIB);
	}
	int closed = rig_close(file);

	return err ? err : closed;
}

EngineTest(pressure, many_writers_on_tiny_tiers_are_slowed_and_never_refused)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = WRITERS * 3 * MIB + 16 * MIB);
	struct background *writers[WRITERS];

	rig_put_many(rig, "f", WRITERS, 3 * MIB);
	ends_at = clock_now() + (soaking() ? 6 * SECOND : 300 * MILLISECOND);
	for (size_t i = 0; i < WRITERS; i++)
		writers[i] = background_start(churn, rig);
	for (size_t i = 0; i < WRITERS; i++)
		assert_ok(background_result(writers[i]));
}

EngineTest(pressure, a_deleted_file_can_be_overwritten_in_place)
{
	struct rig *rig = start_engine(.disk = 16 * MIB);

	assert_ok(rig_put(rig, "f", 1, 12 * MIB));
	rig_evict(rig, "f", TIER_DISK);
	struct handle *file = rig_opened(rig, "f", O_RDWR);

	assert_ok(rig_unlink(rig, "f"));
	assert_ok(rig_write_at(file, 2, 0, 12 * MIB));
	assert_ok(rig_verify_at(file, 2, 0, 12 * MIB));
	engine_close(file);
}

EngineTest(pressure, a_cache_file_is_not_changed_while_the_catalog_calls_it_whole)
{
	struct rig *rig = start_engine(.class = "cache");

	assert_ok(rig_put(rig, "f", 1, 1000));
	assert_equal(gauge_of(rig, files), 1);
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
	int first = rig_write_at(file, 2, 0, 500), second = rig_write_at(file, 2, 0, 500);

	rig_kill(rig);
	syscall_fault_clear();
	assert_that(first && second);
	assert_ok(rig_verify(rig_start(rig), "f", 1, 1000));
}

EngineTest(pressure, loans_leave_room_for_a_read_across_two_pages)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);
	const uint64_t sizes[] = {2 * MIB + 1, 2 * MIB - 1};
	int loans[COUNT_OF(sizes)];
	size_t count = 0;

	assert_ok(rig_put(rig, "cold", 1, 8 * MIB));
	rig_evict(rig, "cold", TIER_DISK);
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		assert_ok(rig_put(rig, strf("lent%zu", i), 2, sizes[i]));
		struct handle *borrower = rig_opened(rig, strf("lent%zu", i), O_RDONLY);

		count += !engine_lend(borrower, 0, &loans[count]);
		engine_close(borrower);
	}
	struct handle *reader = rig_opened(rig, "cold", O_RDONLY);

	assert_that(count > 0);
	assert_ok(rig_verify_at(reader, 1, 2 * MIB - 100, 200));
	engine_close(reader);
	while (count)
		assert_sys(close(loans[--count]));
}

static int spill_old(struct rig *rig)
{
	rig_evict(rig, "old", TIER_DISK);
	return 0;
}

EngineTest(pressure, a_victim_that_was_being_spilled_goes_next)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 8 * MIB, .class = "cache",
	                               .disk_io = DISK_IO_THREADS);

	assert_ok(rig_put(rig, "old", 1, MIB));
	fail_syscall(SYSCALL_WRITE, .path = DATA_FILES, .freeze = true, .times = 1);
	struct background *spill = background_start(spill_old, rig);

	wait_until(syscall_fault_hits());
	rig_put_many(rig, "f", 60, MIB);
	syscall_fault_clear();
	assert_ok(background_result(spill));
	uint64_t dropped = counter_of(rig, dropped_files);

	/* A stat would prefetch the file. */
	for (unsigned i = 0; strstr(rig_names(rig, ""), "old"); i++)
		assert_ok(rig_put(rig, strf("g%u", i), i, MIB));
	assert_that(counter_of(rig, dropped_files) - dropped <= 6);
}
