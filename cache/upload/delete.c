/* Deleting the keys of tombstones, many in one request. */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

struct node *deletion_successor(struct engine *engine, const struct node *tombstone)
{
	struct node *successor =
	        tombstone->row.key ? key_nearest_node(engine, tombstone->row.key) : NULL;
	char key[KEY_SIZE];

	assert_locked(engine);
	if (!successor)
		return NULL;
	bool overwrites =
	        (successor->row.queue == QUEUE_KEEP || successor->row.queue == QUEUE_CACHE) &&
	        object_follows_name(engine, successor) && !key_of(engine, successor, key) &&
	        !strcmp(key, tombstone->row.key);

	return overwrites ? successor : NULL;
}

/* Ends the tombstone, unless its key is in doubt: then it stays, to watch for a late write. */
static void note_deleted(struct engine *engine, struct node *node)
{
	uploads_advance(engine);
	index_publish(engine, node->row.key, NULL);
	if (!(node->row.flags & ROW_IN_DOUBT)) {
		node_set_key(engine, node, NULL, NULL);
		return;
	}
	node_clear_object(engine, node);
	node->row.queue = QUEUE_DOUBT;
	node->row.since = engine_time(engine);
	node_changed(engine, node, CHANGED_ROW);
}

/* Ends the tombstone without a deletion, and shows what its key holds. Waits. */
static void spare(struct engine *engine, const struct deletion *deletion)
{
	struct node *tombstone = deletion->tombstone;
	char key[KEY_SIZE];

	text_copy(key, sizeof(key), tombstone->row.key);
	log_debug("%s is not deleted, since another node has written it or relies on it", key);
	node_set_key(engine, tombstone, NULL, NULL);
	uploads_advance(engine);
	/* What was found shows before a sync returns. It may have changed again since. */
	if (index_apply(engine, &engine->background, key, &deletion->found, clock_now()) ||
	    index_fetch(engine, &engine->background, key))
		timer_wake(engine, TIMER_INDEX, 5 * SECOND);
}

/* Sends the deletions whose verdict says so. Returns whether they may yet land. Waits. */
static bool send_deletions(struct engine *engine, struct deletion *deletions, size_t count,
                           struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	const char *keys[REMOTE_REMOVE_MAX], *etags[REMOTE_REMOVE_MAX];
	int outcomes[REMOTE_REMOVE_MAX];
	size_t sent = 0;

	for (size_t i = 0; i < count; i++) {
		if (deletions[i].verdict != VERDICT_DELETE)
			continue;
		keys[sent] = deletions[i].tombstone->row.key;
		/* A marker's ETag tells no versions apart, and servers make some up. */
		bool conditional = deletions[i].found.etag[0] && !text_ends_with(keys[sent], "/");

		etags[sent++] = conditional ? deletions[i].found.etag : NULL;
	}
	if (!sent)
		return false;
	engine_unlock(engine);
	if (remote_remove_versions(engine->remote, &call, keys, etags, sent, outcomes))
		*problem = call.problem;
	engine_lock(engine);
	for (size_t i = count; i--;)
		if (deletions[i].verdict == VERDICT_DELETE)
			*deletions[i].result = outcomes[--sent];
	return call.in_doubt;
}

/* Waits. */
static void finish_deletion(struct engine *engine, const struct deletion *deletion, bool in_doubt,
                            struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	struct node *node = deletion->tombstone;
	int *result = deletion->result;

	index_mark_changed(engine, node->row.key);
	index_note_deletion(engine, node->row.key);
	if (!in_doubt || deletion->verdict != VERDICT_DELETE)
		node->row.flags = (node->row.flags & ~ROW_DOUBTS) | deletion->earlier_doubts;
	node_changed(engine, node, CHANGED_ROW);
	if (!*result && deletion->verdict != VERDICT_SPARE &&
	    (*result = extension_delete(engine, node->row.key, &call)))
		*problem = call.problem;
	if (!*result && deletion->verdict == VERDICT_SPARE)
		spare(engine, deletion);
	else if (!*result)
		note_deleted(engine, node);
	end_sending(engine, node);
}

/* Sends the records of removals first, so that nobody sees their settings go before. Waits. */
static int send_records(struct engine *engine, struct node **nodes, size_t count,
                        struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	int err = 0;

	for (size_t i = 0; !err && i < count; i++) {
		if (!nodes[i]->row.key || !text_starts_with(nodes[i]->row.key, REMOVALS_PREFIX))
			continue;
		begin_sending(nodes[i]);
		err = removal_send(engine, nodes[i], &call);
		end_sending(engine, nodes[i]);
		if (!err)
			uploads_advance(engine);
	}
	*problem = call.problem;
	return err;
}

/* 0 if the tombstone's key is to be deleted now, and otherwise its result. Waits. */
static int check_deletion(struct engine *engine, const struct node *node)
{
	char key[KEY_SIZE];
	bool needless;

	if (!node->row.key || node->state & NODE_SENDING)
		return -ERESTART;
	text_copy(key, sizeof(key), node->row.key);
	bool early = deletion_awaits_contents(engine, node);

	atomically (engine)
		needless = !text_equal(node->row.key, key) || node->state & NODE_SENDING ||
		           deletion_successor(engine, node);
	return needless ? -ERESTART : early ? -EBUSY : 0;
}

void reconcile_deletions(struct engine *engine, struct node **nodes, size_t count, int *results,
                         struct problem *problem)
{
	struct deletion *deletions = calloc(count, sizeof(*deletions));
	int err = deletions ? send_records(engine, nodes, count, problem) : -ENOMEM;
	size_t taken = 0;

	for (size_t i = 0; i < count; i++) {
		struct node *node = nodes[i];

		results[i] = err ? err : check_deletion(engine, node);
		if (results[i])
			continue;
		results[i] = -ERESTART;
		begin_sending(node);
		index_mark_changed(engine, node->row.key);
		deletions[taken++] =
		        (struct deletion){.tombstone = node,
		                          .result = &results[i],
		                          .earlier_doubts = node->row.flags & ROW_DOUBTS};
		/* After a crash, the next run must know that this deletion may still land (U3). */
		node->row.flags |= ROW_IN_DOUBT | ROW_MAY_VANISH;
		node_changed(engine, node, CHANGED_ROW);
	}
	/* After a power loss, the catalog must not point to an object that is gone. */
	err = taken ? classify_commit_error(commit_durably(engine), problem) : 0;
	if (!err && taken)
		deletions_vet(engine, deletions, taken, problem);
	bool in_doubt = send_deletions(engine, deletions, taken, problem);

	for (size_t i = 0; i < taken; i++) {
		if (err)
			*deletions[i].result = err;
		finish_deletion(engine, &deletions[i], in_doubt, problem);
	}
	free(deletions);
}
