/* A file's pages: finding them, changing their states, and charging the budgets for them. */
#include "cache/node/private.h"

/* The write-back timer is woken this long after the first file becomes unsaved. */
#define WRITE_BACK_WAKE (2 * SECOND)

uint32_t page_seek(const struct node *node, uint32_t index)
{
	const struct content *content = &node->content;
	uint32_t low = 0, high = content->page_count;

	/* In a file with no holes, a page's position is its index. */
	if (index < high && content->pages[index]->index == index)
		return index;
	while (low < high) {
		uint32_t middle = low + (high - low) / 2;

		if (content->pages[middle]->index < index)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

struct page *page_find(const struct node *node, uint32_t index)
{
	const struct content *content = &node->content;
	uint32_t at = page_seek(node, index);

	return at < content->page_count && content->pages[at]->index == index ? content->pages[at]
	                                                                      : NULL;
}

int page_make(struct node *node, uint32_t index, struct page **out)
{
	struct content *content = &node->content;

	*out = page_find(node, index);
	if (*out)
		return 0;
	if (content->page_count == content->page_room) {
		uint32_t room = content->page_room ? 2 * content->page_room : 2;
		struct page **pages = realloc(content->pages, room * sizeof(struct page *));

		if (!pages)
			return -ENOMEM;
		content->pages = pages;
		content->page_room = room;
	}
	struct page *page = calloc(1, sizeof(*page));
	uint32_t at = page_seek(node, index);

	if (!page)
		return -ENOMEM;
	page->node = node;
	page->index = index;
	memmove(content->pages + at + 1, content->pages + at,
	        (content->page_count++ - at) * sizeof(struct page *));
	*out = content->pages[at] = page;
	return 0;
}

enum tier page_source(const struct node *node, const struct page *page, uint32_t index)
{
	if (page && (page->flags & (PAGE_RESIDENT | PAGE_DROPPING)) == PAGE_RESIDENT)
		return TIER_MEMORY;
	if (page && page->slot)
		return TIER_DISK;
	return page_offset(index) < node->content.origin_limit ? TIER_REMOTE : TIER_NONE;
}

enum tier content_source(const struct node *node)
{
	const struct content *content = &node->content;
	uint32_t from_object = pages_in(content->origin_limit);
	/* If there are fewer structs than pages below origin_limit, one is only in the object. */
	enum tier slowest = page_seek(node, from_object) < from_object ? TIER_REMOTE : TIER_MEMORY;

	for (uint32_t i = 0; i < content->page_count && slowest != TIER_REMOTE; i++) {
		enum tier tier = page_source(node, content->pages[i], content->pages[i]->index);

		if (tier > slowest)
			slowest = tier;
	}
	return slowest;
}

bool content_needs_object(const struct node *node)
{
	for (uint32_t index = 0; index < pages_in(node->content.origin_limit); index++) {
		const struct page *page = page_find(node, index);

		if (!page || (!page->slot && !(page->flags & PAGE_DIRTY)))
			return true;
	}
	return false;
}

uint64_t content_disk_bytes(const struct node *node)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < node->content.page_count; i++) {
		const struct page *page = node->content.pages[i];

		bytes += page->slot && !(page->flags & PAGE_DIRTY) ? page->saved : 0;
	}
	return bytes;
}

/* Whether the budget's headroom, or the number of memory files, calls for an eviction. */
static bool memory_is_short(const struct engine *engine)
{
	const struct memory_usage *usage = &engine->nodes->usage;

	return !budget_fits(&engine->memory_budget,
	                    excess(memory_headroom(engine), usage->evicting)) ||
	       excess(usage->files, usage->dead_files + usage->evicting_pages) >
	               engine->memory_file_limit / 8 * 7;
}

void page_set_charge(struct engine *engine, struct page *page, uint32_t charge)
{
	struct memory_usage *usage = &engine->nodes->usage;
	struct resident_file *resident = page->node->content.resident;
	struct budget *budget = &engine->memory_budget;
	uint64_t change = (uint64_t)charge - page->charge; /* wraps to subtract */

	assert_locked(engine);
	if (!change)
		return;
	assert_rule(P4, resident);
	journal_note_page(engine, page);
	if (page->flags & PAGE_EVICTING)
		usage->evicting += change;
	if (!list_linked(&resident->large_link) && page->node->row.size > budget->limit / 4) {
		list_append(&usage->large, &resident->large_link);
		usage->large_bytes += resident->bytes;
	}
	if (list_linked(&resident->large_link))
		usage->large_bytes += change;
	resident->pages += (charge != 0) - (page->charge != 0);
	resident->bytes += change;
	budget->used += change;
	/* A direct writer's pages were announced to the memory tier when it began. */
	if (charge > page->charge && !resident->loan.direct)
		memory_expect(engine->memory, change);
	if (charge < page->charge)
		pthread_cond_broadcast(&engine->space_changed);
	else if (memory_is_short(engine))
		timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	page->charge = charge;
	page_recount(engine, page);
}

void page_set_reserved(struct engine *engine, struct page *page, uint32_t bytes)
{
	uint64_t change = (uint64_t)bytes - page->reserved; /* wraps to subtract */

	assert_locked(engine);
	engine->disk_budget.used += change;
	engine->unwritten += change;
	if (bytes < page->reserved)
		pthread_cond_broadcast(&engine->space_changed);
	page->reserved = bytes;
}

void page_set_slot(struct engine *engine, struct page *page, uint32_t slot, uint32_t saved)
{
	assert_locked(engine);
	if (page->slot)
		slot_put(engine, page->node, page->slot);
	page->slot = slot;
	page->saved = saved;
	page_recount(engine, page);
	journal_note_page(engine, page);
	page->node->state |= NODE_PAGES_CHANGED;
}

void page_set_evicting(struct engine *engine, struct page *page, bool evicting)
{
	struct memory_usage *usage = &engine->nodes->usage;

	if (evicting == !!(page->flags & PAGE_EVICTING))
		return;
	assert_rule(P2, !evicting || page->flags & PAGE_RESIDENT);
	page->flags ^= PAGE_EVICTING;
	usage->evicting += evicting ? page->charge : -(uint64_t)page->charge;
	usage->evicting_pages += evicting ? 1 : UINT64_MAX;
	/* A save is using job.link, and a page that is being dropped has left the list. */
	if (page->flags & (PAGE_SAVING | PAGE_DROPPING))
		return;
	if (evicting)
		list_append(&usage->droppable, &page->job.link);
	else
		list_remove(&page->job.link);
}

void page_set_dropping(struct engine *engine, struct page *page, bool dropping)
{
	if (!dropping)
		page_set_evicting(engine, page, false);
	page->flags = (page->flags & ~PAGE_DROPPING) | (dropping ? PAGE_DROPPING : 0);
	journal_note_page(engine, page);
}

struct page *page_take_droppable(struct engine *engine)
{
	struct list *link = list_shift(&engine->nodes->usage.droppable);

	return link ? CONTAINER_OF(link, struct page, job.link) : NULL;
}

void node_mark_unsaved(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	if (list_linked(&node->unsaved_link) || !is_linked(node) || node->class == CLASS_CACHE)
		return;
	node->unsaved_since = clock_now();
	list_append(&engine->nodes->lists.unsaved, &node->unsaved_link);
	if (++engine->nodes->lists.unsaved_count == 1)
		timer_wake(engine, TIMER_WRITE_BACK, WRITE_BACK_WAKE);
}

void node_mark_saved(struct engine *engine, struct node *node)
{
	engine->nodes->lists.unsaved_count -= list_linked(&node->unsaved_link);
	list_remove(&node->unsaved_link);
}

void page_make_dirty(struct engine *engine, struct page *page)
{
	page_set_evicting(engine, page, false);
	page->flags |= PAGE_RESIDENT | PAGE_DIRTY | PAGE_REWRITTEN;
	page->flags &= ~(PAGE_HASHED | PAGE_READ_AHEAD | PAGE_IN_OBJECT);
	journal_note_page(engine, page);
	page->node->state |= NODE_PAGES_CHANGED;
	node_mark_unsaved(engine, page->node);
}

int page_adopt(struct engine *engine, struct node *node, uint32_t index)
{
	uint32_t span = page_span(index, node->row.size);
	struct page *page;
	int err = page_make(node, index, &page);

	if (err)
		return err;
	page->length = span;
	page_set_charge(engine, page,
	                (uint32_t)max_u64(page->charge, memory_footprint(engine, span)));
	/* A `cache` page reserves disk space only once it is on its way there. */
	if (node->class != CLASS_CACHE || page->reserved)
		page_set_reserved(engine, page, (uint32_t)max_u64(page->reserved, footprint(span)));
	page_make_dirty(engine, page);
	return 0;
}

void page_left_memory(struct engine *engine, struct page *page)
{
	page_set_evicting(engine, page, false);
	page_set_charge(engine, page, 0);
	page_set_reserved(engine, page, 0);
	page->flags &= PAGE_HASHED | PAGE_IN_OBJECT;
	page->length = 0;
	journal_note_page(engine, page);
}

void page_pin(struct engine *engine, struct page *page)
{
	page_set_evicting(engine, page, false);
	page->pins++;
	page->node->content.busy++;
}

void page_unpin(struct engine *engine, struct page *page)
{
	assert_rule(P3, page->pins);
	page->pins--;
	content_release(engine, page->node);
}

void content_release(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	assert_rule(P3, node->content.busy);
	/* The work that has just ended may have found that the memory tier's folder is gone. */
	if (memory_noticed_removals(engine->memory, false))
		timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	if (--node->content.busy)
		return;
	if (node->state & NODE_FROZEN)
		node_signal(engine, node);
	else if (!node->handles)
		node_changed(engine, node, CHANGED_USERS);
}

void content_cut(struct engine *engine, struct node *node, uint32_t index)
{
	assert_locked(engine);
	struct content *content = &node->content;
	struct resident_file *resident = content->resident;
	uint32_t keep = page_seek(node, index);
	/* When every page goes, so does the memory file, unless someone else may be using it. */
	bool discard =
	        !index && resident && !resident->loan.users && !resident->loan.mapped_writable;
	uint64_t bytes = discard ? resident->bytes : 0;

	journal_note_cut(engine, node, index);
	while (content->page_count > keep) {
		struct page *page = content->pages[--content->page_count];

		assert_rule(P3, !page->pins && !(page->flags &
		                                 (PAGE_LOADING | PAGE_SAVING | PAGE_DROPPING)));
		page_left_memory(engine, page);
		page_set_slot(engine, page, 0, 0);
		free(page);
	}
	if (discard)
		resident_file_detach(engine, node, bytes);
}

struct disk_drive *page_drive(const struct engine *engine, const struct page *page)
{
	return &engine->drives[page->node->content.slots[page->slot - 1].place.drive];
}

bool page_is_on_failed_drive(const struct engine *engine, const struct page *page)
{
	return page->slot && page_drive(engine, page)->failed;
}

bool content_is_stranded(const struct engine *engine, const struct node *node)
{
	for (uint32_t i = 0; engine->unreadable_drives && i < node->content.page_count; i++) {
		const struct page *page = node->content.pages[i];

		if (page->slot && !(page->flags & PAGE_RESIDENT) &&
		    !drive_accepts(page_drive(engine, page), DISK_READ))
			return true;
	}
	return false;
}

void content_moved(struct engine *engine, struct node *node)
{
	if (node->content.durable)
		node->content.durable->revision = 0;
	node_changed(engine, node, CHANGED_PAGES);
}

void content_forget_local(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	content_cut(engine, node, 0);
	node->content.origin_limit = node->row.size;
	node->row.flags &= ~ROW_UNVERIFIED;
	node->sharing.supplier = 0;
	node_mark_saved(engine, node);
	node_changed(engine, node, CHANGED_ROW);
}
