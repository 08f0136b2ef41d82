/* Waiting, and the engine's own threads. */
#include "cache/internal.h"

#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

_Thread_local const struct engine *locked_engine;

bool engine_try_lock(struct engine *engine)
{
	assert(!locked_engine);
	if (pthread_mutex_trylock(&engine->lock))
		return false;
	locked_engine = engine;
	return true;
}

void engine_wait_until(struct engine *engine, pthread_cond_t *condition, int64_t deadline)
{
	assert_locked(engine);
	assert(!engine->waits_forbidden);
	/* The pending changes may be what the caller waits for, so it has to look again first. */
	if (engine->changes_pending)
		engine->hooks->apply_changes(engine);
	else
		clock_cond_wait(condition, &engine->lock, deadline);
}

void caller_blocks(const struct caller *caller)
{
	if (caller && caller->will_block)
		caller->will_block(caller->cancel.context);
}

struct caller caller_until(const struct caller *caller, int64_t deadline)
{
	struct caller bounded = *caller;

	if (!bounded.cancel.deadline || deadline < bounded.cancel.deadline)
		bounded.cancel.deadline = deadline;
	return bounded;
}

int engine_wait(struct engine *engine, pthread_cond_t *condition, const struct caller *caller)
{
	caller_blocks(caller);
	engine_wait_until(engine, condition, caller ? clock_now() + CANCEL_POLL : 0);
	return caller ? cancel_check(&caller->cancel) : 0;
}

int node_wait(struct engine *engine, const struct node *node, const struct caller *caller)
{
	return engine_wait(engine, &engine->node_conditions[node->row.ino % NODE_CONDITIONS],
	                   caller);
}

void node_signal(struct engine *engine, const struct node *node)
{
	pthread_cond_broadcast(&engine->node_conditions[node->row.ino % NODE_CONDITIONS]);
}

/* Signals are the program's business, never these threads'. */
static int spawn(pthread_t *thread, const char *name, void *(*body)(void *), void *argument)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int err = -pthread_create(thread, NULL, body, argument);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!err)
		pthread_setname_np(*thread, name);
	return err;
}

static void *work(void *argument)
{
	struct worker *worker = argument;
	struct engine *engine = worker->engine;
	struct pool *pool = worker->pool;

	engine_lock(engine);
	while (pool->queued || !pool->closing) {
		struct list *link =
		        list_shift(list_empty(&pool->urgent) ? &pool->later : &pool->urgent);

		if (link) {
			struct job *job = CONTAINER_OF(link, struct job, link);

			pool->queued--;
			pool->idle--;
			job->run(worker, job);
			pool->idle++;
		} else {
			engine_wait_until(engine, &pool->work, 0);
		}
	}
	engine_unlock(engine);
	return NULL;
}

static void worker_free(struct worker *worker)
{
	disk_ring_close(worker->ring);
	free(worker->buffer);
}

static int pool_grow(struct engine *engine, struct pool *pool)
{
	struct worker *worker = &pool->workers[pool->started];
	int err = 0;

	*worker = (struct worker){.engine = engine, .pool = pool};
	if (pool->moves_pages) {
		worker->buffer = aligned_alloc(ENGINE_PAGE, ENGINE_PAGE);
		if (!worker->buffer)
			return -ENOMEM;
		/* One huge page is one segment for the device. Without, it is merely slower. */
		madvise(worker->buffer, ENGINE_PAGE, MADV_HUGEPAGE);
		if (engine->io_uring && (err = disk_ring_open(&worker->ring)))
			log_warn("a disk thread has no io_uring: %s", strerror(-err));
	}
	err = spawn(&worker->thread, pool->name, work, worker);
	if (err) {
		worker_free(worker);
		return err;
	}
	pool->started++;
	pool->idle++;
	return 0;
}

int pool_start(struct engine *engine, struct pool *pool, const char *name, unsigned limit,
               bool moves_pages)
{
	*pool = (struct pool){.name = name, .limit = limit, .moves_pages = moves_pages};
	pool->workers = calloc(limit, sizeof(*pool->workers));
	if (!pool->workers)
		return -ENOMEM;
	list_init(&pool->urgent);
	list_init(&pool->later);
	clock_cond_init(&pool->work);
	return pool_grow(engine, pool);
}

void pool_add(struct engine *engine, struct pool *pool, struct job *job, bool urgent)
{
	list_append(urgent ? &pool->urgent : &pool->later, &job->link);
	if (++pool->queued > pool->idle && pool->started < pool->limit && !pool->closing) {
		int err = pool_grow(engine, pool);

		if (err)
			log_warn("cannot start another %s thread: %s", pool->name, strerror(-err));
	}
	pthread_cond_signal(&pool->work);
}

void pool_stop(struct engine *engine, struct pool *pool)
{
	if (!pool->workers)
		return;
	pool->closing = true;
	pthread_cond_broadcast(&pool->work);
	engine_unlock(engine);
	for (unsigned i = 0; i < pool->started; i++) {
		pthread_join(pool->workers[i].thread, NULL);
		worker_free(&pool->workers[i]);
	}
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

int timer_start(struct engine *engine, struct timer *timer, const char *name,
                int64_t (*run)(struct engine *engine))
{
	*timer = (struct timer){.engine = engine, .run = run, .due = clock_now()};
	clock_cond_init(&timer->wake);
	int err = spawn(&timer->thread, name, timer_main, timer);

	timer->started = !err;
	return err;
}

void timer_wake(struct timer *timer, int64_t delay)
{
	int64_t due = clock_now() + delay;

	if (timer->started && (!timer->due || due < timer->due)) {
		timer->due = due;
		pthread_cond_signal(&timer->wake);
	}
}

void timer_stop(struct engine *engine, struct timer *timer)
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
