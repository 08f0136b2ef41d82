/*
 * Learning what it is worth to keep a file, from its group and its age.
 *
 * A file's age is the time since its last use. The hazard rate, a term of survival analysis, is the
 * chance that a file which has reached some age is used at that age. It is estimated for each group
 * and each bucket of ages, and the ranks follow from it.
 */
#pragma once

#include "util/base.h"

#define HAZARD_GROUPS 21
#define HAZARD_BUCKETS 64 /* of age: two for each power of two */

/* What was seen of a file at some age. The last two are censored: its next use is not known. */
enum hazard_event {
	HAZARD_USED,
	HAZARD_FORGOTTEN, /* the policy has stopped tracking it */
	HAZARD_WAITING,   /* still unused; reported once for every file between two refreshes */
	HAZARD_EVENTS,
};

/* A zeroed one is ready for use, and gives every file the rank 0. */
struct hazard {
	double events[HAZARD_EVENTS][HAZARD_GROUPS][HAZARD_BUCKETS];
	double rank[HAZARD_GROUPS][HAZARD_BUCKETS];
};

/* Counts an event. The ranks change only with the next hazard_refresh(). */
void hazard_observe(struct hazard *hazard, enum hazard_event event, unsigned group, uint32_t age);
/*
 * Recomputes the ranks for a tier of that many files, in fixed time. Old counts decay. Until a
 * group has events enough, its rate is taken to be the overall one times its entry in `priors`.
 */
void hazard_refresh(struct hazard *hazard, uint32_t files, const double priors[HAZARD_GROUPS]);
/* The most hits per unit of time that keeping such a file can yield: a Gittins index. */
double hazard_rank(const struct hazard *hazard, unsigned group, uint32_t age);
