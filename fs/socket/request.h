/* Parses and validates a request from tierctl. Any local user may send one, so it is untrusted. */
#pragma once

#include "cache/admin.h"
#include "util/message.h"

#define REQUEST_COMMANDS(X) \
	X(status)           \
	X(sync)             \
	X(top)              \
	X(advise)           \
	X(stat)             \
	X(peers)            \
	X(warm) X(unpin) X(evict) X(set) X(gc) X(refresh) X(check) X(doctor) X(follow) X(restart)

#define REQUEST_MAX_ARGUMENTS 256

enum command {
#define X(name) COMMAND_##name,
	REQUEST_COMMANDS(X)
#undef X
	        COMMAND_COUNT
};

struct request {
	enum command command;
	char path[PATH_MAX]; /* from the root of the mount */
	int64_t timeout;     /* negative if there is none */
	enum tier to;        /* warm, evict */
	bool pin, no_wait;   /* warm */
	bool placement;      /* top */
	bool repair;         /* check */
	uint64_t after;      /* peers: the last member of the page before */
	struct gc_request gc;
	char assignments[1024];   /* set; empty if it only reads the settings */
	char arguments[16 * KIB]; /* restart: each ends in a NUL */
	size_t argument_count;
	char folder[PATH_MAX]; /* restart: where relative paths start */
};

MUST_CHECK int request_parse(const json_t *message, struct request *out, struct problem *problem);

/* Returns "memory", "disk" or "remote", or NULL for TIER_NONE. */
const char *request_tier_name(enum tier tier);
