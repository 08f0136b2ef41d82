/* A counting semaphore that serves its waiters in order, and lets them give up. */
#pragma once

#include "util/cancel.h"
#include "util/list.h"

struct semaphore {
	pthread_mutex_t lock; /* guards free and waiters */
	pthread_cond_t changed;
	unsigned free;
	struct list waiters;
};

void semaphore_init(struct semaphore *semaphore, unsigned slots);
void semaphore_destroy(struct semaphore *semaphore);
/* Takes a slot. Returns 0, or the error of cancel_check(). */
MUST_CHECK int semaphore_acquire(struct semaphore *semaphore, const struct cancel *cancel);
void semaphore_release(struct semaphore *semaphore);
