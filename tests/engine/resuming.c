/* An engine carries on from the journal of one that was killed. */
#include "tests/engine/rig.h"

#define SIZE (5 * MIB)

static struct handle *resume_with(struct rig *rig, struct handle *handle)
{
	struct handle_facts facts;

	engine_handle_facts(handle, &facts);
	struct resumed_file file = {.ino = facts.ino, .writable = true, .readable = true};

	rig_crash_and_resume(rig, (struct resumption){.files = &file, .file_count = 1});
	assert_that(file.handle);
	return file.handle;
}

EngineTest(resuming, keeps_an_unlinked_file_that_is_larger_than_memory_until_it_is_closed)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);
	struct handle *handle = rig_opened(rig, "f", O_RDWR | O_CREAT);

	assert_ok(rig_unlink(rig, "f"));
	assert_ok(rig_write_at(handle, 1, 0, 4 * SIZE));
	handle = resume_with(rig, resume_with(rig, handle));
	rig_put_many(rig, "other", 2, SIZE);
	assert_ok(rig_verify_at(handle, 1, 0, 4 * SIZE));
	assert_ok(rig_close(handle));
	assert_ok(rig_unlink(rig, "other0"));
	assert_ok(rig_unlink(rig, "other1"));
	wait_until(!gauge_of(rig, disk_used_bytes) && !gauge_of(rig, memory_used_bytes));
	wait_until(!rig_disk_copies(rig)[0]);
}

EngineTest(resuming, does_not_make_half_a_block_outlast_a_kill)
{
	struct rig *rig = start_engine(.class = "cache");
	struct handle *handle = rig_opened(rig, "half", O_RDWR | O_CREAT);

	assert_ok(rig_put(rig, "whole", 1, SIZE));
	assert_ok(rig_write_at(handle, 2, 0, SIZE));
	resume_with(rig, handle);
	rig_kill(rig);
	assert_text(rig_names(rig_start(rig), ""), "whole");
	assert_ok(rig_verify(rig, "whole", 1, SIZE));
}

EngineTest(resuming, still_fails_a_writer_that_had_lost_bytes)
{
	struct rig *rig = start_engine(.class = "cache");
	struct handle *handle = rig_opened(rig, "f", O_RDWR | O_CREAT);

	assert_ok(rig_write_at(handle, 1, 0, SIZE));
	engine_fail_writers(rig->engine, rig_ino(rig, "f"));
	handle = resume_with(rig, handle);
	assert_error(rig_write_at(handle, 1, SIZE, 1), EIO);
	assert_error(rig_close(handle), EIO);
	assert_that(!rig_has(rig, "f"));
}

EngineTest(resuming, shows_which_calls_took_effect)
{
	struct rig *rig = start_engine(.class = "cache");
	struct receipt made = {0}, refused = {0}, unfinished;
	const struct new_node folder = {.mode = S_IFDIR | 0755};
	struct attributes found;

	assert_ok(engine_make(rig->engine, &(struct caller){.receipt = &made}, ENGINE_ROOT, "d",
	                      &folder, &found));
	assert_error(engine_make(rig->engine, &(struct caller){.receipt = &refused}, ENGINE_ROOT,
	                         "d", &folder, &found),
	             EEXIST);
	rig_crash_and_resume(rig, (struct resumption){0});
	assert_that(made.position && !refused.position);
	assert_equal(made.ino, rig_ino(rig, "d"));

	/* This one was signed, and its engine died before it had released the lock. */
	struct shared_log *log;

	assert_ok(shared_log_open("test", -1, &log));
	shared_log_append(log, "committed", 9);
	shared_log_commit(log, 0);
	made.position = 1;
	unfinished = (struct receipt){shared_log_head(log) + 1, 2};
	shared_log_append(log, "lost", 4);
	struct shared_log *next;

	assert_ok(shared_log_open("test", shared_log_fd(log), &next));
	receipt_validate(&made, next);
	receipt_validate(&unfinished, next);
	assert_that(made.position && !unfinished.position);
	shared_log_close(next);
	shared_log_close(log);
}

EngineTest(resuming, needs_no_more_journal_as_time_goes_on)
{
	struct rig *rig = start_engine(.class = "cache");
	struct handle *handle = rig_opened(rig, "busy", O_RDWR | O_CREAT);
	struct stat journal;

	rig_put_many(rig, "idle", 50, KIB);
	for (unsigned i = 0; i < 20000; i++)
		assert_ok(rig_write_at(handle, 1, i, 1));
	assert_sys(fstat(shared_log_fd(rig->journal), &journal));
	assert_that(shared_log_head(rig->journal) > 8 * MIB &&
	            (uint64_t)journal.st_size <= 2 * MIB);
	assert_ok(rig_close(resume_with(rig, handle)));
	assert_ok(rig_verify(rig, "busy", 1, 20000));
	rig_verify_many(rig, "idle", 50, KIB);
}

EngineTest(resuming, does_not_wait_for_the_remote)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, KIB));
	rig_sync(rig);
	proxy_inject(rig->proxy, .kind = FAULT_HOLD);
	/* No timeout can end a wait now. */
	fake_clock_stop();
	rig_crash_and_resume(rig, (struct resumption){0});
	assert_ok(rig_verify(rig, "f", 1, KIB));
}

EngineTest(resuming, keeps_files_that_it_had_yet_to_look_at_when_it_was_killed_again)
{
	struct rig *rig = start_engine(.class = "cache");

	rig_put_many(rig, "f", 3000, KIB);
	assert_that(rig_names(rig, "")[0]); /* commits them */
	uint64_t used = gauge_of(rig, memory_used_bytes);

	for (unsigned i = 0; i < 4; i++) {
		rig_crash_and_resume(rig, (struct resumption){0});
		assert_equal(gauge_of(rig, memory_used_bytes), used);
	}
	rig_stop(rig);
	rig_verify_many(rig_start(rig), "f", 3000, KIB);
}
