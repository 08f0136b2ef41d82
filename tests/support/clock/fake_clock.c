#include "tests/support/clock/fake_clock.h"

#include "util/io.h"
#include "util/list.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define MAX_POLL_INTERVAL (16 * MILLISECOND)
#define IDLE_TIMEOUT SECOND
#define MAX_STEPS 1000

struct timed_wait {
	struct list link;
	pthread_cond_t *cond;
	uint64_t generation; /* of the clock when the wait began */
};

/* Until this is set, reading the clock takes no lock, which would hide races from TSan. */
static atomic_bool faked;

static pthread_mutex_t clock_lock = PTHREAD_MUTEX_INITIALIZER; /* guards the four below */
static int64_t lead;                                           /* while the clock runs */
static int64_t stopped_at;                                     /* 0 while the clock runs */
static uint64_t generation;
static struct list timed_waits = {&timed_waits, &timed_waits};

static int64_t read_real(clockid_t id)
{
	struct timespec now;

	clock_gettime(id, &now);
	return now.tv_sec * SECOND + now.tv_nsec;
}

/* A stopped clock still gains a nanosecond at each reading, so that events keep their order. */
static int64_t read_locked(void)
{
	return stopped_at ? ++stopped_at : read_real(CLOCK_MONOTONIC) + lead;
}

int64_t clock_now(void)
{
	int64_t now = read_real(CLOCK_MONOTONIC);

	if (!faked)
		return now;
	pthread_mutex_lock(&clock_lock);
	now = read_locked();
	pthread_mutex_unlock(&clock_lock);
	return now;
}

static int64_t wall_offset; /* set before `faked` is */

int64_t clock_wall(void)
{
	int64_t now = read_real(CLOCK_REALTIME);

	return faked ? clock_now() + wall_offset : now;
}

void clock_cond_wait(pthread_cond_t *cond, pthread_mutex_t *lock, int64_t deadline)
{
	struct timed_wait wait = {.cond = cond};

	if (!deadline) {
		pthread_cond_wait(cond, lock);
		return;
	}
	pthread_mutex_lock(&clock_lock);
	wait.generation = generation;
	list_append(&timed_waits, &wait.link);
	bool never_due = stopped_at && deadline > stopped_at;
	int64_t due = stopped_at || deadline < lead ? 0 : deadline - lead;

	pthread_mutex_unlock(&clock_lock);
	if (never_due)
		pthread_cond_wait(cond, lock);
	else
		pthread_cond_timedwait(cond, lock, &(struct timespec){due / SECOND, due % SECOND});
	pthread_mutex_lock(&clock_lock);
	list_remove(&wait.link);
	pthread_mutex_unlock(&clock_lock);
}

/* A forked child has none of the other threads, and one of those may have held the lock. */
static void use_real_time(void)
{
	faked = false;
}

static void begin_change(void)
{
	if (!faked) {
		wall_offset = read_real(CLOCK_REALTIME) - read_real(CLOCK_MONOTONIC);
		assert_ok(-pthread_atfork(NULL, NULL, use_real_time));
		faked = true;
	}
	pthread_mutex_lock(&clock_lock);
}

/*
 * Wakes every timed wait, so that its caller looks at the clock again. A thread may be on the list
 * a moment before it blocks, and would miss a single broadcast.
 */
static void end_change(void)
{
	generation++;
	for (bool stale = true; stale;) {
		stale = false;
		list_each (link, &timed_waits) {
			struct timed_wait *wait = CONTAINER_OF(link, struct timed_wait, link);

			if (wait->generation != generation) {
				pthread_cond_broadcast(wait->cond);
				stale = true;
			}
		}
		pthread_mutex_unlock(&clock_lock);
		if (stale) {
			let_pass(100 * MICROSECOND);
			pthread_mutex_lock(&clock_lock);
		}
	}
}

void fake_clock_stop(void)
{
	begin_change();
	stopped_at = read_locked();
	end_change();
}

void fake_clock_resume(void)
{
	begin_change();
	if (stopped_at)
		lead = stopped_at - read_real(CLOCK_MONOTONIC);
	stopped_at = 0;
	end_change();
}

void fake_clock_advance(int64_t duration)
{
	begin_change();
	if (stopped_at)
		stopped_at += duration;
	else
		lead += duration;
	end_change();
}

void fake_clock_run_for(int64_t duration)
{
	wait_for_idle_threads();
	for (int step = 0; step < 10; step++) {
		fake_clock_advance(duration / 10);
		wait_for_idle_threads();
	}
}

int64_t fake_clock_lead(void)
{
	return clock_now() - read_real(CLOCK_MONOTONIC);
}

/* Returns 1 for another thread that is runnable or in uninterruptible I/O. */
static int is_busy(void *context, int tasks, const char *id)
{
	char path[64], status[128] = "";

	(void)context;
	if (id[0] == '.' || strtol(id, NULL, 10) == gettid())
		return 0;
	text_format(path, sizeof(path), "%s/stat", id);
	int fd = openat(tasks, path, O_RDONLY | O_CLOEXEC);

	/* A thread that has ended meanwhile is not busy. */
	if (fd < 0)
		return 0;
	const char *name_end =
	        read(fd, status, sizeof(status) - 1) > 0 ? strrchr(status, ')') : NULL;

	close(fd);
	return name_end && (name_end[2] == 'R' || name_end[2] == 'D');
}

static bool threads_are_idle(void)
{
	int busy = io_each_entry(AT_FDCWD, "/proc/self/task", is_busy, NULL);

	assert_that(busy >= 0, "%s", strerror(-busy));
	return !busy && !threads_awaiting_io;
}

void wait_for_idle_threads(void)
{
	int64_t deadline = read_real(CLOCK_MONOTONIC) + IDLE_TIMEOUT;

	/* One pass can miss work that moves to a thread which the pass has already seen. */
	for (int pass = 0; pass < 2; pass++)
		wait_until(threads_are_idle() || read_real(CLOCK_MONOTONIC) > deadline);
}

void advance_one_step(int64_t step, unsigned taken, const char *what, const char *file, int line)
{
	if (taken == MAX_STEPS)
		check_failed(file, line, what,
		             strf(" not within %d steps of the clock", MAX_STEPS));
	wait_for_idle_threads();
	fake_clock_advance(step);
	/* The pause grows, which gives I/O that looks idle the time that a slow machine needs. */
	let_pass(MILLISECOND + taken * 50 * MICROSECOND);
}

struct waiter real_waiter_begin(int64_t limit)
{
	return (struct waiter){
	        .began = read_real(CLOCK_MONOTONIC), .limit = limit, .pause = MILLISECOND / 4};
}

void real_waiter_pause(struct waiter *waiter, const char *what, const char *file, int line)
{
	if (read_real(CLOCK_MONOTONIC) - waiter->began > waiter->limit)
		check_failed(file, line, what,
		             strf(" not within %.1f s", (double)waiter->limit / SECOND));
	let_pass(waiter->pause);
	if (waiter->pause < MAX_POLL_INTERVAL)
		waiter->pause *= 2;
}
