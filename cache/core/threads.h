/*
 * The engine's own threads. A pool runs jobs from a queue, on as many threads as it needs. A timer
 * is one thread with one duty, which runs when it is due or is woken. Both are named by number, so
 * that a low module can wake a higher one's thread without including that module.
 */
#pragma once

#include "cache/core/core.h"

/* Threads stop in this order, timers first, since each may still need those after it. */
enum timer_id {
	TIMER_RESUME,
	TIMER_SIMULATE,
	TIMER_FILTER,
	TIMER_STREAM,
	TIMER_NEWS,
	TIMER_SWEEP,
	TIMER_COPIES,
	TIMER_ANNOUNCE,
	TIMER_INDEX,
	TIMER_ARRIVALS,
	TIMER_IN_USE,
	TIMER_RENAMES,
	TIMER_DRAIN,
	TIMER_MAINTENANCE,
	TIMER_REMOTE_SIZE,
	TIMER_QUOTAS,
	TIMER_DISPATCH,
	TIMER_WRITE_BACK,
	TIMER_RECLAIM_DISK,
	TIMER_RECLAIM_MEMORY,
	TIMER_ALLOWANCE,
	TIMER_HEALTH,
	TIMER_COUNT
};
enum pool_id {
	POOL_UPLOAD,
	POOL_ATTRIBUTES,
	POOL_DOWNLOAD,
	POOL_PEER,
	POOL_DISK,
	POOL_DROP,
	POOL_COMMIT,
	POOL_COUNT
};

/* One thread of a pool. */
struct worker {
	struct engine *engine;
	struct pool *pool;
	pthread_t thread;
};

/* A piece of work, embedded in a struct of its owner's. */
struct job {
	struct list link;
	void (*run)(struct worker *worker, struct job *job); /* entered and left locked */
};

/* Starts one thread. More follow as jobs queue up, to at most `limit`. */
MUST_CHECK int pool_start(struct engine *engine, enum pool_id id, const char *name, unsigned limit);
bool pool_is_started(const struct engine *engine, enum pool_id id);
/* An urgent job runs before every job that is not. */
void pool_add(struct engine *engine, enum pool_id id, struct job *job, bool urgent);
/* Takes back a job that no worker has begun. */
void pool_remove(struct engine *engine, enum pool_id id, struct job *job);
/* Between these two the pool does not stop, since work that is under way will add a job. */
void pool_hold(struct engine *engine, enum pool_id id);
void pool_release(struct engine *engine, enum pool_id id);
/* `run` is called locked, at once and whenever it is due. It returns when that is next, or 0. */
MUST_CHECK int timer_start(struct engine *engine, enum timer_id id, const char *name,
                           int64_t (*run)(struct engine *engine));
/* Makes the timer run within `delay`. Does nothing before it is started. */
void timer_wake(struct engine *engine, enum timer_id id, int64_t delay);
/* Undoes the calls of timer_wake() since the timer's present run began. */
void timer_cancel(struct engine *engine, enum timer_id id);
/* Runs the jobs that are queued and ends every thread, once `halting` is set. Waits. */
void threads_stop(struct engine *engine);

/* For core_create(). NULL without memory. */
struct threads *threads_new(void);
