/*
 * The state that a server leaves to the next. The keeper stores it without reading it. It is:
 *
 *   this struct, as JSON                                      state.c
 *   the journal of the engine                                 cache/node/entry.h, util/shared_log.c
 *   the kernel's INIT, handles, backing ids and requests      fs/fuse/private.h, fs/fuse/requests.h
 *   the kernel's connection, the sockets and the locks
 *
 * STATE_VERSION covers all of them. A release takes up the state of every earlier one, and refuses
 * a later one's while the server that has it is still running.
 *
 * Version 2 differs only in its slots for requests, which hold 2 MiB rather than 1. A mount that
 * needs no such slots has version 1, so that an earlier release can still take it up.
 */
#pragma once

#include "fs/paths.h"
#include "util/descriptors.h"
#include "util/locate.h"

#include <jansson.h>

#define STATE_VERSION 2

struct state {
	char mountpoint[PATH_MAX], disk_dir[PATH_MAX], memory_dir[PATH_MAX];
	dev_t device, memory_device;
	int64_t started;          /* the clock_now() of the mount */
	size_t max_io;            /* see struct mount_status */
	struct location location; /* its path is not used */
};

/* NULL without memory. */
json_t *state_encode(const struct state *state);
MUST_CHECK int state_decode(const json_t *encoded, struct state *out, struct problem *problem);

/*
 * Checks that a server with these options and paths could follow the one that has this state, the
 * options `last` and these descriptors. It changes nothing.
 */
MUST_CHECK int state_check(const struct state *state, const struct options *last,
                           const struct descriptors *descriptors, const struct options *options,
                           const struct paths *paths, struct problem *problem);
