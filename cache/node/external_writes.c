/* Importing what the kernel or a client has written to a memory file without telling the engine. */
#include "cache/node/private.h"

/*
 * Returns 1 if the page's bytes may differ from those that the engine knows, and 0 if their hash
 * shows that they do not. *buffer is allocated when it is first needed. Waits.
 */
static int page_has_changed(struct engine *engine, struct node *node, uint32_t index, void **buffer)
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
	if (!*buffer && !(*buffer = malloc(ENGINE_PAGE)))
		return -ENOMEM;
	engine_unlock(engine);
	int err = memory_read(file, *buffer, span, page_offset(index));
	bool changed = !err && page_hash(*buffer, span) != known;

	engine_lock(engine);
	return err ? err : changed;
}

/* Finds the first offset, from page `index` on, at which the memory file may have bytes. Waits. */
static int find_data(struct engine *engine, struct node *node, uint32_t index, uint64_t *offset)
{
	const struct page *page = page_find(node, index);
	struct memory_file *file = node->content.resident->file;

	*offset = page_offset(index);
	if (page && page->flags & PAGE_RESIDENT)
		return 0;
	engine_unlock(engine);
	int err = memory_next_data(file, page_offset(index), offset);

	engine_lock(engine);
	return err;
}

/* Finds how long direct writers have made the file, which is 0 if it has none. Waits. */
static int find_direct_size(struct engine *engine, struct node *node, uint64_t *size)
{
	struct memory_file *file = node->content.resident->file;

	engine_unlock(engine);
	int err = memory_size(file, size);

	engine_lock(engine);
	*size = !err && has_direct_writer(node) ? min_u64(*size, ENGINE_MAX_FILE_SIZE) : 0;
	return err;
}

static void note_write(struct engine *engine, struct node *node, uint64_t offset, bool grew)
{
	int64_t mtime = node->row.mtime;
	bool known_change = node->state & NODE_WRITTEN && !grew;

	node->state |= NODE_WRITTEN;
	content_changed_from(engine, node, offset);
	/* A page that was dirty already may be unchanged, and must not undo a utimes(). */
	if (known_change)
		node->row.mtime = mtime;
}

/* Imports one page, and grows the file over it, as far as `size`. Waits. */
static int import_page(struct engine *engine, struct node *node, uint32_t index, uint64_t size,
                       void **buffer)
{
	uint64_t end = min_u64(size, page_offset(index + 1));
	int changed = end > node->row.size ? 1 : page_has_changed(engine, node, index, buffer);

	if (changed <= 0 || !is_mapped_writable(node))
		return changed < 0 ? changed : 0;
	bool grew = end > node->row.size;

	if (grew)
		node->row.size = end;
	int err = page_adopt(engine, node, index);

	note_write(engine, node, page_offset(index), grew);
	return err;
}

/*
 * Other threads run between the pages, so the file grows a page at a time, and never has a size
 * that covers bytes which are yet to be imported. If the loan ends meanwhile, the thread that ended
 * it has imported everything, and pages may have been evicted since, so this one stops.
 */
static int import_pages(struct engine *engine, struct node *node, uint64_t size)
{
	void *buffer = NULL;
	int err = 0;

	for (uint32_t index = 0; !err && index < pages_in(max_u64(size, node->row.size)); index++) {
		uint64_t offset;

		err = find_data(engine, node, index, &offset);
		if (err || !is_mapped_writable(node) || offset >= max_u64(size, node->row.size))
			break;
		index = (uint32_t)(offset / ENGINE_PAGE);
		err = import_page(engine, node, index, size, &buffer);
	}
	free(buffer);
	/* The file may end in a hole. */
	if (!err && is_mapped_writable(node) && size > node->row.size) {
		uint64_t old_size = node->row.size;

		node->row.size = size;
		note_write(engine, node, old_size, true);
	}
	return err;
}

int content_import_writes(struct engine *engine, struct node *node)
{
	uint64_t size = 0;

	assert_locked(engine);
	while (node->state & NODE_FROZEN)
		node_wait(engine, node, NULL);
	if (!is_mapped_writable(node))
		return 0;
	/* While the content is busy, it keeps its resident file and cannot be truncated. */
	node->content.busy++;
	int err = find_direct_size(engine, node, &size);

	if (!err)
		err = import_pages(engine, node, size);
	content_release(engine, node);
	return err;
}
