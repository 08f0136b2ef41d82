/*
 * Following another mount's rename of a directory: what was written here before it, and had not
 * reached the bucket in time to be moved by that mount, moves to the new name.
 */
#include "cache/index/private.h"

#include "cache/index/rename_record.h"
#include "cache/node/commit.h"
#include "cache/node/departed.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "util/text.h"

/* The remote's clock is known only to the second, so it corrects only a larger difference. */
#define SKEW_TOLERANCE (2 * SECOND)
/* By this much the clocks may still differ, so a file that seems this much later may be earlier. */
#define CLOCK_ERROR (500 * MILLISECOND)

struct follower {
	struct engine *engine;
	const struct rename_record *record;
	int64_t time, listed_at; /* the record's, by this machine's clock */
};

int64_t rename_time_here(const struct engine *engine, const struct rename_record *record,
                         int64_t time)
{
	int64_t difference = record->skew - (remote_clock(engine->remote) - clock_wall());

	return llabs(difference) > SKEW_TOLERANCE ? time + difference : time;
}

struct node *dir_with_prefix(struct engine *engine, const char *prefix)
{
	struct node *dir = key_nearest_node(engine, prefix);

	return dir && is_dir(dir) && node_path_length(dir) + 1 == strlen(prefix) ? dir : NULL;
}

/* Reads leave atime alone, so it tells when a file that is still open was made. */
static int64_t written_at(const struct node *node)
{
	return node->writers && !node->row.key ? node->row.atime : node->row.ctime;
}

/* Whether the node has got its path after the rename, as a new use of the old name. */
static bool came_later(const struct follower *follower, const struct node *node)
{
	struct settings settings;

	for (const struct node *dir = node; dir; dir = dir->parent)
		if (dir->row.flags & ROW_RENAMED && dir->row.ctime > follower->time)
			return true;
	/* With close-to-open, what was closed in time was in the bucket for the rename to find. */
	node_settings(node, &settings);
	return written_at(node) >
	       follower->time + (settings.consistency == CONSISTENCY_EVENTUAL ? CLOCK_ERROR : 0);
}

static bool was_missed(const struct follower *follower, const struct node *node)
{
	return !came_later(follower, node) &&
	       (node_is_unsent(follower->engine, node) || node->row.flags & ROW_MOVED ||
	        (node->row.key && node->uploaded_at > follower->listed_at));
}

/* Removes the directories of the old name that have nothing left in them. */
static void remove_emptied(const struct follower *follower, struct node *dir)
{
	struct engine *engine = follower->engine;

	while (node_path_length(dir) + 1 >= strlen(follower->record->from) && !dir->row.children &&
	       !dir->row.text &&
	       (dir->row.key ? was_missed(follower, dir) : !came_later(follower, dir))) {
		struct node *parent = dir->parent;

		dir_depart(engine, dir);
		dir = parent;
	}
}

/*
 * Moves a file into `dir`. If its name is taken there, it replaces only a file that has no changes
 * here, and only if it was surely written before the rename.
 */
static int move_file(const struct follower *follower, struct node *node, struct node *dir)
{
	struct engine *engine = follower->engine;
	uint64_t hash = node->by_name.hash;
	struct node *old;
	int err = node_child_if_any(engine, dir, node->row.name, &old);

	if (err || dir->class != node->class ||
	    key_check_name(engine, dir, node->row.name, node->row.mode, 0))
		return err;
	if (old && (is_dir(old) || !follows_bucket(old) || written_at(node) > follower->time ||
	            (is_synced(node) && old->row.etag && node->row.etag &&
	             !strcmp(old->row.etag, node->row.etag))))
		return 0;
	char *name = strdup(node->row.name);

	if (!name)
		return -ENOMEM;
	/* Its object is not deleted, so it is still there if this file's upload never succeeds. */
	if (old)
		remove_locally(engine, old);
	name_invalidate(engine, node->row.parent, name);
	node_unlink(engine, node);
	node_link(engine, node, dir, name);
	space_note_rename(engine, node, hash);
	key_check_place(engine, node);
	node_changed(engine, node, CHANGED_USERS);
	return 0;
}

/*
 * Only memory says when this mount uploaded a file, and a restart loses that. So if an object is
 * recent enough to have been missed, and the new name lacks it, the remote is asked who wrote it.
 * Waits.
 */
static int recall_upload(const struct follower *follower, struct node *node)
{
	const struct rename_record *record = follower->record;
	struct engine *engine = follower->engine;
	struct remote_call call = {.cancel = &engine->background.cancel};
	char old[KEY_SIZE], new[KEY_SIZE];
	struct remote_object object;
	struct node *moved;

	if (node->uploaded_at || node->class != CLASS_KEEP || is_dir(node) || !is_synced(node) ||
	    node->row.object_mtime < record->listed_at + record->skew - SKEW_TOLERANCE ||
	    came_later(follower, node) || !text_starts_with(node->row.key, record->from) ||
	    !text_format(new, sizeof(new), "%s%s", record->to,
	                 node->row.key + strlen(record->from)))
		return 0;
	text_copy(old, sizeof(old), node->row.key);
	if (!node_with_key(engine, new, &moved))
		return 0;
	engine_unlock(engine);
	int err = remote_head(engine->remote, &call, old, &object);

	engine_lock(engine);
	if (!err && is_own_node_id(engine, object.tags.writer))
		node->uploaded_at = clock_wall();
	return err == -ENOENT ? 0 : unless_denied(old, err);
}

/* Runs in an atomic section. No lookup is cold once it has made a directory. */
static int move_if_missed(const struct follower *follower, struct node *node)
{
	const struct rename_record *record = follower->record;
	struct engine *engine = follower->engine;
	struct node *source = is_dir(node) ? node : node->parent, *target;
	char old[KEY_SIZE], new[KEY_SIZE];

	if (node->row.children || node->class != CLASS_KEEP || !is_linked(node) ||
	    !was_missed(follower, node) || !dir_prefix(source, old) ||
	    !text_starts_with(old, record->from) ||
	    !text_format(new, sizeof(new), "%s%s", record->to, old + strlen(record->from)) ||
	    strlen(new) > remote_key_room(engine->remote))
		return 0;
	bool existed = dir_with_prefix(engine, new);
	int err = index_imply_dir(engine, new, &target);

	if (!err && !is_dir(node))
		err = move_file(follower, node, target);
	if (!err && !existed)
		dir_changed(engine, target);
	if (!err)
		remove_emptied(follower, source);
	return err == -EEXIST ? 0 : err;
}

/* Waits. */
static int follow(void *context, struct node *node)
{
	const struct follower *follower = context;
	int err = recall_upload(follower, node);

	if (err)
		return err;
	atomically (follower->engine)
		err = move_if_missed(follower, node);
	return err;
}

int follow_rename(struct engine *engine, const struct rename_record *record)
{
	struct follower follower = {engine, record, rename_time_here(engine, record, record->time),
	                            rename_time_here(engine, record, record->listed_at)};
	struct node *dir = dir_with_prefix(engine, record->from);

	return dir ? tree_walk(engine, &engine->background, dir, follow, &follower) : 0;
}
