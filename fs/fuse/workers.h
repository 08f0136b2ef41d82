/* The threads that take requests from the kernel. There is one for each request in hand. */
#pragma once

#include "fs/fuse/kernel.h"

struct workers;

/* `ended` is called when the kernel has let go of the mount. */
MUST_CHECK int workers_start(struct fuse_session *session, void (*ended)(void *context, int err),
                             void *context, struct workers **out);
/* Returns once every request in hand is answered. */
void workers_stop(struct workers *workers);
/* The calling worker is about to wait, so another must listen. Takes no lock of the caller's. */
void workers_relieve(void);
