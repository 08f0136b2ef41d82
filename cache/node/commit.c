/*
 * Keeping the catalog in step. Every commit takes all changed nodes at one instant, so the catalog
 * always holds a tree that really existed, and callers who arrive meanwhile share the next one.
 */
#include "cache/internal.h"

#define COMMIT_DELAY (250 * MILLISECOND)
#define COMMIT_BATCH 2048
#define FOLD_LOG_AT (4 * MIB)

/* A version that the catalog may still point to (I2). */
struct grave {
	struct list link;
	struct node *node;
	struct version *version;
	uint64_t batch;
};

void node_touch(struct engine *engine, struct node *node)
{
	if (list_linked(&node->dirty_link))
		return;
	list_append(&engine->dirty, &node->dirty_link);
	if (++engine->dirty_count == 1 || engine->dirty_count == COMMIT_BATCH)
		ticker_wake(&engine->janitor, engine->dirty_count == 1 ? COMMIT_DELAY : 0);
}

static void retire(struct engine *engine, struct node *node, struct version *version, bool durable)
{
	if (!version || !version_has_slots(version) || !(node->state & NODE_IN_CATALOG)) {
		version_put(engine, node, version);
		return;
	}
	struct grave *grave = malloc(sizeof(*grave));

	node_hold(node);
	if (!grave) {
		log_error("out of memory: some disk space stays taken until the next start");
		return;
	}
	*grave = (struct grave){.node = node, .version = version, .batch = engine->open_batch};
	list_append(&engine->graves[durable], &grave->link);
}

void node_set_stable(struct engine *engine, struct node *node, struct version *version)
{
	struct version *old = node->content.stable;

	node->content.stable = version;
	node_touch(engine, node);
	/* A small `cache` file whose slots are gone after a power loss is a miss at open(). */
	retire(engine, node, old,
	       node->class != CLASS_CACHE || (old && old->size > ENGINE_WHOLE_FILE));
}

void node_set_recorded(struct engine *engine, struct node *node, struct version *version)
{
	struct version *old = node->content.recorded;

	node->content.recorded = version;
	node_touch(engine, node);
	retire(engine, node, old, false);
}

void graves_release(struct engine *engine, bool all)
{
	const uint64_t reached[] = {engine->committed_batch, engine->synced_batch};

	for (size_t i = 0; i < COUNT_OF(reached); i++) {
		list_each (link, &engine->graves[i]) {
			struct grave *grave = CONTAINER_OF(link, struct grave, link);

			if (!all && grave->batch > reached[i])
				break;
			list_remove(link);
			version_put(engine, grave->node, grave->version);
			node_release(grave->node);
			free(grave);
		}
	}
}

/* Brings the recorded version up to the live content, and the stable one where that is free. */
static int record_content(struct engine *engine, struct node *node)
{
	struct version *stable = node->content.stable, *version = NULL;
	bool cache = node->class == CLASS_CACHE;
	/* With no version, a `cache` file that was being written does not outlive a crash. */
	int err = cache && node->state & NODE_WRITTEN
	                  ? 0
	                  : version_take(node, node->row.size, true, &version);

	if (err)
		return err;
	if (version && stable && versions_match(version, stable)) {
		stable->mirrors_object = version->mirrors_object;
		version_put(engine, node, version);
		version = version_hold(stable);
	} else if (version && !version->memory_id &&
	           (is_synced(node) || (cache && version->size <= ENGINE_WHOLE_FILE))) {
		/* Unsynced slots will do if the bucket can heal them, or open() checks them all. */
		node_set_stable(engine, node, version_hold(version));
	}
	if (version && version == node->content.recorded)
		version_put(engine, node, version);
	else
		node_set_recorded(engine, node, version);
	return 0;
}

static int serialize(struct engine *engine, struct node *node, struct record *record)
{
	struct content *content = &node->content;
	struct row *row = &node->row;
	bool has_content = is_file(node) && is_linked(node);
	int err = has_content && node->state & NODE_RESHAPED ? record_content(engine, node) : 0;

	if (err)
		return err;
	node->state &= ~NODE_RESHAPED;
	row->unstable = has_content && (!content->stable || content->recorded != content->stable);
	row->disk_bytes = versions_disk_bytes(node);
	row->droppable = row->disk_bytes && node_is_droppable(node);
	record->existed = node->state & NODE_IN_CATALOG;
	record->remove = !is_linked(node) && !row->key;
	record->row.ino = row->ino;
	if (record->remove)
		return 0;
	node->state |= NODE_IN_CATALOG;
	err = row_copy(&record->row, row);
	if (!err && content->stable)
		err = version_encode(node, content->stable, &record->stable);
	if (!err && row->unstable && content->recorded)
		err = version_encode(node, content->recorded, &record->recorded);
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
	engine->committing = false;
	catalog_release_view(engine->catalog);
	pthread_cond_broadcast(&engine->catalog_changed);
}

static void take_writing_side(struct engine *engine)
{
	while (engine->committing)
		engine_wait(engine, &engine->catalog_changed, NULL);
	engine->committing = true;
}

static void note_outcome(struct engine *engine, uint64_t batch, int err)
{
	engine->commit_error = err;
	engine->committed_at = clock_now();
	if (err) {
		engine->counters.disk_errors++;
		log_error("cannot write the catalog: %s; changes are refused until %s",
		          strerror(-err),
		          catalog_health(engine->catalog)
		                  ? "the drive is checked and tierfs restarted"
		                  : "that is mended");
		return;
	}
	engine->committed_batch = batch;
	/* From the first commit after recovery on, the whole catalog speaks of this memory tier. */
	if (engine->recovered && !engine->memory_valid)
		engine->memory_valid = !memory_mark_valid(engine->memory);
	catalog_summary(engine->catalog, NULL, &engine->totals);
	graves_release(engine, false);
	ticker_wake(&engine->write_back,
	            catalog_log_size(engine->catalog) >= FOLD_LOG_AT ? 0 : SECOND);
}

static int commit_batch(struct engine *engine)
{
	size_t count = 0, room = engine->dirty_count + 1;
	struct record *records = calloc(room, sizeof(*records));
	struct node **nodes = calloc(room, sizeof(struct node *));
	int err = records && nodes ? 0 : -ENOMEM;

	while (!err && !list_empty(&engine->dirty)) {
		struct node *node = CONTAINER_OF(engine->dirty.next, struct node, dirty_link);

		err = serialize(engine, node, &records[count]);
		list_remove(&node->dirty_link);
		engine->dirty_count--;
		node->batch = engine->open_batch;
		nodes[count] = node;
		/* A file that came and went between two commits costs the catalog nothing. */
		count += err || records[count].existed || !records[count].remove;
	}
	uint64_t batch = engine->open_batch++;
	struct facts facts = engine->facts;

	engine->committing = true;
	unlock(engine);
	if (!err)
		err = write_batch(engine, records, count, &facts);
	for (size_t i = 0; i < count; i++)
		record_free(&records[i]);
	free(records);
	lock(engine);
	for (size_t i = 0; err && i < count; i++)
		node_touch(engine, nodes[i]);
	free(nodes);
	give_up_writing_side(engine);
	note_outcome(engine, batch, err);
	return err;
}

int commit(struct engine *engine)
{
	uint64_t wanted = engine->open_batch - list_empty(&engine->dirty);
	int err = 0;

	while (!err && engine->committed_batch < wanted) {
		if (engine->abandoned)
			err = -ESHUTDOWN;
		else if (engine->committing)
			engine_wait(engine, &engine->catalog_changed, NULL);
		else
			err = commit_batch(engine);
	}
	return err;
}

void commit_if_possible(struct engine *engine)
{
	if (!engine->commit_error && commit(engine))
		ticker_wake(&engine->janitor, SECOND);
}

int commit_durably(struct engine *engine)
{
	int err = commit(engine);
	uint64_t wanted = engine->committed_batch;

	while (!err && engine->synced_batch < wanted) {
		uint64_t batch = engine->committed_batch;

		if (engine->syncing) {
			engine_wait(engine, &engine->catalog_changed, NULL);
			continue;
		}
		engine->syncing = true;
		unlock(engine);
		err = catalog_sync(engine->catalog);
		lock(engine);
		engine->syncing = false;
		pthread_cond_broadcast(&engine->catalog_changed);
		if (err) {
			engine->counters.disk_errors++;
			engine->commit_error = err;
		} else {
			engine->synced_batch = batch;
			graves_release(engine, false);
		}
	}
	return err ? err : catalog_health(engine->catalog);
}

int note_set(struct engine *engine, const char *kind, const char *name, const char *value)
{
	if (engine->abandoned)
		return -ESHUTDOWN;
	take_writing_side(engine);
	unlock(engine);
	int err = catalog_set_note(engine->catalog, kind, name, value);

	lock(engine);
	give_up_writing_side(engine);
	return err;
}

static int fold_log(struct engine *engine)
{
	catalog_release_view(engine->catalog);
	unlock(engine);
	int err = catalog_fold_log(engine->catalog);

	if (err == -ENOSPC && disk_drop_ballast(engine->disk))
		err = catalog_fold_log(engine->catalog);
	lock(engine);
	return err;
}

/* A disk that has been full once can be full again. Room that writes were promised is theirs. */
static void restore_ballast(struct engine *engine)
{
	if (engine->commit_error || engine->unwritten)
		return;
	unlock(engine);
	disk_take_ballast(engine->disk);
	lock(engine);
}

/* Most of the log is folded beside the commits. They stand still only for what came meanwhile. */
void catalog_upkeep(struct engine *engine)
{
	restore_ballast(engine);
	if (catalog_log_size(engine->catalog) < FOLD_LOG_AT && engine->commit_error != -ENOSPC)
		return;
	int err = fold_log(engine);

	take_writing_side(engine);
	if (!err)
		err = fold_log(engine);
	catalog_release_view(engine->catalog);
	unlock(engine);
	if (!err)
		err = catalog_reset_log(engine->catalog);
	lock(engine);
	give_up_writing_side(engine);
	if (err)
		log_warn("cannot fold the catalog's log: %s", strerror(-err));
}
