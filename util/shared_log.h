/*
 * A queue of bytes in shared memory, which another process can take up after its writer has been
 * killed at any moment. Bytes are appended at the head and discarded at the tail, and a position
 * counts all the bytes before it. One thread at a time may use it.
 */
#pragma once

#include "util/list.h"

struct shared_log;

/* Takes up the log that `fd` holds, as of its last commit, or makes one if `fd` is negative. */
MUST_CHECK int shared_log_open(const char *name, int fd, struct shared_log **out);
void shared_log_close(struct shared_log *log);
int shared_log_fd(const struct shared_log *log);

/* If memory runs out, the log is broken for good, and cannot be read any more. */
void shared_log_append(struct shared_log *log, const void *data, size_t length);
/* The position of the next byte to be appended. */
uint64_t shared_log_head(const struct shared_log *log);
/* Makes all that has been appended count, at one instant. Then discards what is before `tail`, if
 * it has not yet. */
void shared_log_commit(struct shared_log *log, uint64_t tail);

/* Whether the log that `fd` holds is broken. Its writer may still be running. */
bool shared_log_is_broken(int fd);

/* A reader has the bytes that were committed when it was opened, until they are discarded. */
struct shared_log_reader {
	uint64_t tail, head;
	const char **segments;
	struct list copies;
};

/* -ENOSPC if the log is broken. Call shared_log_reader_close() afterwards, also after a failure. */
MUST_CHECK int shared_log_reader_open(struct shared_log_reader *reader,
                                      const struct shared_log *log);
/* Gives a range, which lasts as long as the reader and is rarely a copy. NULL without memory. */
const void *shared_log_view(struct shared_log_reader *reader, uint64_t position, size_t length);
void shared_log_reader_close(struct shared_log_reader *reader);
