/* Work that overlaps a client's next step: appends answered early, memory files made early. */
#include "tests/engine/rig.h"

#include <glob.h>
#include <pthread.h>

struct observer {
	struct rig *rig;
	pthread_t thread;
	struct stat seen;
	int answers;
	int64_t answered_at;
};

static void *stat_file(void *context)
{
	struct observer *observer = context;

	assert_ok(rig_stat(observer->rig, "f", &observer->seen));
	return NULL;
}

/* Stats the file the moment that the write is answered, as a client might. */
static void stat_on_answer(void *context)
{
	struct observer *observer = context;

	observer->answers++;
	observer->answered_at = clock_wall();
	assert_ok(-pthread_create(&observer->thread, NULL, stat_file, observer));
}

static void count_answer(void *context)
{
	++*(int *)context;
}

EngineTest(write_behind, a_stat_right_after_the_answer_sees_the_write_and_an_earlier_date)
{
	static const char zeros[ENGINE_PAGE];
	struct observer observer = {.rig = start_engine(0)};
	struct handle *handle = rig_opened(observer.rig, "f", O_WRONLY | O_CREAT);

	for (uint64_t i = 0; i < 8; i++) {
		assert_ok(engine_write_behind(handle, &as_root, i * sizeof(zeros), zeros,
		                              sizeof(zeros), stat_on_answer, &observer));
		assert_ok(-pthread_join(observer.thread, NULL));
		assert_equal(observer.seen.st_size, (i + 1) * sizeof(zeros));
		/* A later date would make sync take a closed file for one still being written. */
		assert_that(observer.seen.st_ctim.tv_sec * SECOND + observer.seen.st_ctim.tv_nsec <=
		            observer.answered_at);
	}
	assert_equal(observer.answers, 8);
	assert_ok(rig_close(handle));
}

static void fail_next_copy(struct rig *rig)
{
	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->memory_dir), .error = EFBIG,
	             .times = 1);
}

static struct handle *fail_second_append(struct rig *rig, const char *path)
{
	static const char zeros[ENGINE_PAGE];
	struct handle *handle = rig_opened(rig, path, O_WRONLY | O_CREAT);
	int answers = 0;

	assert_ok(engine_write(handle, &as_root, 0, zeros, ENGINE_PAGE));
	fail_next_copy(rig);
	assert_ok(engine_write_behind(handle, &as_root, ENGINE_PAGE, zeros, MIB, count_answer,
	                              &answers));
	assert_equal(engine_write_behind(handle, &as_root, ENGINE_PAGE + MIB, zeros, MIB,
	                                 count_answer, &answers),
	             -EFBIG);
	assert_equal(answers, 1);
	return handle;
}

EngineTest(write_behind, a_copy_that_fails_leaves_an_error_and_a_prefix_or_a_miss)
{
	struct rig *rig = start_engine(.sets = WORDS("c class=cache"));
	struct stat stat;

	assert_equal(rig_close(fail_second_append(rig, "f")), -EFBIG);
	assert_ok(rig_stat(rig, "f", &stat));
	assert_equal(stat.st_size, ENGINE_PAGE);
	engine_close(fail_second_append(rig, "c/f"));
	assert_that(!rig_has(rig, "c/f"));
}

static uint64_t block;

static int open_block(struct rig *rig)
{
	struct handle *handle;
	int err = engine_open(rig->engine, &as_root, block, O_RDONLY, &handle);

	if (!err)
		engine_close(handle);
	return err;
}

/* A call that is started between the answer to an append and its copy. */
struct before_copy {
	struct rig *rig;
	struct background *call;
};

static void open_before_failing_copy(void *context)
{
	struct before_copy *state = context;

	state->call = background_start(open_block, state->rig);
	wait_until(gauge_of(state->rig, open_files) == 2);
	fail_next_copy(state->rig);
}

EngineTest(write_behind, an_open_that_waits_for_a_copy_that_fails_gets_no_short_block)
{
	static const char zeros[MIB];
	struct before_copy state = {.rig = start_engine(.class = "cache")};
	struct handle *handle = rig_opened(state.rig, "f", O_WRONLY | O_CREAT);

	block = rig_ino(state.rig, "f");
	assert_ok(rig_write_at(handle, 1, 0, ENGINE_PAGE));
	assert_ok(engine_write_behind(handle, &as_root, ENGINE_PAGE, zeros, sizeof(zeros),
	                              open_before_failing_copy, &state));
	assert_error(background_result(state.call), ESTALE);
	engine_close(handle);
}

static int replace_old(struct rig *rig)
{
	return rig_rename(rig, "new", "old", 0);
}

static void save_and_rename_before_copy(void *context)
{
	struct before_copy *state = context;

	rig_sync(state->rig);
	state->call = background_start(replace_old, state->rig);
	wait_for_idle_threads();
}

EngineTest(write_behind, a_rename_over_a_durable_file_saves_the_append_that_was_answered)
{
	static char tail[MIB];
	struct rig *rig = start_engine(0);
	struct before_copy state = {.rig = rig};
	struct handle *handle = rig_opened(rig, "new", O_WRONLY | O_CREAT);

	assert_ok(rig_put(rig, "old", 1, MIB));
	assert_ok(rig_write_at(handle, 2, 0, ENGINE_PAGE));
	sample_fill(2, ENGINE_PAGE, tail, sizeof(tail));
	assert_ok(engine_write_behind(handle, &as_root, ENGINE_PAGE, tail, sizeof(tail),
	                              save_and_rename_before_copy, &state));
	assert_ok(background_result(state.call));
	assert_ok(rig_close(handle));
	rig_fsync(rig, "");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "old", 2, ENGINE_PAGE + sizeof(tail)));
}

static size_t count_memory_files(const struct rig *rig)
{
	glob_t found = {0};
	size_t count =
	        glob(strf("%s/*[0-9]*", rig->memory_dir), 0, NULL, &found) ? 0 : found.gl_pathc;

	globfree(&found);
	return count;
}

EngineTest(write_behind, a_memory_file_that_was_made_in_vain_goes_with_its_handle)
{
	struct rig *rig = start_engine(0);

	/* The names are numbers in hexadecimal, and from 16 on each has a decimal digit. */
	rig_put_many(rig, "empty", 16, 0);
	struct handle *handle = rig_opened(rig, "f", O_WRONLY | O_CREAT);

	engine_expect_write(rig->engine, rig_ino(rig, "f"));
	assert_equal(count_memory_files(rig), 1);
	assert_ok(rig_close(handle));
	engine_expect_write(rig->engine, rig_ino(rig, "f"));
	wait_until(!count_memory_files(rig));
}

EngineTest(write_behind, a_memory_file_that_was_made_early_serves_after_a_crash)
{
	struct rig *rig = start_engine(0);

	rig_opened(rig, "f", O_RDWR | O_CREAT);
	struct resumed_file file = {.ino = rig_ino(rig, "f"), .writable = true, .readable = true};

	engine_expect_write(rig->engine, file.ino);
	rig_crash_and_resume(rig, (struct resumption){.files = &file, .file_count = 1});
	assert_ok(rig_truncate(rig, "f", MIB));
	assert_that(reads_as_zeros(file.handle, 0, MIB));
	assert_ok(rig_write_at(file.handle, 1, 0, 3 * MIB));
	assert_ok(rig_close(file.handle));
	rig_kill(rig);
	assert_ok(rig_verify(rig_start(rig), "f", 1, 3 * MIB));
}
