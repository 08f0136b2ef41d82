/*
 * Directories that were removed while other nodes had files in them, unknown to the remover.
 *
 * Removing a directory that is of class `cache`, or has settings, leaves an empty object in the
 * bucket: REMOVALS_PREFIX PATH/.TIME-NODE, with the time by the remote's clock. Every node then
 * drops the `cache` files that it had there before that time. Files of other classes stay, and so
 * do the settings that they rely on. Applying a record again changes nothing.
 */
#include "cache/index/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/walk.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdio.h>

#define NAME_LENGTH 35 /* of /.TIME-NODE */
#define RETENTION (SECOND * 7 * 24 * 3600)
/* A record is applied at each listing for this long, for the objects that become known late. */
#define SETTLING (600 * SECOND)
/* An object's date may be this much earlier than its upload. */
#define DATE_TOLERANCE (2 * SECOND)
#define FOUND (-EALREADY) /* from a visit, to end a walk or a listing */

struct removal {
	struct engine *engine;
	const struct caller *caller;
	int64_t time;
	bool own;
};

int removal_record(struct engine *engine, const struct node *dir)
{
	char path[KEY_SIZE], *key;
	struct node *tombstone;

	if (!engine->remote || engine->read_only || (dir->class != CLASS_CACHE && !dir->row.text) ||
	    node_path(dir, path, sizeof(path)) ||
	    strlen(REMOVALS_PREFIX) + strlen(path) + NAME_LENGTH > remote_key_room(engine->remote))
		return 0;
	if (asprintf(&key, REMOVALS_PREFIX "%s/.%016" PRIx64 "-%016" PRIx64, path,
	             (uint64_t)remote_clock(engine->remote), stored_facts(engine)->node_id) < 0)
		return -ENOMEM;
	int err = node_with_key(engine, key, &tombstone);

	if (err != -ENOENT || (err = node_new(engine, S_IFREG, &tombstone))) {
		free(key);
		return err;
	}
	node_set_key(engine, tombstone, key, NULL);
	return 0;
}

int removal_send(struct engine *engine, struct node *tombstone, struct remote_call *call)
{
	struct remote_object object;

	engine_unlock(engine);
	int err = remote_put_bytes(engine->remote, call, tombstone->row.key, "", 0, NULL, &object);

	engine_lock(engine);
	if (err)
		return err;
	index_publish(engine, tombstone->row.key, &object);
	node_set_key(engine, tombstone, NULL, NULL);
	return 0;
}

static int drop_if_older(void *context, struct node *node)
{
	const struct removal *removal = context;
	struct engine *engine = removal->engine;
	const struct row *row = &node->row;
	int64_t skew = remote_clock(engine->remote) - clock_wall();

	key_check_place(engine, node);
	node_refresh(engine, node);
	if (!is_file(node) || !is_linked(node) || node->class != CLASS_CACHE ||
	    row->flags & ROW_KEEP_OBJECT)
		return 0;
	/* What the remover has here now, it has brought here since. */
	bool was_here = !removal->own && row->ctime + skew < removal->time;
	bool was_in_bucket = is_synced(node) && !(row->flags & ROW_MOVED) &&
	                     row->object_mtime + DATE_TOLERANCE < removal->time;

	if (!was_here && !was_in_bucket)
		return 0;
	if (engine->read_only)
		remove_locally(engine, node);
	else
		node_remove(engine, node, true);
	return 0;
}

static bool parse_record(const char *key, char marker[KEY_SIZE], struct removal *out)
{
	const char *name = strrchr(key, '/'), *path = key + strlen(REMOVALS_PREFIX);
	char *end;

	if (name < path || strlen(name) != NAME_LENGTH || name[1] != '.')
		return false;
	out->time = strtoll(name + 2, &end, 16);
	out->own = *end == '-' && strtoull(end + 1, NULL, 16) == stored_facts(out->engine)->node_id;
	return out->time > 0 && *end == '-' &&
	       text_copy_part(marker, KEY_SIZE, path, (size_t)(name + 1 - path));
}

int removal_apply(struct engine *engine, const struct caller *caller, const char *key)
{
	struct removal removal = {.engine = engine};
	char marker[KEY_SIZE];
	struct node *dir =
	        parse_record(key, marker, &removal) ? key_nearest_node(engine, marker) : NULL;

	if (!dir || !is_dir(dir) || !dir->parent || node_path_length(dir) + 1 != strlen(marker))
		return 0;
	int err = tree_walk(engine, caller, node_hold(dir), drop_if_older, &removal);

	node_release(dir);
	return err;
}

/* This and the next two are callbacks of listings, called without the lock. */
static int take_record(void *context, const char *key, const struct remote_object *object)
{
	const struct removal *reading = context;
	struct engine *engine = reading->engine;
	struct remote_call call = {.cancel = &reading->caller->cancel};
	int err = 0, outcome;

	engine_lock(engine);
	if (object->mtime >= reading->time)
		err = removal_apply(engine, reading->caller, key);
	engine_unlock(engine);
	if (!err && !engine->read_only &&
	    remote_clock(engine->remote) - object->mtime > RETENTION &&
	    remote_remove(engine->remote, &call, &key, 1, &outcome))
		log_debug("%s is left for the next listing to delete", key);
	return err;
}

static int find_later_record(void *context, const char *key, const struct remote_object *object)
{
	const struct removal *since = context;

	if (!object || object->mtime < since->time)
		return 0;
	engine_lock(since->engine);
	int err = removal_apply(since->engine, since->caller, key);

	return unlock_and_return(since->engine, err ? err : FOUND);
}

static int find_file(void *context, const char *key, const struct remote_object *object)
{
	(void)context, (void)object;
	return text_ends_with(key, "/") ? 0 : FOUND;
}

/* Waits. */
static int list_all(struct removal *context, struct remote_listing listing)
{
	struct engine *engine = context->engine;
	int err;

	if (context->caller->no_remote_wait)
		return caller_postpone(context->caller);
	listing.context = context;
	caller_blocks(context->caller);
	do {
		struct caller bounded = caller_until(context->caller, clock_now() + REMOTE_TIMEOUT);
		struct remote_call call = {.cancel = &bounded.cancel};

		engine_unlock(engine);
		err = remote_list(engine->remote, &call, &listing);
		engine_lock(engine);
	} while (!err && listing.token);
	free(listing.token);
	return err;
}

int removals_read(struct engine *engine, const struct caller *caller)
{
	struct removal reading = {engine, caller, engine->index->removals_read_at - SETTLING,
	                          false};
	int64_t began = engine->index->complete ? remote_clock(engine->remote) : 0;
	int err = list_all(
	        &reading, (struct remote_listing){.prefix = REMOVALS_PREFIX, .visit = take_record});

	if (!err)
		engine->index->removals_read_at = began;
	return unless_denied(REMOVALS_PREFIX, err);
}

/* Finds a file that only this node has. `cache` files count if the context says so. */
static int find_unsent(void *with_cache, struct node *node)
{
	return !is_dir(node) && (!is_synced(node) || node->writers) &&
	                       (node->class != CLASS_CACHE || *(bool *)with_cache)
	               ? FOUND
	               : 0;
}

int settings_are_needed(struct engine *engine, const struct caller *caller, struct node *dir)
{
	struct removal since = {engine, caller, dir->row.object_mtime - DATE_TOLERANCE, false};
	char path[KEY_SIZE], prefix[KEY_SIZE];
	bool removed = false;

	if (engine->read_only || !dir->row.children || node_path(dir, path, sizeof(path)))
		return 0;
	int err = tree_walk(engine, caller, node_hold(dir), find_unsent, &removed);

	/* With no record of a removal, somebody has taken the settings out on purpose. */
	if (!err && text_format(prefix, sizeof(prefix), REMOVALS_PREFIX "%s/.", path)) {
		err = list_all(&since, (struct remote_listing){.prefix = prefix,
		                                               .shallow = true,
		                                               .visit = find_later_record});
		removed = err == FOUND;
	}
	if (removed)
		err = tree_walk(engine, caller, dir, find_unsent, &removed);
	if (removed && !err && dir->class != CLASS_CACHE && !key_for(path, KEY_MARKER, prefix))
		err = list_all(&since,
		               (struct remote_listing){.prefix = prefix, .visit = find_file});
	node_release(dir);
	return err == FOUND ? 1 : err;
}
