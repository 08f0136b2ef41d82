/*
 * Asking the remote about just what a caller needs: before the first pass ends, or for a refresh.
 */
#include "cache/index/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* For this long after the start, callers wait for the first pass, which may spare them requests. */
#define HEAD_START SECOND
/* A caller that can do without the remote's answer waits this long for it. */
#define REQUEST_TIMEOUT (5 * SECOND)
#define FEED_DELAY (5 * SECOND)

/* Waits until `done` is set, unless the pass or the remote fails, or the time `until` comes. */
static int await_first_pass(struct engine *engine, const struct caller *caller, const bool *done,
                            int64_t until)
{
	int err = 0;

	while (!err && !*done && !engine->index->last_error && !remote_failing(engine->remote))
		err = engine_wait_for_remote(engine, &engine->remote_changed, caller, until);
	return err == -ETIME ? 0 : err;
}

static struct caller for_one_request(const struct caller *caller)
{
	return caller_until(caller, caller_waiting_since(caller, 0) + REQUEST_TIMEOUT);
}

void index_await_settings(struct engine *engine)
{
	struct caller bounded = caller_until(&engine->background, clock_now() + HEAD_START);

	if (await_first_pass(engine, &engine->background, &engine->index->settings_known,
	                     bounded.cancel.deadline))
		log_debug("stopped before the settings arrived");
	/* What is written from now on should find the disk folder tied to its remote. */
	identity_await_object(engine, &bounded);
}

bool index_knows_settings(const struct engine *engine)
{
	assert_locked(engine);
	return engine->index->settings_known || engine->index->complete ||
	       (stored_facts(engine)->indexed && remote_failing(engine->remote));
}

static bool is_listed(const struct engine *engine, const struct node *dir)
{
	return engine->index->complete || dir->state & NODE_LISTED || dir->class == CLASS_LOCAL;
}

/* The path of a name in the directory. With an empty name, that is the prefix of its keys. */
static int path_under(const struct node *dir, const char *name, char prefix[KEY_SIZE])
{
	char path[KEY_SIZE];
	int err = node_path(dir, path, sizeof(path));

	if (err)
		return err;
	return text_format(prefix, KEY_SIZE, "%s%s%s", path, path[0] ? "/" : "", name)
	               ? 0
	               : -ENAMETOOLONG;
}

/* Where the settings of a directory and those below it are. False if no key can be that long. */
static bool settings_prefix(const struct engine *engine, const char *dir, char prefix[KEY_SIZE])
{
	return text_format(prefix, KEY_SIZE, SETTINGS_PREFIX "%s", dir) &&
	       strlen(prefix) <= remote_key_room(engine->remote);
}

/* Fetches the stored settings of one directory, unless a pass has listed them all. Waits. */
static int fetch_settings(struct engine *engine, const struct caller *caller, const char *path)
{
	char key[KEY_SIZE];

	if (engine->index->settings_known || key_for(path, KEY_SETTINGS, key) ||
	    strlen(key) > remote_key_room(engine->remote))
		return 0;
	return index_fetch(engine, caller, key);
}

int index_ensure_settings(struct engine *engine, const struct caller *caller, struct node *dir)
{
	struct caller bounded = for_one_request(caller);
	char path[KEY_SIZE];

	assert_locked(engine);
	if (!engine->remote || remote_failing(engine->remote) || node_path(dir, path, sizeof(path)))
		return 0;
	/* If the remote cannot say, the last writer wins. */
	return unless_remote_failed(fetch_settings(engine, &bounded, path));
}

/* Tries each key that the name could have: as a file, a symlink and a directory. Waits. */
static int fetch_name(struct engine *engine, const struct caller *caller, struct node *dir,
                      const char *name)
{
	char path[KEY_SIZE], key[KEY_SIZE];
	struct remote_listing listing = {.prefix = key, .max_keys = 1};
	struct node *found = NULL;
	int err = 0;

	if (key_check_name(engine, dir, name, S_IFREG, 0) || path_under(dir, name, path))
		return 0;
	for (enum key_kind kind = KEY_FILE;
	     !err && !found && kind <= KEY_MARKER && !engine->index->complete; kind++) {
		if (key_for(path, kind, key) || strlen(key) > remote_key_room(engine->remote))
			continue;
		err = kind == KEY_MARKER ? list_prefix(engine, caller, listing)
		                         : index_fetch(engine, caller, key);
		if (!err)
			err = node_child_if_any(engine, dir, name, &found);
	}
	return err || (found && !is_dir(found)) ? err : fetch_settings(engine, caller, path);
}

int index_ensure_name(struct engine *engine, const struct caller *caller, struct node *dir,
                      const char *name)
{
	bool cache = dir->class == CLASS_CACHE;
	int err = is_listed(engine, dir)
	                  ? 0
	                  : await_first_pass(engine, caller, &engine->index->complete,
	                                     engine->started_at +
	                                             (cache ? HEAD_START : HEAD_START / 4));

	assert_locked(engine);
	if (!err && !cache)
		err = unless_remote_failed(arrivals_await(engine, caller, dir));
	/* A miss in a `cache` directory is harmless, so it is not worth a request. */
	if (err || cache || is_listed(engine, dir) || remote_failing(engine->remote))
		return err;
	struct caller bounded = for_one_request(caller);

	/* Every create begins with a lookup, so failing here would stop all local work. */
	err = fetch_name(engine, &bounded, dir, name);
	if (err && !unless_remote_failed(err))
		log_warn("the remote does not say whether it has %s, so that is taken to be absent",
		         name);
	return unless_remote_failed(err);
}

/* An empty directory that has settings has no other key, so only this listing shows it. Waits. */
static int list_settings(struct engine *engine, const struct caller *caller, const char *dir)
{
	char prefix[KEY_SIZE];

	if (engine->index->settings_known || !settings_prefix(engine, dir, prefix))
		return 0;
	return list_prefix(engine, caller, (struct remote_listing){.prefix = prefix});
}

int index_ensure_listed(struct engine *engine, const struct caller *caller, struct node *dir,
                        bool deep)
{
	char prefix[KEY_SIZE];
	struct remote_listing listing = {.prefix = prefix, .shallow = !deep};
	int err = is_listed(engine, dir)
	                  ? 0
	                  : await_first_pass(engine, caller, &engine->index->complete,
	                                     engine->started_at + HEAD_START);

	assert_locked(engine);
	if (!err)
		err = arrivals_await(engine, caller, dir);
	if (err || engine->index->complete || (!deep && is_listed(engine, dir)) ||
	    dir->class == CLASS_LOCAL || path_under(dir, "", prefix))
		return err;
	/* With the remote down, the last run's index is as good as any is between two listings. */
	if (stored_facts(engine)->indexed && remote_failing(engine->remote))
		return 0;
	err = list_settings(engine, caller, prefix);
	if (!err)
		err = list_prefix(engine, caller, listing);
	if (!err)
		err = arrivals_await(engine, caller, dir);
	if (!err)
		dir->state |= NODE_LISTED;
	return stored_facts(engine)->indexed ? unless_remote_failed(err) : err;
}

int refresh_prefix(struct engine *engine, const struct caller *caller, const char *prefix,
                   struct problem *problem)
{
	char settings[KEY_SIZE];
	int err = settings_prefix(engine, prefix, settings)
	                  ? run_pass(engine, caller, settings, problem)
	                  : 0;

	return unless_denied(settings, err) ? err : run_pass(engine, caller, prefix, problem);
}

int index_refresh(struct engine *engine, const struct caller *caller, struct node *node,
                  struct problem *problem)
{
	char path[KEY_SIZE];

	assert_locked(engine);
	if (!is_dir(node)) {
		struct caller bounded =
		        caller_until(caller, caller_waiting_since(caller, 0) + REMOTE_TIMEOUT);
		int err = key_of(engine, node, path) ? 0 : index_fetch(engine, &bounded, path);

		return err ? problem_set(problem, err, "the remote does not answer: %s",
		                         strerror(-err))
		           : 0;
	}
	return path_under(node, "", path) ? 0 : refresh_prefix(engine, caller, path, problem);
}

int index_list_for_rename(struct engine *engine, const struct caller *caller, const char *prefix,
                          int64_t *listed_at)
{
	struct caller bounded = for_one_request(caller);
	int64_t began = clock_wall();
	int err =
	        remote_failing(engine->remote) || cancel_check(&bounded.cancel)
	                ? -EAGAIN
	                : list_prefix(engine, &bounded, (struct remote_listing){.prefix = prefix});

	/* Without the listing, this mount knows what the feed has had the time to bring. */
	*listed_at = err ? began - FEED_DELAY : began;
	return unless_remote_failed(err);
}
