/* Reading from a remote that is slow, failing or lying; prefetching; warming and pins. */
#include "tests/engine/rig.h"

#include <stdatomic.h>
#include <stdio.h>

/* Starts an engine whose file f is only in the bucket. */
static struct rig *with_cold_file(const char *class)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = class);

	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	rig_evict(rig, "f", TIER_REMOTE);
	return rig;
}

static int inject_on_get(struct rig *rig, enum fault_kind kind, unsigned times)
{
	return proxy_inject(rig->proxy, .kind = kind, .methods = "GET", .target = KEY("f"),
	                    .times = times, .status = 500, .body = S3_ERROR("InternalError"));
}

EngineTest(downloads, get_over_a_passing_fault)
{
	static const enum fault_kind kinds[] = {FAULT_DROP, FAULT_CUT, FAULT_REPLY, FAULT_FLIP};
	struct rig *rig = with_cold_file("keep");

	for (size_t i = 0; i < COUNT_OF(kinds); i++) {
		int fault = inject_on_get(rig, kinds[i], 1);

		assert_ok(rig_verify(rig, "f", 1, 3 * MIB));
		assert_equal(proxy_hits(rig->proxy, fault), 1);
		rig_evict(rig, "f", TIER_REMOTE);
	}
}

EngineTest(downloads, that_fail_their_checksum_are_an_error_for_keep)
{
	struct rig *rig = with_cold_file("keep");

	inject_on_get(rig, FAULT_FLIP, 0);
	assert_error(rig_verify(rig, "f", 1, 3 * MIB), EIO);
	assert_error(rig_verify(rig, "f", 1, 3 * MIB), EIO);
	assert_that(counter_of(rig, checksum_failures) > 0);
	proxy_heal(rig->proxy);
	assert_ok(rig_verify(rig, "f", 1, 3 * MIB));
}

EngineTest(downloads, are_checked_on_a_node_that_only_listed_the_object)
{
	struct rig *rig = start_engine(.bucket = with_cold_file("keep")->bucket, .class = "cache");
	struct handle *handle;

	inject_on_get(rig, FAULT_FLIP, 0);
	assert_error(rig_open(rig, "f", O_RDONLY, &handle), ENOENT);
	assert_that(!rig_has(rig, "f"));
}

static int open_cold_file(struct rig *rig)
{
	struct handle *handle;
	int err = rig_open(rig, "f", O_RDONLY, &handle);

	if (!err)
		engine_close(handle);
	return err;
}

EngineTest(downloads, that_hang_are_a_miss_for_cache_and_lose_nothing)
{
	struct rig *rig = with_cold_file("cache");

	inject_on_get(rig, FAULT_STALL, 0);
	fake_clock_stop();
	struct background *opener = background_start(open_cold_file, rig);

	wait_until(proxy_count(rig->proxy, "GET", KEY("f")));
	fake_clock_run_for(2 * SECOND);
	assert_error(background_result(opener), ENOENT);
	proxy_heal(rig->proxy);
	fake_clock_resume();
	wait_until(rig_verify(rig, "f", 1, 3 * MIB) == 0);
}

EngineTest(downloads, are_not_tried_for_cache_while_the_remote_is_failing)
{
	struct rig *rig = with_cold_file("cache");
	struct handle *handle;

	proxy_inject(rig->proxy, .kind = FAULT_DROP);
	wait_until(rig_verify(rig, "f", 1, 3 * MIB) == -ENOENT && gauge_of(rig, remote_failing));
	proxy_clear_log(rig->proxy);
	for (int i = 0; i < 50; i++)
		assert_error(rig_open(rig, "f", O_RDONLY, &handle), ENOENT);
	assert_that(proxy_count(rig->proxy, "GET", KEY("f")) < 10);
	proxy_heal(rig->proxy);
	wait_until(rig_verify(rig, "f", 1, 3 * MIB) == 0);
}

EngineTest(downloads, of_an_expired_block_are_a_miss_and_it_can_be_written_again)
{
	struct rig *rig = with_cold_file("cache");

	test_bucket_delete(rig->bucket, "f");
	assert_error(rig_verify(rig, "f", 1, 3 * MIB), ENOENT);
	assert_that(!rig_has(rig, "f"));
	assert_ok(rig_put(rig, "f", 2, MIB));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, MIB));
}

EngineTest(downloads, find_the_new_version_of_a_replaced_object)
{
	struct rig *rig = with_cold_file("keep");
	uint64_t old = rig_ino(rig, "f");

	test_bucket_put_sample(rig->bucket, "f", 2, MIB);
	assert_ok(rig_verify(rig, "f", 2, MIB));
	assert_that(rig_ino(rig, "f") != old);
}

EngineTest(downloads, never_mix_two_versions_in_one_handle)
{
	const char *folder = scratch_folder("remote"), *object = strf("%s/f", folder);

	assert_ok(sample_write(object, 1, ENGINE_WHOLE_FILE + MIB));
	struct rig *rig = start_engine(.folder = folder, .memory = 8 * MIB);
	struct handle *reader = rig_opened(rig, "f", O_RDONLY);

	assert_ok(rig_verify_at(reader, 1, 0, 100));
	assert_ok(sample_write(scratch_path("new"), 2, ENGINE_WHOLE_FILE + MIB));
	assert_sys(rename(scratch_path("new"), object));
	int err = rig_verify_at(reader, 1, ENGINE_WHOLE_FILE, 100);

	assert_that(err == -EIO || err == -ESTALE, "%d", err);
	engine_close(reader);
}

static int read_start(void *handle)
{
	return rig_verify_at(handle, 1, 0, 100);
}

EngineTest(downloads, serve_each_page_of_a_large_object_as_soon_as_it_has_come)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, ENGINE_WHOLE_FILE + MIB);
	struct rig *rig = start_engine(.bucket = bucket, .memory = 64 * MIB);
	struct handle *reader = rig_opened(rig, "f", O_RDONLY);

	/* The first run has three pages, and stops halfway. No second request begins meanwhile. */
	fake_clock_stop();
	int stall = inject_on_get(rig, FAULT_STALL, 1);
	struct background *read = background_start_with(read_start, reader);

	wait_until(background_done(read));
	assert_ok(background_result(read));
	assert_equal(proxy_hits(rig->proxy, stall), 1);
	assert_equal(counter_of(rig, downloaded_bytes), ENGINE_PAGE);
	/* The rest of the run must not touch the page that has left it. */
	struct handle *writer = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, ENGINE_PAGE));
	proxy_heal(rig->proxy);
	fake_clock_resume();
	assert_ok(rig_verify_at(reader, 1, ENGINE_PAGE, 2 * ENGINE_PAGE));
	assert_ok(rig_verify_at(reader, 2, 0, ENGINE_PAGE));
	assert_ok(rig_unlink(rig, "f"));
	engine_close(writer);
	engine_close(reader);
}

static atomic_bool reader_gone;

static bool is_gone(void *context)
{
	(void)context;
	return reader_gone;
}

static int open_until_interrupted(struct rig *rig)
{
	struct handle *handle;

	return engine_open(rig->engine, &(struct caller){.cancel.gone = is_gone}, rig_ino(rig, "f"),
	                   O_RDONLY, &handle);
}

static int read_whole(struct rig *rig)
{
	return rig_verify(rig, "f", 1, 3 * MIB);
}

EngineTest(downloads, can_be_left_by_one_reader_and_still_serve_another)
{
	struct rig *rig = with_cold_file("keep");
	int hold = inject_on_get(rig, FAULT_HOLD, 0);
	struct background *first = background_start(open_until_interrupted, rig);

	wait_until(proxy_hits(rig->proxy, hold));
	struct background *second = background_start(read_whole, rig);

	assert_ok(rig_put(rig, "local work", 2, MIB));
	reader_gone = true;
	assert_error(background_result(first), EINTR);
	proxy_heal(rig->proxy);
	assert_ok(background_result(second));
}

#define BLOCKS 150
#define BLOCK (16 * KIB)

static struct rig *with_cold_blocks(enum tier tier)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"), .class = "cache");

	rig_put_many(rig, "b", BLOCKS, BLOCK);
	rig_evict(rig, "", tier);
	return rig;
}

/* The clock stays stopped, because stats that are a second apart do not count as one run. */
static void stat_blocks(struct rig *rig)
{
	fake_clock_stop();
	for (unsigned i = 0; i < BLOCKS; i++)
		assert_that(rig_has(rig, strf("b%u", i)));
}

static void prefetch_follows_stats(enum tier tier)
{
	struct rig *rig = with_cold_blocks(tier);

	stat_blocks(rig);
	for (unsigned i = 0; i < BLOCKS; i++) {
		/* This waits on a gauge, as a stat of the file would steer prefetching. */
		if (i > 0)
			wait_until(gauge_of(rig, memory_used_bytes) >= (i + 1) * BLOCK);
		assert_ok(rig_verify(rig, strf("b%u", i), i, BLOCK));
	}
	assert_that(counter_of(rig, prefetch_used_bytes) >= BLOCKS / 2 * BLOCK);
}

EngineTest(prefetch, follows_stats_from_the_remote)
{
	prefetch_follows_stats(TIER_REMOTE);
}

EngineTest(prefetch, follows_stats_from_the_disk)
{
	prefetch_follows_stats(TIER_DISK);
}

EngineTest(prefetch, does_not_download_what_is_only_listed)
{
	struct rig *rig = with_cold_blocks(TIER_REMOTE);

	stat_blocks(rig);
	fake_clock_run_for(SECOND);
	assert_that(counter_of(rig, downloaded_bytes) <= 64 * BLOCK);
}

EngineTest(prefetch, learns_which_block_comes_next)
{
	struct rig *rig = with_cold_blocks(TIER_DISK);

	rig_verify_many(rig, "b", 20, BLOCK);
	rig_evict(rig, "", TIER_REMOTE);
	uint64_t before = counter_of(rig, downloaded_bytes);

	rig_verify_many(rig, "b", 2, BLOCK);
	wait_until(counter_of(rig, downloaded_bytes) - before >= 10 * BLOCK);
}

static int warm(struct rig *rig, const char *path, struct warm_request request)
{
	return engine_warm(rig->engine, within(WAIT_MAX), rig_ino(rig, path), &request,
	                   &(struct report){0});
}

static struct rig *with_cold_model(void)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"), .memory = 16 * MIB,
	                               .disk = 32 * MIB, .sets = WORDS("kv class=cache"));

	assert_ok(rig_mkdir(rig, "model"));
	rig_put_many(rig, "model/shard", 3, 3 * MIB);
	rig_evict(rig, "model", TIER_REMOTE);
	struct placement where = rig_locate(rig, "model");

	assert_that(where.memory_bytes == 0 && where.disk_bytes == 0);
	assert_that(where.files == 3 && where.remote_bytes == 9 * MIB);
	return rig;
}

EngineTest(pins, hold_under_pressure_and_across_restarts_until_released)
{
	struct rig *rig = with_cold_model();

	assert_ok(warm(rig, "model", (struct warm_request){.to = TIER_MEMORY, .pin = true}));
	for (int run = 0; run < 2; run++) {
		rig_put_many(rig, "kv/flood", 24, MIB);
		assert_equal(rig_locate(rig, "model").memory_bytes, 9 * MIB);
		assert_equal(rig_locate(rig, "model").pinned_files, 3);
		rig_stop(rig);
		rig_start(rig);
		wait_until(rig_locate(rig, "model").memory_bytes == 9 * MIB);
	}
	assert_ok(engine_unpin(rig->engine, &as_root, ENGINE_ROOT, &(struct report){0}));
	assert_equal(gauge_of(rig, memory_pinned_bytes), 0);
	rig_evict(rig, "model", TIER_DISK);
	assert_equal(rig_locate(rig, "model").memory_bytes, 0);
}

EngineTest(pins, on_disk_hold_too)
{
	struct rig *rig = with_cold_model();

	assert_ok(warm(rig, "model", (struct warm_request){.to = TIER_DISK, .pin = true}));
	rig_put_many(rig, "kv/flood", 60, MIB);
	assert_equal(rig_locate(rig, "model").disk_bytes, 9 * MIB);
}

EngineTest(pins, that_cannot_fit_are_refused_whole)
{
	struct rig *rig = with_cold_model();

	assert_ok(rig_put(rig, "model/tail", 9, 8 * MIB));
	assert_error(warm(rig, "model", (struct warm_request){.to = TIER_MEMORY, .pin = true}),
	             ENOSPC);
	assert_equal(rig_locate(rig, "model").pinned_files, 0);
}

EngineTest(pins, warming_without_waiting_goes_on_by_itself)
{
	struct rig *rig = with_cold_model();

	assert_ok(warm(rig, "model", (struct warm_request){.to = TIER_MEMORY, .no_wait = true}));
	wait_until(rig_locate(rig, "model").memory_bytes == 9 * MIB);
	assert_ok(warm(rig, "model", (struct warm_request){.to = TIER_MEMORY}));
	assert_equal(counter_of(rig, downloaded_bytes), 9 * MIB);
}

EngineTest(admin, evict_never_drops_the_only_copy)
{
	struct rig *rig =
	        start_engine(.folder = scratch_folder("remote"), .sets = WORDS("s class=local"));
	struct findings *found = findings_create();

	assert_ok(rig_put(rig, "s/f", 1, MIB));
	assert_ok(rig_put(rig, "kept", 2, MIB));
	assert_that(engine_evict(rig->engine, within(WAIT_MAX), ENGINE_ROOT, TIER_REMOTE,
	                         &found->report) != 0);
	assert_contains(found->text, "s/f");
	assert_equal(rig_locate(rig, "kept").memory_bytes, 0);
	assert_ok(rig_verify(rig, "s/f", 1, MIB));
}

EngineTest(admin, allows_a_stranger_nothing_that_the_modes_refuse)
{
	struct rig *rig =
	        start_engine(.folder = scratch_folder("remote"), .sets = WORDS("kv class=cache"));
	const struct caller stranger = {.uid = 1000, .gid = 1000};
	struct findings *found = findings_create();
	struct report *report = &found->report;
	struct attributes changed;
	struct placement where;

	assert_ok(rig_put(rig, "kv/secret", 1, MIB));
	rig_sync(rig);
	uint64_t dir = rig_ino(rig, "kv"), file = rig_ino(rig, "kv/secret");

	assert_that(engine_evict(rig->engine, &stranger, file, TIER_DISK, report) != 0);
	assert_that(engine_set(rig->engine, &stranger, dir, "ttl=1", report) != 0);
	assert_that(engine_gc(rig->engine, &stranger, dir, &(struct gc_request){0}, report) != 0);
	assert_that(engine_warm(rig->engine, &stranger, file,
	                        &(struct warm_request){.to = TIER_MEMORY, .pin = true},
	                        report) != 0);
	assert_ok(engine_setattr(rig->engine, &as_root, dir, &(struct stat){.st_mode = 0700},
	                         CHANGE_MODE, &changed));
	assert_that(engine_locate(rig->engine, &stranger, dir, &where, report) != 0);
	found->text = "";
	assert_that(engine_evict(rig->engine, &stranger, ENGINE_ROOT, TIER_DISK, report) != 0);
	assert_that(!strstr(found->text, "secret"), "%s", found->text);
	where = rig_locate(rig, "kv/secret");
	assert_that(where.memory_bytes == MIB && where.pinned == TIER_NONE);
}
