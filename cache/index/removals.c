/*
 * Directories that were removed while other nodes had files in them, unknown to the remover.
 *
 * Removing a directory that is of class `cache`, or has settings, leaves a record in the bucket
 * (removal_record.h). Every node then drops the `cache` files that it had there before the record's
 * time. Files of other classes stay, and so do the settings that they rely on. Applying a record
 * again changes nothing.
 *
 * A record covers the earlier ones of its directory and of those below it. Whoever lists the
 * records deletes those that are covered or old.
 */
#include "cache/index/private.h"

#include "cache/index/removal_record.h"
#include "cache/index/rename_record.h"
#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "util/text.h"

#define RETENTION (SECOND * 7 * 24 * 3600)
/* Every node lists all records again and again, so those beyond this many are kept less long. */
#define MANY_RECORDS 2000
#define SHORT_RETENTION (3600 * SECOND)
/* A record is applied at each listing for this long, for the objects that become known late. */
#define SETTLING (600 * SECOND)
/* An object's date may be this much earlier than its upload. */
#define DATE_TOLERANCE (2 * SECOND)
#define FOUND (-EALREADY) /* from a visit, to end a walk or a listing */

int removal_prepare(struct engine *engine, const struct node *dir, int64_t time, char *key)
{
	struct removal_record record = {.node = stored_facts(engine)->node_id, .time = time};
	struct node *tombstone;
	bool needed = engine->remote && !engine->read_only &&
	              (dir->class == CLASS_CACHE || dir->row.text) &&
	              dir_prefix(dir, record.prefix) && removal_key_of(&record, key) &&
	              strlen(key) <= remote_key_room(engine->remote);
	int err = needed ? node_with_key(engine, key, &tombstone) : 0;

	if (err == -ENOENT)
		return 0;
	key[0] = '\0';
	return err;
}

int removal_record(struct engine *engine, const char *key)
{
	struct node *tombstone;
	char *copy = strdup(key);

	if (!copy || node_new(engine, S_IFREG, &tombstone)) {
		free(copy);
		return -ENOMEM;
	}
	node_set_key(engine, tombstone, copy, NULL);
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

/* A removal cannot be later than its record's upload, whatever the remover's clock said. */
static bool read_record(const char *key, const struct remote_object *object,
                        struct removal_record *out)
{
	if (!object || !removal_key_parse(key, out))
		return false;
	if (out->time - DATE_TOLERANCE > object->mtime)
		out->time = object->mtime + DATE_TOLERANCE;
	return true;
}

struct dropping {
	struct engine *engine;
	const struct removal_record *record;
};

static int drop_if_older(void *context, struct node *node)
{
	const struct dropping *dropping = context;
	const struct removal_record *record = dropping->record;
	struct engine *engine = dropping->engine;
	const struct row *row = &node->row;
	int64_t skew = remote_clock(engine->remote) - clock_wall();

	key_check_place(engine, node);
	node_refresh(engine, node);
	if (!is_file(node) || !is_linked(node) || node->class != CLASS_CACHE ||
	    row->flags & ROW_KEEP_OBJECT)
		return 0;
	/* The remover emptied the directory, so an old file that it has there was moved in later.
	 */
	bool was_here =
	        record->node != stored_facts(engine)->node_id && row->ctime + skew < record->time;
	bool was_in_bucket = is_synced(node) && !(row->flags & ROW_MOVED) &&
	                     row->object_mtime < record->time - DATE_TOLERANCE;

	if (!was_here && !was_in_bucket)
		return 0;
	if (engine->read_only)
		remove_locally(engine, node);
	else
		node_remove(engine, node, true);
	return 0;
}

/* Waits. */
static int apply_record(struct engine *engine, const struct caller *caller,
                        const struct removal_record *record)
{
	struct node *dir = dir_with_prefix(engine, record->prefix);

	if (!dir)
		return 0;
	int err = tree_walk(engine, caller, node_hold(dir), drop_if_older,
	                    &(struct dropping){engine, record});

	node_release(dir);
	return err;
}

int removal_apply(struct engine *engine, const struct caller *caller, const char *key,
                  const struct remote_object *object)
{
	struct removal_record record;

	return read_record(key, object, &record) ? apply_record(engine, caller, &record) : 0;
}

/* One listing. Its callbacks are called without the lock. */
struct reading {
	struct engine *engine;
	const struct caller *caller;
	int64_t since; /* only the records that were uploaded from then on are applied */

	/* For removals_read(). */
	struct removal_record outer; /* the last one that no other was seen to cover */
	char outer_key[KEY_SIZE];    /* empty before the first */
	size_t kept;
	char *needless[REMOTE_REMOVE_MAX];
	size_t needless_count;
};

/* Waits. */
static int list_all(struct reading *reading, struct remote_listing listing)
{
	struct engine *engine = reading->engine;
	int err;

	if (reading->caller->no_remote_wait)
		return caller_postpone(reading->caller);
	listing.context = reading;
	caller_blocks(reading->caller);
	do {
		struct caller bounded = caller_until(reading->caller, clock_now() + REMOTE_TIMEOUT);
		struct remote_call call = {.cancel = &bounded.cancel};

		engine_unlock(engine);
		err = remote_list(engine->remote, &call, &listing);
		engine_lock(engine);
	} while (!err && listing.token);
	free(listing.token);
	return err;
}

/* Called without the lock. */
static void delete_needless(struct reading *reading)
{
	struct caller bounded = caller_until(reading->caller, clock_now() + REMOTE_TIMEOUT);
	struct remote_call call = {.cancel = &bounded.cancel};
	int outcomes[REMOTE_REMOVE_MAX];

	if (reading->needless_count &&
	    remote_remove(reading->engine->remote, &call, (const char *const *)reading->needless,
	                  reading->needless_count, outcomes))
		log_debug("old records of removals are left for the next listing to delete");
	while (reading->needless_count)
		free(reading->needless[--reading->needless_count]);
}

static void note_needless(struct reading *reading, const char *key)
{
	char *copy = reading->engine->read_only ? NULL : strdup(key);

	if (copy)
		reading->needless[reading->needless_count++] = copy;
	if (reading->needless_count == REMOTE_REMOVE_MAX)
		delete_needless(reading);
}

/*
 * Whether an earlier key of the listing covers the record. A bucket lists a directory's records
 * oldest first and, as a rule, before those below it, so one record is enough to remember.
 */
static bool is_covered(struct reading *reading, const char *key,
                       const struct removal_record *record)
{
	const struct removal_record *outer = &reading->outer;
	bool inside = reading->outer_key[0] && text_starts_with(record->prefix, outer->prefix);

	if (inside && record->time <= outer->time)
		return true;
	if (inside && strcmp(record->prefix, outer->prefix) != 0)
		return false;
	if (inside)
		note_needless(reading, reading->outer_key);
	reading->outer = *record;
	text_copy(reading->outer_key, sizeof(reading->outer_key), key);
	return false;
}

static int take_record(void *context, const char *key, const struct remote_object *object)
{
	struct reading *reading = context;
	struct engine *engine = reading->engine;
	int64_t retention = reading->kept < MANY_RECORDS ? RETENTION : SHORT_RETENTION;
	struct removal_record record;

	if (!read_record(key, object, &record))
		return 0;
	bool covered = is_covered(reading, key, &record);

	if (covered || object->mtime < remote_clock(engine->remote) - retention)
		note_needless(reading, key);
	else
		reading->kept++;
	if (covered || object->mtime < reading->since)
		return 0;
	engine_lock(engine);
	return unlock_and_return(engine, apply_record(engine, reading->caller, &record));
}

int removals_read(struct engine *engine, const struct caller *caller)
{
	struct reading reading = {.engine = engine,
	                          .caller = caller,
	                          .since = engine->index->removals_read_at - SETTLING};
	int64_t began = engine->index->complete ? remote_clock(engine->remote) : 0;
	int err = list_all(
	        &reading, (struct remote_listing){.prefix = REMOVALS_PREFIX, .visit = take_record});

	if (!err)
		engine->index->removals_read_at = began;
	engine_unlock(engine);
	delete_needless(&reading);
	engine_lock(engine);
	return unless_denied(REMOVALS_PREFIX, err);
}

static int apply_if_recent(void *context, const char *key, const struct remote_object *object)
{
	struct reading *reading = context;

	if (!read_record(key, object, &reading->outer) || object->mtime < reading->since)
		return 0;
	reading->kept++;
	engine_lock(reading->engine);
	return unlock_and_return(reading->engine,
	                         apply_record(reading->engine, reading->caller, &reading->outer));
}

/*
 * Applies the recent records of the directory with this prefix, or else those of the nearest one
 * above it that has any. Sets *found if there are some. Waits.
 */
static int apply_covering_records(struct reading *reading, const char *dir, bool *found)
{
	char prefix[KEY_SIZE];
	size_t length = strlen(dir);
	int err = 0;

	for (; !err && length && !reading->kept; length--)
		if (dir[length - 1] == '/' &&
		    text_format(prefix, sizeof(prefix), REMOVALS_PREFIX "%.*s", (int)length, dir) &&
		    strlen(prefix) < remote_key_room(reading->engine->remote))
			err = list_all(reading, (struct remote_listing){.prefix = prefix,
			                                                .shallow = true,
			                                                .visit = apply_if_recent});
	*found = reading->kept;
	return err;
}

static int find_file(void *context, const char *key, const struct remote_object *object)
{
	(void)context, (void)object;
	return text_ends_with(key, "/") ? 0 : FOUND;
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
	struct reading reading = {.engine = engine,
	                          .caller = caller,
	                          .since = dir->row.object_mtime - DATE_TOLERANCE};
	char path[KEY_SIZE], prefix[KEY_SIZE];
	bool removed = false;

	if (engine->read_only || !dir->row.children || node_path(dir, path, sizeof(path)) ||
	    key_for(path, KEY_MARKER, prefix))
		return 0;
	int err = tree_walk(engine, caller, node_hold(dir), find_unsent, &removed);

	/* With no record of a removal, somebody has taken the settings out on purpose. */
	if (!err)
		err = apply_covering_records(&reading, prefix, &removed);
	if (!err && removed)
		err = tree_walk(engine, caller, dir, find_unsent, &removed);
	if (!err && removed && dir->class != CLASS_CACHE)
		err = list_all(&reading,
		               (struct remote_listing){.prefix = prefix, .visit = find_file});
	node_release(dir);
	return err == FOUND ? 1 : err;
}
