/* Applying the notices of other members (G4, G9). */
#include "cache/fleet/private.h"

#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "cache/node/offline.h"
#include "cache/node/walk.h"

/* The most directories that one removal takes away. Any others stay, empty. */
#define MAX_PRUNED 1024

struct tree_removal {
	struct engine *engine;
	const struct fleet_record *record;
	uint64_t dirs[MAX_PRUNED];
	size_t dir_count;
};

static int remove_if_older(void *context, struct node *node)
{
	struct tree_removal *removal = context;
	const struct fleet_record *record = removal->record;

	node_refresh(removal->engine, node);
	if (is_dir(node) && node->class == CLASS_CACHE && removal->dir_count < MAX_PRUNED)
		removal->dirs[removal->dir_count++] = node->row.ino;
	invalidate_file(removal->engine, node, record->timestamp, KNOWN_OBJECT_SLACK,
	                record->flags & RECORD_ORPHANS);
	return 0;
}

/* Waits. */
static void remove_tree(struct engine *engine, struct node *top, const struct fleet_record *record)
{
	struct tree_removal removal = {.engine = engine, .record = record};
	struct node *dir;

	if (tree_walk(engine, &engine->background, node_hold(top), remove_if_older, &removal))
		sweep_soon(engine);
	node_release(top);
	while (removal.dir_count)
		if (!node_get(engine, removal.dirs[--removal.dir_count], &dir) && is_linked(dir))
			index_forget(engine, dir);
	/* The removal's record now outdates those of the directories that have stayed. */
	memset(engine->fleet->dirs, 0, sizeof(engine->fleet->dirs));
}

static void take_version(struct engine *engine, struct node *node,
                         const struct fleet_record *record)
{
	if (!is_same_version(node, record)) {
		invalidate_file(engine, node, record->timestamp - 1, KNOWN_OBJECT_SLACK, false);
	} else if (record->timestamp > node_timestamp(node) && !node->writers) {
		record_adopt(engine, node, record);
		node_invalidate(engine, node);
		node_changed(engine, node, CHANGED_USERS);
	}
}

void notice_apply(struct engine *engine, const struct notice *notice)
{
	const struct fleet_record *record = &notice->record;
	const char *path = notice->path;
	struct fleet *fleet = engine->fleet;

	if (record->kind != RECORD_DIR)
		invalidation_note(fleet, KEY_OF_NAME, path, strlen(path),
		                  record->timestamp - (record->kind == RECORD_FILE), true);
	if (record->kind == RECORD_TREE_REMOVAL)
		invalidation_note(fleet, KEY_OF_TREE, path, strlen(path), record->timestamp, true);
	struct node *node = node_at(engine, path);

	fleet->rows_unchecked |= catalog_is_offline(engine);
	if (node && is_dir(node) && record->kind == RECORD_TREE_REMOVAL) {
		remove_tree(engine, node, record);
	} else if (!node || node->class != CLASS_CACHE) {
		return;
	} else if (record->kind == RECORD_REMOVAL) {
		invalidate_file(engine, node, record->timestamp, KNOWN_OBJECT_SLACK,
		                record->flags & RECORD_ORPHANS);
	} else if (record->kind == RECORD_FILE && is_file(node)) {
		take_version(engine, node, record);
	} else if (record->kind == RECORD_DIR && is_dir(node)) {
		record_adopt(engine, node, record);
		node_invalidate(engine, node);
	}
}
