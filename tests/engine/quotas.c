/* max-size: bounds on what a directory holds in memory and on disk. */
#include "tests/engine/rig.h"

#include "cache/node/accounts.h"
#include "cache/node/lookup.h"

#include <stdio.h>
#include <sys/statvfs.h>

#define BLOCK (64 * KIB)

static struct dir_usage usage_at(struct rig *rig, const char *path)
{
	struct dir_usage usage;

	assert_ok(engine_usage(rig->engine, rig_ino(rig, path), &usage));
	return usage;
}

#define held_by(rig, path) (usage_at(rig, path).local_bytes)

/* The stopped clock keeps a writer's patience from running out on a slow machine. */
#define start_stopped(...) (fake_clock_stop(), start_engine(__VA_ARGS__))

static int set(struct rig *rig, const char *path, const char *assignments, struct report *report)
{
	return engine_set(rig->engine, &as_root, rig_ino(rig, path), assignments, report);
}

static int pin(struct rig *rig, const char *path, struct report *report)
{
	return engine_warm(rig->engine, &as_root, rig_ino(rig, path),
	                   &(struct warm_request){.to = TIER_DISK, .pin = true}, report);
}

/* One file a second, so that each is less recently used than the next. */
static void put_in_turn(struct rig *rig, const char *prefix, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		assert_ok(rig_put(rig, strf("%s%u", prefix, i), i, BLOCK));
		fake_clock_advance(SECOND);
	}
}

EngineTest(quotas, one_tenant_cannot_evict_another)
{
	struct rig *rig =
	        start_stopped(.memory = 16 * MIB, .disk = 32 * MIB,
	                      .sets = WORDS("quiet class=cache", "noisy class=cache max-size=8M"));

	rig_put_many(rig, "quiet/", 16, MIB);
	for (unsigned i = 0; i < 64; i++) {
		assert_ok(rig_put(rig, strf("noisy/%u", i), i, MIB));
		assert_ok(rig_verify(rig, strf("noisy/%u", i), i, MIB));
		assert_equal(held_by(rig, "noisy"), min_u64(i + 1, 8) * MIB);
	}
	rig_verify_many(rig, "quiet/", 16, MIB);
	assert_equal(held_by(rig, "quiet"), 16 * MIB);
	assert_equal(counter_of(rig, quota_evictions), 56);
}

EngineTest(quotas, blocks_that_are_read_again_outlast_a_stream_of_new_ones)
{
	struct rig *rig = start_stopped(.sets = WORDS("kv class=cache max-size=1M"));

	rig_put_many(rig, "kv/hot", 4, BLOCK);
	for (unsigned round = 0; round < 20; round++) {
		rig_verify_many(rig, "kv/hot", 4, BLOCK);
		rig_put_many(rig, strf("kv/cold%u-", round), 6, BLOCK);
	}
	rig_verify_many(rig, "kv/hot", 4, BLOCK);
}

/* Only its extra failed lookup shows where a request begins, and the last one's chain ends. */
EngineTest(quotas, the_requests_of_one_thread_are_evicted_in_order)
{
	enum { REQUESTS = 50, BLOCKS = 4 };
	struct rig *rig = start_stopped(.sets = WORDS("kv class=cache max-size=8M"));
	unsigned kept = 0;

	for (unsigned request = 0; request < REQUESTS; request++) {
		assert_that(!rig_has(rig, strf("kv/%u-0", request)));
		rig_put_many(rig, strf("kv/%u-", request), BLOCKS, BLOCK);
	}
	for (unsigned request = 0; request < REQUESTS; request++) {
		bool has = rig_has(rig, strf("kv/%u-0", request));

		assert_that(has || !kept, "request %u went before older ones", request);
		kept += has;
	}
	assert_that(kept && kept < REQUESTS);
}

EngineTest(quotas, a_block_stays_until_it_is_renamed)
{
	struct rig *rig = start_stopped(.sets = WORDS("kv class=cache max-size=512K"));

	for (unsigned round = 0; round < 10; round++) {
		rig_put_many(rig, "kv/tmp", 4, BLOCK);
		for (unsigned i = 0; i < 4; i++)
			assert_ok(rig_rename(rig, strf("kv/tmp%u", i), strf("kv/%u-%u", round, i),
			                     0));
	}
	assert_equal(held_by(rig, "kv"), 512 * KIB);
}

EngineTest(quotas, what_cannot_be_evicted_is_refused)
{
	struct rig *rig = start_stopped(.sets = WORDS("own class=local max-size=256K"));

	rig_put_many(rig, "own/", 4, BLOCK);
	assert_error(rig_put(rig, "own/more", 1, 1), EDQUOT);
	struct handle *handle = rig_opened(rig, "own/0", O_WRONLY);

	/* Neither an overwrite nor a hole takes room. */
	assert_ok(rig_write_at(handle, 0, 0, BLOCK));
	assert_error(engine_fallocate(handle, &as_root, 0, 0, 2 * BLOCK), EDQUOT);
	assert_ok(rig_close(handle));
	assert_ok(rig_truncate(rig, "own/more", GIB));
	assert_ok(rig_truncate(rig, "own/more", 0));
	rig_verify_many(rig, "own/", 4, BLOCK);
	rig_evict(rig, "own", TIER_DISK);
	rig_verify_many(rig, "own/", 4, BLOCK);
	assert_equal(held_by(rig, "own"), 4 * BLOCK);
	assert_ok(rig_unlink(rig, "own/3"));
	assert_ok(rig_put(rig, "own/more", 1, BLOCK));
	assert_equal(counter_of(rig, quota_refusals), 1);
}

EngineTest(quotas, a_cache_file_larger_than_the_bound_is_refused_and_never_shows)
{
	struct rig *rig = start_stopped(.sets = WORDS("kv class=cache max-size=3M"));

	assert_error(rig_put(rig, "kv/large", 1, 5 * MIB), EDQUOT);
	assert_that(!rig_has(rig, "kv/large"));
	assert_equal(held_by(rig, "kv"), 0);
}

static int put_one_more(struct rig *rig)
{
	return rig_put(rig, "d/more", 9, BLOCK);
}

EngineTest(quotas, a_removed_file_counts_until_it_is_closed)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=local max-size=64K"));
	struct handle *handle = rig_opened(rig, "d/scratch", O_RDWR | O_CREAT);

	assert_ok(rig_unlink(rig, "d/scratch"));
	assert_ok(rig_write_at(handle, 1, 0, BLOCK));
	assert_error(rig_write_at(handle, 1, BLOCK, 1), EDQUOT);
	struct background *writer = background_start(put_one_more, rig);

	advance_until(SECOND / 2, background_done(writer));
	assert_error(background_result(writer), EDQUOT);
	writer = background_start(put_one_more, rig);
	wait_until(counter_of(rig, space_waits) == 2);
	assert_ok(rig_close(handle));
	assert_ok(background_result(writer));
}

EngineTest(quotas, a_writer_is_refused_when_more_files_are_open_than_one_batch_takes)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=cache"));
	struct handle *handles[1100];

	rig_put_many(rig, "d/", COUNT_OF(handles), 1);
	for (unsigned i = 0; i < COUNT_OF(handles); i++)
		handles[i] = rig_opened(rig, strf("d/%u", i), O_RDONLY);
	rig_set(rig, "d", strf("max-size=%llu", (unsigned long long)held_by(rig, "d")));
	struct background *writer = background_start(put_one_more, rig);

	advance_until(SECOND, background_done(writer));
	assert_error(background_result(writer), EDQUOT);
	for (unsigned i = 0; i < COUNT_OF(handles); i++)
		assert_ok(rig_close(handles[i]));
	assert_ok(put_one_more(rig));
}

EngineTest(quotas, a_library_put_counts_before_it_has_a_name)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=local max-size=256K"));
	struct handle *handle;
	int fd;

	rig_put_many(rig, "d/", 3, BLOCK);
	assert_ok(engine_create_unnamed(rig->engine, &as_root, rig_ino(rig, "d"), 0644, &handle));
	assert_error(engine_lend_writable(handle, &as_root, 2 * BLOCK, &fd), EDQUOT);
	assert_ok(engine_lend_writable(handle, &as_root, BLOCK, &fd));
	assert_equal(held_by(rig, "d"), 4 * BLOCK);
	assert_sys(close(fd));
	assert_ok(engine_publish(handle, &as_root, "put"));
	engine_close(handle);
	assert_equal(held_by(rig, "d"), 4 * BLOCK);
}

/* Fills a bound with files whose uploads the fault `hold` keeps back, and stops the clock. */
static struct rig *with_full_bound(int *hold)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("d max-size=128K"));

	*hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = KEY("d/"));
	fake_clock_stop();
	rig_put_many(rig, "d/", 2, BLOCK);
	return rig;
}

EngineTest(quotas, a_keep_writer_waits_for_uploads)
{
	int hold;
	struct rig *rig = with_full_bound(&hold);
	struct background *writer = background_start(put_one_more, rig);

	wait_until(counter_of(rig, space_waits) == 1);
	fake_clock_run_for(3 * SECOND);
	assert_that(!background_done(writer));
	proxy_remove(rig->proxy, hold);
	assert_ok(background_result(writer));
	fake_clock_resume();
	rig_verify_many(rig, "d/", 2, BLOCK);
	assert_ok(rig_verify(rig, "d/more", 9, BLOCK));
}

EngineTest(quotas, a_keep_writer_is_refused_once_uploads_have_stalled)
{
	int hold;
	struct rig *rig = with_full_bound(&hold);
	struct background *writer = background_start(put_one_more, rig);

	advance_until(2 * SECOND, background_done(writer));
	assert_error(background_result(writer), EDQUOT);
	rig_verify_many(rig, "d/", 2, BLOCK);
	proxy_remove(rig->proxy, hold);
	fake_clock_resume();
}

EngineTest(quotas, a_keep_writer_whose_uploads_fail_is_refused_while_others_upload)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("d max-size=128K"));
	int fault = proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT",
	                         .target = KEY("d/"), .status = 403);

	assert_ok(rig_mkdir(rig, "e"));
	fake_clock_stop();
	rig_put_many(rig, "d/", 2, BLOCK);
	struct background *writer = background_start(put_one_more, rig);

	for (unsigned i = 0; !background_done(writer); i++) {
		uint64_t failures = counter_of(rig, upload_failures);
		const char *other = strf("e/%u", i);

		assert_that(i < 200, "the writer is still waiting");
		assert_ok(rig_put(rig, other, i, 1));
		advance_until(250 * MILLISECOND,
		              background_done(writer) ||
		                      (counter_of(rig, upload_failures) > failures &&
		                       test_bucket_has(rig->bucket, other)));
	}
	assert_error(background_result(writer), EDQUOT);
	proxy_remove(rig->proxy, fault);
	fake_clock_resume();
	rig_verify_many(rig, "d/", 2, BLOCK);
}

EngineTest(quotas, downloads_count_and_are_evicted)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < 12; i++)
		test_bucket_put_sample(bucket, strf("d/%u", i), i, BLOCK);
	test_bucket_put_sample(bucket, "d/wide", 1, 8 * BLOCK);
	struct rig *rig = start_engine(.bucket = bucket, .sets = WORDS("d max-size=256K"));
	struct report report = {0};

	rig_verify_many(rig, "d/", 12, BLOCK);
	wait_until(held_by(rig, "d") <= 4 * BLOCK);
	assert_that(held_by(rig, "d") > 0);
	/* A file that does not fit can be read, but neither kept nor changed. */
	assert_ok(rig_verify(rig, "d/wide", 1, 8 * BLOCK));
	wait_until(held_by(rig, "d") <= 4 * BLOCK && !rig_locate(rig, "d/wide").memory_bytes);
	assert_error(rig_truncate(rig, "d/wide", 7 * BLOCK), EDQUOT);
	assert_error(pin(rig, "d", &report), EDQUOT);
	assert_contains(report.problem.text, "max-size");
	assert_equal(rig_locate(rig, "d").pinned_files, 0);
	assert_ok(pin(rig, "d/0", &report));
}

EngineTest(quotas, a_large_file_streams_through_a_small_bound)
{
	const uint64_t size = ENGINE_WHOLE_FILE + 8 * MIB;
	const char *folder = scratch_folder("remote");

	assert_sys(mkdir(strf("%s/d", folder), 0755));
	int fd = assert_sys(open(strf("%s/d/large", folder), O_WRONLY | O_CREAT | O_CLOEXEC, 0644));

	assert_sys(ftruncate(fd, (off_t)size));
	assert_sys(close(fd));
	struct rig *rig = start_stopped(.folder = folder, .sets = WORDS("d max-size=16M"));
	struct handle *handle = rig_opened(rig, "d/large", O_RDONLY);

	for (uint64_t offset = 0; offset < size; offset += ENGINE_PAGE) {
		assert_that(reads_as_zeros(handle, offset, BLOCK));
		/* A request may take its own two pages beyond the bound. */
		assert_that(held_by(rig, "d") <= 16 * MIB + 2 * ENGINE_PAGE);
	}
	assert_ok(rig_close(handle));
}

EngineTest(quotas, bounds_nest_and_show_in_statfs)
{
	struct rig *rig =
	        start_stopped(.sets = WORDS("all class=local max-size=512K", "all/a max-size=256K",
	                                    "all/kv class=cache max-size=1G"));
	struct statvfs numbers;

	assert_ok(rig_mkdir(rig, "all/a/sub"));
	rig_put_many(rig, "all/kv/", 20, BLOCK);
	assert_equal(held_by(rig, "all/kv"), 8 * BLOCK);
	rig_put_many(rig, "all/a/sub/", 3, BLOCK);
	assert_equal(held_by(rig, "all/kv"), 5 * BLOCK);
	assert_error(rig_put(rig, "all/a/large", 1, 2 * BLOCK), EDQUOT);
	engine_statfs(rig->engine, &numbers);
	engine_bound_statfs(rig->engine, rig_ino(rig, "all/a/sub"), &numbers);
	assert_equal(numbers.f_blocks * numbers.f_frsize, 4 * BLOCK);
	assert_equal(numbers.f_bavail * numbers.f_frsize, BLOCK);
	engine_statfs(rig->engine, &numbers);
	engine_bound_statfs(rig->engine, rig_ino(rig, "all/kv"), &numbers);
	assert_equal(numbers.f_blocks * numbers.f_frsize, 8 * BLOCK);
	assert_equal(numbers.f_bavail * numbers.f_frsize, 5 * BLOCK);
	rig_put_many(rig, "all/", 5, BLOCK);
	assert_equal(held_by(rig, "all/kv"), 0);
	assert_error(rig_put(rig, "all/a/small", 1, 1), EDQUOT);
}

EngineTest(quotas, a_bound_larger_than_the_disk_shows_no_use_that_it_does_not_have)
{
	struct rig *rig = start_engine(.sets = WORDS("d max-size=1T"));
	struct statvfs numbers;

	engine_statfs(rig->engine, &numbers);
	engine_bound_statfs(rig->engine, rig_ino(rig, "d"), &numbers);
	assert_equal(numbers.f_bfree, numbers.f_blocks);
	assert_that(numbers.f_bavail * numbers.f_frsize <= 128 * MIB);
}

EngineTest(quotas, renames_move_the_bytes_or_are_refused)
{
	struct rig *rig = start_stopped(.class = "local", .sets = WORDS("d max-size=256K"));

	assert_ok(rig_mkdir(rig, "out"));
	assert_ok(rig_mkdir(rig, "out/deep"));
	rig_put_many(rig, "out/deep/", 3, BLOCK);
	rig_put_many(rig, "f", 3, BLOCK);
	rig_stop(rig);
	rig_start(rig);
	assert_ok(rig_rename(rig, "out", "d/in", 0));
	assert_equal(held_by(rig, "d"), 3 * BLOCK);
	assert_ok(rig_rename(rig, "f0", "d/f", 0));
	assert_error(rig_rename(rig, "f1", "d/g", 0), EDQUOT);
	assert_ok(rig_rename(rig, "f1", "d/f", 0));
	assert_ok(rig_rename(rig, "f2", "d/f", RENAME_EXCHANGE));
	assert_ok(rig_rename(rig, "d/f", "d/in/f", 0));
	assert_equal(held_by(rig, "d"), 4 * BLOCK);
	assert_ok(rig_rename(rig, "d/in", "out", 0));
	assert_equal(held_by(rig, "d"), 0);
	assert_equal(held_by(rig, ""), 5 * BLOCK);
	assert_ok(rig_rename(rig, "f2", "d/f", 0));
	assert_error(rig_rename(rig, "out", "d/in", 0), EDQUOT);
	rig_verify_many(rig, "out/deep/", 3, BLOCK);
}

EngineTest(quotas, bounded_directories_can_change_places)
{
	struct rig *rig = start_stopped(.class = "local");

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "a/plain"));
	assert_ok(rig_mkdir(rig, "a/plain/b"));
	rig_set(rig, "a", "max-size=1M");
	rig_set(rig, "a/plain/b", "max-size=2M");
	rig_put_many(rig, "a/", 1, BLOCK);
	rig_put_many(rig, "a/plain/b/", 2, BLOCK);
	assert_equal(held_by(rig, "a"), 3 * BLOCK);
	assert_ok(rig_rename(rig, "a/plain", "plain", 0));
	assert_ok(rig_rename(rig, "a", "plain/b/a", 0));
	assert_equal(held_by(rig, "plain/b/a"), BLOCK);
	assert_equal(held_by(rig, "plain/b"), 3 * BLOCK);
	rig_set(rig, "plain/b/a", "max-size=inherit");
	rig_kill(rig);
	assert_equal(held_by(rig_start(rig), "plain/b"), 3 * BLOCK);
}

EngineTest(quotas, usage_outlasts_stops_and_crashes)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=local max-size=512K"));

	rig_put_many(rig, "d/saved", 2, BLOCK);
	rig_stop(rig);
	assert_equal(held_by(rig_start(rig), "d"), 2 * BLOCK);
	rig_put_many(rig, "d/closed", 2, BLOCK);
	rig_crash_and_resume(rig, (struct resumption){0});
	wait_until(held_by(rig, "d") == 4 * BLOCK);
	rig_put_many(rig, "d/killed", 2, BLOCK);
	rig_kill(rig);
	assert_equal(held_by(rig_start(rig), "d"), 6 * BLOCK);
	rig_sync(rig);
	rig_put_many(rig, "d/lost", 2, BLOCK);
	rig_cut_power(rig);
	rig_start(rig);
	assert_equal(held_by(rig, "d"), rig_locate(rig, "d").size);
	assert_error(rig_put(rig, "d/large", 1, 3 * BLOCK), EDQUOT);
}

EngineTest(quotas, a_bound_on_a_full_directory_evicts_the_least_recently_used)
{
	struct rig *rig = start_stopped(.class = "cache");

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_mkdir(rig, "d/nested"));
	rig_set(rig, "d/nested", "upload=never");
	put_in_turn(rig, "d/z", 3);
	put_in_turn(rig, "d/nested/", 3);
	put_in_turn(rig, "d/a", 2);
	rig_set(rig, "d", "max-size=1G");
	rig_stop(rig);
	rig_set(rig_start(rig), "d", "max-size=256K");
	wait_until(held_by(rig, "d") == 4 * BLOCK);
	assert_text(rig_names(rig, "d"), "a0 a1 nested");
	assert_text(rig_names(rig, "d/nested"), "1 2");
	assert_ok(rig_put(rig, "d/new", 1, BLOCK));
	assert_text(rig_names(rig, "d/nested"), "2");
}

EngineTest(quotas, many_files_are_brought_down_in_batches_while_writers_go_on)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=cache"));

	rig_put_many(rig, "d/old", 2500, 1);
	uint64_t each = held_by(rig, "d") / 2500;

	rig_set(rig, "d", strf("max-size=%llu", 100ULL * each));
	rig_put_many(rig, "d/new", 20, 1);
	wait_until(held_by(rig, "d") == 100 * each);
	assert_equal(rig_locate(rig, "d").files, 100);
}

static _Thread_local unsigned catalog_reads;

static void count_read(struct engine *engine)
{
	(void)engine;
	catalog_reads++;
}

EngineTest(quotas, a_write_does_not_go_through_every_file_after_a_directory_is_renamed)
{
	const unsigned files = 600;

	lookup_seam = (struct lookup_seam){.after_read = count_read};
	struct rig *rig = start_stopped(.sets = WORDS("d class=cache"));

	rig_set(rig, "d", "max-size=64M");
	rig_put_many(rig, "d/", files, 1);
	assert_ok(rig_mkdir(rig, "d/tmp"));
	rig_put_many(rig, "d/tmp/", 1, BLOCK);
	rig_set(rig, "d", strf("max-size=%llu", (unsigned long long)held_by(rig, "d")));
	assert_ok(rig_rename(rig, "d/tmp", "d/done", 0));
	rig_sync(rig);
	catalog_reads = 0;
	assert_ok(rig_put(rig, "d/more", 1, 1));
	assert_equal(counter_of(rig, quota_evictions), 1);
	assert_that(catalog_reads < files / 2, "%u reads", catalog_reads);
}

EngineTest(quotas, a_bound_that_is_raised_ranks_more_files)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=cache"));

	rig_set(rig, "d", "max-size=1M");
	put_in_turn(rig, "d/old", 2);
	rig_set(rig, "d", "max-size=1G");
	put_in_turn(rig, "d/new", 2);
	engine_lock(rig->engine);
	uint64_t entries = accounts_of(rig->engine)->policy_entries;

	engine_unlock(rig->engine);
	assert_that(entries >= GIB / BLOCK);
	rig_set(rig, "d", "max-size=128K");
	wait_until(held_by(rig, "d") == 2 * BLOCK);
	assert_text(rig_names(rig, "d"), "new0 new1");
}

EngineTest(quotas, a_bound_under_what_is_kept_warns_and_loses_nothing)
{
	struct rig *rig = start_stopped(.sets = WORDS("d class=cache", "d/own class=local"));
	struct findings *findings = findings_create();

	rig_put_many(rig, "d/own/", 2, BLOCK);
	rig_put_many(rig, "d/pinned", 1, BLOCK);
	rig_put_many(rig, "d/block", 3, BLOCK);
	assert_ok(pin(rig, "d/pinned0", &(struct report){0}));
	assert_ok(set(rig, "d", "max-size=64K", &findings->report));
	assert_contains(findings->text, "is below the 192");
	wait_until(held_by(rig, "d") == 3 * BLOCK);
	rig_verify_many(rig, "d/own/", 2, BLOCK);
	rig_verify_many(rig, "d/pinned", 1, BLOCK);
	assert_error(rig_put(rig, "d/block", 1, 1), EDQUOT);
	rig_set(rig, "d", "max-size=none");
	assert_ok(rig_put(rig, "d/block", 1, MIB));
}

EngineTest(quotas, both_sizes_travel_in_the_extension)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct settings settings;

	assert_ok(rig_mkdir(rig, "d"));
	rig_set(rig, "d", "remote-size=1.5t class=cache MAX-SIZE=1000000");
	rig_sync(rig);
	assert_text(test_bucket_get(rig->bucket, ".tierfs/settings/d/.settings", NULL),
	            "class=cache");
	assert_text(test_bucket_get(rig->bucket, ".tierfs/settings/d/.settings2", NULL),
	            "max-size=1000000 remote-size=1536G");
	struct rig *other = start_engine(.bucket = rig->bucket);

	assert_ok(engine_settings(other->engine, rig_ino(other, "d"), &settings));
	assert_equal(settings.remote_size, 1536 * GIB);
	assert_error(rig_put(other, "d/large", 1, MIB), EDQUOT);
}

EngineTest(quotas, bad_sizes_are_refused)
{
	const char *const values[] = {"", "0", "512", "-1G", "10%", "big", "1.5", "99999999999T"};
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache", "d class=local"));
	struct report report = {0};

	for (size_t i = 0; i < COUNT_OF(values); i++) {
		assert_error(set(rig, "kv", strf("max-size=%s", values[i]), &report), EINVAL);
		assert_contains(report.problem.text,
		                strf("max-size cannot be '%s'; use", values[i]));
		assert_error(set(rig, "kv", strf("remote-size=%s", values[i]), &report), EINVAL);
	}
	assert_error(set(rig, "d", "class=cache remote-size=1G", &report), EINVAL);
	assert_contains(report.problem.text, "only for class cache");
	rig_stop(rig);
	rig->config.sets = WORDS("d class=keep remote-size=1G");
	assert_error(rig_try_start(rig), EINVAL);
	assert_contains(rig->problem.text, "only for class cache");
}
