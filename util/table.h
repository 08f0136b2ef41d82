/* An intrusive hash table. The caller hashes, and compares the entries that share a hash. */
#pragma once

#include "util/base.h"

struct table_link {
	struct table_link *next;
	uint64_t hash;
};

struct table {
	struct table_link ***segments;
	size_t buckets, count;
	size_t mask; /* of a hash: one less than `buckets` rounded up to a power of two */
};

MUST_CHECK int table_init(struct table *table);
void table_free(struct table *table);
/* Adding cannot fail: if there is no memory to grow the table, its chains just get longer. */
void table_add(struct table *table, struct table_link *link, uint64_t hash);
void table_remove(struct table *table, struct table_link *link);
/* Returns the first entry with this hash, or the next one after `after`, or NULL. */
struct table_link *table_find(const struct table *table, uint64_t hash,
                              const struct table_link *after);

/*
 * The first entry of a bucket, or NULL. An entry only ever moves to a later bucket, so a walk of
 * the buckets in order misses none that stays in the table, even if others are added on the way.
 */
struct table_link *table_bucket(const struct table *table, size_t index);

/* This hash is a bijection, so entries with equal hashes need no further comparison. */
static inline uint64_t table_hash_number(uint64_t number)
{
	number *= 0x9e3779b97f4a7c15;
	return number ^ number >> 32;
}
