/*
 * What the files of this folder share. A member keeps these keys in Valkey, where SCOPE and NAME
 * are digests, so that no file's name is there and every key has the same length:
 *
 *   tierfs:k:NAME           the holders of a key, as formats.h lays them out
 *   tierfs:c:NAME           the owner of a claim
 *   tierfs:{SCOPE}:secret   32 random bytes
 *   tierfs:{SCOPE}:m:ID     a member's record
 *   tierfs:{SCOPE}:members  their numbers, sorted by when they expire
 *   tierfs:{SCOPE}:changes  the stream, and tierfs:{SCOPE}:count for the entries that it has had
 *   tierfs:{N}:epoch        a random number on each shard, which is lost when its data is
 */
#pragma once

#include "backends/cluster/router.h"
#include "util/thread.h"

#include <string.h>

#define DIGEST_BYTES 16
/* How long a shard may be silent in a call for which no reader is waiting. */
#define BACKGROUND_PATIENCE SECOND
/* For entries that members renew, and that must only not stay for ever. */
#define DAY_MS "86400000"

/* Who this member is. Calls work with a copy, since cluster_join() may change it. */
struct identity {
	unsigned char scope[DIGEST_BYTES];
	uint64_t id;
};

struct describer {
	cluster_describe_fn *describe;
	void *context;
};

struct epochs;

struct cluster {
	struct router *router;
	int64_t timeout;
	char name[CLUSTER_NAME_SIZE];
	struct epochs *epochs; /* the thread's own */

	/* It sends the heartbeats. Its lock guards the fields below it. */
	struct stoppable thread;
	struct identity identity;
	bool identity_is_new;
	uint64_t generation;
	unsigned char secrets[2][CLUSTER_SECRET_SIZE];
	size_t secret_count;
	struct problem refusal; /* why Valkey refused the last heartbeat, if it did */

	pthread_mutex_t describers_lock; /* held across their calls */
	struct describer describers[CLUSTER_PART_COUNT];
};

/* These are returned by value, so that they fit among a command's words. */
struct name {
	char text[96];
};

struct digits {
	char text[24];
};

/* -EAGAIN before cluster_join(). */
MUST_CHECK int cluster_identity(struct cluster *cluster, struct identity *out);
struct route background_route(const struct cluster *cluster, const struct cancel *cancel);
/* The key of a file or a claim. `kind` is its letter in the table above. */
struct name name_of_key(const struct identity *identity, char kind, const char *key);
/* A key that the whole scope shares. They are all in one slot. */
struct name name_in_scope(const struct identity *identity, const char *what);
struct name name_of_member(const struct identity *identity, uint64_t id);
struct digits milliseconds(int64_t duration);

/* heartbeat.c */

MUST_CHECK int heartbeat_start(struct cluster *cluster);
/* Stops the thread, and withdraws this member's record. */
void heartbeat_stop(struct cluster *cluster);
