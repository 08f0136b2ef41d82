/* An intrusive hash table. The caller hashes, and compares the entries that share a hash. */
#pragma once

#include "util/base.h"

struct table_link {
	struct table_link *next;
	uint64_t hash;
};

struct table {
	struct table_link **buckets;
	size_t mask, count;
};

MUST_CHECK int table_init(struct table *table);
void table_free(struct table *table);
/* Adding cannot fail: if there is no memory to grow the table, its chains just get longer. */
void table_add(struct table *table, struct table_link *link, uint64_t hash);
void table_remove(struct table *table, struct table_link *link);
/* Returns the first entry with this hash, or the next one after `after`, or NULL. */
struct table_link *table_find(const struct table *table, uint64_t hash,
                              const struct table_link *after);

/* This hash is a bijection, so entries with equal hashes need no further comparison. */
static inline uint64_t table_hash_number(uint64_t number)
{
	number *= 0x9e3779b97f4a7c15;
	return number ^ number >> 32;
}
