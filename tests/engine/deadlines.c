/* Each wait for the remote ends on time, unless the remote makes progress. */
#include "tests/engine/rig.h"

#define STEP (SECOND / 2)
/* A call is seen to have ended only a few steps of the clock later. */
#define SLACK (6 * STEP)
#define LARGE (ENGINE_WHOLE_FILE + ENGINE_PAGE)

struct reader {
	struct rig *rig;
	const char *path;
	uint64_t size;
};

static int read_whole(void *context)
{
	const struct reader *reader = context;

	return rig_verify(reader->rig, reader->path, 1, reader->size);
}

static struct background *start_reader(struct rig *rig, const char *path, uint64_t size)
{
	struct reader *reader = test_alloc(sizeof(*reader));

	*reader = (struct reader){.rig = rig, .path = path, .size = size};
	return background_start_with(read_whole, reader);
}

/* The call, which began with the clock stopped, must fail with `error` after `limit`. */
static void assert_gives_up(struct background *call, int error, int64_t limit)
{
	int64_t began = clock_now();

	advance_until(STEP, background_done(call) || clock_now() - began > limit + SLACK);
	wait_until(background_done(call));
	assert_equal(background_result(call), -error);
	assert_that(clock_now() - began >= limit);
}

/* The bucket has the files f0, f1 and so on. The clock is stopped. */
static struct rig *start_cold(unsigned count, uint64_t size, const char *class)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < count; i++)
		test_bucket_put_sample(bucket, strf("f%u", i), 1, size);
	struct rig *rig = start_engine(.bucket = bucket, .class = class, .download_workers = 2);

	fake_clock_stop();
	return rig;
}

static void finish(struct rig *rig)
{
	proxy_heal(rig->proxy);
	fake_clock_resume();
}

#define on_downloads(rig, ...) \
	proxy_inject((rig)->proxy, .methods = "GET", .target = KEY("f"), __VA_ARGS__)

EngineTest(deadlines, hold_for_every_reader_in_a_queue_and_spare_the_hits)
{
	struct background *readers[12];
	struct rig *rig = start_cold(COUNT_OF(readers), 3 * MIB, NULL);

	assert_ok(rig_put(rig, "on-disk", 1, 4 * MIB));
	fake_clock_resume();
	rig_evict(rig, "on-disk", TIER_DISK);
	fake_clock_stop();
	int held = on_downloads(rig, .kind = FAULT_HOLD);

	for (size_t i = 0; i < COUNT_OF(readers); i++)
		readers[i] = start_reader(rig, strf("f%zu", i), 3 * MIB);
	wait_until(proxy_hits(rig->proxy, held) >= 2 &&
	           gauge_of(rig, open_files) == COUNT_OF(readers));
	assert_ok(rig_verify(rig, "on-disk", 1, 4 * MIB));
	assert_gives_up(readers[0], EIO, 20 * SECOND);
	for (size_t i = 1; i < COUNT_OF(readers); i++) {
		wait_until(background_done(readers[i]));
		assert_error(background_result(readers[i]), EIO);
	}
	finish(rig);
	assert_ok(rig_verify(rig, "f11", 1, 3 * MIB));
}

EngineTest(deadlines, are_not_put_off_by_a_trickle)
{
	struct rig *rig = start_cold(1, MIB, NULL);
	int slow = on_downloads(rig, .kind = FAULT_TRICKLE, .piece = 2 * KIB, .delay = SECOND);
	struct background *reader = start_reader(rig, "f0", MIB);

	wait_until(proxy_hits(rig->proxy, slow));
	assert_gives_up(reader, EIO, 20 * SECOND);
	finish(rig);
}

EngineTest(deadlines, are_not_put_off_by_other_files_that_arrive)
{
	struct rig *rig = start_cold(30, 100, NULL);
	int refused = proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = KEY("f0"),
	                           .status = 403, .body = S3_ERROR("AccessDenied"));
	struct background *reader = start_reader(rig, "f0", 100);

	wait_until(proxy_hits(rig->proxy, refused));
	for (unsigned i = 1; i <= 22; i++) {
		assert_ok(rig_verify(rig, strf("f%u", i), 1, 100));
		fake_clock_advance(SECOND);
	}
	wait_until(background_done(reader));
	assert_error(background_result(reader), EIO);
	finish(rig);
}

EngineTest(deadlines, spare_a_slow_remote_and_those_who_queue_for_it)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f0", 1, 2 * MIB);
	test_bucket_put_sample(bucket, "f1", 1, 2 * MIB);
	struct rig *rig = start_engine(.bucket = bucket, .download_workers = 1);

	fake_clock_stop();
	int64_t began = clock_now();
	on_downloads(rig, .kind = FAULT_TRICKLE, .piece = 64 * KIB, .delay = SECOND);
	struct background *first = start_reader(rig, "f0", 2 * MIB);
	struct background *second = start_reader(rig, "f1", 2 * MIB);

	/* The clock moves only once a piece is waiting for it, so it cannot outrun the server. */
	for (unsigned seen = 0; !background_done(first) || !background_done(second);) {
		wait_until(proxy_pieces(rig->proxy) > seen ||
		           (background_done(first) && background_done(second)));
		wait_for_idle_threads();
		seen = proxy_pieces(rig->proxy);
		fake_clock_advance(SECOND);
	}
	assert_ok(background_result(first));
	assert_ok(background_result(second));
	assert_that(clock_now() - began > 40 * SECOND);
	finish(rig);
}

static int read_last_page(void *handle)
{
	const struct caller kernel = {.is_kernel = true};
	char byte;
	int err = engine_read_into(handle, &kernel, LARGE - 1, &byte, 1);

	/* So does the kernel, when a read for its page cache fails. */
	return err ? engine_read_into(handle, &kernel, LARGE - 1, &byte, 1) : 0;
}

EngineTest(deadlines, count_once_for_a_read_that_the_kernel_repeats)
{
	struct rig *rig = start_cold(1, LARGE, NULL);
	struct handle *handle = rig_opened(rig, "f0", O_RDONLY);
	int held = on_downloads(rig, .kind = FAULT_HOLD);
	struct background *reader = background_start_with(read_last_page, handle);

	wait_until(proxy_hits(rig->proxy, held));
	wait_for_idle_threads();
	fake_clock_advance(20 * SECOND);
	wait_until(background_done(reader));
	assert_error(background_result(reader), EIO);
	assert_ok(rig_close(handle));
	finish(rig);
}

EngineTest(deadlines, make_a_large_cache_file_a_miss_or_end_its_read)
{
	struct rig *rig = start_cold(2, LARGE, "cache");
	struct handle *handle = rig_opened(rig, "f1", O_RDONLY);
	int held = on_downloads(rig, .kind = FAULT_HOLD);
	struct background *opener = start_reader(rig, "f0", LARGE);
	struct background *reader = background_start_with(read_last_page, handle);

	wait_until(proxy_hits(rig->proxy, held) >= 2);
	fake_clock_advance(2 * SECOND);
	wait_until(background_done(opener) && background_done(reader));
	assert_error(background_result(opener), ENOENT);
	assert_error(background_result(reader), EIO);
	assert_ok(rig_close(handle));
	finish(rig);
}

EngineTest(deadlines, are_not_needed_to_truncate_a_file_whose_download_is_queued)
{
	struct rig *rig = start_cold(3, 100, NULL);
	int held = on_downloads(rig, .kind = FAULT_HOLD);
	const struct prefetch wanted[] = {{.ino = rig_ino(rig, "f0")},
	                                  {.ino = rig_ino(rig, "f1")},
	                                  {.ino = rig_ino(rig, "f2")}};

	engine_prefetch(rig->engine, wanted, COUNT_OF(wanted));
	wait_until(proxy_hits(rig->proxy, held) == 2);
	assert_ok(rig_put(rig, "f2", 2, 50));
	assert_ok(rig_put(rig, "f0", 2, 50));
	assert_ok(rig_verify(rig, "f2", 2, 50));
	finish(rig);
}

static int read_link(struct rig *rig)
{
	char target[PATH_MAX];

	return engine_readlink(rig->engine, &as_root, rig_ino(rig, "f"), target);
}

EngineTest(deadlines, end_the_wait_for_the_target_of_a_symlink)
{
	struct rig *first = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_symlink(first, strf("%0500d", 0), "f"));
	rig_sync(first);
	struct rig *rig = start_engine(.bucket = first->bucket);

	fake_clock_stop();
	int slow = on_downloads(rig, .kind = FAULT_TRICKLE, .piece = 1, .delay = SECOND);
	struct background *call = background_start(read_link, rig);

	wait_until(proxy_hits(rig->proxy, slow));
	fake_clock_advance(20 * SECOND);
	wait_until(background_done(call));
	assert_error(background_result(call), EIO);
	finish(rig);
}

static int list_root(struct rig *rig)
{
	struct dir_entry entry;
	size_t count = 1;

	return engine_readdir(rig->engine, &as_root, ENGINE_ROOT, "", &entry, &count);
}

static int look_up(struct rig *rig)
{
	return rig_stat(rig, "f", &(struct stat){0});
}

EngineTest(deadlines, end_a_lookup_and_a_listing_before_the_bucket_is_listed)
{
	struct rig *rig = rig_create(&(struct rig_config){.bucket = test_bucket_create()});

	proxy_inject(rig->proxy, .kind = FAULT_HOLD);
	assert_ok(rig_try_start(rig));
	fake_clock_stop();
	struct background *lookup = background_start(look_up, rig);
	struct background *listing = background_start(list_root, rig);

	wait_for_idle_threads();
	fake_clock_run_for(5 * SECOND + SLACK);
	wait_until(background_done(lookup));
	assert_error(background_result(lookup), ENOENT);
	fake_clock_run_for(15 * SECOND);
	wait_until(background_done(listing));
	assert_error(background_result(listing), EIO);
	finish(rig);
}

static int fsync_checkpoint(struct rig *rig)
{
	return engine_fsync(rig->engine, &as_root, rig_ino(rig, "ckpt/f"));
}

/* While the PUTs that match `target` fail, another file is written and saved every second. */
static void assert_fsync_gives_up(const char *target)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("ckpt fsync=remote"));
	int refused =
	        proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .target = target,
	                     .status = 403, .body = S3_ERROR("AccessDenied"));

	assert_ok(rig_put(rig, "ckpt/f", 1, 100));
	struct background *call = background_start(fsync_checkpoint, rig);

	wait_until(proxy_hits(rig->proxy, refused) && counter_of(rig, upload_failures));
	for (unsigned i = 0; i < 32; i++) {
		assert_that(i > 10 || !background_done(call));
		assert_ok(rig_put(rig, strf("other%u", i), i, 100));
		rig_fsync(rig, strf("other%u", i));
		fake_clock_advance(2 * SECOND);
		wait_for_idle_threads();
	}
	wait_within(10 * SECOND, background_done(call));
	assert_error(background_result(call), EIO);
	finish(rig);
}

EngineTest(deadlines, end_fsync_remote_when_only_puts_fail)
{
	assert_fsync_gives_up(NULL);
}

EngineTest(deadlines, end_fsync_remote_while_other_files_are_uploaded)
{
	assert_fsync_gives_up(KEY("ckpt/f"));
}

EngineTest(deadlines, spare_fsync_remote_behind_uploads_that_are_slow)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("ckpt fsync=remote"));
	int waves[4];

	/* Each wave of files takes all eight upload workers for 20 s. */
	for (size_t i = 0; i < COUNT_OF(waves); i++) {
		waves[i] = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT",
		                        .target = strf("/wave%zu-", i));
		rig_put_many(rig, strf("wave%zu-", i), 8, 100);
	}
	fake_clock_advance(UPLOAD_DELAY_PASSED);
	wait_until(proxy_hits(rig->proxy, waves[0]) >= 8);
	assert_ok(rig_put(rig, "ckpt/f", 1, 100));
	struct background *call = background_start(fsync_checkpoint, rig);

	for (size_t i = 0; i < COUNT_OF(waves); i++) {
		wait_until(proxy_hits(rig->proxy, waves[i]) >= 8);
		fake_clock_advance(20 * SECOND);
		assert_that(!background_done(call));
		proxy_remove(rig->proxy, waves[i]);
	}
	assert_ok(background_result(call));
	finish(rig);
}

static int read_from_disk(struct rig *rig)
{
	return rig_verify(rig, "on-disk", 1, 4 * MIB);
}

EngineTest(deadlines, are_not_needed_for_a_hit_while_loans_and_downloads_hold_their_most)
{
	struct rig *rig = start_cold(8, 2 * MIB, NULL);
	int fd;

	fake_clock_resume();
	assert_ok(rig_put(rig, "on-disk", 1, 4 * MIB));
	rig_evict(rig, "on-disk", TIER_DISK);
	assert_ok(rig_put(rig, "lent", 1, 16 * MIB));
	struct handle *lender = rig_opened(rig, "lent", O_RDONLY);

	assert_ok(engine_lend(lender, 0, &fd));
	on_downloads(rig, .kind = FAULT_HOLD);
	for (unsigned i = 0; i < 8; i++)
		engine_prefetch(rig->engine,
		                &(struct prefetch){.ino = rig_ino(rig, strf("f%u", i))}, 1);
	struct background *hit = background_start(read_from_disk, rig);

	/* After 20 s the downloads would be cancelled, which also makes room. */
	wait_within(15 * SECOND, background_done(hit));
	assert_ok(background_result(hit));
	close(fd);
	engine_close(lender);
	finish(rig);
}
