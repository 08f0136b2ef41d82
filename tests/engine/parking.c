/* Calls that will not wait for the remote, and are made again until they have their answer. */
#include "tests/engine/rig.h"

static struct caller impatient(void)
{
	return (struct caller){.no_remote_wait = true, .began = clock_now()};
}

static int hold(struct rig *rig, const char *methods, const char *target)
{
	return proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = methods, .target = target);
}

static struct rig *start_with_cold_file(const char *class, uint64_t size)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, size);
	return start_engine(.bucket = bucket, .class = class);
}

EngineTest(parking, an_open_that_is_made_again_downloads_once_and_counts_no_miss)
{
	struct rig *rig = start_with_cold_file("cache", 100);
	int held = hold(rig, "GET", KEY("f")), err;
	struct handle *handle;

	fake_clock_stop();
	uint64_t ino = rig_ino(rig, "f"); /* which starts its prefetch */
	uint64_t misses = counter_of(rig, misses);
	struct caller caller = impatient();

	for (int i = 0; i < 1000; i++)
		assert_error(engine_open(rig->engine, &caller, ino, O_RDONLY, &handle),
		             EINPROGRESS);
	proxy_remove(rig->proxy, held);
	wait_until((err = engine_open(rig->engine, &caller, ino, O_RDONLY, &handle)) !=
	           -EINPROGRESS);
	assert_ok(err);
	assert_ok(rig_verify_at(handle, 1, 0, 100));
	assert_ok(rig_close(handle));
	assert_equal(proxy_count(rig->proxy, "GET", KEY("f")), 1);
	assert_equal(counter_of(rig, misses), misses);
}

EngineTest(parking, an_open_fails_as_a_waiting_one_would_once_its_time_is_up)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "kv/f", 1, 100);
	test_bucket_put_sample(bucket, "f", 1, 100);
	struct rig *rig = start_engine(.bucket = bucket, .sets = WORDS("kv class=cache"));
	uint64_t file = rig_ino(rig, "f");
	struct handle *handle;

	hold(rig, "GET", "/f");
	uint64_t block = rig_ino(rig, "kv/f"); /* which starts its prefetch */

	fake_clock_stop();
	struct caller caller = impatient();

	assert_error(engine_open(rig->engine, &caller, block, O_RDONLY, &handle), EINPROGRESS);
	assert_error(engine_open(rig->engine, &caller, file, O_RDONLY, &handle), EINPROGRESS);
	fake_clock_advance(2 * SECOND);
	assert_error(engine_open(rig->engine, &caller, block, O_RDONLY, &handle), ENOENT);
	fake_clock_run_for(17 * SECOND);
	assert_error(engine_open(rig->engine, &caller, file, O_RDONLY, &handle), EINPROGRESS);
	fake_clock_advance(SECOND + MILLISECOND);
	assert_error(engine_open(rig->engine, &caller, file, O_RDONLY, &handle), EIO);
	proxy_heal(rig->proxy);
}

EngineTest(parking, a_write_that_needs_a_download_leaves_its_cache_file_whole)
{
	struct rig *rig = start_with_cold_file("cache", ENGINE_WHOLE_FILE + 1);

	fake_clock_stop();
	struct handle *handle = rig_opened(rig, "f", O_RDWR);
	int held = hold(rig, "GET", KEY("f")), err;
	struct caller caller = impatient();

	assert_error(engine_write(handle, &caller, ENGINE_WHOLE_FILE + 1, "x", 1), EINPROGRESS);
	proxy_remove(rig->proxy, held);
	wait_until((err = engine_write(handle, &caller, ENGINE_WHOLE_FILE + 1, "x", 1)) !=
	           -EINPROGRESS);
	assert_ok(err);
	assert_ok(rig_close(handle));
	assert_equal(counter_of(rig, dropped_files), 0);
	assert_ok(rig_unlink(rig, "f"));
}

EngineTest(parking, fsync_remote_gets_an_open_file_uploaded)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("ckpt fsync=remote"));
	struct handle *handle = rig_opened(rig, "ckpt/f", O_WRONLY | O_CREAT);
	struct caller caller = impatient();
	uint64_t ino = rig_ino(rig, "ckpt/f");

	assert_ok(rig_write_at(handle, 1, 0, 100));
	assert_error(engine_fsync(rig->engine, &caller, ino), EINPROGRESS);
	wait_until(test_bucket_has_sample(rig->bucket, "ckpt/f", 1, 100));
	wait_until(engine_fsync(rig->engine, &caller, ino) == 0);
	assert_ok(rig_close(handle));
}

EngineTest(parking, a_write_is_put_off_while_only_uploads_can_free_the_disk)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .disk = 16 * MIB);
	char *page = calloc(1, ENGINE_PAGE);
	int err = 0;

	hold(rig, "PUT", KEY("f"));
	rig_put_many(rig, "f", 6, ENGINE_PAGE);
	struct handle *handle = rig_opened(rig, "g", O_WRONLY | O_CREAT);
	struct caller caller = impatient();
	uint64_t offset = 0;

	while (!(err = engine_write(handle, &caller, offset, page, ENGINE_PAGE)))
		offset += ENGINE_PAGE;
	assert_error(err, EINPROGRESS);
	fake_clock_run_for(11 * SECOND);
	caller.began = clock_now() - 11 * SECOND;
	advance_until(SECOND, (err = engine_write(handle, &caller, offset, page, ENGINE_PAGE)) !=
	                              -EINPROGRESS);
	assert_error(err, ENOSPC);
	proxy_heal(rig->proxy);
	assert_ok(rig_close(handle));
	free(page);
}

EngineTest(parking, names_are_put_off_until_the_bucket_is_listed)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, 100);
	struct rig *rig = rig_create(&(struct rig_config){.bucket = bucket});
	int held = hold(rig, "GET", "list-type");
	struct attributes attributes;
	struct dir_entry entry;
	size_t count = 1;

	assert_ok(rig_try_start(rig));
	fake_clock_stop();
	struct caller caller = impatient();

	assert_error(engine_lookup(rig->engine, &caller, ENGINE_ROOT, "f", &attributes),
	             EINPROGRESS);
	assert_error(engine_readdir(rig->engine, &caller, ENGINE_ROOT, "", &entry, &count),
	             EINPROGRESS);
	assert_equal(counter_of(rig, misses), 0);
	proxy_remove(rig->proxy, held);
	wait_until(!engine_lookup(rig->engine, &caller, ENGINE_ROOT, "f", &attributes));
}

EngineTest(parking, an_object_that_never_matches_its_checksum_is_not_fetched_for_ever)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct handle *handle;
	int err;

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_evict(rig, "f", TIER_REMOTE);
	proxy_inject(rig->proxy, .kind = FAULT_FLIP, .methods = "GET", .target = KEY("f"));
	struct caller caller = impatient();
	uint64_t ino = rig_ino(rig, "f");

	wait_until((err = engine_open(rig->engine, &caller, ino, O_RDONLY, &handle)) !=
	           -EINPROGRESS);
	assert_error(err, EIO);
	assert_equal(counter_of(rig, checksum_failures), 2);
}

EngineTest(parking, a_write_is_put_off_while_only_a_download_can_free_memory)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, ENGINE_PAGE);
	struct rig *rig = start_engine(.bucket = bucket, .memory = 4 * ENGINE_PAGE);
	char *page = test_alloc(ENGINE_PAGE);
	int fd, err;

	assert_ok(rig_put(rig, "lent", 1, 2 * ENGINE_PAGE));
	struct handle *lender = rig_opened(rig, "lent", O_RDONLY);
	struct handle *writer = rig_opened(rig, "g", O_WRONLY | O_CREAT);
	int held = hold(rig, "GET", KEY("f"));
	struct caller caller = impatient();

	assert_ok(engine_lend(lender, 0, &fd));
	engine_prefetch(rig->engine, &(struct prefetch){.ino = rig_ino(rig, "f")}, 1);
	assert_error(engine_write(writer, &caller, ENGINE_PAGE / 2, page, ENGINE_PAGE),
	             EINPROGRESS);
	proxy_remove(rig->proxy, held);
	wait_until((err = engine_write(writer, &caller, ENGINE_PAGE / 2, page, ENGINE_PAGE)) !=
	           -EINPROGRESS);
	assert_ok(err);
	close(fd);
	engine_close(lender);
	assert_ok(rig_close(writer));
}
