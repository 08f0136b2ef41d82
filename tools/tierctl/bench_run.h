/* Runs and times the benchmark: a step over many files, or the replay of a trace. */
#pragma once

#include "tools/tierctl/bench_blocks.h"

/* Runs one step over all the files of a case, shared among its threads. */
MUST_CHECK int bench_measure(const struct bench_case *work, enum bench_step step,
                             struct bench_stats *out, struct problem *problem);

/*
 * For each request of a trace, reads the longest cached prefix of its chain and writes the blocks
 * that are absent. `done` counts the blocks read and `missed` the rest; latencies are of requests.
 */
MUST_CHECK int bench_replay(const struct bench_case *work, const char *trace,
                            struct bench_stats *out, struct problem *problem);
