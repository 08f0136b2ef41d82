/*
 * The files that the kernel has been given for passthrough. The kernel keeps each open until its
 * backing id is closed, even if the server that registered it has died, and it cannot list the ids.
 * So they are kept in shared memory, for the next server to close those that no handle uses.
 */
#pragma once

#include "util/base.h"

#include <stdatomic.h>

#define MAX_BACKING_IDS (1 << 17)

struct backing_ids {
	atomic_int latest;
	atomic_int ids[MAX_BACKING_IDS]; /* a hash set, in which 0 is a free place */
};

struct backing {
	int device;
	struct backing_ids *shared;
};

/* These register and unregister a file, for struct passthrough. `context` is a struct backing. */
MUST_CHECK int backing_open(void *context, int fd, int *id);
void backing_close(void *context, int id);
/* Closes every id but those of `used`, which it sorts. No other thread may be registering one. */
void backing_close_unused(struct backing *backing, int *used, size_t count);
