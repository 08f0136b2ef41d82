#include "cache/policy/hazard.h"

#define FADE 0.98

static unsigned bucket_of(uint32_t age)
{
	if (age < 2)
		return age;

	unsigned power = 31 - (unsigned)__builtin_clz(age);

	return 2 * power + ((age >> (power - 1)) & 1);
}

static double bucket_width(unsigned bucket)
{
	return bucket < 2 ? 1 : (double)(1U << (bucket / 2 - 1));
}

void hazard_observe(struct hazard *hazard, enum hazard_event event, unsigned group, uint32_t age)
{
	hazard->events[event][group][bucket_of(age)]++;
}

double hazard_rank(const struct hazard *hazard, unsigned group, uint32_t age)
{
	return hazard->rank[group][bucket_of(age)];
}

/* How many files reached each age. One lost from view inside a bucket counts for half of it. */
static void count_at_risk(const struct hazard *hazard, unsigned group, double *at_risk)
{
	double older = 0;

	for (unsigned bucket = HAZARD_BUCKETS; bucket-- > 0;) {
		double unfinished = hazard->events[HAZARD_FORGOTTEN][group][bucket] +
		                    hazard->events[HAZARD_WAITING][group][bucket];

		older += hazard->events[HAZARD_USED][group][bucket] + unfinished;
		at_risk[bucket] = older - unfinished / 2;
	}
}

/* Tries every age at which the file could be given up, and returns the best yield. */
static double best_yield(const double *chance, unsigned from)
{
	double unused = 1, hits = 0, time = 0, best = 0;

	for (unsigned bucket = from; bucket < HAZARD_BUCKETS; bucket++) {
		hits += unused * chance[bucket];
		time += unused * (1 - chance[bucket] / 2) * bucket_width(bucket);
		unused *= 1 - chance[bucket];
		if (hits > best * time)
			best = hits / time;
	}
	return best;
}

/* Evidence is dropped before it fades into denormal numbers, which are slow. */
static double faded(double count)
{
	return count < 1e-6 ? 0 : count * FADE;
}

static void fade(struct hazard *hazard, unsigned group)
{
	double *used = hazard->events[HAZARD_USED][group];
	double *forgotten = hazard->events[HAZARD_FORGOTTEN][group];

	for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++) {
		used[bucket] = faded(used[bucket]);
		forgotten[bucket] = faded(forgotten[bucket]);
		hazard->events[HAZARD_WAITING][group][bucket] = 0;
	}
}

void hazard_refresh(struct hazard *hazard, uint32_t files)
{
	/*
	 * Few files reach the greatest ages, and they are used a chain at a time, so one lucky
	 * chain would pass for a trend. Every age is therefore padded with files that were not
	 * used, and a group with little evidence leans on all the groups together.
	 */
	double scepticism = 1 + files / 8.0, pooled_weight = 64 + files / 16.0;
	double at_risk[HAZARD_GROUPS][HAZARD_BUCKETS];
	double all_used[HAZARD_BUCKETS] = {0}, all_at_risk[HAZARD_BUCKETS] = {0};

	for (unsigned group = 0; group < HAZARD_GROUPS; group++) {
		count_at_risk(hazard, group, at_risk[group]);
		for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++) {
			all_used[bucket] += hazard->events[HAZARD_USED][group][bucket];
			all_at_risk[bucket] += at_risk[group][bucket];
		}
	}
	for (unsigned group = 0; group < HAZARD_GROUPS; group++) {
		const double *used = hazard->events[HAZARD_USED][group];
		double chance[HAZARD_BUCKETS];

		for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++) {
			double pooled = all_used[bucket] / (all_at_risk[bucket] + scepticism);

			chance[bucket] = (used[bucket] + pooled_weight * pooled) /
			                 (at_risk[group][bucket] + pooled_weight);
		}
		for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++)
			hazard->rank[group][bucket] = best_yield(chance, bucket);
		fade(hazard, group);
	}
}
