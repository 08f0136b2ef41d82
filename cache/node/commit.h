/* Keeping the catalog in step with the nodes. */
#pragma once

#include "cache/node/node.h"

/* Whoever finds more changed nodes than this waits for a commit. */
#define MAX_DIRTY 8192
#define COMMIT_RETRY SECOND

/* Changes are committed in numbered batches. Other modules only read this. */
struct commit_status {
	uint64_t open_batch;      /* the one that a change made now will join */
	uint64_t committed_batch; /* the latest that survives kill -9 */
	uint64_t synced_batch;    /* the latest that survives a power loss */
	size_t dirty_count;       /* nodes in the open batch */
	bool committing;          /* some thread owns the catalog's writing side */
	int error;                /* of the latest commit */
	int64_t committed_at;
};

/* commit.c */

/* Both cover every change made before the call. They wait. */
MUST_CHECK int commit(struct engine *engine);
MUST_CHECK int commit_durably(struct engine *engine);
/* For a caller that has promised nothing: a failure is left to the janitor. Waits. */
void commit_if_possible(struct engine *engine);
/* Waits. */
MUST_CHECK int commit_note(struct engine *engine, const char *kind, const char *name,
                           const char *value);
void commit_maintain_log(struct engine *engine);
/* Replaces node->content.stable or .recorded, taking over the reference. */
void node_set_durable(struct engine *engine, struct node *node, struct version *version);
void node_set_committed(struct engine *engine, struct node *node, struct version *version);
/* The stored facts are to be written by the next commit. */
void facts_changed(struct engine *engine);
/* Whether enough has changed, or enough time has passed, for a commit that nobody waits for. */
bool commit_is_due(const struct engine *engine);
/* Reads the facts and the totals from a catalog that has just been opened. */
void facts_load(struct engine *engine);
/* Commits what recovery has found. From then on, the memory tier is valid after a crash. Waits. */
MUST_CHECK int commit_recovery(struct engine *engine);
/* What the catalog keeps about itself. A change is written with the next commit. */
struct facts *stored_facts(const struct engine *engine);
/* Sums over all rows, as of the last commit. */
const struct totals *stored_totals(const struct engine *engine);
const struct commit_status *commit_status(const struct engine *engine);
/* Whether the catalog has the node's latest change. */
bool node_is_committed(const struct engine *engine, const struct node *node);
