/*
 * The policy's entries: found by name, and each on one list. Links are 32-bit indexes, and 0 is
 * none. Address space is reserved at the start and the hash table grows a bucket at a time, so
 * nothing ever moves and no call takes longer as the store fills.
 */
#pragma once

#include "util/base.h"

struct policy_entry {
	uint64_t name, ino;
	uint32_t colder, hotter; /* on its list */
	uint32_t chained;        /* the next in its bucket, or the next free entry */
	uint32_t parent, child;  /* in its chain; hints, as entries are recycled */
	uint32_t used_at, admitted_at;
	uint8_t uses; /* saturates */
	uint8_t scale;
	uint8_t state; /* 0 while the entry is free */
	bool awaited;  /* admitted, and not used since */
};

struct policy_list {
	uint32_t coldest, hottest;
};

struct policy_store {
	struct policy_entry *entries; /* 1 to `reached` have been handed out at some time */
	uint32_t *buckets;            /* as many as `reached` */
	uint32_t limit, reached, first_free;
};

MUST_CHECK int policy_store_open(struct policy_store *store, uint32_t limit);
void policy_store_close(struct policy_store *store);

uint32_t policy_store_find(const struct policy_store *store, uint64_t name);
/* A zeroed entry for a name that has none, or 0 if the store is full. */
uint32_t policy_store_add(struct policy_store *store, uint64_t name);
/* The entry must be on no list. */
void policy_store_drop(struct policy_store *store, uint32_t index);
/* To a name that has no entry. */
void policy_store_rename(struct policy_store *store, uint32_t index, uint64_t name);

/* Puts an entry on the cold side of `hotter`, or at the hot end if that is 0. */
void policy_store_link(struct policy_store *store, struct policy_list *list, uint32_t index,
                       uint32_t hotter);
void policy_store_unlink(struct policy_store *store, struct policy_list *list, uint32_t index);
