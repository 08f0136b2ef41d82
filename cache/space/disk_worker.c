/* The disk workers' jobs: loading a page from its slot, and saving a page to a new one. */
#include "cache/space/private.h"

#include "cache/node/journal.h"

/* How long eviction starts no save after one has failed. */
#define PAUSE_AFTER_FAILURE (500 * MILLISECOND)

/* Whether nobody can want the file's pages any more. */
static bool is_abandoned(const struct engine *engine, const struct node *node)
{
	return engine->abandoned || (!is_linked(node) && !node->handles);
}

void page_end_load(struct engine *engine, struct page *page, uint32_t length, int err)
{
	struct node *node = page->node;

	assert_locked(engine);
	if (err) {
		struct memory_file *file = node->content.resident->file;

		/* The load may have left part of the page, which has to be a hole again (P1). */
		engine_unlock(engine);
		int punched = memory_punch(file, page_offset(page->index), ENGINE_PAGE);

		engine_lock(engine);
		if (punched)
			log_warn("cannot free a page of the memory tier: %s", strerror(-punched));
		page_left_memory(engine, page);
	} else {
		page->flags = (page->flags & ~PAGE_LOADING) | PAGE_RESIDENT;
		page->length = length;
	}
	page->error = (int16_t)err;
	journal_note_page(engine, page);
	node_signal(engine, node);
	content_release(engine, node);
}

bool page_heal(struct engine *engine, struct page *page)
{
	struct node *node = page->node;
	bool in_memory = page_source(node, page, page->index) == TIER_MEMORY;

	assert_locked(engine);
	if (!in_memory && !is_synced(node)) {
		log_error("the only copy of %s is damaged at offset %llu%s",
		          node_display_path(node).text,
		          (unsigned long long)page_offset(page->index),
		          node->class == CLASS_CACHE ? "; it is dropped" : "");
		if (node->class == CLASS_CACHE && is_linked(node))
			node_remove(engine, node, true);
		return false;
	}
	log_warn("the disk copy of %s is damaged, and is replaced from %s",
	         node_display_path(node).text, in_memory ? "memory" : "the remote");
	engine->counters.healed_files += !(node->state & NODE_HEAL_COUNTED);
	node->state |= NODE_HEAL_COUNTED;
	page_set_slot(engine, page, 0, 0);
	node_changed(engine, node, CHANGED_ROW);
	/* From now on the page comes from the object, or else it needs a new save. */
	if (is_synced(node)) {
		node->content.origin_limit = node->row.size;
	} else {
		node->content.revision++;
		page_make_dirty(engine, page);
	}
	return true;
}

/* Ends with -ERESTART if the slot is damaged and the page can be had elsewhere. Waits. */
static void run_load(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct page *page = CONTAINER_OF(job, struct page, job);
	struct node *node = page->node;
	struct memory_file *file = node->content.resident->file;
	struct slot slot = node->content.slots[page->slot - 1];
	struct disk_name name = disk_name_of(node);
	uint64_t from = page_offset(page->slot - 1), to = page_offset(page->index);
	uint32_t length = page->saved;

	if (is_abandoned(engine, node)) {
		page_end_load(engine, page, 0, -ESTALE);
		return;
	}
	engine_unlock(engine);
	int err = disk_read(engine->disk, worker->ring, name, worker->buffer, slot.length, from);
	bool corrupt = !err && page_hash(worker->buffer, slot.length) != slot.hash;
	bool loaded = !err && !corrupt;
	bool damaged = corrupt || disk_error_is_damage(err);

	if (loaded)
		err = memory_write(file, worker->buffer, length, to);
	engine_lock(engine);
	engine->counters.disk_read_bytes += slot.length;
	engine->counters.checksum_failures += corrupt;
	engine->counters.disk_errors += err && !loaded;
	if (damaged)
		err = page_heal(engine, page) ? -ERESTART : -EIO;
	page_end_load(engine, page, length, err);
}

void page_start_disk_load(struct engine *engine, struct page *page, bool urgent)
{
	assert_locked(engine);
	assert_rule(S1, page->charge);
	assert_rule(S3, !(page->flags & (PAGE_LOADING | PAGE_SAVING)));
	page->flags |= PAGE_LOADING;
	page->node->content.busy++;
	page->job.run = run_load;
	pool_add(engine, POOL_DISK, &page->job, urgent);
}

/*
 * Copies the page into the worker's buffer while no write is in it, so that what is saved is a
 * state that the page really had. The page's reservation passes to a new slot. Waits.
 */
static int take_copy(struct worker *worker, struct page *page, uint32_t *slot)
{
	struct engine *engine = worker->engine;
	struct node *node = page->node;
	struct memory_file *file = node->content.resident->file;

	page->flags |= PAGE_COPYING;
	while (page->writers)
		node_wait(engine, node, NULL);
	uint32_t length = page->length;
	/* A `cache` page may have outgrown its reservation. If the disk is full, it is not saved.
	 */
	bool fits = node->class != CLASS_CACHE || !page_unreserved(page) ||
	            disk_has_room(engine, page_unreserved(page));
	int err = !fits ? -ESTALE : length ? slot_take(engine, node, length, slot) : 0;

	if (!fits)
		page_set_reserved(engine, page, 0);
	if (!err) {
		page->flags &= ~PAGE_REWRITTEN;
		page_set_reserved(engine, page, 0);
		engine->disk_budget.used += footprint(length);
		engine->unwritten += footprint(length);
		engine_unlock(engine);
		err = memory_read(file, worker->buffer, length, page_offset(page->index));
		engine_lock(engine);
	}
	/* The copy may hold writes through a mapping, which its hash would then hide. */
	page->flags &= ~(PAGE_COPYING | (is_mapped_writable(node) ? PAGE_IN_OBJECT : 0));
	node_signal(engine, node);
	return err;
}

/* Writes the worker's buffer to the slot. Waits. */
static int write_copy(struct worker *worker, struct node *node, uint32_t slot)
{
	struct engine *engine = worker->engine;
	struct disk_name name = disk_name_of(node);
	uint32_t length = node->content.slots[slot - 1].length;

	engine_unlock(engine);
	uint64_t hash = page_hash(worker->buffer, length);
	int err = disk_write(engine->disk, worker->ring, name, worker->buffer, length,
	                     page_offset(slot - 1));

	engine_lock(engine);
	node->content.slots[slot - 1].hash = hash;
	engine->counters.disk_written_bytes += err ? 0 : length;
	return err;
}

/* Tells whoever waits for the file's saves, and reserves room again for the next attempt. */
static void note_failed_save(struct engine *engine, struct page *page, int err)
{
	struct node *node = page->node;

	node->content.save_failures++;
	node->content.save_error = err;
	if (err == -ESTALE)
		return;
	if (page->flags & PAGE_DIRTY && node->class != CLASS_CACHE)
		page_set_reserved(engine, page,
		                  (uint32_t)max_u64(page->reserved, footprint(page->length)));
	engine->counters.disk_errors++;
	engine->disk_budget.measured_at = 0;
	engine->space->saves_paused_until = clock_now() + PAUSE_AFTER_FAILURE;
	log_error("cannot write %s to the disk tier: %s; it stays in memory",
	          node_display_path(node).text, strerror(-err));
}

/* Saves a page, which stays dirty if it is written meanwhile. Waits. */
static void run_save(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct page *page = CONTAINER_OF(job, struct page, job);
	struct space *space = engine->space;
	struct node *node = page->node;
	uint32_t slot = 0;
	int err = is_abandoned(engine, node) ? -ESTALE : take_copy(worker, page, &slot);
	uint32_t length = slot ? node->content.slots[slot - 1].length : 0;

	if (!err && slot)
		err = write_copy(worker, node, slot);
	engine->unwritten -= footprint(length);
	if (err) {
		if (slot)
			slot_put(engine, node, slot);
		note_failed_save(engine, page, err);
	} else {
		if (space->saves_paused_until && clock_now() >= space->saves_paused_until)
			space->saves_paused_until = 0;
		page_set_slot(engine, page, slot, length);
		if (!(page->flags & PAGE_REWRITTEN))
			page->flags &= ~PAGE_DIRTY;
		/* While the file is being changed, its row waits for a flush or a write-back. */
		if ((!node->writers || is_synced(node)) && is_linked(node))
			node_changed(engine, node, CHANGED_ROW);
	}
	bool evicting = page->flags & PAGE_EVICTING;

	/* Marking the page again once its job is free puts it on the list of droppable pages. */
	page_set_evicting(engine, page, false);
	page->flags &= ~PAGE_SAVING;
	page_set_evicting(engine, page, evicting && !(page->flags & PAGE_DIRTY));
	/* A short delay lets small pages be dropped in batches. */
	if (evicting)
		timer_wake(engine, TIMER_RECLAIM_MEMORY,
		           space->saves > 1 && length < MIB ? 2 * MILLISECOND : 0);
	space->saves--;
	pthread_cond_broadcast(&engine->space_changed);
	node_signal(engine, node);
	content_release(engine, node);
}

void page_start_save(struct engine *engine, struct page *page, bool urgent)
{
	assert_locked(engine);
	assert_rule(S3, !(page->flags & PAGE_SAVING) && !list_linked(&page->job.link));
	page_set_reserved(engine, page, page->reserved + page_unreserved(page));
	page->flags |= PAGE_SAVING;
	page->node->content.busy++;
	page->job.run = run_save;
	engine->space->saves++;
	pool_add(engine, POOL_DISK, &page->job, urgent);
}

unsigned space_saves_in_flight(const struct engine *engine)
{
	return engine->space->saves;
}
