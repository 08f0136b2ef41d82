/* --disk-writes. */
#include "tests/engine/rig.h"

#include <inttypes.h>

#define BLOCK (256 * KIB)
#define DAILY (16 * MIB)
#define HOUR (3600 * SECOND)

#define start_bounded(...)                                                      \
	start_engine(.memory = 8 * MIB, .class = "cache", .disk_writes = DAILY, \
	             .sets = WORDS("own class=local"), __VA_ARGS__)

/* Writes twice what memory holds, and returns how much has gone to disk meanwhile. */
static uint64_t flood(struct rig *rig)
{
	static unsigned round;
	uint64_t before = counter_of(rig, disk_written_bytes);

	rig_put_many(rig, strf("round%u-", round++), 64, BLOCK);
	return counter_of(rig, disk_written_bytes) - before;
}

EngineTest(disk_writes, are_bounded_in_a_day_and_spread_over_it)
{
	struct rig *rig = start_bounded(0);

	flood(rig);
	for (uint64_t quarters = 1; quarters <= 4; quarters++) {
		/* Unread blocks get a quarter at once, and half of the bound comes evenly. */
		uint64_t due = DAILY / 4 + quarters * DAILY / 8;

		fake_clock_advance(6 * HOUR);
		flood(rig);
		wait_until(counter_of(rig, disk_written_bytes) >= due - 2 * BLOCK);
		assert_that(counter_of(rig, disk_written_bytes) <= due + BLOCK);
	}

	assert_that(counter_of(rig, disk_skipped_bytes) > DAILY);
}

EngineTest(disk_writes, are_counted_for_each_drive)
{
	struct rig *rig = start_bounded(.extra_disks = 1);

	flood(rig);
	flood(rig);
	for (size_t i = 0; i < 2; i++) {
		uint64_t used = rig_status(rig).drives[i].used;

		assert_that(used > DAILY / 8 && used <= DAILY / 4 + BLOCK, "%" PRIu64, used);
	}
}

EngineTest(disk_writes, take_no_drive_beyond_its_size_while_another_has_room)
{
	struct rig *rig = start_bounded(.disk = 16 * MIB);

	rig_put_many(rig, "own/f", 14, MIB);
	rig_stop(rig);
	rig->config.extra_disks = 1;
	flood(rig_start(rig));
	flood(rig);
	uint64_t used = rig_status(rig).drives[0].used;

	assert_that(used <= 16 * MIB, "%" PRIu64, used);
}

EngineTest(disk_writes, are_not_forgotten_at_a_stop_or_a_crash)
{
	struct rig *rig = start_bounded(0);

	flood(rig);
	wait_until(counter_of(rig, disk_written_bytes) > DAILY / 8);
	rig_stop(rig);
	assert_that(flood(rig_start(rig)) <= BLOCK);
	rig_kill(rig);
	assert_that(flood(rig_start(rig)) <= BLOCK);
}

EngineTest(disk_writes, leave_out_the_blocks_that_nobody_has_read)
{
	struct rig *rig = start_bounded(0);

	flood(rig);
	for (unsigned i = 0; i < 8; i++) {
		assert_ok(rig_put(rig, strf("read%u", i), i, BLOCK));
		assert_ok(rig_verify(rig, strf("read%u", i), i, BLOCK));
	}
	flood(rig);
	rig_stop(rig);
	rig_verify_many(rig_start(rig), "read", 8, BLOCK);
	assert_that(!rig_has(rig, "round1-63"));
}

EngineTest(disk_writes, refuse_no_other_class)
{
	struct rig *rig = start_bounded(0);

	flood(rig);
	rig_put_many(rig, "own/f", 24, MIB);
	rig_stop(rig);
	rig_verify_many(rig_start(rig), "own/f", 24, MIB);
}

EngineTest(disk_writes, hold_up_no_upload)
{
	struct rig *rig = start_bounded(.folder = scratch_folder("remote"));

	flood(rig);
	rig_sync(rig);

	assert_ok(rig_put(rig, "large", 1, 3 * MIB + 1));
	rig_sync(rig);
	assert_ok(sample_verify(strf("%s/large", rig->config.folder), 1, 3 * MIB + 1));
	assert_equal(rig_locate(rig, "large").disk_bytes, 0);
	rig_fsync(rig, "own");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "large", 1, 3 * MIB + 1));
}
