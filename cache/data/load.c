/* Getting pages into memory: on demand, in advance, and for whole files. */
#include "cache/data/private.h"

#include "cache/node/keys.h"
#include "cache/space/space.h"

/* How long a read keeps trying a remote that fails. */
#define REMOTE_TIMEOUT (20 * SECOND)
#define RETRY_PAUSE (200 * MILLISECOND)

/* A remote that hangs must not take all of memory with it. */
static bool may_download(const struct engine *engine, uint64_t bytes)
{
	return !engine->downloading ||
	       engine->downloading + bytes <= engine->memory_budget.limit / 2;
}

/* Longer requests cost both ends less CPU, as long as a few still fit in the window. */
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

uint32_t pages_start_loads(struct engine *engine, struct node *node, uint32_t first, uint32_t end,
                           bool urgent)
{
	uint32_t index = first, run = 0;
	uint64_t run_bytes = 0;
	struct page *leader = NULL, *page;

	if (node->state & NODE_FROZEN || engine->halting)
		return first;
	for (end = (uint32_t)min_u64(end, pages_in(node->row.size)); index < end; index++) {
		enum tier tier = to_load(node, index);
		uint32_t bytes = charge_for(engine, node, index);

		if (run && (tier != TIER_REMOTE || index % run_pages(engine, node) == 0)) {
			page_start_download(engine, leader, run, urgent);
			run_bytes = run = 0;
		}
		if (tier == TIER_NONE)
			continue;
		if (!memory_has_room(engine, node,
		                     bytes + (urgent ? 0 : engine->memory_budget.wanted)) ||
		    (tier == TIER_REMOTE && !may_download(engine, run_bytes + bytes)) ||
		    charge_page(engine, node, index, &page))
			break;
		if (tier == TIER_DISK) {
			page_start_disk_load(engine, page, urgent);
			continue;
		}
		leader = run++ ? leader : page;
		run_bytes += bytes;
	}
	if (run)
		page_start_download(engine, leader, run, urgent);
	return index;
}

/* Starts the loads of a whole range at once, so that nobody sits on half of what they need. */
static int start_range(struct engine *engine, const struct caller *caller, struct node *node,
                       uint32_t first, uint32_t end)
{
	for (int err = 0; !err;) {
		uint64_t bytes = 0, remote = 0;
		bool wait = node->state & NODE_FROZEN;

		for (uint32_t index = first; index < end && index < pages_in(node->row.size);
		     index++) {
			const struct page *page = page_find(node, index);
			enum tier tier = to_load(node, index);

			wait |= page && page->flags & PAGE_DROPPING;
			bytes += tier == TIER_NONE ? 0 : charge_for(engine, node, index);
			remote += tier == TIER_REMOTE ? charge_for(engine, node, index) : 0;
		}
		if (engine->halting)
			err = -ESHUTDOWN;
		else if (wait)
			err = node_wait(engine, node, caller);
		else if (!bytes)
			return 0;
		else if (remote && !may_download(engine, remote))
			err = engine_wait(engine, &engine->space_changed, caller);
		else if (!memory_has_room(engine, node, bytes))
			err = memory_await_room(engine, caller, node, bytes);
		else if (pages_start_loads(engine, node, first, end, true) == first)
			err = -ENOMEM;
		if (err)
			return err;
	}
	return 0;
}

/* Pins the range while it waits, and returns the first load's error. */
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
			err = node_wait(engine, node, caller);
		if (!err && loading[i])
			err = pages[i]->error;
	}
	/* The caller goes on under this lock, so nothing settles and nothing leaves yet. */
	for (size_t i = 0; i < COUNT_OF(pages); i++)
		if (pages[i])
			page_unpin(engine, pages[i]);
	return err;
}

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

static int pause_before_retry(struct engine *engine, const struct caller *caller, struct node *node)
{
	int64_t until = clock_now() + RETRY_PAUSE;
	int err = 0;

	while (!err && clock_now() < until)
		err = node_wait(engine, node, caller);
	return err;
}

int pages_load(struct engine *engine, const struct caller *caller, struct node *node,
               uint32_t first, uint32_t end)
{
	int64_t failing_since = 0, full_since = 0;

	while (!is_loaded(node, first, end)) {
		memory_measure(engine);
		int err = start_range(engine, caller, node, first, end);

		if (!err && (err = await_range(engine, caller, node, first, end)) == -ENOSPC)
			err = memory_await_eviction(engine, caller, node,
			                            charge_for(engine, node, first), &full_since);
		if (err == -EAGAIN) {
			failing_since = failing_since ? failing_since : clock_now();
			if (clock_now() - failing_since > REMOTE_TIMEOUT ||
			    (!node->handles && node->state & NODE_SENDING) ||
			    (node->class == CLASS_CACHE && node->row.size <= ENGINE_WHOLE_FILE))
				return -EIO;
			err = pause_before_retry(engine, caller, node);
		}
		if (err && err != -ERESTART)
			return err;
	}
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

/* Loads each page in turn, with those after it under way, and shows it to `visit`. */
static int
stream(struct engine *engine, const struct caller *caller, struct node *node, bool urgent,
       int (*visit)(struct engine *engine, const struct caller *caller, struct page *page))
{
	uint32_t window = read_ahead_limit(engine, content_source(node)), ahead = 0;

	for (uint32_t index = 0; index < pages_in(node->row.size);) {
		const struct content *content = &node->content;
		uint32_t at = page_seek(node, index);

		/* Holes are jumped over, so that a sparse file costs what it holds. */
		if (page_offset(index) >= content->origin_limit) {
			if (at == content->page_count)
				break;
			index = content->pages[at]->index;
		}
		ahead = pages_start_loads(engine, node, (uint32_t)max_u64(ahead, index),
		                          read_ahead_end(engine, node, index, window), urgent);
		int err = pages_load(engine, caller, node, index, index + 1);
		struct page *page = err ? NULL : page_find(node, index);

		if (page && page->flags & PAGE_RESIDENT)
			err = visit(engine, caller, page);
		if (err && err != -ERESTART)
			return err;
		index += !err;
	}
	return 0;
}

static int note_arrival(struct engine *engine, const struct caller *caller, struct page *page)
{
	(void)engine, (void)caller;
	page->flags &= ~PAGE_READ_AHEAD;
	return 0;
}

/* 1 if the pages add up to the object's checksum, 0 if not, and -EAGAIN if some are not here. */
static int adds_up(const struct node *node)
{
	uint64_t hashes[WHOLE_FILE_PAGES];
	uint32_t count = pages_in(node->row.size);

	for (uint32_t index = 0; index < count; index++) {
		const struct page *page = page_find(node, index);
		const struct slot *slot =
		        page && page->slot ? &node->content.slots[page->slot - 1] : NULL;

		if (page && page->flags & PAGE_HASHED)
			hashes[index] = page->hash;
		else if (slot && slot->length == page_span(index, node->row.size))
			hashes[index] = slot->hash;
		else
			return -EAGAIN;
	}
	return checksum_add_up(hashes, count) == node->row.checksum;
}

void content_forget_local(struct engine *engine, struct node *node)
{
	content_cut(engine, node, 0);
	node->content.origin_limit = node->row.size;
	node->row.flags &= ~ROW_UNVERIFIED;
	node_mark_saved(engine, node);
	node_changed(engine, node, CHANGED_ROW);
}

static int start_over(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct content *content = &node->content;
	int err = 0;

	while (!err && (content->busy || node->state & (NODE_FROZEN | NODE_WRITING_BACK)))
		err = node_wait(engine, node, caller);
	if (err || !is_synced(node))
		return err;
	if (content->resident &&
	    (content->resident->loan.users || content->resident->loan.mapped_writable))
		return -EIO;
	content_forget_local(engine, node);
	return 0;
}

int content_fetch(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct row *row = &node->row;

	for (int attempt = 0, bad = 0; attempt < 8 && bad < 2; attempt++) {
		int err =
		        stream(engine, caller, node, row->size <= ENGINE_WHOLE_FILE, note_arrival);

		if (err || !(row->flags & ROW_UNVERIFIED) || !is_synced(node) ||
		    row->size > ENGINE_WHOLE_FILE)
			return err;
		int verdict = adds_up(node);

		if (verdict > 0) {
			engine->counters.healed_files += bad > 0;
			row->flags &= ~ROW_UNVERIFIED;
			if (node->content.live_slots)
				node_changed(engine, node, CHANGED_ROW);
			return 0;
		}
		bad += !verdict;
		engine->counters.checksum_failures += !verdict;
		err = start_over(engine, caller, node);
		if (err)
			return err;
	}
	log_error("the object for %s does not match its checksum%s", node_display_path(node).text,
	          node->class == CLASS_CACHE ? "; it is dropped" : "");
	if (node->class != CLASS_CACHE || !is_linked(node))
		return -EIO;
	/* A deletion that is never sent would hide every later version. */
	if (engine->read_only)
		node_set_key(engine, node, NULL, NULL);
	node_remove(engine, node, true);
	return -EIO;
}

static int save_page(struct engine *engine, const struct caller *caller, struct page *page)
{
	uint32_t missing = page_unreserved(page);

	(void)caller;
	page->flags &= ~PAGE_READ_AHEAD;
	if (page->flags & PAGE_SAVING || (page->slot && !(page->flags & PAGE_DIRTY)))
		return 0;
	if (!disk_has_room(engine, missing)) {
		int err = disk_make_room(engine, missing);

		return err ? err : -ERESTART;
	}
	page_set_evicting(engine, page, false);
	page_start_save(engine, page, false);
	return 0;
}

int content_copy_to_disk(struct engine *engine, const struct caller *caller, struct node *node)
{
	const struct content *content = &node->content;
	uint32_t failures = content->save_failures;

	if (content_disk_bytes(node) >= node->row.size)
		return 0;
	int err = node->row.size <= ENGINE_WHOLE_FILE ? content_fetch(engine, caller, node) : 0;

	if (!err)
		err = stream(engine, caller, node, false, save_page);
	for (uint32_t at = 0; !err && at < content->page_count;) {
		if (content->pages[at]->flags & PAGE_SAVING)
			err = node_wait(engine, node, caller);
		else
			at++;
	}
	return !err && failures != content->save_failures ? content->save_error : err;
}

static int keep_locally(struct engine *engine, const struct caller *caller, struct page *page)
{
	uint32_t missing = page_unreserved(page);

	page->flags &= ~PAGE_READ_AHEAD;
	if (page->slot || page->flags & PAGE_DIRTY)
		return 0;
	if (!(page->flags & PAGE_SAVING) && !disk_has_room(engine, missing)) {
		int err = disk_await_room(engine, caller, page->node, missing);

		return err ? err : -ERESTART;
	}
	page_set_reserved(engine, page, page->reserved + missing);
	page_make_dirty(engine, page);
	return 0;
}

int content_materialize(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = 0;

	while (!err && content_needs_object(node)) {
		if (node->row.size <= ENGINE_WHOLE_FILE)
			err = content_fetch(engine, caller, node);
		if (!err)
			err = stream(engine, caller, node, false, keep_locally);
	}
	if (!err && node->content.origin_limit) {
		node->content.origin_limit = 0;
		node->state |= NODE_PAGES_CHANGED;
	}
	return err;
}
