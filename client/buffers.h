/* An item's buffers as one run of bytes, and copies between them and lanes or files. */
#pragma once

#include "client/tierfs.h"
#include "util/base.h"
#include "util/cancel.h"

/* Remembers a place among the segments, so that going through an item in pieces stays linear. */
struct cursor {
	const struct tierfs_item *item;
	size_t segment;
	uint64_t start; /* of that segment */
};

/* Between the start of an item's buffers and a place in a file. */
struct copy {
	size_t index;
	const struct tierfs_item *item;
	int fd;
	uint64_t offset, length;
	int status; /* out */
};

/* False if a buffer is NULL, or the sum overflows. */
bool buffers_are_valid(const struct tierfs_item *item);
uint64_t buffers_length(const struct tierfs_item *item);

/* `at` is a place in the item's run of bytes, which must have `length` more. */
void buffers_scatter(struct cursor *cursor, const struct tierfs_item *item, uint64_t at,
                     const char *from, size_t length);
void buffers_gather(struct cursor *cursor, const struct tierfs_item *item, uint64_t at, char *to,
                    size_t length);

/* Does the copies, with up to `threads` threads if they are large. All have ended on return. */
void buffers_copy(struct copy *copies, size_t count, bool to_files, unsigned threads,
                  const struct cancel *cancel);

/* Maps a file, or private memory if fd is -1, and points the item at it. */
MUST_CHECK int buffers_map(struct tierfs_item *item, int fd, uint64_t length, bool writable);
/* Puts fresh memory in the mapping's place, which lets go of the file but not of the addresses. */
MUST_CHECK int buffers_blank(const struct tierfs_item *item);
void buffers_unmap(struct tierfs_item *item);
