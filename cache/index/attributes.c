/* Asking the remote for the attributes that a listing does not show (node/attributes.h). */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/walk.h"
#include "util/text.h"

/* How long a caller waits for an answer, and how long for a node that it can use without one. */
#define ASK_TIMEOUT (5 * SECOND)
#define BRIEF_TIMEOUT (500 * MILLISECOND)
/* Beyond this many questions, only those are asked for which somebody waits. */
#define MAX_QUESTIONS 256
/* How often a question is asked, if its key is written during each request. */
#define MAX_TRIES 4
#define MIN_WINDOW 8
#define MAX_WINDOW 128

/* A job that asks about one node, which it holds. */
struct question {
	struct job job;
	struct list link;
	struct node *node;
	int64_t awaited_at; /* when somebody first waited for it, or 0 */
	bool begun;
};

static bool is_checked(const struct node *node)
{
	return node->row.flags & ROW_ATTRIBUTES_CHECKED;
}

static void uncheck(struct engine *engine, struct node *node)
{
	node->row.flags &= ~ROW_ATTRIBUTES_CHECKED;
	node_changed(engine, node, CHANGED_ROW);
	node_invalidate(engine, node);
}

/* Whether a directory that has no key may have a marker that no listing has come to yet. */
static bool may_have_marker(struct engine *engine, const struct node *dir, char key[KEY_SIZE])
{
	char path[KEY_SIZE];

	/* An empty `cache` directory protects nothing, and its writers wait for nothing. */
	if (stored_facts(engine)->indexed || dir->class == CLASS_LOCAL ||
	    (dir->class == CLASS_CACHE && !dir->row.children) ||
	    node_path(dir, path, sizeof(path)) || key_for(path, KEY_MARKER, key) ||
	    strlen(key) > remote_key_room(engine->remote))
		return false;
	/* A bucket is listed in the order of its keys, and a folder in none. */
	return remote_folder(remote_url(engine->remote)) ||
	       strcmp(key, engine->index->listed_to) > 0;
}

/* Finds the key whose object would state the node's attributes. False if there is none. */
static bool key_to_ask(struct engine *engine, const struct node *node, char key[KEY_SIZE])
{
	if (!engine->remote || !node->parent || (node->class == CLASS_CACHE && !is_dir(node)))
		return false;
	if (node->row.key)
		return text_copy(key, KEY_SIZE, node->row.key);
	return is_dir(node) && may_have_marker(engine, node, key);
}

static bool needs_asking(struct engine *engine, const struct node *node)
{
	char key[KEY_SIZE];

	return !is_checked(node) && key_to_ask(engine, node, key);
}

/*
 * Records the object's date if it is later, and says so: that is the only sign of new attributes in
 * a listing. Most replies give only whole seconds.
 */
static bool note_date(struct engine *engine, struct node *node, const struct remote_object *object)
{
	if (object->mtime / SECOND <= node->row.object_mtime / SECOND)
		return false;
	node->row.object_mtime = object->mtime;
	node_changed(engine, node, CHANGED_ROW);
	return true;
}

static bool has_version(const struct node *node, const struct remote_object *object)
{
	return node->row.etag && !strcmp(node->row.etag, object->etag);
}

/*
 * Asks about the node once. If its key has another object or none, `follow` has that applied to the
 * tree. A node that is still there afterwards, as for its unsent changes, takes the attributes that
 * its key has now. -ERESTART if the key was written during the request. Waits.
 */
static int ask_once(struct engine *engine, struct node *node, bool follow, struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel,
	                           .check = REMOTE_CHECK_RECENT};
	struct remote_object object = {0};
	char key[KEY_SIZE], key_now[KEY_SIZE];
	int64_t asked_at = clock_now();

	if (!key_to_ask(engine, node, key))
		return 0;
	engine_unlock(engine);
	int err = remote_head(engine->remote, &call, key, &object);

	engine_lock(engine);
	*problem = call.problem;
	if (err && err != -ENOENT)
		return err;
	if (!key_to_ask(engine, node, key_now))
		return 0;
	if (strcmp(key, key_now) != 0 ||
	    history_changed_since(engine->index->history, key_hash(key), asked_at))
		return -ERESTART;
	if (err)
		object = (struct remote_object){0};
	bool unexpected = err ? node->row.key != NULL : !has_version(node, &object);

	if (!unexpected && !err)
		note_date(engine, node, &object);
	/* What a peer sends is then checked against the bucket's own word. */
	if (engine->fleet && !unexpected && is_file(node) && is_synced(node) &&
	    !node->row.checksum) {
		node->row.checksum = object.tags.checksum;
		node_changed(engine, node, CHANGED_ROW);
	}
	if (!unexpected || !follow) {
		attributes_adopt(engine, node, &object.tags);
		return 0;
	}
	err = index_fetch(engine, &engine->background, key);
	if (!err && is_linked(node) && !is_checked(node))
		attributes_adopt(engine, node, &object.tags);
	return err;
}

/* Waits. */
static int ask(struct engine *engine, struct node *node, bool follow, struct problem *problem)
{
	int err = -ERESTART;

	for (int tries = 0; err == -ERESTART && tries < MAX_TRIES; tries++)
		err = ask_once(engine, node, follow, problem);
	return err == -ERESTART ? -EAGAIN : err;
}

/* Waits. */
static void run_question(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct question *question = CONTAINER_OF(job, struct question, job);
	struct node *node = question->node;
	struct problem problem = {{0}};

	question->begun = true;
	int err = engine->halting || remote_failing(engine->remote)
	                  ? -EAGAIN
	                  : ask(engine, node, true, &problem);

	if (err && is_checked(node))
		uncheck(engine, node);
	if (err && problem.text[0] && !engine->halting)
		log_warn("cannot learn the mode and owner of %s: %s", node_display_path(node).text,
		         problem.text);
	list_remove(&question->link);
	engine->index->question_count--;
	free(question);
	node_release(node);
	pthread_cond_broadcast(&engine->remote_changed);
}

static struct question *question_about(struct engine *engine, const struct node *node)
{
	list_each (link, &engine->index->questions) {
		struct question *question = CONTAINER_OF(link, struct question, link);

		if (question->node == node)
			return question;
	}
	return NULL;
}

/* Has a worker ask about the node, unless one does already. NULL if none will. */
static struct question *question_start(struct engine *engine, struct node *node, bool awaited)
{
	struct index *index = engine->index;
	struct question *question = question_about(engine, node);

	if (!question) {
		if (!pool_is_started(engine, POOL_ATTRIBUTES) || engine->halting ||
		    (!awaited && index->question_count >= MAX_QUESTIONS) ||
		    !(question = calloc(1, sizeof(*question))))
			return NULL;
		question->job.run = run_question;
		question->node = node_hold(node);
		list_append(&index->questions, &question->link);
		index->question_count++;
		pool_add(engine, POOL_ATTRIBUTES, &question->job, awaited);
	} else if (awaited && !question->awaited_at && !question->begun) {
		pool_remove(engine, POOL_ATTRIBUTES, &question->job);
		pool_add(engine, POOL_ATTRIBUTES, &question->job, true);
	}
	if (awaited && !question->awaited_at)
		question->awaited_at = clock_now();
	return question;
}

struct successors {
	char last[NAME_MAX + 1];
	uint64_t inos[MAX_WINDOW + MIN_WINDOW];
	size_t count;
};

static int note_successor(void *context, uint64_t ino, uint32_t mode, const char *name)
{
	struct successors *next = context;

	(void)mode;
	next->inos[next->count++] = ino;
	text_copy(next->last, sizeof(next->last), name);
	return 0;
}

/*
 * Asks about the names that follow this one, once callers go through its directory in order, as
 * `ls -l` and rsync do. The window doubles with each wait, so other patterns waste few requests.
 * Waits.
 */
static void ask_ahead(struct engine *engine, const struct node *node)
{
	const struct row *row = &node->row;
	struct stat_run *run = &engine->index->stat_runs[row->parent % STAT_RUNS];
	struct successors next = {0};
	char after[NAME_MAX + 1];
	bool goes_on = run->dir == row->parent && strcmp(row->name, run->last) > 0 &&
	               strcmp(row->name, run->horizon) <= 0;

	if (run->dir == row->parent && !strcmp(row->name, run->last))
		return;
	run->window = goes_on ? min_u64(max_u64(2 * run->window, MIN_WINDOW), MAX_WINDOW) : 0;
	run->dir = row->parent;
	text_copy(run->last, sizeof(run->last), row->name);
	text_copy(after, sizeof(after), row->name);
	uint64_t dir = run->dir, window = run->window;

	if (rows_each_after(engine, dir, after, window + MIN_WINDOW, note_successor, &next))
		return;
	if (next.count && run->dir == dir)
		text_copy(run->horizon, sizeof(run->horizon), next.last);
	for (size_t i = 0; i < min_u64(next.count, window); i++) {
		struct node *successor;

		if (!node_get(engine, next.inos[i], &successor) && needs_asking(engine, successor))
			question_start(engine, successor, false);
	}
}

/* Waits. */
static int await_answer(struct engine *engine, const struct caller *caller, struct node *node)
{
	const struct question *question =
	        remote_failing(engine->remote) ? NULL : question_start(engine, node, true);

	if (!question)
		return 0;
	bool brief = node->class == CLASS_CACHE || !attributes_are_provisional(node);
	int64_t deadline = (int64_t)min_u64((uint64_t)caller_waiting_since(caller, 0),
	                                    (uint64_t)question->awaited_at) +
	                   (brief ? BRIEF_TIMEOUT : ASK_TIMEOUT);
	int err = 0;

	ask_ahead(engine, node);
	while (!err && !is_checked(node) && question_about(engine, node) &&
	       !remote_failing(engine->remote))
		err = engine_wait_for_remote(engine, &engine->remote_changed, caller, deadline);
	return unless_remote_failed(err);
}

int index_ensure_attributes(struct engine *engine, const struct caller *caller, struct node *node)
{
	assert_locked(engine);
	int err = needs_asking(engine, node) ? await_answer(engine, caller, node) : 0;

	/* A directory with no key gets the defaults, unless a marker may guard its entries. */
	if (!err && is_dir(node) && node->parent && !is_checked(node) && !node->row.key &&
	    (!node->row.children || !needs_asking(engine, node))) {
		attributes_adopt(engine, node, &(struct remote_tags){0});
		dir_mark_if_restricted(engine, node);
	}
	attributes_follow_defaults(engine, node);
	return err;
}

int index_learn_attributes(struct engine *engine, struct node *node, struct problem *problem)
{
	assert_locked(engine);
	return needs_asking(engine, node) ? ask(engine, node, false, problem) : 0;
}

void attributes_note_new_object(struct engine *engine, struct node *node,
                                const struct remote_object *object)
{
	bool was_in_use = is_checked(node) || !(node->row.flags & ROW_ATTRIBUTES_ASSUMED);

	if (object->has_all_tags) {
		attributes_adopt(engine, node, &object->tags);
		return;
	}
	if (is_checked(node))
		uncheck(engine, node);
	/* A `cache` directory is asked about in advance, so that no get has to wait for that. */
	if ((was_in_use || node->class == CLASS_CACHE) && needs_asking(engine, node))
		question_start(engine, node, false);
}

void attributes_note_same_object(struct engine *engine, struct node *node,
                                 const struct remote_object *object, int64_t seen_at)
{
	if (!node || !object || !node->parent || (node->class == CLASS_CACHE && !is_dir(node)) ||
	    !has_version(node, object))
		return;
	bool newer = note_date(engine, node, object);

	if (object->has_all_tags && seen_at &&
	    !history_changed_since(engine->index->history, key_hash(node->row.key), seen_at)) {
		attributes_adopt(engine, node, &object->tags);
		return;
	}
	unsigned suspect = object->has_all_tags ? attributes_differ(node, &object->tags)
	                   : newer              ? REMOTE_ALL_ATTRIBUTES
	                                        : 0;

	if (!suspect)
		return;
	bool asking = is_checked(node) && question_start(engine, node, false);

	/* A chmod elsewhere keeps people out at once, even if the remote never confirms it (T1). */
	if (object->has_all_tags)
		attributes_narrow(node, &object->tags);
	/* A lookup has to wait for the answer about a mode or an owner, but not about an mtime. */
	if (!asking || suspect & ACCESS_FIELDS)
		uncheck(engine, node);
}
