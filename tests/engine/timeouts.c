/* Limits that are too long to wait for, on the fake clock. */
#include "tests/engine/rig.h"

#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)

/* Returns how far the clock had to be advanced before the call ended with EIO. */
static int64_t time_until_eio(int (*call)(struct rig *rig), struct rig *rig)
{
	int64_t began = clock_now();
	struct background *background = background_start(call, rig);

	advance_until(2 * SECOND, background_done(background));
	assert_error(background_result(background), EIO);
	return clock_now() - began;
}

static int read_file(struct rig *rig)
{
	return rig_verify(rig, "f", 1, 100);
}

EngineTest(timeouts, a_read_keeps_trying_a_remote_that_is_down_for_20_seconds)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_evict(rig, "f", TIER_REMOTE);
	proxy_inject(rig->proxy, .kind = FAULT_DROP);
	assert_that(time_until_eio(read_file, rig) >= 20 * SECOND);
	proxy_heal(rig->proxy);
	assert_ok(read_file(rig));
}

static int fsync_file(struct rig *rig)
{
	return engine_fsync(rig->engine, &as_root, rig_ino(rig, "ckpt/f"));
}

EngineTest(timeouts, fsync_remote_gives_up_after_a_minute_of_outage)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("ckpt fsync=remote"));

	proxy_inject(rig->proxy, .kind = FAULT_DROP);
	assert_ok(rig_put(rig, "ckpt/f", 1, 100));
	assert_that(time_until_eio(fsync_file, rig) >= MINUTE);
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "ckpt/f", 1, 100));
}

EngineTest(timeouts, an_upload_that_lands_a_minute_late_is_still_put_right)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .refresh = HOUR);
	int late = proxy_inject(rig->proxy, .kind = FAULT_LATE, .methods = "PUT",
	                        .target = KEY("f"), .times = 1);

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	assert_ok(rig_put(rig, "f", 2, 200));
	rig_sync(rig);
	fake_clock_run_for(MINUTE);
	proxy_remove(rig->proxy, late);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	fake_clock_run_for(40 * SECOND);
	wait_until(test_bucket_has_sample(rig->bucket, "f", 2, 200));
}

EngineTest(timeouts, the_remote_is_listed_again_after_a_minute)
{
	const char *folder = scratch_folder("remote");

	fake_clock_stop();
	struct rig *rig = start_engine(.folder = folder);

	write_text(strf("%s/new", folder), "by another tool");
	fake_clock_run_for(59 * SECOND);
	assert_that(!rig_has(rig, "new"));
	fake_clock_run_for(2 * SECOND);
	wait_until(rig_has(rig, "new"));
}

EngineTest(timeouts, a_ttl_of_a_day_counts_from_the_last_use)
{
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache ttl=1d"));

	rig_put_many(rig, "kv/f", 2, 100);
	fake_clock_run_for(23 * HOUR);
	assert_text(rig_names(rig, "kv"), "f0 f1");
	assert_ok(rig_verify(rig, "kv/f1", 1, 100));
	fake_clock_run_for(12 * HOUR);
	advance_until(MINUTE, strcmp(rig_names(rig, "kv"), "f1") == 0);
	fake_clock_run_for(24 * HOUR);
	advance_until(MINUTE, strcmp(rig_names(rig, "kv"), "") == 0);
}
