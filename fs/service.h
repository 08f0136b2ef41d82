/* The daemon's side of libtierfs. */
#pragma once

#include "cache/engine.h"
#include "fs/mount.h"

/*
 * Serves one connection that chose PROTOCOL_DATA, on the calling thread, until it ends or is shut
 * down. The peer's cancel fires at either. The caller closes the socket.
 */
void service_run(struct engine *engine, struct mount *mount, int socket, const struct caller *peer);
