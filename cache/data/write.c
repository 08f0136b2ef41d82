/* Writing to a file: waiting for its pages and for room, and copying the bytes into memory. */
#include "cache/data/private.h"

#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/node/offline.h"
#include "cache/space/quotas.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"

int node_freeze(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = 0;

	while (!err && node->state & NODE_FROZEN)
		err = node_wait(engine, node, caller);
	if (!err)
		node->state |= NODE_FROZEN;
	return err;
}

void node_thaw(struct engine *engine, struct node *node)
{
	node->state &= ~NODE_FROZEN;
	node_signal(engine, node);
}

int content_prepare_change(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	bool has_versions = content->committed || content->durable || content->withdrawing;

	assert_locked(engine);
	if (node->class != CLASS_CACHE && catalog_is_offline(engine) &&
	    catalog_await_online(engine, NULL))
		return -EIO;
	node->flushed_at = 0;
	if (node->class != CLASS_CACHE || !has_versions) {
		node->state |= NODE_WRITTEN;
		return 0;
	}
	int err = node_freeze(engine, NULL, node);

	node->state |= NODE_WRITTEN;
	content->withdrawing = true;
	node_set_committed(engine, node, NULL);
	node_set_durable(engine, node, NULL);
	if (!err)
		err = commit_or_withdraw(engine, node->row.ino);
	content->withdrawing = err != 0;
	node_thaw(engine, node);
	return err;
}

/* One write, of at most ENGINE_PAGE bytes. */
struct write {
	struct node *node;
	uint64_t offset, end;
	bool keeps_size;                 /* it gives -ERESTART rather than make the file longer */
	const void *data;                /* NULL for zeros */
	void (*accepted)(void *context); /* optional: answers the client */
	void *context;
	bool answered;         /* `accepted` was called before the copy */
	bool tmpfs_full;       /* the budget had room for the last attempt, and the tmpfs had not */
	uint32_t first, count; /* its pages */
	struct page *pages[2];
};

/* The charge that a page, which may be NULL, will have after the write. */
static uint32_t charge_after(const struct engine *engine, const struct write *write,
                             const struct page *page, uint32_t index)
{
	uint32_t span = page_span(index, max_u64(write->node->row.size, write->end));

	return (uint32_t)max_u64(memory_footprint(engine, span), page ? page->charge : 0);
}

/* The same for its reservation. A `cache` page gets one only from its save. */
static uint32_t reservation_after(const struct write *write, const struct page *page,
                                  uint32_t index)
{
	uint32_t length = (uint32_t)max_u64(page_span(index, write->end), page ? page->length : 0);

	return (uint32_t)max_u64(write->node->class == CLASS_CACHE ? 0 : footprint(length),
	                         page ? page->reserved : 0);
}

/* Refuses a write after which the disk could not hold the file for its upload. Waits. */
static int await_room_to_upload(struct engine *engine, const struct caller *caller,
                                const struct write *write)
{
	struct node *node = write->node;
	uint64_t growth = excess(write->end, max_u64(write->offset, node->row.size));

	/* An overwrite of a file that has changed already takes nothing that was not counted. */
	if (!is_synced(node) && !growth)
		return 0;
	return disk_await_room_to_change(engine, caller, node, UINT64_MAX, growth);
}

/* Returns with the pages resident or holes, and room for all that the write adds. Waits. */
static int await_pages_and_room(struct engine *engine, const struct caller *caller,
                                const struct write *write)
{
	struct node *node = write->node;

	for (;;) {
		uint64_t memory = 0, disk = 0, local = 0;
		bool copying = false;

		memory_measure(engine);
		int err = await_room_to_upload(engine, caller, write);

		if (!err)
			err = content_prepare_change(engine, node);
		if (!err)
			err = pages_load_verified(engine, caller, node, write->first,
			                          write->first + write->count);
		if (err)
			return err == -ESTALE ? -EIO : err;
		if (write->keeps_size && write->end > node->row.size)
			return -ERESTART;
		for (uint32_t index = write->first; index < write->first + write->count; index++) {
			const struct page *page = page_find(node, index);

			copying |= page && page->flags & PAGE_COPYING;
			memory += charge_after(engine, write, page, index) -
			          (page ? page->charge : 0);
			local += excess(charge_after(engine, write, page, index),
			                page ? page->counted : 0);
			disk += reservation_after(write, page, index) - (page ? page->reserved : 0);
		}
		if (copying)
			err = node_wait(engine, node, caller);
		else if (!quota_has_room(node, local))
			err = quota_await_room(engine, caller, node, local);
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

/* Takes the room (S1), and pins the pages and makes them dirty. */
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

		assert_rule(D2, !(page->flags & (PAGE_LOADING | PAGE_DROPPING)));
		assert_rule(D3, !(page->flags & PAGE_COPYING));
		page_pin(engine, page);
		page->writers++;
		page_set_charge(engine, page, charge_after(engine, write, page, page->index));
		page_set_reserved(engine, page, reservation_after(write, page, page->index));
		page_make_dirty(engine, page);
		/* A file with no name gets no write-back, which would free the old slot. */
		if (!is_linked(node))
			page_set_slot(engine, page, 0, 0);
	}
	content_changed_from(engine, node, write->offset);
	return 0;
}

/* Undoes the pins, and extends the file to `end`, which is as far as the bytes may have got. */
static void end_write(struct engine *engine, const struct write *write, uint64_t end)
{
	struct node *node = write->node;
	int64_t mtime = node->row.mtime, ctime = node->row.ctime;

	node->row.size = max_u64(node->row.size, end);
	content_changed_from(engine, node, write->offset);
	/* The write is dated when it began, as its client may have closed the file by now. */
	node->row.mtime = mtime;
	node->row.ctime = ctime;
	for (uint32_t i = 0; i < write->count; i++) {
		struct page *page = write->pages[i];

		page->length = (uint32_t)max_u64(page->length, page_span(page->index, end));
		journal_note_page(engine, page);
		if (!--page->writers && page->flags & PAGE_COPYING)
			node_signal(engine, node);
		page_unpin(engine, page);
	}
}

/* A write by anyone but root clears the setuid and setgid bits. */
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

	assert_locked(engine);
	node_hold(node);
	while (!err && node->content.append_pending)
		err = node_wait(engine, node, caller);
	node_release(node);
	return node->content.append_pending ? err : 0;
}

/*
 * Whether the client may be answered before the copy (D6). That is safe for an append through the
 * only handle: if it fails, the file is merely shorter, and nobody has read the rest. While the
 * tmpfs is short of space a failure is too likely, and the writer should hear of it from write().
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
	/* A file that is still synced is as whole as its object. */
	bool drop = node->class == CLASS_CACHE && is_linked(node) && !is_synced(node);

	assert_locked(engine);
	if (node->content.write_error)
		return;
	node->content.write_error = err == -EINTR || err == -ETIMEDOUT ? -EIO : err;
	journal_note(engine, node);
	log_error("cannot store a write to %s: %s%s", node_display_path(node).text, strerror(-err),
	          drop ? "; it is dropped" : "");
	node_invalidate(engine, node);
	if (drop) {
		engine->counters.dropped_files++;
		node_remove(engine, node, true);
	}
}

/* Makes one attempt to put the bytes in the memory file. Waits. */
static int store(struct engine *engine, const struct caller *caller, struct write *write)
{
	struct node *node = write->node;
	uint64_t length = write->end - write->offset, reached = write->end;
	int err = await_pages_and_room(engine, caller, write);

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
	/* A write that fails may have stored a part, so the file is as long as its memory file. */
	if (err && memory_size(file, &reached))
		reached = 0;
	engine_lock(engine);
	end_write(engine, write, min_u64(reached, write->end));
	if (!caller->is_kernel && is_linked(node))
		node_invalidate(engine, node);
	return err;
}

/* Calls store(), and again after an eviction for as long as the tmpfs is full. Waits. */
static int store_retrying(struct engine *engine, const struct caller *caller, struct write *write)
{
	struct caller patient = *caller;
	int64_t full_since = 0;
	int err = store(engine, caller, write);

	/* A client that has its answer can no longer give up. */
	if (write->answered) {
		patient.cancel = (struct cancel){.context = caller->cancel.context};
		patient.no_remote_wait = false;
	}
	while (write->tmpfs_full &&
	       !(err = memory_await_eviction(engine, &patient, write->node,
	                                     write->end - write->offset, &full_since)))
		err = store(engine, &patient, write);
	return err;
}

/* Calls write.accepted, unlocked, if and only if it returns 0. Waits. */
static int write_locked(struct engine *engine, const struct caller *caller, struct write write)
{
	struct node *node = write.node;

	write.first = (uint32_t)(write.offset / ENGINE_PAGE);
	write.count = pages_in(write.end) - write.first;
	int err = content_await_append(engine, caller, node);

	if (!err)
		err = node->content.write_error ? node->content.write_error
		                                : store_retrying(engine, caller, &write);

	if (!err && write.data)
		traffic_count_written(engine, node, write.end - write.offset);
	if (err && err != -ERESTART && err != -EINPROGRESS &&
	    (write.answered || node->class == CLASS_CACHE))
		content_fail_writers(engine, node, err);
	if ((write.answered || !err) && write.data)
		journal_sign(engine, caller, node);
	if (write.answered) {
		assert_rule(D6, node->content.append_pending);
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

int content_write_zeros(struct engine *engine, const struct caller *caller, struct node *node,
                        uint64_t offset, uint64_t end)
{
	struct write write = {.node = node, .offset = offset, .end = end, .keeps_size = true};

	return write_locked(engine, caller, write);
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
	handle->any_close_counts |= caller->thread != handle->thread;
	return unlock_and_return(engine, write_locked(engine, caller, write));
}

int engine_write(struct handle *handle, const struct caller *caller, uint64_t offset,
                 const void *data, size_t length)
{
	return engine_write_behind(handle, caller, offset, data, length, NULL, NULL);
}
