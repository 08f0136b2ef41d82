/* A thread of the change feed, which stops promptly even in the middle of a request. */
#pragma once

#include "util/base.h"
#include "util/cancel.h"

#include <stdatomic.h>

struct feed_thread {
	pthread_t id;
	pthread_mutex_t lock; /* guards what the thread's owner says it does */
	pthread_cond_t changed;
	atomic_bool stopping;
};

MUST_CHECK int feed_thread_start(struct feed_thread *thread, const char *name,
                                 void *(*run)(void *context), void *context);
void feed_thread_stop(struct feed_thread *thread);

/* For one request: gives up after a while, and when the thread is to stop. */
struct cancel feed_thread_cancel(struct feed_thread *thread);
/* False if the thread is to stop instead. Takes the lock. */
bool feed_thread_sleep_until(struct feed_thread *thread, int64_t deadline);
