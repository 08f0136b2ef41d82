/*
 * Holds deleted files open for a moment, and frees their pages just as new ones are needed, so that
 * the kernel hands the same pages back. Pages that have been free for a while are much slower to
 * fill in a virtual machine, because the host reclaims them. Every call is thread-safe.
 */
#pragma once

#include "util/base.h"

struct recycler;

/* Returns NULL without memory. */
struct recycler *recycler_create(uint64_t max_bytes, size_t max_files);
void recycler_destroy(struct recycler *recycler);
/* Takes over the last descriptor of an unlinked file. It is closed at once if it does not fit. */
void recycler_add(struct recycler *recycler, int fd, uint64_t bytes);
/* Adds to the demand: so many bytes are about to be allocated. Makes no system call. */
void recycler_expect(struct recycler *recycler, uint64_t bytes);
/* Returns the bytes that the held files take from the tmpfs. */
uint64_t recycler_bytes(const struct recycler *recycler);
bool recycler_has_demand(const struct recycler *recycler);
/* Frees the oldest files until the demand is met. */
void recycler_meet_demand(struct recycler *recycler);
/* Returns once every file is freed, including those that other threads are freeing. */
void recycler_free_all(struct recycler *recycler);
/* Frees the files that have been held too long. Returns when to call again, or 0. */
int64_t recycler_expire(struct recycler *recycler);
