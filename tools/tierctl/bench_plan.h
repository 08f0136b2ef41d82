/* What tierctl bench was asked to measure. */
#pragma once

#include "util/problem.h"

#define BENCH_MAX_LIST 32
#define BENCH_MAX_THREADS 256

/* X(constant, name, help) */
#define BENCH_STEPS(X)                                                               \
	X(STEP_PUT, "put", "writes the files")                                       \
	X(STEP_CHECK, "check", "reads them and compares every byte; not reported")   \
	X(STEP_GET, "get", "reads them, and compares a stamp in every 32 KiB")       \
	X(STEP_VIEW, "view", "maps them through libtierfs, one a call")              \
	X(STEP_STAT, "stat", "looks them up")                                        \
	X(STEP_MISS, "miss", "looks up names that never existed")                    \
	X(STEP_GET_DISK, "get-disk", "get, once they have been dropped from memory") \
	X(STEP_GET_REMOTE, "get-remote", "get, once only the bucket has them")       \
	X(STEP_REMOVE, "remove", "deletes them")

#define BENCH_STEP_CONSTANT(constant, name, help) constant,
enum bench_step { BENCH_STEPS(BENCH_STEP_CONSTANT) };
enum bench_api { API_FILE, API_LIBRARY };

extern const char *const bench_step_names[], *const bench_api_names[];

struct bench_list {
	uint64_t values[BENCH_MAX_LIST];
	size_t count;
};

struct bench_plan {
	const char *folder, *trace;
	size_t operand_count;
	struct bench_list sizes, threads, steps;
	struct bench_list apis; /* empty for all that the folder offers */
	uint64_t total;
	uint64_t count, batch; /* 0 to choose values that suit the size */
	uint64_t first;
	int64_t time;
	bool nested, keep, json, help;
};

MUST_CHECK int bench_plan_parse(struct bench_plan *plan, char *const *words,
                                struct problem *problem);
void bench_plan_print_help(void);
