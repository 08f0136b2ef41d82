/* The index's use of the feed: applying other mounts' changes, and publishing this mount's. */
#include "cache/index/private.h"

#include "cache/feed/feed.h"
#include "cache/index/history.h"
#include "cache/index/rename_record.h"
#include "cache/node/commit.h"
#include "cache/node/extension.h"
#include "util/text.h"

/* Changes may arrive out of order (F1), so one whose key changed within this time is rechecked. */
#define REORDER_WINDOW (20 * SECOND)
/* With this many queued, the feed's thread makes the request itself, which slows it down. */
#define MAX_RECHECKS 1024
/* How far remote_clock() may be from the clock that dates the objects. */
#define CLOCK_ERROR (2 * SECOND)

/* A job that asks the remote about a key, instead of believing the feed. */
struct recheck {
	struct job job;
	char key[KEY_SIZE];
};

/* A change that could not be applied is left to a listing, which is brought forward. */
static void relist_on_error(struct engine *engine, int err)
{
	if (err && !engine->halting)
		timer_wake(engine, TIMER_INDEX, 5 * SECOND);
}

/* Waits. */
static void run_recheck(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct recheck *recheck = CONTAINER_OF(job, struct recheck, job);

	if (!engine->halting)
		relist_on_error(engine, index_fetch(engine, &engine->background, recheck->key));
	engine->index->rechecks--;
	free(recheck);
}

/*
 * The feed starts with changes from before this run. The history cannot tell whether later ones
 * have superseded them. A deletion has no date, so it is judged by the age of the run.
 */
static bool may_predate_run(const struct engine *engine, const struct feed_change *change)
{
	int64_t age = clock_now() - engine->started_at;

	return change->object
	               ? remote_clock(engine->remote) - change->object->mtime > age - SECOND / 2
	               : age < REORDER_WINDOW;
}

/*
 * Settings replace a directory's marker. If they still await their recheck when the marker's
 * deletion comes, they are fetched first, or an empty directory would vanish meanwhile. Waits.
 */
static int fetch_new_settings(struct engine *engine, const struct feed_change *change,
                              int64_t since)
{
	char path[KEY_SIZE], key[KEY_SIZE];
	enum key_kind kind;

	if (change->object || !engine->index->rechecks || key_parse(change->key, path, &kind) ||
	    kind != KEY_MARKER)
		return 0;
	if (key_for(path, KEY_SETTINGS, key) ||
	    !history_changed_since(engine->index->history, key_hash(key), since))
		return 0;
	return index_fetch(engine, &engine->background, key);
}

/* Applies a change from the feed, or has it rechecked if it may be stale. Waits. */
static int apply_change(struct engine *engine, const struct feed_change *change)
{
	struct index *index = engine->index;
	int64_t since = (int64_t)max_u64(excess((uint64_t)clock_now(), REORDER_WINDOW) + 1,
	                                 (uint64_t)history_reach(index->history));

	relist_on_error(engine, fetch_new_settings(engine, change, since));
	bool suspect = history_changed_since(index->history, key_hash(change->key), since) ||
	               may_predate_run(engine, change);
	char settings_key[KEY_SIZE];
	struct node *holder;

	if (text_starts_with(change->key, REMOVALS_PREFIX))
		return removal_apply(engine, &engine->background, change->key, change->object);
	if (extension_base_key(change->key, settings_key))
		return extension_observe(engine, &engine->background, settings_key, change->object);
	int err = index_would_change(engine, change->key, change->object, &holder);

	if (!err)
		attributes_note_same_object(engine, holder, change->object, 0);
	/*
	 * Replacing a known object, or dropping a `keep` file's local copy, is always worth a
	 * request.
	 */
	suspect |= err > 0 && holder &&
	           (change->object || (holder->class == CLASS_KEEP && holder->content.page_count));
	if (err > 0 && !suspect)
		err = index_apply(engine, &engine->background, change->key, change->object, since);
	/* Mark the key even if the change was known: a HEAD or LIST in flight may predate it. */
	if (err <= 0) {
		index_mark_changed(engine, change->key);
		return err;
	}
	/* A pass that ends before the recheck must not take the key for seen. */
	history_note(index->history, key_hash(change->key), clock_now());
	struct recheck *recheck =
	        index->rechecks < MAX_RECHECKS ? calloc(1, sizeof(*recheck)) : NULL;

	if (!recheck)
		return index_fetch(engine, &engine->background, change->key);
	text_copy(recheck->key, sizeof(recheck->key), change->key);
	recheck->job.run = run_recheck;
	index->rechecks++;
	pool_add(engine, POOL_DOWNLOAD, &recheck->job, false);
	return 0;
}

/* Learns of the renames that the change may be part of, and then applies it (X6). Waits. */
static int take_change(struct engine *engine, const struct feed_change *change, uint64_t ticket)
{
	if (text_starts_with(change->key, RENAMES_PREFIX))
		return arrivals_check(engine, &engine->background, ticket);
	/* The end of an open rename comes by the feed too, so a hidden key is not worth a check. */
	int err = change->object && !arrivals_hide(engine, change->key)
	                  ? arrivals_screen(engine, &engine->background, change->key, ticket)
	                  : 0;

	return err ? err : apply_change(engine, change);
}

/* This and the next two are the feed's callbacks, which it calls without the engine's lock. */
static void deliver(void *context, const struct feed_change *changes, size_t count)
{
	struct engine *engine = context;
	uint64_t ticket = 0;

	for (size_t i = 0; i < count && !engine->halting; i++) {
		engine_lock(engine);
		ticket = ticket ? ticket : arrivals_ticket(engine);
		relist_on_error(engine,
		                engine->halting ? 0 : take_change(engine, &changes[i], ticket));
		engine_unlock(engine);
	}
}

/*
 * A node that publishes under this disk folder's former id, after this run began, is the machine
 * that this one is an image of. Its writes and renames must not pass for this node's own.
 */
static void note_publisher(void *context, uint64_t node, int64_t date)
{
	struct engine *engine = context;

	engine_lock(engine);
	if (node == engine->former_node_id &&
	    date > remote_clock(engine->remote) - (clock_now() - engine->started_at) + CLOCK_ERROR)
		engine->former_node_id = 0;
	engine_unlock(engine);
}

static void relist(void *context)
{
	struct engine *engine = context;

	engine_lock(engine);
	timer_wake(engine, TIMER_INDEX, 0);
	engine_unlock(engine);
}

void index_take_changes(struct engine *engine, uint64_t node, int64_t date,
                        const struct feed_change *changes, size_t count)
{
	note_publisher(engine, node, date);
	deliver(engine, changes, count);
}

int index_start_feed(struct engine *engine, const struct feed_relay *relay)
{
	struct feed_config config = {
	        .remote = engine->remote,
	        .node = stored_facts(engine)->node_id,
	        .read_only = engine->read_only,
	        .deliver = deliver,
	        .heard = note_publisher,
	        .gap = relist,
	        .context = engine,
	        .relay = relay,
	};

	assert_locked(engine);
	return feed_start(&config, &engine->index->feed);
}

void index_stop_feed(struct engine *engine)
{
	struct feed *feed = engine->index->feed;

	engine->index->feed = NULL;
	engine_unlock(engine);
	if (feed)
		feed_stop(feed);
	engine_lock(engine);
}

void index_publish(struct engine *engine, const char *key, const struct remote_object *object)
{
	assert_locked(engine);
	/* The rename that hides the key from others may have been abandoned. */
	if (object && arrivals_hide(engine, key))
		timer_wake(engine, TIMER_ARRIVALS, 0);
	if (engine->index->feed)
		feed_note(engine->index->feed, &(struct feed_change){key, object});
}

/* The feed is only a hint (F1), so the changes are safe whether or not this works. */
void index_flush_feed(struct engine *engine, const struct caller *caller)
{
	struct caller bounded = caller_until(caller, clock_now() + 3 * SECOND);

	engine_unlock(engine);
	int err = feed_flush(engine->index->feed, &bounded.cancel);

	engine_lock(engine);
	if (err)
		log_debug("other nodes will learn of the latest changes later: %s", strerror(-err));
}
