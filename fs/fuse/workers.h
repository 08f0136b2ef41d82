/* The pool of threads that read and serve the kernel's requests, one request to a thread. */
#pragma once

#include "fs/fuse/requests.h"

struct workers;

struct workers_config {
	struct fuse_session *session;
	struct requests *requests;
	/* Called once, when the kernel closes the connection or reading from it fails. */
	void (*on_end)(void *context, int err);
	void *context;
};

/* The workers begin with the requests of `waiting`, which they take off that list. */
MUST_CHECK int workers_start(const struct workers_config *config, struct list *waiting,
                             struct workers **out);
/* Stops reading requests, and waits a moment for those in hand that are not waiting themselves. */
void workers_pause(struct workers *workers);
/* Returns once every request that is in a worker's hands has been answered. */
void workers_stop(struct workers *workers);
/* Call it before a worker blocks, so that another listens. The engine's lock may be held. */
void workers_will_block(void);
