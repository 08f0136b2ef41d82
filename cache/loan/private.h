/* What only this module's files share. */
#pragma once

#include "cache/loan/loan.h"

/* Guarded by the engine's lock. */
struct loans {
	struct passthrough passthrough;
	struct list resting, lingering; /* loans with no users */
	uint64_t lent, resting_count;
	uint64_t attached;        /* backing ids that the kernel has */
	uint64_t direct_estimate; /* the size of the last file that was written directly */
};

/* loan.c */

/* Whether it is wholly in memory, and nothing is changing it. */
bool node_is_lendable(const struct node *node);
bool loan_fits(const struct engine *engine, const struct node *node, uint64_t bytes);
/* Waits, if loans that have ended are in the way. */
bool loan_can_be_had(struct engine *engine, const struct node *node, uint64_t bytes);
/* Each call adds a user, until loan_user_left(). */
void loan_begin(struct engine *engine, struct node *node, uint64_t bytes);
void loan_user_left(struct engine *engine, struct resident_file *resident);

/* direct.c */

/* Whether the handle's writes may bypass the daemon. If so, memory is set aside. Waits. */
bool direct_writes_begin(struct handle *handle);
/* Once the handle has its route. Waits. */
void direct_writes_preallocate(struct handle *handle);
/* Gives that memory back, if there is any. */
void direct_writes_cancel(struct handle *handle);
/* Takes in what was written. Waits. */
void direct_writes_end(struct handle *handle);
/* Once nobody else holds the file, leaves it with just its own pages, all the daemon's. Waits. */
void direct_writes_take_over(struct engine *engine, struct node *node);
