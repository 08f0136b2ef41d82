/*
 * Timing the holds of the engine's lock.
 *
 * Reading a thread's CPU time takes a system call, which is longer than most holds. So a thread
 * reads it only once its last reading is CPU_READING_AGE old, and a hold's CPU time is what the
 * thread has used since that reading, or the length of the hold if that is less.
 */
#include "cache/lock_profile.h"
#include "cache/core/core.h"

#include "util/table.h"

#include <sys/prctl.h>
#include <time.h>

#define CPU_READING_AGE (50 * MICROSECOND)

struct lock_timer {
	struct lock_profile profile;
	int64_t began;
	int64_t taken_at; /* of the present hold; 0 if that began before the timing did */
};

static _Thread_local struct {
	char name[16];
	const char *from;
	int64_t cpu, cpu_read_at;
} thread;

/* This is not clock_now(), which a test may stop or move. */
static int64_t time_by(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * SECOND + time.tv_nsec;
}

/* Returns the CPU time since the last reading, or INT64_MAX if that is recent enough to keep. */
static int64_t read_cpu(int64_t now)
{
	int64_t before = thread.cpu;

	if (now - thread.cpu_read_at < CPU_READING_AGE)
		return INT64_MAX;
	if (!thread.cpu_read_at && prctl(PR_GET_NAME, thread.name))
		thread.name[0] = '\0';
	thread.cpu = time_by(CLOCK_THREAD_CPUTIME_ID);
	thread.cpu_read_at = now;
	return thread.cpu - before;
}

void lock_timer_prepare(const char *function)
{
	thread.from = function;
	read_cpu(time_by(CLOCK_MONOTONIC));
}

void lock_timer_start(struct lock_timer *timer)
{
	timer->taken_at = time_by(CLOCK_MONOTONIC);
}

/* NULL if the table is full. */
static struct lock_place *find_place(struct lock_profile *profile, const char *from, const char *to)
{
	uint64_t hash = table_hash_number((uintptr_t)from * 31 + (uintptr_t)to);

	for (size_t step = 0; step < LOCK_PLACES; step++) {
		struct lock_place *place = &profile->places[(hash + step) % LOCK_PLACES];

		if (!place->holds) {
			*place = (struct lock_place){.from = from, .to = to};
			memcpy(place->thread, thread.name, sizeof(thread.name));
		}
		if (place->from == from && place->to == to &&
		    !memcmp(place->thread, thread.name, sizeof(thread.name)))
			return place;
	}
	return NULL;
}

void lock_timer_stop(struct lock_timer *timer, const char *function)
{
	struct lock_profile *profile = &timer->profile;
	int64_t now = time_by(CLOCK_MONOTONIC), held = now - timer->taken_at;
	int64_t cpu = (int64_t)min_u64((uint64_t)read_cpu(now), (uint64_t)held);

	if (!timer->taken_at)
		return;
	timer->taken_at = 0;
	profile->held += held;
	profile->held_cpu += cpu;
	profile->long_holds += held > MILLISECOND;
	profile->long_holds_cpu += cpu > MILLISECOND;
	durations_add(&profile->holds, held);
	struct lock_place *place = find_place(profile, thread.from ? thread.from : "", function);

	if (!place)
		return;
	place->holds++;
	place->cpu += cpu;
	place->longest = clock_later(place->longest, held);
	place->longest_cpu = clock_later(place->longest_cpu, cpu);
}

int engine_profile_lock(struct engine *engine)
{
	struct lock_timer *timer = calloc(1, sizeof(*timer));

	assert(!engine->lock_timer);
	if (!timer)
		return -ENOMEM;
	timer->began = time_by(CLOCK_MONOTONIC);
	engine->lock_timer = timer;
	return 0;
}

struct lock_profile *engine_lock_profile(struct engine *engine)
{
	const struct lock_timer *timer = engine->lock_timer;
	struct lock_profile *copy = timer ? malloc(sizeof(*copy)) : NULL;

	if (!copy)
		return NULL;
	engine_lock(engine);
	*copy = timer->profile;
	engine_unlock(engine);
	copy->elapsed = time_by(CLOCK_MONOTONIC) - timer->began;
	return copy;
}
