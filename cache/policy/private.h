/* The state that policy.c keeps, and that victim.c chooses by. */
#pragma once

#include "cache/core/core.h"
#include "cache/policy/chains.h"
#include "cache/policy/groups.h"
#include "cache/policy/policy.h"
#include "cache/policy/shadow.h"

/* A request is taken to run for this many ticks after it has used a file. */
#define IN_USE_AGE 64
/* How far one walk along a chain goes (E3). */
#define MAX_CHAIN_STEPS 256

enum state {
	STATE_FREE,
	STATE_RANKED,      /* a resident */
	STATE_EVICT_FIRST, /* a resident that goes before all others */
	STATE_EVICTED,     /* a ghost */
	STATE_REMOVED,     /* a ghost that was not the policy's choice */
};

struct policy {
	struct policy_store store;
	struct policy_list ranked[SIZE_CLASSES][HAZARD_GROUPS], evict_first, ghosts;
	uint32_t ranked_at[SIZE_CLASSES];
	uint32_t resident_count, ghost_count;
	double resident_bytes; /* by size class, so within a factor of 1.5 */
	bool overflowed;
	uint32_t weight; /* how many names each stands for: 1, unless the policy sees a sample */

	uint32_t now;                 /* the clock (E4) */
	uint32_t refreshed_at, swept; /* entries up to `swept` are counted for the next refresh */
	struct hazard hazard;
	struct chains chains;
	struct shadow shadow;
};

static inline struct policy_entry *entry_at(const struct policy *policy, uint32_t index)
{
	return &policy->store.entries[index];
}

static inline uint32_t age_of(const struct policy *policy, const struct policy_entry *entry)
{
	return policy->now - (entry->admitted ? entry->admitted_at : entry->used_at);
}

/*
 * The age up to which a file counts as recent. It bounds how far the order on a list may differ
 * from that of last use, and how long an admitted file is spared.
 */
static inline uint32_t recent_period(const struct policy *policy)
{
	return policy->resident_count / 4 + 1;
}

static inline struct policy_list *list_of(struct policy *policy, const struct policy_entry *entry)
{
	if (entry->state == STATE_RANKED)
		return &policy->ranked[entry->list_size_class][entry->list_group];
	return entry->state == STATE_EVICT_FIRST ? &policy->evict_first : &policy->ghosts;
}

/* Moves a ranked entry to the hot side of another, so that it is evicted next after that one. */
void policy_move_behind(struct policy *policy, uint32_t index, uint32_t colder);
/* The resident to evict next, or 0 if there is none. */
uint32_t policy_choose_victim(struct policy *policy);
