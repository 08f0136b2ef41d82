/*
 * Saving pages to new slots. A disk worker takes a batch of them from the queue, chooses a drive,
 * copies and hashes them, and hands them to that drive. It never waits for the drive.
 */
#include "cache/space/private.h"

#include "cache/node/journal.h"

/* How long eviction starts no save after one has failed. */
#define PAUSE_AFTER_FAILURE (500 * MILLISECOND)
/* A batch begins and ends in one hold of the lock each (L5). */
#define BATCH_PAGES 64
/* A save's error when --disk-writes leaves no drive for it. */
#define NOT_ALLOWED (-EDQUOT)

struct save {
	struct page *page;
	struct memory_file *file;
	struct disk_request request;
	uint64_t hash;
	uint32_t slot;
	int err;
};

struct save_batch {
	struct drive_job io;
	size_t count, bytes;
	struct save saves[BATCH_PAGES];
};

/* Tells whoever waits for the file's saves, and reserves room again for the next attempt. */
static void note_failed_save(struct engine *engine, struct page *page, int err)
{
	struct node *node = page->node;

	node->content.save_failures++;
	node->content.save_error = err == -ENODEV ? -EIO : err == NOT_ALLOWED ? -ENOSPC : err;
	if (err == -ESTALE || err == NOT_ALLOWED)
		return;
	if (page->flags & PAGE_DIRTY && node->class != CLASS_CACHE)
		page_set_reserved(engine, page,
		                  (uint32_t)max_u64(page->reserved, footprint(page->length)));
	/* The drive's failure has been logged, and the others take saves at once. */
	if (err == -ENODEV && drive_choose(engine, 0, UINT64_MAX))
		return;
	engine->counters.disk_errors++;
	engine->disk_budget.measured_at = 0;
	engine->space->saves_paused_until = clock_now() + PAUSE_AFTER_FAILURE;
	log_error("cannot write %s to the disk tier: %s; it stays in memory",
	          node_display_path(node).text, strerror(-err));
}

/* Takes over `slot`, which may be 0. The page stays dirty if it was written meanwhile. */
static void end_save(struct engine *engine, struct page *page, uint32_t slot, int err)
{
	struct space *space = engine->space;
	struct node *node = page->node;
	uint32_t length = slot ? node->content.slots[slot - 1].length : 0;

	if (err) {
		if (slot)
			slot_put(engine, node, slot);
		note_failed_save(engine, page, err);
	} else {
		if (space->saves_paused_until && clock_now() >= space->saves_paused_until)
			space->saves_paused_until = 0;
		engine->counters.disk_written_bytes += length;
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
	node_signal(engine, node);
	content_release(engine, node);
	pool_release(engine, POOL_DISK);
}

static void run_saves(struct worker *worker, struct job *job);

static void call_worker(struct engine *engine)
{
	struct space *space = engine->space;

	if (list_linked(&space->saver.link) || !page_queue_first(&space->queued_saves))
		return;
	space->saver.run = run_saves;
	pool_add(engine, POOL_DISK, &space->saver, false);
}

static void batch_written(struct drive_job *io, bool on_drive_thread)
{
	struct save_batch *batch = CONTAINER_OF(io, struct save_batch, io);
	struct engine *engine = io->engine;

	(void)on_drive_thread;
	engine->unwritten -= batch->bytes;
	io->drive->writing -= batch->bytes;
	io->drive->write_batches--;
	for (size_t i = 0; i < batch->count; i++) {
		const struct save *save = &batch->saves[i];

		end_save(engine, save->page, save->slot,
		         save->err ? save->err : disk_batch_result(io->batch, i));
	}
	disk_batch_free(io->batch);
	free(batch);
	pthread_cond_broadcast(&engine->space_changed);
	call_worker(engine);
}

/* The copy may hold writes through a mapping, which its hash would then hide. */
static void end_copy(struct engine *engine, struct page *page)
{
	page->flags &= ~(PAGE_COPYING | (is_mapped_writable(page->node) ? PAGE_IN_OBJECT : 0));
	node_signal(engine, page->node);
}

/* Passes the page's reservation to a new slot, unless it has no bytes. */
static int take_slot(struct engine *engine, struct disk_drive *drive, struct page *page,
                     uint32_t *slot)
{
	struct node *node = page->node;

	if (node_is_abandoned(engine, node))
		return -ESTALE;
	/* A `cache` page may have outgrown its reservation. On a full disk it is not saved. */
	if (node->class == CLASS_CACHE && page_unreserved(page) &&
	    !disk_has_room(engine, page_unreserved(page))) {
		page_set_reserved(engine, page, 0);
		return -ESTALE;
	}
	if (!(allowance_drives(engine, page) >> drive->number & 1))
		return NOT_ALLOWED;
	int err = page->length ? slot_take(engine, page, drive, slot) : 0;

	if (!err) {
		allowance_spend(engine, drive->number, page);
		page->flags &= ~PAGE_REWRITTEN;
		page_set_reserved(engine, page, 0);
	}
	return err;
}

/* Adds a page that no write is in to the batch, or ends its save. */
static void add_page(struct engine *engine, struct save_batch *batch, struct page *page)
{
	struct disk_drive *drive = batch->io.drive;
	struct node *node = page->node;
	uint32_t slot = 0;
	int err = take_slot(engine, drive, page, &slot);

	if (!slot) {
		end_copy(engine, page);
		end_save(engine, page, 0, err);
		return;
	}
	page->flags |= PAGE_COPYING;
	node->content.slots[slot - 1].sync_failures = drive->sync_failures;
	batch->saves[batch->count++] = (struct save){
	        .page = page,
	        .file = node->content.resident->file,
	        .request = slot_request(node, slot, DISK_WRITE).request,
	        .slot = slot,
	};
	batch->bytes += footprint(page->length);
	drive->writing += footprint(page->length);
	engine->unwritten += footprint(page->length);
}

/* Whether the page can follow those in the batch. One that is being written starts the next. */
static bool fits(const struct save_batch *batch, const struct page *page)
{
	const struct disk_drive *drive = batch->io.drive;

	return !page->writers && batch->count < BATCH_PAGES &&
	       batch->bytes + footprint(page->length) <= DISK_BUFFER_SIZE &&
	       drive->used + footprint(page->length) <= drive->limit &&
	       allowance_drives(batch->io.engine, page) >> drive->number & 1;
}

/* Called unlocked, while writers are kept out, so each copy is a state that its page really had. */
static void copy_pages(struct save_batch *batch)
{
	struct disk_batch *io = disk_batch_new(batch->io.drive->disk, batch->count, batch->bytes);

	for (size_t i = 0; i < batch->count; i++) {
		struct save *save = &batch->saves[i];

		save->err = -ENOMEM;
		if (!io)
			continue;
		disk_batch_add(io, save->request);
		void *data = disk_batch_data(io, i);

		save->err = memory_read(save->file, data, save->request.length,
		                        page_offset(save->page->index));
		if (save->err)
			memset(data, 0, save->request.length);
		save->hash = page_hash(data, save->request.length);
	}
	batch->io.batch = io;
}

/* Waits, but only for writes into `first` and for its own copies. */
static void save_batch(struct engine *engine, struct save_batch *batch, struct page *first)
{
	struct page_queue *queue = &engine->space->queued_saves;

	first->flags |= PAGE_COPYING;
	while (first->writers) {
		call_worker(engine);
		node_wait(engine, first->node, NULL);
	}
	add_page(engine, batch, first);
	for (struct page *page; (page = page_queue_first(queue)) && fits(batch, page);) {
		list_remove(&page->job.link);
		add_page(engine, batch, page);
	}
	call_worker(engine);
	if (batch->count) {
		engine_unlock(engine);
		copy_pages(batch);
		engine_lock(engine);
	}
	for (size_t i = 0; i < batch->count; i++) {
		const struct save *save = &batch->saves[i];

		save->page->node->content.slots[save->slot - 1].hash = save->hash;
		end_copy(engine, save->page);
	}
	if (batch->io.batch)
		drive_submit(&batch->io);
	else
		batch_written(&batch->io, false);
}

/* Starts one batch. If every drive is busy, the end of a batch calls a worker again. Waits. */
static void run_saves(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct page *page = page_queue_first(&engine->space->queued_saves);
	uint64_t allowed = page ? allowance_drives(engine, page) : 0;
	struct disk_drive *drive = page ? drive_choose(engine, page->length, allowed) : NULL;

	(void)job;
	if (!page || (drive && drive->write_batches >= MAX_WRITE_BATCHES))
		return;
	struct save_batch *batch = drive ? malloc(sizeof(*batch)) : NULL;

	list_remove(&page->job.link);
	if (!batch) {
		end_save(engine, page, 0, drive ? -ENOMEM : allowed ? -ENODEV : NOT_ALLOWED);
		pthread_cond_broadcast(&engine->space_changed);
		call_worker(engine);
		return;
	}
	batch->io = (struct drive_job){.engine = engine, .drive = drive, .ended = batch_written};
	batch->count = batch->bytes = 0;
	drive->write_batches++;
	save_batch(engine, batch, page);
}

void page_start_save(struct engine *engine, struct page *page, bool urgent)
{
	assert_locked(engine);
	assert_rule(S3, !(page->flags & PAGE_SAVING) && !list_linked(&page->job.link));
	page_set_reserved(engine, page, page->reserved + page_unreserved(page));
	page->flags |= PAGE_SAVING;
	page->node->content.busy++;
	engine->space->saves++;
	pool_hold(engine, POOL_DISK);
	page_queue_add(&engine->space->queued_saves, page, urgent);
	call_worker(engine);
}

unsigned space_saves_in_flight(const struct engine *engine)
{
	return engine->space->saves;
}
