/* Seeded data: the same seed always gives the same bytes, and no two places in it look alike. */
#pragma once

#include "util/base.h"

/* All of these are safe on any thread and in a forked child. */

uint64_t random_next(uint64_t *state);
uint64_t random_below(uint64_t *state, uint64_t bound);

void sample_fill(uint64_t seed, uint64_t offset, void *out, size_t length);
bool sample_matches(uint64_t seed, uint64_t offset, const void *data, size_t length);
/* The first `size` bytes, in memory that lasts as long as the test. */
void *sample_bytes(uint64_t seed, size_t size);

/* Creates or replaces a file and closes it. 0 or -errno; a short write is -EIO. */
MUST_CHECK int sample_write(const char *path, uint64_t seed, uint64_t size);
/* 0 if the file is exactly that sample, -EILSEQ if it is anything else, or -errno. */
MUST_CHECK int sample_verify(const char *path, uint64_t seed, uint64_t size);
/* The same on an open file, for the range at `offset`. */
MUST_CHECK int sample_write_at(int fd, uint64_t seed, uint64_t offset, uint64_t length);
MUST_CHECK int sample_verify_at(int fd, uint64_t seed, uint64_t offset, uint64_t length);
