/* Gets, ranges and views. They differ only in which bytes they want, and where those go. */
#include "client/call.h"

#include <sys/mman.h>

#define SHORT_SLICE_BYTES MIB

static bool is_view(const struct call *call)
{
	return call->plan->op == WIRE_VIEW;
}

static uint64_t offset_of(const struct call *call, const struct tierfs_item *item)
{
	return call->plan->op == WIRE_RANGE ? item->offset : 0;
}

/* Asks for the pieces of the files that are in slots. False if the frame fills up first. */
static bool fill_transfers(struct call *call, struct frame *frame)
{
	for (struct transfer *transfer; (transfer = call_transfer(call));) {
		const struct tierfs_item *item = &call->items[transfer->item];
		struct wire_step step = {
		        .op = WIRE_READ,
		        .slot = transfer->slot,
		        .offset = offset_of(call, item) + transfer->done,
		        .length = min_u64(transfer->length - transfer->done, frame_room(frame)),
		};

		if (item->status != ITEM_PENDING || transfer->done == transfer->length) {
			if (!call_end_transfer(call, frame, WIRE_CLOSE))
				return false;
			continue;
		}
		if (!step.length || !frame_add(frame, transfer->item, "", step))
			return false;
		frame->bounce_used += step.length;
		transfer->done += step.length;
	}
	return true;
}

/*
 * Small items take the daemon as long to open as the client to copy. Each side idles for one
 * request of a call, so those requests are short. Large items need enough to share among threads.
 */
static bool slice_is_full(size_t items, uint64_t bytes)
{
	return bytes >= (bytes < items * MIN_PARALLEL_COPY ? SHORT_SLICE_BYTES : CALL_SLICE_BYTES);
}

/*
 * Returns the end of the items that the next request opens. The first request is short, so that
 * copying starts soon.
 */
static size_t slice_end(const struct call *call)
{
	size_t end = call->progress.next;
	size_t max_items = end ? WIRE_MAX_FDS : WIRE_MAX_FDS / 8;
	uint64_t bytes = 0;

	for (size_t taken = 0;
	     taken < max_items && !slice_is_full(taken, bytes) && call_seek(call, &end);
	     taken++, end++)
		if (!is_view(call))
			bytes += min_u64(buffers_length(&call->items[end]), CALL_SLICE_BYTES);
	return end;
}

static void fill(struct call *call, struct frame *frame)
{
	size_t *next = &call->progress.next;

	if (!fill_transfers(call, frame) || !call_seek(call, next))
		return;

	size_t end = slice_end(call);

	call_hint(call, frame, end);
	while (call_seek(call, next) && *next < end) {
		const struct tierfs_item *item = &call->items[*next];
		struct wire_step step = {
		        .op = call->plan->op,
		        .offset = offset_of(call, item),
		        .length = buffers_length(item),
		};

		if (!call_add_keyed(call, frame, *next, step))
			return;
		++*next;
	}
}

/* Completes an item whose last byte has arrived, and makes a copied view read-only. */
static void complete(struct call *call, const struct answer *answer)
{
	struct tierfs_item *item = answer->item;
	bool seal = is_view(call) && item->status == ITEM_PENDING;
	int err = seal && mprotect(item->data, item->length, PROT_READ) ? -errno : 0;

	call_complete_item(call, answer->index, err, NULL);
}

static void take_bytes(struct call *call, const struct answer *answer, uint64_t at, uint64_t length)
{
	if (!answer->bytes || answer->result->length != length)
		call_complete_item(call, answer->index, -EPROTO, NULL);
	else
		buffers_scatter(&call->progress.cursor, answer->item, at, answer->bytes, length);
}

/* A file that cannot be lent is viewed through a private copy. */
static void map_view(struct call *call, const struct answer *answer)
{
	buffers_unmap(answer->item); /* an attempt on a broken connection may have left one */

	int err = buffers_map(answer->item, answer->fd, answer->result->size, answer->fd < 0);

	if (err || answer->fd >= 0)
		call_complete_item(call, answer->index, err, NULL);
}

static void on_opened(struct call *call, const struct answer *answer)
{
	const struct wire_result *result = answer->result;
	struct tierfs_item *item = answer->item;
	uint64_t length = call->plan->op == WIRE_RANGE ? answer->step->length : result->size;

	item->size = result->size;
	/* A hint may have seen a lower tier, which is where the file really came from. */
	if (result->tier > item->tier || result->status)
		item->tier = result->tier;
	if (result->has & WIRE_HAS_SLOT)
		call_push_transfer(call, answer, length);
	if (is_view(call) && item->status == ITEM_PENDING)
		map_view(call, answer);
	else if (length > answer->step->length)
		call_complete_item(call, answer->index, -EMSGSIZE, NULL);

	if (item->status != ITEM_PENDING || (result->has & WIRE_HAS_SLOT))
		return;
	if (answer->fd >= 0) {
		call_copy(call, answer, answer->step->offset, length);
		return;
	}
	take_bytes(call, answer, 0, length);
	complete(call, answer);
}

static void on_result(struct call *call, const struct answer *answer)
{
	const struct wire_step *step = answer->step;

	if (step->op == WIRE_CLOSE)
		complete(call, answer);
	else if (step->op != WIRE_READ)
		on_opened(call, answer);
	else if (answer->item->status == ITEM_PENDING)
		take_bytes(call, answer, step->offset - offset_of(call, answer->item),
		           step->length);
}

static void copied(struct call *call, const struct copy *copy)
{
	call_complete_item(call, copy->index, copy->status, NULL);
}

const struct plan plan_get = {fill, on_result, copied, WIRE_GET, .moves_bytes = true};
const struct plan plan_read = {fill, on_result, copied, WIRE_RANGE, .moves_bytes = true};
const struct plan plan_view = {fill, on_result, copied, WIRE_VIEW, .moves_bytes = false};
