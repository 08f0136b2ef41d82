/*
 * Tells the kernel what has changed behind its back. That can wait for a directory's lock, which a
 * request in the engine may hold, so it has a thread of its own that holds nothing.
 */
#pragma once

#include "fs/fuse/kernel.h"

struct invalidator;

MUST_CHECK int invalidator_start(struct fuse_session *session, struct engine *engine,
                                 struct invalidator **out);
/* While the workers still run. */
void invalidator_stop(struct invalidator *invalidator);
/* Drops the outdated attributes now, on the calling thread. */
void invalidator_settle(struct invalidator *invalidator);
