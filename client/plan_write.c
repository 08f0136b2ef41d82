/*
 * Puts, reservations and writes in place.
 *
 * A small put is a single step. A large one is created ahead of time, filled, and then published.
 * Small puts and publications are sent in the order of the items, so the last put of a key wins.
 */
#include "client/call.h"

#include "client/ticket.h"

#include <assert.h>
#include <string.h>

/* Files created ahead count as loans, and loans may take only half of the memory tier. */
#define AHEAD_BYTES (2 * CALL_SLICE_BYTES)

static bool is_commit(const struct call *call)
{
	return call->plan == &plan_commit;
}

static bool has_slot(const struct call *call, const struct tierfs_item *item)
{
	return call->plan->reserved && ticket_generation(item->ticket) == call->generation;
}

static bool needs_creating(const struct call *call, const struct tierfs_item *item)
{
	if (is_commit(call) && (has_slot(call, item) || item->ticket == TICKET_SPENT))
		return false;
	return buffers_length(item) > WIRE_SMALL_PUT;
}

/* Adds a step, and copies the item's bytes from `at` into the bounce buffer. */
static bool add_bytes(struct call *call, struct frame *frame, size_t index, uint64_t at,
                      struct wire_step step)
{
	const struct tierfs_item *item = &call->items[index];

	assert(step.length <= frame_room(frame));
	step.at = (uint32_t)frame->bounce_used;
	if (!frame_add(frame, index, step.op == WIRE_PUT ? item->key : "", step))
		return false;
	buffers_gather(&call->progress.cursor, item, at, frame->bounce + step.at, step.length);
	frame->bounce_used += step.length;
	return true;
}

/* Sends what is left of the transfer to `offset` in its file. False if the frame fills up first. */
static bool stream(struct call *call, struct frame *frame, struct transfer *transfer, size_t index,
                   uint64_t offset)
{
	while (transfer->done < transfer->length && call->items[index].status == ITEM_PENDING) {
		struct wire_step step = {
		        .op = WIRE_WRITE,
		        .slot = transfer->slot,
		        .offset = offset + transfer->done,
		        .length = min_u64(transfer->length - transfer->done, frame_room(frame)),
		};

		if (!step.length || !add_bytes(call, frame, index, transfer->done, step))
			return false;
		transfer->done += step.length;
	}
	return true;
}

static bool publish_reserved(struct call *call, struct frame *frame, size_t index)
{
	struct tierfs_item *item = &call->items[index];
	struct wire_step step = {.op = WIRE_PUBLISH, .slot = ticket_slot(item->ticket)};

	if (!frame_add(frame, index, "", step))
		return false;
	/* If the mapping cannot be replaced, the daemon sees that and publishes a copy. */
	if (buffers_detach(item) == 0)
		item->ticket = TICKET_SPENT;
	else
		item->ticket = TICKET_PRIVATE;
	return true;
}

static void forget_open(struct call *call, const struct tierfs_item *item)
{
	call->progress.open_count--;
	call->progress.open_bytes -= min_u64(buffers_length(item), AHEAD_BYTES);
}

static bool publish_created(struct call *call, struct frame *frame, struct transfer *transfer)
{
	const struct tierfs_item *item = &call->items[transfer->item];

	if (!stream(call, frame, transfer, transfer->item, 0) ||
	    !call_end_transfer(call, frame,
	                       item->status == ITEM_PENDING ? WIRE_PUBLISH : WIRE_CLOSE))
		return false;
	forget_open(call, item);
	return true;
}

/* Sends or publishes an item. Returns false if the frame is full or its file is not yet open. */
static bool put_item(struct call *call, struct frame *frame, size_t index)
{
	const struct tierfs_item *item = &call->items[index];
	struct transfer *transfer = call_transfer(call);

	if (transfer && transfer->item == index)
		return publish_created(call, frame, transfer);
	if (is_commit(call) && item->ticket == TICKET_SPENT)
		call_complete_item(
		        call, index, -ENOTCONN,
		        "the daemon went away during the commit; reserve and fill it again");
	if (item->status != ITEM_PENDING)
		return true;
	if (has_slot(call, item))
		return publish_reserved(call, frame, index);

	struct wire_step step = {.op = WIRE_PUT, .length = buffers_length(item)};

	return step.length <= min_u64(WIRE_SMALL_PUT, frame_room(frame)) &&
	       add_bytes(call, frame, index, 0, step);
}

static void create_ahead(struct call *call, struct frame *frame)
{
	struct progress *progress = &call->progress;
	uint64_t bytes = 0;

	progress->ahead = max_u64(progress->ahead, progress->next);
	for (size_t added = 0; call_seek(call, &progress->ahead); progress->ahead++) {
		const struct tierfs_item *item = &call->items[progress->ahead];
		struct wire_step step = {.op = WIRE_CREATE, .length = buffers_length(item)};

		if (!needs_creating(call, item))
			continue;
		if (added == WIRE_MAX_FDS / 2 || bytes >= CALL_SLICE_BYTES ||
		    progress->open_count == CALL_MAX_TRANSFERS ||
		    progress->open_bytes >= AHEAD_BYTES ||
		    !call_add_keyed(call, frame, progress->ahead, step))
			return;
		added++;
		bytes += min_u64(step.length, AHEAD_BYTES);
		progress->open_count++;
		progress->open_bytes += min_u64(step.length, AHEAD_BYTES);
	}
}

static void fill_put(struct call *call, struct frame *frame)
{
	size_t *next = &call->progress.next;

	while (*next < call->count && put_item(call, frame, *next))
		++*next;
	create_ahead(call, frame);
}

static void on_put_result(struct call *call, const struct answer *answer)
{
	const struct wire_result *result = answer->result;
	uint8_t op = answer->step->op;

	if (op == WIRE_PUT || op == WIRE_PUBLISH) {
		answer->item->size = result->size;
		call_complete_item(call, answer->index, 0, NULL);
	} else if (op == WIRE_CREATE && !(result->has & WIRE_HAS_SLOT)) {
		call_complete_item(call, answer->index, -EPROTO, NULL);
		forget_open(call, answer->item);
	} else if (op == WIRE_CREATE) {
		call_push_transfer(call, answer,
		                   result->has & WIRE_HAS_FD ? 0 : answer->step->length);
		if (answer->fd >= 0)
			call_copy(call, answer, 0, answer->step->length);
	}
}

/*
 * ENOSPC can mean that another client overfilled the memory tier. Only the daemon can reclaim that
 * space, so the data is sent again through the bounce buffers.
 */
static void copied(struct call *call, const struct copy *copy)
{
	if (copy->status == -ENOSPC)
		call_transfer_of(call, copy->index)->length = copy->length;
	else if (copy->status)
		call_complete_item(call, copy->index, copy->status, NULL);
}

static void fill_reserve(struct call *call, struct frame *frame)
{
	size_t *next = &call->progress.next;

	while (call_transfer(call))
		if (!call_end_transfer(call, frame, WIRE_CLOSE))
			return;
	for (size_t added = 0; added < WIRE_MAX_FDS && call_seek(call, next); added++, ++*next) {
		struct wire_step step = {.op = WIRE_RESERVE, .length = call->items[*next].length};

		if (!call_add_keyed(call, frame, *next, step))
			return;
	}
}

static void on_reserve_result(struct call *call, const struct answer *answer)
{
	struct tierfs_item *item = answer->item;
	bool in_slot = answer->result->has & WIRE_HAS_SLOT;

	if (item->status == ITEM_PENDING)
		call_complete_item(call, answer->index,
		                   buffers_map(item, answer->fd, item->length, true), NULL);
	if (item->status == 0)
		item->ticket = in_slot ? ticket_for(call->generation, answer->result->slot)
		                       : TICKET_PRIVATE;
	else if (in_slot)
		call_push_transfer(call, answer, 0);
}

static void fill_discard(struct call *call, struct frame *frame)
{
	for (size_t *next = &call->progress.next; call_seek(call, next); ++*next) {
		const struct tierfs_item *item = &call->items[*next];
		struct wire_step step = {.op = WIRE_CLOSE, .slot = ticket_slot(item->ticket)};

		if (!has_slot(call, item))
			call_complete_item(call, *next, 0, NULL);
		else if (!frame_add(frame, *next, "", step))
			return;
	}
}

static void on_discard_result(struct call *call, const struct answer *answer)
{
	call_complete_item(call, answer->index, 0, NULL);
}

/*
 * Writes in place are grouped into runs of items with the same key. The file is opened, written and
 * closed once for each run. The close completes the run's items, because only then does the data
 * survive a crash of the daemon. Here `ahead` is the run's end, and `open_bytes` the file's size.
 */

static size_t run_end(const struct call *call, size_t first)
{
	size_t end = first;

	while (call_seek(call, &end) && strcmp(call->items[end].key, call->items[first].key) == 0)
		end++;
	return end;
}

static void complete_run(struct call *call, size_t first, size_t end, int status)
{
	for (size_t i = first; i < end; i++)
		call_complete_item(call, i, status, NULL);
}

static void write_run(struct call *call, struct frame *frame, struct transfer *transfer)
{
	struct progress *progress = &call->progress;

	for (; progress->next < progress->ahead; progress->next++, transfer->done = 0) {
		struct tierfs_item *item = &call->items[progress->next];

		if (item->status != ITEM_PENDING)
			continue;
		if (!transfer->done)
			transfer->length = buffers_length(item);
		item->size = progress->open_bytes;
		if (!wire_fits(item->offset, transfer->length, item->size))
			call_complete_item(call, progress->next, -ERANGE, NULL);
		if (!stream(call, frame, transfer, progress->next, item->offset))
			return;
	}
	call_end_transfer(call, frame, WIRE_CLOSE);
}

static void fill_write(struct call *call, struct frame *frame)
{
	struct progress *progress = &call->progress;
	struct transfer *transfer = call_transfer(call);

	if (transfer) {
		write_run(call, frame, transfer);
	} else if (!progress->open_count && call_seek(call, &progress->next) &&
	           call_add_keyed(call, frame, progress->next,
	                          (struct wire_step){.op = WIRE_EDIT})) {
		progress->open_count = 1;
		progress->ahead = run_end(call, progress->next);
	}
}

static void on_write_result(struct call *call, const struct answer *answer)
{
	struct progress *progress = &call->progress;
	const struct wire_result *result = answer->result;

	if (answer->step->op == WIRE_WRITE)
		return;
	if (result->has & WIRE_HAS_SLOT) {
		progress->open_bytes = result->size;
		call_push_transfer(call, answer, 0);
		return;
	}
	complete_run(call, answer->index, progress->ahead, result->status);
	progress->open_count = 0;
}

const struct plan plan_put = {.fill = fill_put,
                              .on_result = on_put_result,
                              .copied = copied,
                              .moves_bytes = true,
                              .writes = true};
const struct plan plan_commit = {.fill = fill_put,
                                 .on_result = on_put_result,
                                 .copied = copied,
                                 .writes = true,
                                 .reserved = true};
const struct plan plan_reserve = {
        .fill = fill_reserve, .on_result = on_reserve_result, .reserved = true};
const struct plan plan_discard = {
        .fill = fill_discard, .on_result = on_discard_result, .reserved = true};
const struct plan plan_write = {
        .fill = fill_write, .on_result = on_write_result, .moves_bytes = true};
