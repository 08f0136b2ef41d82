/* Files that the bucket has anyway, or that can never fit, must leave the disk to writers. */
#include "tests/engine/rig.h"

#include <stdio.h>

#define DISK (16 * MIB)
#define HUGE (20 * MIB)
#define SHARD (3 * MIB)
#define SHARDS 7

/* Starts an engine on a bucket that has the files f0, f1 and so on, each its number as its seed. */
static struct rig *with_cold_files(const char *class, unsigned count, uint64_t size)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < count; i++)
		test_bucket_put_sample(bucket, strf("f%u", i), i, size);
	return start_engine(.bucket = bucket, .memory = 8 * MIB, .disk = DISK, .class = class,
	                    .sets = WORDS("scratch class=local"));
}

/* A `local` file leaves the writer no upload to wait for. */
static void assert_room_for(struct rig *rig, uint64_t size)
{
	assert_ok(rig_put(rig, "scratch/other", 99, size));
	assert_ok(rig_verify(rig, "scratch/other", 99, size));
	assert_ok(rig_unlink(rig, "scratch/other"));
}

static void open_shards(struct rig *rig, int flags, struct handle **shards)
{
	for (unsigned i = 0; i < SHARDS; i++)
		shards[i] = rig_opened(rig, strf("f%u", i), flags);
}

static void verify_and_close_shards(struct handle **shards)
{
	for (unsigned i = 0; i < SHARDS; i++) {
		assert_ok(rig_verify_at(shards[i], i, 0, SHARD));
		assert_ok(rig_close(shards[i]));
	}
}

static void refuse_changes(const char *class)
{
	struct rig *rig = with_cold_files(class, 1, HUGE);

	assert_error(rig_truncate(rig, "f0", HUGE - 1), ENOSPC);
	assert_error(rig_truncate(rig, "f0", HUGE + 1), ENOSPC);
	struct handle *file;
	int err;

	/* The open of a `cache` file is a miss if its download takes over 2 s. */
	wait_until((err = rig_open(rig, "f0", O_WRONLY, &file)) != -ENOENT);
	assert_ok(err);
	assert_error(engine_fallocate(file, &as_root, FALLOC_FL_ZERO_RANGE, 0, 10), ENOSPC);
	assert_error(rig_write_at(file, 5, HUGE, 10), ENOSPC);
	assert_error(rig_write_at(file, 5, 0, 10), ENOSPC);
	engine_close(file);
	rig_sync(rig);
	assert_room_for(rig, 12 * MIB);
	wait_until((err = rig_verify(rig, "f0", 0, HUGE)) != -ENOENT);
	assert_ok(err);
	assert_ok(rig_truncate(rig, "f0", 4 * MIB));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f0", 0, 4 * MIB));
}

EngineTest(starvation, a_change_that_could_never_be_uploaded_is_refused)
{
	refuse_changes("keep");
}

EngineTest(starvation, a_cache_file_outlasts_a_change_that_is_refused)
{
	refuse_changes("cache");
}

EngineTest(starvation, changed_files_that_do_not_fit_together_take_turns)
{
	struct rig *rig = with_cold_files("keep", 5, 11 * MIB);

	for (unsigned i = 0; i < 5; i++) {
		struct handle *file = rig_opened(rig, strf("f%u", i), O_WRONLY);

		assert_ok(rig_write_at(file, i, 11 * MIB, 10));
		assert_ok(rig_close(file));
	}
	rig_sync(rig);
	for (unsigned i = 0; i < 5; i++)
		assert_that(test_bucket_has_sample(rig->bucket, strf("f%u", i), i, 11 * MIB + 10));
}

EngineTest(starvation, a_changed_file_whose_room_has_gone_is_uploaded_all_the_same)
{
	struct rig *rig = with_cold_files("keep", 1, 11 * MIB);
	struct handle *file = rig_opened(rig, "f0", O_WRONLY);

	assert_ok(rig_write_at(file, 0, 11 * MIB, 10));
	assert_ok(rig_put(rig, "scratch/other", 99, 10 * MIB));
	assert_ok(rig_close(file));
	advance_until(SECOND / 2, test_bucket_has_sample(rig->bucket, "f0", 0, 11 * MIB + 10));
	assert_ok(rig_verify(rig, "f0", 0, 11 * MIB + 10));
}

EngineTest(starvation, a_changed_file_gives_up_the_pages_that_its_object_has_too)
{
	struct rig *rig = with_cold_files("keep", 1, 13 * MIB);
	struct handle *file = rig_opened(rig, "f0", O_RDWR);

	assert_ok(rig_write_at(file, 7, 0, 10));
	rig_fsync(rig, "f0");
	assert_room_for(rig, 13 * MIB);
	assert_ok(rig_close(file));
	rig_cut_power(rig);
	rig_sync(rig_start(rig));
	file = rig_opened(rig, "f0", O_RDONLY);
	assert_ok(rig_verify_at(file, 7, 0, 10));
	assert_ok(rig_verify_at(file, 0, 10, 13 * MIB - 10));
	engine_close(file);
}

EngineTest(starvation, open_files_give_up_their_disk_copies)
{
	static const int modes[] = {O_RDONLY, O_RDWR};
	struct rig *rig = with_cold_files("keep", SHARDS, SHARD);
	struct handle *shards[SHARDS];

	for (size_t i = 0; i < COUNT_OF(modes); i++) {
		open_shards(rig, modes[i], shards);
		assert_room_for(rig, 12 * MIB);
		verify_and_close_shards(shards);
	}
}

EngineTest(starvation, what_an_open_file_gave_up_is_checked_when_it_comes_back)
{
	struct rig *rig = with_cold_files("keep", 0, 0);

	assert_ok(rig_put(rig, "f", 1, 6 * MIB));
	rig_sync(rig);
	struct handle *reader = rig_opened(rig, "f", O_RDONLY);

	assert_room_for(rig, 14 * MIB);
	int fault = proxy_inject(rig->proxy, .kind = FAULT_FLIP, .methods = "GET",
	                         .target = KEY("f"), .times = 1);

	assert_ok(rig_verify_at(reader, 1, 0, 6 * MIB));
	assert_equal(proxy_hits(rig->proxy, fault), 1);
	engine_close(reader);
}

EngineTest(starvation, a_removed_file_that_is_too_large_keeps_its_object_while_it_is_open)
{
	struct rig *rig = with_cold_files("keep", 1, HUGE);
	struct handle *reader = rig_opened(rig, "f0", O_RDONLY);

	assert_ok(rig_unlink(rig, "f0"));
	advance_until(SECOND / 4, counter_of(rig, upload_failures));
	assert_room_for(rig, 12 * MIB);
	assert_ok(rig_verify_at(reader, 0, 0, HUGE));
	assert_room_for(rig, 12 * MIB);
	engine_close(reader);
	rig_sync(rig);
	assert_that(!test_bucket_has(rig->bucket, "f0"));
}

EngineTest(starvation, removed_files_that_were_read_onto_the_disk_take_half_of_it_at_most)
{
	struct rig *rig = with_cold_files("keep", SHARDS, SHARD);
	struct handle *shards[SHARDS];

	open_shards(rig, O_RDONLY, shards);
	for (unsigned i = 0; i < SHARDS; i++)
		assert_ok(rig_unlink(rig, strf("f%u", i)));
	assert_room_for(rig, 7 * MIB);
	verify_and_close_shards(shards);
	rig_sync(rig);
	assert_that(!*test_bucket_files(rig->bucket));
}

EngineTest(starvation, replaced_files_that_are_open_take_half_the_disk_at_most)
{
	struct rig *rig = with_cold_files("keep", SHARDS, SHARD);
	struct handle *shards[SHARDS];

	open_shards(rig, O_RDONLY, shards);
	assert_room_for(rig, 15 * MIB);
	for (unsigned i = 0; i < SHARDS; i++) {
		assert_ok(rig_put(rig, "new", 50, 10));
		assert_ok(rig_rename(rig, "new", strf("f%u", i), 0));
	}
	advance_until(SECOND / 4, counter_of(rig, upload_failures) >= SHARDS);
	assert_room_for(rig, 7 * MIB);
	verify_and_close_shards(shards);
	rig_sync(rig);
	for (unsigned i = 0; i < SHARDS; i++)
		assert_that(test_bucket_has_sample(rig->bucket, strf("f%u", i), 50, 10));
}

EngineTest(starvation, a_warm_that_can_never_fit_evicts_nothing)
{
	struct rig *rig = with_cold_files("keep", 1, HUGE);
	struct findings *findings = findings_create();

	assert_ok(rig_put(rig, "small", 1, MIB));
	rig_sync(rig);
	assert_error(engine_warm(rig->engine, &as_root, rig_ino(rig, "f0"),
	                         &(struct warm_request){.to = TIER_DISK}, &findings->report),
	             ENOSPC);
	assert_equal(counter_of(rig, disk_evictions), 0);
}
