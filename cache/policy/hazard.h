/*
 * Learns, for each group of file, the chance that one which has gone unused for a given time is
 * used next (a survival analysis), and from that what it is worth to go on keeping it.
 */
#pragma once

#include "util/base.h"

#define HAZARD_GROUPS 6
#define HAZARD_BUCKETS 64 /* of age: two for each power of two */

/* How a file's wait for its next use was seen to end, or not to. */
enum hazard_event {
	HAZARD_USED,
	HAZARD_FORGOTTEN,
	HAZARD_WAITING, /* to be reported once for every file between two refreshes */
	HAZARD_EVENTS,
};

/* Starts zeroed, when every rank is 0. */
struct hazard {
	double events[HAZARD_EVENTS][HAZARD_GROUPS][HAZARD_BUCKETS];
	double rank[HAZARD_GROUPS][HAZARD_BUCKETS];
};

void hazard_observe(struct hazard *hazard, enum hazard_event event, unsigned group, uint32_t age);
/* Recomputes the ranks for a tier of that many files, in fixed time. Old evidence fades. */
void hazard_refresh(struct hazard *hazard, uint32_t files);
/* The most hits per unit of time that keeping such a file can yield: a Gittins index. */
double hazard_rank(const struct hazard *hazard, unsigned group, uint32_t age);
