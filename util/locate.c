#include "util/locate.h"

#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CONNECT_TIMEOUT (10 * SECOND)
#define BACKLOG_POLL_MS 10
/* The kernel reports this uid for a user who has none in the caller's user namespace. */
#define UNMAPPED_UID 65534

ssize_t locate_encode(const struct location *location, char *out, size_t size)
{
	char uid[16];
	const char *fields[] = {uid, location->abstract_name, location->socket_path, location->path,
	                        location->ticket};
	size_t used = 0;

	text_format(uid, sizeof(uid), "%u", location->daemon_uid);
	for (size_t i = 0; i < COUNT_OF(fields); i++) {
		size_t length = strlen(fields[i]) + 1;

		if (size && length > size - used)
			return -ERANGE;
		if (size)
			memcpy(out + used, fields[i], length);
		used += length;
	}
	return (ssize_t)used;
}

static bool take_field(const char **at, const char *end, char *out, size_t size)
{
	const char *nul = memchr(*at, '\0', (size_t)(end - *at));

	if (!nul || !text_copy(out, size, *at))
		return false;
	*at = nul + 1;
	return true;
}

static bool decode(const char *value, size_t length, struct location *out)
{
	const char *end = value + length;
	char uid[16], *rest;

	if (!take_field(&value, end, uid, sizeof(uid)) ||
	    !take_field(&value, end, out->abstract_name, sizeof(out->abstract_name)) ||
	    !take_field(&value, end, out->socket_path, sizeof(out->socket_path)) ||
	    !take_field(&value, end, out->path, sizeof(out->path)) ||
	    !take_field(&value, end, out->ticket, sizeof(out->ticket)))
		return false;
	out->daemon_uid = (uid_t)strtoul(uid, &rest, 10);
	return rest != uid && !*rest;
}

int locate_path(const char *path, struct location *out, struct problem *problem)
{
	char value[2 * PATH_MAX];
	ssize_t length = getxattr(path, LOCATE_XATTR, value, sizeof(value));
	int err = length < 0 ? -errno : 0;

	if (err == -ENODATA || err == -EOPNOTSUPP)
		return problem_set(problem, -EOPNOTSUPP,
		                   "%s is not in a tierfs mount; findmnt -t fuse.tierfs lists them",
		                   path);
	if (err == -ENOTCONN || err == -ECONNABORTED)
		return problem_set(problem, -ENOTCONN,
		                   "%s: the mount's daemon is gone; run tierfs on it again", path);
	if (err)
		return problem_set(problem, err, "%s: %s", path, strerror(-err));
	if (!decode(value, (size_t)length, out))
		return problem_set(problem, -EPROTO,
		                   "%s: the mount's answer makes no sense to this version", path);
	return 0;
}

/* connect() on a full backlog cannot be polled for, so it is tried again and again. */
static int connect_until(int fd, const struct sockaddr_un *address, socklen_t size,
                         const struct cancel *cancel)
{
	while (connect(fd, (const struct sockaddr *)address, size)) {
		if (errno != EAGAIN)
			return -errno;
		if (cancel_check(cancel))
			return -ETIMEDOUT;
		poll(NULL, 0, BACKLOG_POLL_MS);
	}
	return fcntl(fd, F_SETFL, 0) ? -errno : 0;
}

/*
 * Checks that the daemon's user owns the socket. In a network namespace without the daemon, anyone
 * can bind its abstract name, so there the uid must match. A socket path is protected by its
 * folder's permissions, and its owner may be unmapped in our user namespace.
 */
static int check_peer(int fd, uid_t daemon_uid, bool abstract)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size))
		return -errno;
	return peer.uid == daemon_uid || (!abstract && peer.uid == UNMAPPED_UID) ? 0 : -EPERM;
}

static int dial(const char *name, bool abstract, uid_t daemon_uid, const char *greeting,
                const struct cancel *cancel, int *out)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	size_t length = strnlen(name, sizeof(address.sun_path) - 1);
	socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length + 1);
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	if (fd < 0)
		return -errno;
	memcpy(address.sun_path + (abstract ? 1 : 0), name, length);

	int err = connect_until(fd, &address, size, cancel);

	if (!err)
		err = check_peer(fd, daemon_uid, abstract);
	if (!err && TEMP_FAILURE_RETRY(send(fd, greeting, strlen(greeting), MSG_NOSIGNAL)) < 0)
		err = -errno;
	if (err)
		close(fd);
	else
		*out = fd;
	return err;
}

int locate_connect(const struct location *location, enum protocol protocol, int *fd,
                   struct problem *problem)
{
	const struct cancel cancel = {.deadline = clock_now() + CONNECT_TIMEOUT};

	return locate_connect_until(location, protocol, &cancel, fd, problem);
}

int locate_connect_until(const struct location *location, enum protocol protocol,
                         const struct cancel *cancel, int *fd, struct problem *problem)
{
	char greeting[1 + sizeof(location->ticket)];

	text_format(greeting, sizeof(greeting), "%c%s", protocol, location->ticket);

	int err = dial(location->abstract_name, true, location->daemon_uid, greeting, cancel, fd);
	bool by_path = (err == -ECONNREFUSED || err == -EPERM) && location->socket_path[0];

	if (by_path)
		err = dial(location->socket_path, false, location->daemon_uid, greeting, cancel,
		           fd);
	if (!err)
		return 0;
	if (err == -EPERM)
		return problem_set(problem, err,
		                   "the control socket is held by another user than the daemon's; "
		                   "from a container, mount with --socket PATH and share it");
	if (by_path)
		return problem_set(
		        problem, err,
		        "cannot reach the daemon at %s: %s; from a container, share that "
		        "socket at the same path",
		        location->socket_path, strerror(-err));
	if (err == -ECONNREFUSED)
		return problem_set(
		        problem, err,
		        "cannot reach the daemon: it is stopping, or is in another network "
		        "namespace and needs --socket PATH");
	return problem_set(problem, err, "cannot reach the daemon: %s", strerror(-err));
}
