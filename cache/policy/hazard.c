/* Estimating hazard rates from counts of events, and ranks from those rates. */
#include "cache/policy/hazard.h"

#include <math.h>

/* Each refresh multiplies the counts by this, so that the ranks follow a changing workload. */
#define DECAY 0.99
/* A group is compared with all files over this many buckets on either side of an age. */
#define NEARBY_BUCKETS 3
/* A group's prior counts as much as this many uses. */
#define PRIOR_USES 200

/* Ages 0 and 1 have a bucket each, and every later power of two is split into two buckets. */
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

/* How many files reached each age. One that was censored within a bucket counts as a half there. */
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

/*
 * The most hits per unit of time that a file in bucket `from` can yield, over every age at which it
 * could be evicted. There is no chance of a use from bucket `end` on.
 */
static double best_yield(const double *chance, unsigned from, unsigned end)
{
	double unused = 1, hits = 0, time = 0, best = 0;

	for (unsigned bucket = from; bucket < end; bucket++) {
		hits += unused * chance[bucket];
		time += unused * (1 - chance[bucket] / 2) * bucket_width(bucket);
		unused *= 1 - chance[bucket];
		if (hits > best * time)
			best = hits / time;
	}
	return best;
}

/* A count is set to 0 before it decays into the denormal numbers, which are slow. */
static double decayed(double count)
{
	return count < 1e-6 ? 0 : count * DECAY;
}

static void decay(struct hazard *hazard, unsigned group)
{
	double *used = hazard->events[HAZARD_USED][group];
	double *forgotten = hazard->events[HAZARD_FORGOTTEN][group];

	for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++) {
		used[bucket] = decayed(used[bucket]);
		forgotten[bucket] = decayed(forgotten[bucket]);
		hazard->events[HAZARD_WAITING][group][bucket] = 0;
	}
}

/* How many times the overall rate a group has around an age, as in a proportional hazards model. */
static double relative_rate(const double *used, const double *at_risk, const double *overall,
                            unsigned around, double prior)
{
	double seen = PRIOR_USES * prior, expected = PRIOR_USES;

	for (size_t bucket = excess(around, NEARBY_BUCKETS);
	     bucket <= around + NEARBY_BUCKETS && bucket < HAZARD_BUCKETS; bucket++) {
		seen += used[bucket];
		expected += at_risk[bucket] * overall[bucket];
	}
	return seen / expected;
}

void hazard_refresh(struct hazard *hazard, uint32_t files, const double priors[HAZARD_GROUPS])
{
	/*
	 * Few files reach the greatest ages, and they are used a chain at a time, so one lucky
	 * chain would pass for a trend. Every age is therefore padded with files that were not
	 * used, and a group with few events is pulled towards a multiple of the overall rate.
	 */
	double padding = 1 + files / 8.0, model_weight = 64 + files / 2.0;
	double at_risk[HAZARD_GROUPS][HAZARD_BUCKETS], overall[HAZARD_BUCKETS];
	unsigned end = 0;

	for (unsigned group = 0; group < HAZARD_GROUPS; group++)
		count_at_risk(hazard, group, at_risk[group]);
	for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++) {
		double all_used = 0, all_at_risk = padding;

		for (unsigned group = 0; group < HAZARD_GROUPS; group++) {
			all_used += hazard->events[HAZARD_USED][group][bucket];
			all_at_risk += at_risk[group][bucket];
		}
		overall[bucket] = all_used / all_at_risk;
		if (all_used > 0)
			end = bucket + 1;
	}
	for (unsigned group = 0; group < HAZARD_GROUPS; group++) {
		const double *used = hazard->events[HAZARD_USED][group];
		double chance[HAZARD_BUCKETS] = {0};

		for (unsigned bucket = 0; bucket < end; bucket++) {
			double relative =
			        relative_rate(used, at_risk[group], overall, bucket, priors[group]);
			double modelled = fmin(relative * overall[bucket], 1);

			chance[bucket] = (used[bucket] + model_weight * modelled) /
			                 (at_risk[group][bucket] + model_weight);
		}
		for (unsigned bucket = 0; bucket < HAZARD_BUCKETS; bucket++)
			hazard->rank[group][bucket] = best_yield(chance, bucket, end);
		decay(hazard, group);
	}
}
