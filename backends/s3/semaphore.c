#include "backends/s3/semaphore.h"

#include "util/thread.h"

void semaphore_init(struct semaphore *semaphore, unsigned slots)
{
	pthread_mutex_init(&semaphore->lock, NULL);
	thread_cond_init(&semaphore->changed);
	semaphore->free = slots;
	list_init(&semaphore->waiters);
}

void semaphore_destroy(struct semaphore *semaphore)
{
	pthread_cond_destroy(&semaphore->changed);
	pthread_mutex_destroy(&semaphore->lock);
}

int semaphore_acquire(struct semaphore *semaphore, const struct cancel *cancel)
{
	struct list place;
	int err = 0;

	pthread_mutex_lock(&semaphore->lock);
	list_append(&semaphore->waiters, &place);
	while (!err && (!semaphore->free || semaphore->waiters.next != &place)) {
		clock_cond_wait(&semaphore->changed, &semaphore->lock, clock_now() + CANCEL_POLL);
		err = cancel_check(cancel);
	}
	list_remove(&place);
	if (!err)
		semaphore->free--;
	if (semaphore->free)
		pthread_cond_broadcast(&semaphore->changed);
	pthread_mutex_unlock(&semaphore->lock);
	return err;
}

void semaphore_release(struct semaphore *semaphore)
{
	pthread_mutex_lock(&semaphore->lock);
	semaphore->free++;
	pthread_cond_broadcast(&semaphore->changed);
	pthread_mutex_unlock(&semaphore->lock);
}
