/* A server's end of the channel to its keeper. channel.h has the order of the packets. */
#pragma once

#include "fs/keeper/channel.h"
#include "util/problem.h"

#include <pthread.h>

/* Both are called on the link's thread, and only between link_ready() and link_stopping(). */
struct link_hooks {
	void (*check)(void *context); /* returns unless the server is stuck */
	void (*pause)(void *context); /* the process ends when it returns */
	void *context;
};

struct link {
	int channel;
	bool running; /* the thread has been started */
	pthread_t thread;

	pthread_mutex_t lock; /* guards `hooks`, and is held while one of them runs */
	struct link_hooks hooks;
};

/* Waits for the `start` packet. */
MUST_CHECK int link_open(struct link *link, int channel, struct packet *start);
/* Says that the server is prepared, and waits for `go`. From then on, pings are answered. */
MUST_CHECK int link_await_go(struct link *link, struct packet *go);
/* Releases `record`, which the keeper stores for the next server, as it does the descriptors. */
MUST_CHECK int link_ready(struct link *link, json_t *record, const struct descriptors *kept,
                          const struct link_hooks *hooks);
void link_failed(struct link *link, int err, const struct problem *problem);
/* Passes a `tierctl restart` on to the keeper, which answers on `requester`. Any thread may call
 * it. */
MUST_CHECK int link_request_restart(struct link *link, const char *const *arguments,
                                    const char *folder, int requester);
void link_stopping(struct link *link);
void link_close(struct link *link);
