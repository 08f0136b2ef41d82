/*
 * What each file counts towards the bounds of the directories above it, and the table of the sums,
 * which has a row for each account that holds anything (K3). cache/node/accounts.h has the terms.
 * Another table has the evictable files of each account, by `used`. Format 1 has none of this.
 */
#pragma once

#include "cache/catalog/catalog.h"

/* The usage of many files, summed. */
struct usage {
	uint64_t local_bytes[USAGE_KINDS];
	uint64_t remote_bytes;
};

/* Adds `part` if `sign` is 1, and subtracts it if `sign` is UINT64_MAX. */
static inline void usage_add(struct usage *usage, const struct usage *part, uint64_t sign)
{
	for (enum usage_kind kind = 0; kind < USAGE_KINDS; kind++)
		usage->local_bytes[kind] += sign * part->local_bytes[kind];
	usage->remote_bytes += sign * part->remote_bytes;
}

static inline struct usage usage_of(const struct file_usage *usage)
{
	struct usage sum = {.remote_bytes = usage->remote_bytes};

	sum.local_bytes[usage->kind] = usage->local_bytes;
	return sum;
}

/* False until a catalog of format 1 has been upgraded. Any thread may ask. */
bool catalog_has_usage(const struct catalog *catalog);
/* Visits the sums, without those of nested accounts. Only for the owner of the writing side. */
MUST_CHECK int catalog_each_account(struct catalog *catalog,
                                    int (*visit)(void *context, uint64_t account,
                                                 const struct usage *usage),
                                    void *context);

/* These two are of the reading side. */

/* Finds the account's first evictable row after *position, by `used`. -ENOENT at the end. */
MUST_CHECK int catalog_next_evictable(struct catalog *catalog, uint64_t account,
                                      struct position *position);
/* Visits every row that has an account. It reads the whole catalog, and is for checks. */
MUST_CHECK int catalog_each_file_usage(struct catalog *catalog,
                                       int (*visit)(void *context, uint64_t ino,
                                                    const struct file_usage *usage),
                                       void *context);
