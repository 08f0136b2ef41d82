/* A `cache` file that has just been written outlasts older ones, so that it can be renamed. */
#include "tests/engine/rig.h"

#define BLOCK (256 * KIB)
#define IN_FLIGHT 8

/* Puts blocks into a full cache, and renames each only after several more have been written. */
static int put_and_rename_late(struct rig *rig)
{
	for (unsigned i = 0; i < 200 + IN_FLIGHT; i++) {
		if (i < 200)
			assert_ok(rig_put(rig, strf("kv/%u.tmp", i), i, BLOCK));
		if (i < IN_FLIGHT)
			continue;
		unsigned block = i - IN_FLIGHT;

		assert_ok(rig_rename(rig, strf("kv/%u.tmp", block), strf("kv/%u", block), 0));
		/* Old blocks that have been read rank above new ones. */
		for (int reads = 0; reads < 3 && rig_has(rig, strf("kv/%u", block)); reads++)
			(void)!rig_verify(rig, strf("kv/%u", block), block, BLOCK);
	}
	return 0;
}

/* A block is spared only for a short time, which a slow machine must not use up. */
static void assert_blocks_last(struct rig *rig)
{
	fake_clock_stop();
	struct background *client = background_start(put_and_rename_late, rig);

	advance_until(5 * MILLISECOND, background_done(client));
	fake_clock_resume();
	assert_ok(background_result(client));
	assert_that(counter_of(rig, dropped_files) > 0);
}

EngineTest(fresh_blocks, last_until_their_rename_when_other_files_fill_the_disk)
{
	struct rig *rig =
	        start_engine(.memory = 8 * MIB, .disk = 8 * MIB, .sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "checkpoint", 1, 8 * MIB));
	assert_blocks_last(rig);
}

EngineTest(fresh_blocks, last_until_their_rename_when_blocks_fill_the_disk)
{
	assert_blocks_last(
	        start_engine(.memory = 8 * MIB, .disk = 8 * MIB, .sets = WORDS("kv class=cache")));
}

EngineTest(fresh_blocks, that_are_never_renamed_do_not_hold_up_writers)
{
	struct rig *rig =
	        start_engine(.memory = 8 * MIB, .disk = 8 * MIB, .sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "kv/first.tmp", 1, BLOCK));
	assert_ok(rig_rename(rig, "kv/first.tmp", "kv/first", 0));
	rig_put_many(rig, "kv/f", 20, MIB);
	/* A page that is spilled when half written needs a second slot for a while. */
	assert_ok(rig_put(rig, "checkpoint", 1, 8 * MIB - ENGINE_PAGE));
	rig_put_many(rig, "kv/g", 5, 5 * MIB);
	assert_ok(rig_verify(rig, "kv/g4", 4, 5 * MIB));
}
