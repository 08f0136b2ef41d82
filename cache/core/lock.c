/* The engine's lock, and waiting with it. */
#include "cache/core/private.h"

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
