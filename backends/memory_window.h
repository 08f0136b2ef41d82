/*
 * Mappings of memory files. Reading through one saves a copy. Writing through one takes no lock,
 * where write() admits one thread to a file at a time, its allocations included.
 */
#pragma once

#include "backends/memory.h"

/* For one thread. The file may not be truncated or punched under it. */
struct memory_window {
	struct memory_file *file;
	char *mapping;
	uint64_t start, end; /* in the file */
	uint64_t allocated;  /* from the range's first byte up to here */
};

/* Opening one for reading fills in the holes of its range. */
MUST_CHECK int memory_window_open(struct memory_window *window, struct memory_file *file,
                                  uint64_t offset, size_t length, bool writable);
void memory_window_close(struct memory_window *window);
const void *memory_window_at(const struct memory_window *window, uint64_t offset);
MUST_CHECK int memory_window_write(struct memory_window *window, const void *data, size_t length,
                                   uint64_t offset);
