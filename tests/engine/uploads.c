/* What reaches the bucket, and in which order. */
#include "tests/engine/rig.h"

static struct rig *with_bucket(void)
{
	return start_engine(.bucket = test_bucket_create());
}

/* Holds uploads of the key f, and returns once one is held. */
static int hold_upload(struct rig *rig, uint64_t seed)
{
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT",
	                        .target = KEY("f"), .times = 1);

	assert_ok(rig_put(rig, "f", seed, MIB));
	fake_clock_run_for(UPLOAD_DELAY_PASSED);
	wait_until(proxy_hits(rig->proxy, hold));
	return hold;
}

static int sync_all(struct rig *rig)
{
	return engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &(struct report){0});
}

/* Gives later requests the time to overtake the held one, which they must not do. */
static void release_and_sync(struct rig *rig, int hold)
{
	struct background *sync = background_start(sync_all, rig);

	fake_clock_run_for(SECOND);
	assert_that(!background_done(sync));
	proxy_remove(rig->proxy, hold);
	assert_ok(background_result(sync));
	wait_until(proxy_in_flight(rig->proxy) == 0);
}

EngineTest(uploads, start_by_themselves_and_skip_temporary_names)
{
	struct rig *rig = with_bucket();

	fake_clock_stop();
	assert_ok(rig_put(rig, "f.tmp", 1, MIB));
	fake_clock_run_for(900 * MILLISECOND);
	assert_ok(rig_rename(rig, "f.tmp", "f", 0));
	fake_clock_run_for(UPLOAD_DELAY_PASSED);
	fake_clock_resume();
	wait_until(test_bucket_has_sample(rig->bucket, "f", 1, MIB));
	assert_equal(proxy_count(rig->proxy, NULL, "f.tmp"), 0);
	wait_until(gauge_of(rig, backlog_files) + gauge_of(rig, backlog_bytes) == 0);
}

EngineTest(uploads, wait_for_the_last_writer)
{
	struct rig *rig = with_bucket();
	struct handle *writer = rig_opened(rig, "f", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(writer, 1, 0, 100));
	assert_ok(engine_flush(writer, &as_root));
	assert_ok(rig_put(rig, "later", 2, 100));
	wait_until(test_bucket_has(rig->bucket, "later"));
	assert_equal(proxy_count(rig->proxy, "PUT", KEY("f")), 0);
	assert_ok(rig_write_at(writer, 1, 100, 100));
	assert_ok(rig_close(writer));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, 200));
}

EngineTest(uploads, of_one_key_land_in_order)
{
	struct rig *rig = with_bucket();
	int hold = hold_upload(rig, 1);

	assert_ok(rig_put(rig, "t", 2, 100));
	assert_ok(rig_rename(rig, "t", "f", 0));
	release_and_sync(rig, hold);
	assert_text(test_bucket_files(rig->bucket), "f");
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, 100));
}

EngineTest(uploads, do_not_bring_a_deleted_file_back)
{
	struct rig *rig = with_bucket();
	int hold = hold_upload(rig, 1);

	assert_ok(rig_unlink(rig, "f"));
	release_and_sync(rig, hold);
	rig_refresh(rig);
	assert_text(test_bucket_files(rig->bucket), "");
	assert_text(rig_names(rig, ""), "");
}

EngineTest(uploads, that_land_late_are_put_right)
{
	struct rig *rig = with_bucket();
	int late = proxy_inject(rig->proxy, .kind = FAULT_LATE, .methods = "PUT",
	                        .target = KEY("f"), .times = 1);

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	assert_ok(rig_put(rig, "f", 2, 200));
	rig_sync(rig);
	proxy_remove(rig->proxy, late);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	rig_refresh(rig);
	assert_ok(rig_verify(rig, "f", 2, 200));
	wait_until(test_bucket_has_sample(rig->bucket, "f", 2, 200));
}

EngineTest(uploads, send_a_frozen_version)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB);
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST");

	assert_ok(rig_put(rig, "f", 1, 13 * MIB));
	wait_until(proxy_hits(rig->proxy, hold));
	struct handle *writer = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, 13 * MIB));
	rig_fsync(rig, "f");
	proxy_remove(rig->proxy, hold);
	wait_until(proxy_count(rig->proxy, "POST DELETE", "uploadId="));
	wait_until(proxy_in_flight(rig->proxy) == 0);
	assert_that(!test_bucket_has(rig->bucket, "f") ||
	            test_bucket_has_sample(rig->bucket, "f", 1, 13 * MIB));
	assert_ok(rig_close(writer));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, 13 * MIB));
}

EngineTest(uploads, of_keep_go_before_cache)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = "cache",
	                               .sets = WORDS("ckpt class=keep"));
	struct proxy_request request;
	size_t blocks_before = 0;

	rig_sync(rig);
	int hold =
	        proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = "block");

	rig_put_many(rig, "block", 100, 100);
	assert_ok(rig_put(rig, "ckpt/f", 1, 100));
	wait_until(proxy_hits(rig->proxy, hold));
	release_and_sync(rig, hold);
	for (size_t i = 0; proxy_logged(rig->proxy, i, &request); i++) {
		if (strstr(request.target, KEY("ckpt/f")))
			break;
		blocks_before += strstr(request.target, "block") != NULL;
	}
	assert_that(blocks_before < 60, "%zu blocks went first", blocks_before);
}

EngineTest(uploads, that_keep_failing_hold_up_no_others_and_are_named)
{
	struct rig *rig = with_bucket();
	struct findings *found = findings_create();

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .target = KEY("bad"),
	             .status = 400, .body = S3_ERROR("InvalidRequest"));
	rig_put_many(rig, "bad", 12, 100);
	assert_ok(rig_mkdir(rig, "d"));
	rig_put_many(rig, "d/f", 3, 100);
	assert_ok(engine_sync(rig->engine, within(WAIT_MAX), rig_ino(rig, "d"), &found->report));
	assert_text(test_bucket_files(rig->bucket), "d/f0 d/f1 d/f2");
	assert_error(engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &found->report), EIO);
	assert_contains(found->text, "bad11");
	assert_contains(found->text, "InvalidRequest");
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "bad11", 11, 100));
}

EngineTest(uploads, leave_a_very_sparse_file_local_and_say_so)
{
	struct rig *rig = with_bucket();
	struct findings *found = findings_create();

	assert_ok(rig_put(rig, "sparse", 1, 100));
	assert_ok(rig_truncate(rig, "sparse", 2 * GIB));
	assert_ok(rig_put(rig, "dense", 2, 100));
	int err = engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &found->report);

	assert_that(err && err != -ETIMEDOUT, "%d", err);
	assert_contains(found->text, "sparse");
	assert_contains(found->text, "holes");
	assert_text(test_bucket_files(rig->bucket), "dense");
}

EngineTest(uploads, drain_at_a_stop)
{
	struct rig *rig = with_bucket();

	rig_put_many(rig, "f", 3, MIB);
	rig_check(rig);
	assert_ok(engine_stop(rig->engine, WAIT_MAX));
	rig->engine = NULL;
	remote_close(rig->remote);
	assert_text(test_bucket_files(rig->bucket), "f0 f1 f2");
}

EngineTest(renames, of_remote_files_are_copies_in_the_bucket)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "a/x", 1, MIB);
	test_bucket_put_sample(bucket, "a/b/y", 2, MIB);
	struct rig *rig = start_engine(.bucket = bucket);

	assert_ok(rig_rename(rig, "a", "z", 0));
	rig_sync(rig);
	assert_text(test_bucket_files(bucket), "z/b/y z/x");
	assert_equal(counter_of(rig, downloaded_bytes), 0);
	assert_text(rig_names(rig, ""), "z");
	assert_ok(rig_verify(rig, "z/b/y", 2, MIB));
}

EngineTest(renames, in_a_cycle_lose_nothing)
{
	struct rig *rig = with_bucket();

	rig_put_many(rig, "f", 3, MIB);
	rig_evict(rig, "", TIER_REMOTE);
	assert_ok(rig_rename(rig, "f0", "t", 0));
	assert_ok(rig_rename(rig, "f1", "f0", 0));
	assert_ok(rig_rename(rig, "f2", "f1", 0));
	assert_ok(rig_rename(rig, "t", "f2", 0));
	rig_kill(rig);
	rig_sync(rig_start(rig));
	assert_text(test_bucket_files(rig->bucket), "f0 f1 f2");
	for (unsigned i = 0; i < 3; i++)
		assert_that(test_bucket_has_sample(rig->bucket, strf("f%u", i), (i + 1) % 3, MIB));
}

EngineTest(renames, keep_the_old_object_until_it_has_been_copied)
{
	struct rig *rig = with_bucket();

	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_evict(rig, "f", TIER_REMOTE);
	int hold =
	        proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = KEY("g"));

	assert_ok(rig_rename(rig, "f", "g", 0));
	assert_ok(rig_put(rig, "f", 2, 100));
	release_and_sync(rig, hold);
	assert_that(test_bucket_has_sample(rig->bucket, "g", 1, MIB));
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, 100));
}

EngineTest(renames, between_file_and_directory_never_leave_both_keys)
{
	struct rig *rig = with_bucket();

	assert_ok(rig_put(rig, "a", 1, 100));
	rig_evict(rig, "a", TIER_REMOTE);
	assert_ok(rig_rename(rig, "a", "t", 0));
	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_rename(rig, "t", "a/b", 0));
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "a/b");
	assert_ok(rig_rename(rig, "a/b", "t", 0));
	assert_ok(rig_rmdir(rig, "a"));
	assert_ok(rig_rename(rig, "t", "a", 0));
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "a");
	assert_that(test_bucket_has_sample(rig->bucket, "a", 1, 100));
}

EngineTest(deletions, wait_for_a_reader_that_needs_the_object)
{
	const char *folder = scratch_folder("remote"), *object = strf("%s/f", folder);

	assert_ok(sample_write(object, 1, ENGINE_WHOLE_FILE + MIB));
	struct rig *rig = start_engine(.folder = folder);
	struct handle *reader = rig_opened(rig, "f", O_RDONLY);

	assert_ok(rig_unlink(rig, "f"));
	assert_ok(rig_put(rig, "later", 2, 100));
	wait_until(path_exists(strf("%s/later", folder)));
	assert_ok(rig_verify_at(reader, 1, ENGINE_WHOLE_FILE, MIB));
	engine_close(reader);
	wait_until(!path_exists(object));
}

EngineTest(deletions, go_in_batches)
{
	struct rig *rig = with_bucket();

	rig_put_many(rig, "f", 100, 10);
	rig_sync(rig);
	proxy_clear_log(rig->proxy);
	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST DELETE");
	for (unsigned i = 0; i < 100; i++)
		assert_ok(rig_unlink(rig, strf("f%u", i)));
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "");
	assert_that(rig_requests(rig, "POST DELETE") <= 30);
}
