/*
 * Reads and writes the benchmark's files, through system calls or libtierfs. A file's name and
 * contents follow from its number and its size, so any later run, on any mount, can check them.
 */
#pragma once

#include "client/tierfs.h"
#include "tools/tierctl/bench_plan.h"
#include "util/durations.h"

#define BENCH_NAME_SIZE 80

struct bench_target {
	int folder;
	struct tierfs *client; /* NULL outside a mount */
	bool nested;
};

struct bench_case {
	const struct bench_target *target;
	enum bench_api api;
	uint64_t size, threads;
	uint64_t first, count; /* the files' numbers */
	uint64_t batch;        /* 0 to choose one that suits the step */
	int64_t time;
};

struct bench_stats {
	uint64_t done;
	uint64_t missed; /* expected files that were absent, as a cache may drop them */
	uint64_t bytes, batch;
	int64_t elapsed;
	struct durations latency; /* of each call */
};

/* One thread's buffers. Both APIs use the same ones, so that the CPU's caches favour neither. */
struct bench_worker {
	const struct bench_case *work;
	size_t batch, stride;
	char *buffers, *pattern;
	uint64_t *numbers; /* in: the files of the next batch */
	char (*names)[BENCH_NAME_SIZE];
	struct tierfs_item *items; /* out: the status of each */
	struct bench_stats stats;
	struct problem problem;
};

/* `step` decides the size of a batch and whether there are buffers. */
MUST_CHECK int bench_worker_init(struct bench_worker *worker, const struct bench_case *work,
                                 enum bench_step step);
void bench_worker_destroy(struct bench_worker *worker);
/* Runs a step on the first `count` of worker->numbers. Wrong contents give -EBADMSG. */
MUST_CHECK int bench_worker_run(struct bench_worker *worker, enum bench_step step, size_t count);
/* Evicts the case's files down to `tier`, or, outside a mount, from the page cache. */
MUST_CHECK int bench_evict(const struct bench_case *work, enum tierfs_tier tier,
                           struct problem *problem);

/* Makes every later batch fail with -EINTR. Safe in a signal handler. */
void bench_interrupt(void);
