/* A page's trips between memory and disk, on the movers' threads. */
#include "cache/space/private.h"

static bool is_abandoned(const struct engine *engine, const struct node *node)
{
	return engine->abandoned || (!is_linked(node) && !node->handles);
}

void page_end_load(struct engine *engine, struct page *page, uint32_t length, int err)
{
	struct node *node = page->node;

	if (err) {
		struct memory_file *file = node->content.resident->file;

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
	node_signal(engine, node);
	content_release(engine, node);
}

bool page_heal(struct engine *engine, struct page *page)
{
	struct node *node = page->node;
	bool in_memory = page_source(node, page, page->index) == TIER_MEMORY;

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
	if (is_synced(node)) {
		node->content.origin_limit = node->row.size;
	} else {
		node->content.revision++;
		page_make_dirty(engine, page);
	}
	return true;
}

static void load(struct worker *worker, struct job *job)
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
	bool rotten = !err && page_hash(worker->buffer, slot.length) != slot.hash;
	bool loaded = !err && !rotten;
	bool damaged = rotten || disk_error_is_damage(err);

	if (loaded)
		err = memory_write(file, worker->buffer, length, to);
	engine_lock(engine);
	engine->counters.disk_read_bytes += slot.length;
	engine->counters.checksum_failures += rotten;
	engine->counters.disk_errors += err && !loaded;
	if (damaged)
		err = page_heal(engine, page) ? -ERESTART : -EIO;
	page_end_load(engine, page, length, err);
}

void page_start_disk_load(struct engine *engine, struct page *page, bool urgent)
{
	page->flags |= PAGE_LOADING;
	page->node->content.busy++;
	page->job.run = load;
	pool_add(engine, POOL_DISK, &page->job, urgent);
}

/* Copies the page with no writer in it, so that what is saved is a state that it really had. */
static int take_copy(struct worker *worker, struct page *page, uint32_t *slot)
{
	struct engine *engine = worker->engine;
	struct node *node = page->node;
	struct memory_file *file = node->content.resident->file;

	page->flags |= PAGE_COPYING;
	while (page->writers)
		node_wait(engine, node, NULL);
	uint32_t length = page->length;
	int err = length ? slot_take(engine, node, length, slot) : 0;

	if (!err) {
		page->flags &= ~PAGE_REWRITTEN;
		page_set_reserved(engine, page, 0);
		engine->disk_budget.used += footprint(length);
		engine->unwritten += footprint(length);
		engine_unlock(engine);
		err = memory_read(file, worker->buffer, length, page_offset(page->index));
		engine_lock(engine);
	}
	page->flags &= ~PAGE_COPYING;
	node_signal(engine, node);
	return err;
}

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
	engine->space->disk_trouble_until = clock_now() + 500 * MILLISECOND;
	log_error("cannot write %s to the disk tier: %s; it stays in memory",
	          node_display_path(node).text, strerror(-err));
}

static void save(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct page *page = CONTAINER_OF(job, struct page, job);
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
		if (engine->space->disk_trouble_until &&
		    clock_now() >= engine->space->disk_trouble_until)
			engine->space->disk_trouble_until = 0;
		page_set_slot(engine, page, slot, length);
		if (!(page->flags & PAGE_REWRITTEN))
			page->flags &= ~PAGE_DIRTY;
		/* A `keep` file's row waits for its flush or its checkpoint. */
		if (!node->writers && is_linked(node))
			node_changed(engine, node, CHANGED_ROW);
	}
	bool evicting = page->flags & PAGE_EVICTING;

	page_set_evicting(engine, page, false);
	page->flags &= ~PAGE_SAVING;
	page_set_evicting(engine, page, evicting && !(page->flags & PAGE_DIRTY));
	if (evicting)
		timer_wake(engine, TIMER_RECLAIM_MEMORY,
		           engine->space->saving > 1 && length < MIB ? 2 * MILLISECOND : 0);
	engine->space->saving--;
	pthread_cond_broadcast(&engine->space_changed);
	node_signal(engine, node);
	content_release(engine, node);
}

void page_start_save(struct engine *engine, struct page *page, bool urgent)
{
	page->flags |= PAGE_SAVING;
	page->node->content.busy++;
	page->job.run = save;
	engine->space->saving++;
	pool_add(engine, POOL_DISK, &page->job, urgent);
}
