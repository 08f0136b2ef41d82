/*
 * Freeing the memory of evicted pages, on a pool of threads. That waits for a commit and takes a
 * system call or two for each file, which one thread could not do at the rate of several drives.
 */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/node/offline.h"

/* A batch has at most this many pages (L5), and ends once it has this many bytes. */
#define BATCH_PAGES 256
#define BATCH_BYTES (32 * MIB)
/* Whole files are removed so many at a time, which releases the lock (L5). */
#define FILES_PER_REMOVAL 64
/* After a batch that has freed nothing, eviction goes on this much later. */
#define RETRY_DELAY (100 * MILLISECOND)

struct batch {
	struct page *pages[BATCH_PAGES];
	size_t count;
	bool must_commit;
	bool offline;      /* the catalog is, so there has been no commit */
	unsigned detached; /* files that it has yet to remove */
	uint64_t removing; /* their part of droppers.removing */
};

static int by_file_and_index(const void *a, const void *b)
{
	const struct page *first = *(struct page *const *)a, *second = *(struct page *const *)b;

	if (first->node != second->node)
		return first->node->row.ino < second->node->row.ino ? -1 : 1;
	return (first->index > second->index) - (first->index < second->index);
}

/* Takes evicting pages that need no save, or whose save has ended. */
static void take_batch(struct engine *engine, struct batch *batch)
{
	uint64_t bytes = 0;

	for (struct page *page; batch->count < BATCH_PAGES && bytes < BATCH_BYTES &&
	                        (page = page_take_droppable(engine));) {
		struct node *node = page->node;
		const struct extent *extent = version_find(node->content.committed, page->index);

		assert_rule(S2, !(page->flags & PAGE_DIRTY) && !page->pins);
		if (node->state & NODE_FROZEN) {
			page_set_evicting(engine, page, false);
			continue;
		}
		/* The committed version places the page in memory, so it must change first (V2). */
		if (extent && !extent->slot)
			node_changed(engine, node, CHANGED_PAGES);
		batch->must_commit |= !node_is_committed(engine, node);
		page_set_dropping(engine, page, true);
		node->content.busy++;
		bytes += page->charge;
		batch->pages[batch->count++] = page;
	}
	qsort(batch->pages, batch->count, sizeof(struct page *), by_file_and_index);
}

/* Frees adjacent pages of a file. If it has no others, they go with it, and need no punch. Waits.
 */
static int drop_run(struct engine *engine, struct batch *batch, struct page **pages, uint32_t count)
{
	struct node *node = pages[0]->node;
	struct resident_file *resident = node->content.resident;
	bool whole =
	        resident->pages == count && node->content.busy == count && !resident->loan.lent;
	uint64_t bytes = 0;
	int err = batch->offline ? content_withdraw(engine, node, whole) : 0;

	if (err)
		return err;
	if (!whole) {
		engine_unlock(engine);
		err = memory_punch(resident->file, page_offset(pages[0]->index),
		                   page_offset(count));
		engine_lock(engine);
	}
	if (err) {
		log_warn("cannot free a page of the memory tier: %s", strerror(-err));
		return err;
	}
	for (uint32_t i = 0; i < count; i++) {
		bytes += pages[i]->charge;
		page_left_memory(engine, pages[i]);
	}
	engine->counters.memory_evicted_bytes += bytes;
	if (whole) {
		resident_file_detach(engine, node, bytes);
		batch->detached++;
		batch->removing += bytes;
		engine->space->droppers.removing += bytes;
	}
	return 0;
}

static uint32_t run_length(const struct batch *batch, size_t at)
{
	struct page *const *pages = &batch->pages[at];
	uint32_t count = 1;

	while (at + count < batch->count && pages[count]->node == pages[0]->node &&
	       pages[count]->index == pages[0]->index + count)
		count++;
	return count;
}

/* Waits. */
static void remove_detached(struct engine *engine, struct batch *batch)
{
	memory_collect(engine);
	engine->space->droppers.removing -= batch->removing;
	batch->removing = batch->detached = 0;
}

/* Returns whether it has freed anything. Waits. */
static bool drop_batch(struct engine *engine, struct batch *batch)
{
	int err = batch->must_commit ? commit_unless_offline(engine) : 0;
	bool freed = false;

	batch->offline = err && catalog_is_offline(engine);
	err = batch->offline ? 0 : err;

	if (err)
		engine->space->saves_paused_until = clock_now() + SECOND;
	for (size_t at = 0; at < batch->count;) {
		struct node *node = batch->pages[at]->node;
		uint32_t count = run_length(batch, at);
		bool dropped = !err && !drop_run(engine, batch, &batch->pages[at], count);

		for (; count; count--, at++) {
			if (!dropped)
				page_set_dropping(engine, batch->pages[at], false);
			node_signal(engine, node);
			content_release(engine, node);
		}
		freed |= dropped;
		if (batch->detached == FILES_PER_REMOVAL)
			remove_detached(engine, batch);
	}
	remove_detached(engine, batch);
	return freed;
}

static void start_dropper(struct engine *engine);

static void run_dropper(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	const struct list *droppable = &memory_usage(engine)->droppable;

	for (bool freed = true; freed && !engine->halting && !list_empty(droppable);) {
		struct batch batch = {.count = 0};

		take_batch(engine, &batch);
		/* Another thread joins in only for what a batch leaves, so that batches stay full.
		 */
		start_dropper(engine);
		freed = drop_batch(engine, &batch);
		timer_wake(engine, TIMER_RECLAIM_MEMORY, freed ? 0 : RETRY_DELAY);
	}
	job->run = NULL;
	engine->space->droppers.running--;
}

static void start_dropper(struct engine *engine)
{
	struct droppers *droppers = &engine->space->droppers;
	struct job *job = droppers->jobs;

	if (droppers->running == MAX_DROPPERS || list_empty(&memory_usage(engine)->droppable))
		return;
	while (job->run)
		job++;
	job->run = run_dropper;
	droppers->running++;
	pool_add(engine, POOL_DROP, job, false);
}

void droppers_wake(struct engine *engine)
{
	if (!engine->space->droppers.running)
		start_dropper(engine);
}
