/* The operations that take one step an item and move no file's bytes. */
#include "client/call.h"

#include <string.h>

static struct wire_step step_for(const struct call *call, size_t index)
{
	const struct tierfs_item *item = &call->items[index];

	return (struct wire_step){
	        .op = call->plan->op, .tier = (uint8_t)item->target, .length = item->length};
}

static void fill_all(struct call *call, struct frame *frame)
{
	size_t *next = &call->progress.next;

	while (call_seek(call, next) && call_add_keyed(call, frame, *next, step_for(call, *next)))
		++*next;
}

/* Slow operations get a request for each item, so that each is answered as soon as it is done. */
static void fill_one(struct call *call, struct frame *frame)
{
	size_t *next = &call->progress.next;

	if (call_seek(call, next) && call_add_keyed(call, frame, *next, step_for(call, *next)))
		++*next;
}

static void fill_warm(struct call *call, struct frame *frame)
{
	size_t *next = &call->progress.next;

	if (call_seek(call, next) && call->items[*next].target != TIERFS_TIER_DISK)
		call_hint(call, frame, *next + 1);
	fill_one(call, frame);
}

static void fill_sync(struct call *call, struct frame *frame)
{
	uint64_t left = excess((uint64_t)call->cancel.deadline, (uint64_t)clock_now());

	if (call->cancel.deadline)
		frame->request.timeout_ms = (uint32_t)min_u64(left / MILLISECOND + 1, UINT32_MAX);
	fill_all(call, frame);
}

static void on_result(struct call *call, const struct answer *answer)
{
	answer->item->size = answer->result->size;
	answer->item->tier = answer->result->tier;
	call_complete_item(call, answer->index, 0, NULL);
}

/* The answer is the bytes that came with the result. They go to the item's `data`. */
static void on_bytes(struct call *call, const struct answer *answer)
{
	struct tierfs_item *item = answer->item;
	bool fits = answer->result->length <= item->length;

	item->size = answer->result->length;
	if (answer->bytes && fits && !answer->result->status)
		memcpy(item->data, answer->bytes, item->size);
	call_complete_item(call, answer->index,
	                   !answer->bytes ? -EPROTO
	                   : fits         ? 0
	                                  : -EMSGSIZE,
	                   fits ? NULL : "the answer is larger than the buffer");
}

const struct plan plan_limits = {.fill = fill_all, .on_result = on_bytes, .op = WIRE_LIMITS};
const struct plan plan_revision = {.fill = fill_all, .on_result = on_bytes, .op = WIRE_REVISION};
const struct plan plan_exists = {.fill = fill_all, .on_result = on_result, .op = WIRE_STAT};
const struct plan plan_locate = {.fill = fill_all, .on_result = on_result, .op = WIRE_LOCATE};
const struct plan plan_remove = {.fill = fill_all, .on_result = on_result, .op = WIRE_REMOVE};
const struct plan plan_allocate = {.fill = fill_all, .on_result = on_result, .op = WIRE_ALLOCATE};
const struct plan plan_flush = {.fill = fill_one, .on_result = on_result, .op = WIRE_FLUSH};
const struct plan plan_warm = {.fill = fill_warm, .on_result = on_result, .op = WIRE_WARM};
const struct plan plan_pin = {.fill = fill_warm, .on_result = on_result, .op = WIRE_PIN};
const struct plan plan_unpin = {.fill = fill_all, .on_result = on_result, .op = WIRE_UNPIN};
const struct plan plan_evict = {.fill = fill_one, .on_result = on_result, .op = WIRE_EVICT};
const struct plan plan_sync = {.fill = fill_sync, .on_result = on_result, .op = WIRE_SYNC};
static const struct plan plan_refresh = {
        .fill = fill_one, .on_result = on_result, .op = WIRE_REFRESH};

const struct plan *plan_for(enum tierfs_op op)
{
	static const struct plan *const plans[] = {
	        [TIERFS_EXISTS] = &plan_exists,     [TIERFS_LOCATE] = &plan_locate,
	        [TIERFS_GET] = &plan_get,           [TIERFS_READ] = &plan_read,
	        [TIERFS_PUT] = &plan_put,           [TIERFS_REMOVE] = &plan_remove,
	        [TIERFS_ALLOCATE] = &plan_allocate, [TIERFS_WRITE] = &plan_write,
	        [TIERFS_FLUSH] = &plan_flush,       [TIERFS_WARM] = &plan_warm,
	        [TIERFS_PIN] = &plan_pin,           [TIERFS_UNPIN] = &plan_unpin,
	        [TIERFS_EVICT] = &plan_evict,       [TIERFS_SYNC] = &plan_sync,
	        [TIERFS_REFRESH] = &plan_refresh,
	};

	return (size_t)op < COUNT_OF(plans) ? plans[op] : NULL;
}
