/* What follows from a node's state: its class, its place in the upload queue, what may be freed. */
#include "cache/node/private.h"

#include "cache/node/settings.h"

bool node_is_uploaded(const struct engine *engine, const struct node *node)
{
	struct settings settings;

	if (!engine->remote || !is_linked(node))
		return false;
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
	/* A marker that was only seen may be none at all (keys.c), so it is not relied on. */
	bool trusted = is_synced(node) && !(is_dir(node) && node->row.flags & ROW_UNVERIFIED);

	return !trusted && node_is_uploaded(engine, node);
}

bool node_is_droppable(const struct node *node)
{
	return is_file(node) && is_linked(node) && !node->row.pin &&
	       (node->class == CLASS_CACHE || is_synced(node));
}

enum queue node_queue(const struct engine *engine, const struct node *node)
{
	const struct row *row = &node->row;
	enum queue settled = row->key && row->flags & ROW_IN_DOUBT ? QUEUE_DOUBT : QUEUE_NONE;

	/* An unlinked node's key is to be deleted. In doubt and without an ETag, it has been. */
	if (!is_linked(node))
		return row->key && !(row->queue == QUEUE_DOUBT && !row->etag) ? QUEUE_KEEP
		                                                              : settled;
	if (row->flags & ROW_WALK)
		return QUEUE_WALK;
	if (!(row->flags & ROW_MOVED) && !node_is_unsent(engine, node))
		return settled;
	if (node->writers && !(row->flags & ROW_MOVED) && !node->remote_fsyncs &&
	    row->queue != QUEUE_KEEP && row->queue != QUEUE_CACHE)
		return QUEUE_OPEN;
	return node->class == CLASS_CACHE && !is_dir(node) ? QUEUE_CACHE : QUEUE_KEEP;
}

void node_delay_upload(struct node *node, int64_t delay)
{
	node->delayed_at = clock_now();
	node->upload_due = node->delayed_at + (delay ? delay : UPLOAD_DELAY);
}

void node_upload_again(struct engine *engine, struct node *node)
{
	node->row.flags &= ~ROW_SYNCED;
	node->row.queue = QUEUE_NONE;
	node->content.origin_limit = 0;
	if (is_file(node) && is_linked(node)) {
		node_changed(engine, node, CHANGED_PAGES);
		node_mark_unsaved(engine, node);
	}
	node_changed(engine, node, CHANGED_ROW);
}

void node_invalidate(struct engine *engine, const struct node *node)
{
	if (engine->watcher.attributes_changed)
		engine->watcher.attributes_changed(engine->watcher.context, node->row.ino);
}

void name_invalidate(struct engine *engine, uint64_t parent, const char *name)
{
	if (engine->watcher.name_gone)
		engine->watcher.name_gone(engine->watcher.context, parent, name);
}

void node_remove(struct engine *engine, struct node *node, bool unseen)
{
	if (unseen) {
		/* Asking for its attributes finds it stale, unless it is open or is a directory. */
		if (node->handles || is_dir(node))
			name_invalidate(engine, node->row.parent, node->row.name);
		node_invalidate(engine, node);
		node->state |= NODE_VANISHED;
	}
	node_unlink(engine, node);
	node->row.pin = TIER_NONE;
	node->row.flags &= ~(ROW_WALK | ROW_MOVED);
	if (node->row.queue == QUEUE_DOUBT)
		node->row.queue = QUEUE_NONE;
	node->state &= ~NODE_UPLOAD_BLOCKED;
	node_mark_saved(engine, node);
	node_set_committed(engine, node, NULL);
	node_set_durable(engine, node, NULL);
	node_changed(engine, node, CHANGED_REMOVED | CHANGED_USERS);
	/* Its name may be given to another node at once, and the policies know files by name. */
	node_refresh(engine, node);
}
