/*
 * Taking, comparing, storing and restoring versions. The catalog stores one as little-endian 64-bit
 * words:
 *
 *   size, origin_limit, memory_id, mirrors_object
 *   for each extent: index << 32 | slot, length << 32 | the slot's length, the slot's XXH3
 *   XXH3 of all the words before
 */
#include "cache/node/private.h"

#include <endian.h>

#define HEADER_WORDS 4
#define EXTENT_WORDS 3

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

int version_encode(const struct node *node, const struct version *version, struct blob *out)
{
	size_t count = HEADER_WORDS + EXTENT_WORDS * (size_t)version->count;
	uint64_t *words = malloc((count + 1) * sizeof(*words)), *word = words;

	if (!words)
		return -ENOMEM;
	*word++ = htole64(version->size);
	*word++ = htole64(version->origin_limit);
	*word++ = htole64(version->memory_id);
	*word++ = htole64(version->mirrors_object);
	for (uint32_t i = 0; i < version->count; i++) {
		const struct extent *extent = &version->extents[i];
		struct slot slot =
		        extent->slot ? node->content.slots[extent->slot - 1] : (struct slot){0};

		*word++ = htole64((uint64_t)extent->index << 32 | extent->slot);
		*word++ = htole64((uint64_t)extent->length << 32 | slot.length);
		*word++ = htole64(slot.hash);
	}
	*word = htole64(page_hash(words, count * sizeof(*words)));
	*out = (struct blob){words, (count + 1) * sizeof(*words)};
	return 0;
}

static int decode_extent(struct content *content, const uint64_t *words, struct version *version)
{
	uint64_t place = le64toh(words[0]), lengths = le64toh(words[1]);
	struct extent extent = {(uint32_t)(place >> 32), (uint32_t)place,
	                        (uint32_t)(lengths >> 32)};

	if (extent.length > ENGINE_PAGE || (uint32_t)lengths > ENGINE_PAGE)
		return -EUCLEAN;
	int err = slots_extend(content, extent.slot);

	if (!err && extent.slot) {
		struct slot *slot = &content->slots[extent.slot - 1];

		content->live_slots += !slot->references++;
		slot->length = (uint32_t)lengths;
		slot->hash = le64toh(words[2]);
	}
	if (!err)
		version->extents[version->count++] = extent;
	return err;
}

int version_decode(struct node *node, struct blob blob, struct version **out)
{
	const uint64_t *words = blob.data;
	size_t count = excess(blob.size / sizeof(*words), 1); /* without the hash */

	if (blob.size % sizeof(*words) || count < HEADER_WORDS ||
	    (count - HEADER_WORDS) % EXTENT_WORDS ||
	    le64toh(words[count]) != page_hash(words, count * sizeof(*words)))
		return -EUCLEAN;
	struct version *version = version_new((count - HEADER_WORDS) / EXTENT_WORDS);
	int err = 0;

	if (!version)
		return -ENOMEM;
	version->size = le64toh(words[0]);
	version->origin_limit = le64toh(words[1]);
	version->memory_id = le64toh(words[2]);
	version->mirrors_object = words[3] != 0;
	version->slots_synced = !version->mirrors_object;
	for (size_t at = HEADER_WORDS; !err && at < count; at += EXTENT_WORDS)
		err = decode_extent(&node->content, words + at, version);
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
