/*
 * Keeping a directory within its max-size. cache/node/accounts.h counts, and has the terms.
 *
 * Each bound has an eviction policy of its own, so its files make room for each other and nobody
 * else's do. Files that the policy does not know, such as those of earlier runs, go first, least
 * recently used first.
 *
 * Q1  A write takes bytes only if they fit every bound above its file (S1). Otherwise it evicts,
 *     waits for what is about to become droppable, and then fails with -EDQUOT.
 * Q2  A read is never refused, since what it downloads can be dropped again. It makes room as far
 *     as that is possible. Reading ahead takes only room that is free.
 * Q3  Only what S6 lets go is evicted, so a bound that is too low loses nothing else.
 * Q4  Whatever has put a bound over its size, a timer brings it down again as far as Q3 allows.
 */
#pragma once

#include "cache/node/accounts.h"

struct policy_use;

/* Whether some directory above the node, or the directory itself, has a max-size. */
static inline bool node_is_bounded(const struct node *node)
{
	return bound_of(account_of(node));
}

/* Whether the file may take so many more local bytes now. */
bool quota_has_room(const struct node *node, uint64_t bytes);
/* Returns once it may (Q1). Gives -EDQUOT, and logs why, if it will not. Waits, unless it may. */
MUST_CHECK int quota_await_room(struct engine *engine, const struct caller *caller,
                                struct node *node, uint64_t bytes);
/* An upload of the node has failed, so writers that wait for it should not do so for ever. */
void quota_note_upload_failure(const struct node *node);
/* Whether a client may fill so many bytes by itself. Those that it holds at once get half. */
bool quota_allows_loan(const struct node *node, uint64_t bytes);
/* Whether the file could take so many more if all that can be evicted were. */
bool quota_could_fit(const struct node *node, uint64_t bytes);

/* Evicts for a download that a reader needs (Q2). Waits. */
void quota_make_room_to_load(struct engine *engine, struct node *node, uint64_t bytes);
/* Whether a page may be downloaded now. If not, room is made for the next attempt (Q2). */
bool quota_admit_load(struct engine *engine, struct node *node, uint64_t bytes, bool needed);

/* Whether moving the node into `dir` brings it under a bound that it is not under yet. */
bool quota_is_entered(const struct node *node, const struct node *dir);
/* Returns once those bounds have room for the held nodes' move. `replaced` may be NULL. Waits. */
MUST_CHECK int quota_await_move(struct engine *engine, const struct caller *caller,
                                struct node *node, struct node *dir, const struct node *replaced);

/*
 * Adds a file to what the request `plan`, a number that no other has, is about to pin. Gives
 * -EDQUOT once the sum does not fit some bound.
 */
MUST_CHECK int quota_plan_pin(const struct node *node, uint64_t plan, struct problem *problem);
/* Whether what cannot be evicted exceeds the bound by itself. If so, `out` says that in words. */
bool quota_is_overdrawn(const struct account *bound, struct problem *out);

/* What the bounds' policies are told, by ranking.c. */

void quota_note_use(struct engine *engine, const struct node *node, const struct policy_use *use);
void quota_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash);
void quota_forget(const struct node *node);
/* A user has left the file, which may have kept it from being evicted. */
void quota_offer(struct engine *engine, struct node *node);

/* The body of TIMER_QUOTAS (Q4). Returns when to run next, or 0. Waits. */
int64_t quotas_run(struct engine *engine);
