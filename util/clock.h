/* Time. Everything is in nanoseconds; intervals and deadlines use the monotonic clock. */
#pragma once

#include <pthread.h>
#include <stdint.h>

#define MICROSECOND ((int64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

int64_t clock_now(void);
int64_t clock_wall(void);

static inline int64_t clock_earlier(int64_t a, int64_t b)
{
	return a < b ? a : b;
}

static inline int64_t clock_later(int64_t a, int64_t b)
{
	return a > b ? a : b;
}

/* Waits for a signal or the deadline; 0 means no deadline. */
void clock_cond_wait(pthread_cond_t *cond, pthread_mutex_t *lock, int64_t deadline);
