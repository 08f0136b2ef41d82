/*
 * A window maps a range of a memory file. Reading through one saves a copy. Writing through one
 * lets threads fill a file in parallel, whereas write() holds the file's lock, even to allocate.
 */
#pragma once

#include "backends/memory/memory.h"

/* A window belongs to one thread. The file must not be truncated or punched while it is open. */
struct memory_window {
	struct memory_file *file;
	char *mapping;
	uint64_t start, end; /* the mapped range of the file */
	uint64_t allocated;  /* the range has pages up to this offset */
};

/* Opening a window for reading allocates the holes in its range, so that no access can SIGBUS. */
MUST_CHECK int memory_window_open(struct memory_window *window, struct memory_file *file,
                                  uint64_t offset, size_t length, bool writable);
void memory_window_close(struct memory_window *window);
const void *memory_window_at(const struct memory_window *window, uint64_t offset);
MUST_CHECK int memory_window_write(struct memory_window *window, const void *data, size_t length,
                                   uint64_t offset);
