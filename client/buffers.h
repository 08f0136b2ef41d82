/* Treats an item's buffers as one run of bytes, and copies it to or from memory or a file. */
#pragma once

#include "client/tierfs.h"
#include "util/base.h"
#include "util/cancel.h"

/* Copies are spread over threads only if they have this average size or more. */
#define MIN_PARALLEL_COPY (256 * KIB)

/* Remembers a place among the segments, so that going through an item in pieces stays linear. */
struct cursor {
	const struct tierfs_item *item;
	size_t segment;
	uint64_t start; /* the offset of that segment in the item's bytes */
};

/* A copy between the start of an item's buffers and a range of a file. */
struct copy {
	size_t index;
	const struct tierfs_item *item;
	int fd;
	uint64_t offset, length;
	int status; /* the result: 0 or -errno */
};

/* Returns false if a buffer is NULL, or the sum of the lengths overflows. */
bool buffers_are_valid(const struct tierfs_item *item);
uint64_t buffers_length(const struct tierfs_item *item);

/* These copy to and from offset `at` of the item's bytes. The range must lie within them. */
void buffers_scatter(struct cursor *cursor, const struct tierfs_item *item, uint64_t at,
                     const char *from, size_t length);
void buffers_gather(struct cursor *cursor, const struct tierfs_item *item, uint64_t at, char *to,
                    size_t length);

/* Does the copies and waits for them. Large ones are spread over up to `threads` threads. */
void buffers_copy(struct copy *copies, size_t count, bool to_files, unsigned threads,
                  const struct cancel *cancel);

/* Maps a file, or private memory if fd is -1, and points the item at it. */
MUST_CHECK int buffers_map(struct tierfs_item *item, int fd, uint64_t length, bool writable);
/* Replaces the mapping with anonymous memory. That releases the file, and keeps pointers valid. */
MUST_CHECK int buffers_detach(const struct tierfs_item *item);
void buffers_unmap(struct tierfs_item *item);
