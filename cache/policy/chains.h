/*
 * Finding the block that comes before another in its chain: its parent. Clients do not say.
 *
 * The first guess is the thread's previous file. That is wrong where requests share a thread, or
 * one request is spread over a pool of threads. It shows when blocks are read without their
 * supposed parents, and threads are then no longer trusted. A block that is used again can do
 * without threads: its parent is the one that was used just before it both this time and the last.
 */
#pragma once

#include "cache/policy/policy.h"
#include "cache/policy/store.h"

/* How many client threads' runs are followed at once. */
#define RUN_SLOTS 1024
/* How many uses may lie between a block's and its parent's, for it to be found without threads. */
#define CHAIN_REACH 32

/* The blocks that a client thread has used in a row. */
struct run {
	uint32_t thread;
	uint32_t previous;            /* the entry that it used last */
	uint32_t misses, last_misses; /* since the previous file, and just before it */
	uint32_t unclosed;            /* files that it has created, and whose uses are to come */
	uint32_t began_at;
	uint32_t length; /* of the chain that ends in `previous` */
	uint32_t added;  /* the new blocks before the latest */
	bool extends;    /* it has used blocks of an earlier request */
	bool searched;   /* it had more misses before its latest file than before the previous */
	bool wrote;      /* the previous use was a write */
};

/* A use of a file that had been used before. */
struct reuse {
	uint32_t index, used_before_at;
	uint32_t length; /* of the chain that ends in it */
};

/* A zeroed one is ready for use. */
struct chains {
	struct run runs[RUN_SLOTS];
	double wrong_guesses; /* their recent share */
	struct reuse
	        reuses[CHAIN_REACH]; /* the latest; one that has been given a child has index 0 */
	unsigned next_reuse;
};

/* What a use continues. */
struct link {
	struct run *run;
	uint32_t parent; /* or 0 */
	bool follows;    /* the thread's previous file, whether threads are trusted or not */
	bool cut;        /* the chain has become too long, and begins anew here */
};

/*
 * Notes a use, before the entry's `uses` and `used_at` show it, and sets the entry's `parent`. A
 * chain is cut at a length that is a share of `files`.
 */
struct link chains_note_use(struct chains *chains, struct policy_store *store, uint32_t index,
                            const struct policy_use *use, uint32_t now, uint32_t files);
void chains_note_miss(struct chains *chains, uint32_t thread);
void chains_note_create(struct chains *chains, uint32_t thread);
/* Whether a thread's run is one request's. */
bool chains_trust_threads(const struct chains *chains);
