/*
 * Loading pages from their slots. Each drive has its own queue of them, and a few batches in
 * flight. A load that somebody waits for goes at once. One that is ahead of its reader waits, as in
 * Nagle's algorithm, until a batch is full or an earlier one has been read.
 */
#include "cache/space/private.h"

#include "cache/core/health.h"
#include "cache/node/journal.h"
#include "cache/node/offline.h"

#define MAX_LOAD_BATCHES 24
/* A batch is checked and copied by one thread, so it ends once it has this much. */
#define BATCH_BYTES (512 * KIB)
#define BATCH_PAGES 32

struct load {
	struct page *page;
	struct memory_file *file;
	struct slot slot;
	uint32_t length;
	bool loaded, corrupt;
	int err;
};

struct load_batch {
	struct drive_job io;
	struct job job;
	size_t count;
	struct load loads[BATCH_PAGES];
};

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

/* From now on the page comes from the object, or else it needs a new save. */
static void give_up_slot(struct engine *engine, struct page *page)
{
	struct node *node = page->node;

	page_set_slot(engine, page, 0, 0);
	node_changed(engine, node, CHANGED_ROW);
	if (is_synced(node)) {
		node->content.origin_limit = node->row.size;
	} else {
		node->content.revision++;
		page_make_dirty(engine, page);
	}
}

bool page_rescue(struct engine *engine, struct page *page)
{
	struct node *node = page->node;
	bool in_memory =
	        (page->flags & (PAGE_RESIDENT | PAGE_DROPPING | PAGE_SAVING)) == PAGE_RESIDENT;

	/* A page that can be saved nowhere would only fill the memory. */
	if (is_synced(node) ? remote_failing(engine->remote)
	                    : !in_memory || !drive_choose(engine, 0, UINT64_MAX) ||
	                              catalog_is_offline(engine))
		return false;
	give_up_slot(engine, page);
	return true;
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
	give_up_slot(engine, page);
	return true;
}

/* Ends with -ERESTART if the slot cannot be read and the page can be had elsewhere. Waits. */
static void page_end_disk_load(struct engine *engine, const struct load *load)
{
	int err = load->err;

	if (err == -ENODEV || (!load->loaded && load->slot.length &&
	                       drive_confirm_failure(engine, load->slot.place.drive)))
		err = page_rescue(engine, load->page) ? -ERESTART : -ENODEV;
	else if (load->corrupt || (!load->loaded && disk_error_is_damage(err)))
		err = page_heal(engine, load->page) ? -ERESTART : -EIO;
	page_end_load(engine, load->page, load->length, err);
	pool_release(engine, POOL_DISK);
}

static void run_refusal(struct worker *worker, struct job *job)
{
	struct page *page = CONTAINER_OF(job, struct page, job);

	page_end_disk_load(worker->engine, &(struct load){.page = page, .err = page->error});
}

/* Ends a load that has not begun. That is left to a worker, since it waits. */
static void refuse(struct engine *engine, struct page *page, int err)
{
	page->error = (int16_t)err;
	page->job.run = run_refusal;
	pool_add(engine, POOL_DISK, &page->job, true);
}

/* Called unlocked. */
static void check_and_copy(struct load *load, const struct disk_batch *io, size_t index)
{
	const void *data = disk_batch_data(io, index);

	load->err = disk_batch_result(io, index);
	load->corrupt = !load->err && page_hash(data, load->slot.length) != load->slot.hash;
	load->loaded = !load->err && !load->corrupt;
	if (load->loaded)
		load->err = memory_write(load->file, data, load->length,
		                         page_offset(load->page->index));
}

static void start_batches(struct engine *engine, struct disk_drive *drive, bool flush);

/* Waits. */
static void finish_batch(struct engine *engine, struct load_batch *batch)
{
	struct disk_drive *drive = batch->io.drive;

	engine_unlock(engine);
	for (size_t i = 0; i < batch->count; i++)
		check_and_copy(&batch->loads[i], batch->io.batch, i);
	disk_batch_free(batch->io.batch);
	engine_lock(engine);
	engine->space->drives[drive->number].load_batches--;
	start_batches(engine, drive, false);
	for (size_t i = 0; i < batch->count; i++) {
		const struct load *load = &batch->loads[i];

		engine->counters.disk_read_bytes += load->slot.length;
		engine->counters.checksum_failures += load->corrupt;
		engine->counters.disk_errors += load->err && !load->loaded;
		page_end_disk_load(engine, load);
	}
	/* Closing the drive joins its threads, and this one may just have waited for a probe. */
	drive->users--;
	free(batch);
}

static void run_finish(struct worker *worker, struct job *job)
{
	finish_batch(worker->engine, CONTAINER_OF(job, struct load_batch, job));
}

/* A drive's thread that has no other load to look after spares the reader a change of threads. */
static void batch_read(struct drive_job *io, bool on_drive_thread)
{
	struct load_batch *batch = CONTAINER_OF(io, struct load_batch, io);
	struct drive_work *work = &io->engine->space->drives[io->drive->number];

	work->reading--;
	if (on_drive_thread)
		start_batches(io->engine, io->drive, true);
	if (on_drive_thread && work->load_batches == 1) {
		finish_batch(io->engine, batch);
		return;
	}
	batch->job.run = run_finish;
	pool_add(io->engine, POOL_DISK, &batch->job, true);
}

/* Moves queued pages to the batch, which is NULL without memory. Returns the bytes to be read. */
static size_t fill_batch(struct engine *engine, struct disk_drive *drive, struct load_batch *batch)
{
	struct drive_work *work = &engine->space->drives[drive->number];
	size_t bytes = 0;

	for (struct page *page; bytes < BATCH_BYTES && (page = page_queue_first(&work->loads));) {
		const struct content *content = &page->node->content;
		const struct slot *slot = &content->slots[page->slot - 1];

		if (batch && (batch->count == BATCH_PAGES ||
		              bytes + footprint(slot->length) > DISK_BUFFER_SIZE))
			break;
		list_remove(&page->job.link);
		work->queued_bytes -= footprint(slot->length);
		if (node_is_abandoned(engine, page->node)) {
			refuse(engine, page, -ESTALE);
		} else if (!batch || !drive_accepts(drive, DISK_READ)) {
			refuse(engine, page, batch ? -ENODEV : -ENOMEM);
		} else {
			batch->loads[batch->count++] =
			        (struct load){.page = page,
			                      .file = content->resident->file,
			                      .slot = *slot,
			                      .length = page->saved};
			bytes += footprint(slot->length);
		}
	}
	return bytes;
}

static void start_batch(struct engine *engine, struct disk_drive *drive)
{
	struct load_batch *batch = calloc(1, sizeof(*batch));
	size_t bytes = fill_batch(engine, drive, batch);
	struct disk_batch *io =
	        batch && batch->count ? disk_batch_new(drive->disk, batch->count, bytes) : NULL;

	for (size_t i = 0; batch && i < batch->count; i++) {
		struct page *page = batch->loads[i].page;

		if (io)
			disk_batch_add(io, slot_request(page->node, page->slot, DISK_READ).request);
		else
			refuse(engine, page, -ENOMEM);
	}
	if (!io) {
		free(batch);
		return;
	}
	batch->io = (struct drive_job){
	        .engine = engine, .drive = drive, .batch = io, .ended = batch_read};
	engine->space->drives[drive->number].load_batches++;
	engine->space->drives[drive->number].reading++;
	drive->users++;
	drive_submit(&batch->io);
}

/* With `flush`, or while the drive has no other, a batch need not be full. */
static void start_batches(struct engine *engine, struct disk_drive *drive, bool flush)
{
	const struct drive_work *work = &engine->space->drives[drive->number];

	while (work->load_batches < MAX_LOAD_BATCHES && work->queued_bytes &&
	       (flush || !work->reading || work->queued_bytes >= BATCH_BYTES ||
	        !list_empty(&work->loads.urgent)))
		start_batch(engine, drive);
}

void page_start_disk_load(struct engine *engine, struct page *page, bool urgent)
{
	const struct slot *slot = &page->node->content.slots[page->slot - 1];
	struct drive_work *work = &engine->space->drives[slot->place.drive];

	assert_locked(engine);
	assert_rule(S1, page->charge);
	assert_rule(S3, !(page->flags & (PAGE_LOADING | PAGE_SAVING)));
	page->flags |= PAGE_LOADING;
	page->node->content.busy++;
	pool_hold(engine, POOL_DISK);
	page_queue_add(&work->loads, page, urgent);
	work->queued_bytes += footprint(slot->length);
	start_batches(engine, &engine->drives[slot->place.drive], false);
}
