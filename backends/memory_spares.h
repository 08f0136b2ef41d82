/*
 * The pages of deleted files, held for a moment and freed just as new ones are needed, so that the
 * kernel hands those same pages back. Pages that have lain free are much slower to fill in a
 * virtual machine, whose host takes them away meanwhile. Every call is thread-safe.
 */
#pragma once

#include "util/base.h"

struct spares;

/* NULL without memory. */
struct spares *spares_create(uint64_t most_bytes, size_t most_files);
void spares_destroy(struct spares *spares);
/* Takes over the last descriptor of an unlinked file. */
void spares_add(struct spares *spares, int fd, uint64_t bytes);
/* So many bytes are about to be allocated. Makes no system call. */
void spares_expect(struct spares *spares, uint64_t bytes);
/* What the spares still take from the tmpfs. */
uint64_t spares_bytes(const struct spares *spares);
/* Whether spares_pay() has anything to do. */
bool spares_are_owed(const struct spares *spares);
/* Frees what has been expected. */
void spares_pay(struct spares *spares);
/* Returns once every spare is free, also those that other threads are freeing. */
void spares_free_all(struct spares *spares);
/* Frees what nobody came for, and returns when to call again, or 0. */
int64_t spares_expire(struct spares *spares);
