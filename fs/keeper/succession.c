#include "fs/keeper/succession.h"

#include "util/log.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_NAME "keeper.sock"

/* A socket's path must be short, so this goes through a descriptor of the folder. */
static int open_socket(const char *disk_dir, bool listening, int *out)
{
	struct sockaddr_un path = {.sun_family = AF_UNIX};
	const struct sockaddr *address = (const struct sockaddr *)&path;
	int folder = open(disk_dir, O_PATH | O_DIRECTORY | O_CLOEXEC);

	if (folder < 0)
		return -errno;
	text_format(path.sun_path, sizeof(path.sun_path), "/proc/self/fd/%d/" SOCKET_NAME, folder);
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	bool failed = fd < 0 || (listening ? bind(fd, address, sizeof(path)) || listen(fd, 8)
	                                   : connect(fd, address, sizeof(path)));
	int err = failed ? -errno : 0;

	close(folder);
	if (err && fd >= 0)
		close(fd);
	*out = err ? -1 : fd;
	return err;
}

/* Closes the channel unless the same user is at its other end. */
static int check_peer(int *channel)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	if (!getsockopt(*channel, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid())
		return 0;
	close(*channel);
	*channel = -1;
	return -EACCES;
}

void succession_remove(const char *disk_dir)
{
	char path[PATH_MAX];

	if (text_format(path, sizeof(path), "%s/" SOCKET_NAME, disk_dir) && unlink(path) &&
	    errno != ENOENT)
		log_debug("cannot remove %s: %s", path, strerror(errno));
}

int succession_listen(const char *disk_dir, int *listener)
{
	succession_remove(disk_dir);
	return open_socket(disk_dir, true, listener);
}

int succession_accept(int listener, int *channel)
{
	*channel = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
	return *channel < 0 ? -errno : check_peer(channel);
}

int succession_connect(const char *disk_dir, int *channel, struct problem *problem)
{
	*channel = -1;
	int err = open_socket(disk_dir, false, channel);

	if (!err)
		err = check_peer(channel);
	if (!err || err == -ENOENT || err == -ECONNREFUSED)
		return 0;
	return problem_set(problem, err,
	                   "cannot reach the keeper of %s: %s; run --take-over as the user that it "
	                   "runs as",
	                   disk_dir, strerror(-err));
}
