/* Getting a range of pages into memory, from disk or from the bucket. */
#include "cache/data/private.h"

#include "cache/core/health.h"
#include "cache/node/commit.h"
#include "cache/space/quotas.h"
#include "cache/space/space.h"

#define RETRY_PAUSE (200 * MILLISECOND)

/*
 * A remote that hangs must leave room for hits. Loans may take half of the memory, so downloads get
 * less than half of what is not pinned, and a quarter of the files.
 */
static bool may_download(const struct engine *engine, uint64_t bytes)
{
	uint64_t unpinned =
	        excess(engine->memory_budget.limit, stored_totals(engine)->memory_pinned_bytes);

	return !engine->downloading || (engine->downloading + bytes <= unpinned / 8 * 3 &&
	                                engine->downloads.count < engine->memory_file_limit / 4);
}

/* Longer requests cost both ends less CPU, as long as a few still fit in the read-ahead window. */
static uint32_t run_pages(const struct engine *engine, const struct node *node)
{
	bool long_runs = node->content.quick_remote && node->row.size > ENGINE_WHOLE_FILE &&
	                 read_ahead_limit(engine, TIER_REMOTE) >= 4 * LONG_RUN_PAGES;

	return long_runs ? LONG_RUN_PAGES : RUN_PAGES;
}

static uint32_t charge_for(const struct engine *engine, const struct node *node, uint32_t index)
{
	return (uint32_t)memory_footprint(engine, page_span(index, node->row.size));
}

/* The tier to load a page from, or TIER_NONE if there is nothing to start. */
static enum tier to_load(const struct node *node, uint32_t index)
{
	const struct page *page = page_find(node, index);

	if (page && page->flags & (PAGE_RESIDENT | PAGE_LOADING))
		return TIER_NONE;
	return page_source(node, page, index);
}

/* Prepares a page for its load. It counts as read ahead until a reader comes for it. */
static int charge_page(struct engine *engine, struct node *node, uint32_t index, struct page **page)
{
	int err = page_make(node, index, page);

	if (!err)
		err = resident_file_make(engine, node);
	if (!err) {
		page_set_charge(engine, *page, charge_for(engine, node, index));
		(*page)->flags |= PAGE_READ_AHEAD;
	}
	return err;
}

/* pages_start_loads(). Pages that are `needed` go beyond a max-size if they have to (Q2). */
static uint32_t start_loads(struct engine *engine, struct node *node, uint32_t first, uint32_t end,
                            bool urgent, bool needed)
{
	uint32_t index = first;
	struct download *run = NULL;
	struct page *page;

	assert_locked(engine);
	if (node->state & NODE_FROZEN || engine->halting)
		return first;
	for (end = (uint32_t)min_u64(end, pages_in(node->row.size)); index < end; index++) {
		enum tier tier = to_load(node, index);
		uint32_t bytes = charge_for(engine, node, index);

		/* Runs end at multiples of their length, and at any page that needs no download. */
		if (tier != TIER_REMOTE || index % run_pages(engine, node) == 0)
			run = NULL;
		if (tier == TIER_NONE)
			continue;
		if (!memory_has_room(engine, node,
		                     bytes + (urgent ? 0 : engine->memory_budget.wanted)) ||
		    (tier == TIER_REMOTE && !may_download(engine, bytes)) ||
		    (tier == TIER_REMOTE && !quota_admit_load(engine, node, bytes, needed)) ||
		    charge_page(engine, node, index, &page))
			break;
		if (tier == TIER_DISK) {
			page_start_disk_load(engine, page, urgent);
		} else if (run) {
			download_add(run, page);
		} else if (!(run = download_start(engine, page, urgent))) {
			page_left_memory(engine, page);
			break;
		}
	}
	return index;
}

uint32_t pages_start_loads(struct engine *engine, struct node *node, uint32_t first, uint32_t end,
                           bool urgent)
{
	/* A small file that is being opened is needed whole. */
	return start_loads(engine, node, first, end, urgent,
	                   urgent && node->row.size <= ENGINE_WHOLE_FILE);
}

/* When the caller stops waiting for the download of a page (D7). */
static int64_t deadline_for(const struct engine *engine, const struct caller *caller,
                            const struct node *node, uint32_t index)
{
	bool would_miss = node->class == CLASS_CACHE && node->handles &&
	                  caller->cancel.gone != engine->background.cancel.gone;

	return download_waiting_since(engine, caller, page_find(node, index)) +
	       (would_miss ? MISS_DEADLINE : REMOTE_TIMEOUT);
}

/* Starts the loads of the whole range, once there is room for them all (D1). Waits. */
static int start_range(struct engine *engine, const struct caller *caller, struct node *node,
                       uint32_t first, uint32_t end)
{
	for (int err = 0; !err;) {
		uint64_t bytes = 0, remote = 0;
		int64_t deadline = INT64_MAX;
		bool wait = node->state & NODE_FROZEN;

		for (uint32_t index = first; index < end && index < pages_in(node->row.size);
		     index++) {
			const struct page *page = page_find(node, index);
			enum tier tier = to_load(node, index);

			wait |= page && page->flags & PAGE_DROPPING;
			bytes += tier == TIER_NONE ? 0 : charge_for(engine, node, index);
			if (tier != TIER_REMOTE)
				continue;
			remote += charge_for(engine, node, index);
			deadline =
			        clock_earlier(deadline, deadline_for(engine, caller, node, index));
		}
		if (engine->halting)
			err = -ESHUTDOWN;
		else if (wait)
			err = node_wait(engine, node, caller);
		else if (!bytes)
			return 0;
		else if (clock_now() >= deadline)
			err = -ETIME;
		else if (remote && !may_download(engine, remote))
			err = engine_wait_for_remote(engine, &engine->downloads.any_ended, caller,
			                             deadline);
		else if (!memory_has_room(engine, node, bytes))
			err = memory_await_room(engine, caller, node, bytes);
		else if (start_loads(engine, node, first, end, true, true) == first)
			err = -ENOMEM;
		if (err)
			return err;
	}
	return 0;
}

/* Pins the range until its loads have ended, and returns the first error among them. Waits. */
static int await_range(struct engine *engine, const struct caller *caller, struct node *node,
                       uint32_t first, uint32_t end)
{
	struct page *pages[2] = {page_find(node, first),
	                         end - first > 1 ? page_find(node, first + 1) : NULL};
	bool loading[2];
	int err = 0;

	for (size_t i = 0; i < COUNT_OF(pages); i++) {
		loading[i] = pages[i] && pages[i]->flags & PAGE_LOADING;
		if (pages[i])
			page_pin(engine, pages[i]);
	}
	for (size_t i = 0; i < COUNT_OF(pages); i++) {
		while (!err && loading[i] && pages[i]->flags & PAGE_LOADING)
			err = pages[i]->download
			              ? download_wait(engine, caller, node,
			                              deadline_for(engine, caller, node, first + i))
			              : node_wait(engine, node, caller);
		if (!err && loading[i])
			err = pages[i]->error;
	}
	/* No page can be evicted before the caller releases the lock, so the pins can go. */
	for (size_t i = 0; i < COUNT_OF(pages); i++)
		if (pages[i])
			page_unpin(engine, pages[i]);
	return err;
}

/* Whether a request may use the range now (D2, D4). */
static bool is_loaded(const struct node *node, uint32_t first, uint32_t end)
{
	for (uint32_t index = first; index < end; index++) {
		const struct page *page = page_find(node, index);

		if (page_source(node, page, index) > TIER_MEMORY ||
		    (page && page->flags & (PAGE_LOADING | PAGE_DROPPING)))
			return false;
	}
	return !(node->state & NODE_FROZEN);
}

/* Waits for RETRY_PAUSE, or until the page's deadline, or until the caller gives up. */
static int pause_before_retry(struct engine *engine, const struct caller *caller, struct node *node,
                              uint32_t index)
{
	int64_t until =
	        clock_earlier(clock_now() + RETRY_PAUSE, deadline_for(engine, caller, node, index));
	int err = 0;

	while (!err)
		err = download_wait(engine, caller, node, until);
	return err == -ETIME ? 0 : err;
}

/*
 * Whether a failed download is not tried again. An upload that needs the pages has retries of its
 * own, and the reader of a small `cache` file is better served by a miss.
 */
static bool fails_at_once(const struct node *node)
{
	return (!node->handles && node->state & NODE_SENDING) ||
	       (node->class == CLASS_CACHE && node->row.size <= ENGINE_WHOLE_FILE);
}

/* After a load has met a failed drive: 0 once every drive of the range is back (W7). Waits. */
static int await_drives(struct engine *engine, const struct caller *caller, const struct node *node,
                        uint32_t first, uint32_t end)
{
	int err = node->class == CLASS_CACHE ? -EIO : 0;

	for (uint32_t index = first; !err && index < end; index++) {
		const struct page *page = page_find(node, index);

		if (page && !(page->flags & PAGE_RESIDENT) && page_is_on_failed_drive(engine, page))
			err = drive_await_return(engine, caller, page_drive(engine, page)->number);
	}
	return err;
}

/* What a download from this page on is going to add: the rest of a small file, or else a run. */
static uint64_t unloaded_bytes(const struct engine *engine, const struct node *node, uint32_t first)
{
	uint64_t limit = memory_footprint(engine, node->content.origin_limit);

	return min_u64(excess(limit, node->content.local_bytes),
	               limit <= ENGINE_WHOLE_FILE ? limit
	                                          : min_u64(excess(limit, page_offset(first)),
	                                                    page_offset(RUN_PAGES)));
}

int pages_load(struct engine *engine, const struct caller *caller, struct node *node,
               uint32_t first, uint32_t end)
{
	int64_t full_since = 0;

	assert_rule(D1, end <= first + 2);
	if (is_loaded(node, first, end))
		return 0;
	const struct caller begun = caller_begun(caller);

	do {
		if (to_load(node, first) == TIER_REMOTE || node->row.size <= ENGINE_WHOLE_FILE)
			quota_make_room_to_load(engine, node, unloaded_bytes(engine, node, first));
		memory_measure(engine);
		int err = start_range(engine, &begun, node, first, end);

		if (!err && (err = await_range(engine, &begun, node, first, end)) == -ENOSPC)
			err = memory_await_eviction(engine, &begun, node,
			                            charge_for(engine, node, first), &full_since);
		if (err == -ENODEV)
			err = await_drives(engine, &begun, node, first, end);
		if (err == -EAGAIN)
			err = fails_at_once(node) ? -EIO
			                          : pause_before_retry(engine, &begun, node, first);
		if (err && err != -ERESTART)
			return err == -ETIME ? -EIO : err;
	} while (!is_loaded(node, first, end));
	return 0;
}

uint32_t read_ahead_limit(const struct engine *engine, enum tier source)
{
	uint64_t most = source == TIER_REMOTE ? engine->download_workers * page_offset(RUN_PAGES)
	                                      : 64 * MIB;

	return pages_in(min_u64(most, engine->memory_budget.limit / 4));
}

uint32_t read_ahead_end(const struct engine *engine, const struct node *node, uint32_t first,
                        uint32_t window)
{
	uint32_t run = window >= 2 * LONG_RUN_PAGES ? run_pages(engine, node) : RUN_PAGES;

	return first + window - (window >= 2 * run ? (first + window) % run : 0);
}
