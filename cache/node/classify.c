/* What a node's state says about its upload, and about dropping its local copies. */
#include "cache/node/private.h"

#include "cache/node/attributes.h"

bool node_is_uploaded(const struct engine *engine, const struct node *node)
{
	struct settings settings;

	if (!engine->remote || !is_linked(node) || is_peer_copy(node))
		return false;
	/* A directory has an object for its settings, or a marker if no key would imply it. */
	if (is_dir(node))
		return node->row.text || (node->class == CLASS_KEEP && node->parent &&
		                          !node->row.children && !(node->row.flags & ROW_IMPLIED));
	if (node->class == CLASS_LOCAL || !(is_file(node) || S_ISLNK(node->row.mode)))
		return false;
	if (node->class == CLASS_KEEP)
		return true;
	node_settings(node, &settings);
	return node->row.size &&
	       (settings.upload == UPLOAD_ALWAYS ||
	        (settings.upload == UPLOAD_REUSED && node->row.flags & ROW_WAS_READ));
}

bool node_is_unsent(const struct engine *engine, const struct node *node)
{
	/* A marker that a listing showed, and we did not write, may not be an object (keys.c). */
	bool trusted = is_synced(node) && !(is_dir(node) && node->row.flags & ROW_UNVERIFIED);

	return !trusted && node_is_uploaded(engine, node);
}

bool node_is_ordered(const struct node *node)
{
	struct settings settings;

	if (node->class != CLASS_KEEP)
		return false;
	node_settings(node, &settings);
	return settings.order == ORDER_SAFE;
}

bool node_is_pending(const struct node *node)
{
	return node->row.queue == QUEUE_KEEP && is_linked(node) && !is_dir(node) &&
	       node->class == CLASS_KEEP;
}

bool node_is_closing(const struct engine *engine, const struct node *node)
{
	return node->flushed_at && engine_time(engine) - node->flushed_at < RELEASE_TIMEOUT;
}

bool node_is_droppable(const struct node *node)
{
	return is_file(node) && is_linked(node) && !node->row.pin &&
	       (node->class == CLASS_CACHE || mirrors_origin(node));
}

enum queue node_queue(const struct engine *engine, const struct node *node)
{
	const struct row *row = &node->row;
	enum queue when_done = row->key && row->flags & ROW_IN_DOUBT ? QUEUE_DOUBT : QUEUE_NONE;

	/* An unlinked node's object is to be deleted. In QUEUE_DOUBT with no ETag, it has been. */
	if (!is_linked(node))
		return row->key && !(row->queue == QUEUE_DOUBT && !row->etag) ? QUEUE_KEEP
		                                                              : when_done;
	if (row->flags & ROW_WALK)
		return QUEUE_WALK;
	if (!(row->flags & ROW_MOVED) && !node_is_unsent(engine, node) &&
	    !attributes_await_write(engine, node))
		return when_done;
	/* An open file waits for its writers, unless it is queued already or is needed sooner. */
	if (node->writers && !(row->flags & ROW_MOVED) && !fsync_awaits_upload(node) &&
	    row->queue != QUEUE_KEEP && row->queue != QUEUE_CACHE)
		return QUEUE_OPEN;
	return node->class == CLASS_CACHE && !is_dir(node) ? QUEUE_CACHE : QUEUE_KEEP;
}
