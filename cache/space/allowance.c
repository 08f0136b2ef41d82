/*
 * --disk-writes: what each drive may still take of `cache` files.
 *
 * Each drive has a token bucket. Its depth and a day's refill add up to the bound, so no 24 hours
 * can exceed that. Blocks that nobody has come back to leave half of the depth to the others.
 *
 * A note in the catalog has what the drive has spent, and a little more, paid in advance. So a
 * crash gives nothing back.
 */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/policy/policy.h"
#include "util/text.h"

#include <inttypes.h>

#define NOTE_KIND "disk-writes"
#define DAY (24 * 3600 * SECOND)
/* This part of the depth is paid in advance. */
#define ADVANCES 32

static uint64_t depth(const struct space *space)
{
	return max_u64(space->daily_writes / 24, min_u64(space->daily_writes / 2, GIB));
}

/* What the drive has spent, less what has been refilled since. */
static double spent(const struct engine *engine, unsigned drive)
{
	const struct space *space = engine->space;
	const struct allowance *allowance = &space->drives[drive].allowance;
	double days = (double)clock_later(engine_time(engine) - allowance->at, 0) / (double)DAY;
	double refill = days * (double)(space->daily_writes - depth(space));

	return allowance->spent > refill ? allowance->spent - refill : 0;
}

static bool is_counted(const struct engine *engine, const struct node *node)
{
	return engine->space->bounds_writes && node->class == CLASS_CACHE && !node->row.pin &&
	       !(node->state & NODE_WARMING);
}

/* A file begins only if all of it fits, since a part of one that is then dropped is of no use. */
static uint64_t needed(const struct engine *engine, const struct page *page)
{
	const struct node *node = page->node;
	const struct space *space = engine->space;
	uint64_t own = footprint(page->length);

	if (node->content.live_slots)
		return own;
	bool reused = node->row.flags & ROW_WAS_READ ||
	              policy_was_reused(space->disk_policy, node->by_name.hash);

	return max_u64(own, node->row.size / engine->drive_count) + (reused ? 0 : depth(space) / 2);
}

uint64_t allowance_drives(const struct engine *engine, const struct page *page)
{
	if (!is_counted(engine, page->node))
		return UINT64_MAX;
	double most = (double)depth(engine->space) - (double)needed(engine, page);
	uint64_t allowed = 0, with_room = 0;

	each_drive (drive, engine) {
		uint64_t bit = (uint64_t)drive_takes_slots(drive) << drive->number;

		allowed |= spent(engine, drive->number) <= most ? bit : 0;
		with_room |= drive->used + footprint(page->length) <= drive->limit ? bit : 0;
	}
	/* The disk budget's room may all be on drives that have spent their allowance (W2). */
	return with_room ? allowed & with_room : allowed;
}

bool allowance_spares_upload(const struct engine *engine, const struct node *node)
{
	return is_counted(engine, node) && !node->writers && !node->content.origin_limit;
}

void allowance_spend(struct engine *engine, unsigned drive, const struct page *page)
{
	struct allowance *allowance = &engine->space->drives[drive].allowance;

	if (!is_counted(engine, page->node))
		return;
	allowance->spent = spent(engine, drive) + footprint(page->length);
	allowance->at = engine_time(engine);
	allowance->advance = excess(allowance->advance, footprint(page->length));
	allowance->due |= allowance->advance <= depth(engine->space) / ADVANCES / 2;
	if (allowance->due)
		timer_wake(engine, TIMER_ALLOWANCE, 0);
}

/* Waits. */
static int record(struct engine *engine, unsigned drive, uint64_t advance)
{
	struct allowance *allowance = &engine->space->drives[drive].allowance;
	char name[16], value[64];

	allowance->due = false;
	allowance->advance = advance;
	text_format(name, sizeof(name), "%u", drive);
	text_format(value, sizeof(value), "%" PRIu64 " %" PRId64,
	            (uint64_t)spent(engine, drive) + advance, engine_time(engine));
	int err = commit_note(engine, NOTE_KIND, name, value);

	allowance->due |= err != 0;
	return err;
}

int64_t allowance_run(struct engine *engine)
{
	each_drive (drive, engine)
		if (engine->space->drives[drive->number].allowance.due &&
		    record(engine, drive->number, depth(engine->space) / ADVANCES))
			return clock_now() + COMMIT_RETRY;
	return 0;
}

void allowance_stop(struct engine *engine)
{
	each_drive (drive, engine) {
		const struct allowance *allowance = &engine->space->drives[drive->number].allowance;

		if ((allowance->due || allowance->advance) && record(engine, drive->number, 0))
			log_warn("cannot record what %s has taken today", drive->dir);
	}
}

static int read_note(void *context, const char *name, const char *value)
{
	struct engine *engine = context;
	struct allowance *allowance =
	        &engine->space->drives[strtoul(name, NULL, 10) % MAX_DRIVES].allowance;
	char *time;

	allowance->spent = (double)strtoull(value, &time, 10);
	/* A date that has been set back must not hold the drive up until it is reached again. */
	allowance->at = clock_earlier(strtoll(time, NULL, 10), engine_time(engine));
	return 0;
}

int allowance_start(struct engine *engine, const struct engine_config *config)
{
	engine->space->bounds_writes = config->bounds_disk_writes;
	engine->space->daily_writes = config->disk_writes;
	return catalog_each_note(engine->catalog, NOTE_KIND, read_note, engine);
}
