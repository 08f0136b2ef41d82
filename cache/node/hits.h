/*
 * A file's hit count and its last use, for `tierctl stat`. A hit changes only the node, since
 * writing the row each time would be costly. The row catches up when it is next dated, before the
 * node leaves memory, and at a stop. So a crash or a restart loses up to an hour's hits.
 *
 * The count is in the row's `subdirs`, for which a regular file has no other use.
 */
#pragma once

#include "cache/node/node.h"

/* The file has been opened for reading. `now` is by engine_time(). */
static inline void hits_add(struct node *file, int64_t now)
{
	file->unsaved_hits += file->unsaved_hits < UINT32_MAX;
	file->read_at = now;
}

static inline uint64_t hits_of(const struct node *file)
{
	return (uint64_t)file->row.subdirs + file->unsaved_hits;
}

static inline int64_t last_use_of(const struct node *file)
{
	return clock_later(file->row.used, file->read_at);
}

/* Brings the row up to date, if the node has unsaved hits. The next commit takes it. */
void hits_save(struct engine *engine, struct node *node);
/* The same for every node in memory. Waits. */
void hits_save_all(struct engine *engine);
