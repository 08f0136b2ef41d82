/*
 * A table of the kernel's open files or directories, in shared memory. The kernel knows an entry by
 * its number, which therefore means the same to the next server. A number is never used twice, so
 * a release that is made again cannot close another file.
 */
#pragma once

#include "util/shared_array.h"

#include <pthread.h>

/* Every entry begins with this. */
struct handle_entry {
	uint64_t number;    /* a count of the entry's uses, above its index */
	uint32_t open;      /* the rest of the entry is valid, and the kernel may know its number */
	uint32_t next_free; /* an index plus one; valid only in this process */
};

struct handle_table {
	struct shared_array array;
	pthread_mutex_t lock; /* guards first_free, each next_free, and the array's growth */
	uint32_t first_free;
};

/* Takes up the table that `fd` holds, or makes a new one if `fd` is negative. */
MUST_CHECK int handle_table_open(struct handle_table *table, const char *name, int fd,
                                 size_t entry_size);
void handle_table_close(struct handle_table *table);

/* Gives an entry that has its number, and is not open yet. NULL without memory. */
void *handle_take(struct handle_table *table);
/* Call it once the entry is filled in, and before the kernel is told. */
void handle_publish(struct handle_entry *entry);
/* Frees an entry, published or not. */
void handle_remove(struct handle_table *table, struct handle_entry *entry);
/* NULL unless that number is open. */
void *handle_find(const struct handle_table *table, uint64_t number);
/* The first open entry from *index on, or NULL. It moves *index past that entry. */
void *handle_next(const struct handle_table *table, size_t *index);
