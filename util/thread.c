#include "util/thread.h"

#include <assert.h>
#include <signal.h>
#include <string.h>

#define MAX_NAME_LENGTH 15

int thread_start_sized(pthread_t *thread, const char *name, size_t stack_size,
                       void *(*run)(void *context), void *context)
{
	pthread_attr_t attributes;
	sigset_t all, before;

	assert(strlen(name) <= MAX_NAME_LENGTH);
	pthread_attr_init(&attributes);
	/* A size below the machine's minimum is refused, which leaves the default. */
	if (stack_size)
		pthread_attr_setstacksize(&attributes, stack_size);
	/* A new thread inherits this mask, so no signal can reach it even as it starts. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);

	int err = -pthread_create(thread, &attributes, run, context);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	/* Naming fails without /proc, or if the thread has already ended. Neither matters. */
	if (!err)
		pthread_setname_np(*thread, name);
	return err;
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *context), void *context)
{
	return thread_start_sized(thread, name, 0, run, context);
}

void thread_run_parallel(const char *name, size_t count, void *(*run)(void *context), void *context)
{
	pthread_t threads[MAX_PARALLEL_THREADS];
	size_t started = 0;

	while (started + 1 < min_u64(count, MAX_PARALLEL_THREADS) &&
	       thread_start(&threads[started], name, run, context) == 0)
		started++;
	run(context);
	while (started)
		pthread_join(threads[--started], NULL);
}

unsigned thread_processors(void)
{
	cpu_set_t allowed;

	/* The call fails only if the machine has more processors than the set can hold. */
	return sched_getaffinity(0, sizeof(allowed), &allowed) ? CPU_SETSIZE
	                                                       : (unsigned)CPU_COUNT(&allowed);
}

static void stoppable_destroy(struct stoppable *thread)
{
	pthread_cond_destroy(&thread->changed);
	pthread_mutex_destroy(&thread->lock);
}

void thread_cond_init(pthread_cond_t *cond)
{
	pthread_condattr_t attributes;

	pthread_condattr_init(&attributes);
	pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
	pthread_cond_init(cond, &attributes);
	pthread_condattr_destroy(&attributes);
}

int stoppable_start(struct stoppable *thread, const char *name, void *(*run)(void *context),
                    void *context)
{
	pthread_mutex_init(&thread->lock, NULL);
	thread_cond_init(&thread->changed);
	thread->stopping = false;

	int err = thread_start(&thread->id, name, run, context);

	if (err)
		stoppable_destroy(thread);
	return err;
}

static void ask_to_stop(struct stoppable *thread)
{
	pthread_mutex_lock(&thread->lock);
	thread->stopping = true;
	pthread_cond_broadcast(&thread->changed);
	pthread_mutex_unlock(&thread->lock);
}

void stoppable_stop(struct stoppable *thread)
{
	ask_to_stop(thread);
	pthread_join(thread->id, NULL);
	stoppable_destroy(thread);
}

bool stoppable_stop_within(struct stoppable *thread, int64_t timeout)
{
	int64_t until = clock_wall() + timeout;

	ask_to_stop(thread);
	if (pthread_timedjoin_np(thread->id, NULL,
	                         &(struct timespec){until / SECOND, until % SECOND})) {
		pthread_detach(thread->id);
		return false;
	}
	stoppable_destroy(thread);
	return true;
}

static bool is_stopping(void *context)
{
	struct stoppable *thread = context;

	return thread->stopping;
}

struct cancel stoppable_cancel(struct stoppable *thread, int64_t timeout)
{
	return (struct cancel){clock_now() + timeout, is_stopping, thread};
}

bool stoppable_sleep_until(struct stoppable *thread, int64_t deadline)
{
	pthread_mutex_lock(&thread->lock);
	while (!thread->stopping && clock_now() < deadline)
		clock_cond_wait(&thread->changed, &thread->lock, deadline);
	pthread_mutex_unlock(&thread->lock);
	return !thread->stopping;
}
