/* Taking in what the kernel or a client has written to a memory file, unseen by the engine. */
#include "cache/node/private.h"

int page_adopt(struct engine *engine, struct node *node, uint32_t index)
{
	uint32_t span = page_span(index, node->row.size);
	struct page *page;
	int err = page_make(node, index, &page);

	if (err)
		return err;
	page->length = span;
	page_set_charge(engine, page,
	                (uint32_t)max_u64(page->charge, memory_footprint(engine, span)));
	if (node->class != CLASS_CACHE || page->reserved)
		page_set_reserved(engine, page, (uint32_t)max_u64(page->reserved, footprint(span)));
	page_make_dirty(engine, page);
	return 0;
}

/* 1 if the page is no longer what the engine knows, and 0 if it is. Waits. */
static int page_has_changed(struct engine *engine, struct node *node, uint32_t index, void *buffer)
{
	const struct page *page = page_find(node, index);
	struct memory_file *file = node->content.resident->file;
	uint32_t span = page_span(index, node->row.size);

	if (!page || page->flags & PAGE_DIRTY || page->length != span)
		return 1;
	const struct slot *slot = page->slot ? &node->content.slots[page->slot - 1] : NULL;
	bool by_slot = slot && slot->length == span && page->saved == span;
	uint64_t known = by_slot ? slot->hash : page->hash;

	if (!by_slot && !(page->flags & PAGE_HASHED))
		return 1;
	engine_unlock(engine);
	int err = memory_read(file, buffer, span, page_offset(index));
	bool changed = !err && page_hash(buffer, span) != known;

	engine_lock(engine);
	return err ? err : changed;
}

static int import_pages(struct engine *engine, struct node *node, bool *changed)
{
	struct memory_file *file = node->content.resident->file;
	void *buffer = NULL;
	int err = 0;

	for (uint32_t index = 0; !err && index < pages_in(node->row.size); index++) {
		const struct page *page = page_find(node, index);
		uint64_t data = page_offset(index);

		if (!page || !(page->flags & PAGE_RESIDENT))
			err = memory_next_data(file, data, &data);
		if (err || data >= node->row.size)
			break;
		index = (uint32_t)(data / ENGINE_PAGE);
		if (!buffer && page && !(page->flags & PAGE_DIRTY) &&
		    !(buffer = malloc(ENGINE_PAGE)))
			return -ENOMEM;
		err = page_has_changed(engine, node, index, buffer);
		if (err > 0) {
			*changed = true;
			err = page_adopt(engine, node, index);
		}
	}
	free(buffer);
	return err;
}

int content_import_writes(struct engine *engine, struct node *node)
{
	uint64_t size = 0;
	bool changed = false;

	while (node->state & NODE_FROZEN)
		node_wait(engine, node, NULL);
	if (!is_mapped_writable(node))
		return 0;
	node->content.busy++;
	int err = memory_size(node->content.resident->file, &size);
	bool grew = !err && node->content.resident->loan.direct && size > node->row.size;

	if (grew)
		node->row.size = min_u64(size, ENGINE_MAX_FILE_SIZE);
	if (!err)
		err = import_pages(engine, node, &changed);
	if (changed) {
		int64_t mtime = node->row.mtime;
		bool known_change = node->state & NODE_WRITTEN && !grew;

		node->state |= NODE_WRITTEN;
		content_changed(engine, node);
		/* A dirty page only may have changed, and must not undo a utimes(). */
		if (known_change)
			node->row.mtime = mtime;
	}
	content_release(engine, node);
	return err;
}
