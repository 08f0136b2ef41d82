/*
 * Waking a sleeping thread costs more than most requests do. So while only one client thread is
 * active, one worker serves it alone, and polls for a moment after each reply instead of sleeping.
 * Another worker is woken when a second client appears, when a worker is about to block, or when
 * the watchdog thread finds that nobody is listening.
 *
 *    listening -> serving -> listening, or parked if enough others listen
 *    parked -> listening when ensure_listener() wakes it, or exits after PARK_TIMEOUT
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
#include <sys/mman.h>
#include <unistd.h>

#define MAX_WORKERS 1024
#define STACK_SIZE MIB
#define SPIN_TIME (150 * MICROSECOND)
/* The mount counts as having several clients for this long after the requester changes. */
#define CONCURRENT_TIME (50 * MILLISECOND)
#define WATCHDOG_TICK (2 * MILLISECOND)
/* The watchdog goes to sleep after this many ticks without a request. */
#define IDLE_TICKS 50
#define PARK_TIMEOUT (10 * SECOND)

struct workers {
	struct fuse_session *session;
	void (*on_end)(void *context, int err);
	void *context;
	int device, epoll, stop_event;
	unsigned processors;
	pthread_t watchdog;

	atomic_bool stopping, disconnected, watchdog_asleep;
	atomic_uint listeners, serving, last_requester;
	_Atomic uint64_t requests_read; /* in total, so that the watchdog can see progress */
	_Atomic int64_t concurrent_until;

	pthread_mutex_t lock; /* guards the rest; taken after the engine's */
	pthread_cond_t unpark, watchdog_wake, exited;
	unsigned count, parked;
	unsigned wakeups; /* parked workers that were told to listen, and have not woken yet */
	bool has_last_exited;
	pthread_t last_exited; /* joined by the next worker to exit */
};

struct worker {
	struct workers *workers;
	char *mapping, *request; /* `request` is placed to page-align a write's data */
	unsigned failed_spins;   /* consecutive waits that ended in sleep */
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
		pthread_t thread;

		workers->listeners++;
		if (thread_start_sized(&thread, "fuse", STACK_SIZE, run_worker, workers))
			workers->listeners--;
		else
			workers->count++;
	}
	pthread_mutex_unlock(&workers->lock);
}

void workers_will_block(void)
{
	if (current_pool)
		ensure_listener(current_pool);
}

/* Reads one request without blocking. Returns -EAGAIN if there is none. */
static int read_request(struct worker *worker, struct fuse_buf *request)
{
	ssize_t length = read(worker->workers->device, worker->request, KERNEL_BUFFER);

	if (length <= 0)
		return length ? -errno : -ENODEV;
	*request = (struct fuse_buf){.size = (size_t)length, .mem = worker->request};
	return 0;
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

static int await_request(struct worker *worker, struct fuse_buf *request)
{
	struct workers *workers = worker->workers;
	/* If polling keeps finding nothing, as on a busy machine, it is tried only now and then. */
	bool try_spin = worker->failed_spins < 8 || worker->failed_spins % 16 == 0;
	int64_t spin_until = try_spin ? clock_now() + SPIN_TIME : 0;

	for (bool waited = false; !workers->stopping; waited = true) {
		struct epoll_event event;
		int err = read_request(worker, request);

		if (err != -EAGAIN && err != -EINTR && err != -ENOENT) {
			if (waited)
				worker->failed_spins = spin_until ? 0 : worker->failed_spins + 1;
			return err;
		}
		if (spin_until && may_spin(workers) && clock_now() < spin_until)
			continue;
		spin_until = 0;
		if (epoll_wait(workers->epoll, &event, 1, -1) < 0 && errno != EINTR)
			return -errno;
	}
	return -ESHUTDOWN;
}

static void note_request(struct workers *workers, const struct fuse_buf *request)
{
	uint32_t requester = kernel_requester(request->mem);

	if (requester && atomic_exchange(&workers->last_requester, requester) != requester)
		workers->concurrent_until = clock_now() + CONCURRENT_TIME;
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

static void serve(struct worker *worker)
{
	struct workers *workers = worker->workers;
	struct fuse_buf request = {0};
	int err;

	do {
		err = await_request(worker, &request);
		workers->listeners--;
		if (err)
			break;
		workers->serving++;
		note_request(workers, &request);
		fuse_session_process_buf(workers->session, &request);
		workers->serving--;
	} while (park_if_spare(workers));
	if (!err || workers->stopping || atomic_exchange(&workers->disconnected, true))
		return;
	workers->on_end(workers->context, err == -ENODEV ? 0 : err);
}

static void *run_worker(void *argument)
{
	struct workers *workers = current_pool = argument;
	struct worker worker = {.workers = workers};
	size_t page = (size_t)getpagesize();

	worker.mapping = mmap(NULL, KERNEL_BUFFER + page, PROT_READ | PROT_WRITE,
	                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (worker.mapping == MAP_FAILED) {
		workers->listeners--;
	} else {
		worker.request = worker.mapping + page - KERNEL_WRITE_HEADER;
		serve(&worker);
		munmap(worker.mapping, KERNEL_BUFFER + page);
	}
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

/*
 * Adds a listener when a whole tick passes without a request being read, so that one slow request
 * does not delay the others. The watchdog sleeps while the mount is idle.
 */
static void *run_watchdog(void *argument)
{
	struct workers *workers = argument;
	unsigned idle_ticks = 0;

	pthread_mutex_lock(&workers->lock);
	while (!workers->stopping) {
		uint64_t requests_read = workers->requests_read;

		workers->watchdog_asleep = idle_ticks >= IDLE_TICKS;
		bool asleep = workers->watchdog_asleep && workers->listeners;

		clock_cond_wait(&workers->watchdog_wake, &workers->lock,
		                asleep ? 0 : clock_now() + WATCHDOG_TICK);
		workers->watchdog_asleep = false;
		idle_ticks = asleep || requests_read != workers->requests_read ? 0 : idle_ticks + 1;
		pthread_mutex_unlock(&workers->lock);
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
	pthread_mutex_destroy(&workers->lock);
	free(workers);
}

static int open_epoll(struct workers *workers)
{
	/* epoll is level-triggered here, as one edge could stand for several waiting requests. */
	struct epoll_event request = {.events = EPOLLIN}, stop = {.events = EPOLLIN};

	workers->epoll = epoll_create1(EPOLL_CLOEXEC);
	workers->stop_event = eventfd(0, EFD_CLOEXEC);
	if (workers->epoll < 0 || workers->stop_event < 0 ||
	    fcntl(workers->device, F_SETFL, O_NONBLOCK) ||
	    epoll_ctl(workers->epoll, EPOLL_CTL_ADD, workers->device, &request) ||
	    epoll_ctl(workers->epoll, EPOLL_CTL_ADD, workers->stop_event, &stop))
		return -errno;
	return 0;
}

int workers_start(struct fuse_session *session, void (*on_end)(void *context, int err),
                  void *context, struct workers **out)
{
	struct workers *workers = calloc(1, sizeof(*workers));
	cpu_set_t allowed;

	if (!workers)
		return -ENOMEM;
	workers->session = session;
	workers->on_end = on_end;
	workers->context = context;
	workers->device = fuse_session_fd(session);
	workers->processors =
	        sched_getaffinity(0, sizeof(allowed), &allowed) ? 2 : (unsigned)CPU_COUNT(&allowed);
	pthread_mutex_init(&workers->lock, NULL);
	clock_cond_init(&workers->unpark);
	clock_cond_init(&workers->watchdog_wake);
	clock_cond_init(&workers->exited);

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

void workers_stop(struct workers *workers)
{
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	if (eventfd_write(workers->stop_event, 1))
		abort(); /* the write fails only if the counter overflows */
	pthread_cond_broadcast(&workers->unpark);
	pthread_cond_signal(&workers->watchdog_wake);
	while (workers->count)
		clock_cond_wait(&workers->exited, &workers->lock, 0);
	pthread_mutex_unlock(&workers->lock);
	if (workers->has_last_exited)
		pthread_join(workers->last_exited, NULL);
	pthread_join(workers->watchdog, NULL);
	workers_free(workers);
}
