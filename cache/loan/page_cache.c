/* Which files the kernel keeps in its page cache, and for how long. page_cache.h has the rules. */
#include "cache/loan/page_cache.h"

#include "cache/loan/private.h"
#include "cache/traffic/traffic.h"

/* A file is hot for this long after it was read from end to end. */
#define HOT_FOR (2 * SECOND)
/* A copy that nobody uses for this long gives its memory back. */
#define KEPT_FOR (30 * SECOND)
/* The most copies that are ended in one hold of the lock (L5). */
#define END_BATCH 256

static bool has_copy(const struct node *node)
{
	return node->content.resident && node->content.resident->copy.charge;
}

/* The copy that was used least recently, or NULL. */
static struct resident_file *oldest_copy(const struct loans *loans)
{
	return list_empty(&loans->copies)
	               ? NULL
	               : CONTAINER_OF(loans->copies.next, struct resident_file, copy.link);
}

/* The most that all copies may take (PC3). */
static uint64_t copies_share(const struct engine *engine)
{
	return unpinned_memory(engine) / 4;
}

static void note_use(struct engine *engine, struct kernel_copy *copy)
{
	copy->used_at = clock_now();
	list_remove(&copy->link);
	list_append(&engine->loans->copies, &copy->link);
}

/* Keeps PC4. */
static void drop_if_unused(struct engine *engine, struct node *node)
{
	if (!node->in_page_cache || has_copy(node) || node->daemon_routes)
		return;
	node->in_page_cache = false;
	if (engine->watcher.drop_pages)
		engine->watcher.drop_pages(engine->watcher.context, node->row.ino);
}

void page_cache_end_copy(struct engine *engine, struct resident_file *resident)
{
	struct kernel_copy *copy = &resident->copy;

	assert_locked(engine);
	if (!copy->charge)
		return;
	engine->memory_budget.used -= copy->charge;
	engine->loans->copied -= copy->charge;
	pthread_cond_broadcast(&engine->space_changed);
	list_remove(&copy->link);
	*copy = (struct kernel_copy){0};
	drop_if_unused(engine, resident->node);
}

/*
 * Whether that many more bytes keep PC3, after ending copies that have cooled. Hot ones stay, since
 * files that took turns would each be copied again and again.
 */
static bool make_room(struct engine *engine, uint64_t bytes)
{
	const struct loans *loans = engine->loans;
	uint64_t share = copies_share(engine);

	for (unsigned i = 0; i < END_BATCH && bytes <= share && loans->copied + bytes > share;
	     i++) {
		struct resident_file *oldest = oldest_copy(loans);

		if (oldest->node->cached_handles)
			note_use(engine, &oldest->copy);
		else if (clock_now() - oldest->copy.used_at >= HOT_FOR)
			page_cache_end_copy(engine, oldest);
		else
			break;
	}
	return loans->copied + bytes <= share && !engine->memory_budget.wanted &&
	       budget_fits(&engine->memory_budget, bytes);
}

static void copy_if_hot(struct engine *engine, struct node *node)
{
	struct resident_file *resident = node->content.resident;
	uint64_t charge = memory_share(engine, node->row.size);

	if (!resident || !resident->copy.read_whole_at ||
	    clock_now() - resident->copy.read_whole_at >= HOT_FOR || !node_is_lendable(node) ||
	    !make_room(engine, charge))
		return;
	resident->copy.charge = charge;
	resident->copy.revision = node->content.revision;
	engine->loans->copied += charge;
	engine->memory_budget.used += charge;
	/* The timer restores the budget's headroom, and later ends the copy. */
	timer_wake(engine, TIMER_RECLAIM_MEMORY,
	           budget_fits(&engine->memory_budget, memory_headroom(engine)) ? KEPT_FOR : 0);
}

void page_cache_add_handle(struct handle *handle)
{
	handle->cached = true;
	handle->node->cached_handles++;
	handle->node->in_page_cache = true;
}

void page_cache_remove_handle(struct handle *handle)
{
	struct node *node = handle->node;

	node->cached_handles -= handle->cached;
	if (handle->cached && has_copy(node))
		note_use(handle->engine, &node->content.resident->copy);
	drop_if_unused(handle->engine, node);
}

enum caching engine_choose_caching(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	enum caching caching = CACHING_NONE;

	engine_lock(engine);
	struct resident_file *resident = node->content.resident;

	assert_rule(B5, handle->routed && handle->route == ROUTE_DAEMON);
	if (has_copy(node) && (node->writers || resident->copy.revision != node->content.revision))
		page_cache_end_copy(engine, resident);
	if (!has_copy(node))
		copy_if_hot(engine, node);
	if (has_copy(node) || (handle->writable && node->cached_handles)) {
		page_cache_add_handle(handle);
		caching = CACHING_AFRESH;
	}
	if (has_copy(node)) {
		note_use(engine, &resident->copy);
		handle->emptied_revision = node->content.revision;
		if (resident->copy.emptied)
			caching = CACHING_KEEP;
	}
	if (caching == CACHING_KEEP) {
		handle->emptied_revision = 0;
		handle->counted_whole = true;
		engine->counters.page_cache_opens++;
		traffic_count_read(engine, node, node->row.size);
	}
	engine_unlock(engine);
	return caching;
}

int64_t page_cache_expire(struct engine *engine, bool all)
{
	struct resident_file *oldest;

	for (unsigned i = 1; (oldest = oldest_copy(engine->loans)) && !engine->halting; i++) {
		int64_t due = oldest->copy.used_at + KEPT_FOR;
		/* The share shrinks when files are pinned, and when the budget is lowered. */
		bool must_end = all || engine->loans->copied > copies_share(engine);

		if (!must_end && due > clock_now())
			return due;
		if (!must_end && oldest->node->cached_handles)
			note_use(engine, &oldest->copy);
		else
			page_cache_end_copy(engine, oldest);
		if (i % END_BATCH == 0)
			engine_pause(engine);
	}
	return 0;
}

uint64_t page_cache_bytes(const struct engine *engine)
{
	return engine->loans->copied;
}
