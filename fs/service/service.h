/* The daemon's side of libtierfs. */
#pragma once

#include "cache/engine.h"
#include "fs/fuse/mount.h"

struct service {
	struct engine *engine;
	struct mount *mount; /* optional */
	bool read_only;      /* mounted with ro */
};

/*
 * Serves one connection that chose PROTOCOL_DATA, on the calling thread, until it ends or is shut
 * down. The peer's cancel fires at either. The caller closes the socket.
 */
void service_run(const struct service *service, int socket, const struct caller *peer);
