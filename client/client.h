/* A client: where its daemon is, its connections, and its background jobs. */
#pragma once

#include "client/connection.h"
#include "client/tierfs.h"
#include "util/locate.h"

/* A call gives up once the daemon has hung up this often with no item answered in between. */
#define MAX_BREAKS 10

enum queue_kind { QUEUE_READS, QUEUE_WRITES, QUEUE_ADMIN, QUEUE_COUNT };

struct queue {
	struct tierfs *client;
	struct list waiting, running;
	unsigned workers; /* each ends when it finds nothing waiting */
};

/* A daemon that has let a call time out, and has answered nothing since. */
struct silence {
	int64_t since;     /* 0 while it answers, and then the rest means nothing */
	int64_t probed_at; /* 0 until a call asks */
	int probe;         /* a socket, or -1 */
};

struct tierfs {
	struct list link; /* among all clients */
	struct tierfs_options options;
	mode_t umask;
	char path[PATH_MAX];       /* the absolute path that the client connected by */
	char inner_path[PATH_MAX]; /* the same path from the root of the mount */

	pthread_mutex_t lock; /* guards all below; never held across a wait for the daemon */
	pthread_cond_t changed;
	struct location location; /* its path is where keys start */
	struct list connections;  /* the most recently used first */
	struct list line;         /* the calls that wait for a connection, oldest first */
	bool opening;             /* one of them is opening a connection */
	int64_t refused_until;    /* the daemon has no more to give, and is not asked before this */
	/* Counts the connections ever made, to give each a generation of its own. */
	uint64_t generations;
	struct connection *reserver; /* the connection whose slots hold the reservations */
	bool reserver_busy;
	struct silence silence;
	struct queue queues[QUEUE_COUNT];
};

/* discover.c */

/* Sets the client's paths and location. After a failure, *away says whether a retry could help. */
MUST_CHECK int discover(struct tierfs *client, const char *path, const struct cancel *cancel,
                        bool *away, struct problem *problem);
/*
 * Finds the mount's current daemon, and updates all of `location` but its path, or gives -ENOTCONN.
 */
MUST_CHECK int discover_again(const struct tierfs *client, struct location *location,
                              const struct cancel *cancel, struct problem *problem);

/* errand.c */

/* Returns run(data), or -ETIMEDOUT. run() gets a copy of the data, as it may outlast the call. */
MUST_CHECK int errand_run(int (*run)(void *data), void *data, size_t size,
                          const struct cancel *cancel);

/* silence.c */

/* Records that a call has timed out, having heard nothing from the daemon `since` then. */
void silence_begin(struct tierfs *client, int64_t since);
/* The caller holds the client's lock. */
void silence_end(struct tierfs *client);
/* Gives -ETIMEDOUT once the silence has lasted as long as a call that `began` then may take. */
MUST_CHECK int silence_await_end(struct tierfs *client, int64_t began, const struct cancel *cancel);

/* pool.c */

/* Sleeps between attempts to reach the daemon. Returns false when it is time to give up. */
bool pool_wait_to_retry(const struct tierfs *client, int64_t began, const struct cancel *cancel);
/* Takes an idle connection, opens one, or waits for one. -ENOTCONN if the daemon is not running. */
MUST_CHECK int pool_get(struct tierfs *client, bool reserver, const struct cancel *cancel,
                        struct connection **out, struct problem *problem);
/*
 * Returns a connection to the pool. One with a request in flight is not `reusable`: it is closed,
 * which stops the daemon's work on it.
 */
void pool_put(struct tierfs *client, struct connection *connection, bool reusable);
/* The caller holds the client's lock. */
void pool_close_all(struct tierfs *client);

/* job.c */

void jobs_init(struct tierfs *client);
void jobs_await_workers(struct tierfs *client);
/* Fails every job. A forked child calls this, because it has none of the workers. */
void jobs_abandon(struct tierfs *client);

/* fork.c */

MUST_CHECK int fork_register(struct tierfs *client);
void fork_unregister(struct tierfs *client);
/* These hold off fork() while a thread has descriptors that a child would never close. */
void fork_block(void);
void fork_unblock(void);
