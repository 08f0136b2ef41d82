/*
 * Files that have come from a peer, and their objects. Such a copy has no key, so no absence is
 * ever applied to it. It settles, and is then a synced file like any other, when an object turns up
 * that has its checksum.
 */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* What a peer says about a key that has changed within this time may be out of date (X2). */
#define PEER_LAG (20 * SECOND)
/* An object's date is rounded, and the remote's clock is known only roughly. */
#define DATE_ERROR (3 * SECOND)

/* How long after the copy's version the object was written. */
static int64_t written_after(const struct engine *engine, const struct node *copy,
                             const struct remote_object *object)
{
	return object->mtime - (remote_clock(engine->remote) - clock_wall()) - node_timestamp(copy);
}

static bool has_same_content(const struct node *copy, const struct remote_object *object)
{
	return copy->row.size == object->size && copy->row.checksum == object->tags.checksum;
}

/* A copy that has been opened for writing has dirty pages, which a synced file may not. */
static bool may_settle(const struct node *copy)
{
	return is_peer_copy(copy) && is_linked(copy) && !copy->writers &&
	       copy->content.origin_limit == copy->row.size;
}

static void settle(struct engine *engine, struct node *copy, const char *key,
                   const struct remote_object *object)
{
	char *own_key = strdup(key);

	if (!own_key)
		return;
	node_end_peer_copy(copy);
	node_set_key(engine, copy, own_key, NULL);
	if (node_set_object(engine, copy, object)) {
		remove_locally(engine, copy);
		return;
	}
	copy->row.flags |= ROW_SYNCED;
	node_changed(engine, copy, CHANGED_PAGES | CHANGED_USERS);
}

bool copy_needs_checksum(struct engine *engine, const char *key, const struct remote_object *object)
{
	const struct node *copy = object && !object->tags.checksum && engine->fleet
	                                  ? key_nearest_node(engine, key)
	                                  : NULL;

	return copy && is_peer_copy(copy) && copy->row.size == object->size &&
	       written_after(engine, copy, object) > -DATE_ERROR;
}

bool copy_outlasts(struct engine *engine, struct node *copy, const char *key,
                   const struct remote_object *object)
{
	bool same = has_same_content(copy, object) && !text_ends_with(key, SYMLINK_SUFFIX);

	if (same && may_settle(copy)) {
		settle(engine, copy, key, object);
		return true;
	}
	/* The upload of the copy's version is yet to replace an object from before it was due. */
	if (copy->writers || (!same && written_after(engine, copy, object) <= UPLOAD_DELAY))
		return true;
	node_remove(engine, copy, true);
	return false;
}

void index_settle_copy(struct engine *engine, struct node *copy, const struct remote_object *object)
{
	char key[KEY_SIZE];
	struct node *holder;
	int err;

	atomically (engine)
		err = key_of(engine, copy, key) ? -EINVAL : node_with_key(engine, key, &holder);
	if (err != -ENOENT || !may_settle(copy) || !has_same_content(copy, object) ||
	    arrivals_hide(engine, key) ||
	    history_changed_since(engine->index->history, key_hash(key),
	                          clock_later(clock_now() - PEER_LAG, 1)))
		return;
	passes_note_key(engine, key);
	settle(engine, copy, key, object);
}

bool index_forget(struct engine *engine, struct node *node)
{
	if (is_dir(node)) {
		prune_implied_dirs(engine, node);
		return !is_linked(node);
	}
	if (!node->row.key || !(follows_bucket(node) || engine->read_only))
		return false;
	index_mark_changed(engine, node->row.key);
	node_set_key(engine, node, NULL, NULL);
	node_remove(engine, node, true);
	return true;
}
