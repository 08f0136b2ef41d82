/* The parts of a running daemon, for those that report on it and act for its clients. */
#pragma once

#include "fs/mount.h"
#include "fs/options.h"
#include "fs/places.h"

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
};
