#include "fs/socket/listener.h"

#include "util/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define NAME_PREFIX "tierfs-"
#define NAME_DIGITS 16

static int random_digits(char *out, size_t count)
{
	unsigned char bytes[LOCATE_TICKET_LENGTH];

	if (TEMP_FAILURE_RETRY(getrandom(bytes, sizeof(bytes), 0)) < 0)
		return -errno;
	for (size_t i = 0; i < count; i++)
		out[i] = "0123456789abcdef"[bytes[i] % 16];
	out[count] = '\0';
	return 0;
}

static socklen_t make_address(const char *name, bool abstract, struct sockaddr_un *out)
{
	size_t length = strlen(name);

	*out = (struct sockaddr_un){.sun_family = AF_UNIX};
	memcpy(out->sun_path + (abstract ? 1 : 0), name, length);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length + 1);
}

static int bind_to(const char *name, bool abstract, int *out)
{
	struct sockaddr_un address;
	socklen_t size = make_address(name, abstract, &address);
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	if (fd < 0)
		return -errno;

	/*
	 * Anyone may connect, because access is decided by the ticket and the peer's credentials.
	 */
	mode_t mask = umask(0111);
	int err = bind(fd, (struct sockaddr *)&address, size) ? -errno : 0;

	umask(mask);
	if (err)
		close(fd);
	else
		*out = fd;
	return err;
}

/*
 * The probe is a datagram socket. The kernel answers EPROTOTYPE if a stream socket is bound to the
 * path, listening or not, and ECONNREFUSED only if its owner has gone.
 */
static bool is_stale_socket(const char *path)
{
	struct sockaddr_un address;
	socklen_t size = make_address(path, false, &address);
	struct stat file;

	if (lstat(path, &file) || !S_ISSOCK(file.st_mode))
		return false;

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return false;

	bool stale = connect(fd, (struct sockaddr *)&address, size) && errno == ECONNREFUSED;

	close(fd);
	return stale;
}

static int bind_to_path(struct listener *listener, const char *path, struct problem *problem)
{
	struct location *location = &listener->location;

	if (!text_copy(location->socket_path, sizeof(location->socket_path), path))
		return problem_set(problem, -ENAMETOOLONG,
		                   "--socket: the kernel allows %zu bytes; choose a shorter path",
		                   sizeof(location->socket_path) - 1);

	int err = is_stale_socket(path) && unlink(path) ? -errno : 0;

	if (!err)
		err = bind_to(path, false, &listener->path_fd);
	if (err)
		return problem_set(problem, err, "cannot listen on %s: %s; choose another --socket",
		                   path, strerror(-err));
	return 0;
}

int listener_open(struct listener *listener, const char *path, struct problem *problem)
{
	struct location *location = &listener->location;

	*listener = (struct listener){
	        .location = {.daemon_uid = geteuid(), .abstract_name = NAME_PREFIX},
	        .abstract_fd = -1,
	        .path_fd = -1,
	};

	int err = random_digits(location->abstract_name + strlen(NAME_PREFIX), NAME_DIGITS);

	if (!err)
		err = random_digits(location->ticket, LOCATE_TICKET_LENGTH);
	if (!err)
		err = bind_to(location->abstract_name, true, &listener->abstract_fd);
	if (err)
		return problem_set(problem, err, "cannot make the control socket: %s",
		                   strerror(-err));
	err = path ? bind_to_path(listener, path, problem) : 0;
	if (err)
		listener_close(listener);
	return err;
}

int listener_resume(struct listener *listener, const struct location *location,
                    struct descriptors *inherited, struct problem *problem)
{
	*listener = (struct listener){.location = *location,
	                              .path_fd = descriptors_take(inherited, "socket-path")};
	listener->location.daemon_uid = geteuid();
	/* The name is free only in another network namespace, where the old socket is of no use. */
	int err = bind_to(location->abstract_name, true, &listener->abstract_fd);

	if (err == -EADDRINUSE)
		listener->abstract_fd = descriptors_take(inherited, "socket");
	else if (err)
		return problem_set(problem, err, "cannot make the control socket: %s",
		                   strerror(-err));
	return 0;
}

void listener_keep(const struct listener *listener, struct descriptors *kept)
{
	descriptors_add(kept, "socket", listener->abstract_fd);
	descriptors_add(kept, "socket-path", listener->path_fd);
}

int listener_listen(struct listener *listener, struct problem *problem)
{
	if (listen(listener->abstract_fd, SOMAXCONN) ||
	    (listener->path_fd >= 0 && listen(listener->path_fd, SOMAXCONN)))
		return problem_set(problem, -errno, "cannot listen on the control socket: %s",
		                   strerror(errno));
	return 0;
}

void listener_close(struct listener *listener)
{
	if (listener->path_fd >= 0) {
		unlink(listener->location.socket_path);
		close(listener->path_fd);
	}
	if (listener->abstract_fd >= 0)
		close(listener->abstract_fd);
	listener->abstract_fd = listener->path_fd = -1;
}

int listener_identify(int socket, struct caller *peer)
{
	struct ucred ids;
	socklen_t size = sizeof(ids);

	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &ids, &size))
		return -errno;
	peer->uid = ids.uid;
	peer->gid = ids.gid;

	/* A call with size 0 returns the size needed. qemu-user still requires a valid address. */
	size = 0;
	if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, &(gid_t){0}, &size) == 0)
		return 0;
	if (errno != ERANGE)
		return -errno;

	gid_t *groups = malloc(size);

	if (!groups)
		return -ENOMEM;
	peer->groups = groups;
	if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size))
		return -errno;
	peer->group_count = size / sizeof(*groups);
	return 0;
}
