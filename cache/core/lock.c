/* The engine's lock, and waiting with it. */
#include "cache/core/core.h"

_Thread_local const struct engine *locked_engine;

bool engine_try_lock(struct engine *engine)
{
	assert_rule(L1, !locked_engine);
	if (pthread_mutex_trylock(&engine->lock))
		return false;
	note_locked(engine);
	return true;
}

void engine_wait_until(struct engine *engine, pthread_cond_t *condition, int64_t deadline)
{
	assert_locked(engine);
	assert_rule(L3, !engine->waits_forbidden);
	/*
	 * Applying the pending changes may bring about what the caller waits for. Its signal would
	 * be missed, so the caller looks at its condition again before it sleeps.
	 */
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
	if (!caller || caller->cancel.gone == engine->background.cancel.gone ||
	    !caller->cancel.gone)
		return caller ? cancel_check(&caller->cancel) : 0;
	/* Asking whether a client has gone takes system calls, and a thousand of them may wait. */
	engine_unlock(engine);
	int err = cancel_check(&caller->cancel);

	engine_lock(engine);
	return err;
}
