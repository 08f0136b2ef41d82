/* remote-size, and the uses that mounts share for it. */
#include "tests/engine/rig.h"

#include "cache/index/lease.h"
#include "cache/index/use_record.h"
#include "cache/node/keys.h"

#include <inttypes.h>

#define SIZE (4 * KIB)
#define BOUND "kv class=cache remote-size=40K"

static size_t count_keys(struct test_bucket *bucket, const char *prefix)
{
	const char **keys = test_bucket_list(bucket, prefix);
	size_t count = 0;

	for (; *keys; keys++)
		count += (*keys)[strlen(*keys) - 1] != '/';
	return count;
}

/* The server dates objects in whole seconds, by a clock that the test cannot advance. */
static void let_dates_differ(void)
{
	let_pass(1100 * MILLISECOND);
}

static void upload(struct rig *rig, const char *prefix, unsigned count)
{
	rig_put_many(rig, prefix, count, SIZE);
	rig_sync(rig);
}

static bool use_is_published(struct test_bucket *bucket, const char *key)
{
	bool found = false;

	for (const char **name = test_bucket_list(bucket, USES_PREFIX); *name; name++) {
		struct use_set set;
		size_t size;
		const char *data = test_bucket_get(bucket, *name, &size);

		assert_ok(use_record_decode(data, size, UINT32_MAX, &set));
		found |= use_set_find(&set, key_hash(key)) != 0;
		free(set.all);
	}
	return found;
}

static const char *record_key(unsigned number)
{
	return strf(USES_PREFIX "%016x-%016x", number, 1);
}

static void put_record(struct test_bucket *bucket, unsigned number, const char *key)
{
	struct use use = {key_hash(key), UINT32_MAX};
	size_t size;
	char *data = use_record_encode(&(struct use_set){&use, 1}, &size);

	test_bucket_put(bucket, record_key(number), data, size);
	free(data);
}

static int gc_by_use(struct rig *rig, uint64_t max_size)
{
	struct gc_request request = {.older_than = -1, .max_size = max_size, .by_use = true};

	return engine_gc(rig->engine, &as_root, rig_ino(rig, "kv"), &request, &(struct report){0});
}

EngineTest(remote_size, spares_what_another_node_reads)
{
	struct rig *writer = start_engine(.bucket = test_bucket_create(), .sets = WORDS(BOUND));

	upload(writer, "kv/hot", 1);
	let_dates_differ();
	upload(writer, "kv/old", 5);
	let_dates_differ();
	struct rig *reader = start_engine(.bucket = writer->bucket, .sets = WORDS(BOUND));

	/* A slow download is a miss. A stopped clock would fall behind the dates in the bucket. */
	wait_until(rig_verify(reader, "kv/hot0", 0, SIZE) != -ENOENT);
	for (unsigned i = 0; i < 50; i++)
		rig_verify_many(reader, "kv/hot", 1, SIZE);
	wait_until(use_is_published(reader->bucket, "kv/hot0"));
	assert_that(proxy_count(reader->proxy, "PUT", "/uses/") < 10);
	rig_kill(reader);
	upload(writer, "kv/new", 7);
	wait_until(count_keys(writer->bucket, "kv/") <= 10);
	rig_sync(writer);
	assert_that(test_bucket_has(writer->bucket, "kv/hot0"));
	assert_that(count_keys(writer->bucket, "kv/new") == 7);
}

EngineTest(remote_size, never_deletes_what_was_written_as_keep)
{
	struct rig *keeper =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("kv class=keep"));

	upload(keeper, "kv/kept", 3);
	rig_stop(keeper);
	let_dates_differ();
	struct rig *rig =
	        start_engine(.bucket = keeper->bucket, .sets = WORDS(BOUND, "kv/ckpt class=keep"));

	upload(rig, "kv/ckpt/", 12);
	upload(rig, "kv/block", 14);
	wait_until(count_keys(rig->bucket, "kv/block") <= 10);
	rig_sync(rig);
	assert_equal(count_keys(rig->bucket, "kv/kept"), 3);
	assert_equal(count_keys(rig->bucket, "kv/ckpt/"), 12);
	assert_that(count_keys(rig->bucket, "kv/block") >= 6);
}

EngineTest(remote_size, waits_for_the_holder_of_the_lease_and_takes_over_when_it_dies)
{
	const char *folder = scratch_folder("remote");
	const char *lease =
	        strf("%s/" LEASES_PREFIX "%016" PRIx64 "/%016x", folder, key_hash("kv"), 2);
	struct rig *rig = start_engine(.folder = folder, .sets = WORDS("kv class=cache"));

	upload(rig, "kv/", 20);
	assert_that(!mkdir(strf("%s/" LEASES_PREFIX, folder), 0755) &&
	            !mkdir(strf("%.*s", (int)strlen(lease) - 16, lease), 0755));
	int fd = assert_sys(open(lease, O_WRONLY | O_CREAT | O_CLOEXEC, 0644));

	fake_clock_stop();
	/* The holder's clock is a day ahead, and it renews its lease for a minute. */
	for (unsigned i = 0; i < 12; i++) {
		struct timespec date = {.tv_sec = clock_wall() / SECOND + 86400};

		assert_sys(futimens(fd, (struct timespec[]){date, date}));
		if (!i)
			rig_set(rig, "kv", "remote-size=40K");
		wait_for_idle_threads();
		fake_clock_advance(5 * SECOND);
	}
	assert_sys(close(fd));
	assert_equal(counter_of(rig, remote_evictions), 0);
	advance_until(2 * SECOND, counter_of(rig, remote_evictions) == 11);
	fake_clock_resume();
	rig_sync(rig);
	assert_equal(rig_locate(start_engine(.folder = folder), "kv").files, 9);
}

EngineTest(remote_size, a_read_only_mount_writes_nothing)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < 12; i++)
		test_bucket_put_sample(bucket, strf("kv/%u", i), i, SIZE);
	struct rig *rig = start_engine(.bucket = bucket, .sets = WORDS(BOUND), .read_only = true);

	rig_download_many(rig, "kv/", 12, SIZE);
	fake_clock_run_for(60 * SECOND);
	rig_verify_many(rig, "kv/", 12, SIZE);
	assert_equal(proxy_count(rig->proxy, WRITE_METHODS, NULL), 0);
}

EngineTest(remote_size, records_are_merged_and_those_of_later_versions_stay)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < 24; i++)
		test_bucket_put_sample(bucket, strf("kv/%u", i), i, SIZE);
	let_dates_differ();
	for (unsigned i = 0; i < 20; i++)
		put_record(bucket, i, strf("kv/%u", i));
	test_bucket_put_text(bucket, record_key(100), "tierfs uses 2\nlater");
	test_bucket_put_text(bucket, record_key(101), "tierfs uses 1\ncut short");
	struct rig *rig =
	        start_engine(.bucket = bucket, .sets = WORDS("kv class=cache remote-size=256K"));

	fake_clock_stop();
	assert_ok(rig_verify(rig, "kv/20", 20, SIZE));
	fake_clock_resume();
	wait_until(count_keys(bucket, USES_PREFIX) == 2);
	assert_that(test_bucket_has(bucket, record_key(100)));
	rig_stop(rig);
	assert_ok(gc_by_use(start_engine(.bucket = bucket, .sets = WORDS("kv class=cache")),
	                    21 * SIZE));
	for (unsigned i = 0; i < 24; i++)
		assert_equal(test_bucket_has(bucket, strf("kv/%u", i)), i <= 20);
}

Test(use_record, a_set_keeps_the_latest_use_of_the_latest_files)
{
	struct use first[] = {{1, 50}, {3, 10}, {5, 30}, {7, 20}},
	           second[] = {{2, 20}, {3, 40}, {5, 5}};
	struct use_set set = {0}, again;
	size_t size;

	assert_ok(use_set_merge(&set, &(struct use_set){first, COUNT_OF(first)}, 4));
	assert_ok(use_set_merge(&set, &(struct use_set){second, COUNT_OF(second)}, 4));
	assert_equal(set.count, 4);
	assert_equal(use_set_find(&set, 3), 40);
	assert_equal(use_set_find(&set, 5), 30);
	assert_equal(use_set_find(&set, 2) + use_set_find(&set, 7), 20);
	char *data = use_record_encode(&set, &size);

	assert_equal(size, 14 + 4 * 12);
	assert_that(!memcmp(data, "tierfs uses 1\n\1\0\0\0\0\0\0\0\62\0\0\0", 26));
	assert_ok(use_record_decode(data, size, 45, &again));
	assert_equal(use_set_find(&again, 1), 45);
	free(again.all);
	data[14] = 9;
	assert_error(use_record_decode(data, size, 45, &again), EUCLEAN);
	free(data);
	free(set.all);
}

/* Each round walks the directory twice, and shows by deleting whatever is not pinned. */
EngineTest(remote_size, pins_that_exceed_it_do_not_cause_a_round_for_each_upload)
{
	struct rig *rig =
	        start_engine(.folder = scratch_folder("remote"), .sets = WORDS("kv class=cache"));

	upload(rig, "kv/pinned", 11);
	assert_ok(engine_warm(rig->engine, &as_root, rig_ino(rig, "kv"),
	                      &(struct warm_request){.to = TIER_DISK, .pin = true},
	                      &(struct report){0}));
	upload(rig, "kv/first", 1);
	rig_set(rig, "kv", "remote-size=40K");
	advance_until(SECOND, counter_of(rig, remote_evictions) == 1);
	assert_ok(rig_put(rig, "kv/small", 1, 100));
	rig_sync(rig);
	fake_clock_run_for(20 * SECOND);
	assert_equal(counter_of(rig, remote_evictions), 1);
	/* More than a tenth of the size is worth a round, and so is a long pause. */
	upload(rig, "kv/large", 1);
	fake_clock_stop();
	fake_clock_run_for(5 * SECOND);
	wait_until(counter_of(rig, remote_evictions) == 3);
	assert_ok(rig_put(rig, "kv/last", 1, 100));
	advance_until(5 * SECOND, counter_of(rig, remote_evictions) == 4);
	fake_clock_resume();
}
