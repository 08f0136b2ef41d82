/* The engine's own threads: pools that run jobs, and timers that each have one duty. */
#include "cache/core/threads.h"

#include "util/thread.h"

/* A queue of jobs, and the threads that run them, which are started as they are needed. */
struct pool {
	const char *name;
	struct list urgent, later;
	pthread_cond_t work;
	struct worker *workers;
	unsigned limit, started, idle, queued, holds;
	bool growing, closing;
};

/* A thread that calls one function whenever that is due. */
struct timer {
	struct engine *engine;
	int64_t (*run)(struct engine *engine); /* locked; returns when to run next, or 0 */
	pthread_t thread;
	pthread_cond_t wake;
	int64_t due;
	bool started;
};

struct threads {
	struct pool pools[POOL_COUNT];
	struct timer timers[TIMER_COUNT];
};

struct threads *threads_new(void)
{
	return calloc(1, sizeof(struct threads));
}

static void *work(void *argument);

/* Counts a new worker as idle. Its thread is yet to be started. */
static struct worker *enlist(struct engine *engine, struct pool *pool)
{
	struct worker *worker = &pool->workers[pool->started++];

	*worker = (struct worker){.engine = engine, .pool = pool};
	pool->idle++;
	return worker;
}

/* Takes the count back if the thread could not be started. */
static int note_start(struct pool *pool, int err)
{
	pool->started -= err != 0;
	pool->idle -= err != 0;
	return err;
}

/* The last idle worker starts another before it takes a job, so that one is always ready. */
static bool needs_worker(const struct pool *pool)
{
	return pool->queued && pool->idle == 1 && pool->started < pool->limit && !pool->closing;
}

/* Waits. */
static int add_worker(struct engine *engine, struct pool *pool)
{
	assert(!pool->growing);
	struct worker *worker = enlist(engine, pool);

	pool->growing = true;
	engine_unlock(engine);
	int err = thread_start(&worker->thread, pool->name, work, worker);

	engine_lock(engine);
	pool->growing = false;
	if (note_start(pool, err))
		log_warn("cannot start another %s thread: %s", pool->name, strerror(-err));
	return err;
}

static void *work(void *argument)
{
	struct worker *worker = argument;
	struct engine *engine = worker->engine;
	struct pool *pool = worker->pool;

	engine_lock(engine);
	while (pool->queued || pool->holds || !pool->closing) {
		while (needs_worker(pool) && !add_worker(engine, pool))
			continue;
		struct list *link =
		        list_shift(list_empty(&pool->urgent) ? &pool->later : &pool->urgent);

		if (link) {
			struct job *job = CONTAINER_OF(link, struct job, link);

			pool->queued--;
			pool->idle--;
			job->run(worker, job);
			pool->idle++;
		} else if (pool->holds || !pool->closing) {
			engine_wait_until(engine, &pool->work, 0);
		}
	}
	engine_unlock(engine);
	return NULL;
}

int pool_start(struct engine *engine, enum pool_id id, const char *name, unsigned limit)
{
	struct pool *pool = &engine->threads->pools[id];

	engine->threads_running = true;
	*pool = (struct pool){.name = name, .limit = limit};
	pool->workers = calloc(limit, sizeof(*pool->workers));
	if (!pool->workers)
		return -ENOMEM;
	list_init(&pool->urgent);
	list_init(&pool->later);
	thread_cond_init(&pool->work);
	struct worker *first = enlist(engine, pool);

	return note_start(pool, thread_start(&first->thread, name, work, first));
}

bool pool_is_started(const struct engine *engine, enum pool_id id)
{
	return engine->threads->pools[id].workers != NULL;
}

void pool_add(struct engine *engine, enum pool_id id, struct job *job, bool urgent)
{
	struct pool *pool = &engine->threads->pools[id];

	assert_locked(engine);
	list_append(urgent ? &pool->urgent : &pool->later, &job->link);
	pool->queued++;
	pthread_cond_signal(&pool->work);
}

void pool_remove(struct engine *engine, enum pool_id id, struct job *job)
{
	assert_locked(engine);
	list_remove(&job->link);
	engine->threads->pools[id].queued--;
}

void pool_hold(struct engine *engine, enum pool_id id)
{
	engine->threads->pools[id].holds++;
}

void pool_release(struct engine *engine, enum pool_id id)
{
	struct pool *pool = &engine->threads->pools[id];

	if (!--pool->holds && pool->closing)
		pthread_cond_broadcast(&pool->work);
}

/* Runs what is queued, and ends the threads. Waits. */
static void pool_stop(struct engine *engine, struct pool *pool)
{
	if (!pool->workers)
		return;
	pool->closing = true;
	pthread_cond_broadcast(&pool->work);
	while (pool->growing)
		engine_pause(engine);
	engine_unlock(engine);
	for (unsigned i = 0; i < pool->started; i++)
		pthread_join(pool->workers[i].thread, NULL);
	engine_lock(engine);
	pthread_cond_destroy(&pool->work);
	free(pool->workers);
	pool->workers = NULL;
}

static void *timer_main(void *argument)
{
	struct timer *timer = argument;
	struct engine *engine = timer->engine;

	engine_lock(engine);
	while (!engine->halting) {
		if (!timer->due || timer->due > clock_now()) {
			engine_wait_until(engine, &timer->wake, timer->due);
			continue;
		}
		timer->due = 0;
		int64_t next = timer->run(engine);

		if (next && (!timer->due || next < timer->due))
			timer->due = next;
	}
	engine_unlock(engine);
	return NULL;
}

int timer_start(struct engine *engine, enum timer_id id, const char *name,
                int64_t (*run)(struct engine *engine))
{
	struct timer *timer = &engine->threads->timers[id];

	*timer = (struct timer){.engine = engine, .run = run, .due = clock_now()};
	thread_cond_init(&timer->wake);
	int err = thread_start(&timer->thread, name, timer_main, timer);

	timer->started = !err;
	return err;
}

void timer_cancel(struct engine *engine, enum timer_id id)
{
	engine->threads->timers[id].due = 0;
}

void timer_wake(struct engine *engine, enum timer_id id, int64_t delay)
{
	struct timer *timer = &engine->threads->timers[id];
	int64_t due = clock_now() + delay;

	assert_locked(engine);
	if (timer->started && (!timer->due || due < timer->due)) {
		timer->due = due;
		pthread_cond_signal(&timer->wake);
	}
}

static void timer_stop(struct engine *engine, struct timer *timer)
{
	if (!timer->started)
		return;
	timer->started = false;
	pthread_cond_signal(&timer->wake);
	engine_unlock(engine);
	pthread_join(timer->thread, NULL);
	engine_lock(engine);
	pthread_cond_destroy(&timer->wake);
}

void threads_stop(struct engine *engine)
{
	assert(engine->halting);
	for (size_t id = 0; id < TIMER_COUNT; id++)
		timer_stop(engine, &engine->threads->timers[id]);
	for (size_t id = 0; id < POOL_COUNT; id++)
		pool_stop(engine, &engine->threads->pools[id]);
	engine->threads_running = false;
	if (!blocking_is_allowed())
		blocking_allow();
}
