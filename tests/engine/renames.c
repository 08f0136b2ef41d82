/* A directory's rename, as other nodes see it. */
#include "tests/engine/rig.h"

#define SHARDS 4
#define ALL "f0 f1 f2 f3"

/* Two nodes that both know the directory `tmp`. */
static struct rig *start_pair(struct rig **other)
{
	struct rig *a = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(a, "tmp"));
	rig_put_many(a, "tmp/f", SHARDS, 100);
	rig_sync(a);
	*other = start_engine(.bucket = a->bucket);
	return a;
}

static int refuse_writes(struct rig *rig, const char *target)
{
	return proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .target = target,
	                    .status = 400, .body = S3_ERROR("InvalidRequest"));
}

static void rename_halfway(struct rig *a)
{
	proxy_inject(a->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = KEY("step/f2"));
	assert_ok(rig_rename(a, "tmp", "step", 0));
	wait_until(test_bucket_has(a->bucket, "step/f0") && test_bucket_has(a->bucket, "step/f3"));
}

EngineTest(renames, a_directory_shows_whole_or_not_at_all_even_if_its_node_dies)
{
	struct rig *warm, *a = start_pair(&warm);

	rename_halfway(a);
	rig_kill(a);
	struct rig *cold = start_engine(.bucket = a->bucket);

	rig_refresh(warm);
	assert_text(rig_names(warm, ""), "tmp");
	assert_text(rig_names(cold, ""), "tmp");
	rig_verify_many(cold, "tmp/f", SHARDS, 100);
	proxy_heal(a->proxy);
	rig_sync(rig_start(a));
	wait_until(rig_has(warm, "step") && rig_has(cold, "step"));
	assert_text(rig_names(warm, "step"), ALL);
	rig_verify_many(cold, "step/f", SHARDS, 100);
	wait_until(!rig_has(warm, "tmp"));
}

EngineTest(renames, a_name_that_a_dead_node_left_unfinished_can_be_used_again)
{
	struct rig *b, *a = start_pair(&b);

	rename_halfway(a);
	rig_kill(a);
	rig_refresh(b);
	assert_ok(rig_rename(b, "tmp", "step", 0));
	rig_sync(b);
	rig_verify_many(start_engine(.bucket = a->bucket), "step/f", SHARDS, 100);
}

EngineTest(renames, files_of_another_node_move_with_their_directory)
{
	struct rig *b, *a = start_pair(&b);
	int refusal = refuse_writes(b, KEY("tmp/"));

	assert_ok(rig_mkdir(b, "tmp/sub"));
	assert_ok(rig_put(b, "tmp/sub/unsent", 7, 100));
	assert_ok(rig_put(b, "tmp/f1", 8, 100));
	test_bucket_put_sample(a->bucket, "tmp/unheard", 9, 100);
	assert_ok(rig_rename(a, "tmp", "step", 0));
	fake_clock_advance(SECOND);
	assert_ok(rig_put(b, "tmp/later", 10, 100));
	rig_sync(a);
	wait_until(rig_has(b, "step/sub/unsent") && !rig_has(b, "tmp/f1"));
	proxy_remove(b->proxy, refusal);
	rig_sync(b);
	assert_text(test_bucket_files(a->bucket),
	            "step/f0 step/f1 step/f2 step/f3 step/sub/unsent step/unheard tmp/later");
	assert_that(test_bucket_has_sample(a->bucket, "step/f1", 8, 100));
}

EngineTest(renames, a_file_that_lands_under_the_old_name_afterwards_moves_too)
{
	struct rig *b, *a = start_pair(&b);
	int hold = proxy_inject(a->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = ".done");

	assert_ok(rig_put(b, "tmp/late", 7, 100));
	assert_ok(rig_rename(a, "tmp", "step", 0));
	rig_sync(b);
	proxy_remove(a->proxy, hold);
	wait_until(
	        !strcmp(test_bucket_files(a->bucket), "step/f0 step/f1 step/f2 step/f3 step/late"));
}

EngineTest(renames, directories_can_trade_names_before_the_bucket_has_caught_up)
{
	struct rig *b, *a = start_pair(&b);

	assert_ok(rig_mkdir(a, "new"));
	assert_ok(rig_mkdir(a, "new/f0"));
	assert_ok(rig_put(a, "new/f0/x", 7, 100));
	rig_sync(a);
	assert_ok(rig_rename(a, "tmp", "aside", 0));
	assert_ok(rig_rename(a, "new", "tmp", 0));
	assert_ok(rig_rename(a, "aside", "new", 0));
	rig_sync(a);
	assert_text(test_bucket_files(a->bucket), "new/f0 new/f1 new/f2 new/f3 tmp/f0/x");
	rig_refresh(b);
	assert_text(rig_names(b, "new"), ALL);
	assert_ok(rig_verify(b, "tmp/f0/x", 7, 100));
}

EngineTest(renames, a_marker_and_a_deletion_wait_until_the_new_name_shows)
{
	struct rig *a = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(a, "old", 1, 100));
	assert_ok(rig_mkdir(a, "tmp"));
	rig_sync(a);
	int hold = proxy_inject(a->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = ".done");

	fake_clock_stop();
	rig_put_many(a, "tmp/f", SHARDS, 100);
	assert_ok(rig_rename(a, "tmp", "step", 0));
	fake_clock_resume();
	assert_ok(rig_put(a, "latest", 2, 4));
	assert_ok(rig_unlink(a, "old"));
	assert_ok(rig_put(a, "witness", 3, 100));
	wait_until(proxy_hits(a->proxy, hold) && test_bucket_has(a->bucket, "witness"));
	assert_that(engine_sync(a->engine, within(SECOND / 2), ENGINE_ROOT, &(struct report){0}));
	assert_text(test_bucket_files(a->bucket), "old step/f0 step/f1 step/f2 step/f3 witness");
	proxy_remove(a->proxy, hold);
	rig_sync(a);
	assert_text(test_bucket_files(a->bucket), "latest step/f0 step/f1 step/f2 step/f3 witness");
}

static const char *plant_record(const char *folder, const char *name, const char *text)
{
	const char *path = strf("%s/.tierfs/renames/%s", folder, name);

	succeeds(run_program("mkdir", "-p", strf("%s/.tierfs/renames", folder)));
	write_text(path, text);
	succeeds(run_program("touch", "-d", "2 hours ago", path));
	return path;
}

EngineTest(renames, old_records_go_and_an_abandoned_one_gives_way_to_a_writer)
{
	const char *folder = scratch_path("remote");
	const char *text =
	        "{\"from\":\"tmp/\",\"to\":\"step/\",\"time\":1,\"listed_at\":1,\"skew\":0}";
	const char *abandoned = plant_record(folder, "0000000000000001-0000000000000001", text);
	const char *done = plant_record(folder, "0000000000000002-0000000000000001.done", text);

	plant_record(folder, "0000000000000003-0000000000000001", "{\"to\":\"\"}");
	assert_sys(mkdir(strf("%s/step", folder), 0755));
	write_text(strf("%s/step/part", folder), "x");
	struct rig *rig = start_engine(.folder = folder);

	wait_until(!path_exists(done));
	assert_text(rig_names(rig, ""), "");
	assert_ok(rig_mkdir(rig, "step"));
	assert_ok(rig_put(rig, "step/mine", 7, 100));
	rig_sync(rig);
	wait_until(!path_exists(abandoned));
	assert_ok(rig_verify(start_engine(.folder = folder), "step/mine", 7, 100));
}

/* The bucket has the file `old`. The clock is left stopped, so the directory `tmp` stays unsent. */
static struct rig *with_unsent_directory(void)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "old", 1, 100);
	test_bucket_put_sample(bucket, "step/stale", 1, 100);
	struct rig *rig = start_engine(.bucket = bucket);

	fake_clock_stop();
	assert_ok(rig_mkdir(rig, "tmp"));
	rig_put_many(rig, "tmp/f", SHARDS, 100);
	return rig;
}

/* Sends all that is free to go, which is not everything. */
static void sync_in_vain(struct rig *rig)
{
	assert_that(engine_sync(rig->engine, within(2 * SECOND), ENGINE_ROOT, &(struct report){0}));
}

static int hold_done(struct rig *rig)
{
	return proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = ".done");
}

static void assert_nothing_went_ahead(struct rig *rig)
{
	sync_in_vain(rig);
	assert_that(test_bucket_has(rig->bucket, "old"));
	assert_that(!test_bucket_has(rig->bucket, "latest"));
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_that(test_bucket_has(rig->bucket, "latest") && !test_bucket_has(rig->bucket, "old"));
}

static void write_marker_and_remove_old(struct rig *rig)
{
	assert_ok(rig_put(rig, "latest", 2, 4));
	assert_ok(rig_unlink(rig, "old"));
}

EngineTest(renames, what_waited_for_the_files_before_the_rename_waits_for_the_new_name)
{
	struct rig *rig = with_unsent_directory();
	int refusal = refuse_writes(rig, KEY("tmp/")), hold = hold_done(rig);

	write_marker_and_remove_old(rig);
	assert_ok(rig_rename(rig, "tmp", "new", 0));
	fake_clock_resume();
	proxy_remove(rig->proxy, refusal);
	advance_until(SECOND, proxy_hits(rig->proxy, hold));
	assert_nothing_went_ahead(rig);
}

EngineTest(renames, a_marker_and_a_deletion_wait_while_the_new_name_is_cleared)
{
	struct rig *rig = with_unsent_directory();

	assert_that(rig_has(rig, "step/stale"));
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "HEAD",
	                        .target = KEY("step/stale"));

	assert_ok(rig_unlink(rig, "step/stale"));
	assert_ok(rig_rename(rig, "tmp", "step", 0));
	write_marker_and_remove_old(rig);
	fake_clock_resume();
	wait_until(proxy_hits(rig->proxy, hold) && test_bucket_has(rig->bucket, "step/f3"));
	assert_nothing_went_ahead(rig);
}

EngineTest(renames, a_marker_and_a_deletion_wait_however_long_the_last_record_takes)
{
	struct rig *rig = with_unsent_directory();
	int refusal = refuse_writes(rig, ".done");

	assert_ok(rig_rename(rig, "tmp", "new", 0));
	write_marker_and_remove_old(rig);
	fake_clock_resume();
	wait_until(proxy_hits(rig->proxy, refusal));
	fake_clock_run_for(50 * SECOND);
	assert_nothing_went_ahead(rig);
}

EngineTest(renames, a_file_that_is_being_appended_to_is_part_of_the_whole)
{
	struct rig *b, *a = start_pair(&b);
	struct handle *writer = rig_opened(a, "tmp/f2", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 100, 10));
	rename_halfway(a);
	sync_in_vain(a);
	assert_equal(proxy_count(a->proxy, "PUT", ".done"), 0);
	proxy_heal(a->proxy);
	rig_sync(a);
	wait_until(rig_has(b, "step"));
	rig_verify_many(b, "step/f", SHARDS, 100);
	assert_ok(rig_close(writer));
}

EngineTest(renames, the_old_name_stays_whole_when_it_is_used_again_at_once)
{
	struct rig *b, *a = start_pair(&b);

	rename_halfway(a);
	assert_ok(rig_mkdir(a, "tmp"));
	assert_ok(rig_put(a, "tmp/f0", 7, 100));
	sync_in_vain(a);
	rig_verify_many(start_engine(.bucket = a->bucket), "tmp/f", SHARDS, 100);
	proxy_heal(a->proxy);
	rig_sync(a);
	assert_that(test_bucket_has_sample(a->bucket, "tmp/f0", 7, 100));
}

EngineTest(renames, the_first_name_stays_whole_until_the_third_shows)
{
	struct rig *b, *a = start_pair(&b);

	rig_set(a, "", "order=any");
	int first = proxy_inject(a->proxy, .kind = FAULT_HOLD, .methods = "PUT",
	                         .target = "/renames/", .times = 1);

	assert_ok(rig_rename(a, "tmp", "step", 0));
	wait_until(proxy_hits(a->proxy, first));
	/* The first record is still held, so the second is the first to be done. */
	int second = proxy_inject(a->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = ".done",
	                          .times = 1);

	assert_ok(rig_rename(a, "step", "final", 0));
	wait_until(proxy_hits(a->proxy, second));
	proxy_remove(a->proxy, first);
	sync_in_vain(a);
	rig_verify_many(start_engine(.bucket = a->bucket), "tmp/f", SHARDS, 100);
	proxy_remove(a->proxy, second);
	rig_sync(a);
	assert_text(test_bucket_files(a->bucket), "final/f0 final/f1 final/f2 final/f3");
}

EngineTest(renames, a_file_that_landed_too_late_moves_after_its_node_restarts)
{
	struct rig *b, *a = start_pair(&b);
	int hold = hold_done(a);

	assert_ok(rig_put(b, "tmp/late", 7, 100));
	assert_ok(rig_rename(a, "tmp", "step", 0));
	rig_sync(b);
	rig_kill(b);
	rig_start(b);
	proxy_remove(a->proxy, hold);
	wait_until(
	        !strcmp(test_bucket_files(a->bucket), "step/f0 step/f1 step/f2 step/f3 step/late"));
}
