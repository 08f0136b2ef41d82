#include "util/durations.h"

#include <math.h>

void durations_add(struct durations *durations, int64_t duration)
{
	durations->counts[duration > 1 ? (size_t)(log2((double)duration) * DURATION_STEPS) : 0]++;
	durations->total++;
}

void durations_merge(struct durations *sum, const struct durations *part)
{
	for (size_t i = 0; i < COUNT_OF(sum->counts); i++)
		sum->counts[i] += part->counts[i];
	sum->total += part->total;
}

double durations_percentile(const struct durations *durations, double percent)
{
	uint64_t seen = 0;

	for (size_t i = 0; i < COUNT_OF(durations->counts); i++) {
		seen += durations->counts[i];
		if (seen && (double)seen * 100 >= (double)durations->total * percent)
			return exp2(((double)i + 0.5) / DURATION_STEPS);
	}
	return 0;
}
