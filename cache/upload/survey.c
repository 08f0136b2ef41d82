#include "cache/upload/survey.h"

#include "cache/node/commit.h"
#include "cache/node/walk.h"

/* Files are grouped by the number of bits in their size. */
#define SIZE_CLASSES 48
/* Beyond this many directories, the rest share one tally. */
#define MAX_TALLIES 4096
/* A file that cannot be sent until it is closed holds others while it changes, up to a limit. */
#define WRITER_IDLE (30 * SECOND)
#define WRITER_LIMIT (600 * SECOND)
/* Each file in a chain of waits is in a higher class than the one before. */
#define MAX_CHAIN SIZE_CLASSES
/* From a visit, to end the reading of the queue for now. */
#define SURVEYED 1

/* The pending files of one class: the earliest `since`, and the largest of them. */
struct group {
	int64_t since;
	uint64_t size, ino; /* 0 if there is none */
};

/* The pending files in and below one directory. */
struct tally {
	struct table_link by_ino;
	struct list link;
	struct group groups[SIZE_CLASSES];
};

struct survey {
	bool listening; /* changes of nodes are added to it */
	bool begun, complete;
	bool walk_pending; /* the queue lacks the files of a directory that has been renamed */
	struct position position; /* how far the queue has been read */
	int64_t flushed_at;       /* the latest of any node */
	struct group oldest;
	struct table by_ino;
	struct list tallies;
	struct tally shared;
};

int survey_create(struct engine *engine)
{
	struct survey *survey = engine->uploads->survey = calloc(1, sizeof(*survey));

	if (!survey)
		return -ENOMEM;
	list_init(&survey->tallies);
	return table_init(&survey->by_ino);
}

void survey_forget(struct engine *engine)
{
	struct survey *survey = engine->uploads->survey;

	for (struct list *link; (link = list_shift(&survey->tallies));) {
		struct tally *tally = CONTAINER_OF(link, struct tally, link);

		table_remove(&survey->by_ino, &tally->by_ino);
		free(tally);
	}
	survey->listening = survey->begun = survey->complete = survey->walk_pending = false;
	survey->position = (struct position){0};
	survey->oldest = (struct group){0};
	survey->shared = (struct tally){0};
}

void survey_destroy(struct engine *engine)
{
	struct survey *survey = engine->uploads->survey;

	if (!survey)
		return;
	survey_forget(engine);
	table_free(&survey->by_ino);
	free(survey);
}

uint64_t closed_size(const struct engine *engine, const struct node *node)
{
	return is_half_written(node) && !node_is_closing(engine, node) ? node->content.complete.size
	                                                               : node->row.size;
}

bool keeps_failing_with(const struct node *node, int err)
{
	return node->retry && node->retry->error == err && node->retry->failures >= ROOM_ATTEMPTS;
}

/*
 * Whether others wait for a pending file. They do if the remote refuses it or its data is damaged,
 * since the bucket would mislead without it. They do not if it stays local, if it waits for a
 * writer who may never leave, or for disk room that only their own uploads would free.
 */
static bool holds_others(const struct engine *engine, const struct node *node)
{
	if ((node->state & NODE_UPLOAD_BLOCKED && node->retry && stays_local(node->retry->error)) ||
	    keeps_failing_with(node, -ENOSPC))
		return false;
	if (is_synced(node) || log_can_send(node) || node_is_closing(engine, node))
		return true;
	return closed_size(engine, node) && clock_wall() - node->row.ctime < WRITER_IDLE &&
	       engine_time(engine) - node->row.used < WRITER_LIMIT;
}

static struct tally *find_tally(struct survey *survey, const struct node *dir)
{
	struct table_link *link =
	        table_find(&survey->by_ino, table_hash_number(dir->row.ino), NULL);

	return link ? CONTAINER_OF(link, struct tally, by_ino) : NULL;
}

static struct tally *make_tally(struct survey *survey, const struct node *dir)
{
	struct tally *tally = find_tally(survey, dir);

	if (tally)
		return tally;
	tally = survey->by_ino.count < MAX_TALLIES ? malloc(sizeof(*tally)) : NULL;
	if (!tally)
		return &survey->shared;
	/* Its directory may have used the shared one while memory was short. */
	*tally = survey->shared;
	table_add(&survey->by_ino, &tally->by_ino, table_hash_number(dir->row.ino));
	list_append(&survey->tallies, &tally->link);
	return tally;
}

static size_t size_class(uint64_t size)
{
	return size ? min_u64(64 - (uint64_t)__builtin_clzll(size), SIZE_CLASSES - 1) : 0;
}

int64_t pending_since(const struct engine *engine, const struct node *node)
{
	if (node->row.queue == QUEUE_KEEP)
		return node->row.since;
	if (node->turn.inherited)
		return node->turn.inherited;
	return node_is_closing(engine, node) ? node->flushed_at : engine_time(engine);
}

/* Adds the node to the survey, if others may have to wait for it. Doing so twice is harmless. */
static int survey_node(void *context, struct node *node)
{
	struct engine *engine = context;
	struct survey *survey = engine->uploads->survey;
	bool closing = node->row.queue == QUEUE_OPEN && node->class == CLASS_KEEP &&
	               node_is_closing(engine, node);

	survey->walk_pending |= node->row.queue == QUEUE_WALK && !engine->uploads->walk_failing;
	if (!(closing || node_is_pending(node)) || !holds_others(engine, node))
		return 0;
	struct group own = {pending_since(engine, node), closed_size(engine, node), node->row.ino};

	if (!survey->oldest.ino || own.since < survey->oldest.since)
		survey->oldest = own;
	for (const struct node *dir = node->parent; dir && own.size; dir = dir->parent) {
		struct group *group = &make_tally(survey, dir)->groups[size_class(own.size)];
		int64_t since = group->ino ? clock_earlier(group->since, own.since) : own.since;

		if (own.size > group->size)
			*group = own;
		group->since = since;
	}
	return 0;
}

void survey_note_change(struct engine *engine, struct node *node)
{
	struct survey *survey = engine->uploads->survey;

	survey->flushed_at = clock_later(survey->flushed_at, node->flushed_at);
	if (survey->listening && node->row.queue != QUEUE_CACHE)
		survey_node(engine, node);
}

/* What one node wants to know. */
struct question {
	struct engine *engine;
	struct node *dir; /* held; NULL for a deletion */
	uint64_t size;
	int64_t turn;
};

/* The inode number of a file that has to go first, as far as the survey has got; or 0. */
static uint64_t answer(const struct question *question)
{
	struct survey *survey = question->engine->uploads->survey;

	if (!question->dir)
		return survey->oldest.since <= question->turn ? survey->oldest.ino : 0;
	const struct tally *tally = find_tally(survey, question->dir);

	for (size_t i = SIZE_CLASSES; i-- > size_class(2 * question->size);) {
		const struct group *group = &(tally ? tally : &survey->shared)->groups[i];

		if (group->size > 2 * question->size && group->since <= question->turn)
			return group->ino;
	}
	return 0;
}

static int survey_for(void *context, struct node *node)
{
	const struct question *question = context;

	if (question->engine->uploads->survey->position.time > question->turn || answer(question))
		return SURVEYED;
	return survey_node(question->engine, node);
}

/* From here on, every pending file is in the catalog's queue, or has been heard of. Waits. */
static int begin_survey(struct engine *engine)
{
	struct survey *survey = engine->uploads->survey;

	survey->listening = true;
	int err = commit(engine);

	if (!err)
		err = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_WALK,
		                &(struct position){0}, survey_node, engine);
	if (!err && engine_time(engine) - survey->flushed_at < RELEASE_TIMEOUT)
		err = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_OPEN,
		                &(struct position){0}, survey_node, engine);
	survey->begun = !err;
	return err;
}

bool survey_allows(struct engine *engine, struct node *node, int64_t turn)
{
	struct survey *survey = engine->uploads->survey;
	struct question question = {engine, node->parent ? node_hold(node->parent) : NULL,
	                            closed_size(engine, node), turn};
	int err = survey->begun ? 0 : begin_survey(engine);

	if (!err && !survey->complete && survey->position.time <= turn && !answer(&question)) {
		err = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_KEEP,
		                &survey->position, survey_for, &question);
		survey->complete = !err;
	}
	nodes_apply_changes(engine);
	node->turn.held_by = answer(&question);
	if (question.dir)
		node_release(question.dir);
	return err >= 0 && !survey->walk_pending && !node->turn.held_by;
}

struct node *upload_awaited(struct engine *engine, struct node *node)
{
	struct node *next;

	for (int hops = 0; hops < MAX_CHAIN && node->turn.held_by; hops++, node = next)
		if (node_get(engine, node->turn.held_by, &next) || !node_is_pending(next) ||
		    !holds_others(engine, next))
			break;
	return node;
}
