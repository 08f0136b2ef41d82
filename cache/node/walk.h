/*
 * Visiting more nodes than fit in memory. A walk reads the catalog in batches, and releases the
 * lock between them, so it may miss a node that is made or moved meanwhile. Each node is held while
 * it is visited, and a visit may wait. A visit that returns an error ends the walk.
 */
#pragma once

#include "cache/node/node.h"

#define TREE_SKIP 1 /* from a visit of tree_walk(): do not go into this directory */

/* Visits `top` and everything under it, parents first. Waits. */
MUST_CHECK int tree_walk(struct engine *engine, const struct caller *caller, struct node *top,
                         int (*visit)(void *context, struct node *node), void *context);
/*
 * Visits the committed rows of a scan that come after *position, and moves that past each visit
 * that succeeds. A node may have changed since its row was committed (N1). Waits.
 */
MUST_CHECK int scan_walk(struct engine *engine, const struct caller *caller, enum scan scan,
                         enum queue queue, struct position *position,
                         int (*visit)(void *context, struct node *node), void *context);
/* For qsort() and bsearch() on inode numbers and ids. */
int compare_u64(const void *a, const void *b);
/*
 * Visits the nodes that are in memory, in no order. Each that stays there is visited, and may be
 * twice. Unlike those above, this visit may not wait, nor make or load a node. Waits.
 */
void nodes_each(struct engine *engine, void (*visit)(void *context, struct node *node),
                void *context);

/* catalog_each_after(), without the lock. Its visits are made without it too. Waits. */
MUST_CHECK int rows_each_after(struct engine *engine, uint64_t parent, const char *after,
                               size_t limit, text_visit *visit, void *context);
/* catalog_scan(), without the lock. Waits. */
MUST_CHECK int rows_scan(struct engine *engine, enum scan scan, enum queue queue,
                         struct position after, struct position *found, size_t *count);
/* catalog_next_evictable(), without the lock. Waits. */
MUST_CHECK int rows_next_evictable(struct engine *engine, uint64_t account,
                                   struct position *position);
