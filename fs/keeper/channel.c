#include "fs/keeper/channel.h"

#include "util/log.h"
#include "util/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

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
	/* A keeper must never wait for a server that has stopped reading. */
	ssize_t sent = text ? wire_send(channel, text, strlen(text), &fds, MSG_DONTWAIT) : -ENOMEM;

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
	*out = (struct packet){.body = size < 0 ? NULL : json_loadb(text, (size_t)size, 0, NULL)};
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
