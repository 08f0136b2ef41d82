/* The memory budget: its limit, waiting for room in it, and when to say that there will be none. */
#include "cache/space/private.h"

#include "cache/core/health.h"

/* How long a refusal by the tmpfs holds the limit down. */
#define CEILING_LIFETIME SECOND
/* How long a caller keeps trying a tmpfs that refuses it. */
#define FULL_TMPFS_TIMEOUT (10 * SECOND)
/* How long a caller waits while eviction can free nothing. */
#define STUCK_TIMEOUT (2 * SECOND)

/*
 * The limit is --memory, less what the leftovers hold. Other programs may use the tmpfs too, so it
 * is also no more than the tmpfs can really give. Waits.
 */
void memory_measure(struct engine *engine)
{
	struct budget *budget = &engine->memory_budget;
	int64_t now = clock_now();
	uint64_t available;

	assert_locked(engine);
	if (now - budget->measured_at <= MEASURE_EVERY)
		return;
	uint64_t used = budget->used;

	budget->measured_at = now;
	engine_unlock(engine);
	int err = memory_available(engine->memory, &available);

	engine_lock(engine);
	uint64_t limit = max_u64(excess(budget->size, leftovers_bytes(engine)), ENGINE_MIN_MEMORY);

	/* Bytes that came or went meanwhile count twice rather than not at all. */
	if (!err)
		limit = min_u64(limit, max_u64(used, budget->used) + available);
	if (now < engine->space->memory_ceiling_until)
		limit = min_u64(limit, engine->space->memory_ceiling);
	if (limit > budget->limit)
		pthread_cond_broadcast(&engine->space_changed);
	if (limit < budget->limit)
		timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	budget->limit = limit;
}

bool memory_is_limited_by_tmpfs(const struct engine *engine)
{
	return engine->memory_budget.limit + leftovers_bytes(engine) < engine->memory_budget.size;
}

bool memory_has_room(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	assert_locked(engine);
	return budget_fits(&engine->memory_budget, bytes) &&
	       (node->content.resident || memory_usage(engine)->files < engine->memory_file_limit);
}

static int refuse(struct engine *engine, const struct node *node)
{
	engine->counters.space_refusals++;
	if (memory_is_limited_by_tmpfs(engine))
		log_warn("no memory for %s: the tmpfs under %s is full; free some of it",
		         node_display_path(node).text, memory_facts(engine->memory)->path);
	else
		log_warn("no memory for %s: the rest is open, mapped or has no room on disk; "
		         "raise --memory or --disk-size, or use --passthrough off",
		         node_display_path(node).text);
	return -ENOSPC;
}

/* A wait for memory that only downloads hold is a wait for the remote (L4). */
static int check_downloads(struct engine *engine, const struct caller *caller,
                           const struct node *node)
{
	if (!engine->space->memory_awaits_downloads || !engine->downloading)
		return 0;
	if (clock_now() >=
	    caller_waiting_since(caller, engine->downloads.flowed_at) + REMOTE_TIMEOUT)
		return refuse(engine, node);
	return caller->no_remote_wait ? -EINPROGRESS : 0;
}

int memory_await_room(struct engine *engine, const struct caller *caller, const struct node *node,
                      uint64_t bytes)
{
	const struct caller begun = caller_begun(caller);
	int64_t began = clock_now();
	int err = 0;

	assert_locked(engine);
	engine->counters.space_waits++;
	engine->memory_budget.wanted += bytes;
	while (!err && !memory_has_room(engine, node, bytes)) {
		int64_t stuck = engine->space->memory_stuck_since;

		/* Eviction goes on once a drive has answered, or has been given up. */
		if (drives_are_slow(engine) ||
		    (node->class != CLASS_CACHE && drives_may_thaw(engine)))
			began = clock_now();
		if (stuck && clock_now() - (stuck > began ? stuck : began) > STUCK_TIMEOUT) {
			err = refuse(engine, node);
			break;
		}
		timer_wake(engine, TIMER_RECLAIM_MEMORY, stuck ? 5 * MILLISECOND : 0);
		err = engine_wait(engine, &engine->space_changed, caller);
		if (!err && !memory_has_room(engine, node, bytes))
			err = check_downloads(engine, &begun, node);
		memory_measure(engine);
	}
	engine->memory_budget.wanted -= bytes;
	return err;
}

int memory_await_eviction(struct engine *engine, const struct caller *caller,
                          const struct node *node, uint64_t bytes, int64_t *since)
{
	int64_t now = clock_now();

	assert_locked(engine);
	*since = *since ? *since : now;
	/* statfs() shows neither a quota nor what writes under way are about to take. */
	engine->space->memory_ceiling = engine->memory_budget.used;
	engine->space->memory_ceiling_until = now + CEILING_LIFETIME;
	engine->memory_budget.measured_at = 0;
	memory_measure(engine);
	return now - *since > FULL_TMPFS_TIMEOUT ? refuse(engine, node)
	                                         : memory_await_room(engine, caller, node, bytes);
}
