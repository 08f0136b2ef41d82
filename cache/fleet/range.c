/* Pinning a run of local pages, for their bytes and their hashes. */
#include "cache/fleet/private.h"

#include "cache/data/data.h"
#include "cache/node/journal.h"
#include "cache/space/space.h"

/* Below this, a copy costs less than a mapping or a descriptor. */
#define MIN_UNCOPIED (128 * KIB)

static uint64_t range_length(const struct range *range)
{
	return min_u64(page_offset(range->count),
	               excess(range->node->row.size, page_offset(range->first)));
}

/* Gives the hash that was taken when the page came, was saved or was announced, if there is one. */
static bool find_hash(const struct node *node, uint32_t index, uint64_t *out)
{
	const struct page *page = page_find(node, index);
	uint32_t span = page_span(index, node->row.size);

	if (!page || (page->flags & PAGE_RESIDENT ? page->length : page->saved) != span)
		return false;
	if (page->flags & PAGE_HASHED) {
		*out = page->hash;
		return true;
	}
	const struct slot *slot = page->slot ? &node->content.slots[page->slot - 1] : NULL;

	if (!slot || page->flags & PAGE_DIRTY || slot->length != span || page->saved != span)
		return false;
	*out = slot->hash;
	return true;
}

/* Starts loading the page from disk, and as many of the next ones as there is room for. Waits. */
static int load_from_disk(struct engine *engine, const struct caller *caller, struct range *range,
                          uint32_t index)
{
	struct node *node = range->node;
	uint64_t bytes = memory_footprint(engine, page_span(index, node->row.size));
	uint32_t end = index;

	if (!memory_has_room(engine, node, bytes))
		return memory_await_room(engine, caller, node, bytes);
	while (end < range->first + range->count &&
	       page_source(node, page_find(node, end), end) == TIER_DISK)
		end++;
	end = pages_start_loads(engine, node, index, end, true);
	node->sharing.loaded = true;
	return end > index ? 0 : -ENOMEM;
}

/* Waits. */
static int pin_page(struct engine *engine, const struct caller *caller, struct range *range,
                    uint32_t index)
{
	struct node *node = range->node;
	uint64_t revision = node->content.revision;

	for (int err = 0, loads = 0;;) {
		struct page *page = page_find(node, index);
		enum tier source = page_source(node, page, index);
		bool moving = page && page->flags & (PAGE_LOADING | PAGE_DROPPING);

		if (err)
			return err;
		if (source == TIER_REMOTE || node->writers || revision != node->content.revision ||
		    node->state & NODE_FROZEN || !is_linked(node) || engine->halting)
			return -ENOENT;
		if (moving) {
			loads += page->flags & PAGE_LOADING ? 1 : 0;
			err = node_wait(engine, node, caller);
		} else if (source == TIER_DISK) {
			err = loads && page && page->error
			              ? -ENOENT
			              : load_from_disk(engine, caller, range, index);
		} else {
			range->pages[index - range->first] = source == TIER_MEMORY ? page : NULL;
			if (source == TIER_MEMORY)
				page_pin(engine, page);
			return 0;
		}
	}
}

/*
 * Gives the file's descriptor, or maps the bytes if they are yet to be hashed. They are copied if
 * there are few, or holes among them. Called unlocked.
 */
static int expose(struct range *range, struct memory_file *file, const uint32_t *lengths,
                  uint64_t length, bool hashed)
{
	uint64_t offset = page_offset(range->first), filled = 0;
	int err = 0;

	for (uint32_t i = 0; i < range->count; i++)
		filled += lengths[i];
	if (filled == length && length >= MIN_UNCOPIED && hashed) {
		err = memory_acquire(file, &range->fd);
		range->acquired = err ? NULL : file;
		return err;
	}
	if (filled == length && length >= MIN_UNCOPIED) {
		err = memory_window_open(&range->window, file, offset, length, false);
		range->mapped = !err;
		range->data = err ? NULL : memory_window_at(&range->window, offset);
		return err;
	}
	range->data = range->copy = calloc(1, length + 1);
	for (uint32_t i = 0; !err && range->copy && i < range->count; i++)
		if (lengths[i])
			err = memory_read(file, (char *)range->copy + page_offset(i), lengths[i],
			                  offset + page_offset(i));
	return range->copy ? err : -ENOMEM;
}

int range_open(struct engine *engine, const struct caller *caller, struct range *range)
{
	struct node *node = range->node;
	uint64_t revision = node->content.revision;
	uint64_t length = range_length(range);
	uint32_t lengths[RANGE_PAGES] = {0};
	bool known[RANGE_PAGES] = {0}, hashed = true;
	int err = 0;

	assert(range->count <= RANGE_PAGES);
	for (uint32_t i = 0; !err && i < range->count; i++)
		err = pin_page(engine, caller, range, range->first + i);
	if (err || revision != node->content.revision)
		return err ? err : -ENOENT;
	for (uint32_t i = 0; i < range->count; i++) {
		lengths[i] = range->pages[i] ? range->pages[i]->length : 0;
		known[i] = find_hash(node, range->first + i, &range->hashes[i]);
		hashed &= known[i];
	}
	struct memory_file *file = node->content.resident ? node->content.resident->file : NULL;

	engine_unlock(engine);
	err = expose(range, file, lengths, length, hashed);
	for (uint32_t i = 0; !err && i < range->count; i++)
		if (!known[i])
			range->hashes[i] = page_hash((const char *)range->data + page_offset(i),
			                             page_span(i, length));
	engine_lock(engine);
	/* The hashes are the version's only if no writer came meanwhile. A later one fails them. */
	if (err || node->writers || revision != node->content.revision)
		return err ? err : -ENOENT;
	for (uint32_t i = 0; i < range->count; i++) {
		if (known[i] || !range->pages[i] || lengths[i] != page_span(i, length))
			continue;
		range->pages[i]->hash = range->hashes[i];
		range->pages[i]->flags |= PAGE_HASHED;
		journal_note_page(engine, range->pages[i]);
	}
	return 0;
}

void range_close(struct engine *engine, struct range *range)
{
	struct node *node = range->node;

	if (range->acquired || range->mapped || range->copy) {
		engine_unlock(engine);
		if (range->acquired)
			memory_release(range->acquired);
		if (range->mapped)
			memory_window_close(&range->window);
		free(range->copy);
		engine_lock(engine);
	}
	for (uint32_t i = 0; i < range->count; i++) {
		struct page *page = node->sharing.loaded ? page_find(node, range->first + i) : NULL;

		if (page && !node->handles)
			page->flags &= ~PAGE_READ_AHEAD;
		if (range->pages[i])
			page_unpin(engine, range->pages[i]);
	}
	if (!node->sharing.loaded || !node->content.resident || node->handles || engine->halting ||
	    node->row.pin == TIER_MEMORY || node->state & (NODE_PREFETCHED | NODE_WARMING))
		return;
	node->content.resident->cursor = range->first;
	node_evict_pages(engine, node, range_length(range));
}

/* Waits. */
static int hash_page(struct engine *engine, struct node *node, uint32_t index, uint64_t *out)
{
	struct range range = {.node = node, .first = index, .count = 1};

	if (find_hash(node, index, out))
		return 0;
	int err = range_open(engine, &engine->background, &range);

	*out = range.hashes[0];
	range_close(engine, &range);
	return err;
}

int checksum_compute(struct engine *engine, struct node *node)
{
	uint64_t revision = node->content.revision;
	uint32_t count = pages_in(node->row.size);
	uint64_t *hashes = malloc((count + 1) * sizeof(*hashes));
	int err = hashes ? 0 : -ENOMEM;

	for (uint32_t index = 0; !err && index < count; index++)
		err = revision == node->content.revision
		              ? hash_page(engine, node, index, &hashes[index])
		              : -ENOENT;
	if (!err && (node->writers || revision != node->content.revision))
		err = -ENOENT;
	if (!err) {
		node->sharing.checksum = checksum_add_up(hashes, count);
		node->sharing.checksum_revision = revision;
	}
	free(hashes);
	return err;
}
