/*
 * A record of uses: when some node last read each of a set of `cache` files.
 *
 *   .tierfs/uses/TIME-NODE
 *
 * TIME is in nanoseconds by the remote's clock, and NODE is the writer's id. Each has 16 hex
 * digits. The body is the line "tierfs uses 1", and then 12 bytes for each file, in ascending order
 * of the first field:
 *
 *   8 bytes  the XXH3 hash of the file's key, without the remote's prefix
 *   4 bytes  the time of the use, in seconds since 1970 by the remote's clock, rounded up
 *
 * Both are little-endian. Readers leave a record with another first line alone, so a later release
 * can add some. Nothing here needs the engine.
 */
#pragma once

#include "util/base.h"

#define USES_PREFIX ".tierfs/uses/"
/* A set keeps only the latest so many uses. */
#define MAX_USES (1 << 22)
#define USE_RECORD_MAX (64 + 12 * (size_t)MAX_USES)

struct use {
	uint64_t hash;
	uint32_t time;
};

/* Sorted by hash, with no hash twice. Zeroed, it is empty. The owner frees `all`. */
struct use_set {
	struct use *all;
	size_t count;
};

/* Sorts uses that have different hashes into a set. */
void use_set_sort(struct use_set *set);
/* The time of the use with this hash, or 0. */
uint32_t use_set_find(const struct use_set *set, uint64_t hash);
/* Adds `more` to the set, which keeps the later use of each file, and the latest `limit` files. */
MUST_CHECK int use_set_merge(struct use_set *set, const struct use_set *more, size_t limit);

/* The caller frees the result. NULL without memory. */
char *use_record_encode(const struct use_set *set, size_t *size);
/*
 * Times after `latest` become that, so a wrong clock cannot keep a file for ever. -EPROTO for a
 * record of another version, and -EUCLEAN for a damaged one.
 */
MUST_CHECK int use_record_decode(const char *data, size_t size, uint32_t latest,
                                 struct use_set *out);
