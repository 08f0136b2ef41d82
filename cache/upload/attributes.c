/* Sending modes, owners and mtimes (node/attributes.h), with an object's bytes or without. */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

struct remote_retagging retagging_for(struct engine *engine, const struct node *node)
{
	struct remote_retagging retagging = {stored_facts(engine)->node_id,
	                                     attributes_to_state(node), 0};

	retagging.changed = attributes_unsent(node) & retagging.attributes.given;
	return retagging;
}

void note_attributes_sent(struct engine *engine, struct node *node,
                          const struct remote_retagging *sent, struct remote_object *object)
{
	struct remote_attributes now = attributes_to_state(node);
	unsigned changed_since = remote_attributes_differ(&sent->attributes, &now);

	if (!sent->attributes.given)
		return;
	changed_since |= changed_since & REMOTE_OWNER ? REMOTE_OWNER : 0;
	attributes_mark_sent(node, sent->changed & ~changed_since);
	/* A directory's entries may have changed while it had no key to keep up to date. */
	if (is_dir(node))
		attributes_mark_unsent(node, changed_since & REMOTE_MTIME);
	object->has_all_tags = true;
	attributes_adopt(engine, node, &object->tags);
}

/* A sync that waits for the change made at `since` goes on waiting for the node. */
static void backdate(struct engine *engine, struct node *node, int64_t since)
{
	node_refresh(engine, node);
	if (since && node->row.since > since && node->row.queue != QUEUE_DOUBT) {
		node->row.since = since;
		node->upload_due = 0;
		node_changed(engine, node, CHANGED_ROW);
		uploads_expedite(engine, 0);
	}
}

int upload_instead_of_retagging(struct engine *engine, struct node *node, struct problem *problem)
{
	int err = detach_from_object(engine, node, problem);
	int64_t since = node->row.since;

	if (!err && is_synced(node)) {
		node_upload_again(engine, node);
		backdate(engine, node, since);
	}
	return err ? err : -ERESTART;
}

int follow_replaced_object(struct engine *engine, struct node *node)
{
	char key[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	int64_t since = node->row.since;
	struct node *successor;

	if (!node->row.key || !node->row.etag)
		return -ERESTART;
	text_copy(key, sizeof(key), node->row.key);
	text_copy(etag, sizeof(etag), node->row.etag);
	/* The node of a new version takes the unsent mode and owner over. */
	int err = index_fetch(engine, &engine->background, key);

	if (err)
		return err;
	if (!node_with_key(engine, key, &successor))
		backdate(engine, successor, since);
	/* The node may not follow the bucket yet (X1), and has no object to put them on. */
	if (is_synced(node) && node->row.etag && !strcmp(node->row.etag, etag) &&
	    !(node->row.flags & ROW_MOVED)) {
		attributes_mark_sent(node, REMOTE_ALL_ATTRIBUTES);
		node_changed(engine, node, CHANGED_ROW);
	}
	return -ERESTART;
}

bool awaits_restricted_dir(const struct engine *engine, const struct node *node)
{
	for (const struct node *dir = node->parent; dir; dir = dir->parent) {
		bool pending =
		        dir->row.flags & ROW_MOVED || (attributes_await_write(engine, dir) &&
		                                       attributes_unsent(dir) & ACCESS_FIELDS);
		/* Its own write may be impossible, or be waiting for this node's key. */
		bool stuck = dir->state & NODE_UPLOAD_BLOCKED ||
		             (dir->retry && dir->retry->blocked_since);

		if (pending && !stuck && dir_is_restricted(dir))
			return true;
	}
	return false;
}
