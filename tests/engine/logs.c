/* Files that stay open, or never stop changing, still reach the remote. */
#include "tests/engine/rig.h"

#define LOG scratch_path("remote/log")

static struct rig *with_stopped_clock(void)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	fake_clock_stop();
	return rig;
}

static void pass(int64_t duration)
{
	fake_clock_advance(duration);
	wait_for_idle_threads();
}

/* The log is left open, with 100 bytes that are fsynced and 100 that are not. */
static struct handle *fsynced_log(struct rig *rig)
{
	struct handle *writer = rig_opened(rig, "log", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(writer, 1, 0, 100));
	rig_fsync(rig, "log");
	assert_ok(rig_write_at(writer, 1, 100, 100));
	return writer;
}

static int sync_without_limit(struct rig *rig)
{
	return engine_sync(rig->engine, &as_root, ENGINE_ROOT, &(struct report){0});
}

EngineTest(logs, an_open_file_goes_up_once_a_minute_as_far_as_it_was_fsynced)
{
	struct rig *rig = with_stopped_clock();
	struct handle *writer = fsynced_log(rig);

	pass(50 * SECOND);
	assert_that(!path_exists(LOG));
	advance_until(SECOND, counter_of(rig, uploads));
	assert_ok(sample_verify(LOG, 1, 100));
	rig_fsync(rig, "log");
	pass(30 * SECOND);
	assert_equal(counter_of(rig, uploads), 1);
	advance_until(2 * SECOND, counter_of(rig, uploads) == 2);
	assert_ok(sample_verify(LOG, 1, 200));
	fake_clock_resume();
	assert_ok(rig_close(writer));
}

EngineTest(logs, sync_covers_what_was_fsynced_or_fails)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));
	struct handle *writer = fsynced_log(rig);

	rig_sync(rig);
	assert_ok(sample_verify(LOG, 1, 100));
	rig_fsync(rig, "log");
	assert_ok(rig_write_at(writer, 2, 0, 200));
	struct background *sync = background_start(sync_without_limit, rig);

	advance_until(SECOND / 2, background_done(sync));
	assert_error(background_result(sync), EIO);
	/* The next fsync sets its version aside, before that is written over in turn. */
	rig_fsync(rig, "log");
	assert_ok(rig_write_at(writer, 3, 0, 200));
	rig_sync(rig);
	assert_ok(sample_verify(LOG, 2, 200));
	assert_ok(rig_close(writer));
}

EngineTest(logs, sync_covers_what_was_fsynced_before_a_crash)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	fsynced_log(rig);
	struct resumed_file file = {
	        .ino = rig_ino(rig, "log"), .writable = true, .route = ROUTE_DAEMON};

	rig_crash_and_resume(rig, (struct resumption){.files = &file, .file_count = 1});
	rig_sync(rig);
	assert_ok(sample_verify(LOG, 1, 200));
	assert_ok(rig_close(file.handle));
}

/* Every moment that passes finds the file half written. */
static void keep_busy(int flags)
{
	struct rig *rig = with_stopped_clock();
	int64_t began = clock_now();

	for (uint64_t size = 0; !counter_of(rig, uploads); size += flags & O_TRUNC ? 0 : 8) {
		struct handle *writer = rig_opened(rig, "log", O_WRONLY | O_CREAT | flags);

		assert_ok(rig_write_at(writer, 1, size, 4));
		pass(SECOND / 2);
		assert_ok(rig_write_at(writer, 1, size + 4, 4));
		assert_ok(rig_close(writer));
		assert_that(clock_now() - began < 30 * SECOND);
	}
	struct stat sent;

	assert_ok(stat(LOG, &sent));
	assert_that(clock_now() - began >= 10 * SECOND && sent.st_size && sent.st_size % 8 == 0);
	assert_ok(sample_verify(LOG, 1, (uint64_t)sent.st_size));
	fake_clock_resume();
}

EngineTest(logs, a_file_that_is_appended_to_without_pause_goes_up_as_it_was_closed)
{
	keep_busy(0);
}

EngineTest(logs, a_file_that_is_rewritten_without_pause_goes_up_as_it_was_closed)
{
	keep_busy(O_TRUNC);
}

EngineTest(logs, a_name_that_is_replaced_without_pause_goes_up)
{
	struct rig *rig = with_stopped_clock();

	for (int i = 0; !path_exists(LOG); i++) {
		assert_ok(rig_put(rig, "tmp", 1, 8));
		assert_ok(rig_rename(rig, "tmp", "log", 0));
		pass(SECOND / 2);
		assert_that(i < 60);
	}
	fake_clock_resume();
}

EngineTest(logs, appends_with_pauses_do_not_cost_an_upload_each)
{
	struct rig *rig = with_stopped_clock();

	for (uint64_t size = 0; size < 15; size++) {
		struct handle *writer = rig_opened(rig, "log", O_WRONLY | O_CREAT);

		assert_ok(rig_write_at(writer, 1, size, 1));
		assert_ok(rig_close(writer));
		pass(SECOND);
		pass(SECOND);
	}
	assert_that(counter_of(rig, uploads) <= 5);
	advance_until(SECOND, !sample_verify(LOG, 1, 15));
	fake_clock_resume();
}

EngineTest(logs, a_half_written_file_that_becomes_keep_waits_for_its_writer)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"), .class = "cache",
	                               .sets = WORDS("d ttl=none"));

	fake_clock_stop();
	assert_ok(rig_put(rig, "d/log", 1, 100));
	struct handle *writer = rig_opened(rig, "d/log", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, 50));
	rig_set(rig, "d", "class=keep");
	fake_clock_run_for(5 * SECOND);
	assert_that(!path_exists(scratch_path("remote/d/log")));
	assert_ok(rig_close(writer));
	fake_clock_resume();
}

EngineTest(logs, a_version_that_is_set_aside_gives_way_to_a_writer)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB, .disk = 16 * MIB);
	int refused = proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT",
	                           .target = KEY("log"), .status = 400,
	                           .body = S3_ERROR("InvalidRequest"));

	assert_ok(rig_put(rig, "log", 1, 10 * MIB - 1));
	assert_error(sync_without_limit(rig), EIO);
	assert_ok(rig_put(rig, "log", 2, 10 * MIB - 1));
	proxy_remove(rig->proxy, refused);
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "log", 2, 10 * MIB - 1));
}
