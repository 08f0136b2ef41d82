/* Listing the bucket: applying the keys that a listing shows, and the absence of the rest (X4). */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/index/rename_record.h"
#include "cache/node/commit.h"
#include "cache/node/extension.h"
#include "cache/node/walk.h"
#include "util/text.h"

#define SWEEP_BATCH 256
/* A listing commits after a page once this many nodes have changed, so that they can be freed. */
#define COMMIT_BATCH 512
#define BLOOM_HASHES 5
#define BLOOM_BITS_PER_KEY 48
#define MIN_BLOOM_BITS (1 << 20)
#define MAX_BLOOM_BITS (1 << 28)

/*
 * A pass remembers the keys that it saw, and the paths that it could not read, in a Bloom filter
 * whose seed differs each time. A false positive only puts a deletion off until the next pass.
 */
struct pass {
	struct list link;
	struct engine *engine;
	const struct caller *caller;
	const char *prefix;
	uint64_t *seen; /* the filter; NULL for list_prefix(), which has no sweep */
	uint64_t mask, seed;
	int64_t page_asked_at; /* the `seen_at` of the keys on the current page */
	uint64_t ticket;       /* for arrivals_screen(); 0 until that page has arrived */
	bool met_unreadable;
	bool exact, shallow; /* see run_exact_pass() */
	bool reached_end;

	/* The sweep's current batch. */
	char after[KEY_SIZE]; /* the last key that it has visited */
	char *unseen[SWEEP_BATCH];
	size_t visited, unseen_count;
};

/* Returns whether the filter has the key already, and with `add`, adds it. */
static bool bloom(struct pass *pass, const char *key, bool add)
{
	uint64_t hash = name_hash(pass->seed, key), step = hash >> 32 | 1;
	bool present = true;

	for (int i = 0; i < BLOOM_HASHES; i++, hash += step) {
		uint64_t *word = &pass->seen[(hash & pass->mask) / 64],
		         bit = (uint64_t)1 << hash % 64;

		present &= (*word & bit) != 0;
		*word |= add ? bit : 0;
	}
	return present;
}

void passes_note_key(struct engine *engine, const char *key)
{
	list_each (link, &engine->index->passes) {
		struct pass *pass = CONTAINER_OF(link, struct pass, link);

		/* By X2, the sweep of an exact pass then asks the remote about the key. */
		if (!pass->exact)
			bloom(pass, key, true);
		else if (text_starts_with(key, pass->prefix) && !bloom(pass, key, false))
			history_note(engine->index->history, key_hash(key), clock_now());
	}
}

/* The same for everything under a directory, which is entered as `DIR//`: no path has that form. */
static bool bloom_subtree(struct pass *pass, const char *dir, size_t length, bool add)
{
	char name[KEY_SIZE + 2];

	return text_format(name, sizeof(name), "%.*s//", (int)length, dir) &&
	       bloom(pass, name, add);
}

/* A callback of the listing, called without the lock. Keeps the sweep away from the path. */
static void note_unreadable(void *context, const char *path)
{
	struct pass *pass = context;
	bool is_directory = text_ends_with(path, "/");

	if (!pass->seen)
		return;
	engine_lock(pass->engine);
	pass->met_unreadable = true;
	bloom_subtree(pass, path, strlen(path) - is_directory, true);
	if (!is_directory)
		bloom(pass, path, true);
	engine_unlock(pass->engine);
}

/* Whether the listing would have shown the key, and did not. */
static bool is_missing(struct pass *pass, const char *key)
{
	for (const char *slash = strchr(key, '/'); pass->met_unreadable && slash;
	     slash = strchr(slash + 1, '/'))
		if (bloom_subtree(pass, key, (size_t)(slash - key), false))
			return false;
	return !bloom(pass, key, false);
}

/* Whether the key is under a common prefix that a shallow listing showed, which `out` gets. */
static bool is_behind_prefix(struct pass *pass, const char *key, char out[KEY_SIZE])
{
	const char *slash = pass->shallow ? strchr(key + strlen(pass->prefix), '/') : NULL;

	if (slash)
		text_copy_part(out, KEY_SIZE, key, (size_t)(slash - key) + 1);
	return slash && bloom(pass, out, false);
}

/* Keys under RESERVED_NAME count only for a pass that asks for them. */
static bool is_in_scope(const struct pass *pass, const char *key)
{
	return text_starts_with(pass->prefix, RESERVED_NAME "/") ||
	       !text_starts_with(key, RESERVED_NAME "/");
}

int unless_denied(const char *key, int err)
{
	if (err != -EACCES)
		return err;
	log_warn("may not read %s in the remote, so what is known of it stays as it is", key);
	return 0;
}

/* A callback of the listing, called without the lock. A NULL object is a common prefix. */
static int apply_listed_key(void *context, const char *key, const struct remote_object *object)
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
		bloom(pass, key, true);
	if (!pass->ticket)
		pass->ticket = arrivals_ticket(engine);
	err = arrivals_screen(engine, pass->caller, key, pass->ticket);
	if (err || index_is_stale_marker(engine, key, pass->page_asked_at))
		return unlock_and_return(engine, err);
	if (object)
		err = index_apply(engine, pass->caller, key, object, pass->page_asked_at);
	else if (!key_parse(key, path, &kind) && !arrivals_hide(engine, key) &&
	         node_with_key(engine, key, &holder))
		err = index_imply_dir(engine, path, &dir);
	if (pass->seen && !pass->prefix[0] && !engine->index->complete)
		text_copy(engine->index->listed_to, sizeof(engine->index->listed_to), key);
	return unlock_and_return(engine, err == -EEXIST ? 0 : unless_denied(key, err));
}

struct caller for_next_request(const struct engine *engine, const struct caller *caller,
                               int64_t answered_at)
{
	if (caller->cancel.gone == engine->background.cancel.gone)
		return *caller;
	return caller_until(caller, caller_waiting_since(caller, answered_at) + REMOTE_TIMEOUT);
}

/* A listing may take any time, as long as its pages keep coming. Waits. */
static int list_pages(struct pass *pass, struct remote_listing *listing, struct problem *problem)
{
	struct engine *engine = pass->engine;
	const struct caller *caller = pass->caller;
	struct caller bounded = for_next_request(engine, caller, 0);
	struct remote_call call = {.cancel = &bounded.cancel};
	int err = caller->no_remote_wait ? caller_postpone(&bounded) : 0;

	if (err)
		return err;
	listing->prefix = pass->prefix;
	listing->visit = apply_listed_key;
	listing->unreadable = note_unreadable;
	listing->context = pass;
	caller_blocks(pass->caller);
	do {
		pass->page_asked_at = clock_now();
		pass->ticket = 0;
		engine_unlock(engine);
		err = remote_list(engine->remote, &call, listing);
		engine_lock(engine);
		if (err)
			problem_set(problem, err, "%s",
			            call.problem.text[0] ? call.problem.text : strerror(-err));
		else if (commit_status(engine)->dirty_count > COMMIT_BATCH &&
		         (err = commit(engine)))
			problem_set(problem, err, "cannot write the catalog: %s", strerror(-err));
		nodes_trim(engine);
		bounded = for_next_request(engine, caller, clock_now());
	} while (!err && listing->token && !listing->max_keys);
	pass->reached_end = !listing->token;
	free(listing->token);
	return err;
}

int list_prefix(struct engine *engine, const struct caller *caller, struct remote_listing listing)
{
	struct pass pass = {.engine = engine, .caller = caller, .prefix = listing.prefix};

	return list_pages(&pass, &listing, NULL);
}

/* Collects the catalog's keys that the listing missed. Returns 1 once they are past the prefix. */
static int note_unseen(struct pass *pass, const char *key)
{
	int order = strncmp(key, pass->prefix, strlen(pass->prefix));
	char shown[KEY_SIZE], extension[KEY_SIZE];

	if (order > 0)
		return 1;
	/* The next batch begins after every key with that prefix, as no key has the byte 0xff. */
	if (!order && is_behind_prefix(pass, key, shown)) {
		if (!text_format(pass->after, sizeof(pass->after), "%s\xff", shown))
			text_copy(pass->after, sizeof(pass->after), key);
		pass->visited = SWEEP_BATCH;
		return 1;
	}
	pass->visited++;
	text_copy(pass->after, sizeof(pass->after), key);
	if (order < 0 || !is_in_scope(pass, key))
		return 0;
	/* An extension has no key in the catalog, so it is looked for along with its settings. */
	if (!is_missing(pass, key)) {
		if (!extension_key(pass->engine, key, extension) || !is_missing(pass, extension))
			return 0;
		key = extension;
	}
	pass->unseen[pass->unseen_count] = strdup(key);
	return pass->unseen[pass->unseen_count++] ? 0 : -ENOMEM;
}

/* Called without the lock. */
static int visit_stored_key(void *context, uint64_t ino, uint32_t mode, const char *key)
{
	struct pass *pass = context;

	(void)ino, (void)mode;
	engine_lock(pass->engine);
	return unlock_and_return(pass->engine, note_unseen(pass, key));
}

/*
 * Reading a directory may skip a name that is being replaced meanwhile. So before a `keep` file
 * loses its local copy, a folder is asked about that key itself. Waits.
 */
static int apply_missing_key(const struct pass *pass, const char *key, int64_t began)
{
	struct engine *engine = pass->engine;
	struct node *holder;
	bool ask = remote_folder(remote_url(engine->remote)) &&
	           index_would_change(engine, key, NULL, &holder) > 0 &&
	           holder->class == CLASS_KEEP && holder->content.page_count;

	return unless_denied(key, ask ? index_fetch(engine, pass->caller, key)
	                              : index_apply(engine, pass->caller, key, NULL, began));
}

/* Applies the absence of each key under the prefix that the listing did not show. Waits. */
static int sweep(struct pass *pass, int64_t began)
{
	struct engine *engine = pass->engine;
	int err = commit(engine);

	/* Start from the prefix less its last character, so that its own marker is included. */
	text_copy(pass->after, max_u64(strlen(pass->prefix), 1), pass->prefix);
	for (bool more = true; !err && more;) {
		char after[KEY_SIZE];

		text_copy(after, sizeof(after), pass->after);
		pass->visited = pass->unseen_count = 0;
		err = rows_each_after(engine, 0, after, SWEEP_BATCH, visit_stored_key, pass);
		err = err > 0 ? 0 : err;
		more = pass->visited == SWEEP_BATCH;
		for (size_t i = 0; i < pass->unseen_count; i++) {
			/* The key may have been written while an earlier one was being applied. */
			if (!err && !bloom(pass, pass->unseen[i], false))
				err = apply_missing_key(pass, pass->unseen[i], began);
			free(pass->unseen[i]);
		}
		if (!err && more) {
			engine_yield(engine);
			err = caller_check(engine, pass->caller);
		}
	}
	return err;
}

/* A shallow listing makes directories that have no key here, which the sweep cannot remove. */
static int prune_unseen(void *context, struct node *node)
{
	struct pass *pass = context;
	char prefix[KEY_SIZE], shown[KEY_SIZE];

	if (!is_dir(node) || node->class != CLASS_KEEP || !dir_prefix(node, prefix) ||
	    !text_starts_with(prefix, pass->prefix) || is_behind_prefix(pass, prefix, shown))
		return TREE_SKIP;
	if (is_missing(pass, prefix))
		prune_implied_dirs(pass->engine, node);
	return 0;
}

/* Waits. */
static int run(struct engine *engine, const struct caller *caller, struct remote_listing listing,
               bool exact, struct problem *problem)
{
	int64_t began = clock_now();
	struct pass pass = {.engine = engine,
	                    .caller = caller,
	                    .prefix = listing.prefix,
	                    .seed = (uint64_t)began,
	                    .exact = exact,
	                    .shallow = listing.shallow};
	uint64_t bits = MIN_BLOOM_BITS;

	while (bits < BLOOM_BITS_PER_KEY * stored_totals(engine)->objects && bits < MAX_BLOOM_BITS)
		bits *= 2;
	pass.mask = bits - 1;
	pass.seen = calloc(bits / 64, sizeof(*pass.seen));
	if (!pass.seen)
		return problem_set(problem, -ENOMEM, "out of memory");
	list_append(&engine->index->passes, &pass.link);
	int err = list_pages(&pass, &listing, problem);

	if (!err && pass.reached_end && (err = sweep(&pass, began)))
		problem_set(problem, err, "cannot take in deletions: %s", strerror(-err));
	struct node *top = exact && pass.reached_end ? dir_with_prefix(engine, pass.prefix) : NULL;

	if (!err && top)
		err = tree_walk(engine, caller, top, prune_unseen, &pass);
	list_remove(&pass.link);
	free(pass.seen);
	return err;
}

int run_pass(struct engine *engine, const struct caller *caller, const char *prefix,
             struct problem *problem)
{
	return run(engine, caller, (struct remote_listing){.prefix = prefix}, false, problem);
}

int run_exact_pass(struct engine *engine, const struct caller *caller,
                   struct remote_listing listing)
{
	return run(engine, caller, listing, true, NULL);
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
	if (!err && (err = removals_read(engine, &engine->background)))
		problem_set(&problem, err, "cannot read the records of removals: %s",
		            strerror(-err));
	err = unless_denied(SETTINGS_PREFIX, err);
	/* The feed may have lost word of a rename. A new disk folder has nothing that it could
	 * move. */
	if (!err && stored_facts(engine)->indexed &&
	    (err = arrivals_check(engine, &engine->background, arrivals_ticket(engine))))
		problem_set(&problem, err, "cannot read the records of renames: %s",
		            strerror(-err));
	if (!err)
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
	/* By default, listing a large bucket takes about a twentieth of the time at most. */
	return clock_now() +
	       (int64_t)max_u64(DEFAULT_REFRESH, 20 * (uint64_t)(clock_now() - began));
}
