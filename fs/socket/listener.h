/* The Unix sockets on which the daemon listens, and who is at the other end of a connection. */
#pragma once

#include "cache/engine.h"
#include "util/locate.h"

struct listener {
	struct location location; /* all but the path */
	int abstract_fd, path_fd; /* non-blocking; path_fd is -1 without --socket */
};

/* `path` is optional. A socket that a dead daemon left there is replaced; nothing else is. */
MUST_CHECK int listener_open(struct listener *listener, const char *path, struct problem *problem);
/* Until this is called clients are refused, so that none waits for a long recovery. */
MUST_CHECK int listener_listen(struct listener *listener, struct problem *problem);
void listener_close(struct listener *listener);

/* Fills in the ids and groups of the peer, as they were when it connected. Free peer->groups. */
MUST_CHECK int listener_identify(int socket, struct caller *peer);
