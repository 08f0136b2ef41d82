/* The pool of threads that read and serve the kernel's requests, one request to a thread. */
#pragma once

#include "fs/fuse/kernel.h"

struct workers;

/* `on_end` is called once, when the kernel closes the connection or reading from it fails. */
MUST_CHECK int workers_start(struct fuse_session *session, void (*on_end)(void *context, int err),
                             void *context, struct workers **out);
/* Returns once every request that was read has been answered. */
void workers_stop(struct workers *workers);
/* Call it before a worker blocks, so that another listens. The engine's lock may be held. */
void workers_will_block(void);
