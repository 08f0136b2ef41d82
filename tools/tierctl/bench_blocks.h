/*
 * The benchmark's files, and the two ways to reach them. A file's name and bytes follow from its
 * number and its size, so that any later run, on any mount, can check them.
 */
#pragma once

#include "client/tierfs.h"
#include "tools/tierctl/bench_latency.h"
#include "tools/tierctl/bench_plan.h"

#define BENCH_NAME_SIZE 80

struct bench_place {
	int folder;
	struct tierfs *client; /* NULL outside a mount */
	bool nested;
};

struct bench_case {
	const struct bench_place *place;
	enum bench_api api;
	uint64_t size, threads;
	uint64_t first, count; /* the files' numbers */
	uint64_t batch;        /* 0: chosen to suit the step */
	int64_t time;
};

struct bench_tally {
	uint64_t done;
	uint64_t missed; /* files that should have been there: a cache may drop them */
	uint64_t bytes, batch;
	int64_t elapsed;
	struct bench_latency latency; /* of each call */
};

/* One thread's buffers. Both APIs use the same ones, so the CPU's caches favour neither. */
struct bench_worker {
	const struct bench_case *work;
	size_t batch, stride;
	char *buffers, *pattern;
	uint64_t *numbers; /* in: the files of the next batch */
	char (*names)[BENCH_NAME_SIZE];
	struct tierfs_item *items; /* out: the status of each */
	struct bench_tally tally;
	struct problem problem;
};

/* `step` decides the size of a batch and whether there are buffers. */
MUST_CHECK int bench_worker_init(struct bench_worker *worker, const struct bench_case *work,
                                 enum bench_step step);
void bench_worker_destroy(struct bench_worker *worker);
/* Does a step to the first `count` of worker->numbers. Wrong bytes are -EBADMSG. */
MUST_CHECK int bench_worker_run(struct bench_worker *worker, enum bench_step step, size_t count);
/* Takes the case's files out of every tier above this one, or else out of the page cache. */
MUST_CHECK int bench_cool(const struct bench_case *work, enum tierfs_tier tier,
                          struct problem *problem);

/* Makes every later batch fail with -EINTR. Safe in a signal handler. */
void bench_interrupt(void);
