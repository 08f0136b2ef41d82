/* The engine's lock, and waiting with it. */
#include "cache/core/core.h"

/* A thousand callers may wait for the remote, so each looks up less often than CANCEL_POLL. */
#define REMOTE_POLL (200 * MILLISECOND)

_Thread_local const struct engine *locked_engine;

bool engine_try_lock(struct engine *engine)
{
	assert_rule(L1, !locked_engine);
	if (engine->lock_timer)
		lock_timer_prepare(__func__);
	if (pthread_mutex_trylock(&engine->lock))
		return false;
	note_locked(engine);
	return true;
}

void engine_pause_in(struct engine *engine, const char *function)
{
	engine_unlock_in(engine, function);
	/* A mutex is not fair: without the sleep, this thread would win it straight back. */
	nanosleep(&(struct timespec){.tv_nsec = 20 * MICROSECOND}, NULL);
	engine_lock_in(engine, function);
}

void engine_wait_until(struct engine *engine, pthread_cond_t *condition, int64_t deadline)
{
	assert_locked(engine);
	assert_rule(L3, !engine->waits_forbidden);
	/*
	 * Applying the pending changes may bring about what the caller waits for. Its signal would
	 * be missed, so the caller looks at its condition again before it sleeps.
	 */
	if (engine->changes_pending) {
		engine->hooks->apply_changes(engine);
		return;
	}
	if (engine->lock_timer)
		lock_timer_stop(engine->lock_timer, __func__);
	clock_cond_wait(condition, &engine->lock, deadline);
	if (engine->lock_timer)
		lock_timer_start(engine->lock_timer);
}

void caller_blocks(const struct caller *caller)
{
	if (caller && caller->will_block)
		caller->will_block(caller->cancel.context);
}

int64_t caller_waiting_since(const struct caller *caller, int64_t progress_at)
{
	return clock_later(caller->began ? caller->began : clock_now(), progress_at);
}

struct caller caller_begun(const struct caller *caller)
{
	struct caller begun = *caller;

	begun.began = caller_waiting_since(caller, 0);
	return begun;
}

int caller_postpone(const struct caller *caller)
{
	int64_t deadline = caller->cancel.deadline;

	return deadline && clock_now() >= deadline ? -ETIMEDOUT : -EINPROGRESS;
}

struct caller caller_until(const struct caller *caller, int64_t deadline)
{
	struct caller bounded = *caller;

	if (!bounded.cancel.deadline || deadline < bounded.cancel.deadline)
		bounded.cancel.deadline = deadline;
	return bounded;
}

int caller_check(struct engine *engine, const struct caller *caller)
{
	if (!caller->cancel.gone || caller->cancel.gone == engine->background.cancel.gone)
		return cancel_check(&caller->cancel);
	engine_unlock(engine);
	int err = cancel_check(&caller->cancel);

	engine_lock(engine);
	return err;
}

static int wait_and_check(struct engine *engine, pthread_cond_t *condition,
                          const struct caller *caller, int64_t until)
{
	caller_blocks(caller);
	engine_wait_until(engine, condition, until);
	return caller ? caller_check(engine, caller) : 0;
}

int engine_wait(struct engine *engine, pthread_cond_t *condition, const struct caller *caller)
{
	return wait_and_check(engine, condition, caller, caller ? clock_now() + CANCEL_POLL : 0);
}

int engine_wait_for_remote(struct engine *engine, pthread_cond_t *condition,
                           const struct caller *caller, int64_t deadline)
{
	int64_t now = clock_now(), until = caller_until(caller, deadline).cancel.deadline;

	if (now >= until)
		return now >= deadline ? -ETIME : -ETIMEDOUT;
	if (caller->no_remote_wait)
		return -EINPROGRESS;
	return wait_and_check(engine, condition, caller, clock_earlier(until, now + REMOTE_POLL));
}
