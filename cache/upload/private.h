/*
 * Which node answers for a key. A key that no name wants belongs to an unlinked node, a tombstone,
 * until it is deleted. A key that is about to be written gets a tombstone first, and the two nodes
 * swap keys once the write is done.
 */
#pragma once

#include "cache/upload/upload.h"

/* Between these two the node is held, and nobody else may write its key. */
void begin_sending(struct node *node);
void end_sending(struct engine *engine, struct node *node);
/* Whoever waits for a change that was made at `since` waits for the tombstone too. */
void inherit_wait(struct engine *engine, struct node *tombstone, int64_t since);
/* Downloads and saves whatever the node has only in its object. Waits. */
MUST_CHECK int detach_from_object(struct engine *engine, struct node *node,
                                  struct problem *problem);
/* Hands the node's key to a tombstone, once the node stands alone. Waits. */
MUST_CHECK int release_key(struct engine *engine, struct node *node, struct problem *problem);
/*
 * Finds or makes the `target` that answers for the key during a write: the node or a tombstone.
 * -EBUSY if another key comes first, and -ERESTART to start again. Waits only if it fails.
 */
MUST_CHECK int claim_key(struct engine *engine, struct node *node, const char *key,
                         struct node **target, struct problem *problem);

/* The `keep` and `cache` queues, and that of keys in doubt. */
#define DISPATCHED_QUEUES 3

/* Guarded by the engine's lock. */
struct uploads {
	struct position cursors[DISPATCHED_QUEUES];
	int64_t restart_due; /* the earliest time at which something that was passed over is due */
	int64_t restart_allowed, paced_until;
	unsigned running, large;
	uint64_t progress;
	bool expedited;       /* somebody waits for a change that the catalog may not have yet */
	bool failing;         /* the latest attempt failed */
	bool checks_go_first; /* the latest job was not a check of a key in doubt */
	struct upload_job *deletions; /* being gathered */
	int64_t expedited_before;     /* uploads that were put off before this are due */
	struct list orphan_uploads;   /* multipart uploads that are yet to be aborted */
};

/* queue.c */

void uploads_advance(struct engine *engine, uint64_t amount);

/* reconcile.c */

/* The next three wait. -EBUSY means that another key comes first. */
MUST_CHECK int reconcile(struct engine *engine, struct node *node, struct problem *problem);
void reconcile_deletions(struct engine *engine, struct node **nodes, size_t count, int *results,
                         struct problem *problem);

/* transfer.c */

/* Sends a frozen version, or copies the node's object. They wait. */
MUST_CHECK int upload_version(struct engine *engine, struct node *node,
                              const struct version *version, const char *key,
                              struct remote_call *call, struct remote_object *out);
MUST_CHECK int upload_copy(struct engine *engine, const struct node *node, const char *key,
                           struct remote_call *call, struct remote_object *out);
void uploads_free_orphans(struct engine *engine);
