/*
 * The peers: ranged GETs between the members of a cluster, over HTTP. This is both the server of
 * this member's copies and the client of the others'. Calls block, and any thread may make them.
 *
 * PE1  Only members are served. A request is signed with the cluster's secret, names the member
 *      that it is for, and expires.
 * PE2  The bytes and their hashes are carried, not checked. The caller checks them, and reports
 *      wrong ones with peer_blame().
 * PE3  A peer that is dead, frozen or wrong costs one deadline. It is then failing: gets from it
 *      fail at once, until a thread has had an answer from it.
 * PE4  Connections, and requests inside the handler, are bounded. The rest are turned away. A
 *      peer that stops reading an answer is cut off after twice the timeout.
 */
#pragma once

#include "backends/cluster/cluster.h"

#define PEER_KEY_MAX 1024
#define PEER_VERSION_MAX 160
#define PEER_HASHES_MAX 32
#define PEER_RANGE_MAX (64 * MIB)
/* How long a peer may take for each MiB, beyond peer_range.wait. */
#define PEER_PATIENCE (500 * MILLISECOND)
#define PEER_WAIT_MAX (30 * SECOND)

struct peers;

struct peer_config {
	struct cluster *cluster;
	const char *listen;    /* ADDRESS:PORT, or NULL to serve nobody */
	const char *advertise; /* optional: ADDRESS:PORT as the others reach it */
	const char
	        *tls_file; /* optional: a certificate and its key. Peers must then have TLS too */
	int inherited;     /* the peer_socket() of the last server, or negative */
	int64_t timeout;   /* 0 for PEER_PATIENCE */
};

/* Listens, and answers "busy" until peer_serve(). */
MUST_CHECK int peer_open(const struct peer_config *config, struct peers **out,
                         struct problem *problem);
/* No call may be under way. NULL is allowed. */
void peer_close(struct peers *peers);
/* The listening socket, or -1 if this member serves nobody, and so should announce nothing. */
int peer_socket(const struct peers *peers);

/* What one member asks of another. */
struct peer_range {
	const char *key;     /* any string that is not empty */
	const char *version; /* any string; opaque */
	uint64_t offset, length;
	int64_t wait; /* how long the handler may wait for bytes that are on their way */
};

/* The server. */

struct peer_reply {
	/* The range's bytes are at `data`, or else at `offset` in `fd`, until release(). */
	const void *data;
	int fd;
	uint64_t offset;
	uint64_t hashes[PEER_HASHES_MAX];
	size_t hash_count;
	void *token; /* the handler's own */
};

struct peer_handler {
	/*
	 * Runs on the connection's thread, and may wait. The range is within the limits above and
	 * otherwise unchecked. Returns 0 with the whole range, -ENOENT or -ESTALE if it is not
	 * here, or another error if it may be later.
	 */
	int (*open)(void *context, const struct peer_range *range, const struct cancel *cancel,
	            struct peer_reply *reply);
	/*
	 * Follows each open() that returned 0, once the bytes are sent or the peer has gone. The
	 * kernel may still be sending from the file's pages. Punching them out does no harm, but
	 * the peer sees bytes that are overwritten in place, and they fail its check.
	 */
	void (*release)(void *context, struct peer_reply *reply);
	void *context;
};

/* NULL removes the handler: it cancels the requests in hand, and waits for their release(). */
void peer_serve(struct peers *peers, const struct peer_handler *handler);

/* The client. */

/* Takes a range's bytes in order, at their offsets in the file. An error of its ends the get. */
struct peer_sink {
	int (*write)(void *context, uint64_t offset, const void *data, size_t length);
	void *context;
};

struct peer_get {
	uint64_t member;
	struct peer_range range;
	struct peer_sink sink; /* a get that fails may have written to it, within the range */
	/*
	 * Out: 0 with exactly that range; -ENOENT if the peer does not have it; -EBUSY if it may
	 * later; -EAGAIN if it is gone or failing; -ENOMEM; or what the sink or cancel_check()
	 * returned.
	 */
	int err;
	uint64_t hashes[PEER_HASHES_MAX];
	size_t hash_count;
};

/* Runs the gets side by side, over kept connections. Returns the first one's error that has one. */
MUST_CHECK int peer_get(struct peers *peers, struct peer_get *gets, size_t count,
                        const struct cancel *cancel);
/* Whether a get from the member would fail at once. It never waits for the network. */
bool peer_is_failing(struct peers *peers, uint64_t member);
/* Records that the member sent wrong bytes. It is failing for a while, and longer each time. */
void peer_blame(struct peers *peers, uint64_t member);

/* For the status. */

/* X(name, help) */
#define PEER_STATS(X)                                                         \
	X(gets, "Ranges asked of peers")                                      \
	X(misses, "Ranges that a peer did not have, or was too busy to send") \
	X(failures, "Ranges for which a peer was dead, slow or wrong")        \
	X(received_bytes, "Bytes received from peers")                        \
	X(served, "Ranges sent to peers")                                     \
	X(sent_bytes, "Bytes sent to peers")                                  \
	X(refused, "Requests that were unsigned, expired, malformed or for another member")

struct peer_stats {
#define X(name, help) uint64_t name;
	PEER_STATS(X)
#undef X
	unsigned failing;
};

void peer_stats(struct peers *peers, struct peer_stats *out);
/* Fills in the address, the pin and the traffic of this member. */
void peer_describe(struct peers *peers, struct cluster_member *self);

#define PEER_WHY_SIZE 160

struct peer_health {
	int err;                 /* as of a get */
	int64_t round_trip;      /* if err is 0 */
	char why[PEER_WHY_SIZE]; /* if it is not */
};

/* Sends an empty request to each of the members that has an address, side by side. */
void peer_ping(struct peers *peers, const struct cluster_member *members, size_t count,
               const struct cancel *cancel, struct peer_health *out);
