/* A client: where its daemon is, its connections, and its background jobs. */
#pragma once

#include "client/connection.h"
#include "client/tierfs.h"
#include "util/locate.h"

enum queue_kind { QUEUE_READS, QUEUE_WRITES, QUEUE_UPKEEP, QUEUE_COUNT };

struct queue {
	struct tierfs *client;
	struct list waiting, running;
	unsigned workers; /* each ends when it finds nothing waiting */
};

struct tierfs {
	struct list link; /* among all clients */
	struct tierfs_options options;
	mode_t umask;
	char path[PATH_MAX];       /* that it connected by, absolute */
	char inner_path[PATH_MAX]; /* the same from the root of the mount */

	pthread_mutex_t lock; /* guards all below; never held across a wait for the daemon */
	pthread_cond_t changed;
	struct location location; /* its path is where keys start */
	struct list connections;  /* the most recently used first */
	uint64_t generations;
	struct connection *reserver; /* holds the reservations' slots */
	bool reserver_busy;
	struct queue queues[QUEUE_COUNT];
};

/* discover.c */

/* Sets the client's paths and location. After a failure, *away says if waiting could help. */
MUST_CHECK int discover(struct tierfs *client, const char *path, bool *away,
                        struct problem *problem);
/* Asks the mount who serves it now, and updates all but the location's path. Else -ENOTCONN. */
MUST_CHECK int discover_again(const struct tierfs *client, struct location *location,
                              struct problem *problem);

/* pool.c */

/* Pauses between two attempts to reach the daemon. False once the client has waited enough. */
bool pool_pause(const struct tierfs *client, int64_t began, const struct cancel *cancel);
/* An idle connection or a new one. -ENOTCONN if the daemon is away. */
MUST_CHECK int pool_take(struct tierfs *client, bool reserver, const struct cancel *cancel,
                         struct connection **out, struct problem *problem);
/* One with anything in flight is not `reusable`. Closing it stops the daemon's work on it. */
void pool_give_back(struct tierfs *client, struct connection *connection, bool reusable);
/* With the client locked, or alone. */
void pool_close_all(struct tierfs *client);

/* job.c */

void jobs_init(struct tierfs *client);
void jobs_await_workers(struct tierfs *client);
/* In a forked child, which has none of the workers. */
void jobs_abandon(struct tierfs *client);

/* fork.c */

MUST_CHECK int fork_register(struct tierfs *client);
void fork_unregister(struct tierfs *client);
/* Holds off fork() while the thread has descriptors that a child would keep for all its life. */
void fork_block(void);
void fork_unblock(void);
