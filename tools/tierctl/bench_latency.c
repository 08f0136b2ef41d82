#include "tools/tierctl/bench_latency.h"

#include "util/base.h"

#include <math.h>

void bench_latency_add(struct bench_latency *latency, int64_t duration)
{
	latency->counts[duration > 1 ? (size_t)(log2((double)duration) * LATENCY_STEPS) : 0]++;
	latency->total++;
}

void bench_latency_merge(struct bench_latency *sum, const struct bench_latency *part)
{
	for (size_t i = 0; i < COUNT_OF(sum->counts); i++)
		sum->counts[i] += part->counts[i];
	sum->total += part->total;
}

double bench_latency_percentile(const struct bench_latency *latency, unsigned percent)
{
	uint64_t seen = 0;

	for (size_t i = 0; i < COUNT_OF(latency->counts); i++) {
		seen += latency->counts[i];
		if (seen && seen * 100 >= latency->total * percent)
			return exp2(((double)i + 0.5) / LATENCY_STEPS);
	}
	return 0;
}
