#include "fs/keeper/channel.h"

#include "util/io.h"
#include "util/log.h"
#include "util/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* A packet has to fit in the socket's buffer, which has about 200 KiB, with those before it. */
#define MAX_INLINE (32 * KIB)
#define IN_FILE "@"

/* A keeper must never wait for a server that has stopped reading. */
static ssize_t send_text(int channel, const char *text, struct wire_fds *fds)
{
	size_t length = strlen(text);

	if (length <= MAX_INLINE)
		return wire_send(channel, text, length, fds, MSG_DONTWAIT);
	int file = memfd_create("tierfs-packet", MFD_CLOEXEC);

	if (file < 0)
		return -errno;
	ssize_t sent = io_write_at(file, text, length, 0);

	fds->fds[fds->count++] = file;
	if (!sent)
		sent = wire_send(channel, IN_FILE, strlen(IN_FILE), fds, MSG_DONTWAIT);
	close(file);
	return sent;
}

int channel_send(int channel, const char *type, json_t *fields,
                 const struct descriptors *descriptors)
{
	struct wire_fds fds = {0};
	json_t *names = json_array();
	bool failed = false;

	for (size_t i = 0; descriptors && i < descriptors->count; i++) {
		failed |= json_array_append_new(names, json_string(descriptors->names[i])) != 0;
		fds.fds[fds.count++] = descriptors->fds[i];
	}
	failed |= json_object_set_new(fields, "descriptors", names) != 0;
	failed |= json_object_set_new(fields, "type", json_string(type)) != 0;
	char *text = failed ? NULL : json_dumps(fields, JSON_COMPACT);
	ssize_t sent = text ? send_text(channel, text, &fds) : -ENOMEM;

	free(text);
	json_decref(fields);
	return sent < 0 ? (int)sent : 0;
}

void channel_signal(int channel, const char *type)
{
	int err = channel_send(channel, type, json_object(), NULL);

	if (err)
		log_debug("cannot send `%s`: %s", type, strerror(-err));
}

static int name_descriptors(struct packet *packet, struct wire_fds *fds)
{
	const json_t *names = json_object_get(packet->body, "descriptors");

	if (!json_is_object(packet->body) || json_array_size(names) != fds->count ||
	    fds->count > MAX_DESCRIPTORS_KEPT)
		return -EBADMSG;
	for (size_t i = 0; i < fds->count; i++) {
		const char *name = json_string_value(json_array_get(names, i));

		descriptors_add(&packet->descriptors, name ? name : "", fds->fds[i]);
	}
	fds->count = 0;
	return 0;
}

/* Takes the file from the descriptors, if the text is in one. NULL if it cannot be parsed. */
static json_t *parse_text(const char *text, size_t size, struct wire_fds *fds)
{
	if (size != strlen(IN_FILE) || memcmp(text, IN_FILE, size) != 0 || !fds->count)
		return json_loadb(text, size, 0, NULL);
	int file = fds->fds[--fds->count];
	struct stat stat;
	char *whole = fstat(file, &stat) ? NULL : malloc((size_t)stat.st_size + 1);
	json_t *body = whole && !io_read_at(file, whole, (size_t)stat.st_size, 0, &size)
	                       ? json_loadb(whole, size, 0, NULL)
	                       : NULL;

	free(whole);
	close(file);
	return body;
}

static ssize_t next_size(int channel, bool wait)
{
	ssize_t size = TEMP_FAILURE_RETRY(
	        recv(channel, NULL, 0, MSG_PEEK | MSG_TRUNC | (wait ? 0 : MSG_DONTWAIT)));

	return size < 0 ? -errno : size;
}

int channel_receive(int channel, bool wait, struct packet *out)
{
	struct wire_fds fds = {0};
	ssize_t size = next_size(channel, wait);

	/* A peer that died with packets unread causes this once, ahead of those that it had sent.
	 */
	if (size == -ECONNRESET)
		size = next_size(channel, wait);
	if (size <= 0)
		return size ? (int)size : -ECONNRESET;
	char *text = malloc((size_t)size);

	size = text ? wire_receive(channel, text, (size_t)size, &fds, 0) : -ENOMEM;
	*out = (struct packet){.body = size < 0 ? NULL : parse_text(text, (size_t)size, &fds)};
	free(text);
	int err = size < 0 ? (int)size : name_descriptors(out, &fds);

	wire_close_fds(&fds);
	if (err)
		packet_free(out);
	return err;
}

void packet_free(struct packet *packet)
{
	json_decref(packet->body);
	packet->body = NULL;
	descriptors_close(&packet->descriptors);
}

json_t *words_encode(const char *const *words)
{
	json_t *array = json_array();

	for (; words && *words; words++) {
		if (json_array_append_new(array, message_bytes(*words))) {
			json_decref(array);
			return NULL;
		}
	}
	return array;
}

char **words_decode(const json_t *array)
{
	size_t count = json_array_size(array), room = 0;

	for (size_t i = 0; i < count; i++)
		room += json_string_length(json_array_get(array, i)) + 1;
	char **words = calloc(1, (count + 1) * sizeof(*words) + room);
	char *at = words ? (char *)(words + count + 1) : NULL;

	for (size_t i = 0; words && i < count; i++) {
		const json_t *word = json_array_get(array, i);
		size_t size = json_string_length(word) + 1;

		if (message_get_bytes(word, at, size)) {
			free(words);
			return NULL;
		}
		words[i] = at;
		at += size;
	}
	return words;
}
