/*
 * The work of cache/admin.h, which is what tierctl asks for, and slow work in the background.
 *
 * Each command has a file, and walks its tree through walk.c, which checks the caller's rights and
 * reports progress. The maintenance timer aborts unfinished multipart uploads, loads pinned files,
 * sweeps the disk folder after a crash, and expires files by ttl. Its schedule is the module's only
 * state.
 *
 * A1  A command does nothing for its caller that the modes would refuse.
 * A2  The sweep removes a disk file only if the catalog, once synced, does not name it, and the
 *     file is from an earlier run.
 */
#pragma once

#include "cache/admin.h"
#include "cache/node/tree.h"

/* engine_sync() for a node that the caller holds. Waits. */
MUST_CHECK int sync_tree(struct engine *engine, const struct caller *caller, struct node *top,
                         struct report *report);
/* Has the pinned files loaded within `delay`. */
void warm_pinned_soon(struct engine *engine, int64_t delay);

MUST_CHECK int maintenance_create(struct engine *engine);
void maintenance_destroy(struct engine *engine);
/* Called once the root is loaded. After a crash, the disk folder will be swept. */
void maintenance_begin_run(struct engine *engine, bool crashed);
bool maintenance_sweep_is_due(const struct engine *engine);
/* Has what was deleted while the drive had failed freed now. */
void maintenance_drive_returned(struct engine *engine, unsigned drive);
/* The maintenance timer's function. Waits. */
int64_t maintenance_run(struct engine *engine);
/* The body of TIMER_REMOTE_SIZE. Returns when to run next, or 0. Waits. */
int64_t remote_size_run(struct engine *engine);
