/* Long walks over the catalog. */
#pragma once

#include "cache/node/node.h"

#define TREE_SKIP 1 /* from a visit: do not go into this directory */

/* walk.c */

/* Visits `top` and all under it, each held, parents first. The visit may wait. Waits. */
MUST_CHECK int tree_walk(struct engine *engine, const struct caller *caller, struct node *top,
                         int (*visit)(void *context, struct node *node), void *context);
/* The same for the rows of a scan from *position on, which follows along. */
MUST_CHECK int scan_walk(struct engine *engine, const struct caller *caller, enum scan scan,
                         enum queue queue, struct position *position,
                         int (*visit)(void *context, struct node *node), void *context);
