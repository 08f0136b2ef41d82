/* Changing a file's bytes: writes, truncation and fallocate. */
#include "cache/data/private.h"

#include "cache/node/commit.h"
#include "cache/space/space.h"

#include <fcntl.h>

static int freeze(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = 0;

	while (!err && node->state & NODE_FROZEN)
		err = node_wait(engine, node, caller);
	if (!err)
		node->state |= NODE_FROZEN;
	return err;
}

static void thaw(struct engine *engine, struct node *node)
{
	node->state &= ~NODE_FROZEN;
	node_signal(engine, node);
}

/* A half-rewritten `cache` file must be a miss after a crash, so its versions go first. */
int content_prepare_change(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	bool is_promised = content->committed || content->durable || content->withdrawing;

	if (node->class != CLASS_CACHE || !is_promised) {
		node->state |= NODE_WRITTEN;
		return 0;
	}
	int err = freeze(engine, NULL, node);

	node->state |= NODE_WRITTEN;
	content->withdrawing = true;
	node_set_committed(engine, node, NULL);
	node_set_durable(engine, node, NULL);
	if (!err)
		err = commit(engine);
	content->withdrawing = err != 0;
	thaw(engine, node);
	return err;
}

struct write {
	struct node *node;
	uint64_t offset, end;
	bool keeps_size;  /* -ERESTART if the file has shrunk below `end` by the write's turn */
	const void *data; /* NULL for zeros */
	void (*accepted)(void *context);
	void *context;
	bool answered;   /* `accepted` was called before the copy */
	bool tmpfs_full; /* the budget had room for the last attempt, and the tmpfs had not */
	uint32_t first, count;
	struct page *pages[2];
};

static uint32_t charge_after(const struct engine *engine, const struct write *write,
                             const struct page *page, uint32_t index)
{
	uint32_t span = page_span(index, max_u64(write->node->row.size, write->end));

	return (uint32_t)max_u64(memory_footprint(engine, span), page ? page->charge : 0);
}

/* A `cache` page reserves only once it is on its way to the disk. */
static uint32_t reservation_after(const struct write *write, const struct page *page,
                                  uint32_t index)
{
	uint32_t length = (uint32_t)max_u64(page_span(index, write->end), page ? page->length : 0);

	if (write->node->class == CLASS_CACHE && !(page && page->reserved))
		return 0;
	return (uint32_t)max_u64(footprint(length), page ? page->reserved : 0);
}

/* Returns with the pages resident or holes, and room for all that the write adds. */
static int await_turn(struct engine *engine, const struct caller *caller, const struct write *write)
{
	struct node *node = write->node;

	for (;;) {
		uint64_t memory = 0, disk = 0;
		bool copying = false;
		int err = content_prepare_change(engine, node);

		if (!err)
			err = pages_load(engine, caller, node, write->first,
			                 write->first + write->count);
		if (err)
			return err == -ESTALE ? -EIO : err;
		if (write->keeps_size && write->end > node->row.size)
			return -ERESTART;
		memory_measure(engine);
		for (uint32_t index = write->first; index < write->first + write->count; index++) {
			const struct page *page = page_find(node, index);

			copying |= page && page->flags & PAGE_COPYING;
			memory += charge_after(engine, write, page, index) -
			          (page ? page->charge : 0);
			disk += reservation_after(write, page, index) - (page ? page->reserved : 0);
		}
		if (copying)
			err = node_wait(engine, node, caller);
		else if (disk && !disk_has_room(engine, disk))
			err = disk_await_room(engine, caller, node, disk);
		else if (!memory_has_room(engine, node, memory))
			err = memory_await_room(engine, caller, node, memory);
		else
			return 0;
		if (err)
			return err;
	}
}

static int begin_write(struct engine *engine, struct write *write)
{
	struct node *node = write->node;
	int err = resident_file_make(engine, node);

	for (uint32_t i = 0; !err && i < write->count; i++)
		err = page_make(node, write->first + i, &write->pages[i]);
	if (err)
		return err;
	for (uint32_t i = 0; i < write->count; i++) {
		struct page *page = write->pages[i];

		page_pin(engine, page);
		page->writers++;
		page_set_charge(engine, page, charge_after(engine, write, page, page->index));
		page_set_reserved(engine, page, reservation_after(write, page, page->index));
		page_make_dirty(engine, page);
		/* Without a name, it gets no checkpoint that would free the old slot. */
		if (!is_linked(node))
			page_set_slot(engine, page, 0, 0);
	}
	content_changed(engine, node);
	return 0;
}

/* `end` is as far as the bytes may have got. */
static void end_write(struct engine *engine, const struct write *write, uint64_t end)
{
	struct node *node = write->node;
	int64_t mtime = node->row.mtime, ctime = node->row.ctime;

	node->row.size = max_u64(node->row.size, end);
	content_changed(engine, node);
	/* The write is dated when it began, as its client may have closed the file by now. */
	node->row.mtime = mtime;
	node->row.ctime = ctime;
	for (uint32_t i = 0; i < write->count; i++) {
		struct page *page = write->pages[i];

		page->length = (uint32_t)max_u64(page->length, page_span(page->index, end));
		if (!--page->writers && page->flags & PAGE_COPYING)
			node_signal(engine, node);
		page_unpin(engine, page);
	}
}

static void drop_privileges(struct engine *engine, const struct caller *caller, struct node *node)
{
	uint32_t bits = S_ISUID | (node->row.mode & S_IXGRP ? S_ISGID : 0);

	if (caller->uid && node->row.mode & bits) {
		node->row.mode &= ~bits;
		node_invalidate(engine, node);
	}
}

int content_await_append(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = 0;

	node_hold(node);
	while (!err && node->content.append_pending)
		err = node_wait(engine, node, caller);
	node_release(node);
	return node->content.append_pending ? err : 0;
}

/*
 * If a sole writer's append fails, the file is merely shorter, and nobody has read the rest. While
 * the tmpfs is short of space that is too likely, and the writer should hear of it from write().
 */
static bool may_answer_first(const struct engine *engine, const struct write *write)
{
	const struct node *node = write->node;

	return write->accepted && write->offset == node->row.size && node->handles == 1 &&
	       !node->content.resident->loan.lent && !node->content.append_pending &&
	       engine->memory_budget.limit == engine->memory_budget.size;
}

void content_fail_writers(struct engine *engine, struct node *node, int err)
{
	if (node->content.write_error)
		return;
	node->content.write_error = err == -EINTR || err == -ETIMEDOUT ? -EIO : err;
	log_error("cannot store a write to %s: %s%s", node_display_path(node).text, strerror(-err),
	          node->class == CLASS_CACHE ? "; it is dropped" : "");
	node_invalidate(engine, node);
	if (node->class == CLASS_CACHE && is_linked(node)) {
		engine->counters.dropped_files++;
		node_remove(engine, node, true);
	}
}

/* Puts the bytes in the memory file. Waits. */
static int store(struct engine *engine, const struct caller *caller, struct write *write)
{
	struct node *node = write->node;
	uint64_t length = write->end - write->offset, reached = write->end;
	int err = await_turn(engine, caller, write);

	write->tmpfs_full = false;
	if (!err)
		err = begin_write(engine, write);
	if (err)
		return err;
	struct memory_file *file = node->content.resident->file;
	bool answer = may_answer_first(engine, write);

	write->answered |= answer;
	node->content.append_pending |= answer;
	drop_privileges(engine, caller, node);
	engine_unlock(engine);
	if (answer)
		write->accepted(write->context);
	err = write->data ? memory_write(file, write->data, length, write->offset)
	                  : memory_punch(file, write->offset, length);
	write->tmpfs_full = err == -ENOSPC;
	if (err && memory_size(file, &reached))
		reached = 0;
	engine_lock(engine);
	end_write(engine, write, min_u64(reached, write->end));
	if (!caller->is_kernel && is_linked(node))
		node_invalidate(engine, node);
	return err;
}

static int store_evicting(struct engine *engine, const struct caller *caller, struct write *write)
{
	struct caller patient = *caller;
	int64_t full_since = 0;
	int err = store(engine, caller, write);

	/* A client that has its answer can no longer give up. */
	if (write->answered)
		patient.cancel = (struct cancel){.context = caller->cancel.context};
	while (write->tmpfs_full &&
	       !(err = memory_await_eviction(engine, &patient, write->node,
	                                     write->end - write->offset, &full_since)))
		err = store(engine, &patient, write);
	return err;
}

/* Calls write.accepted, unlocked, if and only if it returns 0. */
static int write_locked(struct engine *engine, const struct caller *caller, struct write write)
{
	struct node *node = write.node;

	write.first = (uint32_t)(write.offset / ENGINE_PAGE);
	write.count = pages_in(write.end) - write.first;
	int err = content_await_append(engine, caller, node);

	if (!err)
		err = node->content.write_error ? node->content.write_error
		                                : store_evicting(engine, caller, &write);

	if (!err && write.data)
		engine->counters.written_bytes += write.end - write.offset;
	if (err && err != -ERESTART && (write.answered || node->class == CLASS_CACHE))
		content_fail_writers(engine, node, err);
	if (write.answered) {
		node->content.append_pending = false;
		node_signal(engine, node);
		return 0;
	}
	if (!err && write.accepted) {
		engine_unlock(engine);
		write.accepted(write.context);
		engine_lock(engine);
	}
	return err;
}

int engine_write_behind(struct handle *handle, const struct caller *caller, uint64_t offset,
                        const void *data, size_t length, void (*accepted)(void *context),
                        void *context)
{
	struct engine *engine = handle->engine;
	struct write write = {.node = handle->node,
	                      .offset = offset,
	                      .end = offset + length,
	                      .data = data,
	                      .accepted = accepted,
	                      .context = context};

	if (!handle->writable || length > ENGINE_PAGE)
		return handle->writable ? -EINVAL : -EBADF;
	if (offset > ENGINE_MAX_FILE_SIZE - length)
		return -EFBIG;
	if (!length) {
		if (accepted)
			accepted(context);
		return 0;
	}
	engine_lock(engine);
	return unlock_and_return(engine, write_locked(engine, caller, write));
}

int engine_write(struct handle *handle, const struct caller *caller, uint64_t offset,
                 const void *data, size_t length)
{
	return engine_write_behind(handle, caller, offset, data, length, NULL, NULL);
}

static void cut_to(struct engine *engine, struct node *node, uint64_t size)
{
	struct content *content = &node->content;

	content->truncations++;
	content->origin_limit = min_u64(content->origin_limit, size);
	content_cut(engine, node, pages_in(size));
	struct page *last =
	        size % ENGINE_PAGE ? page_find(node, (uint32_t)(size / ENGINE_PAGE)) : NULL;

	if (last) {
		last->length = (uint32_t)min_u64(last->length, size % ENGINE_PAGE);
		last->saved = (uint32_t)min_u64(last->saved, size % ENGINE_PAGE);
		last->flags &= ~PAGE_HASHED;
	}
}

/* With the file frozen and idle. */
static int resize(struct engine *engine, struct node *node, uint64_t size)
{
	struct content *content = &node->content;
	bool shrinks = size < node->row.size;

	if (shrinks)
		cut_to(engine, node, size);
	node->row.size = size;
	content_changed(engine, node);
	node_changed(engine, node, CHANGED_ROW);
	if (!content->resident)
		return 0;
	struct memory_file *file = content->resident->file;

	content->busy++;
	/* V2. Should this fail, recovery finds the memory file too short, and does without it. */
	int err = shrinks && node->state & NODE_IN_CATALOG && node->class != CLASS_CACHE
	                  ? commit(engine)
	                  : 0;

	engine_unlock(engine);
	int resized = memory_resize(file, size);

	engine_lock(engine);
	content_release(engine, node);
	return err ? err : resized;
}

static int truncate_file(struct engine *engine, const struct caller *caller, struct node *node,
                         uint64_t size, bool only_grow)
{
	int err = size > ENGINE_MAX_FILE_SIZE ? -EFBIG : 0;

	if (!err && is_mapped_writable(node))
		err = content_import_writes(engine, node);
	if (err || size == node->row.size || (only_grow && size < node->row.size))
		return err;
	err = content_prepare_change(engine, node);
	if (!err)
		err = freeze(engine, caller, node);
	if (err)
		return err;
	while (!err && node->content.busy)
		err = node_wait(engine, node, caller);
	if (!err && !(only_grow && size <= node->row.size))
		err = resize(engine, node, size);
	thaw(engine, node);
	return err;
}

int content_truncate(struct engine *engine, const struct caller *caller, struct node *node,
                     uint64_t size)
{
	return truncate_file(engine, caller, node, size, false);
}

static bool may_become_hole(const struct node *node, const struct page *page, uint64_t offset,
                            uint64_t end)
{
	return offset == page_offset(page->index) && end - offset == ENGINE_PAGE && !page->pins &&
	       offset >= node->content.origin_limit &&
	       !(node->state & (NODE_FROZEN | NODE_WRITING_BACK)) &&
	       !(page->flags & (PAGE_RESIDENT | PAGE_LOADING | PAGE_SAVING));
}

/* Holes are left alone, so this costs what the range holds and not what it spans. */
static int zero_range(struct engine *engine, const struct caller *caller, struct node *node,
                      uint64_t offset, uint64_t end)
{
	const struct content *content = &node->content;
	int err = is_mapped_writable(node) ? content_import_writes(engine, node) : 0;

	if (!err)
		err = content_prepare_change(engine, node);
	while (!err && offset < min_u64(end, node->row.size)) {
		uint32_t index = (uint32_t)(offset / ENGINE_PAGE), at = page_seek(node, index);
		uint64_t stop = min_u64(page_offset(index + 1), min_u64(end, node->row.size));
		struct page *page = page_find(node, index);

		if (!page && page_offset(index) >= content->origin_limit) {
			stop = at < content->page_count ? page_offset(content->pages[at]->index)
			                                : end;
		} else if (page && may_become_hole(node, page, offset, stop)) {
			page_set_slot(engine, page, 0, 0);
			content_changed(engine, node);
		} else if (page_source(node, page, index) != TIER_NONE) {
			struct write write = {node, offset, stop, .keeps_size = true};

			err = write_locked(engine, caller, write);
		}
		if (err == -ERESTART)
			err = 0;
		else
			offset = stop;
	}
	return err;
}

/* Nothing is allocated, as writes reserve for themselves; but what can never fit is refused. */
static int check_could_fit(const struct engine *engine, const struct node *node, uint64_t length)
{
	uint64_t taken =
	        excess(engine->disk_budget.used, stored_totals(engine)->droppable_bytes +
	                                                 stored_totals(engine)->backlog_bytes);
	uint64_t room =
	        excess(engine->disk_budget.limit, taken) + node->content.page_count * ENGINE_PAGE;

	return length > room + (node->class == CLASS_CACHE ? engine->memory_budget.limit : 0)
	               ? -ENOSPC
	               : 0;
}

int engine_fallocate(struct handle *handle, const struct caller *caller, int mode, uint64_t offset,
                     uint64_t length)
{
	const int zeroing = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE;
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	if (mode & ~(FALLOC_FL_KEEP_SIZE | zeroing))
		return -EOPNOTSUPP;
	if (!handle->writable)
		return -EBADF;
	if (length > ENGINE_MAX_FILE_SIZE || offset > ENGINE_MAX_FILE_SIZE - length)
		return -EFBIG;
	engine_lock(engine);
	int err = content_await_append(engine, caller, node);

	if (!err)
		err = mode & zeroing ? zero_range(engine, caller, node, offset, offset + length)
		                     : check_could_fit(engine, node, length);
	if (!err && !(mode & (FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE)))
		err = truncate_file(engine, caller, node, offset + length, true);
	return unlock_and_return(engine, err);
}
