/*
 * The offsets of an open directory. Each name that a stream returns is appended to its log, and the
 * name's number there is its cookie. Reading resumes after the cookie's name, so a cookie keeps its
 * meaning whatever is added or removed meanwhile, that name included.
 *
 * The log is made of entries of the table of directories, so it outlasts the server. It is a ring,
 * which forgets its oldest names beyond STREAM_PARTS parts.
 */
#pragma once

#include "fs/fuse/private.h"

/* A place in a stream's log. */
struct cursor {
	struct handle_table *table;
	struct stream *stream;
	uint64_t cookie;  /* counts from 1; 0 stands before the first name */
	const char *name; /* the cookie's, until the cursor moves; NULL if the log lacks it */
	const struct stream *part; /* the one that has the name */
};

void stream_init(struct stream *stream, uint64_t ino);
/* Whether the directory has a stream. Any thread may ask. */
bool streams_include(struct handle_table *table, uint64_t ino);
void stream_free(struct handle_table *table, struct stream *stream);

struct cursor cursor_at(struct handle_table *table, struct stream *stream, uint64_t cookie);
/* Moves to a cookie for this name: the next if that has the same name, and otherwise a new one. */
MUST_CHECK int cursor_advance(struct cursor *cursor, const char *name);
