/*
 * What tierctl and the daemon say to each other: JSON objects, one a line.
 *
 * A connection carries one request: {"version", "command", "path", ...}. The daemon answers with
 * any number of {"progress": tally}, {"finding": {"path", "what"}} and {"row": object}, and then
 * one {"done": {"errno", "error", "result"}}. Both sides ignore fields that they do not know.
 */
#pragma once

#include "util/base.h"

#include <jansson.h>

#define MESSAGE_VERSION 1
#define MESSAGE_MAX (64 * KIB) /* with the newline */

struct message_reader {
	int fd;
	size_t used;
	char buffer[MESSAGE_MAX];
};

/*
 * Reads the next object, which the caller releases. Fails with -ECONNRESET at the end of the
 * stream, -EMSGSIZE, -EBADMSG, or -ETIMEDOUT at the deadline (a clock_now() value, or 0 for none).
 */
MUST_CHECK int message_receive(struct message_reader *reader, int64_t deadline, json_t **out);
/* Sends and releases the message. NULL, as from a json_pack() that failed, gives -ENOMEM. */
MUST_CHECK int message_send(int fd, json_t *message);
/* Waits until the socket has bytes or has ended, and takes up to *size of them. */
MUST_CHECK int message_read_bytes(int fd, int64_t deadline, char *out, size_t *size);

/* Makes a JSON string for display. JSON holds only UTF-8, so other text gets \xNN escapes. */
json_t *message_text(const char *bytes);
/* These percent-encode and decode a string, so that any file name survives the trip. */
json_t *message_bytes(const char *bytes);
MUST_CHECK int message_get_bytes(const json_t *string, char *out, size_t size);

json_t *message_count(uint64_t count);
/* These return a field's value, or 0 or "" if it is missing or has another type. */
uint64_t message_get_count(const json_t *object, const char *name);
const char *message_get_text(const json_t *object, const char *name);
