/* What only this module's files share. */
#pragma once

#include "cache/policy/simulation.h"
#include "cache/traffic/traffic.h"

#define DIRECTORY_SETS 512
#define DIRECTORY_WAYS 8
#define QUEUE_SAMPLES 4096
#define CHAIN_SLOTS 1024

struct directory_entry {
	struct traffic traffic;
	uint64_t used_at; /* by directories.clock */
	uint32_t depth;   /* 0 for a directory with settings, whose counts are metrics */
};

/*
 * The counts are in a set-associative table and not in the nodes, so that they outlast a node that
 * leaves memory. A full set gives up its deepest directory, whose parents still have its counts.
 */
struct directories {
	uint64_t inos[DIRECTORY_SETS][DIRECTORY_WAYS]; /* 0 where the entry is free */
	struct directory_entry entries[DIRECTORY_SETS][DIRECTORY_WAYS];
	uint64_t clock;
};

/* What clients have done since the simulations last ran. */
struct sample_queue {
	uint64_t reads, fills, memory_hits, local_hits; /* of all files, sampled or not */
	uint64_t skipped;
	size_t count;
	struct sample samples[QUEUE_SAMPLES];
};

struct curve {
	/* The engine's lock guards these. */
	struct sample_queue *filling;
	uint64_t threshold;                       /* the highest of the simulations' */
	uint32_t chains[CHAIN_SLOTS], last_chain; /* which chain each client thread is in */

	pthread_mutex_t lock; /* guards the rest, and is taken before the engine's */
	struct sample_queue queues[2];
	struct simulation simulations[CURVE_MAX_POINTS]; /* opened when they are first needed */
	size_t count;
	struct lookups_seen real;
	struct advice totals;
	int64_t added_at, decayed_at;
	uint64_t disk_written_bytes; /* the engine's counter, as of added_at */
};

struct traffic_state {
	struct directories directories;
	struct curve curve;
};

void directories_count_hit(struct engine *engine, const struct node *node);
/* The bytes of files that the memory tier holds, and that both tiers do, at these sizes. */
void tier_capacities(const struct engine *engine, struct forecast *forecast);
