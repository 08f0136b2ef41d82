/*
 * Invalidates the kernel's cached names and attributes after changes that did not pass through the
 * mount. Invalidating a name can wait for a directory's lock in the kernel, which a request in the
 * engine may hold. So it is done by a separate thread that holds no lock.
 */
#pragma once

#include "fs/fuse/kernel.h"

struct invalidator;
struct mount;

/* Becomes the engine's watcher. */
MUST_CHECK int invalidator_start(struct mount *mount, struct invalidator **out);
/* Call it while the workers still run, because an invalidation may be waiting for a request. */
void invalidator_stop(struct invalidator *invalidator);
/* Invalidates the queued attributes now, on the calling thread. Names stay queued. */
void invalidator_flush(struct invalidator *invalidator);
