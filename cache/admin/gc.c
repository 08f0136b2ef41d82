/* tierctl gc: deleting the oldest, or least recently used, objects of a `cache` directory. */
#include "cache/admin/private.h"

#include "cache/index/index.h"
#include "cache/index/uses.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"

/*
 * Finds the date before which objects must go, in bounded memory: each pass sorts the objects'
 * bytes into bins by date, and the next pass divides the bin in which that date lies.
 */
#define AGE_BINS 4096
#define MAX_ROUNDS 8

struct collection {
	struct admin_walk walk;
	const struct gc_request *request;
	struct known_uses uses;
	int64_t from, width; /* the date at which the first bin starts, and each bin's span */
	uint64_t bins[AGE_BINS];
	int64_t oldest, newest;
	int64_t cut;        /* every older object is deleted */
	uint64_t at_cut;    /* and so many bytes of those with exactly that date */
	uint64_t first_ino; /* of those made since this round's deletions began */
	uint64_t spared;
};

bool object_is_collectable(struct engine *engine, struct node *node)
{
	node_refresh(engine, node);
	return node->class == CLASS_CACHE && is_synced(node) && node->parent && !node->row.pin &&
	       !(node->row.flags & ROW_KEEP_OBJECT) && !node->writers;
}

void object_collect(struct engine *engine, const struct caller *caller, struct node *node)
{
	node_delete(engine, caller, node);
	node->row.flags |= ROW_DISCARDED;
	node_changed(engine, node, CHANGED_ROW);
}

static bool is_collectable(struct admin_walk *walk, struct node *node)
{
	return object_is_collectable(walk->engine, node) && caller_may_remove(walk->caller, node);
}

static int64_t date_of(const struct collection *collection, const struct node *node)
{
	return collection->request->by_use && is_synced(node) ? uses_latest(&collection->uses, node)
	                                                      : node->row.object_mtime;
}

static int measure_object(struct admin_walk *walk, struct node *node)
{
	struct collection *collection = CONTAINER_OF(walk, struct collection, walk);
	int64_t time = date_of(collection, node);

	if (!is_collectable(walk, node))
		return 0;
	if (!walk->report->tally.total_files || time < collection->oldest)
		collection->oldest = time;
	if (!walk->report->tally.total_files || time > collection->newest)
		collection->newest = time;
	return admin_walk_count(walk, node);
}

static int bin_object(struct admin_walk *walk, struct node *node)
{
	struct collection *collection = CONTAINER_OF(walk, struct collection, walk);
	int64_t offset = date_of(collection, node) - collection->from;

	if (is_collectable(walk, node) && offset >= 0 && offset / collection->width < AGE_BINS)
		collection->bins[offset / collection->width] += node->row.size;
	return 0;
}

static int find_cut(struct collection *collection, uint64_t surplus)
{
	int64_t span = collection->newest - collection->oldest + 1;

	for (collection->from = collection->oldest; span > 1; span = collection->width) {
		collection->width = (span + AGE_BINS - 1) / AGE_BINS;
		memset(collection->bins, 0, sizeof(collection->bins));
		int err = admin_walk_files(&collection->walk, bin_object);

		if (err)
			return err;
		for (size_t bin = 0; bin + 1 < AGE_BINS && collection->bins[bin] < surplus; bin++) {
			surplus -= collection->bins[bin];
			collection->from += collection->width;
		}
	}
	if (collection->from >= collection->cut) {
		collection->cut = collection->from;
		collection->at_cut = surplus;
	}
	return 0;
}

static int collect_object(struct admin_walk *walk, struct node *node)
{
	struct collection *collection = CONTAINER_OF(walk, struct collection, walk);
	int64_t time = date_of(collection, node);
	uint64_t size = node->row.size;

	if (!is_collectable(walk, node) || time > collection->cut ||
	    (time == collection->cut && !collection->at_cut))
		return 0;
	if (time == collection->cut)
		collection->at_cut = excess(collection->at_cut, size);
	if (!collection->request->dry_run)
		object_collect(walk->engine, walk->caller, node);
	admin_walk_advance(walk, size);
	return 0;
}

static int count_kept(struct admin_walk *walk, struct node *node)
{
	struct collection *collection = CONTAINER_OF(walk, struct collection, walk);

	if (node->row.flags & ROW_KEEP_OBJECT && node->row.ino >= collection->first_ino) {
		collection->spared++;
		walk->report->tally.files = excess(walk->report->tally.files, 1);
		walk->report->tally.bytes = excess(walk->report->tally.bytes, node->row.size);
	}
	return 0;
}

/*
 * Deletes what is due. An object that proves to have been written as `keep` comes back under a new
 * inode (U8), and is taken out of the tally. Waits.
 */
static int collect_once(struct collection *collection, int64_t cut)
{
	struct admin_walk *walk = &collection->walk;
	const struct gc_request *request = collection->request;
	struct report *report = walk->report,
	              deleted = {.finding = report->finding, .context = report->context};

	collection->cut = cut;
	collection->at_cut = collection->spared = 0;
	report->tally.total_files = report->tally.total_bytes = 0;
	int err = admin_walk_files(walk, measure_object);

	if (!err && report->tally.total_bytes > request->max_size)
		err = find_cut(collection, report->tally.total_bytes - request->max_size);
	report->tally.total_files += report->tally.files;
	report->tally.total_bytes += report->tally.bytes;
	collection->first_ino = stored_facts(walk->engine)->next_id;
	if (!err)
		err = admin_walk_files(walk, collect_object);
	if (err || request->dry_run)
		return err;
	err = sync_tree(walk->engine, walk->caller, walk->top, &deleted);
	if (err)
		report->problem = deleted.problem;
	return err ? err : admin_walk_files(walk, count_kept);
}

static int collect(struct collection *collection)
{
	struct admin_walk *walk = &collection->walk;
	struct engine *engine = walk->engine;
	const struct gc_request *request = collection->request;
	struct report *report = walk->report;
	int err = admin_walk_need_remote(walk);

	if (err)
		return err;
	node_refresh(engine, walk->top);
	if (!is_dir(walk->top) || walk->top->class != CLASS_CACHE)
		return problem_set(
		        &report->problem, -EINVAL,
		        "gc deletes only from a directory of class cache; see `tierctl set`");
	if (!caller_may(walk->caller, walk->top, ACCESS_CHANGE))
		return -EACCES;
	if (engine->read_only && !request->dry_run)
		return problem_set(&report->problem, -EROFS,
		                   "the mount is read-only; run gc on another");
	int64_t cut = request->older_than < 0 ? INT64_MIN
	                                      : remote_clock(engine->remote) - request->older_than;

	err = index_refresh(engine, walk->caller, walk->top, &report->problem);
	if (!err && request->by_use)
		err = uses_read(engine, walk->caller, &collection->uses, &report->problem);
	/* What was spared has made no room, so other objects may have to go in its place. */
	for (int round = 0; !err && round < MAX_ROUNDS && (!round || collection->spared); round++)
		err = collect_once(collection, cut);
	return err;
}

int engine_gc(struct engine *engine, const struct caller *caller, uint64_t dir,
              const struct gc_request *request, struct report *report)
{
	struct collection collection = {.request = request};
	int err = admin_walk_begin(&collection.walk, engine, caller, dir, ACCESS_LOOK, report);

	err = admin_walk_end(&collection.walk, err ? err : collect(&collection));
	free(collection.uses.set.all);
	return err;
}
