/*
 * Sweeps: checking and announcing all that this member holds, at a bounded pace. One runs after the
 * start, whenever Valkey may have lost records or this member may have missed notices, and three
 * times in the lifetime of a record.
 */
#include "cache/fleet/private.h"

#include "cache/node/journal.h"
#include "cache/node/offline.h"
#include "cache/node/walk.h"

/* A sweep pauses this long after each ANNOUNCE_BATCH files. */
#define PAUSE (100 * MILLISECOND)
#define POLL (250 * MILLISECOND)
#define PAUSE_AFTER_ERROR (10 * SECOND)

void sweep_soon(struct engine *engine)
{
	engine->fleet->sweep_due = true;
}

void sweep_renamed(struct engine *engine, const struct node *dir)
{
	struct fleet *fleet = engine->fleet;

	if (fleet->walk_count < MAX_WALKS)
		fleet->walks[fleet->walk_count++] = dir->row.ino;
	else
		sweep_soon(engine);
	memset(fleet->dirs, 0, sizeof(fleet->dirs));
	timer_wake(engine, TIMER_SWEEP, 0);
}

/* Fails if the sweep has to end. Waits. */
static int keep_pace(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	int64_t until = clock_now() + PAUSE;

	if (++fleet->unpaused < ANNOUNCE_BATCH)
		return 0;
	fleet->unpaused = 0;
	while (!engine->halting && clock_now() < until)
		engine_wait_until(engine, &fleet->changed, until);
	/* The announcements of new files must not queue behind many of these. */
	while (!engine->halting && !list_empty(&fleet->queue) && fleet->queued > ANNOUNCE_BATCH &&
	       cluster_is_up(fleet->cluster))
		engine_wait_until(engine, &fleet->changed, clock_now() + PAUSE);
	return engine->halting || !cluster_is_up(fleet->cluster) ? -EAGAIN : 0;
}

/* Waits. */
static int visit_renamed(void *context, struct node *node)
{
	struct engine *engine = context;

	node_refresh(engine, node);
	if (!is_file(node) || node->class != CLASS_CACHE || !is_shareable(node))
		return 0;
	/* The new name may be that of a directory which was removed after the file was written. */
	timestamp_renew(engine, node);
	node_changed(engine, node, CHANGED_ROW);
	announce_node(engine, node, ANNOUNCE_RENEW);
	return keep_pace(engine);
}

/* Waits. */
static void walk_renamed(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	struct node *dir;

	while (fleet->walk_count && !engine->halting) {
		if (node_get(engine, fleet->walks[--fleet->walk_count], &dir) || !is_linked(dir))
			continue;
		if (tree_walk(engine, &engine->background, node_hold(dir), visit_renamed, engine))
			sweep_soon(engine);
		node_release(dir);
	}
}

/* Waits. */
static int visit(void *context, struct node *node)
{
	struct engine *engine = context;
	struct fleet *fleet = engine->fleet;

	walk_renamed(engine);
	if (cluster_generation(fleet->cluster) != fleet->swept_generation)
		return -EAGAIN;
	node_refresh(engine, node);
	if (is_shareable(node))
		announce_node(engine, node, ANNOUNCE_CHECK | ANNOUNCE_RENEW);
	return keep_pace(engine);
}

/* Waits. */
static int visit_on_disk(void *context, struct node *node)
{
	return node->content.resident ? 0 : visit(context, node);
}

/* Waits. */
static int sweep(struct engine *engine)
{
	const struct memory_usage *usage = memory_usage(engine);
	const enum scan scans[] = {SCAN_PINNED, SCAN_DROPPABLE};
	int err = journal_replay_rest(engine);

	for (uint64_t left = usage->files; !err && left && !list_empty(&usage->resident); left--) {
		struct node *node = node_hold(resident_file_next(engine, false)->node);

		err = visit(engine, node);
		node_release(node);
	}
	for (size_t i = 0; !err && i < COUNT_OF(scans) && !catalog_is_offline(engine); i++)
		err = scan_walk(engine, &engine->background, scans[i], QUEUE_NONE,
		                &(struct position){0}, visit_on_disk, engine);
	engine->fleet->rows_unchecked |= catalog_is_offline(engine);
	return err;
}

int64_t sweep_run(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	uint64_t generation = cluster_generation(fleet->cluster);
	int err = 0;

	if (!cluster_is_up(fleet->cluster))
		return clock_now() + POLL;
	fleet->sweeping = true;
	walk_renamed(engine);
	if (fleet->rows_unchecked && !catalog_is_offline(engine)) {
		fleet->rows_unchecked = false;
		sweep_soon(engine);
	}
	if (fleet->sweep_due || generation != fleet->swept_generation ||
	    clock_now() - fleet->swept_at >= record_lifetime(engine) / 3) {
		fleet->sweep_due = false;
		fleet->swept_generation = generation;
		fleet->swept_at = clock_now();
		err = sweep(engine);
	}
	if (err)
		sweep_soon(engine);
	fleet->sweeping = false;
	return clock_now() + (err && err != -EAGAIN ? PAUSE_AFTER_ERROR : POLL);
}
