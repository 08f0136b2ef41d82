/* Deleting the keys of tombstones, many in one request. */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"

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
	free(node->row.etag);
	node->row.etag = NULL;
	node->row.object_size = 0;
	node->row.flags &= ~ROW_SYNCED;
	node->row.queue = QUEUE_DOUBT;
	node->row.since = engine_time(engine);
	node_changed(engine, node, CHANGED_ROW);
}

void reconcile_deletions(struct engine *engine, struct node **nodes, size_t count, int *results,
                         struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	const char *keys[REMOTE_REMOVE_MAX];
	int outcomes[REMOTE_REMOVE_MAX];
	size_t chosen[REMOTE_REMOVE_MAX], taken = 0;
	uint8_t earlier_doubts[REMOTE_REMOVE_MAX];

	for (size_t i = 0; i < count; i++) {
		results[i] = -ERESTART;
		if (!nodes[i]->row.key || nodes[i]->state & NODE_SENDING ||
		    deletion_successor(engine, nodes[i]))
			continue;
		begin_sending(nodes[i]);
		keys[taken] = nodes[i]->row.key;
		index_mark_changed(engine, keys[taken]);
		/* After a crash, the next run must know that this deletion may still land (U3). */
		earlier_doubts[taken] = nodes[i]->row.flags & ROW_DOUBTS;
		nodes[i]->row.flags |= ROW_DOUBTS;
		node_changed(engine, nodes[i], CHANGED_ROW);
		chosen[taken++] = i;
	}
	/* After a power loss, the catalog must not point to an object that is gone. */
	int err = taken ? commit_durably(engine) : 0;

	if (!err && taken) {
		engine_unlock(engine);
		if (remote_remove(engine->remote, &call, keys, taken, outcomes))
			*problem = call.problem;
		engine_lock(engine);
	}
	for (size_t i = 0; i < taken; i++) {
		struct node *node = nodes[chosen[i]];

		index_mark_changed(engine, node->row.key);
		index_note_deletion(engine, node->row.key);
		if (!call.in_doubt)
			node->row.flags = (node->row.flags & ~ROW_DOUBTS) | earlier_doubts[i];
		node_changed(engine, node, CHANGED_ROW);
		results[chosen[i]] = err ? err : outcomes[i];
		if (!results[chosen[i]])
			results[chosen[i]] = extension_delete(engine, node->row.key, &call);
		if (!results[chosen[i]])
			note_deleted(engine, node);
		end_sending(engine, node);
	}
}
