/*
 * Which node answers for a key. A key that no name wants belongs to an unlinked node, a tombstone,
 * until it is deleted. A key that is about to be written gets a tombstone first, and the two nodes
 * swap keys once the write is done.
 */
#pragma once

#include "cache/internal.h"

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
