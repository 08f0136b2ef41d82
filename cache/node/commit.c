/* Committing batches of dirty nodes, syncing them, and checkpointing the WAL. */
#include "cache/node/private.h"

#include "cache/catalog/places.h"
#include "cache/core/health.h"

/* The reclaim-disk timer is woken so long after the first change, and at once by so many. */
#define COMMIT_DELAY (250 * MILLISECOND)
#define COMMIT_BATCH 2048
/* Whatever has woken it, it commits once the last commit is this old or so many nodes are dirty. */
#define COMMIT_DUE_AGE (200 * MILLISECOND)
#define COMMIT_DUE_COUNT 1024
/* A log of the first size is checkpointed within a second, and one of the second at once. */
#define CHECKPOINT_LOG_AT (4 * MIB)
#define LONG_LOG (32 * MIB)
/* The most nodes that a commit goes through in one hold of the lock (L5). */
#define SLICE 128

/* The nodes that a commit has taken, which it holds, and the rows that it is to write. */
struct batch {
	struct node **nodes;
	struct record *records;
	size_t taken, count, room;
};

void node_mark_dirty(struct engine *engine, struct node *node)
{
	journal_note(engine, node);
	if (list_linked(&node->dirty_link))
		return;
	list_append(&engine->nodes->dirty, &node->dirty_link);
	size_t count = ++engine->nodes->commits.dirty_count;

	if (count == 1 || count == COMMIT_BATCH)
		timer_wake(engine, TIMER_RECLAIM_DISK, count == 1 ? COMMIT_DELAY : 0);
}

/*
 * Brings the derived fields of the row up to date, and copies it, to be written without the lock.
 */
static int serialize(struct engine *engine, struct node *node, struct record *record)
{
	struct content *content = &node->content;
	struct row *row = &node->row;
	bool has_content = is_file(node) && is_linked(node);
	int err = has_content && node->state & NODE_PAGES_CHANGED ? content_snapshot(engine, node)
	                                                          : 0;

	if (err)
		return err;
	node->state &= ~NODE_PAGES_CHANGED;
	row->unstable =
	        has_content && (!content->durable || content->committed != content->durable);
	row->disk_bytes = versions_disk_bytes(node);
	row->droppable = row->disk_bytes && node_is_droppable(node);
	record->usage = node_store_usage(engine, node);
	record->existed = node->state & NODE_IN_CATALOG;
	record->remove = !is_linked(node) && !row->key;
	record->row.ino = row->ino;
	if (record->remove)
		return 0;
	node->state |= NODE_IN_CATALOG;
	err = row_copy(&record->row, row);
	if (!err && content->durable)
		err = version_encode(node, content->durable, &record->durable);
	if (!err && row->unstable && content->committed)
		err = version_encode(node, content->committed, &record->committed);
	return err;
}

/* Called without the lock, by the owner of the writing side. */
static int write_batch(struct engine *engine, const struct record *records, size_t count,
                       const struct facts *facts)
{
	int err = catalog_write(engine->catalog, records, count, facts);

	if (err == -ENOSPC && disk_drop_ballast(engine->disk))
		err = catalog_write(engine->catalog, records, count, facts);
	return err == -EUCLEAN ? -EIO : err;
}

static void give_up_writing_side(struct engine *engine)
{
	assert_rule(C2, engine->nodes->commits.committing);
	engine->nodes->commits.committing = false;
	catalog_call_end(&engine->nodes->writing);
	pthread_cond_broadcast(&engine->catalog_changed);
}

static void own_writing_side(struct engine *engine)
{
	assert_rule(C2, !engine->nodes->commits.committing);
	engine->nodes->commits.committing = true;
	catalog_call_begin(engine, &engine->nodes->writing, false);
}

/* Waits. */
static int take_writing_side(struct engine *engine)
{
	while (engine->nodes->commits.committing || catalog_is_offline(engine)) {
		if (!catalog_is_offline(engine))
			engine_wait(engine, &engine->catalog_changed, NULL);
		else if (catalog_await_online(engine, NULL))
			return -EIO;
	}
	own_writing_side(engine);
	return 0;
}

/* A checkpoint takes three syncs and holds commits up, but a small disk has no room to put it off.
 */
static bool log_is_long(const struct engine *engine)
{
	return catalog_log_size(engine->catalog) >=
	       max_u64(CHECKPOINT_LOG_AT, min_u64(LONG_LOG, engine->disk_budget.limit / 128));
}

static void note_outcome(struct engine *engine, uint64_t batch, int err)
{
	struct nodes *nodes = engine->nodes;

	nodes->commits.error = err;
	nodes->commits.committed_at = clock_now();
	if (err) {
		engine->counters.disk_errors++;
		log_error("cannot write the catalog: %s; changes are refused until %s",
		          strerror(-err),
		          catalog_health(engine->catalog)
		                  ? "the drive is checked and tierfs restarted"
		                  : "that is mended");
		return;
	}
	assert_rule(C3,
	            nodes->commits.committed_batch < batch && batch < nodes->commits.open_batch);
	nodes->commits.committed_batch = batch;
	catalog_summary(engine->catalog, NULL, &nodes->totals);
	offline_note_commit(engine);
	deferred_frees_release(engine, false);
	timer_wake(engine, TIMER_WRITE_BACK, log_is_long(engine) ? 0 : SECOND);
}

static int batch_reserve(struct batch *batch, size_t more)
{
	if (batch->taken + more <= batch->room)
		return 0;
	size_t room = max_u64(batch->taken + more, 2 * batch->room);
	struct node **nodes = reallocarray(batch->nodes, room, sizeof(struct node *));
	struct record *records = reallocarray(batch->records, room, sizeof(*records));

	batch->nodes = nodes ? nodes : batch->nodes;
	batch->records = records ? records : batch->records;
	if (!nodes || !records)
		return -ENOMEM;
	batch->room = room;
	return 0;
}

/* Moves the oldest dirty nodes into the batch. */
static int take_slice(struct engine *engine, struct batch *batch, size_t count)
{
	struct commit_status *commits = &engine->nodes->commits;
	int err = batch_reserve(batch, count);

	assert_rule(C1, list_empty(&engine->nodes->changed));
	forbid_waits(engine);
	for (; !err && count; count--) {
		struct node *node =
		        CONTAINER_OF(engine->nodes->dirty.next, struct node, dirty_link);
		struct record *record = &batch->records[batch->count];

		*record = (struct record){0};
		err = serialize(engine, node, record);
		list_remove(&node->dirty_link);
		commits->dirty_count--;
		node->batch = commits->open_batch;
		batch->nodes[batch->taken++] = node_hold(node);
		/* A file that came and went between two commits costs the catalog nothing. */
		batch->count += err || record->existed || !record->remove;
	}
	allow_waits(engine);
	return err;
}

/*
 * Takes slices until no node is dirty. One that changes in between is taken again, and its later
 * row replaces the earlier (C1). If the changes outrun the slices, the last takes them all. Waits.
 */
static int take_dirty_nodes(struct engine *engine, struct batch *batch)
{
	const struct offline *offline = &engine->nodes->offline;
	const size_t *dirty = &engine->nodes->commits.dirty_count;
	size_t outrun_at = 2 * *dirty + MAX_DIRTY;
	int err = 0;

	while (!err && *dirty > SLICE && batch->taken < outrun_at) {
		size_t expected = *dirty + SLICE;

		/* Room for so many rows may take a system call. */
		if (batch->taken + SLICE > batch->room) {
			engine_unlock(engine);
			err = batch_reserve(batch, expected);
			engine_lock(engine);
		}
		if (!err)
			err = take_slice(engine, batch, SLICE);
		engine_pause(engine);
	}
	if (!err && engine->abandoned)
		return -ESHUTDOWN;
	/* The drive has failed between two slices, and a name may now have two nodes (C8). */
	if (!err && (!list_empty(&offline->guesses) || offline->closed))
		return -EIO;
	return err ? err : take_slice(engine, batch, *dirty);
}

/* A memory file that no row points into any more can be evicted with the catalog offline. */
static void note_if_memory_is_free(const struct engine *engine, const struct node *node)
{
	const struct content *content = &node->content;

	if (content->resident && node_is_committed(engine, node))
		content->resident->recorded = content->committed && content->committed->memory_id;
}

/* Lets go of the nodes, which the commit may have settled (J5). Waits. */
static void release_nodes(struct engine *engine, const struct batch *batch)
{
	for (size_t i = 0; i < batch->taken; i++) {
		if (i && i % SLICE == 0)
			engine_pause(engine);
		note_if_memory_is_free(engine, batch->nodes[i]);
		journal_note(engine, batch->nodes[i]);
		node_release(batch->nodes[i]);
	}
	free(batch->nodes);
}

/* Commits the open batch. Nobody may own the writing side. Waits. */
static int commit_batch(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;
	struct batch batch = {0};

	own_writing_side(engine);
	nodes->commits.taking = true;
	int err = take_dirty_nodes(engine, &batch);

	nodes->commits.taking = false;
	/* The memory tier's mark has to grow with every commit. */
	nodes->facts.next_id++;
	uint64_t number = nodes->commits.open_batch++;
	struct facts facts = nodes->facts;
	bool recovered = nodes->recovered;
	/* Once recovery is committed, no row points into the memory tier of an earlier run. */
	bool validate = recovered && !nodes->memory_valid;

	engine_unlock(engine);
	if (!err)
		err = write_batch(engine, batch.records, batch.count, &facts);
	if (!err && recovered)
		memory_set_mark(engine->memory, facts.next_id);
	bool validated = validate && !err && !memory_mark_valid(engine->memory);

	for (size_t i = 0; i < batch.count; i++)
		record_free(&batch.records[i]);
	free(batch.records);
	engine_lock(engine);
	/* Those who wait for this commit are to know whether the catalog is offline. */
	if (err == -EIO)
		drive_confirm_failure(engine, CATALOG_DRIVE);
	nodes->memory_valid |= validated;
	/* The nodes are dirty again before any later batch can count them as committed (C4). */
	for (size_t i = 0; err && i < batch.taken; i++)
		node_mark_dirty(engine, batch.nodes[i]);
	give_up_writing_side(engine);
	if (err != -ESHUTDOWN)
		note_outcome(engine, number, err);
	release_nodes(engine, &batch);
	return err;
}

uint64_t commit_wanted(struct engine *engine)
{
	nodes_apply_changes(engine);
	/*
	 * With nothing dirty, it is enough that the batch before the open one is committed. A
	 * commit that has taken only some slices always leaves a dirty node.
	 */
	return engine->nodes->commits.open_batch - list_empty(&engine->nodes->dirty);
}

int commit(struct engine *engine)
{
	const struct commit_status *commits = &engine->nodes->commits;
	int err = 0;

	assert_locked(engine);
	for (uint64_t wanted = commit_wanted(engine); !err && commits->committed_batch < wanted;) {
		if (engine->abandoned)
			err = -ESHUTDOWN;
		else if (catalog_is_offline(engine))
			err = catalog_await_online(engine, NULL);
		else if (commits->committing)
			engine_wait(engine, &engine->catalog_changed, NULL);
		else if (!list_empty(&engine->nodes->offline.guesses))
			err = guesses_check_next(engine);
		else
			err = commit_batch(engine);
	}
	return err;
}

void commit_if_possible(struct engine *engine)
{
	commit_by(engine, 0);
}

int commit_durably(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;
	int err = commit(engine);
	uint64_t wanted = nodes->commits.committed_batch;

	while (!err && nodes->commits.synced_batch < wanted) {
		uint64_t batch = nodes->commits.committed_batch;
		struct catalog_call call;

		if (catalog_is_offline(engine)) {
			err = catalog_await_online(engine, NULL);
			continue;
		}
		if (nodes->syncing) {
			engine_wait(engine, &engine->catalog_changed, NULL);
			continue;
		}
		nodes->syncing = true;
		catalog_call_begin(engine, &call, false);
		engine_unlock(engine);
		err = catalog_sync(engine->catalog);
		engine_lock(engine);
		catalog_call_end(&call);
		nodes->syncing = false;
		pthread_cond_broadcast(&engine->catalog_changed);
		if (err) {
			engine->counters.disk_errors++;
			drive_suspect(engine, &engine->drives[CATALOG_DRIVE]);
			nodes->commits.error = err;
		} else {
			assert_rule(C3, nodes->commits.synced_batch < batch);
			nodes->commits.synced_batch = batch;
			deferred_frees_release(engine, false);
		}
	}
	return err ? err : catalog_health(engine->catalog);
}

int commit_upgrade(struct engine *engine)
{
	if (take_writing_side(engine))
		return -EIO;
	engine_unlock(engine);
	int err = catalog_upgrade(engine->catalog);

	engine_lock(engine);
	give_up_writing_side(engine);
	return err;
}

int commit_note(struct engine *engine, const char *kind, const char *name, const char *value)
{
	if (engine->abandoned)
		return -ESHUTDOWN;
	if (take_writing_side(engine))
		return -EIO;
	engine_unlock(engine);
	int err = catalog_set_note(engine->catalog, kind, name, value);

	engine_lock(engine);
	give_up_writing_side(engine);
	return err;
}

/* Waits. */
static int checkpoint_log(struct engine *engine)
{
	engine_unlock(engine);
	int err = catalog_checkpoint(engine->catalog);

	if (err == -ENOSPC && disk_drop_ballast(engine->disk))
		err = catalog_checkpoint(engine->catalog);
	engine_lock(engine);
	return err;
}

/*
 * Takes the ballast back, since a disk that has been full once can be full again. It does not while
 * pages have reservations, whose room the ballast might take. Waits.
 */
static void restore_ballast(struct engine *engine)
{
	if (engine->nodes->commits.error || engine->unwritten)
		return;
	engine_unlock(engine);
	disk_take_ballast(engine->disk);
	engine_lock(engine);
}

/*
 * The first checkpoint runs beside the commits. They are held up only for the second, which copies
 * what they added meanwhile, so that the WAL can start over.
 */
void commit_maintain_log(struct engine *engine)
{
	restore_ballast(engine);
	if (catalog_log_size(engine->catalog) < CHECKPOINT_LOG_AT &&
	    engine->nodes->commits.error != -ENOSPC)
		return;
	/* A log that is filling fast keeps its blocks, which it would only allocate again. */
	uint64_t keep =
	        catalog_log_size(engine->catalog) >= LONG_LOG ? 2 * LONG_LOG : CHECKPOINT_LOG_AT;
	int err = checkpoint_log(engine);

	if (take_writing_side(engine))
		return;
	if (!err)
		err = checkpoint_log(engine);
	engine_unlock(engine);
	if (!err)
		err = catalog_reset_log(engine->catalog, keep);
	engine_lock(engine);
	give_up_writing_side(engine);
	if (err)
		log_warn("cannot checkpoint the catalog's log: %s", strerror(-err));
}

bool commit_is_due(const struct engine *engine)
{
	const struct commit_status *commits = &engine->nodes->commits;
	int64_t age = clock_now() - commits->committed_at;

	if (commits->error)
		return age >= COMMIT_RETRY;
	return commits->dirty_count >= COMMIT_DUE_COUNT ||
	       !list_empty(&engine->nodes->free_after_commit) || age >= COMMIT_DUE_AGE;
}

void facts_changed(struct engine *engine)
{
	/* Every commit writes the facts, so any dirty node will do. */
	node_mark_dirty(engine, engine->nodes->root);
}

void facts_load(struct engine *engine)
{
	int64_t shortest_override = (int64_t)engine->nodes->facts.shortest_ttl;

	/* The overrides have been parsed already, and their ttl must outlast this. */
	catalog_summary(engine->catalog, &engine->nodes->facts, &engine->nodes->totals);
	expiry_note_ttl(engine, shortest_override);
}

int commit_recovery(struct engine *engine)
{
	engine->nodes->recovered = true;
	/* The last run's list of withdrawn files has been acted on. */
	engine->nodes->offline.withdrawn_until = engine->nodes->commits.open_batch;
	facts_changed(engine);
	return commit_durably(engine);
}

struct facts *stored_facts(const struct engine *engine)
{
	return &engine->nodes->facts;
}

const struct totals *stored_totals(const struct engine *engine)
{
	return &engine->nodes->totals;
}

const struct commit_status *commit_status(const struct engine *engine)
{
	return &engine->nodes->commits;
}

bool node_is_committed(const struct engine *engine, const struct node *node)
{
	return !list_linked(&node->dirty_link) &&
	       node->batch <= engine->nodes->commits.committed_batch;
}
