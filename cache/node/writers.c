/* What a change of a file's bytes, and the departure of its last writer, do to its node. */
#include "cache/node/private.h"

void content_changed(struct engine *engine, struct node *node)
{
	content_changed_from(engine, node, 0);
}

void content_changed_from(struct engine *engine, struct node *node, uint64_t offset)
{
	struct complete *complete = &node->content.complete;
	struct row *row = &node->row;
	bool was_synced = is_synced(node);

	assert_locked(engine);
	if (is_peer_copy(node))
		node_end_peer_copy(node);
	node->content.revision++;
	node->state = (node->state & ~NODE_UPLOAD_BLOCKED) | NODE_PAGES_CHANGED;
	row->flags &= ~(ROW_SYNCED | ROW_UNVERIFIED | ROW_WAS_READ);
	if (node->class != CLASS_KEEP)
		complete->size = 0;
	/* An empty version is no use to anybody once the file is being filled. */
	if (offset < complete->size || !complete->size) {
		complete->rewrites++;
		row->flags |= node->class == CLASS_KEEP ? ROW_REWRITTEN : 0;
	}
	row->mtime = row->ctime = clock_wall();
	node_mark_unsaved(engine, node);
	journal_note(engine, node);
	/* Only the first change of a synced file is reported now. The rest wait for its writers. */
	if (!was_synced)
		return;
	if (!content_needs_object(node))
		node->content.origin_limit = 0;
	for (uint32_t i = 0; i < page_seek(node, pages_in(node->content.origin_limit)); i++)
		if (!(node->content.pages[i]->flags & PAGE_DIRTY))
			node->content.pages[i]->flags |= PAGE_IN_OBJECT;
	node_changed(engine, node, CHANGED_STATE);
}

void content_note_complete(struct engine *engine, struct node *node)
{
	node->content.complete.size = node->row.size;
	node->content.complete.revision = node->content.revision;
	if (node->row.flags & ROW_REWRITTEN) {
		node->row.flags &= ~ROW_REWRITTEN;
		node_changed(engine, node, CHANGED_ROW);
	}
}

void node_writer_left(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	if (--node->writers)
		return;
	if (node->content.write_error)
		journal_note(engine, node);
	node->content.write_error = 0;
	if (node->state & NODE_WRITTEN) {
		node->state &= ~NODE_WRITTEN;
		content_note_complete(engine, node);
		node->content.complete.closed_revision = node->content.revision;
		node->row.used = engine_time(engine);
		/* A mount that has left its cluster may rejoin, and this version has to win then.
		 */
		if (!engine->fleet && node_timestamp(node))
			node_set_timestamp(node,
			                   clock_later(clock_wall(), node_timestamp(node) + 1));
		/* A `cache` file has no version while it is being written, and gets one now. */
		node_changed(engine, node,
		             node->class == CLASS_CACHE ? CHANGED_PAGES : CHANGED_ROW);
		node_delay_upload(node, 0);
	}
	node_changed(engine, node, CHANGED_WRITERS);
}
