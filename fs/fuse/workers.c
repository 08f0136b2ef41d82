/*
 * Waking a sleeping thread costs more than most requests do. So while one client thread is at work,
 * one worker serves it alone, and polls for a moment after each reply instead of sleeping. Others
 * join in when a second client shows up, when a worker is about to wait, or when the standby thread
 * finds that nobody has listened for a while.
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

#define MOST_WORKERS 1024
#define STACK_SIZE MIB
#define SPIN (150 * MICROSECOND)
#define CROWD_LASTS (50 * MILLISECOND)
#define STANDBY_TICK (2 * MILLISECOND)
#define IDLE_TICKS 50
#define PARKED_LIFE (10 * SECOND)

struct workers {
	struct fuse_session *session;
	void (*ended)(void *context, int err);
	void *context;
	int device, epoll, stop_event;
	unsigned processors;
	pthread_t standby;

	atomic_bool stopping, over, standby_asleep;
	atomic_uint listeners, serving, last_requester;
	_Atomic uint64_t taken;
	_Atomic int64_t crowded_until;

	pthread_mutex_t lock; /* guards the rest; taken after the engine's */
	pthread_cond_t summons, standby_wake, gone;
	unsigned count, parked, summoned;
	bool has_retiree;
	pthread_t retiree; /* the last worker to leave, whom the next one joins */
};

struct worker {
	struct workers *workers;
	char *mapping, *request; /* placed so that a write's bytes start on a page */
	unsigned fruitless;      /* waits in a row that ended in sleep */
};

static _Thread_local struct workers *current;

static void *work(void *argument);

/* Sees to it that somebody listens. The new listener is counted at once. */
static void summon(struct workers *workers)
{
	if (workers->listeners)
		return;
	pthread_mutex_lock(&workers->lock);
	if (workers->listeners || workers->stopping) {
		/* Nothing to do. */
	} else if (workers->parked > workers->summoned) {
		workers->listeners++;
		workers->summoned++;
		pthread_cond_signal(&workers->summons);
	} else if (workers->count < MOST_WORKERS) {
		pthread_t thread;

		workers->listeners++;
		if (thread_start_sized(&thread, "fuse", STACK_SIZE, work, workers))
			workers->listeners--;
		else
			workers->count++;
	}
	pthread_mutex_unlock(&workers->lock);
}

void workers_relieve(void)
{
	if (current)
		summon(current);
}

/* Takes one request if there is one. */
static int take(struct worker *worker, struct fuse_buf *request)
{
	ssize_t length = read(worker->workers->device, worker->request, KERNEL_BUFFER);

	if (length <= 0)
		return length ? -errno : -ENODEV;
	*request = (struct fuse_buf){.size = (size_t)length, .mem = worker->request};
	return 0;
}

static bool is_crowded(const struct workers *workers)
{
	return clock_now() < workers->crowded_until;
}

/* Polling pays only while it leaves every client a processor. */
static bool may_spin(const struct workers *workers)
{
	return workers->listeners == 1 &&
	       workers->processors >
	               (is_crowded(workers) ? 2 * workers->serving + 3 : workers->serving + 1);
}

static int listen_for(struct worker *worker, struct fuse_buf *request)
{
	struct workers *workers = worker->workers;
	/* Polls that keep finding nothing, as on a busy machine, are tried only now and then. */
	bool hopeful = worker->fruitless < 8 || worker->fruitless % 16 == 0;
	int64_t spin_until = hopeful ? clock_now() + SPIN : 0;

	for (bool waited = false; !workers->stopping; waited = true) {
		struct epoll_event event;
		int err = take(worker, request);

		if (err != -EAGAIN && err != -EINTR && err != -ENOENT) {
			if (waited)
				worker->fruitless = spin_until ? 0 : worker->fruitless + 1;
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
		workers->crowded_until = clock_now() + CROWD_LASTS;
	workers->taken++;
	if (workers->standby_asleep) {
		pthread_mutex_lock(&workers->lock);
		pthread_cond_signal(&workers->standby_wake);
		pthread_mutex_unlock(&workers->lock);
	}
	if (is_crowded(workers) && workers->serving < 2 * workers->processors)
		summon(workers);
}

/* Returns as a listener, or false if the worker is not needed any more. */
static bool rest(struct workers *workers)
{
	int64_t until = clock_now() + PARKED_LIFE;

	if (workers->listeners++ < (is_crowded(workers) ? workers->processors : 1))
		return true;
	pthread_mutex_lock(&workers->lock);
	/* The others may all have gone to work since they were counted. */
	bool needed = --workers->listeners == 0;

	workers->listeners += needed;
	workers->parked++;
	while (!needed && !workers->summoned && !workers->stopping && clock_now() < until)
		clock_cond_wait(&workers->summons, &workers->lock, until);
	workers->parked--;
	if (!needed && workers->summoned) {
		workers->summoned--;
		needed = true;
	}
	assert(workers->summoned <= workers->parked && workers->parked < workers->count);
	pthread_mutex_unlock(&workers->lock);
	return needed;
}

static void serve(struct worker *worker)
{
	struct workers *workers = worker->workers;
	struct fuse_buf request = {0};
	int err;

	do {
		err = listen_for(worker, &request);
		workers->listeners--;
		if (err)
			break;
		workers->serving++;
		note_request(workers, &request);
		fuse_session_process_buf(workers->session, &request);
		workers->serving--;
	} while (rest(workers));
	if (!err || workers->stopping || atomic_exchange(&workers->over, true))
		return;
	workers->ended(workers->context, err == -ENODEV ? 0 : err);
}

static void *work(void *argument)
{
	struct workers *workers = current = argument;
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
	pthread_t before = workers->retiree;
	bool has_before = workers->has_retiree;

	workers->retiree = pthread_self();
	workers->has_retiree = true;
	workers->count--;
	pthread_cond_signal(&workers->gone);
	pthread_mutex_unlock(&workers->lock);
	if (has_before)
		pthread_join(before, NULL);
	return NULL;
}

/* Keeps one slow request from holding up the others. It sleeps when the mount is idle. */
static void *stand_by(void *argument)
{
	struct workers *workers = argument;
	unsigned idle_ticks = 0;

	pthread_mutex_lock(&workers->lock);
	while (!workers->stopping) {
		uint64_t taken = workers->taken;

		workers->standby_asleep = idle_ticks >= IDLE_TICKS;
		bool asleep = workers->standby_asleep && workers->listeners;

		clock_cond_wait(&workers->standby_wake, &workers->lock,
		                asleep ? 0 : clock_now() + STANDBY_TICK);
		workers->standby_asleep = false;
		idle_ticks = asleep || taken != workers->taken ? 0 : idle_ticks + 1;
		pthread_mutex_unlock(&workers->lock);
		if (idle_ticks && !workers->over)
			summon(workers);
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
	/* Level-triggered: several requests can come on one edge, and none may be left waiting. */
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

int workers_start(struct fuse_session *session, void (*ended)(void *context, int err),
                  void *context, struct workers **out)
{
	struct workers *workers = calloc(1, sizeof(*workers));
	cpu_set_t allowed;

	if (!workers)
		return -ENOMEM;
	workers->session = session;
	workers->ended = ended;
	workers->context = context;
	workers->device = fuse_session_fd(session);
	workers->processors =
	        sched_getaffinity(0, sizeof(allowed), &allowed) ? 2 : (unsigned)CPU_COUNT(&allowed);
	pthread_mutex_init(&workers->lock, NULL);
	clock_cond_init(&workers->summons);
	clock_cond_init(&workers->standby_wake);
	clock_cond_init(&workers->gone);

	int err = open_epoll(workers);

	if (!err)
		err = thread_start(&workers->standby, "fuse-watchdog", stand_by, workers);
	if (err) {
		workers_free(workers);
		return err;
	}
	summon(workers);
	*out = workers;
	return 0;
}

void workers_stop(struct workers *workers)
{
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	if (eventfd_write(workers->stop_event, 1))
		abort(); /* only a full counter can refuse */
	pthread_cond_broadcast(&workers->summons);
	pthread_cond_signal(&workers->standby_wake);
	while (workers->count)
		clock_cond_wait(&workers->gone, &workers->lock, 0);
	pthread_mutex_unlock(&workers->lock);
	if (workers->has_retiree)
		pthread_join(workers->retiree, NULL);
	pthread_join(workers->standby, NULL);
	workers_free(workers);
}
