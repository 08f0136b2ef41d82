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
/* Cannot fail: a table that cannot grow gets slower. */
void table_add(struct table *table, struct table_link *link, uint64_t hash);
void table_remove(struct table *table, struct table_link *link);
/* The first entry with this hash, or the next after `after`. */
struct table_link *table_find(const struct table *table, uint64_t hash,
                              const struct table_link *after);

/* A bijection, so that equal hashes mean equal numbers. */
static inline uint64_t table_hash_number(uint64_t number)
{
	number *= 0x9e3779b97f4a7c15;
	return number ^ number >> 32;
}
