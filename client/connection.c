#include "client/connection.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static int wait_for(int socket, short events, const struct cancel *cancel)
{
	struct pollfd watch = {.fd = socket, .events = events};

	while (!cancel_check(cancel)) {
		int64_t wait = cancel->gone ? STOP_POLL : 3600 * SECOND;

		if (cancel->deadline)
			wait = (int64_t)min_u64((uint64_t)wait, excess((uint64_t)cancel->deadline,
			                                               (uint64_t)clock_now()));

		int ready =
		        poll(&watch, 1,
		             cancel->gone || cancel->deadline ? (int)(wait / MILLISECOND) + 1 : -1);

		if (ready > 0)
			return 0;
		if (ready < 0 && errno != EINTR)
			return -errno;
	}
	return -ETIMEDOUT;
}

static int send_all(int socket, const void *data, size_t length, const struct cancel *cancel)
{
	int err = 0;

	for (size_t done = 0; !err && done < length;) {
		ssize_t sent = wire_send(socket, (const char *)data + done, length - done, NULL,
		                         MSG_DONTWAIT);

		if (sent >= 0)
			done += (size_t)sent;
		else
			err = sent == -EAGAIN ? wait_for(socket, POLLOUT, cancel) : (int)sent;
	}
	return err == -EPIPE ? -ECONNRESET : err;
}

static int receive_all(int socket, void *data, size_t length, struct wire_fds *fds,
                       const struct cancel *cancel)
{
	int err = 0;

	for (size_t done = 0; !err && done < length;) {
		ssize_t got =
		        wire_receive(socket, (char *)data + done, length - done, fds, MSG_DONTWAIT);

		if (got >= 0)
			done += (size_t)got;
		else
			err = got == -EAGAIN ? wait_for(socket, POLLIN, cancel) : (int)got;
	}
	return err;
}

static int accept_hello(struct connection *connection, const struct wire_hello *hello,
                        const struct wire_fds *fds, struct problem *problem)
{
	if (hello->magic != WIRE_MAGIC)
		return problem_set(problem, -EPROTO, "the daemon's answer makes no sense");
	if (hello->version != WIRE_VERSION)
		return problem_set(problem, -EPROTONOSUPPORT,
		                   "the daemon speaks protocol %u and this library %u; "
		                   "install the same release of both",
		                   hello->version, WIRE_VERSION);
	if (hello->status < 0)
		return problem_set(problem, hello->status, "the daemon cannot take a client: %s",
		                   strerror(-hello->status));
	if (!fds->count)
		return problem_set(problem, -EMFILE, "out of file descriptors; raise ulimit -n");

	void *window =
	        mmap(NULL, WIRE_WINDOW_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fds->fds[0], 0);

	if (window == MAP_FAILED)
		return problem_set(problem, -ENOMEM,
		                   "cannot map the memory shared with the daemon");
	connection->window = window;
	return 0;
}

int connection_send_hello(int socket, const char *base, mode_t umask, int32_t others,
                          const struct cancel *cancel)
{
	size_t length = strlen(base);
	struct wire_hello hello = {WIRE_MAGIC, WIRE_VERSION, others, (uint16_t)umask,
	                           (uint16_t)length};
	int err = send_all(socket, &hello, sizeof(hello), cancel);

	return err ? err : send_all(socket, base, length, cancel);
}

int connection_handshake(struct connection *connection, char *base, mode_t umask, int32_t others,
                         const struct cancel *cancel, struct problem *problem)
{
	size_t length = strlen(base);
	struct wire_hello hello;
	struct wire_fds fds = {.count = 0};
	int err = connection_send_hello(connection->socket, base, umask, others, cancel);

	if (!err)
		err = receive_all(connection->socket, &hello, sizeof(hello), &fds, cancel);
	if (!err)
		err = accept_hello(connection, &hello, &fds, problem);
	if (!err && hello.path_length < length)
		base[hello.path_length] = '\0';
	wire_close_fds(&fds);
	return err;
}

int connection_send(struct connection *connection, const struct frame *frame,
                    const struct cancel *cancel)
{
	const struct wire_request *request = &frame->request;
	char *end = connection->outgoing;

	end = mempcpy(end, request, sizeof(*request));
	end = mempcpy(end, frame->steps, request->step_count * sizeof(frame->steps[0]));
	end = mempcpy(end, frame->keys, request->key_bytes);
	return send_all(connection->socket, connection->outgoing,
	                (size_t)(end - connection->outgoing), cancel);
}

int connection_await(struct connection *connection, const struct cancel *cancel)
{
	return wait_for(connection->socket, POLLIN, cancel);
}

int connection_receive(struct connection *connection, const struct frame *frame,
                       struct wire_fds *fds, const struct cancel *cancel)
{
	return receive_all(connection->socket, connection->results,
	                   frame->request.step_count * sizeof(connection->results[0]), fds, cancel);
}

bool connection_is_dead(const struct connection *connection)
{
	struct pollfd watch = {.fd = connection->socket, .events = POLLIN};

	return poll(&watch, 1, 0) > 0;
}

void connection_free(struct connection *connection)
{
	if (connection->window)
		munmap(connection->window, WIRE_WINDOW_SIZE);
	close(connection->socket);
	free(connection);
}

struct frame *connection_frame(struct connection *connection, unsigned bounce)
{
	struct frame *frame = &connection->frames[bounce];

	frame->request = (struct wire_request){.bounce = (uint16_t)bounce};
	frame->bounce = connection->window + bounce * WIRE_BOUNCE_SIZE;
	frame->bounce_used = 0;
	return frame;
}

bool frame_add(struct frame *frame, size_t item, const char *key, struct wire_step step)
{
	struct wire_request *request = &frame->request;
	size_t size = strlen(key) + 1;

	if (request->step_count == WIRE_MAX_STEPS ||
	    !wire_fits(request->key_bytes, size, WIRE_MAX_KEY_BYTES))
		return false;
	memcpy(frame->keys + request->key_bytes, key, size);
	request->key_bytes += (uint32_t)size;
	frame->items[request->step_count] = item;
	frame->steps[request->step_count++] = step;
	return true;
}

size_t frame_room(const struct frame *frame)
{
	return WIRE_BOUNCE_SIZE - frame->bounce_used;
}
