/* Applying the consequences of a change to a node, in the steps that node.h lists (N2). */
#include "cache/node/private.h"

void node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	assert_locked(engine);
	if (changes & CHANGED_PAGES)
		node->state |= NODE_PAGES_CHANGED;
	if (changes & (CHANGED_ROW | CHANGED_PAGES))
		node_mark_dirty(engine, node);
	else if (changes & CHANGED_STATE)
		journal_note(engine, node);
	if (!list_linked(&node->changed_link))
		list_append(&engine->nodes->changed, &node_hold(node)->changed_link);
	node->changes |= changes;
	engine->changes_pending = true;
}

/* Gives the node the class that its directories' settings say. */
static void update_class(struct engine *engine, struct node *node)
{
	struct settings settings;
	uint32_t held = node_settings(node, &settings);

	if (is_synced(node) && !node->writers)
		held = 0;
	if (!is_dir(node) && is_linked(node) && held != (node->row.flags & ROW_HELD)) {
		node->row.flags = (node->row.flags & ~ROW_HELD) | held;
		node_mark_dirty(engine, node);
		node_settings(node, &settings);
	}
	if (!is_linked(node) || settings.class == node->class)
		return;
	bool was_cache = node->class == CLASS_CACHE;

	node->class = (uint8_t)settings.class;
	if (!is_file(node))
		return;
	node->state |= NODE_PAGES_CHANGED;
	/* Only a `keep` file's writers have kept track of its complete version. */
	if (node->state & NODE_WRITTEN)
		node->row.flags |= ROW_REWRITTEN;
	if (node->class == CLASS_CACHE)
		node_mark_saved(engine, node);
	else if (was_cache && !is_synced(node))
		node_mark_unsaved(engine, node);
	node_mark_dirty(engine, node);
}

/* The time of the change for which a node joins a queue of uploads. */
static int64_t change_time(const struct engine *engine, const struct node *node)
{
	if (!is_linked(node))
		return engine_time(engine);
	if (node->turn.inherited)
		return node->turn.inherited;
	return node_is_closing(engine, node) ? node->flushed_at : engine_time(engine);
}

/* Moves the node to the upload queue that its state calls for. Returns whether it moved. */
static bool update_queue(struct engine *engine, struct node *node)
{
	struct row *row = &node->row;
	enum queue queue = node_queue(engine, node);

	if (queue == row->queue)
		return false;
	bool was_pending =
	        row->queue == QUEUE_KEEP || row->queue == QUEUE_CACHE || row->queue == QUEUE_WALK;

	/* A change that is still pending keeps its age when it moves to another queue. */
	if (queue == QUEUE_NONE || queue == QUEUE_OPEN)
		row->since = 0;
	else if (queue == QUEUE_DOUBT)
		row->since = engine_time(engine);
	else if (!was_pending)
		row->since = change_time(engine, node);
	row->queue = (uint8_t)queue;
	node_mark_dirty(engine, node);
	if (was_pending)
		pthread_cond_broadcast(&engine->remote_changed);
	else
		node_delay_upload(node, 0);
	return true;
}

/* Frees the pages of a removed file that nobody has open, and a memory file that has no pages. */
static void release_unused(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;

	if (!is_file(node) || content->busy)
		return;
	if (!is_linked(node) && !node->handles) {
		content_cut(engine, node, 0);
		content->origin_limit = 0;
	}
	if (content->resident && !content->resident->pages && !content->resident->loan.users &&
	    !content->resident->loan.mapped_writable)
		resident_file_detach(engine, node, 0);
}

static void apply(struct engine *engine, struct node *node)
{
	update_class(engine, node);
	/* The catalog's index of droppable files has to follow the class, pin and upload. */
	if (node->row.droppable != node_is_droppable(node) && node->row.disk_bytes)
		node_mark_dirty(engine, node);
	if (update_queue(engine, node))
		node->changes |= CHANGED_QUEUE;
	if (node->changes & CHANGED_USERS)
		release_unused(engine, node);
	node_recount(engine, node);
	offline_settle(engine, node);
	if (node->changes & (CHANGED_USERS | CHANGED_REMOVED))
		node_demote_if_gone(engine, node);
	unsigned changes = node->changes;

	node->changes = 0;
	/* The kernel has to ask about a cold `cache` file again, as a stat starts its prefetch. */
	if (changes & CHANGED_LEFT_MEMORY && is_linked(node) && node->class == CLASS_CACHE)
		node_invalidate(engine, node);
	if (changes & ~(CHANGED_ROW | CHANGED_PAGES | CHANGED_STATE)) {
		engine->hooks->node_changed(engine, node, changes);
		node_signal(engine, node);
	}
	assert_rule(N2, !node->changes);
}

void node_refresh(struct engine *engine, struct node *node)
{
	forbid_waits(engine);
	apply(engine, node);
	allow_waits(engine);
	if (list_linked(&node->changed_link)) {
		list_remove(&node->changed_link);
		node_release(node);
	}
}

void nodes_apply_changes(struct engine *engine)
{
	struct list *changed = &engine->nodes->changed;

	while (!list_empty(changed))
		node_refresh(engine, CONTAINER_OF(changed->next, struct node, changed_link));
	journal_flush(engine);
	engine->changes_pending = false;
}
