/* The timer that makes room in memory, ahead of need. space.h shows the steps of an eviction. */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/node/grace.h"
#include "cache/node/offline.h"
#include "cache/policy/policy.h"

/* The most files that eviction looks at in one hold of the lock (L5). */
#define FILES_PER_HOLD 128
/* Once there are too many files, so many more go. */
#define FILES_MARGIN 1024
/* The most that one choice of the policy evicts. */
#define MAX_FROM_ONE_FILE (64 * MIB)
/* While the budget is lowered, the tmpfs and the leftovers are looked at this often. */
#define REMEASURE_EVERY SECOND

static bool page_may_be_evicted(const struct page *page, bool keep_read_ahead)
{
	const struct resident_file *resident = page->node->content.resident;

	if ((page->flags & (PAGE_RESIDENT | PAGE_EVICTING | PAGE_DROPPING)) != PAGE_RESIDENT ||
	    page->pins || (keep_read_ahead && page->flags & PAGE_READ_AHEAD))
		return false;
	/* Whoever has borrowed the file would read a dropped page as zeros. */
	return !resident->loan.users && !resident->loan.mapped_writable &&
	       page_offset(page->index) >= resident->loan.lent;
}

/* Whether the disk lacks the page's bytes, and no save of them has started. */
static bool needs_save(const struct page *page)
{
	const struct node *node = page->node;
	/* A peer has the file too, and a second copy would only take the room of another block. */
	bool spare = is_peer_copy(node) && !node->handles && !node->row.pin;

	return !(page->flags & PAGE_SAVING) &&
	       (page->flags & PAGE_DIRTY || (!page->slot && page->length && !spare));
}

/*
 * Whether a save of the page, which only the object has besides, would take room that writers may
 * need. The slots of a changed or removed file are not evicted.
 */
static bool would_crowd_disk(const struct engine *engine, const struct page *page)
{
	const struct node *node = page->node;

	return !(page->flags & PAGE_DIRTY) && !node_is_droppable(node) && !node->row.pin &&
	       !disk_is_half_free(engine, node, page_unreserved(page));
}

/*
 * Whether other files may be dropped from disk to make room for the page. One pass over a file that
 * the disk cannot hold must not push everything else off it.
 */
static bool deserves_disk(const struct engine *engine, const struct page *page)
{
	uint64_t size = page->node->row.size;

	return page->flags & PAGE_DIRTY ||
	       (size <= max_u64(ENGINE_WHOLE_FILE, engine->disk_budget.limit / 2) &&
	        !would_crowd_disk(engine, page));
}

static uint64_t missing_reservation(const struct page *page)
{
	return needs_save(page) ? page_unreserved(page) : 0;
}

/*
 * Marks the page as evicting, and starts its save if it needs one and there is room. A clean page
 * goes without, as the bucket has it. Returns false if the page is dirty and cannot be saved.
 */
static bool evict_page(struct engine *engine, struct page *page)
{
	uint64_t missing = missing_reservation(page);
	/* Other pages stay clear of the last eighth, or reclaim_disk() would drop files for them.
	 */
	uint64_t margin = deserves_disk(engine, page) ? 0 : engine->disk_budget.limit / 8;

	if (needs_save(page) && clock_now() >= engine->space->saves_paused_until &&
	    allowance_drives(engine, page) && !would_crowd_disk(engine, page) &&
	    disk_has_room(engine, missing + margin)) {
		page_start_save(engine, page, true);
	} else if (page->flags & PAGE_DIRTY && !(page->flags & PAGE_SAVING)) {
		return false;
	} else if (needs_save(page) && !allowance_drives(engine, page)) {
		engine->counters.disk_skipped_bytes += page->length;
	}
	page_set_evicting(engine, page, true);
	return true;
}

/*
 * Goes round the file's pages from its cursor, and returns how many bytes it has started to evict.
 * A `cache` file whose dirty pages cannot be saved is dropped whole. Waits.
 */
static uint64_t evict_pages(struct engine *engine, struct node *node, uint64_t bytes,
                            bool keep_read_ahead)
{
	struct content *content = &node->content;
	uint64_t evicted = 0;
	bool may_wait = true;

	node_hold(node);
	for (uint32_t left = content->page_count; left && evicted < bytes; left--) {
		struct resident_file *resident = content->resident;

		if (!resident || !content->page_count || node->state & NODE_FROZEN ||
		    content_awaits_catalog(engine, node))
			break;
		struct page *page =
		        content->pages[page_seek(node, resident->cursor) % content->page_count];

		if (page_may_be_evicted(page, keep_read_ahead) && !(page->flags & PAGE_DIRTY) &&
		    page_is_on_failed_drive(engine, page))
			page_rescue(engine, page);
		bool allowed = allowance_drives(engine, page);
		uint64_t missing = allowed && page_may_be_evicted(page, keep_read_ahead)
		                           ? missing_reservation(page)
		                           : 0;

		if (missing && may_wait && deserves_disk(engine, page) &&
		    !disk_has_room(engine, missing)) {
			/* The file may change during the wait, so this step is made again. */
			may_wait = page->flags & PAGE_DIRTY && node->writers
			                   ? !disk_force_room(engine, missing)
			                   : !disk_make_room(engine, missing);
			left++;
			continue;
		}
		resident->cursor = page->index + 1;
		if (!page_may_be_evicted(page, keep_read_ahead))
			continue;
		if (evict_page(engine, page)) {
			evicted += page->charge;
		} else if (node_may_drop(node) && !is_synced(node) &&
		           !fresh_spare(engine, node, TIER_MEMORY)) {
			evicted += resident->bytes;
			engine->counters.disk_skipped_bytes += allowed ? 0 : node->row.size;
			node_drop(engine, node);
		}
	}
	node_release(node);
	return evicted;
}

uint64_t node_evict_pages(struct engine *engine, struct node *node, uint64_t bytes)
{
	assert_locked(engine);
	uint64_t evicted = evict_pages(engine, node, bytes, false);

	timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	return evicted;
}

void node_evict_unsaved(struct engine *engine, struct node *node)
{
	for (uint32_t i = 0; i < node->content.page_count; i++) {
		struct page *page = node->content.pages[i];

		if (!page->slot && !(page->flags & PAGE_DIRTY) && page_may_be_evicted(page, true))
			page_set_evicting(engine, page, true);
	}
	droppers_wake(engine);
}

/* Called after each file that eviction looks at. Waits. */
static void pace(struct engine *engine)
{
	if (++engine->space->files_looked_at % FILES_PER_HOLD == 0)
		engine_pause(engine);
}

/* Pinning checks that a file fits, but pinned files can grow afterwards. */
static bool pins_exceed_budget(const struct engine *engine)
{
	return stored_totals(engine)->memory_pinned_bytes >
	       engine->memory_budget.limit - memory_headroom(engine);
}

/*
 * Goes round the resident files, or only the large ones, until one gives something. As a last
 * resort it also takes pages that were read ahead, and pinned files that do not fit. Waits.
 */
static uint64_t evict_from_list(struct engine *engine, bool large, uint64_t bytes, bool last_resort)
{
	const struct memory_usage *usage = memory_usage(engine);
	const struct list *head = large ? &usage->large : &usage->resident;
	size_t count = large ? 0 : usage->files;
	uint64_t evicted = 0;

	for (const struct list *link = head->next; large && link != head; link = link->next)
		count++;
	for (; count && !evicted && !list_empty(head); count--, pace(engine)) {
		struct node *node = resident_file_next(engine, large)->node;

		if (node->row.pin != TIER_MEMORY || (last_resort && pins_exceed_budget(engine)))
			evicted = evict_pages(engine, node, bytes, !last_resort);
	}
	return evicted;
}

/* Evicts from the files that the policy chooses, until one gives something. Waits. */
static uint64_t evict_by_policy(struct engine *engine)
{
	uint64_t evicted = 0;

	/* A file that cannot go now is offered again when its users leave. */
	for (uint64_t ino; !evicted && (ino = policy_evict(engine->space->memory_policy));
	     pace(engine)) {
		struct node *node = node_in_memory(engine, ino);

		if (!node || node->row.pin == TIER_MEMORY)
			continue;
		evicted = evict_pages(engine, node, MAX_FROM_ONE_FILE, false);
		/* What is left of a large file is the next victim. */
		if (is_linked(node) && node->content.resident && evicted >= MAX_FROM_ONE_FILE)
			policy_admit(engine->space->memory_policy, node->by_name.hash, ino,
			             node->row.size, true);
	}
	return evicted;
}

/* The bytes that the evictions under way will give back. */
static uint64_t leaving(const struct engine *engine)
{
	return memory_usage(engine)->evicting + engine->space->droppers.removing;
}

/* Whether callers are waiting for more than the evictions under way will give them. */
static bool is_wanted_in_vain(const struct engine *engine)
{
	const struct budget *budget = &engine->memory_budget;

	return !budget_fits(budget, excess(budget->wanted, leaving(engine)));
}

/* Returns how many bytes it has started to evict, which is 0 if nothing can go. Waits. */
static uint64_t evict_something(struct engine *engine, uint64_t bytes)
{
	const struct budget *budget = &engine->memory_budget;
	const struct memory_usage *usage = memory_usage(engine);
	uint64_t pinned = min_u64(stored_totals(engine)->memory_pinned_bytes, usage->large_bytes);
	uint64_t evicted = 0;

	fresh_expire(engine);
	/* Files too large to be worth keeping whole share a quarter, once memory is short. */
	if (excess(usage->large_bytes, pinned + usage->evicting) > budget->limit / 4)
		evicted = evict_from_list(engine, true, bytes, false);
	if (!evicted)
		evicted = evict_by_policy(engine);
	if (!evicted)
		evicted = evict_from_list(engine, false, bytes, false);
	if (!evicted && budget->wanted && !leaving(engine))
		evicted = evict_from_list(engine, false, budget->wanted, true);
	while (!evicted && is_wanted_in_vain(engine) && fresh_release_for(engine, TIER_MEMORY))
		evicted = evict_by_policy(engine);
	return evicted;
}

/*
 * How many bytes to evict, which is at least 1 while there are too many files. Once started,
 * eviction goes a little further than needed, so that batches form.
 */
static uint64_t shortfall(const struct engine *engine, bool started)
{
	const struct budget *budget = &engine->memory_budget;
	const struct memory_usage *usage = memory_usage(engine);
	uint64_t headroom = memory_headroom(engine);
	uint64_t wanted_free = max_u64(headroom + (started ? headroom / 4 : 0), budget->wanted);
	uint64_t bytes = excess(budget->used + wanted_free, budget->limit + leaving(engine));
	uint64_t files_staying = excess(usage->files, usage->dead_files + usage->evicting_pages);
	uint64_t max_files = engine->memory_file_limit / 8 * 7 - (started ? FILES_MARGIN : 0);

	return files_staying > max_files ? max_u64(bytes, 1) : bytes;
}

/* A number that grows whenever eviction frees memory. */
static uint64_t progress(const struct engine *engine)
{
	return engine->counters.memory_evicted_bytes + engine->counters.dropped_files;
}

/* Whether saves or downloads are under way that will leave pages that can be dropped. */
static bool room_is_coming(const struct engine *engine)
{
	return (leaving(engine) || engine->downloading) && !commit_status(engine)->error &&
	       !engine->space->saves_paused_until;
}

/* Whether the node's memory file is gone with its bytes. Finding out may open it (L2). Waits. */
static bool has_lost_memory_file(struct engine *engine, struct node *node)
{
	struct memory_file *file = node->content.resident->file;

	node->content.busy++;
	engine_unlock(engine);
	bool lost = memory_file_is_lost(file);

	engine_lock(engine);
	content_release(engine, node);
	return lost;
}

/* Whether it is a `cache` file that may be dropped now, and that only memory has all of. */
static bool is_droppable_and_unsaved(const struct node *node)
{
	return node_may_drop(node) && !is_synced(node) && !node_is_durable(node);
}

/*
 * Evicts every memory file that another program has removed from the tmpfs, as such a file lasts
 * only while it is open. Waits.
 */
static void evict_removed_files(struct engine *engine)
{
	for (uint64_t left = memory_usage(engine)->files;
	     left && !list_empty(&memory_usage(engine)->resident); left--, pace(engine)) {
		struct resident_file *resident = resident_file_next(engine, false);
		struct node *node = resident->node;

		if (!memory_file_was_removed(resident->file))
			continue;
		node_hold(node);
		bool lost = is_droppable_and_unsaved(node) && has_lost_memory_file(engine, node);

		if (lost && is_droppable_and_unsaved(node))
			node_drop(engine, node);
		else
			evict_pages(engine, node, UINT64_MAX, false);
		node_release(node);
	}
}

/*
 * Catches up with what other programs have done to the tmpfs. If it is short of space, the pages
 * that no budget counts are freed before any file is evicted in their place. Waits.
 */
static void follow_tmpfs(struct engine *engine)
{
	if (memory_noticed_removals(engine->memory, true))
		evict_removed_files(engine);
	leftovers_collect(engine);
	memory_measure(engine);
	if (!memory_is_limited_by_tmpfs(engine))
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
	const struct memory_usage *usage = memory_usage(engine);

	follow_tmpfs(engine);
	int64_t grace_due = grace_expire(engine, clock_now());
	int64_t loans_due = engine->hooks->loans_test_due(engine, shortfall(engine, false));
	bool starving = engine->memory_budget.wanted && engine->space->memory_stuck_since;
	int64_t copies_due = engine->hooks->page_cache_expire(engine, starving);
	uint64_t before = engine->space->progress_seen;

	memory_collect(engine);
	for (bool started = false; !engine->halting && shortfall(engine, started); started = true) {
		uint64_t dead = usage->dead_files;

		if (!evict_something(engine, shortfall(engine, true)))
			break;
		if (usage->dead_files > dead)
			memory_collect(engine);
	}
	droppers_wake(engine);
	memory_collect(engine);
	engine->space->progress_seen = progress(engine);
	engine->space->memory_awaits_downloads = progress(engine) == before && !leaving(engine) &&
	                                         engine->downloading && shortfall(engine, false);
	/* Those who wait for room give up once eviction has been stuck for a while. */
	if (progress(engine) != before || room_is_coming(engine) ||
	    (!leaving(engine) && !shortfall(engine, false)))
		engine->space->memory_stuck_since = 0;
	else if (!engine->space->memory_stuck_since)
		engine->space->memory_stuck_since = clock_now();
	engine_unlock(engine);
	int64_t spares_due = memory_expire(engine->memory);

	engine_lock(engine);
	bool lowered =
	        engine->memory_budget.limit < engine->memory_budget.size || leftovers_bytes(engine);

	return earlier(earlier(earlier(spares_due, loans_due), earlier(grace_due, copies_due)),
	               lowered ? clock_now() + REMEASURE_EVERY : 0);
}
