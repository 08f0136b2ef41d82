/*
 * Starting threads. Every thread has a name, for top and debuggers, and has all signals blocked:
 * the daemon takes its signals in main(), and libtierfs must not take those of its host program.
 */
#pragma once

#include "util/base.h"
#include "util/cancel.h"

#include <pthread.h>
#include <stdatomic.h>

#define MAX_PARALLEL_THREADS 64

/* The name has at most 15 bytes, which is the kernel's limit. The caller joins or detaches. */
MUST_CHECK int thread_start(pthread_t *thread, const char *name, void *(*run)(void *context),
                            void *context);
/* The same with a stack of `stack_size` bytes, or of the default size if that is 0. */
MUST_CHECK int thread_start_sized(pthread_t *thread, const char *name, size_t stack_size,
                                  void *(*run)(void *context), void *context);

/*
 * Calls run() on up to `count` threads at once, the caller's among them, and waits for them all.
 * Fewer may start, so each call must keep taking work from `context` until none is left.
 */
void thread_run_parallel(const char *name, size_t count, void *(*run)(void *context),
                         void *context);

/* How many processors the calling thread may run on. */
unsigned thread_processors(void);

/* Initialises a condition variable whose deadlines are clock_now() values. */
void thread_cond_init(pthread_cond_t *cond);

/* A background thread that can be stopped promptly, even while it sleeps or waits for a reply. */
struct stoppable {
	pthread_t id;
	pthread_mutex_t lock;   /* the owner may also use it to guard its own fields */
	pthread_cond_t changed; /* broadcast when `stopping` is set, and for the owner's events */
	atomic_bool stopping;   /* set under the lock, and may be read without it */
};

MUST_CHECK int stoppable_start(struct stoppable *thread, const char *name,
                               void *(*run)(void *context), void *context);
/* Sets `stopping`, waits for run() to return, and destroys the lock. */
void stoppable_stop(struct stoppable *thread);
/* The same, or else false: run() is stuck, and all that it uses must stay. */
MUST_CHECK bool stoppable_stop_within(struct stoppable *thread, int64_t timeout);
/* Cancels a blocking call after `timeout`, or as soon as the thread is asked to stop. */
struct cancel stoppable_cancel(struct stoppable *thread, int64_t timeout);
/* Returns false, and early, if the thread is asked to stop. The caller must not hold the lock. */
bool stoppable_sleep_until(struct stoppable *thread, int64_t deadline);
