/* The parts of a running daemon, for those that report on it and act for its clients. */
#pragma once

#include "fs/mount.h"
#include "fs/options.h"
#include "fs/places.h"

#include <stdatomic.h>

/* Unchanged from the moment the mount answers until the control socket has stopped. */
struct daemon {
	struct options options;
	struct places places;
	int64_t started;       /* clock_now() */
	struct remote *remote; /* optional */
	struct engine *engine;
	struct mount *mount;
	struct control *control;
	struct latency *latency;
	struct metrics *metrics;       /* optional */
	struct access_log *access_log; /* optional */

	/* The exceptions: a FUSE worker sets these when the mount ends under the daemon. */
	atomic_bool unmounted;
	atomic_int mount_error;
};
