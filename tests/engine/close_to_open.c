/* consistency=close-to-open with a remote that fails. tests/mount has the ordinary course. */
#include "tests/engine/rig.h"

#define SHARED WORDS("run consistency=close-to-open", "run/kv class=cache")

static struct rig *start_shared(void)
{
	return start_engine(.bucket = test_bucket_create(), .sets = SHARED);
}

static int stat_file(struct rig *rig)
{
	return rig_stat(rig, "run/f", &(struct stat){0});
}

static int close_handle(void *handle)
{
	return rig_close(handle);
}

static int unlink_file(struct rig *rig)
{
	return rig_unlink(rig, "run/f");
}

static int result_in_time(struct background *call)
{
	advance_until(SECOND, background_done(call));
	return background_result(call);
}

EngineTest(close_to_open, a_lookup_outlasts_a_short_outage_and_fails_in_a_long_one)
{
	struct rig *rig = start_shared();

	test_bucket_put_text(rig->bucket, "run/f", "x");
	int outage = proxy_inject(rig->proxy, .kind = FAULT_DROP, .target = KEY("run/f"));
	struct background *stat = background_start(stat_file, rig);

	wait_until(proxy_hits(rig->proxy, outage) > 8);
	proxy_remove(rig->proxy, outage);
	assert_ok(background_result(stat));
	proxy_inject(rig->proxy, .kind = FAULT_DROP, .target = KEY("run/f"));
	assert_error(result_in_time(background_start(stat_file, rig)), EIO);
	proxy_heal(rig->proxy);
}

EngineTest(close_to_open, a_change_that_fails_at_its_deadline_is_still_sent)
{
	struct rig *rig = start_shared();
	struct handle *writer = rig_opened(rig, "run/f", O_WRONLY | O_CREAT);

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = WRITE_METHODS, .status = 403,
	             .body = S3_ERROR("AccessDenied"));
	assert_error(result_in_time(background_start_with(close_handle, writer)), EIO);
	proxy_heal(rig->proxy);
	advance_until(SECOND, test_bucket_has(rig->bucket, "run/f"));
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = WRITE_METHODS, .status = 403,
	             .body = S3_ERROR("AccessDenied"));
	assert_error(result_in_time(background_start(unlink_file, rig)), EIO);
	proxy_heal(rig->proxy);
	advance_until(SECOND, !test_bucket_has(rig->bucket, "run/f"));
}

EngineTest(close_to_open, a_caller_that_will_not_wait_takes_its_wait_up_later)
{
	struct rig *rig = start_shared();
	struct caller impatient = {.no_remote_wait = true, .began = clock_now()};
	uint64_t dir = rig_ino(rig, "run");
	int err;

	assert_ok(rig_put(rig, "run/f", 1, 100));
	assert_error(engine_lookup(rig->engine, &impatient, dir, "f", &(struct attributes){0}),
	             EINPROGRESS);
	assert_error(engine_unlink(rig->engine, &impatient, dir, "f"), EINPROGRESS);
	wait_until((err = engine_await_name(rig->engine, &impatient, dir, "f")) != -EINPROGRESS);
	assert_ok(err);
	assert_that(!test_bucket_has(rig->bucket, "run/f"));
}

EngineTest(close_to_open, a_key_in_doubt_follows_the_bucket_too)
{
	struct rig *rig = start_shared();

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .methods = "PUT", .target = KEY("run/f"),
	             .times = 1);
	assert_ok(rig_put(rig, "run/f", 1, 100));
	test_bucket_put_sample(rig->bucket, "run/f", 2, 100);
	assert_ok(rig_verify(rig, "run/f", 2, 100));
}

EngineTest(close_to_open, a_file_whose_release_is_late_follows_the_bucket)
{
	struct rig *rig = start_shared();
	struct handle *writer = rig_opened(rig, "run/f", O_WRONLY | O_CREAT);

	assert_ok(engine_flush(writer, &as_root));
	fake_clock_stop();
	test_bucket_delete(rig->bucket, "run/f");
	struct background *stat = background_start(stat_file, rig);

	engine_close(writer);
	assert_error(background_result(stat), ENOENT);
}

EngineTest(close_to_open, a_cache_directory_below_neither_asks_nor_waits)
{
	struct rig *rig = start_shared();
	uint64_t dir = rig_ino(rig, "run/kv");
	struct caller impatient = {.no_remote_wait = true};
	struct attributes attributes;
	struct handle *writer;

	assert_error(engine_lookup(rig->engine, &impatient, dir, "f", &attributes), ENOENT);
	assert_ok(engine_create(rig->engine, &impatient, dir, "f", 0644, &attributes, &writer));
	assert_that(!attributes.shared);
	assert_ok(engine_flush(writer, &impatient));
	engine_close(writer);
}

EngineTest(close_to_open, holds_from_the_root_of_a_shared_folder)
{
	const char *folder = scratch_folder("remote");
	const char *const *sets = WORDS(". consistency=close-to-open");
	struct rig *a = start_engine(.folder = folder, .sets = sets);
	struct rig *b = start_engine(.folder = folder, .sets = sets);

	assert_ok(rig_mkdir(a, "tmp"));
	assert_ok(rig_mkdir(b, "tmp/empty"));
	assert_ok(rig_put(b, "tmp/f", 1, 100));
	assert_ok(rig_put(b, "tmp0", 2, 100));
	assert_ok(rig_rename(a, "tmp", "step", 0));
	assert_text(rig_names(b, ""), "step tmp0");
	assert_text(rig_names(b, "step"), "empty f");
	assert_that(rig_has(a, "tmp0"));
	assert_ok(rig_unlink(a, "tmp0"));
	assert_text(rig_names(b, ""), "step");
	assert_ok(rig_verify(b, "step/f", 1, 100));
}

EngineTest(close_to_open, a_removal_cuts_short_the_delays_of_the_uploads_before_it)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"), .sets = SHARED);

	assert_ok(rig_put(rig, "run/f", 1, 100));
	fake_clock_stop();
	fake_clock_advance(MILLISECOND);
	assert_ok(rig_put(rig, "log", 1, 100));
	int64_t due = clock_now() + SECOND;
	struct background *removal = background_start(unlink_file, rig);

	advance_until(5 * MILLISECOND, background_done(removal) || clock_now() >= due);
	assert_that(clock_now() < due);
	assert_ok(background_result(removal));
	fake_clock_resume();
}

static size_t marker_writes(struct rig *rig)
{
	return proxy_count(rig->proxy, "PUT", KEY("run/d/")) -
	       proxy_count(rig->proxy, "PUT", KEY("run/d/f"));
}

/* A write that was left for later could hide, or undo, another mount's removal of the directory. */
EngineTest(close_to_open, a_change_returns_after_the_write_of_its_directorys_mtime)
{
	struct rig *rig = start_shared();

	assert_ok(rig_mkdir(rig, "run/d"));
	proxy_inject(rig->proxy, .kind = FAULT_DELAY, .methods = "HEAD", .target = KEY("run/d/"),
	             .except = "run/d/f", .delay = 100 * MILLISECOND);
	proxy_clear_log(rig->proxy);
	assert_ok(rig_put(rig, "run/d/f", 1, 100));
	assert_that(marker_writes(rig));
	proxy_clear_log(rig->proxy);
	assert_ok(rig_symlink(rig, "f", "run/d/f2"));
	assert_that(marker_writes(rig));
	proxy_clear_log(rig->proxy);
	assert_ok(rig_unlink(rig, "run/d/f2"));
	assert_that(marker_writes(rig));
}

EngineTest(close_to_open, looking_a_directory_up_leaves_its_files_as_they_are)
{
	struct rig *rig = start_shared();

	assert_ok(rig_mkdir(rig, "run/d"));
	assert_ok(rig_put(rig, "run/d/f", 1, 100));
	assert_ok(rig_put(rig, "run/d/g", 2, 100));
	uint64_t ino = rig_ino(rig, "run/d/g");

	assert_ok(rig_verify(rig, "run/d/g", 2, 100));
	assert_equal(rig_ino(rig, "run/d/g"), ino);
	assert_equal(counter_of(rig, downloaded_bytes), 0);
}
