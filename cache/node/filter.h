/*
 * A Bloom filter of the names and keys of all nodes that are not in memory, so that a miss needs no
 * read of the catalog (N7).
 *
 * A node is added when it is freed. Nothing can be taken out, so a timer builds a new filter from
 * the catalog at the start, and whenever the old one is full or mostly of names that are gone. A
 * node that is freed meanwhile goes into both. Any other that is not in memory at the end has had
 * the same row throughout, so the timer has seen it.
 */
#pragma once

#include "cache/core/core.h"

struct filter_status {
	uint64_t bytes;  /* 0 until the first filter is built */
	uint64_t builds; /* how many have been */
};

/* Whether no node outside memory has a name or a key with this hash. */
bool filter_denies(const struct engine *engine, uint64_t hash);
/* Call for each node that is about to be freed. */
void filter_note_freed(struct engine *engine, const struct node *node);
/* The body of TIMER_FILTER. Returns when to run next, or 0. Waits. */
int64_t filter_run(struct engine *engine);
struct filter_status filter_status(const struct engine *engine);
