/*
 * Waking a sleeping thread costs more than most requests do. So while only one client thread is
 * active, one worker serves it alone, and polls for a moment after each reply instead of sleeping.
 * Another worker is woken when a second client appears, when a worker is about to block, or when
 * the watchdog thread finds that nobody is listening.
 *
 *    listening -> serving -> listening, or parked if enough others listen
 *    parked -> listening when ensure_listener() wakes it, or exits after PARK_TIMEOUT
 *
 * Any number of clients may be waiting for a remote that has stalled, and they must not take every
 * worker. So once MAX_WAITING are busy, a request that would wait for the remote is deferred: it
 * stays in its slot with no thread. It is tried again when a worker is free, and every RETRY_PERIOD
 * in any case, so that it keeps its deadline.
 */
#include "fs/fuse/workers.h"

#include "util/thread.h"

#include <assert.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MAX_WORKERS 1024
#define MAX_WAITING 256
#define MAX_DEFERRED 32768
#define RETRY_PERIOD (200 * MILLISECOND)
#define PAUSE_TIMEOUT (50 * MILLISECOND)
#define STACK_SIZE MIB
#define SPIN_TIME (150 * MICROSECOND)
/* Two changes of the requester within this time show several clients, for as long again. */
#define CONCURRENT_TIME (50 * MILLISECOND)
#define WATCHDOG_TICK (2 * MILLISECOND)
/* The watchdog goes to sleep after this many ticks without a request. */
#define IDLE_TICKS 50
#define PARK_TIMEOUT (10 * SECOND)

struct workers {
	struct workers_config config;
	int device, epoll, stop_event;
	int retry_event; /* wakes a listener for a deferred request */
	unsigned processors;
	pthread_t watchdog;

	atomic_bool stopping, disconnected, watchdog_asleep;
	atomic_uint listeners, serving, last_requester;
	atomic_uint deferred_count;     /* changed under the lock */
	_Atomic uint64_t requests_read; /* in total, so that the watchdog can see progress */
	_Atomic int64_t requester_changed_at, concurrent_until;

	pthread_mutex_t lock; /* guards the rest; taken after the engine's */
	pthread_cond_t unpark, watchdog_wake, exited;
	struct list deferred; /* requests, by their retry_at */
	unsigned count, parked;
	unsigned unstarted; /* workers that are counted, and that the watchdog has yet to start */
	unsigned wakeups;   /* parked workers that were told to listen, and have not woken yet */
	bool has_last_exited;
	pthread_t last_exited; /* joined by the next worker to exit */
};

struct worker {
	struct workers *workers;
	struct request *slot;  /* which it reads into; NULL if it could not get one */
	unsigned failed_spins; /* consecutive waits that ended in sleep */
};

static _Thread_local struct workers *current_pool;

static void *run_worker(void *argument);

/* Wakes or starts a worker if none is listening. It counts as a listener from this moment. */
static void ensure_listener(struct workers *workers)
{
	if (workers->listeners)
		return;
	pthread_mutex_lock(&workers->lock);
	if (workers->listeners || workers->stopping) {
		/* Another thread got here first, or the pool is stopping. */
	} else if (workers->parked > workers->wakeups) {
		workers->listeners++;
		workers->wakeups++;
		pthread_cond_signal(&workers->unpark);
	} else if (workers->count < MAX_WORKERS) {
		/* The caller may hold the engine's lock, so the watchdog starts the thread. */
		workers->listeners++;
		workers->count++;
		workers->unstarted++;
		pthread_cond_signal(&workers->watchdog_wake);
	}
	pthread_mutex_unlock(&workers->lock);
}

void workers_will_block(void)
{
	if (current_pool)
		ensure_listener(current_pool);
}

/* The deferred request whose turn it is, if any. The caller holds the lock. */
static struct request *next_deferred(const struct workers *workers)
{
	if (list_empty(&workers->deferred))
		return NULL;
	struct request *oldest = CONTAINER_OF(workers->deferred.next, struct request, link);

	return workers->serving < MAX_WAITING || clock_now() >= oldest->retry_at ? oldest : NULL;
}

static struct request *take_deferred(struct workers *workers)
{
	if (!workers->deferred_count)
		return NULL;
	pthread_mutex_lock(&workers->lock);
	struct request *request = next_deferred(workers);

	if (request) {
		list_remove(&request->link);
		workers->deferred_count--;
	}
	pthread_mutex_unlock(&workers->lock);
	return request;
}

static void defer(struct workers *workers, struct request *request)
{
	pthread_mutex_lock(&workers->lock);
	request->retry_at = clock_now() + RETRY_PERIOD;
	list_append(&workers->deferred, &request->link);
	workers->deferred_count++;
	pthread_cond_signal(&workers->watchdog_wake);
	pthread_mutex_unlock(&workers->lock);
}

static bool has_concurrent_clients(const struct workers *workers)
{
	return clock_now() < workers->concurrent_until;
}

/* Polling helps only while every client still has a processor to run on. */
static bool may_spin(const struct workers *workers)
{
	return workers->listeners == 1 &&
	       workers->processors > (has_concurrent_clients(workers) ? 2 * workers->serving + 3
	                                                              : workers->serving + 1);
}

/* New and deferred requests take turns, so that neither kind can starve the other. */
static int await_request(struct worker *worker, struct request **out)
{
	struct workers *workers = worker->workers;
	/* If polling keeps finding nothing, as on a busy machine, it is tried only now and then. */
	bool try_spin = worker->failed_spins < 8 || worker->failed_spins % 16 == 0;
	int64_t spin_until = try_spin ? clock_now() + SPIN_TIME : 0;

	if (workers->requests_read % 2 && !workers->stopping && (*out = take_deferred(workers)))
		return 0;
	for (bool waited = false; !workers->stopping; waited = true) {
		struct epoll_event event;
		eventfd_t wakes;
		int err = request_read(workers->config.requests, worker->slot, workers->device);

		*out = err == -EAGAIN ? take_deferred(workers) : worker->slot;
		if (err == -EAGAIN && *out)
			return 0;
		if (err != -EAGAIN && err != -EINTR && err != -ENOENT) {
			if (waited)
				worker->failed_spins = spin_until ? 0 : worker->failed_spins + 1;
			return err;
		}
		if (spin_until && may_spin(workers) && clock_now() < spin_until)
			continue;
		spin_until = 0;
		int ready = epoll_wait(workers->epoll, &event, 1, -1);

		if (ready < 0 && errno != EINTR)
			return -errno;
		if (ready > 0 && event.data.fd == workers->retry_event &&
		    eventfd_read(workers->retry_event, &wakes) && errno != EAGAIN)
			return -errno;
	}
	return -ESHUTDOWN;
}

/* One change of the requester is only the next program. Clients that run together take turns. */
static void note_other_requester(struct workers *workers)
{
	int64_t now = clock_now();

	if (now - atomic_exchange(&workers->requester_changed_at, now) < CONCURRENT_TIME)
		workers->concurrent_until = now + CONCURRENT_TIME;
}

static void note_request(struct workers *workers, const struct request *request)
{
	uint32_t requester = kernel_requester(request_bytes(request));

	if (requester && atomic_exchange(&workers->last_requester, requester) != requester)
		note_other_requester(workers);
	workers->requests_read++;
	if (workers->watchdog_asleep) {
		pthread_mutex_lock(&workers->lock);
		pthread_cond_signal(&workers->watchdog_wake);
		pthread_mutex_unlock(&workers->lock);
	}
	if (has_concurrent_clients(workers) && workers->serving < 2 * workers->processors)
		ensure_listener(workers);
}

/* Parks the worker if enough others listen. Returns true to listen again, and false to exit. */
static bool park_if_spare(struct workers *workers)
{
	int64_t until = clock_now() + PARK_TIMEOUT;

	if (workers->listeners++ < (has_concurrent_clients(workers) ? workers->processors : 1))
		return true;
	pthread_mutex_lock(&workers->lock);
	/* The other listeners may all have taken a request since they were counted. */
	bool needed = --workers->listeners == 0;

	workers->listeners += needed;
	workers->parked++;
	while (!needed && !workers->wakeups && !workers->stopping && clock_now() < until)
		clock_cond_wait(&workers->unpark, &workers->lock, until);
	workers->parked--;
	if (!needed && workers->wakeups) {
		workers->wakeups--;
		needed = true;
	}
	assert(workers->wakeups <= workers->parked && workers->parked < workers->count);
	pthread_mutex_unlock(&workers->lock);
	return needed;
}

static void process(struct worker *worker, struct request *request)
{
	struct workers *workers = worker->workers;
	struct requests *requests = workers->config.requests;

	request->no_remote_wait =
	        ++workers->serving > MAX_WAITING && workers->deferred_count < MAX_DEFERRED;
	note_request(workers, request);
	request_process(request, workers->config.session);
	workers->serving--;
	if (request->deferred) {
		if (request == worker->slot)
			worker->slot = requests_take(requests);
		defer(workers, request);
	} else if (request != worker->slot) {
		requests_give_back(requests, request);
	}
}

static void serve(struct worker *worker)
{
	struct workers *workers = worker->workers;
	int err;

	do {
		struct request *request = NULL;

		err = await_request(worker, &request);
		workers->listeners--;
		if (err)
			break;
		process(worker, request);
	} while (worker->slot && park_if_spare(workers));
	if (!err || workers->stopping || atomic_exchange(&workers->disconnected, true))
		return;
	workers->config.on_end(workers->config.context, err == -ENODEV ? 0 : err);
}

static void *run_worker(void *argument)
{
	struct workers *workers = current_pool = argument;
	struct worker worker = {.workers = workers,
	                        .slot = requests_take(workers->config.requests)};

	requests_watch_crashes();
	if (worker.slot)
		serve(&worker);
	else
		workers->listeners--;
	if (worker.slot)
		requests_give_back(workers->config.requests, worker.slot);
	pthread_mutex_lock(&workers->lock);
	pthread_t previous = workers->last_exited;
	bool has_previous = workers->has_last_exited;

	workers->last_exited = pthread_self();
	workers->has_last_exited = true;
	workers->count--;
	pthread_cond_signal(&workers->exited);
	pthread_mutex_unlock(&workers->lock);
	if (has_previous)
		pthread_join(previous, NULL);
	return NULL;
}

static void signal_event(int event)
{
	if (eventfd_write(event, 1))
		abort(); /* the write fails only if the counter overflows */
}

/* The caller holds the lock, which this releases meanwhile. */
static void start_workers(struct workers *workers)
{
	while (workers->unstarted) {
		pthread_t thread;

		workers->unstarted--;
		pthread_mutex_unlock(&workers->lock);
		int err = thread_start_sized(&thread, "fuse", STACK_SIZE, run_worker, workers);

		pthread_mutex_lock(&workers->lock);
		if (err) {
			workers->listeners--;
			workers->count--;
			pthread_cond_signal(&workers->exited);
		}
	}
}

/*
 * Adds a listener when a whole tick passes without a request being read, so that one slow request
 * does not delay the others, and wakes one for the deferred requests. The watchdog sleeps while the
 * mount is idle.
 */
static void *run_watchdog(void *argument)
{
	struct workers *workers = argument;
	unsigned idle_ticks = 0;

	pthread_mutex_lock(&workers->lock);
	for (start_workers(workers); !workers->stopping; start_workers(workers)) {
		uint64_t requests_read = workers->requests_read;

		workers->watchdog_asleep = idle_ticks >= IDLE_TICKS && !workers->deferred_count;
		bool asleep = workers->watchdog_asleep && workers->listeners;

		clock_cond_wait(&workers->watchdog_wake, &workers->lock,
		                asleep ? 0 : clock_now() + WATCHDOG_TICK);
		workers->watchdog_asleep = false;
		idle_ticks = asleep || requests_read != workers->requests_read ? 0 : idle_ticks + 1;
		bool retry = next_deferred(workers);

		pthread_mutex_unlock(&workers->lock);
		if (retry)
			signal_event(workers->retry_event);
		if (idle_ticks && !workers->disconnected)
			ensure_listener(workers);
		pthread_mutex_lock(&workers->lock);
	}
	pthread_mutex_unlock(&workers->lock);
	return NULL;
}

static void workers_free(struct workers *workers)
{
	if (workers->epoll >= 0)
		close(workers->epoll);
	if (workers->stop_event >= 0)
		close(workers->stop_event);
	if (workers->retry_event >= 0)
		close(workers->retry_event);
	pthread_mutex_destroy(&workers->lock);
	free(workers);
}

static int open_epoll(struct workers *workers)
{
	workers->epoll = epoll_create1(EPOLL_CLOEXEC);
	workers->stop_event = eventfd(0, EFD_CLOEXEC);
	workers->retry_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (workers->epoll < 0 || workers->stop_event < 0 || workers->retry_event < 0 ||
	    fcntl(workers->device, F_SETFL, O_NONBLOCK))
		return -errno;
	const int sources[] = {workers->device, workers->stop_event, workers->retry_event};

	for (size_t i = 0; i < COUNT_OF(sources); i++) {
		/* It is level-triggered, as one edge could stand for several waiting requests. */
		struct epoll_event event = {.events = EPOLLIN, .data.fd = sources[i]};

		if (epoll_ctl(workers->epoll, EPOLL_CTL_ADD, sources[i], &event))
			return -errno;
	}
	return 0;
}

int workers_start(const struct workers_config *config, struct list *waiting, struct workers **out)
{
	struct workers *workers = calloc(1, sizeof(*workers));
	cpu_set_t allowed;

	if (!workers)
		return -ENOMEM;
	workers->config = *config;
	workers->device = fuse_session_fd(config->session);
	list_init(&workers->deferred);
	for (struct list *link; (link = list_shift(waiting)); workers->deferred_count++)
		list_append(&workers->deferred, link);
	workers->processors =
	        sched_getaffinity(0, sizeof(allowed), &allowed) ? 2 : (unsigned)CPU_COUNT(&allowed);
	pthread_mutex_init(&workers->lock, NULL);
	thread_cond_init(&workers->unpark);
	thread_cond_init(&workers->watchdog_wake);
	thread_cond_init(&workers->exited);

	int err = open_epoll(workers);

	if (!err)
		err = thread_start(&workers->watchdog, "fuse-watchdog", run_watchdog, workers);
	if (err) {
		workers_free(workers);
		return err;
	}
	ensure_listener(workers);
	*out = workers;
	return 0;
}

static void stop_listening(struct workers *workers)
{
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	signal_event(workers->stop_event);
	pthread_cond_broadcast(&workers->unpark);
	pthread_cond_signal(&workers->watchdog_wake);
	pthread_mutex_unlock(&workers->lock);
}

void workers_pause(struct workers *workers)
{
	int64_t deadline = clock_now() + PAUSE_TIMEOUT;

	stop_listening(workers);
	while ((workers->listeners || requests_any_running(workers->config.requests)) &&
	       clock_now() < deadline)
		nanosleep(&(struct timespec){.tv_nsec = 100 * MICROSECOND}, NULL);
}

void workers_stop(struct workers *workers)
{
	stop_listening(workers);
	pthread_mutex_lock(&workers->lock);
	while (workers->count)
		clock_cond_wait(&workers->exited, &workers->lock, 0);
	pthread_mutex_unlock(&workers->lock);
	if (workers->has_last_exited)
		pthread_join(workers->last_exited, NULL);
	pthread_join(workers->watchdog, NULL);
	workers_free(workers);
}
