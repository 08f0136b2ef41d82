/* Percentiles of any number of durations in fixed memory, to within 2 %. */
#pragma once

#include <stdint.h>

#define LATENCY_STEPS 32 /* buckets for each doubling */

struct bench_latency {
	uint64_t total, counts[64 * LATENCY_STEPS];
};

void bench_latency_add(struct bench_latency *latency, int64_t duration);
void bench_latency_merge(struct bench_latency *sum, const struct bench_latency *part);
/* Returns 0 if no duration was added. */
double bench_latency_percentile(const struct bench_latency *latency, unsigned percent);
