/* What an upload waits for, and what sync does meanwhile. */
#include "tests/engine/rig.h"

static int sync_without_limit(struct rig *rig)
{
	return engine_sync(rig->engine, &as_root, ENGINE_ROOT, &(struct report){0});
}

EngineTest(upload_waits, sync_returns_for_a_file_that_is_open_again_but_unchanged)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	assert_ok(rig_put(rig, "f", 1, 100));
	struct handle *writer = rig_opened(rig, "f", O_RDWR);

	assert_ok(engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &(struct report){0}));
	assert_ok(sample_verify(scratch_path("remote/f"), 1, 100));
	assert_ok(rig_close(writer));
}

EngineTest(upload_waits, sync_returns_once_the_version_that_was_closed_is_sent)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT",
	                        .target = KEY("log"), .times = 1);

	assert_ok(rig_put(rig, "log", 1, 100));
	wait_until(proxy_hits(rig->proxy, hold));
	struct handle *writer = rig_opened(rig, "log", O_WRONLY);

	assert_ok(rig_write_at(writer, 1, 100, 100));
	proxy_remove(rig->proxy, hold);
	wait_until(counter_of(rig, uploads));
	assert_ok(engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &(struct report){0}));
	assert_that(test_bucket_has_sample(rig->bucket, "log", 1, 100));
	assert_ok(rig_close(writer));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "log", 1, 200));
}

EngineTest(upload_waits, sync_gives_up_on_a_writer_that_never_closes)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int outage = proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .status = 403,
	                          .body = S3_ERROR("AccessDenied"));

	assert_ok(rig_put(rig, "log", 1, 100));
	struct handle *writer = rig_opened(rig, "log", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 50, 100));
	proxy_remove(rig->proxy, outage);
	struct background *sync = background_start(sync_without_limit, rig);

	advance_until(SECOND / 2, background_done(sync));
	assert_error(background_result(sync), EIO);
	assert_ok(rig_close(writer));
}

EngineTest(upload_waits, appends_do_not_postpone_an_upload_for_ever)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	fake_clock_stop();
	int64_t began = clock_now();

	for (uint64_t size = 0; !path_exists(scratch_path("remote/log")); size++) {
		struct handle *writer = rig_opened(rig, "log", O_WRONLY | O_CREAT);

		assert_ok(rig_write_at(writer, 1, size, 1));
		assert_ok(rig_close(writer));
		assert_that(clock_now() - began < WAIT_MAX);
		fake_clock_advance(SECOND / 4);
		wait_for_idle_threads();
	}
}

EngineTest(upload_waits, an_upload_is_aborted_if_its_file_is_deleted)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST",
	                        .target = "uploads", .times = 1);

	assert_ok(rig_put(rig, "f", 1, MULTIPART_THRESHOLD));
	wait_until(proxy_hits(rig->proxy, hold));
	assert_ok(rig_unlink(rig, "f"));
	proxy_remove(rig->proxy, hold);
	rig_sync(rig);
	assert_equal(counter_of(rig, uploaded_bytes), 0);
	assert_text(test_bucket_files(rig->bucket), "");
	wait_until(test_bucket_unfinished_uploads(rig->bucket) == 0);
}

EngineTest(upload_waits, a_chain_of_renames_waits_for_a_slow_copy_and_downloads_nothing)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f0", 0, 100);
	test_bucket_put_sample(bucket, "f1", 1, 100);
	struct rig *rig = start_engine(.bucket = bucket);

	proxy_inject(rig->proxy, .kind = FAULT_DELAY, .methods = "PUT", .target = KEY("f2"),
	             .delay = 2 * SECOND);
	assert_ok(rig_rename(rig, "f1", "f2", 0));
	assert_ok(rig_rename(rig, "f0", "f1", 0));
	assert_ok(rig_put(rig, "f0", 7, 100));
	rig_sync(rig);
	assert_equal(counter_of(rig, downloaded_bytes), 0);
	assert_that(test_bucket_has_sample(bucket, "f0", 7, 100));
	assert_that(test_bucket_has_sample(bucket, "f1", 0, 100));
	assert_that(test_bucket_has_sample(bucket, "f2", 1, 100));
}
