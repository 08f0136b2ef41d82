/* How a client finds the daemon from any path in a mount: it reads a virtual attribute. */
#pragma once

#include "util/cancel.h"
#include "util/problem.h"

#include <limits.h>
#include <sys/types.h>

/*
 * The attribute's value is these fields, each ended by a NUL: the daemon's uid in decimal, the
 * abstract name of the control socket, the path of the same socket or nothing, the file's path from
 * the root of the mount, and the ticket. Later versions may add fields. The attribute is in the
 * system namespace because reading one there needs no read permission on the file.
 */
#define LOCATE_XATTR "system.tierfs.locate"

#define LOCATE_TICKET_LENGTH 32

struct location {
	uid_t daemon_uid;
	char abstract_name[108], socket_path[108];
	char path[PATH_MAX]; /* no leading slash; empty for the root */
	/*
	 * The ticket is a secret that proves access to the mount. The socket's name proves nothing,
	 * because anyone can list sockets.
	 */
	char ticket[LOCATE_TICKET_LENGTH + 1];
};

/* The first byte on a connection selects its protocol. The ticket follows that byte. */
enum protocol {
	PROTOCOL_CONTROL = 'C', /* tierctl's lines of JSON */
	PROTOCOL_DATA = 'D',    /* libtierfs's batches */
};

/* Returns the length of the attribute's value, or -ERANGE. If `size` is 0, it writes nothing. */
ssize_t locate_encode(const struct location *location, char *out, size_t size);
MUST_CHECK int locate_path(const char *path, struct location *out, struct problem *problem);
/* Connects a stream socket, checks who answers, and sends the first byte and the ticket. */
MUST_CHECK int locate_connect(const struct location *location, enum protocol protocol, int *fd,
                              struct problem *problem);
/* The same, but it gives -ETIMEDOUT if `cancel` fires while the daemon's backlog is full. */
MUST_CHECK int locate_connect_until(const struct location *location, enum protocol protocol,
                                    const struct cancel *cancel, int *fd, struct problem *problem);
