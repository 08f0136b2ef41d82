/*
 * A lease on some work that one node of the fleet should do at a time. It is an empty object,
 *
 *   .tierfs/leases/NAME/NODE
 *
 * with 16 hex digits each for the work's name and the holder's id. It counts for LEASE_TIME after
 * it was last written. A node writes its own if it lists no other that counts, and holds the lease
 * if a second listing shows none either. So it needs no conditional write.
 *
 * A lease only spares requests. The work must be safe if two nodes do it at once.
 */
#pragma once

#include "cache/core/core.h"

#define LEASES_PREFIX ".tierfs/leases/"
#define LEASE_TIME (15 * SECOND)

/* Zeroed but for its name, it is not held. */
struct lease {
	uint64_t name;
	int64_t written_at; /* by clock_now(); 0 while it is not held */
	/* The others' objects as they were last listed, and since when they have been so. */
	uint64_t rivals;
	int64_t rivals_since;
};

/* Takes the lease, or renews it if that is due. -EBUSY if another node has it. Waits. */
MUST_CHECK int lease_hold(struct engine *engine, struct lease *lease, struct problem *problem);
/* When to ask again after -EBUSY. It differs from node to node. */
int64_t lease_retry_at(const struct engine *engine);
/* A delay of up to `limit`, which differs from node to node and from time to time. */
int64_t lease_jitter(const struct engine *engine, int64_t limit);
