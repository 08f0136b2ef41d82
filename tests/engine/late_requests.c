/* Requests that were sent and never answered, which the server may carry out at any time. */
#include "tests/engine/rig.h"

static struct rig *with_bucket(const char *class)
{
	return start_engine(.bucket = test_bucket_create(), .class = class,
	                    .refresh = 3600 * SECOND);
}

/* Uploads f, with a first attempt that lands once the returned fault is removed. */
static int put_with_late_first_attempt(struct rig *rig, uint64_t seed)
{
	int late = proxy_inject(rig->proxy, .kind = FAULT_LATE, .methods = "PUT",
	                        .target = KEY("f"), .times = 1);

	assert_ok(rig_put(rig, "f", seed, 100));
	rig_sync(rig);
	return late;
}

EngineTest(late_requests, a_deletion_from_before_a_crash_does_not_take_a_new_file)
{
	struct rig *rig = with_bucket("keep");

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST DELETE",
	                        .except = ".tierfs", .times = 1);

	assert_ok(rig_unlink(rig, "f"));
	wait_until(proxy_hits(rig->proxy, hold));
	rig_kill(rig);
	assert_ok(rig_put(rig_start(rig), "f", 2, 200));
	rig_sync(rig);
	proxy_remove(rig->proxy, hold);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	rig_refresh(rig);
	assert_ok(rig_verify(rig, "f", 2, 200));
	wait_until(test_bucket_has_sample(rig->bucket, "f", 2, 200));
}

EngineTest(late_requests, an_unanswered_upload_does_not_undo_a_deletion_by_others)
{
	struct rig *rig = with_bucket("keep");

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .methods = "PUT", .target = KEY("f"),
	             .times = 1);
	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	test_bucket_delete(rig->bucket, "f");
	rig_refresh(rig);
	wait_until(!rig_has(rig, "f") || test_bucket_has(rig->bucket, "f"));
	assert_text(test_bucket_files(rig->bucket), "");
}

EngineTest(late_requests, a_late_upload_never_brings_back_an_older_cache_version)
{
	struct rig *rig = with_bucket("cache");
	int late = put_with_late_first_attempt(rig, 1);

	assert_ok(rig_put(rig, "f", 2, 200));
	rig_evict(rig, "f", TIER_REMOTE);
	proxy_remove(rig->proxy, late);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	assert_error(rig_verify(rig, "f", 1, 100), ENOENT);
	rig_sync(rig);
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "");
}

EngineTest(late_requests, a_late_upload_of_a_file_that_has_become_local_is_noted_once)
{
	struct rig *rig = with_bucket(NULL);
	int late = put_with_late_first_attempt(rig, 1);

	assert_ok(rig_put(rig, "f", 2, 200));
	rig_sync(rig);
	rig_set(rig, "", "class=local");
	rig_sync(rig);
	proxy_remove(rig->proxy, late);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	rig_refresh(rig);
	rig_refresh(rig);
	const char *noted = strstr(read_text(scratch_path("engine.log")), "landed late");

	assert_that(noted && !strstr(noted + 1, "landed late"));
	assert_that(test_bucket_has(rig->bucket, "f"));
	assert_ok(rig_verify(rig, "f", 2, 200));
	rig_set(rig, "", "class=keep");
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, 200));
}

/* Its files imply the directory, but only its marker has its mode. */
EngineTest(late_requests, a_marker_that_a_late_deletion_has_taken_is_written_again)
{
	struct rig *rig = with_bucket("keep");

	assert_ok(rig_mkdir(rig, "d"));
	rig_sync(rig);
	int late = proxy_inject(rig->proxy, .kind = FAULT_LATE, .methods = "POST DELETE",
	                        .except = ".tierfs", .times = 1);

	assert_ok(rig_rmdir(rig, "d"));
	rig_sync(rig);
	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_put(rig, "d/f", 1, 100));
	rig_sync(rig);
	assert_that(test_bucket_has(rig->bucket, "d/"));
	proxy_remove(rig->proxy, late);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	advance_until(SECOND, test_bucket_has(rig->bucket, "d/"));
}
