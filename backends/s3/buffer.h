/* A growing string. A failed allocation is remembered, so one check at the end is enough. */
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
/*
 * Adds a path, percent-encoded but for its slashes. The URL and the signature must both use this.
 */
void buffer_add_path(struct buffer *buffer, const char *path);
/* Adds name=value to a query. A signed query needs its names in order. */
void buffer_add_parameter(struct buffer *buffer, const char *name, const char *value);
void buffer_add_xml(struct buffer *buffer, const char *text);

/* Returns the text, which is "" and not NULL for an empty buffer. */
const char *buffer_text(const struct buffer *buffer);
void buffer_clear(struct buffer *buffer);
/* Leaves an empty buffer that can be used again. */
void buffer_free(struct buffer *buffer);
