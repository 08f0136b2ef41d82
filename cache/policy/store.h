/*
 * The table of the policy's entries, each of which is found by name and is on one list.
 *
 * Links are 32-bit indexes, and 0 is none. Entry 0 stays zeroed, so it can be read as a free entry.
 * Address space is reserved at the start and the hash table grows a bucket at a time, so nothing
 * ever moves and no call takes longer as the store fills (E3).
 */
#pragma once

#include "util/base.h"

#define MIN_CLASS_BYTES (4 * KIB)
#define SIZE_CLASSES 28 /* powers of two */

struct policy_entry {
	uint64_t name, ino;
	uint32_t colder, hotter;       /* on its list */
	uint32_t older, newer;         /* in the shadow */
	uint32_t next;                 /* in its bucket, or among the free entries */
	uint32_t parent, child;        /* in its chain; only hints, as entries are recycled */
	uint32_t used_at, admitted_at; /* by the policy's clock */
	unsigned uses : 4;             /* counts up to MANY_USES */
	unsigned request : 3;          /* enum request_kind */
	unsigned size_class : 5;
	unsigned list_size_class : 5, list_group : 5; /* of a ranked one: its own, or its child's */
	unsigned state : 3;      /* enum state of private.h; 0 while the entry is free */
	bool admitted : 1;       /* by policy_admit(), and not used since */
	bool parent_guessed : 1; /* from the thread that wrote it, and not checked yet */
	bool needs_parent : 1;   /* its last use followed its parent's */
	bool in_shadow : 1;
};

static inline double class_bytes(unsigned size_class)
{
	return (double)(MIN_CLASS_BYTES << size_class);
}

struct policy_list {
	uint32_t coldest, hottest;
};

struct policy_store {
	struct policy_entry *entries; /* 1 to `reached` have been handed out at some time */
	uint32_t *buckets;            /* as many as `reached` */
	uint32_t limit, reached, first_free;
};

/* Makes a store for at most `limit` entries. */
MUST_CHECK int policy_store_open(struct policy_store *store, uint32_t limit);
void policy_store_close(struct policy_store *store);

/* The name's entry, or 0. */
uint32_t policy_store_find(const struct policy_store *store, uint64_t name);
/* A zeroed entry for a name that has none, or 0 if the store is full. */
uint32_t policy_store_add(struct policy_store *store, uint64_t name);
/* Frees an entry, which must be on no list. */
void policy_store_drop(struct policy_store *store, uint32_t index);
/* Gives an entry a name that has none. */
void policy_store_rename(struct policy_store *store, uint32_t index, uint64_t name);

/* Puts an entry on the cold side of `hotter`, or at the hot end if that is 0. */
void policy_store_link(struct policy_store *store, struct policy_list *list, uint32_t index,
                       uint32_t hotter);
void policy_store_unlink(struct policy_store *store, struct policy_list *list, uint32_t index);
