/* Leftovers: memory files that a process still holds when the engine restarts after a crash. */
#include "tests/engine/rig.h"

static int borrow(struct rig *rig, const char *path)
{
	struct handle *handle = rig_opened(rig, path, O_RDONLY);
	int fd;

	assert_ok(engine_lend(handle, 0, &fd));
	engine_close(handle);
	return fd;
}

/* Leaves a full tier, and a reader that holds "model", of which only the first 4 MiB are saved. */
static int crash_under_a_reader(struct rig *rig)
{
	struct handle *file = rig_opened(rig, "model", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(file, 1, 0, 4 * MIB));
	rig_fsync(rig, "model");
	/* Write-back would save the rest, through the descriptor that the fsync() has opened. */
	fake_clock_stop();
	fail_syscall(SYSCALL_OPEN, .path = "data/*", .error = EROFS);
	assert_ok(rig_write_at(file, 1, 4 * MIB, 11 * MIB));
	assert_ok(rig_close(file));
	int reader = borrow(rig, "model");

	rig_put_many(rig, "f", 12, MIB);
	rig_kill(rig);
	fake_clock_resume();
	syscall_fault_clear();
	return reader;
}

EngineTest(leftovers, keep_their_bytes_when_memory_has_no_room_for_a_copy)
{
	struct rig *rig = start_engine(0);
	int reader = crash_under_a_reader(rig);

	for (int crashes = 0; crashes < 2; crashes++) {
		rig_verify_many(rig_start(rig), "f", 12, MIB);
		assert_ok(rig_verify(rig, "model", 1, 15 * MIB));
		assert_ok(sample_verify_at(reader, 1, 0, 15 * MIB));
		rig_kill(rig);
	}
	assert_ok(rig_put(rig_start(rig), "model", 2, MIB));
	assert_ok(sample_verify_at(reader, 1, 0, 15 * MIB));
	assert_sys(close(reader));
}

EngineTest(leftovers, that_can_be_copied_nowhere_stop_the_start)
{
	struct rig *rig = start_engine(0);
	int reader = crash_under_a_reader(rig);

	fail_syscall(SYSCALL_OPEN, .path = "data/*", .error = ENOSPC);
	assert_error(rig_try_start(rig), ENOSPC);
	assert_contains(rig->problem.text, "model");
	assert_ok(sample_verify_at(reader, 1, 0, 15 * MIB));
	assert_sys(close(reader));
	rig_start(rig);
	syscall_fault_clear();
	assert_ok(rig_verify(rig, "model", 1, 15 * MIB));
}

EngineTest(leftovers, stay_until_the_catalog_names_their_copy)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_OPEN, .path = "data/*", .error = EROFS);
	assert_ok(rig_put(rig, "f", 1, KIB));
	int reader = borrow(rig, "f");

	rig_kill(rig);
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
	assert_that(rig_try_start(rig) != 0);
	syscall_fault_clear();
	assert_ok(rig_verify(rig_start(rig), "f", 1, KIB));
	assert_sys(close(reader));
}

static void assert_leftovers_count(struct rig *rig)
{
	assert_ok(rig_put(rig, "model", 1, 15 * MIB));
	rig_fsync(rig, "model");
	int reader = borrow(rig, "model");

	rig_kill(rig);
	rig_put_many(rig_start(rig), "f", 40, MIB);
	assert_that(gauge_of(rig, memory_limit_bytes) <= 17 * MIB);
	rig_verify_many(rig, "f", 40, MIB);
	assert_sys(close(reader));
	wait_until(gauge_of(rig, memory_limit_bytes) == 32 * MIB);
	wait_until(folder_bytes(rig->memory_dir) <= gauge_of(rig, memory_used_bytes));
}

EngineTest(leftovers, count_against_the_budget_until_they_are_let_go)
{
	assert_leftovers_count(start_engine(0));
}

EngineTest(leftovers, count_on_a_tmpfs_with_room_to_spare_too)
{
	assert_leftovers_count(start_engine(.memory_parent = "/dev/shm"));
}

EngineTest(leftovers, that_are_larger_than_a_new_budget_leave_room_to_write)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "model", 1, 12 * MIB));
	rig_fsync(rig, "model");
	int reader = borrow(rig, "model");

	rig_kill(rig);
	rig->config.memory = 8 * MIB;
	rig_put_many(rig_start(rig), "f", 10, 3 * MIB);
	assert_ok(sample_verify_at(reader, 1, 0, 12 * MIB));
	assert_sys(close(reader));
}

/* A new catalog numbers its files from 1 again, which could reuse the name of an old one. */
EngineTest(leftovers, of_a_catalog_that_was_lost_are_not_written_over)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "old", 99, MIB));
	int reader = borrow(rig, "old");

	rig_kill(rig);
	succeeds(run_program("sh", "-c", "rm \"$0\"/catalog.db*", rig->disk_dir));
	rig_put_many(rig_start(rig), "f", 5, MIB);
	assert_ok(sample_verify_at(reader, 99, 0, MIB));
	assert_sys(close(reader));
	wait_until(gauge_of(rig, memory_limit_bytes) == 32 * MIB);
	rig_kill(rig);
	rig_verify_many(rig_start(rig), "f", 5, MIB);
}

EngineTest(leftovers, outlast_a_start_that_fails_for_another_reason)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_evict(rig, "f", TIER_DISK);
	rig_kill(rig);
	syscall_fault_clear();
	rig->config.sets = WORDS("f/below class=cache");
	assert_error(rig_try_start(rig), ENOTDIR);
	rig->config.sets = NULL;
	assert_ok(rig_verify(rig_start(rig), "f", 1, MIB));
}
