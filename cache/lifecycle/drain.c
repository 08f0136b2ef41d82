/*
 * Emptying the drives that have a size of 0, and then forgetting them.
 *
 * A page moves as a changed one does: it is saved to a new slot, and a write-back frees the old
 * one. So a crash at any point loses nothing, and the next start simply begins again.
 */
#include "cache/lifecycle/private.h"

#include "cache/core/health.h"
#include "cache/data/data.h"
#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"

/* Files are written back together, once there are so many or they have so many bytes. */
#define BATCH_FILES 256
#define BATCH_BYTES (64 * MIB)
/* After a pass that has left something, the next waits ten times as long as it took, or this. */
#define MIN_PAUSE SECOND

struct drain {
	struct engine *engine;
	struct node
	        *nodes[BATCH_FILES]; /* held, and NODE_WARMING so that none is dropped halfway */
	size_t count;
	uint64_t bytes;
	int err; /* the latest that has kept a file where it is */
};

static bool has_slot_to_leave(const struct engine *engine, const struct node *node)
{
	for (uint32_t i = 0; i < node->content.slot_count; i++)
		if (node->content.slots[i].references &&
		    engine->drives[node->content.slots[i].place.drive].closed)
			return true;
	return false;
}

/* Waits. */
static void finish_batch(struct drain *drain)
{
	struct engine *engine = drain->engine;

	for (size_t i = 0; i < drain->count; i++)
		content_moved(engine, drain->nodes[i]);
	int err = drain->count ? write_back(engine, &engine->background, drain->nodes, drain->count)
	                       : 0;

	drain->err = err ? err : drain->err;
	for (drain->bytes = 0; drain->count;) {
		struct node *node = drain->nodes[--drain->count];

		node->state &= ~NODE_WARMING;
		node_changed(engine, node, CHANGED_USERS);
		node_release(node);
	}
}

/* Waits. */
static int move_file(void *context, struct node *node)
{
	struct drain *drain = context;
	struct engine *engine = drain->engine;

	if (!is_file(node) || node->state & NODE_WARMING || !has_slot_to_leave(engine, node))
		return 0;
	node->state |= NODE_WARMING;
	int err = content_leave_closed_drives(engine, node);

	if (!err) {
		drain->nodes[drain->count++] = node_hold(node);
		drain->bytes += node->row.size;
	} else {
		node->state &= ~NODE_WARMING;
		node_refresh(engine, node);
		if (!engine->halting && node_may_drop(node))
			node_drop(engine, node);
		else
			drain->err = err;
	}
	if (drain->count == BATCH_FILES || drain->bytes >= BATCH_BYTES)
		finish_batch(drain);
	return engine->halting ? -ESHUTDOWN : 0;
}

/* Files that are open and have no name, which no walk of the tree finds. */
struct nameless {
	const struct engine *engine;
	uint64_t inos[BATCH_FILES];
	size_t count;
};

static void note_nameless(void *context, struct node *node)
{
	struct nameless *nameless = context;

	if (nameless->count < BATCH_FILES && !is_linked(node) && node->handles &&
	    has_slot_to_leave(nameless->engine, node))
		nameless->inos[nameless->count++] = node->row.ino;
}

/* Returns why some file has stayed, or 0. Waits. */
static int move_files(struct engine *engine)
{
	struct drain drain = {.engine = engine};
	struct nameless nameless = {.engine = engine};
	int err = tree_walk(engine, &engine->background, root_node(engine), move_file, &drain);

	nodes_each(engine, note_nameless, &nameless);
	for (size_t i = 0; !err && i < nameless.count; i++) {
		struct node *node = node_in_memory(engine, nameless.inos[i]);

		if (!node)
			continue;
		err = move_file(&drain, node_hold(node));
		node_release(node);
	}
	finish_batch(&drain);
	if (!err)
		err = disk_collect(engine);
	return err ? err : drain.err;
}

static bool holds_data(const struct engine *engine)
{
	each_drive (drive, engine)
		if (drive->closed && drive->used)
			return true;
	return false;
}

int64_t drain_run(struct engine *engine)
{
	int64_t began = clock_now();
	bool left = false;

	each_drive (drive, engine)
		left |= drive->closed;
	if (!left)
		return 0;
	/* Until then, the drives' use leaves out what only the journal has. */
	int unrestored = journal_replay_rest(engine);
	int err = unrestored || !holds_data(engine) ? unrestored : move_files(engine);

	left = false;

	each_drive (drive, engine) {
		if (!drive->closed || (!unrestored && !drive->used && drive_forget(engine, drive)))
			continue;
		left = true;
		if (err && !engine->halting)
			log_warn("cannot empty the drive %s yet: %s", drive->dir,
			         err == -ENOSPC  ? "the others lack room; add one, or delete files"
			         : drive->failed ? "it has failed; `tierctl check` names its files"
			                         : strerror(-err));
	}
	return left ? clock_now() + clock_later(MIN_PAUSE, 10 * (clock_now() - began)) : 0;
}
