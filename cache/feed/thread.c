#include "cache/feed/thread.h"

#define REQUEST_TIMEOUT (10 * SECOND)

static void release(struct feed_thread *thread)
{
	pthread_cond_destroy(&thread->changed);
	pthread_mutex_destroy(&thread->lock);
}

int feed_thread_start(struct feed_thread *thread, const char *name, void *(*run)(void *context),
                      void *context)
{
	pthread_mutex_init(&thread->lock, NULL);
	clock_cond_init(&thread->changed);

	int err = -pthread_create(&thread->id, NULL, run, context);

	if (err)
		release(thread);
	else
		pthread_setname_np(thread->id, name);
	return err;
}

void feed_thread_stop(struct feed_thread *thread)
{
	pthread_mutex_lock(&thread->lock);
	thread->stopping = true;
	pthread_cond_broadcast(&thread->changed);
	pthread_mutex_unlock(&thread->lock);
	pthread_join(thread->id, NULL);
	release(thread);
}

static bool is_stopping(void *context)
{
	struct feed_thread *thread = context;

	return thread->stopping;
}

struct cancel feed_thread_cancel(struct feed_thread *thread)
{
	return (struct cancel){clock_now() + REQUEST_TIMEOUT, is_stopping, thread};
}

bool feed_thread_sleep_until(struct feed_thread *thread, int64_t deadline)
{
	pthread_mutex_lock(&thread->lock);
	while (!thread->stopping && clock_now() < deadline)
		clock_cond_wait(&thread->changed, &thread->lock, deadline);
	pthread_mutex_unlock(&thread->lock);
	return !thread->stopping;
}
