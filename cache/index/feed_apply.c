/* Weighing what the feed says: a change is believed, or else the remote is asked about it. */
#include "cache/index/private.h"

#include "cache/feed/feed.h"
#include "cache/index/history.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* The feed's entries are believed unless their key changed within this time. */
#define FEED_DISORDER (20 * SECOND)
#define MAX_QUESTIONS 1024

struct question {
	struct job job;
	char key[KEY_SIZE];
};

static void note_unanswered(struct engine *engine, int err)
{
	if (err && !engine->halting)
		timer_wake(engine, TIMER_INDEX, 5 * SECOND);
}

static void ask_in_background(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct question *question = CONTAINER_OF(job, struct question, job);

	if (!engine->halting)
		note_unanswered(engine, index_fetch(engine, &engine->background, question->key));
	engine->index->questions--;
	free(question);
}

/* The feed starts with changes from before this run, whose sequels the history has not seen. */
static bool may_predate_run(const struct engine *engine, const struct feed_change *change)
{
	int64_t age = clock_now() - engine->started_at;

	return change->object
	               ? remote_clock(engine->remote) - change->object->mtime > age - SECOND / 2
	               : age < FEED_DISORDER;
}

static int hear(struct engine *engine, const struct feed_change *change)
{
	struct index *index = engine->index;
	int64_t since = (int64_t)max_u64(excess((uint64_t)clock_now(), FEED_DISORDER) + 1,
	                                 (uint64_t)history_reach(index->history));
	bool contested = history_changed_since(index->history, key_hash(change->key), since) ||
	                 may_predate_run(engine, change);
	struct node *holder;
	int err = index_would_change(engine, change->key, change->object, &holder);

	/* A deletion may be stale too, and a `keep` file's local copy is worth a request. */
	contested |=
	        err > 0 && holder &&
	        (change->object || (holder->class == CLASS_KEEP && holder->content.page_count));
	if (err > 0 && !contested)
		err = index_apply(engine, &engine->background, change->key, change->object, since);
	/* Even old news means that what an answer on its way says may be older still. */
	index_mark_changed(engine, change->key);
	if (err <= 0)
		return err;
	struct question *question =
	        index->questions < MAX_QUESTIONS ? calloc(1, sizeof(*question)) : NULL;

	if (!question)
		return index_fetch(engine, &engine->background, change->key);
	text_copy(question->key, sizeof(question->key), change->key);
	question->job.run = ask_in_background;
	index->questions++;
	pool_add(engine, POOL_DOWNLOAD, &question->job, false);
	return 0;
}

static void deliver(void *context, const struct feed_change *changes, size_t count)
{
	struct engine *engine = context;

	for (size_t i = 0; i < count && !engine->halting; i++) {
		engine_lock(engine);
		note_unanswered(engine, engine->halting ? 0 : hear(engine, &changes[i]));
		engine_unlock(engine);
	}
}

static void relist(void *context)
{
	struct engine *engine = context;

	engine_lock(engine);
	timer_wake(engine, TIMER_INDEX, 0);
	engine_unlock(engine);
}

int index_start_feed(struct engine *engine)
{
	struct feed_config config = {
	        .remote = engine->remote,
	        .node = stored_facts(engine)->node_id,
	        .read_only = engine->read_only,
	        .deliver = deliver,
	        .gap = relist,
	        .context = engine,
	};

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
	if (engine->index->feed)
		feed_note(engine->index->feed, &(struct feed_change){key, object});
}

/* The feed is only a hint, so the changes are safe whether or not this works. */
void index_flush_feed(struct engine *engine, const struct caller *caller)
{
	struct caller bounded = caller_until(caller, clock_now() + 3 * SECOND);

	engine_unlock(engine);
	int err = feed_flush(engine->index->feed, &bounded.cancel);

	engine_lock(engine);
	if (err)
		log_debug("other nodes will learn of the latest changes later: %s", strerror(-err));
}
