/* The library's threads live in someone else's process. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* Starts a thread that takes none of the program's signals. 0 or -errno. */
static inline int thread_start(pthread_t *thread, void *(*run)(void *context), void *context)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);

	int err = -pthread_create(thread, NULL, run, context);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return err;
}
