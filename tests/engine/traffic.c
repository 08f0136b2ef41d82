/* Hit counts, the traffic of directories, and the advice on sizing. */
#include "cache/traffic.h"

#include "cache/node/lookup.h"
#include "tests/engine/rig.h"

#include <math.h>

#define BLOCK (32 * KIB)
/* Of these, about 80 are sampled, so that 16 lookups of each are enough. */
#define BLOCKS 640
#define PASSES 4
#define REPEATS 4

static struct advice advice_of(struct rig *rig)
{
	struct advice advice;

	assert_ok(engine_advise(rig->engine, &advice));
	return advice;
}

static double best_ratio(const struct advice *advice)
{
	assert_that(advice->point_count, "only %.0f samples", advice->samples);
	return advice->points[advice->point_count - 1].hit_ratio;
}

/* As a KV client does: look the block up, and after a miss write it under another name first. */
static void get_or_fill(struct rig *rig, unsigned block, unsigned pass)
{
	const char *name = strf("%u", block), *temporary = strf("%u.%u.tmp", block, pass);

	if (rig_has(rig, name) && rig_verify(rig, name, block, BLOCK) == 0)
		return;
	assert_ok(rig_put(rig, temporary, block, BLOCK));
	assert_ok(rig_rename(rig, temporary, name, 0));
}

EngineTest(advice, sees_that_a_larger_cache_would_have_had_blocks_that_were_written_again)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 8 * MIB, .class = "cache");
	struct advice advice;

	for (unsigned pass = 0; pass < PASSES; pass++) {
		for (unsigned block = 0; block < BLOCKS; block++)
			for (unsigned repeat = 0; repeat < REPEATS; repeat++)
				get_or_fill(rig, block, pass);
		advice = advice_of(rig);
		assert_that(pass || !advice.point_count, "one pass is too little to advise on");
	}
	assert_that(advice.lookups == BLOCKS * PASSES * REPEATS && !advice.skipped);
	assert_that(advice.local_hits / advice.lookups < 0.9);
	assert_that(fabs(best_ratio(&advice) - (1 - 1.0 / (PASSES * REPEATS))) < 0.02, "%f",
	            best_ratio(&advice));
	assert_that(advice.now.local.full && !advice.points[advice.point_count - 1].full);
	assert_that(advice.double_disk.local.hit_ratio > advice.now.local.hit_ratio);
	assert_that(advice.disk_written_bytes > 0 && advice.uploads == 0);
}

EngineTest(advice, promises_no_hit_for_a_block_that_is_overwritten_unasked)
{
	struct rig *rig = start_engine(.memory = 64 * MIB, .class = "cache");
	struct advice advice;

	for (unsigned pass = 0; pass < 2; pass++)
		rig_put_many(rig, "", BLOCKS, 100);
	for (unsigned pass = 2; pass < 16; pass++)
		rig_verify_many(rig, "", BLOCKS, 100);
	advice = advice_of(rig);
	assert_that(fabs(best_ratio(&advice) - 14.0 / 16) < 0.001, "%f", best_ratio(&advice));
}

EngineTest(advice, counts_the_uploads_of_blocks_that_are_never_read)
{
	struct rig *rig = start_engine(.memory = 64 * MIB, .class = "cache",
	                               .folder = scratch_folder("remote"));
	struct advice advice;

	rig_put_many(rig, "", BLOCKS, 100);
	advice = advice_of(rig);
	assert_that(advice.uploads == BLOCKS && advice.unread_uploads == BLOCKS);
	rig_verify_many(rig, "", BLOCKS / 4, 100);
	advice = advice_of(rig);
	assert_that(fabs(advice.unread_uploads / BLOCKS - 0.75) < 0.15, "%f",
	            advice.unread_uploads);
}

EngineTest(advice, lets_old_traffic_count_for_less)
{
	struct rig *rig = start_engine(.class = "cache");

	rig_put_many(rig, "", 8, 100);
	assert_that(advice_of(rig).lookups == 8);
	fake_clock_advance(25 * 3600 * SECOND);
	assert_that(advice_of(rig).lookups == 2);
}

static void read_times(struct rig *rig, const char *path, unsigned times)
{
	while (times--)
		assert_ok(rig_verify(rig, path, 1, BLOCK));
}

EngineTest(hits, are_summed_over_a_tree_and_outlast_a_stop)
{
	struct rig *rig = start_engine();

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_put(rig, "d/a", 1, BLOCK));
	assert_ok(rig_put(rig, "d/b", 1, BLOCK));
	int64_t written = rig_locate(rig, "d/a").last_use;

	fake_clock_advance(60 * SECOND);
	read_times(rig, "d/a", 3);
	read_times(rig, "d/b", 1);
	for (int run = 0; run < 2; run++) {
		struct stat file;

		assert_that(rig_locate(rig, "d/a").hits == 3 && rig_locate(rig, "d").hits == 4);
		assert_that(rig_locate(rig, "d/a").last_use >= written + 60 * SECOND);
		assert_that(rig_stat(rig, "d/a", &file) == 0 && file.st_nlink == 1);
		rig_stop(rig);
		rig_start(rig);
	}
}

EngineTest(hits, outlast_a_node_that_leaves_memory)
{
	lookup_seam.cold = true;
	struct rig *rig = start_engine();

	assert_ok(rig_put(rig, "a", 1, BLOCK));
	for (unsigned i = 1; i <= 3; i++) {
		read_times(rig, "a", 1);
		rig_evict(rig, "a", TIER_DISK);
		/* Each of these commits, and frees the idle nodes. */
		rig_put_many(rig, strf("other%u-", i), 4, 1);
		assert_that(rig_locate(rig, "a").hits == i);
	}
}

static void keep_line(void *context, const struct directory_use *use)
{
	const char **lines = context;
	const struct traffic *traffic = &use->traffic;

	*lines = strf("%s%s: %ju files, %ju hits, %ju read, %ju written\n", *lines, use->name,
	              (uintmax_t)use->placement.files, (uintmax_t)traffic->hits,
	              (uintmax_t)(traffic->read_bytes / BLOCK),
	              (uintmax_t)(traffic->written_bytes / BLOCK));
}

static const char *top_of(struct rig *rig, const char *path, bool with_placement)
{
	const char *lines = "";

	assert_ok(engine_top(rig->engine, &as_root, rig_ino(rig, path), with_placement, keep_line,
	                     &(struct report){.context = &lines}));
	return lines;
}

EngineTest(top, has_a_line_for_each_subdirectory_with_all_that_is_under_it)
{
	struct rig *rig = start_engine();

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "a/deep"));
	assert_ok(rig_mkdir(rig, "c"));
	assert_ok(rig_put(rig, "a/deep/x", 1, BLOCK));
	assert_ok(rig_put(rig, "a/y", 1, BLOCK));
	assert_ok(rig_put(rig, "b", 1, BLOCK));
	read_times(rig, "a/deep/x", 2);
	read_times(rig, "b", 1);
	assert_text(top_of(rig, "", true), "a: 2 files, 2 hits, 2 read, 2 written\n"
	                                   "c: 0 files, 0 hits, 0 read, 0 written\n"
	                                   ".: 3 files, 3 hits, 3 read, 3 written\n");
	assert_text(top_of(rig, "a", false), "deep: 0 files, 2 hits, 2 read, 1 written\n"
	                                     ".: 0 files, 2 hits, 2 read, 2 written\n");
}

EngineTest(top, keeps_an_idle_tenant_while_more_directories_are_used_than_it_counts)
{
	struct rig *rig = start_engine(.class = "cache");

	assert_ok(rig_mkdir(rig, "idle"));
	assert_ok(rig_mkdir(rig, "busy"));
	assert_ok(rig_put(rig, "idle/x", 1, BLOCK));
	for (unsigned i = 0; i < 8000; i++) {
		assert_ok(rig_mkdir(rig, strf("busy/%u", i)));
		assert_that(!rig_has(rig, strf("busy/%u/absent", i)));
	}
	assert_contains(top_of(rig, "", false), "idle: 0 files, 0 hits, 0 read, 1 written\n");
}
