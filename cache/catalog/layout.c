/* Reading and writing the words of a stored version. */
#include "cache/catalog/layout.h"

#include "cache/engine.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

#define MIRRORS_OBJECT 1
#define PLACED 2

/* The position of an extent's first word, or with `count`, that of the hash. */
static size_t word_of(const struct stored_version *version, size_t at)
{
	return version->placed ? 5 + 5 * at : 4 + 3 * at;
}

static uint64_t hash_words(const uint64_t *words, size_t count)
{
	return htole64(XXH3_64bits(words, count * sizeof(*words)));
}

struct stored_extent layout_extent(const struct stored_version *version, uint32_t at)
{
	const uint64_t *words = version->words + word_of(version, at);
	uint64_t numbers = le64toh(words[0]), lengths = le64toh(words[1]);
	uint64_t place = version->placed ? le64toh(words[3]) : 0;

	return (struct stored_extent){
	        .index = (uint32_t)(numbers >> 32),
	        .slot = (uint32_t)numbers,
	        .length = (uint32_t)(lengths >> 32),
	        .slot_length = (uint32_t)lengths,
	        .hash = le64toh(words[2]),
	        .place = {version->placed ? le64toh(words[4]) : 0, (uint32_t)place,
	                  (uint32_t)(place >> 32)},
	};
}

int layout_read(struct blob blob, struct stored_version *out)
{
	uint64_t *words = blob.data;
	size_t count = excess(blob.size / sizeof(*words), 1); /* without the hash */

	if (blob.size % sizeof(*words) || count < 4 || words[count] != hash_words(words, count))
		return -EUCLEAN;
	*out = (struct stored_version){
	        .size = le64toh(words[0]),
	        .origin_limit = le64toh(words[1]),
	        .memory_id = le64toh(words[2]),
	        .mirrors_object = le64toh(words[3]) & MIRRORS_OBJECT,
	        .placed = le64toh(words[3]) & PLACED,
	        .words = words,
	};
	out->store_drives = out->placed ? le64toh(words[4]) : 1;
	out->count =
	        (uint32_t)(excess(count, word_of(out, 0)) / (word_of(out, 1) - word_of(out, 0)));
	if (word_of(out, out->count) != count)
		return -EUCLEAN;
	for (uint32_t i = 0; i < out->count; i++) {
		struct stored_extent extent = layout_extent(out, i);

		if (extent.length > ENGINE_PAGE || extent.slot_length > ENGINE_PAGE ||
		    extent.place.drive >= MAX_DRIVES || extent.place.cell >= SLAB_CELLS)
			return -EUCLEAN;
	}
	return 0;
}

int layout_begin(struct stored_version *version)
{
	uint64_t *words = malloc((word_of(version, version->count) + 1) * sizeof(*words));

	if (!words)
		return -ENOMEM;
	words[0] = htole64(version->size);
	words[1] = htole64(version->origin_limit);
	words[2] = htole64(version->memory_id);
	words[3] = htole64((version->mirrors_object ? MIRRORS_OBJECT : 0) |
	                   (version->placed ? PLACED : 0));
	if (version->placed)
		words[4] = htole64(version->store_drives);
	version->words = words;
	return 0;
}

void layout_set_extent(struct stored_version *version, uint32_t at, struct stored_extent extent)
{
	uint64_t *words = version->words + word_of(version, at);

	words[0] = htole64((uint64_t)extent.index << 32 | extent.slot);
	words[1] = htole64((uint64_t)extent.length << 32 | extent.slot_length);
	words[2] = htole64(extent.hash);
	if (version->placed) {
		words[3] = htole64((uint64_t)extent.place.drive << 32 | extent.place.cell);
		words[4] = htole64(extent.place.slab);
	}
}

struct blob layout_finish(const struct stored_version *version)
{
	size_t count = word_of(version, version->count);

	version->words[count] = hash_words(version->words, count);
	return (struct blob){version->words, (count + 1) * sizeof(*version->words)};
}
