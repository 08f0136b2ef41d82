/* Opens the daemon's listening Unix sockets, and identifies the peer of a connection. */
#pragma once

#include "cache/engine.h"
#include "util/descriptors.h"
#include "util/locate.h"

struct listener {
	struct location location; /* its path is not used */
	int abstract_fd, path_fd; /* non-blocking; path_fd is -1 without --socket */
};

/* `path` may be NULL. A socket that a dead daemon left there is replaced, but no other file is. */
MUST_CHECK int listener_open(struct listener *listener, const char *path, struct problem *problem);
/* Takes up the last server's sockets, which listener_keep() listed and which are listening. */
MUST_CHECK int listener_resume(struct listener *listener, const struct location *location,
                               struct descriptors *inherited, struct problem *problem);
void listener_keep(const struct listener *listener, struct descriptors *kept);
/* Until this is called clients are refused, so that none waits for a long recovery. */
MUST_CHECK int listener_listen(struct listener *listener, struct problem *problem);
void listener_close(struct listener *listener);

/* Fills in the peer's ids and groups as of its connect(). The caller frees peer->groups. */
MUST_CHECK int listener_identify(int socket, struct caller *peer);
