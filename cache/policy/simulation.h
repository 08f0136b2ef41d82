/*
 * A miniature simulation: the hit ratio that the eviction policy would have in a cache of some size
 * (Waldspurger et al., "Cache Modeling and Optimization using Miniature Simulations", ATC 2017).
 *
 * It runs the real policy on the names whose hash is under a threshold, in a cache that is smaller
 * by the same factor. As in SHARDS, the threshold falls when the cache holds too many files, so
 * its memory is bounded whatever the size. It is not thread-safe, and does no I/O.
 *
 *   lookup  a client wanted a file. It read the file, or missed it and so wrote it: a fill.
 *           A failed stat is no lookup, since a client makes several for one block, or none.
 */
#pragma once

#include "util/base.h"

/* No name from this one up is ever sampled, which leaves one in eight. */
#define SIMULATION_MAX_THRESHOLD (1ULL << 61)

enum sample_kind {
	SAMPLE_READ,
	SAMPLE_FILL,
	SAMPLE_WRITE,  /* of a file that no miss asked for, such as a checkpoint */
	SAMPLE_DELETE, /* a client removed or replaced it, so no cache would have it */
	SAMPLE_NONE,
};

/* What happened to a sampled name. */
struct sample {
	uint64_t name, size;
	uint64_t found_within; /* of a read: the size of the real cache that had the file, or 0 */
	uint32_t chain;        /* the same for the files that a thread uses as one chain */
	uint8_t kind;          /* enum sample_kind */
	bool uploaded;         /* of a fill: it goes to the bucket whether it is read or not */
};

/* Lookups. In a simulation, each stands for those of the names that were not sampled too. */
struct lookups_seen {
	double reads, fills;
};

struct simulation {
	struct policy *policy;
	uint64_t size; /* of the cache that it stands for */
	uint64_t threshold;
	uint64_t bytes, files; /* resident */
	bool full;             /* it has had to evict */
	struct lookups_seen all, missed;
	double samples;         /* the lookups that those are made of */
	double uploads, reused; /* fills that are uploaded, and those of them that were then read */
};

MUST_CHECK int simulation_open(struct simulation *simulation, uint64_t size);
void simulation_close(struct simulation *simulation);
/* Ignores a name that is not under the threshold. */
void simulation_add(struct simulation *simulation, const struct sample *sample);
/* Halves the weight of all that it has seen. */
void simulation_decay(struct simulation *simulation);
/* From 0 to 1. `real` counts the lookups of all names over the same time, and is not empty. */
double simulation_hit_ratio(const struct simulation *simulation, const struct lookups_seen *real);
