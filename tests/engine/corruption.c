/* Data is set aside or removed only on proof of damage. Any other error stops the start. */
#include "tests/engine/rig.h"

#include <sqlite3.h>
#include <stdio.h>

static void run_sql(struct rig *rig, const char *sql)
{
	sqlite3 *catalog;

	assert_ok(sqlite3_open(strf("%s/catalog.db", rig->disk_dir), &catalog));
	assert_ok(sqlite3_exec(catalog, sql, NULL, NULL, NULL));
	assert_ok(sqlite3_close(catalog));
}

static bool has_set_aside(struct rig *rig)
{
	return strstr(folder_names(rig->disk_dir), "damaged-") != NULL;
}

static struct rig *stopped_with_files(void)
{
	struct rig *rig = start_engine(0);

	rig_put_many(rig, "f", 3, MIB);
	rig_stop(rig);
	return rig;
}

EngineTest(corruption, a_statement_that_sqlite_refuses_stops_the_start)
{
	struct rig *rig = stopped_with_files();

	run_sql(rig, "ALTER TABLE notes RENAME TO other");
	assert_that(rig_try_start(rig) != 0);
	assert_contains(rig->problem.text, "no such table: notes");
	assert_contains(rig->problem.text, "nothing was changed");
	assert_that(!has_set_aside(rig));
	run_sql(rig, "ALTER TABLE other RENAME TO notes");
	rig_verify_many(rig_start(rig), "f", 3, MIB);
}

/* SQLite reports some failed reads as corruption. */
EngineTest(corruption, a_catalog_that_cannot_be_read_is_not_damaged)
{
	struct rig *rig = stopped_with_files();

	for (unsigned times = 0; times <= 1; times++) {
		bool reached = true;

		for (unsigned skip = 0; reached; skip++) {
			fail_syscall(SYSCALL_READ, .path = "*/catalog.db", .error = EIO,
			             .skip = skip, .times = times);
			int err = rig_try_start(rig);

			syscall_fault_clear();
			reached = syscall_fault_hits() > 0;
			assert_that(reached || (skip > 0 && !err));
			assert_that(!has_set_aside(rig), "after read %u failed", skip);
			if (!err)
				rig_stop(rig);
		}
	}
	rig_verify_many(rig_start(rig), "f", 3, MIB);
}

/* The files are only in memory, and their rows lie beyond what a large catalog's start checks. */
EngineTest(corruption, a_row_that_cannot_be_read_keeps_its_memory_file)
{
	struct rig *rig = start_engine(.class = "cache");
	bool reached = true;

	rig_put_many(rig, "f", 100, KIB);
	assert_equal(gauge_of(rig, files), 100);
	rig_kill(rig);
	run_sql(rig, "CREATE TABLE padding AS SELECT zeroblob(33 << 20)");
	for (unsigned skip = 0; reached; skip++) {
		fail_syscall(SYSCALL_READ, .path = "*/catalog.db*", .error = ENOMEM, .skip = skip,
		             .times = 1);
		int err = rig_try_start(rig);

		syscall_fault_clear();
		reached = syscall_fault_hits() > 0;
		rig_verify_many(err ? rig_start(rig) : rig, "f", 100, KIB);
		rig_kill(rig);
		run_sql(rig, "PRAGMA wal_checkpoint(TRUNCATE)");
	}
}

EngineTest(corruption, a_damaged_row_does_not_stop_the_others)
{
	struct rig *rig = start_engine(.class = "cache");

	rig_put_many(rig, "f", 3, KIB);
	assert_equal(gauge_of(rig, files), 3);
	rig_kill(rig);
	run_sql(rig, "UPDATE nodes SET recorded = zeroblob(64) WHERE name = CAST('f2' AS BLOB)");
	rig_verify_many(rig_start(rig), "f", 2, KIB);
	assert_error(rig_verify(rig, "f2", 2, KIB), EIO);
}

/* A new catalog would later sweep away the data that it could not see. */
EngineTest(corruption, data_that_cannot_be_listed_is_not_taken_for_none)
{
	struct rig *rig = stopped_with_files();

	assert_sys(unlink(strf("%s/catalog.db", rig->disk_dir)));
	fail_syscall(SYSCALL_OPEN, .path = "[0-9a-f][0-9a-f]", .error = EACCES);
	assert_error(rig_try_start(rig), EACCES);
	syscall_fault_clear();
	assert_that(has_set_aside(rig_start(rig)));
}

/* SQLite deletes a log that has no database. */
EngineTest(corruption, the_log_of_a_missing_catalog_is_set_aside_too)
{
	struct rig *rig = start_engine(0);

	rig_kill(rig);
	write_text(strf("%s/catalog.db-wal", rig->disk_dir), "the latest changes");
	assert_sys(unlink(strf("%s/catalog.db", rig->disk_dir)));
	rig_start(rig);
	assert_text(succeeds(run_program("sh", "-c", "cat \"$0\"/damaged-*/catalog.db-wal",
	                                 rig->disk_dir)),
	            "the latest changes");
}

EngineTest(corruption, a_disk_copy_that_cannot_be_opened_is_not_dropped)
{
	struct rig *rig = start_engine(.class = "cache");

	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_evict(rig, "f", TIER_DISK);
	fail_syscall(SYSCALL_OPEN, .path = "data/*", .error = EACCES);
	assert_error(rig_verify(rig, "f", 1, MIB), ENOENT);
	assert_that(engine_check(rig->engine, &as_root, ENGINE_ROOT, true, &(struct report){0}));
	syscall_fault_clear();
	assert_ok(rig_verify(rig, "f", 1, MIB));
}

EngineTest(corruption, a_disk_copy_that_an_upload_cannot_read_is_not_dropped)
{
	struct rig *rig = start_engine(.class = "cache", .folder = scratch_folder("remote"));

	fail_syscall(SYSCALL_READ, .path = "*/staging/*", .error = ENOMEM);
	struct handle *file = rig_opened(rig, "f", O_WRONLY | O_CREAT);

	/* It is larger than memory, so some of it is on disk alone. */
	assert_ok(rig_write_at(file, 1, 0, 40 * MIB));
	assert_ok(rig_close(file));
	wait_until(counter_of(rig, upload_failures) || !rig_has(rig, "f"));
	syscall_fault_clear();
	rig_sync(rig);
	assert_ok(sample_verify(scratch_path("remote/f"), 1, 40 * MIB));
}

EngineTest(corruption, found_by_the_upload_of_a_block_does_not_hold_up_its_deletion)
{
	struct rig *rig = start_engine(.class = "cache", .folder = scratch_folder("remote"));

	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_evict(rig, "f", TIER_REMOTE);
	fake_clock_stop();
	assert_ok(rig_put(rig, "f", 2, MIB));
	rig_evict(rig, "f", TIER_DISK);
	for (const char **copy = rig_disk_copies(rig); *copy; copy++)
		damage_file(*copy, 5);
	advance_until(SECOND, !path_exists(scratch_path("remote/f")));
	assert_that(!rig_has(rig, "f"));
	assert_equal(counter_of(rig, upload_failures), 0);
}

static int write_anew(struct rig *rig)
{
	return rig_put(rig, "f", 2, KIB);
}

/* A power loss leaves such blocks, and the lookup before the open starts the load. */
EngineTest(corruption, found_in_a_block_that_is_being_replaced_does_not_cost_the_new_one)
{
	struct rig *rig = start_engine(.class = "cache");

	assert_ok(rig_put(rig, "f", 1, KIB));
	rig_evict(rig, "f", TIER_DISK);
	damage_file(rig_disk_copies(rig)[0], 5);
	fail_syscall(SYSCALL_READ, .path = DATA_FILES, .freeze = true);
	engine_prefetch(rig->engine, &(struct prefetch){.ino = rig_ino(rig, "f")}, 1);
	wait_until(syscall_fault_hits());
	struct background *writer = background_start(write_anew, rig);

	wait_for_idle_threads();
	syscall_fault_clear();
	assert_ok(background_result(writer));
	assert_ok(rig_verify(rig, "f", 2, KIB));
}
