/*
 * consistency=close-to-open: a change returns once the bucket has it, and a lookup asks the bucket.
 * It holds in `keep` directories, since nobody may wait long for a `cache` file.
 *
 * The kernel may cache no name there, so each path that it resolves is looked up, and the open or
 * stat that follows need not ask again. But it may still have a name from before the setting, from
 * another directory, or from the last server. A call that gets such a node asks for itself.
 *
 * Each function that waits does nothing outside such a directory, and gives -EIO at its deadline.
 * The caller holds the node that it passes.
 */
#pragma once

#include "cache/data/data.h"

/* Asking the bucket. */

/* Call before looking the name up. Waits. */
MUST_CHECK int revalidate_name(struct engine *engine, const struct caller *caller, struct node *dir,
                               const char *name);
/* Call before relying on a directory's names, or with `deep`, on all that is under it. Waits. */
MUST_CHECK int revalidate_dir(struct engine *engine, const struct caller *caller, struct node *dir,
                              bool deep);
/* Call when the kernel is given the node's name. */
void note_name_given(struct node *node);
/* These two ask only if the kernel may have used a cached name. Nothing need be held. Wait. */
MUST_CHECK int revalidate_cached_node(struct engine *engine, const struct caller *caller,
                                      uint64_t ino);
MUST_CHECK int revalidate_cached_name(struct engine *engine, const struct caller *caller,
                                      uint64_t parent, const char *name);

/* Waiting for the bucket. */

/* Call when a writable descriptor is closed. Waits. */
MUST_CHECK int await_close(struct handle *handle, const struct caller *caller);
/* engine_await_name(), with the lock held. Waits. */
MUST_CHECK int await_name(struct engine *engine, const struct caller *caller, uint64_t parent,
                          const char *name);
