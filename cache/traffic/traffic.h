/*
 * Watching what clients do, for `tierctl top`, `tierctl advise` and the metrics. directories.c
 * counts by directory. sampling.c queues a sample of the files' uses, and curve.c gives those to
 * simulations of the eviction policy.
 *
 * Y1  Nothing here changes what the engine does, and nothing is stored.
 * Y2  Its memory is bounded, whatever the number of files and directories.
 * Y3  A client's call does a few additions, and neither waits nor allocates. The simulations run on
 *     a timer's thread without the lock, and take a bounded number of samples a second.
 */
#pragma once

#include "cache/node/node.h"
#include "cache/traffic.h"

/* Counting by directory. These add to the engine's counters of the same names, too. */

void traffic_count_read(struct engine *engine, const struct node *node, uint64_t bytes);
void traffic_count_written(struct engine *engine, const struct node *node, uint64_t bytes);
/* `dir` is NULL for a file that has lost its name. */
void traffic_count_miss(struct engine *engine, const struct node *dir);
/* A file that was written with no name has got one. */
void traffic_note_published(struct engine *engine, const struct node *node);
struct traffic traffic_of(const struct engine *engine, const struct node *dir);

/* The uses of files. */

struct file_use {
	uint32_t thread;     /* the client's */
	bool follows;        /* the thread's previous file, in a chain */
	enum tier served_by; /* of a read; TIER_NONE for a write */
};

/* The linked file was opened for reading, or written and closed. */
void traffic_note_use(struct engine *engine, struct node *node, const struct file_use *use);
/* A client has renamed the node. `old_hash` was its by_name.hash. */
void traffic_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash,
                         uint32_t thread);
/* A client is about to remove the node or to change its bytes, as it would at any size of cache. */
void traffic_note_discard(struct engine *engine, const struct node *node);

/* This module's part of the node_changed hook. */
void traffic_node_changed(struct engine *engine, struct node *node, unsigned changes);
/* The timer that runs the simulations. Waits. */
int64_t traffic_simulate(struct engine *engine);

MUST_CHECK int traffic_create(struct engine *engine);
void traffic_destroy(struct engine *engine);
