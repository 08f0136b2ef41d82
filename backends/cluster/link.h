/*
 * A link is a connection that all threads share, so a member costs a server one connection however
 * busy it is. Callers send their commands themselves. The link's thread reads the replies, which
 * come in the same order, and connects again after a failure.
 *
 * All links of a cluster share one mutex, which is never held across a wait. The caller holds it
 * for every function here but valkey_link_close().
 */
#pragma once

#include "backends/cluster/connection.h"

struct link;
struct pending;

/* What the links of one cluster share. */
struct link_shared {
	struct login login;
	int64_t max_silence; /* after which a connection is given up, as its host may be gone */
	pthread_mutex_t lock;
	union address local; /* of the latest connection; zero before the first */
	uint64_t round_trips, commands;
};

/* A caller's count of its commands that have yet to end. */
struct batch {
	pthread_cond_t ended; /* signalled when the count reaches 0 */
	size_t outstanding;
};

struct command {
	unsigned slot;
	char *text; /* as hiredis has formatted it */
	size_t length;
	redisReply *reply; /* stays NULL if none came */

	/* While it is outstanding. */
	struct batch *batch;
	struct link *link;
	struct pending *pending;
};

/* Starts to connect. Commands wait for that first attempt, and for no later one. */
MUST_CHECK int valkey_link_open(struct link_shared *shared, const struct endpoint *endpoint,
                                struct link **out);
/* Ends the outstanding commands, and frees the link. */
void valkey_link_close(struct link *link);

/* Why the link is down, or NULL. */
const struct problem *valkey_link_trouble(const struct link *link);
/* The clock_now() since which it has owed a reply and given none, or 0. */
int64_t valkey_link_silent_since(const struct link *link);

/* Queues a command, behind an ASKING if `asking`. One that the link cannot take gets no reply. */
void valkey_link_queue(struct link *link, struct batch *batch, struct command *command,
                       bool asking);
/* Sends what is queued, as far as that takes no wait. The link's thread sends the rest. */
void valkey_link_flush(struct link *link);
/* Ends an outstanding command with no reply. The server may still run it. */
void valkey_link_abandon(struct command *command);
