/*
 * A clock that a test can stop and advance, timed waits included. fake_clock.c defines the
 * functions of util/clock.h, so the linker takes those and the product holds no test code. Until a
 * test touches the clock, it shows the real time. The S3 server and file dates always keep the real
 * time.
 *
 * Only the test's own thread may stop, resume or advance it.
 */
#pragma once

#include "tests/support/check.h"

/* From now on a timer fires only if the test advances the clock to it. */
void fake_clock_stop(void);
void fake_clock_resume(void);
/* Moves the clock forward at once, and returns when every timed wait has seen the new time. */
void fake_clock_advance(int64_t duration);
/* Advances in ten steps, and lets the other threads do what is due before and after each step. */
void fake_clock_run_for(int64_t duration);
/* How far the clock is ahead of the real time. */
int64_t fake_clock_lead(void);

/*
 * Returns when every other thread is blocked, and no request is with the S3 server or io_uring. It
 * gives up after a second, because on a loaded machine that may never hold. So use this before
 * checking that something has not happened, and wait_until() for what must happen.
 */
void wait_for_idle_threads(void);

/* Advances the clock by `step` whenever the other threads are idle, until the condition holds. */
#define advance_until(step, condition)                    \
	for (unsigned steps_ = 0; !(condition); steps_++) \
	advance_one_step(step, steps_, #condition, __FILE__, __LINE__)

/* A test's own timeouts run on the real time, whatever it does to the clock. */
#undef wait_within
#define wait_within(limit, condition)                                         \
	for (struct waiter waiter_ = real_waiter_begin(limit); !(condition);) \
	real_waiter_pause(&waiter_, #condition, __FILE__, __LINE__)

/* The machinery of the macros above. */

void advance_one_step(int64_t step, unsigned taken, const char *what, const char *file, int line);
struct waiter real_waiter_begin(int64_t limit);
void real_waiter_pause(struct waiter *waiter, const char *what, const char *file, int line);
