/* Making room on disk, and the janitor, who does that ahead of need and commits in batches. */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/policy/policy.h"

#define MAX_VICTIMS 1024

bool node_may_drop(const struct node *node)
{
	const struct content *content = &node->content;

	if (!node_is_droppable(node) || node->writers ||
	    node->state & (NODE_SENDING | NODE_WRITING_BACK | NODE_FROZEN | NODE_WARMING))
		return false;
	/* An open file stays readable. Only a large one is expected to need the remote for that. */
	if (is_synced(node) && node->row.size > ENGINE_WHOLE_FILE)
		return true;
	return !node->handles && !content->busy;
}

void node_drop(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;

	engine->counters.disk_evictions++;
	if (!is_synced(node)) {
		engine->counters.dropped_files++;
		node_remove(engine, node, true);
		return;
	}
	content->origin_limit = node->row.size;
	for (uint32_t i = 0; i < content->page_count; i++) {
		struct page *page = content->pages[i];

		if (!(page->flags & PAGE_LOADING))
			page_set_slot(engine, page, 0, 0);
		if (!(page->flags & PAGE_SAVING)) {
			page->flags &= ~PAGE_DIRTY;
			page_set_reserved(engine, page, 0);
		}
	}
	node_changed(engine, node, CHANGED_PAGES);
	policy_remove(engine->space->disk_policy, node->by_name.hash, node->row.ino);
}

/*
 * The policy knows the files that were used in this run, up to its size. The others are older, and
 * go first, in the order that the catalog keeps.
 */
static struct node *next_untracked(struct engine *engine)
{
	if (policy_overflowed(engine->space->disk_policy) && !engine->space->untracked_end) {
		engine->space->untracked = (struct position){0};
		engine->space->untracked_end = engine_time(engine);
	}
	for (int tries = 0; engine->space->untracked_end && tries < 64; tries++) {
		struct node *node;
		size_t count = 1;

		if (catalog_scan(engine->catalog, SCAN_DROPPABLE, QUEUE_NONE,
		                 engine->space->untracked, &engine->space->untracked, &count) ||
		    !count || engine->space->untracked.time > engine->space->untracked_end)
			engine->space->untracked_end = 0;
		else if (!node_get(engine, engine->space->untracked.ino, &node) &&
		         is_linked(node) &&
		         !policy_holds(engine->space->disk_policy, node->by_name.hash))
			return node;
	}
	return NULL;
}

static struct node *next_victim(struct engine *engine)
{
	for (;;) {
		struct node *node = next_untracked(engine);
		uint64_t ino = node ? 0 : policy_evict(engine->space->disk_policy);

		if (!node && !ino && !engine->space->untracked_end)
			return NULL;
		if (!node && (!ino || node_get(engine, ino, &node)))
			continue;
		/* A directory above may have changed its class a moment ago. */
		node_refresh(engine, node);
		/* A file that cannot go now is offered again when its users leave. */
		if (node_may_drop(node) && (node->content.live_slots || !is_synced(node)))
			return node;
	}
}

/* Returns whether anything was dropped. */
static bool drop_victims(struct engine *engine, uint64_t bytes)
{
	uint64_t freed = 0;
	size_t count = 0;

	for (struct node *node;
	     freed < bytes && count < MAX_VICTIMS && (node = next_victim(engine)); count++) {
		freed += content_disk_bytes(node);
		node_drop(engine, node);
	}
	return count > 0;
}

int disk_make_room(struct engine *engine, uint64_t bytes)
{
	const struct budget *budget = &engine->disk_budget;
	bool looked_again = false;

	while (!disk_has_room(engine, bytes)) {
		uint64_t slack = min_u64(budget->limit / 64, 64 * MIB);

		/* What is given up already comes first, so that no more is dropped than needed. */
		if (!disk_has_garbage(engine) &&
		    !drop_victims(engine, budget->used + bytes + slack - budget->limit)) {
			if (looked_again || !stored_totals(engine)->droppable_bytes)
				return -ENOSPC;
			looked_again = true;
			engine->space->untracked = (struct position){0};
			engine->space->untracked_end = INT64_MAX;
			continue;
		}
		if (disk_collect(engine) || engine->abandoned)
			return -ENOSPC;
	}
	return 0;
}

int64_t reclaim_disk(struct engine *engine)
{
	uint64_t headroom = min_u64(engine->disk_budget.limit / 32, GIB);
	int err = commit_is_due(engine) ? commit(engine) : commit_status(engine)->error;

	slots_free_dead(engine);
	nodes_trim(engine);
	if (err)
		return commit_status(engine)->committed_at + COMMIT_RETRY;
	bool cramped = stored_totals(engine)->droppable_bytes && disk_make_room(engine, headroom);

	/* Asking for room woke this thread again, which would find nothing new. */
	if (cramped)
		timer_cancel(engine, TIMER_RECLAIM_DISK);
	if (slots_are_dead(engine))
		return clock_now();
	return !commit_status(engine)->dirty_count ? 0 : clock_now() + 200 * MILLISECOND;
}
