/* The state of cache/loan/, and what its files call in each other. */
#pragma once

#include "cache/loan/loan.h"
#include "cache/node/journal.h"

/* Guarded by the engine's lock. */
struct loans {
	struct passthrough passthrough; /* as last given to engine_route() */
	struct list cached;             /* oldest first */
	struct list draining;           /* those that are being tested too */
	uint64_t cached_count, draining_count;
	uint64_t charged;         /* the sum of the loans' charges (B4) */
	uint64_t attached;        /* how many backing ids the kernel has */
	uint64_t direct_estimate; /* the size of the last file that was written directly */
	struct list copies;       /* in the kernel's page cache, least recently used first */
	uint64_t copied;          /* the sum of their charges (PC3) */
};

/* Shares of memory (B4, PC3). */

uint64_t unpinned_memory(const struct engine *engine);
/* What a file of that size counts. A floor makes a share bound the number of files too. */
uint64_t memory_share(const struct engine *engine, uint64_t bytes);

/* The life of a loan. */

/* Whether the file is wholly in memory, and nothing is changing it. */
bool node_is_lendable(const struct node *node);
/* Whether a loan of that many bytes of the file could ever be ended (B2), and keeps B4. */
bool loan_is_allowed(const struct engine *engine, const struct node *node, uint64_t bytes);
/* loan_is_allowed(), after ending the unused loans if they are in the way. Waits. */
bool loan_make_room(struct engine *engine, const struct node *node, uint64_t bytes);
/* Adds a user to the loan of the node's resident file, and extends it to `bytes`. */
void loan_begin(struct engine *engine, struct node *node, uint64_t bytes);
void loan_user_left(struct engine *engine, struct resident_file *resident);
/*
 * Ends a loan whose file nobody else held when its serial was `serial`, unless it has had a user
 * since (B2). Waits.
 */
void loan_end(struct engine *engine, struct resident_file *resident, uint32_t serial);

/* Direct writes, in the order of the calls. */

/* Whether the handle's writes may bypass the daemon. If so, it now has an allowance. Waits. */
bool direct_writes_begin(struct handle *handle);
/* Allocates as many pages as the writer is expected to fill. Waits. */
void direct_writes_preallocate(struct handle *handle);
/* Gives the handle's allowance back, if it has one. */
void direct_writes_cancel(struct handle *handle);
/* Imports what a direct writer has written, as it leaves. Waits. */
void direct_writes_import(struct engine *engine, struct node *node);
/*
 * Once nobody else holds or is using the file, frees the preallocated pages that were not filled,
 * and replaces those that the writer allocated with the daemon's own. Waits.
 */
void direct_writes_reallocate(struct engine *engine, struct node *node);
