/* Giving a deadline to a request to the mount, which only a fatal signal can interrupt. */
#include "client/client.h"

#include "util/thread.h"

#include <stdlib.h>
#include <string.h>

/* So many threads at most are left waiting for mounts that do not answer. */
#define MAX_ABANDONED 64
#define STOP_POLL (10 * MILLISECOND)

struct errand {
	int (*run)(void *data);
	int result;
	atomic_bool left; /* by the thread or by the caller; the second to leave frees the errand */
	_Alignas(max_align_t) char data[];
};

static atomic_int abandoned;

static void *run_errand(void *context)
{
	struct errand *errand = context;

	errand->result = errand->run(errand->data);
	if (atomic_exchange(&errand->left, true)) {
		free(errand);
		abandoned--;
	}
	return NULL;
}

static bool join_shortly(pthread_t thread)
{
	int64_t until = clock_wall() + STOP_POLL;

	return !pthread_timedjoin_np(thread, NULL,
	                             &(struct timespec){until / SECOND, until % SECOND});
}

int errand_run(int (*run)(void *data), void *data, size_t size, const struct cancel *cancel)
{
	pthread_t thread;

	if (!cancel->deadline && !cancel->gone)
		return run(data);
	if (abandoned >= MAX_ABANDONED)
		return -ETIMEDOUT;
	struct errand *errand = calloc(1, sizeof(*errand) + size);

	if (!errand)
		return -ENOMEM;
	errand->run = run;
	memcpy(errand->data, data, size);
	if (thread_start(&thread, "tierfs-find", run_errand, errand)) {
		free(errand);
		return run(data);
	}
	while (!join_shortly(thread)) {
		if (cancel_check(cancel) && !atomic_exchange(&errand->left, true)) {
			abandoned++;
			pthread_detach(thread);
			return -ETIMEDOUT;
		}
	}
	int result = errand->result;

	memcpy(data, errand->data, size);
	free(errand);
	return result;
}
