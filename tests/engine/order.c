/* order=safe: what waits for what, and that nothing waits for ever. */
#include "tests/engine/cold_catalog.h"
#include "tests/engine/rig.h"

#define SHARD (64 * KIB)

/* The bucket starts with the whole checkpoint `old`. */
static struct rig *with_checkpoint(void)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "old/data", 1, SHARD);
	test_bucket_put_sample(bucket, "old/marker", 2, 10);
	return start_engine(.bucket = bucket);
}

static int hold(struct rig *rig, const char *target)
{
	return proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = target);
}

static int refuse(struct rig *rig, const char *target, int status, const char *body)
{
	return proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .target = target,
	                    .status = status, .body = body);
}

static void save(struct rig *rig, const char *dir)
{
	assert_ok(rig_mkdir(rig, dir));
	assert_ok(rig_put(rig, strf("%s/shard", dir), 1, SHARD));
	assert_ok(rig_put(rig, strf("%s/marker", dir), 2, 10));
}

/* A file that waits for nothing goes up last, so all that was free to go has gone by then. */
static void let_uploads_go(struct rig *rig)
{
	static unsigned serial;
	const char *name = strf("witness%u", serial++);

	assert_ok(rig_put(rig, name, 1, 2 * SHARD));
	fake_clock_run_for(2 * UPLOAD_DELAY_PASSED);
	wait_until(test_bucket_has(rig->bucket, name));
	wait_for_idle_threads();
}

static int try_sync(struct rig *rig, struct report *report)
{
	return engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, report);
}

EngineTest(order, small_files_follow_larger_ones_in_and_below_their_directory)
{
	struct rig *rig = with_checkpoint();
	int held = hold(rig, "/shard");

	fake_clock_stop();
	assert_ok(rig_put(rig, "latest", 1, 5));
	save(rig, "new");
	fake_clock_resume();
	assert_ok(rig_put(rig, "latest", 2, 5));
	assert_ok(rig_symlink(rig, "new", "link"));
	assert_ok(rig_put(rig, "new/half", 1, SHARD / 2));
	assert_ok(rig_put(rig, "old/beside", 1, 5));
	let_uploads_go(rig);
	wait_until(test_bucket_has(rig->bucket, "new/half") &&
	           test_bucket_has(rig->bucket, "old/beside"));
	assert_equal(proxy_count(rig->proxy, "PUT", "marker") +
	                     proxy_count(rig->proxy, "PUT", "latest") +
	                     proxy_count(rig->proxy, "PUT", "link"),
	             0);
	proxy_remove(rig->proxy, held);
	wait_until(test_bucket_has_sample(rig->bucket, "latest", 2, 5));
}

EngineTest(order, nothing_waits_for_a_later_file_or_under_order_any)
{
	struct rig *rig = with_checkpoint();

	assert_ok(rig_mkdir(rig, "any"));
	rig_set(rig, "any", "order=any");
	assert_ok(rig_put(rig, "any/doomed", 1, 5));
	rig_sync(rig);
	hold(rig, "/shard");
	assert_ok(rig_put(rig, "early", 1, 5));
	assert_ok(rig_unlink(rig, "old/marker"));
	save(rig, "any/new");
	assert_ok(rig_unlink(rig, "any/doomed"));
	fake_clock_run_for(UPLOAD_DELAY_PASSED);
	wait_until(!strcmp(test_bucket_files(rig->bucket), "any/new/marker early old/data"));
	proxy_heal(rig->proxy);
}

EngineTest(order, a_file_counts_as_closed_before_its_release_arrives)
{
	struct rig *rig = with_checkpoint();
	struct handle *shard = rig_opened(rig, "shard", O_WRONLY | O_CREAT);
	int held = hold(rig, "/shard");

	assert_ok(rig_write_at(shard, 1, 0, SHARD));
	assert_ok(engine_flush(shard, &as_root));
	assert_ok(rig_put(rig, "latest", 1, 5));
	engine_close(shard);
	let_uploads_go(rig);
	assert_that(!test_bucket_has(rig->bucket, "latest"));
	proxy_remove(rig->proxy, held);
}

EngineTest(order, the_wait_of_a_deletion_passes_on_and_outlasts_a_crash)
{
	struct rig *rig = with_checkpoint();
	int refused = refuse(rig, "/shard", 403, S3_ERROR("AccessDenied"));

	save(rig, "first");
	assert_ok(rig_unlink(rig, "old/data"));
	save(rig, "second");
	assert_ok(rig_unlink(rig, "first/marker"));
	assert_ok(rig_unlink(rig, "first/shard"));
	let_uploads_go(rig);
	assert_that(test_bucket_has(rig->bucket, "old/data"));
	rig_kill(rig);
	let_uploads_go(rig_start(rig));
	assert_that(test_bucket_has(rig->bucket, "old/data"));
	assert_that(!test_bucket_has(rig->bucket, "second/marker"));
	proxy_remove(rig->proxy, refused);
	rig_sync(rig);
	assert_that(!test_bucket_has(rig->bucket, "old/data"));
}

EngineTest(order, holds_for_what_is_renamed)
{
	struct rig *rig = with_checkpoint();
	int held = hold(rig, "/new/data");

	assert_ok(rig_put(rig, "latest.tmp", 1, 5));
	assert_ok(rig_put(rig, "old/unsent", 1, 5));
	assert_ok(rig_rename(rig, "old", "new", 0));
	assert_ok(rig_rename(rig, "latest.tmp", "latest", 0));
	wait_until(proxy_hits(rig->proxy, held));
	let_uploads_go(rig);
	assert_equal(proxy_count(rig->proxy, "PUT", KEY("new/")), 1);
	assert_that(!test_bucket_has(rig->bucket, "latest"));
	proxy_remove(rig->proxy, held);
}

EngineTest(order, a_refused_shard_holds_the_rest_back_and_sync_says_so)
{
	struct rig *rig = with_checkpoint();
	struct findings *found = findings_create();

	refuse(rig, "/shard", 400, S3_ERROR("InvalidRequest"));
	save(rig, "new");
	assert_ok(rig_unlink(rig, "old/data"));
	assert_error(try_sync(rig, &found->report), EIO);
	assert_contains(found->text, "new/shard goes first");
	assert_text(test_bucket_files(rig->bucket), "old/data old/marker");
	rig_set(rig, "", "order=any");
	wait_until(!strcmp(test_bucket_files(rig->bucket), "new/marker old/marker"));
	proxy_heal(rig->proxy);
}

EngineTest(order, nothing_waits_for_a_file_that_stays_local_or_open)
{
	struct rig *rig = with_checkpoint();

	fake_clock_stop();
	assert_ok(rig_put(rig, "sparse", 1, 100));
	assert_ok(rig_truncate(rig, "sparse", 2 * GIB));
	assert_ok(rig_put(rig, "database", 1, SHARD));
	struct handle *writer = rig_opened(rig, "database", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, 10));
	assert_ok(rig_unlink(rig, "old/data"));
	assert_ok(rig_put(rig, "small", 1, 5));
	fake_clock_advance(601 * SECOND);
	fake_clock_resume();
	wait_until(!strcmp(test_bucket_files(rig->bucket), "old/marker small"));
	assert_ok(rig_close(writer));
	assert_ok(rig_unlink(rig, "sparse"));
}

static void take_keys_from_waiters(struct rig *rig)
{
	assert_ok(rig_rename(rig, "old/marker", "old/tmp", 0));
	assert_ok(rig_put(rig, "old/marker", 3, SHARD));
	assert_ok(rig_rename(rig, "old/tmp", "old/moved", 0));
	assert_ok(rig_put(rig, "old/early", 3, SHARD));
	assert_ok(rig_unlink(rig, "old/data"));
	assert_ok(rig_mkdir(rig, "old/data"));
	assert_ok(rig_rename(rig, "old/early", "old/data/f", 0));
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "old/data/f old/marker old/moved");
	assert_that(test_bucket_has_sample(rig->bucket, "old/moved", 2, 10));
}

EngineTest(order, an_upload_gets_a_key_from_whoever_waits_for_it)
{
	take_keys_from_waiters(with_checkpoint());
}

/* The dispatcher comes to the holder of the key only once the upload has looked at it. */
EngineTest(order, an_upload_gets_a_key_from_a_waiter_that_is_not_kept_in_memory)
{
	make_catalog_cold();
	struct rig *rig = with_checkpoint();

	fake_clock_stop();
	assert_ok(rig_put(rig, "old/new", 3, SHARD));
	rig_put_many(rig, "old/small", 100, 10);
	assert_ok(rig_rename(rig, "old/marker", "old/moved", 0));
	assert_ok(rig_rename(rig, "old/new", "old/marker", 0));
	fake_clock_resume();
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "old/marker", 3, SHARD));
	assert_that(test_bucket_has_sample(rig->bucket, "old/moved", 2, 10));
}

EngineTest(order, a_disk_that_is_full_of_waiting_files_drains)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB, .disk = 24 * MIB);

	assert_ok(rig_put(rig, "shard", 1, 9 * MIB));
	rig_put_many(rig, "small", 24, MIB);
	rig_sync(rig);
}

EngineTest(order, deletions_go_first_if_the_remote_is_full)
{
	struct rig *rig = with_checkpoint();
	int full = refuse(rig, "/shard", 403, S3_ERROR("QuotaExceeded"));

	save(rig, "new");
	assert_ok(rig_unlink(rig, "old/data"));
	advance_until(SECOND, !test_bucket_has(rig->bucket, "old/data"));
	assert_that(!test_bucket_has(rig->bucket, "new/marker"));
	proxy_remove(rig->proxy, full);
}

EngineTest(order, nothing_waits_for_a_file_that_needs_the_room_of_those_who_wait)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "cold", 1, 11 * MIB);
	struct rig *rig = start_engine(.bucket = bucket, .memory = 8 * MIB, .disk = 16 * MIB);
	struct handle *writer = rig_opened(rig, "cold", O_WRONLY);

	fake_clock_stop();
	assert_ok(rig_write_at(writer, 2, 0, 10));
	assert_ok(rig_close(writer));
	rig_put_many(rig, "small", 7, MIB);
	advance_until(SECOND, counter_of(rig, uploads) == 8);
	fake_clock_resume();
}

EngineTest(order, an_fsync_of_a_directory_covers_its_renames_and_deletions)
{
	struct rig *rig = with_checkpoint();

	rig_set(rig, "", "fsync=remote");
	assert_ok(rig_put(rig, "tmp", 1, 5));
	assert_ok(rig_rename(rig, "tmp", "latest", 0));
	assert_ok(rig_unlink(rig, "old/marker"));
	assert_ok(rig_rename(rig, "old", "new", 0));
	rig_fsync(rig, "");
	assert_text(test_bucket_files(rig->bucket), "latest new/data");
	refuse(rig, "/refused", 400, S3_ERROR("InvalidRequest"));
	assert_ok(rig_rename(rig, "new/data", "new/refused", 0));
	assert_error(engine_fsync(rig->engine, within(WAIT_MAX), rig_ino(rig, "new")), EIO);
	proxy_heal(rig->proxy);
}

static void replace_status(struct rig *rig)
{
	assert_ok(rig_put(rig, "tmp", 1, 5));
	assert_ok(rig_rename(rig, "tmp", "status", 0));
}

EngineTest(order, a_deletion_gets_past_a_name_that_is_replaced_during_each_upload)
{
	struct rig *rig = with_checkpoint();
	int first = hold(rig, "/status");
	int later = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT",
	                         .target = "/status", .skip = 1);

	replace_status(rig);
	assert_ok(rig_unlink(rig, "old/data"));
	wait_until(proxy_hits(rig->proxy, first));
	replace_status(rig);
	replace_status(rig);
	let_uploads_go(rig);
	assert_that(test_bucket_has(rig->bucket, "old/data"));
	proxy_remove(rig->proxy, first);
	wait_until(!test_bucket_has(rig->bucket, "old/data"));
	proxy_remove(rig->proxy, later);
}

static int sync_without_limit(struct rig *rig)
{
	return engine_sync(rig->engine, &as_root, ENGINE_ROOT, &(struct report){0});
}

EngineTest(order, a_sync_gets_a_deletion_past_a_stream_of_temporary_files)
{
	struct rig *rig = with_checkpoint();
	int held = hold(rig, "/tmp0");

	assert_ok(rig_put(rig, "tmp0", 1, 5));
	assert_ok(rig_unlink(rig, "old/data"));
	struct background *sync = background_start(sync_without_limit, rig);

	wait_until(proxy_hits(rig->proxy, held));
	fake_clock_stop();
	for (unsigned i = 0; test_bucket_has(rig->bucket, "old/data"); i++) {
		assert_that(i < 100);
		assert_ok(rig_put(rig, strf("tmp%u", i + 1), 1, 5));
		assert_ok(rig_unlink(rig, strf("tmp%u", i)));
		if (!i)
			proxy_remove(rig->proxy, held);
		fake_clock_run_for(SECOND / 2);
		wait_until(!proxy_in_flight(rig->proxy));
	}
	fake_clock_resume();
	assert_ok(background_result(sync));
}

EngineTest(order, a_marker_does_not_slip_out_while_its_checkpoint_is_being_removed)
{
	struct rig *rig = with_checkpoint();

	refuse(rig, "/shard", 400, S3_ERROR("InvalidRequest"));
	save(rig, "new");
	assert_error(try_sync(rig, &(struct report){0}), EIO);
	fake_clock_stop();
	fake_clock_run_for(SECOND);
	assert_ok(rig_unlink(rig, "new/shard"));
	assert_ok(rig_put(rig, "old/witness", 1, 5));
	struct background *sync = background_start(sync_without_limit, rig);

	fake_clock_run_for(SECOND / 2);
	wait_until(test_bucket_has(rig->bucket, "old/witness"));
	wait_for_idle_threads();
	assert_ok(rig_unlink(rig, "new/marker"));
	fake_clock_resume();
	assert_ok(background_result(sync));
	assert_equal(proxy_count(rig->proxy, "PUT", "marker"), 0);
}

static int fsync_marker(struct rig *rig)
{
	return engine_fsync(rig->engine, &as_root, rig_ino(rig, "new/marker"));
}

static int fsync_directory(struct rig *rig)
{
	return engine_fsync(rig->engine, &as_root, rig_ino(rig, "new"));
}

/* Other files keep going up, as they do on a node that also serves a cache. */
static void fsyncs_fail_on_a_busy_node(struct rig *rig)
{
	struct background *file = background_start(fsync_marker, rig);
	struct background *dir = background_start(fsync_directory, rig);

	for (unsigned i = 0; !background_done(file) || !background_done(dir); i++) {
		const char *name = strf("old/busy%u", i);

		assert_that(i < 12);
		assert_ok(rig_put(rig, name, 1, SHARD));
		fake_clock_advance(10 * SECOND);
		wait_until(test_bucket_has(rig->bucket, name));
		wait_for_idle_threads();
	}
	assert_error(background_result(file), EIO);
	assert_error(background_result(dir), EIO);
	proxy_heal(rig->proxy);
}

EngineTest(order, an_fsync_behind_a_refused_shard_ends_on_a_busy_node)
{
	struct rig *rig = with_checkpoint();

	rig_set(rig, "", "fsync=remote");
	refuse(rig, "/shard", 403, S3_ERROR("AccessDenied"));
	save(rig, "new");
	fsyncs_fail_on_a_busy_node(rig);
}

EngineTest(order, an_fsync_behind_a_refused_rename_ends_on_a_busy_node)
{
	struct rig *rig = with_checkpoint();

	rig_set(rig, "", "fsync=remote");
	refuse(rig, "/renames/", 403, S3_ERROR("AccessDenied"));
	save(rig, "tmp");
	assert_ok(rig_rename(rig, "tmp", "new", 0));
	fsyncs_fail_on_a_busy_node(rig);
}

EngineTest(order, deletions_go_first_if_the_remote_has_no_room_for_the_record_of_a_rename)
{
	struct rig *rig = with_checkpoint();
	int full = refuse(rig, "/renames/", 403, S3_ERROR("QuotaExceeded"));

	save(rig, "tmp");
	assert_ok(rig_rename(rig, "tmp", "new", 0));
	assert_ok(rig_unlink(rig, "old/data"));
	advance_until(SECOND, !test_bucket_has(rig->bucket, "old/data"));
	proxy_remove(rig->proxy, full);
}
