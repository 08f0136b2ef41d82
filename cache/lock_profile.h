/*
 * Timing the engine's lock, for --profile-lock. A hold lasts from taking the lock until releasing
 * it, or until a wait does. Each is timed by the clock, which is what other threads wait for, and
 * in its thread's CPU time, which leaves out being preempted.
 */
#pragma once

#include "util/durations.h"

#include <stddef.h>

#define LOCK_PLACES 512

struct engine;

/* The holds of one kind of thread that began in one function and ended in another. */
struct lock_place {
	char thread[16];
	const char *from, *to;
	uint64_t holds;
	int64_t cpu, longest, longest_cpu;
};

struct lock_profile {
	int64_t elapsed, held, held_cpu;
	uint64_t long_holds, long_holds_cpu; /* of over a millisecond */
	struct durations holds;
	struct lock_place places[LOCK_PLACES]; /* a hash table; an entry with no holds is free */
};

/* Starts timing, until the engine stops. Without it, a hold pays for two tests of a pointer. */
MUST_CHECK int engine_profile_lock(struct engine *engine);
/* Gives a copy of the profile, which the caller frees. NULL if there is none, or no memory. */
struct lock_profile *engine_lock_profile(struct engine *engine);
