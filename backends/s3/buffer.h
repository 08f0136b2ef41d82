/* Growing text. A failed allocation is remembered, so it is enough to check once at the end. */
#pragma once

#include "util/base.h"

struct buffer {
	char *data; /* terminated, or NULL while nothing was added */
	size_t length, room;
	bool failed;
};

void buffer_add(struct buffer *buffer, const void *data, size_t length);
void buffer_add_text(struct buffer *buffer, const char *text);
void buffer_format(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
/* The one percent-encoding that both the URL and the signature use. Keeps slashes. */
void buffer_add_path(struct buffer *buffer, const char *path);
/* Adds name=value to a query. A signed query needs its names in order. */
void buffer_add_parameter(struct buffer *buffer, const char *name, const char *value);
void buffer_add_xml(struct buffer *buffer, const char *text);

/* Never NULL. */
const char *buffer_text(const struct buffer *buffer);
void buffer_clear(struct buffer *buffer);
/* Leaves an empty buffer that can be used again. */
void buffer_free(struct buffer *buffer);
