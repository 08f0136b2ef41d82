/* Taking in a directory's extension (node/extension.h). */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/node/extension.h"
#include "cache/node/settings.h"

/* The directory that holds this key of settings, unless it has changes of its own (X1). Waits. */
static struct node *follower_of(struct engine *engine, const char *settings_key)
{
	struct node *dir;

	return !node_with_key(engine, settings_key, &dir) && is_linked(dir) && is_dir(dir) &&
	                       is_synced(dir) && !(dir->state & NODE_SENDING) &&
	                       !(dir->row.flags & ROW_MOVED)
	               ? dir
	               : NULL;
}

static int apply_extension(struct engine *engine, struct node *dir, const char *text,
                           const struct remote_object *object)
{
	int err = extension_store(engine, dir, text, object);

	if (!err)
		err = dir_load_settings(engine, dir);
	dir_needs_walk(engine, dir);
	return err;
}

int extension_fetch(struct engine *engine, const struct caller *caller, const char *settings_key)
{
	const struct caller bounded = for_next_request(engine, caller, clock_now());
	struct remote_call call = {.cancel = &bounded.cancel};
	char key[KEY_SIZE], *text = NULL;
	struct remote_object object;
	int64_t asked_at = clock_now();

	if (!extension_key(engine, settings_key, key) || !follower_of(engine, settings_key))
		return 0;
	if (caller->no_remote_wait)
		return caller_postpone(caller);
	caller_blocks(caller);
	engine_unlock(engine);
	int err = remote_get_bytes(engine->remote, &call, key, SETTINGS_OBJECT_MAX, &text, &object);

	engine_lock(engine);
	if (err == -EFBIG)
		log_warn("%s is too large to be settings, and is ignored", key);
	if (err && err != -ENOENT)
		return err == -EFBIG ? 0 : unless_denied(key, err);
	const struct remote_object *found = err ? NULL : &object;
	struct node *dir = follower_of(engine, settings_key);
	bool differs = dir && !extension_matches(dir, found);

	/* The answer may be older than what has been written or applied meanwhile (X2). */
	if (differs && history_changed_since(engine->index->history, key_hash(key), asked_at)) {
		timer_wake(engine, TIMER_INDEX, SECOND);
		differs = false;
	}
	if (differs)
		index_mark_changed(engine, key);
	err = differs ? apply_extension(engine, dir, found ? text : NULL, found) : 0;
	free(text);
	return err;
}

int extension_observe(struct engine *engine, const struct caller *caller, const char *settings_key,
                      const struct remote_object *object)
{
	const struct node *dir = follower_of(engine, settings_key);

	return dir && !extension_matches(dir, object)
	               ? extension_fetch(engine, caller, settings_key)
	               : 0;
}
