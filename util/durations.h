/* Percentiles of any number of durations in fixed memory, to within 2 %. */
#pragma once

#include "util/base.h"

#define DURATION_STEPS 32 /* buckets for each doubling */

struct durations {
	uint64_t total, counts[64 * DURATION_STEPS];
};

void durations_add(struct durations *durations, int64_t duration);
void durations_merge(struct durations *sum, const struct durations *part);
/* Returns 0 if no duration was added. */
double durations_percentile(const struct durations *durations, double percent);
