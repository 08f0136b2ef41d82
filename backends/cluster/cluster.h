/*
 * The cluster: what the members of a fleet tell each other through Valkey or Redis, be that one
 * server or many shards. Calls block, and any thread may make them.
 *
 * A member is a mount, known by a number that is not zero. A scope is a text that joins members:
 * those of another scope share nothing with them. A holder is a member that has announced a key.
 *
 * CL1  All of it is hints. Any entry may be lost, stale or forged, and every entry expires.
 * CL2  A call with a batch takes one round trip to each shard, to all of them at once.
 * CL3  While a shard is down, or has been silent for longer than a call would wait, the call fails
 *      at once. A thread connects again.
 * CL4  Only cluster_members() does work that grows with the fleet.
 * CL5  What comes from Valkey is checked before a caller sees it, but for the opaque parts, of
 *      which only the length is.
 *
 * Beyond -ENOMEM and what cancel_check() returned, a call fails with -EAGAIN: it has not joined, or
 * a shard is down or late. A batch then still has the results of the other shards.
 */
#pragma once

#include "util/address.h"
#include "util/cancel.h"

#define CLUSTER_KEY_MAX 1100   /* of a key or a claim's name, which are any strings */
#define CLUSTER_RECORD_MAX 200 /* of what a holder says about a key */
#define CLUSTER_HOLDERS 6      /* of a key; the one that announced it longest ago makes room */
#define CLUSTER_CHANGE_MAX (64 * KIB)
#define CLUSTER_SECRET_SIZE 32
#define CLUSTER_PIN_SIZE 48 /* the SHA-256 of a public key, in base64 */
#define CLUSTER_NAME_SIZE 256
#define CLUSTER_ID_SIZE 48 /* of an entry of the stream */
#define CLUSTER_TIMEOUT (50 * MILLISECOND)

struct cluster;

struct cluster_config {
	const char *url;           /* redis://, rediss:// or valkey:// */
	const char *password_file; /* optional; read again for each connection */
	const char *ca_file;       /* optional, for rediss:// */
	const char *name;          /* of this member, for people */
	int64_t timeout;           /* of a lookup; 0 for CLUSTER_TIMEOUT */
};

/* Checks the URL and makes no connection. */
MUST_CHECK int cluster_open(const struct cluster_config *config, struct cluster **out,
                            struct problem *problem);
/* Connects and logs in. -EAGAIN or -ETIMEDOUT if Valkey is down; other errors will not pass. */
MUST_CHECK int cluster_probe(struct cluster *cluster, const struct cancel *cancel,
                             struct problem *problem);
/* Leaves, and frees it. No call may be under way. NULL is allowed. */
void cluster_close(struct cluster *cluster);

/* Members. */

#define CLUSTER_USAGE(X)     \
	X(memory_used_bytes) \
	X(memory_limit_bytes) X(disk_used_bytes) X(disk_limit_bytes) X(sent_bytes) X(received_bytes)

struct cluster_usage {
#define X(name) uint64_t name;
	CLUSTER_USAGE(X)
#undef X
};

struct cluster_member {
	uint64_t id;
	char name[CLUSTER_NAME_SIZE];    /* escape it before showing it */
	char address[ADDRESS_TEXT_SIZE]; /* of its peer server; empty if it serves nobody */
	char pin[CLUSTER_PIN_SIZE];      /* empty if that server has no TLS */
	struct cluster_usage usage;
};

/*
 * Joins in the background, and stays joined whatever becomes of Valkey. It returns at once, and
 * takes no lock that is held across a wait. Call it again if the scope or the number changes.
 */
void cluster_join(struct cluster *cluster, const char *scope, uint64_t id);
/* Whether it has joined, and some shard answers. It is cheap, and never blocks. */
bool cluster_is_up(struct cluster *cluster);
/*
 * Zero until it has joined. It then grows whenever Valkey may have lost entries, after which a
 * member announces its keys again. It is cheap, and never blocks.
 */
uint64_t cluster_generation(struct cluster *cluster);
/* -ENOENT if its heartbeats have stopped, or it has left. */
MUST_CHECK int cluster_member(struct cluster *cluster, uint64_t id, const struct cancel *cancel,
                              struct cluster_member *out);
/* Lists the members, for people. The caller frees *out. */
MUST_CHECK int cluster_members(struct cluster *cluster, const struct cancel *cancel,
                               struct cluster_member **out, size_t *count);

/* Keys and their holders. */

enum cluster_verb {
	CLUSTER_ANNOUNCE,      /* this member holds it, beside the others */
	CLUSTER_ANNOUNCE_ONLY, /* it has a new version, so the other holders are dropped */
	CLUSTER_WITHDRAW,      /* it no longer holds it */
	CLUSTER_WITHDRAW_ALL,  /* the key is gone, whoever holds it */
};

struct cluster_update {
	enum cluster_verb verb;
	const char *key;
	const void *record; /* of an announcement; opaque */
	size_t length;
};

struct cluster_holder {
	uint64_t member; /* may be this one, or one that is gone */
	size_t length;
	unsigned char record[CLUSTER_RECORD_MAX];
};

struct cluster_lookup {
	const char *key;
	int err;      /* out; -EAGAIN if its shard did not answer */
	size_t count; /* out; 0 on a miss or an error */
	struct cluster_holder holders[CLUSTER_HOLDERS]; /* the latest to announce comes first */
};

/*
 * Updates of one key take effect in order. A key expires `lifetime` after its last announcement by
 * anybody. Updates are idempotent, so a batch that failed may be sent again.
 */
MUST_CHECK int cluster_update(struct cluster *cluster, const struct cluster_update *updates,
                              size_t count, int64_t lifetime, const struct cancel *cancel);
/* Waits no longer than cluster_config.timeout, unless answers keep coming. */
MUST_CHECK int cluster_find(struct cluster *cluster, struct cluster_lookup *lookups, size_t count,
                            const struct cancel *cancel);

/* Claims, by which members agree on who does a piece of work. */

struct cluster_claim {
	const char *name;
	uint64_t owner; /* out: this member, the one that came first, or 0 after an error */
};

/* Takes those that are free for `lifetime`, and renews those that this member has. */
MUST_CHECK int cluster_claim(struct cluster *cluster, struct cluster_claim *claims, size_t count,
                             int64_t lifetime, const struct cancel *cancel);
/* Frees those whose owner is still the given one, which may be a member that has failed. */
MUST_CHECK int cluster_release(struct cluster *cluster, const struct cluster_claim *claims,
                               size_t count, const struct cancel *cancel);

/* The stream of changes. Valkey keeps the latest few thousand. */

struct cluster_reader {
	/* Gets each change in order, this member's own too. */
	void (*visit)(void *context, uint64_t member, const void *change, size_t length);
	void *context;
	/*
	 * Set if changes before the visited ones may be lost to this reader, as after its first
	 * call, which starts at the stream's end. The caller clears it.
	 */
	bool missed;
	/* The rest starts as zero. */
	uint64_t generation, position;
	char last_id[CLUSTER_ID_SIZE];
};

MUST_CHECK int cluster_publish(struct cluster *cluster, const void *change, size_t length,
                               const struct cancel *cancel);
/* Visits the next changes. It waits up to a second for one, and 0 may mean that none came. */
MUST_CHECK int cluster_read(struct cluster *cluster, struct cluster_reader *reader,
                            const struct cancel *cancel);

/* For the peer backend and for the status. */

enum cluster_part { CLUSTER_PART_PEERS, CLUSTER_PART_TIERS, CLUSTER_PART_COUNT };

/* Fills in its part of this member's record before a heartbeat, on the cluster's thread. */
typedef void cluster_describe_fn(void *context, struct cluster_member *self);

/* NULL removes the callback, and waits for a call of it that is under way. */
void cluster_set_describer(struct cluster *cluster, enum cluster_part part,
                           cluster_describe_fn *describe, void *context);
/* This member's number, or 0 before cluster_join(). */
uint64_t cluster_self(struct cluster *cluster);
/*
 * Copies the secret that signs requests between members, and the one before it, if any. Returns
 * how many it copied. They stay known while Valkey is down.
 */
size_t cluster_secrets(struct cluster *cluster, unsigned char out[2][CLUSTER_SECRET_SIZE]);
/* This machine's address on its last connection to Valkey. False if there was none. */
bool cluster_local_address(struct cluster *cluster, union address *out);
/* The URL without its password. */
const char *cluster_url(const struct cluster *cluster);

struct cluster_stats {
	uint64_t round_trips, commands, failures;
	unsigned shards, shards_down;
	struct problem problem; /* why it is not up, or a shard is down; never holds a secret */
};

void cluster_stats(struct cluster *cluster, struct cluster_stats *out);
