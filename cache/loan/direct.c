/*
 * --direct-writes: the kernel writes a new `cache` file straight to its memory file.
 *
 * The engine sees neither the writes nor their errors, and learns the size only afterwards. So it
 * plans for a file as large as the last one, and corrects the budget and the pages once the writer
 * has gone.
 */
#include "cache/loan/private.h"

#include "cache/data/data.h"
#include "cache/space/quotas.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"

/*
 * Whether the handle is a writer, and the only handle, of an empty `cache` file. Under a max-size
 * each write has to be seen, so that it can be refused.
 */
static bool is_fresh_cache_file(const struct handle *handle)
{
	const struct node *node = handle->node;

	return handle->writable && node->class == CLASS_CACHE && !node->row.size &&
	       node->handles == 1 && !node->content.resident && !(node->state & NODE_FROZEN) &&
	       !node_is_bounded(node);
}

/* Waits. */
static uint64_t times_full(struct engine *engine)
{
	engine_unlock(engine);
	uint64_t times = memory_times_full(engine->memory);

	engine_lock(engine);
	return times;
}

/* Waiting for the allowance is the only thing that slows direct writers when memory is short. */
bool direct_writes_begin(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	uint64_t bytes =
	        max_u64(min_u64(engine->loans->direct_estimate, engine->memory_budget.limit / 4),
	                ENGINE_PAGE);

	if (!engine->loans->passthrough.direct_writes || !memory_facts(engine->memory)->bounded ||
	    !is_fresh_cache_file(handle) || content_prepare_change(engine, node) ||
	    !loan_make_room(engine, node, bytes))
		return false;
	uint64_t times = times_full(engine);

	while (!memory_has_room(engine, node, bytes)) {
		if (memory_await_room(engine, &engine->background, node, bytes))
			return false;
		times = times_full(engine);
	}
	/* The calls above may have waited. */
	if (!is_fresh_cache_file(handle) || node->daemon_routes || resident_file_make(engine, node))
		return false;
	node->content.resident->loan.times_full = times;
	node->content.resident->loan.written_directly = true;
	handle->allowance = bytes;
	memory_expect(engine->memory, bytes);
	engine->memory_budget.used += bytes;
	return true;
}

/* A page stays charged to the cgroup of whoever allocated it, which should be the daemon. */
void direct_writes_preallocate(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct resident_file *resident = handle->node->content.resident;
	uint64_t bytes = min_u64(engine->loans->direct_estimate, handle->allowance);

	engine_unlock(engine);
	if (bytes && memory_allocate(resident->file, 0, bytes))
		bytes = 0;
	engine_lock(engine);
	resident->loan.preallocated = bytes;
}

void direct_writes_cancel(struct handle *handle)
{
	handle->engine->memory_budget.used -= handle->allowance;
	handle->allowance = 0;
	pthread_cond_broadcast(&handle->engine->space_changed);
}

void direct_writes_import(struct engine *engine, struct node *node)
{
	int err = content_import_writes(engine, node);

	/* If the tmpfs has been full meanwhile, a write may have failed and left the file short. */
	if (!err && times_full(engine) != node->content.resident->loan.times_full)
		err = -ENOSPC;
	if (err)
		content_fail_writers(engine, node, err);
	node->content.resident->loan.direct--;
	journal_note(engine, node);
	engine->loans->direct_estimate = err ? engine->loans->direct_estimate : node->row.size;
	traffic_count_written(engine, node, node->row.size);
}

/* Allocates the pages from `offset` on again, and frees those past `size`. Called unlocked. */
static int reallocate(struct memory_file *file, uint64_t offset, uint64_t size)
{
	void *buffer = offset < size ? malloc(ENGINE_PAGE) : NULL;
	int err = buffer || offset >= size ? memory_resize(file, size) : -ENOMEM;

	for (uint64_t end; !err && offset < size; offset = end) {
		end = round_up(offset + 1, ENGINE_PAGE);
		size_t length = min_u64(end, size) - offset;
		uint64_t data = 0;

		err = memory_next_data(file, offset, &data);
		if (err || data >= end)
			continue;
		err = memory_read(file, buffer, length, offset);
		if (!err)
			err = memory_punch(file, offset, end - offset);
		if (!err)
			err = memory_write(file, buffer, length, offset);
	}
	free(buffer);
	return err;
}

void direct_writes_reallocate(struct engine *engine, struct node *node)
{
	struct loan *loan = &node->content.resident->loan;
	struct memory_file *file = node->content.resident->file;
	uint64_t preallocated = memory_footprint(engine, loan->preallocated), size = node->row.size;

	loan->written_directly = false;
	journal_note(engine, node);
	/* Only a `cache` file with no committed version is safe, as a crash then leaves a miss. */
	if (preallocated == memory_footprint(engine, size) || !is_linked(node) ||
	    node->content.committed || node->class != CLASS_CACHE || node->state & NODE_FROZEN ||
	    node_freeze(engine, NULL, node))
		return;
	loan->reallocating = true;
	node->content.busy++;
	engine_unlock(engine);
	int err = reallocate(file, preallocated, size);

	engine_lock(engine);
	loan->reallocating = false;
	journal_note(engine, node);
	if (err)
		content_fail_writers(engine, node, err);
	node_thaw(engine, node);
	content_release(engine, node);
}
