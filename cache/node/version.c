/* Taking, comparing, storing and restoring versions. catalog/layout.h has their stored form. */
#include "cache/node/private.h"

static struct version *version_new(size_t extents)
{
	struct version *version = calloc(1, sizeof(*version) + extents * sizeof(struct extent));

	if (version)
		version->references = 1;
	return version;
}

int version_take(struct node *node, uint64_t size, bool memory, struct version **out)
{
	struct content *content = &node->content;
	uint32_t count = page_seek(node, pages_in(size));
	struct version *version = version_new(count);

	if (!version)
		return -ENOMEM;
	version->size = size;
	version->origin_limit = min_u64(content->origin_limit, size);
	version->revision = content->revision;
	version->mirrors_object = is_synced(node);
	for (uint32_t i = 0; i < count; i++) {
		const struct page *page = content->pages[i];
		struct extent extent = {page->index, page->slot, page->saved};

		if (memory && page->flags & PAGE_DIRTY && page->length) {
			extent = (struct extent){page->index, 0, page->length};
			version->memory_id = memory_file_id(content->resident->file);
			content->resident->recorded = true;
		} else if (page->slot) {
			content->slots[page->slot - 1].references++;
		} else {
			continue;
		}
		extent.length = (uint32_t)min_u64(extent.length, page_span(page->index, size));
		version->extents[version->count++] = extent;
	}
	*out = version;
	return 0;
}

struct version *version_hold(struct version *version)
{
	version->references++;
	return version;
}

struct version *version_prefix(struct node *node, struct version *version, uint64_t size)
{
	if (size >= version->size)
		return version_hold(version);
	struct version *prefix = version_new(version->count);

	if (!prefix)
		return NULL;
	prefix->size = size;
	prefix->origin_limit = min_u64(version->origin_limit, size);
	prefix->slots_synced = version->slots_synced;
	for (uint32_t i = 0; i < version->count && version->extents[i].index < pages_in(size);
	     i++) {
		struct extent extent = version->extents[i];

		extent.length = (uint32_t)min_u64(extent.length, page_span(extent.index, size));
		node->content.slots[extent.slot - 1].references++;
		prefix->extents[prefix->count++] = extent;
	}
	return prefix;
}

void version_put(struct engine *engine, struct node *node, struct version *version)
{
	if (!version || --version->references)
		return;
	for (uint32_t i = 0; i < version->count; i++)
		if (version->extents[i].slot)
			slot_put(engine, node, version->extents[i].slot);
	free(version);
}

bool version_has_slots(const struct version *version)
{
	for (uint32_t i = 0; i < version->count; i++)
		if (version->extents[i].slot)
			return true;
	return false;
}

bool versions_share_layout(const struct version *a, const struct version *b)
{
	return a->size == b->size && a->origin_limit == b->origin_limit && a->count == b->count &&
	       !memcmp(a->extents, b->extents, a->count * sizeof(struct extent));
}

bool versions_match(const struct version *a, const struct version *b)
{
	return a->revision == b->revision && versions_share_layout(a, b);
}

static int compare_index(const void *key, const void *element)
{
	uint32_t index = *(const uint32_t *)key, other = ((const struct extent *)element)->index;

	return (index > other) - (index < other);
}

const struct extent *version_find(const struct version *version, uint32_t index)
{
	return version ? bsearch(&index, version->extents, version->count, sizeof(struct extent),
	                         compare_index)
	               : NULL;
}

/* The disk space of the slots that `version` has and `counted` does not. Either may be NULL. */
static uint64_t slot_bytes(const struct content *content, const struct version *version,
                           const struct version *counted)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; version && version != counted && i < version->count; i++) {
		const struct extent *extent = &version->extents[i];
		const struct extent *other = version_find(counted, extent->index);

		if (extent->slot && !(other && other->slot == extent->slot))
			bytes += footprint(content->slots[extent->slot - 1].length);
	}
	return bytes;
}

uint64_t versions_disk_bytes(const struct node *node)
{
	const struct content *content = &node->content;

	return slot_bytes(content, content->durable, NULL) +
	       slot_bytes(content, content->committed, content->durable);
}

static struct stored_extent stored_extent_of(const struct content *content,
                                             const struct extent *extent)
{
	struct slot slot = extent->slot ? content->slots[extent->slot - 1] : (struct slot){0};

	return (struct stored_extent){extent->index, extent->slot, extent->length,
	                              slot.length,   slot.hash,    slot.place};
}

int version_encode(const struct node *node, const struct version *version, struct blob *out)
{
	const struct content *content = &node->content;
	struct stored_version stored = {
	        .size = version->size,
	        .origin_limit = version->origin_limit,
	        .memory_id = version->memory_id,
	        .store_drives = content->store_drives,
	        .mirrors_object = version->mirrors_object,
	        /* Only a first page can be in a slab. */
	        .placed =
	                content->store_drives > 1 ||
	                (version->count && stored_extent_of(content, version->extents).place.slab),
	        .count = version->count,
	};
	int err = layout_begin(&stored);

	if (err)
		return err;
	for (uint32_t i = 0; i < version->count; i++)
		layout_set_extent(&stored, i, stored_extent_of(content, &version->extents[i]));
	*out = layout_finish(&stored);
	return 0;
}

static int decode_extent(struct content *content, struct stored_extent stored,
                         struct version *version)
{
	int err = slots_extend(content, stored.slot);

	if (!err && stored.slot) {
		struct slot *slot = &content->slots[stored.slot - 1];

		content->live_slots += !slot->references++;
		slot->length = stored.slot_length;
		slot->hash = stored.hash;
		slot->place = stored.place;
	}
	if (!err)
		version->extents[version->count++] =
		        (struct extent){stored.index, stored.slot, stored.length};
	return err;
}

/* A cell that the slab's bitmap lacks may be another file's by now. */
static bool has_its_cells(const struct engine *engine, const struct stored_version *stored)
{
	struct stored_extent first =
	        stored->count ? layout_extent(stored, 0) : (struct stored_extent){0};

	return !first.place.slab || cell_is_live(engine, first.place, footprint(first.slot_length));
}

int version_decode(struct engine *engine, struct node *node, struct blob blob, struct version **out)
{
	struct stored_version stored;
	int err = layout_read(blob, &stored);

	if (err || !has_its_cells(engine, &stored))
		return -EUCLEAN;
	struct version *version = version_new(stored.count);

	if (!version)
		return -ENOMEM;
	version->size = stored.size;
	version->origin_limit = stored.origin_limit;
	version->memory_id = stored.memory_id;
	version->mirrors_object = stored.mirrors_object;
	version->slots_synced = !version->mirrors_object;
	node->content.store_drives |= node->row.store ? stored.store_drives : 0;
	for (uint32_t i = 0; !err && i < stored.count; i++)
		err = decode_extent(&node->content, layout_extent(&stored, i), version);
	*out = version;
	return err;
}

int content_restore(struct engine *engine, struct node *node, const struct version *version)
{
	node->row.size = version->size;
	node->content.origin_limit = version->origin_limit;
	for (uint32_t i = 0; i < version->count; i++) {
		const struct extent *extent = &version->extents[i];
		uint32_t span = page_span(extent->index, version->size);
		struct page *page;
		int err = page_make(node, extent->index, &page);

		if (err)
			return err;
		if (extent->slot) {
			node->content.slots[extent->slot - 1].references++;
			page->slot = extent->slot;
			page->saved = extent->length;
			page_recount(engine, page);
			continue;
		}
		/* Writes that came after the commit may have gone anywhere in the page. */
		page->length = span;
		page_set_charge(engine, page, (uint32_t)memory_footprint(engine, span));
		page_make_dirty(engine, page);
		if (node->class != CLASS_CACHE)
			page_set_reserved(engine, page, footprint(span));
	}
	return 0;
}
