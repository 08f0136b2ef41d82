/*
 * Writing changed nodes to the catalog. A node whose row is out of date is dirty, and the dirty
 * nodes make up the open batch. Batches are numbered from 1 in each run, and each goes this way:
 *
 *   OPEN --commit()--> BEING WRITTEN --commit()--> COMMITTED --commit_durably()--> SYNCED
 *     ^                     |                      survives kill -9                survives a
 *     +--- the write fails -+                                                      power loss
 *
 * A thread that needs a commit makes it itself, and those who arrive meanwhile share the next one.
 * Changes that nobody waits for are committed by the reclaim-disk timer, and synced by the
 * write-back timer.
 *
 * C1  A commit takes dirty nodes, with their changes applied, until at one instant there is none,
 *     and writes them in one transaction. So the catalog always holds a tree that really existed.
 * C2  One thread at a time owns the catalog's writing side, and uses it without the lock.
 * C3  Batches are committed, and synced, in order: synced_batch <= committed_batch < open_batch.
 * C4  A commit that fails loses nothing: its nodes join the open batch again.
 *
 * offline.h says what happens while none can succeed.
 */
#pragma once

#include "cache/node/node.h"

/* A thread that finds more dirty nodes than this waits for a commit before it adds to them. */
#define MAX_DIRTY 8192
/* A commit that has failed is tried again this often. */
#define COMMIT_RETRY SECOND

/* Other modules only read this. */
struct commit_status {
	uint64_t open_batch;      /* the one that a change made now will join */
	uint64_t committed_batch; /* the latest that survives kill -9 */
	uint64_t synced_batch;    /* the latest that survives a power loss */
	size_t dirty_count;       /* nodes in the open batch */
	bool committing;          /* some thread owns the catalog's writing side */
	bool taking;              /* and is still taking nodes out of the open batch */
	int error;                /* of the latest commit or sync, until a commit succeeds */
	int64_t committed_at;     /* when the latest commit ended, even if it failed */
};

/* Committing. */

/* Makes every change that was reported before the call survive kill -9. Waits. */
MUST_CHECK int commit(struct engine *engine);
/* Makes them survive a power loss. Waits. */
MUST_CHECK int commit_durably(struct engine *engine);
/* The same for a caller that has promised nothing (C5). The reclaim-disk timer retries it. Waits.
 */
void commit_if_possible(struct engine *engine);
/* Commits one of the catalog's notes by itself, without a sync. NULL removes it. Waits. */
MUST_CHECK int commit_note(struct engine *engine, const char *kind, const char *name,
                           const char *value);
/* Brings the catalog to the present format, without waiting for a row that needs it. Waits. */
MUST_CHECK int commit_upgrade(struct engine *engine);
/* Restores the disk's ballast, and checkpoints the WAL if it is long or the disk full. Waits. */
void commit_maintain_log(struct engine *engine);

/* How far the commits have got. */

const struct commit_status *commit_status(const struct engine *engine);
/* Whether the catalog has the node's latest reported change. */
bool node_is_committed(const struct engine *engine, const struct node *node);
/* Whether enough has changed, or enough time has passed, for a commit that nobody waits for. */
bool commit_is_due(const struct engine *engine);

/* What the catalog stores beside the rows. */

/* The facts may be changed in place, and every commit writes them. */
struct facts *stored_facts(const struct engine *engine);
/* Sees to it that there is a next commit, to write the facts. */
void facts_changed(struct engine *engine);
/* Sums over all rows, as of the last commit. */
const struct totals *stored_totals(const struct engine *engine);

/* Whether this disk folder has written under that id. */
static inline bool is_own_node_id(const struct engine *engine, uint64_t id)
{
	return id && (id == stored_facts(engine)->node_id || id == engine->former_node_id);
}
