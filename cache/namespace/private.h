/* What only this module's files share. */
#pragma once

#include "cache/data/data.h"
#include "cache/namespace/namespace.h"

/* handles.c */

MUST_CHECK int handle_new(struct engine *engine, const struct caller *caller, struct node *node,
                          bool writable, struct handle **out);
/* Waits. */
void handle_close(struct handle *handle);

/* file.c */

/* Tells the policies and the prefetcher. */
void node_used(struct engine *engine, struct node *node, uint32_t thread, bool write);

/* names.c */

/* -EROFS, or why the catalog takes no changes. Waits. */
MUST_CHECK int check_changeable(struct engine *engine, const struct node *node);
/*
 * Commits a change to the node or its entries, which has been made in memory. -EIO if that fails:
 * the change then holds, but may not outlast the daemon. The kernel takes an error to mean that
 * nothing has changed, so the caller announces the names that are gone. Waits.
 */
MUST_CHECK int commit_change(struct engine *engine, uint64_t ino);
/* A `cache` file that is only in a remote that is failing. */
bool node_is_hidden(const struct engine *engine, const struct node *node);
