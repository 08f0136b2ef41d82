/* Listing the bucket: whole and periodically, and in parts while the first pass is under way. */
#include "cache/index/private.h"

#include "cache/index/identity.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* For this long after the start, a lookup waits for the first pass rather than going without. */
#define HEAD_START SECOND
#define QUESTION_DEADLINE (5 * SECOND)
#define SWEEP_BATCH 256

/*
 * A pass remembers the keys that it saw, and the paths that it could not read, in a Bloom filter
 * whose seed differs each time. A false positive only puts a deletion off until the next pass.
 */
struct pass {
	struct list link;
	struct engine *engine;
	const struct caller *caller;
	const char *prefix;
	uint64_t *seen;
	uint64_t mask, seed;
	int64_t page_asked_at;
	bool met_unreadable;

	char after[KEY_SIZE]; /* the sweep's place */
	char *unseen[SWEEP_BATCH];
	size_t visited, unseen_count;
};

/* Returns whether the key was there already, and with `add`, puts it there. */
static bool filter(struct pass *pass, const char *key, bool add)
{
	uint64_t hash = name_hash(pass->seed, key), step = hash >> 32 | 1;
	bool present = true;

	for (int i = 0; i < 5; i++, hash += step) {
		uint64_t *word = &pass->seen[(hash & pass->mask) / 64],
		         bit = (uint64_t)1 << hash % 64;

		present &= (*word & bit) != 0;
		*word |= add ? bit : 0;
	}
	return present;
}

void passes_note_key(struct engine *engine, const char *key)
{
	list_each (link, &engine->index->passes)
		filter(CONTAINER_OF(link, struct pass, link), key, true);
}

/* No key has two slashes in a row, so this stands for everything under a directory. */
static bool filter_subtree(struct pass *pass, const char *dir, size_t length, bool add)
{
	char name[KEY_SIZE + 2];

	return text_format(name, sizeof(name), "%.*s//", (int)length, dir) &&
	       filter(pass, name, add);
}

static void take_unreadable(void *context, const char *path)
{
	struct pass *pass = context;
	bool is_directory = text_ends_with(path, "/");

	if (!pass->seen)
		return;
	engine_lock(pass->engine);
	pass->met_unreadable = true;
	filter_subtree(pass, path, strlen(path) - is_directory, true);
	if (!is_directory)
		filter(pass, path, true);
	engine_unlock(pass->engine);
}

/* Whether the listing would have shown the key, and did not. */
static bool is_missing(struct pass *pass, const char *key)
{
	for (const char *slash = strchr(key, '/'); pass->met_unreadable && slash;
	     slash = strchr(slash + 1, '/'))
		if (filter_subtree(pass, key, (size_t)(slash - key), false))
			return false;
	return !filter(pass, key, false);
}

static bool is_in_scope(const struct pass *pass, const char *key)
{
	return text_starts_with(pass->prefix, RESERVED_NAME "/") ||
	       !text_starts_with(key, RESERVED_NAME "/");
}

/* What this node may not read must not keep the rest from being taken in. */
static int unless_denied(const char *key, int err)
{
	if (err != -EACCES)
		return err;
	log_warn("may not read %s in the remote, so what is known of it stays as it is", key);
	return 0;
}

static int take_key(void *context, const char *key, const struct remote_object *object)
{
	struct pass *pass = context;
	struct engine *engine = pass->engine;
	char path[KEY_SIZE];
	enum key_kind kind;
	struct node *holder, *dir;
	int err = 0;

	if (!is_in_scope(pass, key))
		return 0;
	engine_lock(engine);
	if (pass->seen)
		filter(pass, key, true);
	if (index_is_stale_marker(engine, key, pass->page_asked_at))
		return unlock_and_return(engine, 0);
	if (object)
		err = index_apply(engine, pass->caller, key, object, pass->page_asked_at);
	else if (!key_parse(key, path, &kind) && node_with_key(engine, key, &holder))
		err = index_imply_dir(engine, path, &dir);
	return unlock_and_return(engine, err == -EEXIST ? 0 : unless_denied(key, err));
}

static int list_pages(struct pass *pass, struct remote_listing *listing, bool only_first,
                      struct problem *problem)
{
	struct engine *engine = pass->engine;
	struct remote_call call = {.cancel = &pass->caller->cancel};
	int err;

	listing->prefix = pass->prefix;
	listing->visit = take_key;
	listing->unreadable = take_unreadable;
	listing->context = pass;
	caller_blocks(pass->caller);
	do {
		pass->page_asked_at = clock_now();
		engine_unlock(engine);
		err = remote_list(engine->remote, &call, listing);
		engine_lock(engine);
		if (err)
			problem_set(problem, err, "%s",
			            call.problem.text[0] ? call.problem.text : strerror(-err));
		else if (commit_status(engine)->dirty_count > 512 && (err = commit(engine)))
			problem_set(problem, err, "cannot write the catalog: %s", strerror(-err));
		nodes_trim(engine);
	} while (!err && listing->token && !only_first);
	free(listing->token);
	return err;
}

static int note_unseen(void *context, uint64_t ino, uint32_t mode, const char *key)
{
	struct pass *pass = context;
	int order = strncmp(key, pass->prefix, strlen(pass->prefix));

	(void)ino, (void)mode;
	if (order > 0)
		return 1;
	pass->visited++;
	text_copy(pass->after, sizeof(pass->after), key);
	if (order < 0 || !is_in_scope(pass, key) || !is_missing(pass, key))
		return 0;
	pass->unseen[pass->unseen_count] = strdup(key);
	return pass->unseen[pass->unseen_count++] ? 0 : -ENOMEM;
}

/*
 * Reading a directory may skip a name that is being replaced meanwhile. So before a `keep` file
 * loses its local copy, a folder is asked about that key itself. Waits.
 */
static int take_absence(const struct pass *pass, const char *key, int64_t began)
{
	struct engine *engine = pass->engine;
	struct node *holder;
	bool ask = remote_folder(remote_url(engine->remote)) &&
	           index_would_change(engine, key, NULL, &holder) > 0 &&
	           holder->class == CLASS_KEEP && holder->content.page_count;

	return unless_denied(key, ask ? index_fetch(engine, pass->caller, key)
	                              : index_apply(engine, pass->caller, key, NULL, began));
}

/* Takes in the absence of each key under the prefix that a complete listing did not show. */
static int sweep(struct pass *pass, int64_t began)
{
	struct engine *engine = pass->engine;
	int err = commit(engine);

	/* One character short, so that the prefix's own marker comes after it. */
	text_copy(pass->after, max_u64(strlen(pass->prefix), 1), pass->prefix);
	for (bool more = true; !err && more;) {
		char after[KEY_SIZE];

		text_copy(after, sizeof(after), pass->after);
		pass->visited = pass->unseen_count = 0;
		err = catalog_each_after(engine->catalog, 0, after, SWEEP_BATCH, note_unseen, pass);
		err = err > 0 ? 0 : err;
		more = pass->visited == SWEEP_BATCH;
		for (size_t i = 0; i < pass->unseen_count; i++) {
			if (!err && !filter(pass, pass->unseen[i], false))
				err = take_absence(pass, pass->unseen[i], began);
			free(pass->unseen[i]);
		}
		if (!err && more) {
			engine_yield(engine);
			err = cancel_check(&pass->caller->cancel);
		}
	}
	return err;
}

static int run_pass(struct engine *engine, const struct caller *caller, const char *prefix,
                    struct problem *problem)
{
	int64_t began = clock_now();
	struct pass pass = {
	        .engine = engine, .caller = caller, .prefix = prefix, .seed = (uint64_t)began};
	struct remote_listing listing = {0};
	uint64_t bits = 1 << 20;

	while (bits < 48 * stored_totals(engine)->objects && bits < 1 << 28)
		bits *= 2;
	pass.mask = bits - 1;
	pass.seen = calloc(bits / 64, sizeof(*pass.seen));
	if (!pass.seen)
		return problem_set(problem, -ENOMEM, "out of memory");
	list_append(&engine->index->passes, &pass.link);
	int err = list_pages(&pass, &listing, false, problem);

	if (!err && (err = sweep(&pass, began)))
		problem_set(problem, err, "cannot take in deletions: %s", strerror(-err));
	list_remove(&pass.link);
	free(pass.seen);
	return err;
}

int64_t index_run(struct engine *engine)
{
	struct index *index = engine->index;
	struct problem problem;
	int64_t began = clock_now();
	bool accepting = identity_look_for_acceptance(engine);
	/* Settings first, so that files arrive in their class. */
	int err = run_pass(engine, &engine->background, SETTINGS_PREFIX, &problem);

	index->settings_known |= !err;
	pthread_cond_broadcast(&engine->remote_changed);
	if (!unless_denied(SETTINGS_PREFIX, err))
		err = run_pass(engine, &engine->background, "", &problem);
	index->last_error = err;
	index->complete |= !err;
	pthread_cond_broadcast(&engine->remote_changed);
	if (err) {
		if (!engine->halting)
			log_warn("cannot list the bucket: %s", problem.text);
		return clock_now() + (int64_t)max_u64(index->complete ? 5 * SECOND : SECOND,
		                                      (uint64_t)(clock_now() - began));
	}
	engine->counters.listings++;
	if (accepting)
		identity_end_accepting(engine);
	if (!stored_facts(engine)->indexed) {
		stored_facts(engine)->indexed = true;
		facts_changed(engine);
	}
	if (engine->refresh)
		return clock_now() + engine->refresh;
	return clock_now() +
	       (int64_t)max_u64(DEFAULT_REFRESH, 20 * (uint64_t)(clock_now() - began));
}

bool index_is_complete(const struct engine *engine)
{
	return engine->index->complete;
}

static int await_first_pass(struct engine *engine, const struct caller *caller, const bool *done,
                            int64_t until)
{
	int err = 0;

	while (!err && !*done && !engine->index->last_error && clock_now() < until &&
	       !remote_failing(engine->remote))
		err = engine_wait(engine, &engine->remote_changed, caller);
	return err;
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

static bool is_listed(const struct engine *engine, const struct node *dir)
{
	return engine->index->complete || dir->state & NODE_LISTED || dir->class == CLASS_LOCAL;
}

static int dir_prefix(const struct node *dir, const char *name, char prefix[KEY_SIZE])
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

static int ask_for_settings(struct engine *engine, const struct caller *caller, const char *path)
{
	char key[KEY_SIZE];

	if (engine->index->settings_known || key_for(path, KEY_SETTINGS, key) ||
	    strlen(key) > remote_key_room(engine->remote))
		return 0;
	return index_fetch(engine, caller, key);
}

int index_ensure_settings(struct engine *engine, const struct caller *caller, struct node *dir)
{
	struct caller bounded = caller_until(caller, clock_now() + QUESTION_DEADLINE);
	char path[KEY_SIZE];

	if (!engine->remote || remote_failing(engine->remote) || node_path(dir, path, sizeof(path)))
		return 0;
	/* If the remote cannot say, the last writer wins. */
	return ask_for_settings(engine, &bounded, path) == -EINTR ? -EINTR : 0;
}

/* The name may be a file, a directory or a symlink, and each has a key of its own. */
static int ask_about(struct engine *engine, const struct caller *caller, struct node *dir,
                     const char *name)
{
	char path[KEY_SIZE], key[KEY_SIZE];
	struct pass pass = {.engine = engine, .caller = caller, .prefix = key};
	struct remote_listing listing = {.max_keys = 1};
	struct node *found = NULL;
	int err = 0;

	if (key_check_name(engine, dir, name, S_IFREG, 0) || dir_prefix(dir, name, path))
		return 0;
	for (enum key_kind kind = KEY_FILE;
	     !err && !found && kind <= KEY_MARKER && !engine->index->complete; kind++) {
		if (key_for(path, kind, key) || strlen(key) > remote_key_room(engine->remote))
			continue;
		err = kind == KEY_MARKER ? list_pages(&pass, &listing, true, NULL)
		                         : index_fetch(engine, caller, key);
		if (!err)
			err = node_child_if_any(engine, dir, name, &found);
	}
	return err || (found && !is_dir(found)) ? err : ask_for_settings(engine, caller, path);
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

	if (err || cache || is_listed(engine, dir) || remote_failing(engine->remote))
		return err;
	struct caller bounded = caller_until(caller, clock_now() + QUESTION_DEADLINE);

	/* Every create begins with a lookup, so failing here would stop all local work. */
	err = ask_about(engine, &bounded, dir, name);
	if (err && err != -EINTR)
		log_warn("the remote does not say whether it has %s, so that is taken to be absent",
		         name);
	return err == -EINTR ? err : 0;
}

/* An empty directory that has settings has no other key, so only this listing shows it. */
static int list_settings(struct engine *engine, const struct caller *caller, const char *dir)
{
	char prefix[KEY_SIZE];
	struct pass pass = {.engine = engine, .caller = caller, .prefix = prefix};

	if (engine->index->settings_known || !settings_prefix(engine, dir, prefix))
		return 0;
	return list_pages(&pass, &(struct remote_listing){0}, false, NULL);
}

int index_ensure_listed(struct engine *engine, const struct caller *caller, struct node *dir,
                        bool deep)
{
	char prefix[KEY_SIZE];
	struct pass pass = {.engine = engine, .caller = caller, .prefix = prefix};
	struct remote_listing listing = {.shallow = !deep};
	int err = is_listed(engine, dir)
	                  ? 0
	                  : await_first_pass(engine, caller, &engine->index->complete,
	                                     engine->started_at + HEAD_START);

	if (err || engine->index->complete || (!deep && is_listed(engine, dir)) ||
	    dir->class == CLASS_LOCAL || dir_prefix(dir, "", prefix))
		return err;
	/* With the remote down, the last run's index is as good as any is between two listings. */
	if (stored_facts(engine)->indexed && remote_failing(engine->remote))
		return 0;
	err = list_settings(engine, caller, prefix);
	if (!err)
		err = list_pages(&pass, &listing, false, NULL);
	if (!err)
		dir->state |= NODE_LISTED;
	return err && err != -EINTR && stored_facts(engine)->indexed ? 0 : err;
}

int index_refresh(struct engine *engine, const struct caller *caller, struct node *node,
                  struct problem *problem)
{
	char path[KEY_SIZE], prefix[KEY_SIZE];

	if (!is_dir(node)) {
		int err = key_of(engine, node, path) ? 0 : index_fetch(engine, caller, path);

		return err ? problem_set(problem, err, "the remote does not answer: %s",
		                         strerror(-err))
		           : 0;
	}
	if (dir_prefix(node, "", path))
		return 0;
	int err = settings_prefix(engine, path, prefix) ? run_pass(engine, caller, prefix, problem)
	                                                : 0;

	return unless_denied(prefix, err) ? err : run_pass(engine, caller, path, problem);
}
