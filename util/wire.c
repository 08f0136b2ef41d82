#include "util/wire.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* The structs have no padding, so 32-bit and 64-bit programs agree and no stray byte is sent. */
static_assert(sizeof(struct wire_hello) == 16, "wire format");
static_assert(sizeof(struct wire_request) == 12, "wire format");
static_assert(sizeof(struct wire_step) == 24, "wire format");
static_assert(sizeof(struct wire_result) == 24, "wire format");

union control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(WIRE_MAX_FDS * sizeof(int))];
};

bool wire_request_is_valid(const struct wire_request *request)
{
	return request->bounce < WIRE_BOUNCE_BUFFERS && request->step_count > 0 &&
	       request->step_count <= WIRE_MAX_STEPS && request->key_bytes <= WIRE_MAX_KEY_BYTES;
}

bool wire_split_keys(const char *text, size_t length, const char **keys, size_t count)
{
	size_t at = 0;

	for (size_t i = 0; i < count; i++) {
		const char *end = memchr(text + at, '\0', min_u64(length - at, WIRE_MAX_KEY + 1));

		if (!end)
			return false;
		keys[i] = text + at;
		at = (size_t)(end - text) + 1;
	}
	return at == length;
}

ssize_t wire_send(int socket, const void *data, size_t length, const struct wire_fds *fds,
                  int flags)
{
	struct iovec vector = {.iov_base = (void *)data, .iov_len = length};
	struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
	union control control = {.bytes = {0}};

	if (fds && fds->count) {
		size_t size = fds->count * sizeof(int);

		control.header.cmsg_len = CMSG_LEN(size);
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		memcpy(control.bytes + CMSG_LEN(0), fds->fds, size);
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(size);
	}

	ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket, &message, flags | MSG_NOSIGNAL));

	return sent < 0 ? -errno : sent;
}

ssize_t wire_receive(int socket, void *data, size_t length, struct wire_fds *fds, int flags)
{
	struct iovec vector = {.iov_base = data, .iov_len = length};
	union control control;
	struct msghdr message = {
	        .msg_iov = &vector,
	        .msg_iovlen = 1,
	        .msg_control = fds ? &control : NULL,
	        .msg_controllen = fds ? CMSG_LEN((WIRE_MAX_FDS - fds->count) * sizeof(int)) : 0,
	};
	ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC));

	if (got <= 0)
		return got ? -errno : -ECONNRESET;
	if (fds && message.msg_controllen >= CMSG_LEN(0) &&
	    control.header.cmsg_type == SCM_RIGHTS) {
		size_t size = control.header.cmsg_len - CMSG_LEN(0);

		memcpy(fds->fds + fds->count, control.bytes + CMSG_LEN(0), size);
		fds->count += size / sizeof(int);
	}
	return got;
}

void wire_close_fds(struct wire_fds *fds)
{
	while (fds->count)
		close(fds->fds[--fds->count]);
}
