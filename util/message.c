#include "util/message.h"

#include "util/clock.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

int message_read_bytes(int fd, int64_t deadline, char *out, size_t *size)
{
	for (;;) {
		ssize_t got = recv(fd, out, *size, MSG_DONTWAIT);

		if (got > 0) {
			*size = (size_t)got;
			return 0;
		}
		if (got == 0)
			return -ECONNRESET;
		if (errno != EAGAIN && errno != EINTR)
			return -errno;

		struct pollfd readable = {.fd = fd, .events = POLLIN};
		int64_t left = deadline ? deadline - clock_now() : INT64_MAX;

		if (left <= 0)
			return -ETIMEDOUT;
		int milliseconds = (int)min_u64((uint64_t)(left / MILLISECOND) + 1, INT_MAX);

		if (poll(&readable, 1, milliseconds) < 0 && errno != EINTR)
			return -errno;
	}
}

int message_receive(struct message_reader *reader, int64_t deadline, json_t **out)
{
	char *end = memchr(reader->buffer, '\n', reader->used);

	while (!end) {
		size_t size = sizeof(reader->buffer) - reader->used;
		char *fresh = reader->buffer + reader->used;
		int err = size ? message_read_bytes(reader->fd, deadline, fresh, &size) : -EMSGSIZE;

		if (err)
			return err;
		end = memchr(fresh, '\n', size);
		reader->used += size;
	}

	size_t length = (size_t)(end - reader->buffer);
	json_t *message = json_loadb(reader->buffer, length, JSON_REJECT_DUPLICATES, NULL);

	reader->used -= length + 1;
	memmove(reader->buffer, end + 1, reader->used);
	if (!json_is_object(message)) {
		json_decref(message);
		return -EBADMSG;
	}
	*out = message;
	return 0;
}

int message_send(int fd, json_t *message)
{
	char *line = message ? json_dumps(message, JSON_COMPACT) : NULL;
	int err = 0;

	json_decref(message);
	if (!line)
		return -ENOMEM;

	size_t length = strlen(line) + 1;

	line[length - 1] = '\n';
	for (size_t sent = 0; !err && sent < length;) {
		ssize_t put = send(fd, line + sent, length - sent, MSG_NOSIGNAL);

		if (put >= 0)
			sent += (size_t)put;
		else if (errno != EINTR)
			err = -errno;
	}
	free(line);
	return err;
}

json_t *message_text(const char *bytes)
{
	size_t length = strlen(bytes);

	if (text_is_utf8(bytes, length))
		return json_stringn_nocheck(bytes, length);

	char *escaped = malloc(4 * length + 1);
	json_t *string = escaped ? json_string(text_escape(escaped, 4 * length + 1, bytes)) : NULL;

	free(escaped);
	return string;
}

json_t *message_bytes(const char *bytes)
{
	char *encoded = malloc(3 * strlen(bytes) + 1);
	size_t used = 0;

	if (!encoded)
		return NULL;
	for (const unsigned char *at = (const unsigned char *)bytes; *at; at++) {
		if (*at < ' ' || *at > '~' || *at == '%') {
			text_format(encoded + used, 4, "%%%02X", *at);
			used += 3;
		} else {
			encoded[used++] = (char)*at;
		}
	}

	json_t *string = json_stringn(encoded, used);

	free(encoded);
	return string;
}

int message_get_bytes(const json_t *string, char *out, size_t size)
{
	const char *at = json_string_value(string);
	size_t used = 0;

	if (!at)
		return -EINVAL;
	for (; *at; used++) {
		if (used + 1 >= size)
			return -ENAMETOOLONG;
		out[used] = *at++;
		if (out[used] != '%')
			continue;
		if (!isxdigit((unsigned char)at[0]) || !isxdigit((unsigned char)at[1]))
			return -EINVAL;
		out[used] = (char)strtoul((char[]){at[0], at[1], '\0'}, NULL, 16);
		if (!out[used])
			return -EINVAL;
		at += 2;
	}
	out[used] = '\0';
	return 0;
}

json_t *message_count(uint64_t count)
{
	return json_integer((json_int_t)min_u64(count, INT64_MAX));
}

uint64_t message_get_count(const json_t *object, const char *name)
{
	json_int_t value = json_integer_value(json_object_get(object, name));

	return value > 0 ? (uint64_t)value : 0;
}

const char *message_get_text(const json_t *object, const char *name)
{
	const char *text = json_string_value(json_object_get(object, name));

	return text ? text : "";
}
