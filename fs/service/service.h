/*
 * The daemon's side of libtierfs. It runs each step of a client's batches against the engine, and
 * makes the permission checks that the kernel makes for the mount. util/wire.h defines the protocol
 * and its terms. This is the only header of the folder that other folders include.
 */
#pragma once

#include "cache/engine.h"
#include "fs/metrics/metrics.h"

struct service {
	struct engine *engine;
	struct mount *mount; /* optional */
	bool read_only;      /* mounted with ro */
	int32_t share; /* a client that says it has more connections than this gets no other */
	const struct metrics *metrics; /* optional */
};

/*
 * Serves a PROTOCOL_DATA connection on the calling thread, until the client closes it or the daemon
 * shuts it down. The peer's cancel must fire in both cases. The caller closes the socket.
 */
void service_run(const struct service *service, int socket, const struct caller *peer);
