/* Changing a file's size and its holes: truncation and fallocate. */
#include "cache/data/private.h"

#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/space/quotas.h"
#include "cache/space/space.h"

#include <fcntl.h>

/* Forgets the bytes from `size` on. */
static void cut_to(struct engine *engine, struct node *node, uint64_t size)
{
	struct content *content = &node->content;

	content->truncations++;
	content->origin_limit = min_u64(content->origin_limit, size);
	content_cut(engine, node, pages_in(size));
	struct page *last =
	        size % ENGINE_PAGE ? page_find(node, (uint32_t)(size / ENGINE_PAGE)) : NULL;

	if (last) {
		last->length = (uint32_t)min_u64(last->length, size % ENGINE_PAGE);
		last->saved = (uint32_t)min_u64(last->saved, size % ENGINE_PAGE);
		last->flags &= ~PAGE_HASHED;
		page_recount(engine, last);
		journal_note_page(engine, last);
	}
}

/* Sets the size of the file, and then of its memory file. Waits. */
static int resize(struct engine *engine, struct node *node, uint64_t size)
{
	struct content *content = &node->content;
	bool shrinks = size < node->row.size;

	assert_rule(D4, node->state & NODE_FROZEN && !content->busy);
	if (shrinks)
		cut_to(engine, node, size);
	node->row.size = size;
	content_changed_from(engine, node, size);
	node_changed(engine, node, CHANGED_ROW);
	if (!content->resident)
		return 0;
	struct memory_file *file = content->resident->file;

	content->busy++;
	/*
	 * The catalog must stop pointing to the bytes before they go (V2). If the commit fails,
	 * recovery finds the memory file too short, and does without it.
	 */
	int err = shrinks && node->state & NODE_IN_CATALOG && node->class != CLASS_CACHE
	                  ? commit(engine)
	                  : 0;

	engine_unlock(engine);
	int resized = memory_resize(file, size);

	engine_lock(engine);
	content_release(engine, node);
	return err ? err : resized;
}

/* With `only_grow`, a file that is longer than `size` stays as it is. Waits. */
static int truncate_file(struct engine *engine, const struct caller *caller, struct node *node,
                         uint64_t size, bool only_grow)
{
	int err = size > ENGINE_MAX_FILE_SIZE ? -EFBIG : 0;

	if (!err && is_mapped_writable(node))
		err = content_import_writes(engine, node);
	if (err || size == node->row.size || (only_grow && size < node->row.size))
		return err;
	/* No peer could supply the pages of a changed file. */
	if (size && is_peer_copy(node) && (err = content_materialize(engine, caller, node)))
		return err;
	err = disk_await_room_to_change(engine, caller, node, size, 0);
	if (!err)
		err = content_prepare_change(engine, node);
	if (!err)
		err = node_freeze(engine, caller, node);
	if (err)
		return err;
	err = downloads_stop(engine, caller, node);
	while (!err && node->content.busy)
		err = node_wait(engine, node, caller);
	if (!err && !(only_grow && size <= node->row.size))
		err = resize(engine, node, size);
	node_thaw(engine, node);
	return err;
}

int content_truncate(struct engine *engine, const struct caller *caller, struct node *node,
                     uint64_t size)
{
	assert_locked(engine);
	return truncate_file(engine, caller, node, size, false);
}

/* Whether the range is the whole of an idle page that has its bytes only in a slot. */
static bool may_become_hole(const struct node *node, const struct page *page, uint64_t offset,
                            uint64_t end)
{
	return offset == page_offset(page->index) && end - offset == ENGINE_PAGE && !page->pins &&
	       offset >= node->content.origin_limit &&
	       !(node->state & (NODE_FROZEN | NODE_WRITING_BACK)) &&
	       !(page->flags & (PAGE_RESIDENT | PAGE_LOADING | PAGE_SAVING));
}

/* Holes are left alone, so this costs what the range holds and not what it spans. Waits. */
static int zero_range(struct engine *engine, const struct caller *caller, struct node *node,
                      uint64_t offset, uint64_t end)
{
	const struct content *content = &node->content;
	int err = is_mapped_writable(node) ? content_import_writes(engine, node) : 0;

	if (!err)
		err = disk_await_room_to_change(engine, caller, node, UINT64_MAX, 0);
	if (!err)
		err = content_prepare_change(engine, node);
	while (!err && offset < min_u64(end, node->row.size)) {
		uint32_t index = (uint32_t)(offset / ENGINE_PAGE), at = page_seek(node, index);
		uint64_t stop = min_u64(page_offset(index + 1), min_u64(end, node->row.size));
		struct page *page = page_find(node, index);

		if (!page && page_offset(index) >= content->origin_limit) {
			stop = at < content->page_count ? page_offset(content->pages[at]->index)
			                                : end;
		} else if (page && may_become_hole(node, page, offset, stop)) {
			page_set_slot(engine, page, 0, 0);
			content_changed(engine, node);
		} else if (page_source(node, page, index) != TIER_NONE) {
			err = content_write_zeros(engine, caller, node, offset, stop);
		}
		if (err == -ERESTART)
			err = 0;
		else
			offset = stop;
	}
	return err;
}

/* Nothing is allocated, as writes reserve for themselves; but what can never fit is refused. */
static int check_could_fit(const struct engine *engine, const struct node *node, uint64_t length)
{
	const struct totals *totals = stored_totals(engine);
	/* What can be dropped, now or after its upload, is not in the way. */
	uint64_t taken =
	        excess(engine->disk_budget.used, totals->droppable_bytes + totals->backlog_bytes);
	uint64_t room =
	        excess(engine->disk_budget.limit, taken) + node->content.page_count * ENGINE_PAGE;

	if (node->class == CLASS_CACHE)
		room += engine->memory_budget.limit;
	if (!quota_could_fit(node, excess(length, node->content.local_bytes)))
		return -EDQUOT;
	return length > room ? -ENOSPC : 0;
}

int engine_fallocate(struct handle *handle, const struct caller *caller, int mode, uint64_t offset,
                     uint64_t length)
{
	const int zeroing = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE;
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	if (mode & ~(FALLOC_FL_KEEP_SIZE | zeroing))
		return -EOPNOTSUPP;
	if (!handle->writable)
		return -EBADF;
	if (length > ENGINE_MAX_FILE_SIZE || offset > ENGINE_MAX_FILE_SIZE - length)
		return -EFBIG;
	engine_lock(engine);
	int err = content_await_append(engine, caller, node);

	if (!err)
		err = mode & zeroing ? zero_range(engine, caller, node, offset, offset + length)
		                     : check_could_fit(engine, node, length);
	if (!err && !(mode & (FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE)))
		err = truncate_file(engine, caller, node, offset + length, true);
	return unlock_and_return(engine, err);
}
