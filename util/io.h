/* Wrappers of system calls that finish short transfers, and return 0 or -errno. */
#pragma once

#include "util/base.h"

#include <sys/types.h>

MUST_CHECK int io_write_at(int fd, const void *data, size_t length, uint64_t offset);
/* *got is less than `length` only at the end of the file. */
MUST_CHECK int io_read_at(int fd, void *data, size_t length, uint64_t offset, size_t *got);
/* Reads a small file into a string, which is empty after a failure. -EFBIG if it does not fit. */
MUST_CHECK int io_read_text(int folder_fd, const char *path, char *out, size_t size);
/* Works like mkdir -p. Only the last component gets `mode`; missing parents get 0755. */
MUST_CHECK int io_make_folders(const char *path, mode_t mode);
/*
 * Takes an exclusive flock(), or returns -EWOULDBLOCK. It retries for half a second, because a
 * holder that was just killed keeps the lock until it has exited.
 */
MUST_CHECK int io_lock(int fd);
/* Calls visit for each entry but . and .., until it returns nonzero, which is passed on. */
MUST_CHECK int io_each_entry(int parent_fd, const char *folder,
                             int (*visit)(void *context, int folder_fd, const char *name),
                             void *context);

/* Whether the open folder is immutable or read-only, so that not even root can create in it. */
bool io_folder_is_read_only(int fd);
