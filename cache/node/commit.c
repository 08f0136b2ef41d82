/*
 * Keeping the catalog in step. Every commit takes all changed nodes at one instant, so the catalog
 * always holds a tree that really existed, and callers who arrive meanwhile share the next one.
 */
#include "cache/node/private.h"

#define COMMIT_DELAY (250 * MILLISECOND)
#define COMMIT_BATCH 2048
#define CHECKPOINT_LOG_AT (4 * MIB)

/* A version that the catalog may still point to (V2). */
struct deferred_free {
	struct list link;
	struct node *node;
	struct version *version;
	uint64_t batch;
};

void node_mark_dirty(struct engine *engine, struct node *node)
{
	if (list_linked(&node->dirty_link))
		return;
	list_append(&engine->nodes->dirty, &node->dirty_link);
	if (++engine->nodes->commits.dirty_count == 1 ||
	    engine->nodes->commits.dirty_count == COMMIT_BATCH)
		timer_wake(engine, TIMER_RECLAIM_DISK,
		           engine->nodes->commits.dirty_count == 1 ? COMMIT_DELAY : 0);
}

static void retire(struct engine *engine, struct node *node, struct version *version, bool durable)
{
	if (!version || !version_has_slots(version) || !(node->state & NODE_IN_CATALOG)) {
		version_put(engine, node, version);
		return;
	}
	struct deferred_free *deferred = malloc(sizeof(*deferred));

	node_hold(node);
	if (!deferred) {
		log_error("out of memory: some disk space stays taken until the next start");
		return;
	}
	*deferred = (struct deferred_free){
	        .node = node, .version = version, .batch = engine->nodes->commits.open_batch};
	list_append(&engine->nodes->deferred_frees[durable], &deferred->link);
}

void node_set_durable(struct engine *engine, struct node *node, struct version *version)
{
	struct version *old = node->content.durable;

	node->content.durable = version;
	node_mark_dirty(engine, node);
	/* A small `cache` file whose slots are gone after a power loss is a miss at open(). */
	retire(engine, node, old,
	       node->class != CLASS_CACHE || (old && old->size > ENGINE_WHOLE_FILE));
}

void node_set_committed(struct engine *engine, struct node *node, struct version *version)
{
	struct version *old = node->content.committed;

	node->content.committed = version;
	node_mark_dirty(engine, node);
	retire(engine, node, old, false);
}

void deferred_frees_release(struct engine *engine, bool all)
{
	const uint64_t reached[] = {engine->nodes->commits.committed_batch,
	                            engine->nodes->commits.synced_batch};

	for (size_t i = 0; i < COUNT_OF(reached); i++) {
		list_each (link, &engine->nodes->deferred_frees[i]) {
			struct deferred_free *deferred =
			        CONTAINER_OF(link, struct deferred_free, link);

			if (!all && deferred->batch > reached[i])
				break;
			list_remove(link);
			version_put(engine, deferred->node, deferred->version);
			node_release(deferred->node);
			free(deferred);
		}
	}
}

/* Brings the recorded version up to the live content, and the stable one where that is free. */
static int snapshot_content(struct engine *engine, struct node *node)
{
	struct version *durable = node->content.durable, *version = NULL;
	bool cache = node->class == CLASS_CACHE;
	/* With no version, a `cache` file that was being written does not outlive a crash. */
	int err = cache && node->state & NODE_WRITTEN
	                  ? 0
	                  : version_take(node, node->row.size, true, &version);

	if (err)
		return err;
	if (version && durable && versions_match(version, durable)) {
		durable->mirrors_object = version->mirrors_object;
		version_put(engine, node, version);
		version = version_hold(durable);
	} else if (version && !version->memory_id &&
	           (is_synced(node) || (cache && version->size <= ENGINE_WHOLE_FILE))) {
		/* Unsynced slots will do if the bucket can heal them, or open() checks them all. */
		node_set_durable(engine, node, version_hold(version));
	}
	if (version && version == node->content.committed)
		version_put(engine, node, version);
	else
		node_set_committed(engine, node, version);
	return 0;
}

static int serialize(struct engine *engine, struct node *node, struct record *record)
{
	struct content *content = &node->content;
	struct row *row = &node->row;
	bool has_content = is_file(node) && is_linked(node);
	int err = has_content && node->state & NODE_PAGES_CHANGED ? snapshot_content(engine, node)
	                                                          : 0;

	if (err)
		return err;
	node->state &= ~NODE_PAGES_CHANGED;
	row->unstable =
	        has_content && (!content->durable || content->committed != content->durable);
	row->disk_bytes = versions_disk_bytes(node);
	row->droppable = row->disk_bytes && node_is_droppable(node);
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

/* With the writing side owned, and unlocked. */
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
	engine->nodes->commits.committing = false;
	catalog_release_view(engine->catalog);
	pthread_cond_broadcast(&engine->catalog_changed);
}

static void take_writing_side(struct engine *engine)
{
	while (engine->nodes->commits.committing)
		engine_wait(engine, &engine->catalog_changed, NULL);
	engine->nodes->commits.committing = true;
}

static void note_outcome(struct engine *engine, uint64_t batch, int err)
{
	engine->nodes->commits.error = err;
	engine->nodes->commits.committed_at = clock_now();
	if (err) {
		engine->counters.disk_errors++;
		log_error("cannot write the catalog: %s; changes are refused until %s",
		          strerror(-err),
		          catalog_health(engine->catalog)
		                  ? "the drive is checked and tierfs restarted"
		                  : "that is mended");
		return;
	}
	engine->nodes->commits.committed_batch = batch;
	/* From the first commit after recovery on, the whole catalog speaks of this memory tier. */
	if (engine->nodes->recovered && !engine->nodes->memory_valid)
		engine->nodes->memory_valid = !memory_mark_valid(engine->memory);
	catalog_summary(engine->catalog, NULL, &engine->nodes->totals);
	deferred_frees_release(engine, false);
	timer_wake(engine, TIMER_WRITE_BACK,
	           catalog_log_size(engine->catalog) >= CHECKPOINT_LOG_AT ? 0 : SECOND);
}

static int commit_batch(struct engine *engine)
{
	size_t count = 0, room = engine->nodes->commits.dirty_count + 1;
	struct record *records = calloc(room, sizeof(*records));
	struct node **nodes = calloc(room, sizeof(struct node *));
	int err = records && nodes ? 0 : -ENOMEM;

	while (!err && !list_empty(&engine->nodes->dirty)) {
		struct node *node =
		        CONTAINER_OF(engine->nodes->dirty.next, struct node, dirty_link);

		err = serialize(engine, node, &records[count]);
		list_remove(&node->dirty_link);
		engine->nodes->commits.dirty_count--;
		node->batch = engine->nodes->commits.open_batch;
		nodes[count] = node;
		/* A file that came and went between two commits costs the catalog nothing. */
		count += err || records[count].existed || !records[count].remove;
	}
	uint64_t batch = engine->nodes->commits.open_batch++;
	struct facts facts = engine->nodes->facts;

	engine->nodes->commits.committing = true;
	engine_unlock(engine);
	if (!err)
		err = write_batch(engine, records, count, &facts);
	for (size_t i = 0; i < count; i++)
		record_free(&records[i]);
	free(records);
	engine_lock(engine);
	for (size_t i = 0; err && i < count; i++)
		node_mark_dirty(engine, nodes[i]);
	free(nodes);
	give_up_writing_side(engine);
	note_outcome(engine, batch, err);
	return err;
}

int commit(struct engine *engine)
{
	nodes_apply_changes(engine);
	uint64_t wanted = engine->nodes->commits.open_batch - list_empty(&engine->nodes->dirty);
	int err = 0;

	while (!err && engine->nodes->commits.committed_batch < wanted) {
		if (engine->abandoned)
			err = -ESHUTDOWN;
		else if (engine->nodes->commits.committing)
			engine_wait(engine, &engine->catalog_changed, NULL);
		else
			err = commit_batch(engine);
	}
	return err;
}

void commit_if_possible(struct engine *engine)
{
	if (!engine->nodes->commits.error && commit(engine))
		timer_wake(engine, TIMER_RECLAIM_DISK, SECOND);
}

int commit_durably(struct engine *engine)
{
	int err = commit(engine);
	uint64_t wanted = engine->nodes->commits.committed_batch;

	while (!err && engine->nodes->commits.synced_batch < wanted) {
		uint64_t batch = engine->nodes->commits.committed_batch;

		if (engine->nodes->syncing) {
			engine_wait(engine, &engine->catalog_changed, NULL);
			continue;
		}
		engine->nodes->syncing = true;
		engine_unlock(engine);
		err = catalog_sync(engine->catalog);
		engine_lock(engine);
		engine->nodes->syncing = false;
		pthread_cond_broadcast(&engine->catalog_changed);
		if (err) {
			engine->counters.disk_errors++;
			engine->nodes->commits.error = err;
		} else {
			engine->nodes->commits.synced_batch = batch;
			deferred_frees_release(engine, false);
		}
	}
	return err ? err : catalog_health(engine->catalog);
}

int commit_note(struct engine *engine, const char *kind, const char *name, const char *value)
{
	if (engine->abandoned)
		return -ESHUTDOWN;
	take_writing_side(engine);
	engine_unlock(engine);
	int err = catalog_set_note(engine->catalog, kind, name, value);

	engine_lock(engine);
	give_up_writing_side(engine);
	return err;
}

static int checkpoint_log(struct engine *engine)
{
	catalog_release_view(engine->catalog);
	engine_unlock(engine);
	int err = catalog_checkpoint(engine->catalog);

	if (err == -ENOSPC && disk_drop_ballast(engine->disk))
		err = catalog_checkpoint(engine->catalog);
	engine_lock(engine);
	return err;
}

/* A disk that has been full once can be full again. Room that writes were promised is theirs. */
static void restore_ballast(struct engine *engine)
{
	if (engine->nodes->commits.error || engine->unwritten)
		return;
	engine_unlock(engine);
	disk_take_ballast(engine->disk);
	engine_lock(engine);
}

/* Most of the log is folded beside the commits. They stand still only for what came meanwhile. */
void commit_maintain_log(struct engine *engine)
{
	restore_ballast(engine);
	if (catalog_log_size(engine->catalog) < CHECKPOINT_LOG_AT &&
	    engine->nodes->commits.error != -ENOSPC)
		return;
	int err = checkpoint_log(engine);

	take_writing_side(engine);
	if (!err)
		err = checkpoint_log(engine);
	catalog_release_view(engine->catalog);
	engine_unlock(engine);
	if (!err)
		err = catalog_reset_log(engine->catalog);
	engine_lock(engine);
	give_up_writing_side(engine);
	if (err)
		log_warn("cannot fold the catalog's log: %s", strerror(-err));
}

bool commit_is_due(const struct engine *engine)
{
	int64_t age = clock_now() - engine->nodes->commits.committed_at;

	if (engine->nodes->commits.error)
		return age >= COMMIT_RETRY;
	return engine->nodes->commits.dirty_count >= 1024 ||
	       !list_empty(&engine->nodes->deferred_frees[false]) || age >= 200 * MILLISECOND;
}

void facts_changed(struct engine *engine)
{
	/* Every commit writes the facts, so any dirty node will do. */
	node_mark_dirty(engine, engine->nodes->root);
}

void facts_load(struct engine *engine)
{
	int64_t shortest_override = (int64_t)engine->nodes->facts.shortest_ttl;

	catalog_summary(engine->catalog, &engine->nodes->facts, &engine->nodes->totals);
	expiry_note_ttl(engine, shortest_override);
}

int commit_recovery(struct engine *engine)
{
	engine->nodes->recovered = true;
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
