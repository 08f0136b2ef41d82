/* Classes and the other settings of a directory. */
#include "tests/engine/rig.h"

static struct settings settings_of(struct rig *rig, const char *path)
{
	struct settings settings;

	assert_ok(engine_settings(rig->engine, rig_ino(rig, path), &settings));
	return settings;
}

EngineTest(settings, are_inherited_and_kept_and_overridden_for_one_start)
{
	struct rig *rig = start_engine(0);
	struct report report = {0};

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "a/b"));
	rig_set(rig, "a", "class=cache ttl=1h");
	rig_set(rig, "a/b", "ttl=5m");
	assert_error(engine_set(rig->engine, &as_root, ENGINE_ROOT, "class=local tll=1", &report),
	             EINVAL);
	assert_contains(report.problem.text, "tll");
	assert_equal(settings_of(rig, "").class, CLASS_KEEP);
	rig_kill(rig);
	rig->config.sets = WORDS("a class=local");
	assert_equal(settings_of(rig_start(rig), "a/b").class, CLASS_LOCAL);
	rig_stop(rig);
	rig->config.sets = NULL;
	assert_equal(settings_of(rig_start(rig), "a/b").class, CLASS_CACHE);
	assert_equal(settings_of(rig, "a/b").ttl, 300 * SECOND);
	assert_equal(settings_of(rig, "a/b").given, 1U << SETTING_TTL);
	rig_set(rig, "a/b", "ttl=inherit");
	assert_equal(settings_of(rig, "a/b").ttl, 3600 * SECOND);
}

EngineTest(settings, a_first_start_judges_the_name_in_an_override_by_the_class_of_the_root)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = "local",
	                               .sets = WORDS("x.tierfs-symlink class=local"));

	assert_equal(settings_of(rig, "x.tierfs-symlink").class, CLASS_LOCAL);
}

EngineTest(settings, a_change_of_class_takes_the_files_along)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB, .disk = 16 * MIB,
	                     .sets = WORDS("kv class=cache upload=never"));

	assert_ok(rig_mkdir(rig, "d"));
	rig_set(rig, "d", "class=local");
	rig_put_many(rig, "d/f", 2, MIB);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "");
	rig_set(rig, "d", "class=keep");
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "d/f0 d/f1");

	assert_ok(rig_mkdir(rig, "kv/e"));
	rig_put_many(rig, "kv/e/f", 2, MIB);
	rig_set(rig, "kv/e", "class=local");
	rig_put_many(rig, "kv/flood", 40, MIB);
	rig_verify_many(rig, "kv/e/f", 2, MIB);
}

EngineTest(classes, a_file_cannot_be_renamed_from_one_to_another)
{
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache", "scratch class=local"));

	assert_ok(rig_put(rig, "f", 1, 10));
	assert_error(rig_rename(rig, "f", "kv/f", 0), EXDEV);
	assert_error(rig_rename(rig, "f", "scratch/f", 0), EXDEV);
	assert_ok(rig_verify(rig, "f", 1, 10));
}

static void fill_until_refused(const char *class)
{
	struct rig *rig = start_engine(.class = class, .memory = 8 * MIB, .disk = 16 * MIB);
	unsigned count = 0;
	int err;

	while (!(err = rig_put(rig, strf("f%u", count), count, MIB)))
		assert_that(++count <= 16);
	assert_error(err, ENOSPC);
	assert_that(count >= 12, "only %u files fitted", count);
	assert_that(counter_of(rig, space_refusals) > 0);
	rig_stop(rig);
	rig_verify_many(rig_start(rig), "f", count, MIB);
	assert_ok(rig_unlink(rig, "f0"));
	assert_ok(rig_unlink(rig, "f1"));
	assert_ok(rig_put(rig, "again", 1, MIB));
}

EngineTest(classes, keep_is_refused_when_full_and_loses_nothing)
{
	fill_until_refused("keep");
	assert_contains(read_text(scratch_path("engine.log")), "cache");
}

EngineTest(classes, local_is_refused_when_full_and_loses_nothing)
{
	fill_until_refused("local");
}

static int write_past_the_disk(struct rig *rig)
{
	int err = 0;

	for (unsigned i = 0; !err && i < 24; i++)
		err = rig_put(rig, strf("f%u", i), i, MIB);
	return err;
}

EngineTest(classes, a_keep_writer_waits_for_uploads)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB, .disk = 16 * MIB);
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT");
	struct background *writer = background_start(write_past_the_disk, rig);

	wait_until(proxy_hits(rig->proxy, hold) && counter_of(rig, written_bytes) >= 12 * MIB);
	fake_clock_run_for(SECOND);
	assert_that(!background_done(writer));
	proxy_heal(rig->proxy);
	assert_ok(background_result(writer));
	rig_verify_many(rig, "f", 24, MIB);
}

EngineTest(classes, a_keep_writer_gives_up_when_uploads_make_no_progress)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB, .disk = 16 * MIB);

	proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = "PUT");
	struct background *writer = background_start(write_past_the_disk, rig);

	wait_until(counter_of(rig, written_bytes) >= 12 * MIB);
	advance_until(SECOND, background_done(writer));
	assert_error(background_result(writer), ENOSPC);
	rig_verify_many(rig, "f", 12, MIB);
}

EngineTest(classes, a_cache_writer_never_waits_for_the_remote)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB,
	                               .disk = 16 * MIB, .class = "cache");
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT");

	rig_put_many(rig, "first", 4, 3 * MIB);
	wait_until(proxy_hits(rig->proxy, hold) >= 2);
	rig_put_many(rig, "f", 20, 3 * MIB);
	assert_that(counter_of(rig, dropped_files) >= 10);
	assert_that(gauge_of(rig, disk_used_bytes) <= 16 * MIB);
}

static struct statvfs space_of(struct rig *rig)
{
	struct statvfs space;

	engine_statfs(rig->engine, &space);
	return space;
}

EngineTest(classes, cache_files_make_way_whole_and_count_as_free)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 32 * MIB, .class = "cache",
	                               .sets = WORDS("ckpt class=keep"));
	unsigned left = 0;

	rig_put_many(rig, "ckpt/a", 4, MIB);
	rig_put_many(rig, "f", 30, 3 * MIB);
	wait_until(space_of(rig).f_bavail > space_of(rig).f_blocks / 2);
	assert_equal(space_of(rig).f_frsize, 4096);
	for (unsigned i = 0; i < 30; i++) {
		int err = rig_verify(rig, strf("f%u", i), i, 3 * MIB);

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
		left += !err;
	}
	assert_that(left >= 5 && left <= 12, "%u are left", left);
	rig_put_many(rig, "ckpt/b", 22, MIB);
	rig_verify_many(rig, "ckpt/a", 4, MIB);
}

EngineTest(classes, dropping_a_cache_file_never_brings_back_an_older_one)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .memory = 8 * MIB,
	                               .disk = 8 * MIB, .class = "cache");

	rig_put_many(rig, "block", 4, MIB);
	rig_sync(rig);
	proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	for (unsigned i = 0; i < 4; i++)
		assert_ok(rig_put(rig, strf("block%u", i), 100 + i, MIB));
	for (unsigned i = 0; rig_has(rig, "block0") && rig_has(rig, "block3"); i++) {
		assert_that(i < 500, "nothing was dropped");
		assert_ok(rig_put(rig, strf("flood%u", i), i, MIB));
		assert_ok(rig_verify(rig, strf("flood%u", i), i, MIB));
	}
	rig_stop(rig);
	proxy_heal(rig->proxy);
	rig_refresh(rig_start(rig));
	for (unsigned i = 0; i < 4; i++) {
		int err = rig_verify(rig, strf("block%u", i), 100 + i, MIB);

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
	}
}

EngineTest(classes, one_pass_over_a_large_file_spares_the_hot_blocks)
{
	struct rig *rig = start_engine(.memory = 16 * MIB, .sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "weights", 99, ENGINE_WHOLE_FILE + MIB));
	rig_evict(rig, "weights", TIER_DISK);
	rig_put_many(rig, "kv/hot", 6, MIB);
	for (int uses = 0; uses < 3; uses++)
		rig_verify_many(rig, "kv/hot", 6, MIB);
	assert_ok(rig_verify(rig, "weights", 99, ENGINE_WHOLE_FILE + MIB));
	assert_equal(rig_locate(rig, "kv").memory_bytes, 6 * MIB);
}

EngineTest(settings, ttl_drops_what_is_unused_and_nothing_else)
{
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache ttl=1s", "ckpt ttl=1s"));

	assert_ok(rig_put(rig, "ckpt/f", 1, 100));
	struct handle *writer = rig_opened(rig, "kv/open", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(writer, 2, 0, 100));
	struct handle *reader = rig_opened(rig, "kv/open", O_RDONLY);

	assert_ok(rig_close(writer));
	assert_ok(rig_put(rig, "kv/idle", 3, 100));
	wait_until(!strstr(rig_names(rig, "kv"), "idle"));
	assert_ok(rig_verify_at(reader, 2, 0, 100));
	engine_close(reader);
	assert_ok(rig_verify(rig, "ckpt/f", 1, 100));
}

EngineTest(settings, ttl_leaves_the_object_in_the_bucket)
{
	struct rig *rig =
	        start_engine(.folder = scratch_folder("remote"), .sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "kv/f", 1, MIB));
	rig_sync(rig);
	rig_set(rig, "kv", "ttl=1s");
	wait_until(rig_locate(rig, "kv").memory_bytes + rig_locate(rig, "kv").disk_bytes == 0);
	assert_ok(rig_verify(rig, "kv/f", 1, MIB));
}

EngineTest(settings, upload_reused_waits_for_a_read)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = "cache",
	                               .sets = WORDS("r upload=reused", "n upload=never"));

	rig_put_many(rig, "r/f", 2, 100);
	rig_put_many(rig, "n/f", 1, 100);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "");
	rig_verify_many(rig, "r/f", 1, 100);
	rig_verify_many(rig, "n/f", 1, 100);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "r/f0");
}

EngineTest(settings, fsync_remote_returns_once_the_file_is_in_the_bucket)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("ckpt fsync=remote"));
	struct handle *shard = rig_opened(rig, "ckpt/shard", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(shard, 1, 0, MIB));
	rig_fsync(rig, "ckpt/shard");
	assert_that(test_bucket_has_sample(rig->bucket, "ckpt/shard", 1, MIB));
	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT");
	assert_ok(rig_write_at(shard, 1, MIB, MIB));
	assert_error(engine_fsync(rig->engine, within(SECOND / 2), rig_ino(rig, "ckpt/shard")),
	             ETIMEDOUT);
	assert_ok(rig_put(rig, "plain", 2, 100));
	rig_fsync(rig, "plain");
	assert_ok(rig_close(shard));
}
