/*
 * A queue of bytes in shared memory, which another process can take up after its writer has been
 * killed at any moment. Bytes are appended at the head and discarded at the tail, and a position
 * counts all the bytes before it. One thread at a time may use it.
 */
#pragma once

#include "util/base.h"

struct shared_log;

/* Takes up the log that `fd` holds, as of its last commit, or makes one if `fd` is negative. */
MUST_CHECK int shared_log_open(const char *name, int fd, struct shared_log **out);
void shared_log_close(struct shared_log *log);
int shared_log_fd(const struct shared_log *log);

/* If memory runs out, the log is broken for good, and shared_log_read() says so. */
void shared_log_append(struct shared_log *log, const void *data, size_t length);
/* The position of the next byte to be appended. */
uint64_t shared_log_head(const struct shared_log *log);
/* Makes all that has been appended count, at one instant. Then discards what is before `tail`. */
void shared_log_commit(struct shared_log *log, uint64_t tail);

/* Copies out the committed bytes, which the caller frees. -ENOSPC if the log is broken. */
MUST_CHECK int shared_log_read(const struct shared_log *log, char **bytes, size_t *length);
/* Whether the log that `fd` holds is broken. Its writer may still be running. */
bool shared_log_is_broken(int fd);
