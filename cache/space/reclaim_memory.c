/*
 * Making room in memory, ahead of need. A page is chosen (LEAVING), saved if the disk lacks it,
 * struck from the recorded version (V2), and only then punched out.
 */
#include "cache/space/private.h"

#include "cache/loan/loan.h"
#include "cache/node/commit.h"
#include "cache/policy/policy.h"

#define DROP_BATCH 256
#define MAX_FROM_ONE_FILE (64 * MIB)
/* While the budget is lowered, the tmpfs and the leftovers are looked at this often. */
#define REMEASURE_EVERY SECOND

static bool page_may_be_evicted(const struct page *page, bool spare_ahead)
{
	const struct resident_file *resident = page->node->content.resident;

	if ((page->flags & (PAGE_RESIDENT | PAGE_EVICTING | PAGE_DROPPING)) != PAGE_RESIDENT ||
	    page->pins || (spare_ahead && page->flags & PAGE_READ_AHEAD))
		return false;
	return !resident->loan.users && !resident->loan.mapped_writable &&
	       page_offset(page->index) >= resident->loan.lent;
}

static bool needs_save(const struct page *page)
{
	return !(page->flags & PAGE_SAVING) &&
	       (page->flags & PAGE_DIRTY || (!page->slot && page->length));
}

/* One pass over a file that the disk cannot hold must not push everything else off it. */
static bool deserves_disk(const struct engine *engine, const struct page *page)
{
	uint64_t size = page->node->row.size;

	return page->flags & PAGE_DIRTY || size <= ENGINE_WHOLE_FILE ||
	       size <= engine->disk_budget.limit / 2;
}

static uint64_t missing_reservation(const struct page *page)
{
	return needs_save(page) ? page_unreserved(page) : 0;
}

/* Returns false if the page is dirty and cannot be saved. */
static bool evict_page(struct engine *engine, struct page *page)
{
	uint64_t missing = missing_reservation(page);
	/* Spare room is for what deserves it: the janitor would evict to get it back. */
	uint64_t margin = deserves_disk(engine, page) ? 0 : engine->disk_budget.limit / 8;

	if (needs_save(page) && clock_now() >= engine->space->disk_trouble_until &&
	    disk_has_room(engine, missing + margin)) {
		page_set_reserved(engine, page, page->reserved + (uint32_t)missing);
		page_start_save(engine, page, true);
	} else if (page->flags & PAGE_DIRTY && !(page->flags & PAGE_SAVING)) {
		return false;
	}
	page_set_evicting(engine, page, true);
	return true;
}

static uint64_t evict_pages(struct engine *engine, struct node *node, uint64_t bytes,
                            bool spare_ahead)
{
	struct content *content = &node->content;
	uint64_t evicted = 0;
	bool may_wait = true;

	node_hold(node);
	for (uint32_t left = content->page_count; left && evicted < bytes; left--) {
		struct resident_file *resident = content->resident;

		if (!resident || !content->page_count || node->state & NODE_FROZEN)
			break;
		struct page *page =
		        content->pages[page_seek(node, resident->cursor) % content->page_count];
		uint64_t missing =
		        page_may_be_evicted(page, spare_ahead) ? missing_reservation(page) : 0;

		if (missing && may_wait && deserves_disk(engine, page) &&
		    !disk_has_room(engine, missing)) {
			may_wait = !disk_make_room(engine, missing);
			left++;
			continue;
		}
		resident->cursor = page->index + 1;
		if (!page_may_be_evicted(page, spare_ahead))
			continue;
		if (evict_page(engine, page)) {
			evicted += page->charge;
		} else if (node_may_drop(node) && !is_synced(node)) {
			evicted += resident->bytes;
			node_drop(engine, node);
		}
	}
	node_release(node);
	return evicted;
}

uint64_t node_evict_pages(struct engine *engine, struct node *node, uint64_t bytes)
{
	uint64_t evicted = evict_pages(engine, node, bytes, false);

	timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	return evicted;
}

/* Goes round a list of memory files until one gives something. */
static uint64_t evict_from_list(struct engine *engine, bool large, uint64_t bytes, bool desperate)
{
	const struct list *head =
	        large ? &memory_usage(engine)->large : &memory_usage(engine)->resident;
	size_t count = large ? 0 : memory_usage(engine)->files;
	uint64_t evicted = 0;

	for (const struct list *link = head->next; large && link != head; link = link->next)
		count++;
	for (; count && !evicted && !list_empty(head); count--) {
		struct node *node = resident_file_next(engine, large)->node;

		/* Pins give way only if pinned files have outgrown the share that was checked. */
		if (node->row.pin != TIER_MEMORY ||
		    (desperate && stored_totals(engine)->memory_pinned_bytes >
		                          engine->memory_budget.limit - memory_headroom(engine)))
			evicted = evict_pages(engine, node, bytes, !desperate);
	}
	return evicted;
}

static uint64_t evict_by_policy(struct engine *engine)
{
	uint64_t evicted = 0;

	/* A file that cannot go now is offered again when its users leave. */
	for (uint64_t ino; !evicted && (ino = policy_evict(engine->space->memory_policy));) {
		struct node *node;

		if (node_get(engine, ino, &node) || node->row.pin == TIER_MEMORY)
			continue;
		evicted = evict_pages(engine, node, MAX_FROM_ONE_FILE, false);
		if (is_linked(node) && node->content.resident && evicted >= MAX_FROM_ONE_FILE)
			policy_admit(engine->space->memory_policy, node->by_name.hash, ino,
			             node->row.size, true);
	}
	return evicted;
}

static uint64_t evict_something(struct engine *engine, uint64_t bytes)
{
	const struct budget *budget = &engine->memory_budget;
	uint64_t pinned = min_u64(stored_totals(engine)->memory_pinned_bytes,
	                          memory_usage(engine)->large_bytes);
	uint64_t evicted = 0;

	/* Files too large to be worth keeping whole share a quarter, once memory is short. */
	if (excess(memory_usage(engine)->large_bytes, pinned + memory_usage(engine)->evicting) >
	    budget->limit / 4)
		evicted = evict_from_list(engine, true, bytes, false);
	if (!evicted)
		evicted = evict_by_policy(engine);
	if (!evicted)
		evicted = evict_from_list(engine, false, bytes, false);
	if (!evicted && budget->wanted && !memory_usage(engine)->evicting)
		evicted = evict_from_list(engine, false, budget->wanted, true);
	return evicted;
}

static void drop_page(struct engine *engine, struct page *page)
{
	struct node *node = page->node;
	struct resident_file *resident = node->content.resident;
	uint32_t charge = page->charge;
	bool last = resident->pages == 1 && node->content.busy == 1 && !resident->loan.lent;
	int err = 0;

	if (!last) {
		engine_unlock(engine);
		err = memory_punch(resident->file, page_offset(page->index), ENGINE_PAGE);
		engine_lock(engine);
	}
	if (err) {
		log_warn("cannot free a page of the memory tier: %s", strerror(-err));
		page_set_evicting(engine, page, false);
		page->flags &= ~PAGE_DROPPING;
		return;
	}
	engine->counters.memory_evicted_bytes += charge;
	page_left_memory(engine, page);
	if (last)
		resident_file_detach(engine, node, charge);
}

static void drop_saved_pages(struct engine *engine)
{
	struct page *pages[DROP_BATCH];
	size_t count = 0;
	bool must_commit = false;

	for (struct page *page; count < DROP_BATCH && (page = page_take_droppable(engine));) {
		struct node *node = page->node;
		const struct extent *extent = version_find(node->content.committed, page->index);

		if (node->state & NODE_FROZEN) {
			page_set_evicting(engine, page, false);
			continue;
		}
		if (extent && !extent->slot)
			node_changed(engine, node, CHANGED_PAGES);
		must_commit |= !node_is_committed(engine, node);
		page->flags |= PAGE_DROPPING;
		node->content.busy++;
		pages[count++] = page;
	}
	int err = must_commit ? commit(engine) : 0;

	for (size_t i = 0; i < count; i++) {
		struct node *node = pages[i]->node;

		if (err) {
			page_set_evicting(engine, pages[i], false);
			pages[i]->flags &= ~PAGE_DROPPING;
			engine->space->disk_trouble_until = clock_now() + SECOND;
		} else {
			drop_page(engine, pages[i]);
		}
		node_signal(engine, node);
		content_release(engine, node);
	}
}

/* Bytes to evict. Once started, it goes a little further than needed, so that batches form. */
static uint64_t shortfall(const struct engine *engine, bool started)
{
	const struct budget *budget = &engine->memory_budget;
	uint64_t headroom = memory_headroom(engine), files = engine->memory_file_limit;
	uint64_t wanted_free = max_u64(headroom + (started ? headroom / 4 : 0), budget->wanted);
	uint64_t bytes =
	        excess(budget->used + wanted_free, budget->limit + memory_usage(engine)->evicting);

	if (excess(memory_usage(engine)->files,
	           memory_usage(engine)->dead_files + memory_usage(engine)->evicting_pages) >
	    files / 8 * 7 - (started ? DROP_BATCH : 0))
		return max_u64(bytes, 1);
	return bytes;
}

/* Changes whenever memory is made free. */
static uint64_t progress(const struct engine *engine)
{
	return engine->counters.memory_evicted_bytes + engine->counters.dropped_files;
}

/* Whether pages are on a trip that will end with memory that can be freed. */
static bool is_relief_coming(const struct engine *engine)
{
	return (memory_usage(engine)->evicting || engine->downloading) &&
	       !commit_status(engine)->error && !engine->space->disk_trouble_until;
}

/* Files that have lost their names last only while they are open, so they all leave memory. */
static void evacuate(struct engine *engine)
{
	for (uint64_t left = memory_usage(engine)->files;
	     left && !list_empty(&memory_usage(engine)->resident); left--) {
		struct resident_file *resident = resident_file_next(engine, false);
		struct node *node = resident->node;

		if (!memory_file_was_removed(resident->file))
			continue;
		if (node_may_drop(node) && !is_synced(node) && !node_is_durable(node) &&
		    memory_file_is_lost(resident->file))
			node_drop(engine, node);
		else
			evict_pages(engine, node, UINT64_MAX, false);
	}
}

/* What the budget does not count is freed before any file is evicted in its place. Waits. */
static void follow_tmpfs(struct engine *engine)
{
	if (memory_noticed_removals(engine->memory, true))
		evacuate(engine);
	leftovers_collect(engine);
	memory_measure(engine);
	if (engine->memory_budget.limit + leftovers_bytes(engine) >= engine->memory_budget.size)
		return;
	engine_unlock(engine);
	memory_trim(engine->memory);
	engine_lock(engine);
	engine->memory_budget.measured_at = 0;
	memory_measure(engine);
}

/* The earlier of two times, either of which may be 0 for never. */
static int64_t earlier(int64_t a, int64_t b)
{
	return a && (!b || a < b) ? a : b;
}

int64_t reclaim_memory(struct engine *engine)
{
	follow_tmpfs(engine);
	int64_t grace_due = grace_expire(engine, clock_now());
	int64_t loans_due = engine->hooks->loans_test_due(engine, shortfall(engine, false));
	uint64_t before = progress(engine);

	memory_collect(engine);
	for (bool started = false; !engine->halting && shortfall(engine, started); started = true) {
		uint64_t dead = memory_usage(engine)->dead_files;

		if (!evict_something(engine, shortfall(engine, true)))
			break;
		if (memory_usage(engine)->dead_files > dead)
			memory_collect(engine);
	}
	drop_saved_pages(engine);
	memory_collect(engine);
	if (progress(engine) != before || is_relief_coming(engine) ||
	    (!memory_usage(engine)->evicting && !shortfall(engine, false)))
		engine->space->memory_stuck_since = 0;
	else if (!engine->space->memory_stuck_since)
		engine->space->memory_stuck_since = clock_now();
	if (!list_empty(&memory_usage(engine)->droppable))
		return clock_now() + (commit_status(engine)->error ? 100 * MILLISECOND : 0);
	engine_unlock(engine);
	int64_t spares_due = memory_expire(engine->memory);

	engine_lock(engine);
	bool lowered =
	        engine->memory_budget.limit < engine->memory_budget.size || leftovers_bytes(engine);

	return earlier(earlier(earlier(spares_due, loans_due), grace_due),
	               lowered ? clock_now() + REMEASURE_EVERY : 0);
}
