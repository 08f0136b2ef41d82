/* What tierctl asks for, and slow work in the background. */
#pragma once

#include "cache/admin.h"
#include "cache/node/node.h"

/* sync.c */

/* Waits. */
MUST_CHECK int sync_tree(struct engine *engine, const struct caller *caller, struct node *top,
                         struct report *report);

/* maintenance.c */

int64_t maintenance_run(struct engine *engine);
MUST_CHECK int maintenance_create(struct engine *engine);
void maintenance_destroy(struct engine *engine);
/* Once the root is loaded. After a crash, the disk folder is swept of files that no row names. */
void maintenance_begin_run(struct engine *engine, bool crashed);
bool maintenance_sweep_is_due(const struct engine *engine);

/* warm.c */

/* Has the pinned files loaded within `delay`. */
void warm_pinned_soon(struct engine *engine, int64_t delay);
