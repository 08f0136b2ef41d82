/* Histograms of how long the mount takes to answer, cheap enough to be always on. */
#pragma once

#include "fs/fuse/mount.h"

#define LATENCY_BOUNDS 19

/* The buckets' inclusive upper bounds, ascending. One more bucket holds all longer durations. */
extern const int64_t latency_bounds[LATENCY_BOUNDS];

struct histogram {
	uint64_t buckets[LATENCY_BOUNDS + 1];
	uint64_t count, nanoseconds;
	uint64_t failures; /* EIO, ENOSPC and ENOMEM, which are not the caller's mistakes */
};

struct latency;

/* Release it with free(). */
MUST_CHECK int latency_create(struct latency **out);
/* Any thread may call these two. The counters are atomic, so they take no lock. */
void latency_record(struct latency *latency, const struct mount_event *event);
void latency_read(struct latency *latency, enum mount_op op, struct histogram *out);

const char *latency_op_name(enum mount_op op);
