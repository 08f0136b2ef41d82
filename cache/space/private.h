/* What only this module's files share. */
#pragma once

#include "cache/space/space.h"

/* Guarded by the engine's lock. */
struct space {
	struct policy *memory_policy, *disk_policy;
	struct leftovers *leftovers;

	uint64_t memory_ceiling; /* what fitted when the tmpfs last refused an allocation */
	int64_t memory_ceiling_until;
	int64_t memory_stuck_since; /* since when no memory could be freed; 0 if some can */

	int64_t disk_trouble_until; /* evictions pause till then; 0 once a save has worked again */
	struct position untracked;  /* how far the files that the policy never saw are used up */
	int64_t untracked_end;

	unsigned saving, write_backs;  /* page saves and write-backs under way */
	uint64_t write_back_batch;     /* until it is synced, a power loss undoes a write-back */
	bool in_syncfs, syncfs_failed; /* after a failure, each file is synced by itself */
};

/* budget.c */

MUST_CHECK int disk_await_room_in_write_back(struct engine *engine, const struct caller *caller,
                                             const struct node *node, uint64_t bytes);

/* leftovers.c */

/* Removes those that nobody holds any more. For one thread. Waits. */
void leftovers_collect(struct engine *engine);
MUST_CHECK int leftovers_create(struct engine *engine);
/* Leaves the files where they are. */
void leftovers_free(struct engine *engine);
