/* The state of cache/space/, and what its files call in each other. */
#pragma once

#include "cache/space/space.h"

/* A budget's limit is worked out again once it is this old. */
#define MEASURE_EVERY (10 * MILLISECOND)

struct leftovers {
	struct list files; /* not locked: only recovery, and then one timer, use it */
	uint64_t bytes;
	uint64_t batch; /* until this commit, the catalog may name some of the files */
	int64_t checked_at;
};

/* Guarded by the engine's lock. */
struct space {
	struct policy *memory_policy, *disk_policy;
	struct leftovers leftovers;

	uint64_t memory_ceiling; /* what fitted when the tmpfs last refused an allocation */
	int64_t memory_ceiling_until;
	int64_t memory_stuck_since; /* since when no memory could be freed; 0 if some can */

	/* After a failure, eviction starts no save until then. It is 0 once a save works again. */
	int64_t saves_paused_until;

	/* A scan of the catalog for droppable files that the disk policy does not know. */
	struct position untracked_cursor;
	int64_t untracked_end; /* it stops at files used after this; 0 while there is no scan */

	unsigned saves, write_backs; /* how many are under way */
	uint64_t write_back_batch;   /* until it is synced, a power loss undoes a write-back */
	bool in_syncfs;
	bool syncfs_failed; /* from then on, each file is synced by itself */
};

/* Whether the memory budget is lower than configured because the tmpfs cannot give more. */
bool memory_is_limited_by_tmpfs(const struct engine *engine);
/* disk_await_room() for a write-back, which must not wait for itself (S4). Waits. */
MUST_CHECK int disk_await_room_in_write_back(struct engine *engine, const struct caller *caller,
                                             const struct node *node, uint64_t bytes);

/* Removes the leftovers that nobody holds any more. Only reclaim_memory() calls it. Waits. */
void leftovers_collect(struct engine *engine);
/* Forgets the leftovers, and leaves their files for the next start. */
void leftovers_free(struct engine *engine);
