/* Waiting for room in the local tiers, and when to say that there will be none. */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/upload/upload.h"
#include "util/units.h"

/* Left free on the filesystem, for the catalog and the filesystem's own bookkeeping. */
#define DISK_MARGIN (4 * MIB)
#define MEASURE_EVERY (10 * MILLISECOND)
/* How long a refusal by the tmpfs holds the budget down, and how long refusals are tried again. */
#define CEILING_LIFETIME SECOND
#define FULL_TMPFS_TIMEOUT (10 * SECOND)
#define MEMORY_TIMEOUT (2 * SECOND)
#define UPLOAD_TIMEOUT (10 * SECOND)
/* For files that could be dropped if they were not being read or saved this moment. */
#define BUSY_TIMEOUT SECOND

/*
 * The limit is --memory, less what the last run's leftovers hold. Other programs may use the tmpfs
 * too, so it is also no more than the tmpfs can really give.
 */
void memory_measure(struct engine *engine)
{
	struct budget *budget = &engine->memory_budget;
	int64_t now = clock_now();
	uint64_t available;

	if (now - engine->memory_budget.measured_at <= MEASURE_EVERY)
		return;
	uint64_t limit = max_u64(excess(engine->memory_budget.size, leftovers_bytes(engine)),
	                         ENGINE_MIN_MEMORY);

	engine->memory_budget.measured_at = now;
	if (!memory_available(engine->memory, &available))
		limit = min_u64(limit, budget->used + available);
	if (now < engine->space->memory_ceiling_until)
		limit = min_u64(limit, engine->space->memory_ceiling);
	if (limit > budget->limit)
		pthread_cond_broadcast(&engine->space_changed);
	if (limit < budget->limit)
		timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	budget->limit = limit;
}

bool memory_has_room(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	return budget_fits(&engine->memory_budget, bytes) &&
	       (node->content.resident || memory_usage(engine)->files < engine->memory_file_limit);
}

/* Other programs use the filesystem too, so the limit follows what it can really give. */
bool disk_has_room(struct engine *engine, uint64_t bytes)
{
	struct budget *budget = &engine->disk_budget;
	int64_t now = clock_now();
	uint64_t available;

	if (now - engine->disk_budget.measured_at > MEASURE_EVERY &&
	    !disk_available(engine->disk, &available)) {
		engine->disk_budget.measured_at = now;
		budget->limit = min_u64(
		        engine->disk_budget.size,
		        excess(excess(budget->used, engine->unwritten) + available, DISK_MARGIN));
	}
	if (stored_totals(engine)->droppable_bytes &&
	    !budget_fits(budget, bytes + budget->limit / 32))
		timer_wake(engine, TIMER_RECLAIM_DISK, MILLISECOND);
	return budget_fits(budget, bytes);
}

static int refuse_memory(struct engine *engine, const struct node *node)
{
	engine->counters.space_refusals++;
	if (engine->memory_budget.limit + leftovers_bytes(engine) < engine->memory_budget.size)
		log_warn("no memory for %s: the tmpfs under %s is full; free some of it",
		         node_display_path(node).text, memory_facts(engine->memory)->path);
	else
		log_warn("no memory for %s: the rest is open, mapped or has no room on disk; "
		         "raise --memory or --disk-size, or use --passthrough off",
		         node_display_path(node).text);
	return -ENOSPC;
}

int memory_await_room(struct engine *engine, const struct caller *caller, const struct node *node,
                      uint64_t bytes)
{
	int64_t began = clock_now();
	int err = 0;

	engine->counters.space_waits++;
	engine->memory_budget.wanted += bytes;
	while (!err && !memory_has_room(engine, node, bytes)) {
		int64_t stuck = engine->space->memory_stuck_since;

		if (stuck && clock_now() - (stuck > began ? stuck : began) > MEMORY_TIMEOUT) {
			err = refuse_memory(engine, node);
			break;
		}
		timer_wake(engine, TIMER_RECLAIM_MEMORY, stuck ? 5 * MILLISECOND : 0);
		err = engine_wait(engine, &engine->space_changed, caller);
		memory_measure(engine);
	}
	engine->memory_budget.wanted -= bytes;
	return err;
}

int memory_await_eviction(struct engine *engine, const struct caller *caller,
                          const struct node *node, uint64_t bytes, int64_t *since)
{
	int64_t now = clock_now();

	*since = *since ? *since : now;
	/* statfs() shows neither a quota nor what writes under way are about to take. */
	engine->space->memory_ceiling = engine->memory_budget.used;
	engine->space->memory_ceiling_until = now + CEILING_LIFETIME;
	engine->memory_budget.measured_at = 0;
	memory_measure(engine);
	return now - *since > FULL_TMPFS_TIMEOUT ? refuse_memory(engine, node)
	                                         : memory_await_room(engine, caller, node, bytes);
}

/* A file that was overwritten holds its old slots until its next checkpoint. */
static struct node *find_superseded(struct engine *engine)
{
	list_each (link, &node_lists(engine)->unsaved) {
		struct node *node = CONTAINER_OF(link, struct node, unsaved_link);
		const struct content *content = &node->content;
		uint32_t current = 0;

		for (uint32_t i = 0; i < content->page_count; i++)
			current +=
			        content->pages[i]->slot && !(content->pages[i]->flags & PAGE_DIRTY);
		if (content->live_slots > current)
			return node;
	}
	return NULL;
}

static int free_superseded(struct engine *engine, const struct caller *caller, uint64_t bytes)
{
	int err = -ENOSPC;

	for (uint64_t left = node_lists(engine)->unsaved_count; left && err == -ENOSPC; left--) {
		struct node *node = find_superseded(engine);

		if (!node)
			break;
		node_hold(node);
		err = write_back(engine, caller, &node, 1);
		node_release(node);
		if (!err)
			err = commit(engine);
		if (err)
			return err == -EINTR || err == -ETIMEDOUT ? err : -ENOSPC;
		err = disk_make_room(engine, bytes);
	}
	return err;
}

static void explain_refusal(struct engine *engine, const struct node *node)
{
	const struct node *dir = node->parent ? node->parent : root_node(engine);

	engine->counters.space_refusals++;
	if (engine->disk_budget.limit < engine->disk_budget.size)
		log_warn("no space for %s: the filesystem under the disk folder is full; free some",
		         node_display_path(node).text);
	else
		log_warn("no space for %s: "
		         "the disk tier's %s are taken by files that have no other copy; "
		         "raise --disk-size, or if they may be dropped, "
		         "run `tierctl set DIR class=cache` on their directory, such as %s",
		         node_display_path(node).text, units_size(engine->disk_budget.size).text,
		         node_display_path(dir).text);
}

/* A checkpoint that needs room must not wait for itself. */
static int await_disk(struct engine *engine, const struct caller *caller, const struct node *node,
                      uint64_t bytes, bool in_write_back)
{
	uint64_t progress = engine->hooks->uploads_progress(engine);
	int64_t began = clock_now(), progress_at = began;

	engine->counters.space_waits++;
	caller_blocks(caller);
	for (;;) {
		int err = disk_make_room(engine, bytes);

		if (err == -ENOSPC && !in_write_back)
			err = free_superseded(engine, caller, bytes);
		if (err == -ENOSPC)
			err = commit(engine) ? -ENOSPC : -EAGAIN;
		if (disk_has_room(engine, bytes))
			return 0;
		if (err != -EAGAIN && err != -ENOSPC)
			return err;
		if (progress != engine->hooks->uploads_progress(engine)) {
			progress = engine->hooks->uploads_progress(engine);
			progress_at = clock_now();
		}
		bool uploads_help = stored_totals(engine)->backlog_bytes >
		                            (node->row.since ? node->row.size : 0) &&
		                    node->class != CLASS_CACHE && !engine->read_only;
		bool saves_help = engine->space->write_backs > in_write_back;
		bool time_helps =
		        (engine->space->saving || stored_totals(engine)->droppable_bytes) &&
		        clock_now() - began < BUSY_TIMEOUT;
		bool grace_helps = !list_empty(&node_lists(engine)->in_grace) &&
		                   clock_now() - began < 2 * GRACE_PERIOD;

		if (err == -ENOSPC || !(uploads_help || saves_help || time_helps || grace_helps) ||
		    clock_now() - progress_at > UPLOAD_TIMEOUT) {
			/* The last upload may have ended while the catalog was being written. */
			if (!disk_make_room(engine, bytes))
				return 0;
			explain_refusal(engine, node);
			return -ENOSPC;
		}
		engine->hooks->uploads_expedite(engine, clock_now() - 100 * MILLISECOND);
		err = engine_wait(engine, &engine->space_changed, caller);
		if (err)
			return err;
	}
}

int disk_await_room(struct engine *engine, const struct caller *caller, const struct node *node,
                    uint64_t bytes)
{
	return await_disk(engine, caller, node, bytes, false);
}

int disk_await_room_in_write_back(struct engine *engine, const struct caller *caller,
                                  const struct node *node, uint64_t bytes)
{
	return await_disk(engine, caller, node, bytes, true);
}

int disk_budget_start(struct engine *engine, const struct engine_config *config)
{
	uint64_t available = 0;
	int err = disk_available(engine->disk, &available);
	double share = (config->disk_percent > 0 ? config->disk_percent : 80) / 100;

	engine->disk_budget.used = stored_totals(engine)->disk_bytes;
	engine->disk_budget.size =
	        config->disk_size ? config->disk_size
	                          : max_u64((uint64_t)((double)(available +
	                                                        stored_totals(engine)->disk_bytes) *
	                                               share),
	                                    ENGINE_MIN_DISK);
	engine->disk_budget.limit = engine->disk_budget.size;
	engine->space->untracked_end = stored_totals(engine)->droppable_bytes ? INT64_MAX : 0;
	return err;
}
