/*
 * What the engine has seen of its clients: the traffic of each directory, and the hit ratios that
 * other sizes of cache would have had. All of it starts at 0 with the engine.
 */
#pragma once

#include "cache/admin.h"

/* X(name, help). Each covers all that is under the directory. */
#define TRAFFIC_COUNTERS(X)                                      \
	X(hits, "Files under the directory opened for reading")  \
	X(misses, "Lookups of absent names under the directory") \
	X(read_bytes, "Bytes read under the directory")          \
	X(written_bytes, "Bytes written under the directory")

struct traffic {
	TRAFFIC_COUNTERS(ENGINE_FIELD)
};

/* A line of `tierctl top`. */
struct directory_use {
	const char *name; /* of a subdirectory, or "." for the whole */
	struct traffic traffic;
	struct placement placement; /* only its files and bytes */
	bool refused;               /* the caller may not read it, so the figures are 0 */
	bool partial; /* the placement leaves out directories that the caller may not read */
};

/*
 * Reports each subdirectory of `dir`, and last `dir` itself. `each` runs unlocked. The placements
 * are 0 unless `with_placement`, which visits every file.
 */
MUST_CHECK int engine_top(struct engine *engine, const struct caller *caller, uint64_t dir,
                          bool with_placement,
                          void (*each)(void *context, const struct directory_use *use),
                          struct report *report);

/* Up to so many directories that have settings get metrics of their own. */
#define MAX_METERED_DIRECTORIES 256

#define DIRECTORY_GAUGES(X)                                                                 \
	X(local_bytes, "Bytes under the directory in memory or on disk, each counted once") \
	X(remote_bytes, "Bytes under the directory that are known to be in the bucket")     \
	X(max_size_bytes, "The directory's max-size, or 0")                                 \
	X(remote_size_bytes, "The directory's remote-size, or 0")

struct metered_directory {
	uint64_t ino;
	bool has_path; /* it fits, and every user could learn it by listing directories */
	char path[256];
	struct traffic traffic;
	DIRECTORY_GAUGES(ENGINE_FIELD)
};

/* Returns how many there are. */
size_t engine_metered_directories(struct engine *engine,
                                  struct metered_directory out[MAX_METERED_DIRECTORIES]);

#define CURVE_MAX_POINTS 16
/* A curve from fewer sampled lookups than this says little. */
#define CURVE_MIN_SAMPLES 1000

struct curve_point {
	uint64_t size;    /* the bytes of files that a cache holds */
	double hit_ratio; /* from 0 to 1 */
	bool full;        /* the traffic has filled that cache, so its ratio has settled */
};

/* The hit ratios of a pair of tiers. The local one includes the hits from memory. */
struct forecast {
	uint64_t memory_size, disk_size;
	struct curve_point memory, local;
};

/*
 * A lookup is a file opened for reading, or a `cache` file written, which a client does after a
 * miss. Older traffic counts for less, alike in every figure here.
 */
struct advice {
	double seconds, lookups, samples;
	uint64_t skipped;               /* lookups that came faster than they could be simulated */
	double memory_hits, local_hits; /* as they really were */
	double uploads, unread_uploads; /* of files under upload=always */
	double disk_written_bytes;

	/* While there are too few samples, there is no point, and the forecasts have only sizes. */
	struct curve_point points[CURVE_MAX_POINTS]; /* by ascending size */
	size_t point_count;
	struct forecast now, double_memory, double_disk;
};

MUST_CHECK int engine_advise(struct engine *engine, struct advice *out);
