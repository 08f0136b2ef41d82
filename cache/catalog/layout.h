/*
 * How a row stores a version of its file, as little-endian 64-bit words:
 *
 *   size, origin_limit, memory_id, mirrors_object | placed << 1
 *   if placed: a mask of the drives that may have the file's disk file
 *   for each extent: index << 32 | slot, length << 32 | the slot's length, the slot's XXH3
 *     and if placed: drive << 32 | cell, slab
 *   XXH3 of all the words before
 *
 * A version that is not placed has every slot in its disk file on drive 0. Format 1 has no other.
 */
#pragma once

#include "backends/disk/disk.h"
#include "cache/catalog/row.h"

/* A slab has this many cells, all of one size: that of their slots, rounded up to a block. */
#define SLAB_CELLS 16384

/* Where a slot is. */
struct slot_place {
	uint64_t slab; /* 0 for a slot in its file's own disk file */
	uint32_t cell;
	uint32_t drive;
};

struct stored_version {
	uint64_t size, origin_limit, memory_id, store_drives;
	bool mirrors_object, placed;
	uint32_t count;
	uint64_t *words;
};

struct stored_extent {
	uint32_t index, slot, length, slot_length;
	uint64_t hash;
	struct slot_place place;
};

/* Checks the blob, and points into it. -EUCLEAN if it is damaged. */
MUST_CHECK int layout_read(struct blob blob, struct stored_version *out);
struct stored_extent layout_extent(const struct stored_version *version, uint32_t at);

/* Allocates version->words. Every extent is then to be set, before the blob is finished. */
MUST_CHECK int layout_begin(struct stored_version *version);
void layout_set_extent(struct stored_version *version, uint32_t at, struct stored_extent extent);
struct blob layout_finish(const struct stored_version *version);
