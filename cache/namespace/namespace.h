/* The POSIX operations, and the open handles. */
#pragma once

#include "cache/node/node.h"

/* attributes.c */

void node_attributes(const struct node *node, struct attributes *out);

/* names.c */

MUST_CHECK int dir_get(struct engine *engine, uint64_t ino, struct node **out);
/* Removes a node at a client's request, and returns whether that must be committed. */
bool node_delete(struct engine *engine, const struct caller *caller, struct node *node);

/* handles.c */

/* Gives the releases of files that are already closed a moment to arrive. Waits. */
MUST_CHECK int await_releases(struct engine *engine, const struct caller *caller,
                              const struct node *top);
/* Closes every handle. `cache` files that were being written are dropped. Waits. */
void handles_close_all(struct engine *engine);
MUST_CHECK int handles_create(struct engine *engine);
void handles_destroy(struct engine *engine);
uint64_t handles_count(const struct engine *engine);
