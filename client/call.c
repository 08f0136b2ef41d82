#include "client/call.h"

#include "client/client.h"
#include "util/text.h"

#include <stdio.h>
#include <string.h>

#define HINT_ITEMS 48
#define HINT_BYTES (256 * MIB)
#define MAX_TIMEOUT_MS ((int64_t)1 << 42)

static _Thread_local struct problem last_problem;

const char *tierfs_error(void)
{
	return last_problem.text;
}

int call_report(int err, const char *text)
{
	text_escape(last_problem.text, sizeof(last_problem.text), text);
	return err;
}

int64_t call_deadline(int64_t timeout_ms)
{
	if (timeout_ms < 0 || timeout_ms > MAX_TIMEOUT_MS)
		return 0;
	return clock_now() + timeout_ms * MILLISECOND;
}

void call_init(struct call *call, struct tierfs *client, const struct plan *plan,
               struct tierfs_item *items, size_t count, int64_t timeout_ms)
{
	call->client = client;
	call->plan = plan;
	call->items = items;
	call->count = count;
	call->began = clock_now();
	call->answered = call->sent = call->in_doubt = 0;
	call->cancel = (struct cancel){.deadline = call_deadline(timeout_ms)};
	call->problem.text[0] = '\0';
	call->problem_index = SIZE_MAX;
}

static const char *reason_for(int status)
{
	switch (-status) {
	case EINVAL:
		return "not a usable key; it must be a relative path without .., "
		       "and UTF-8 if it is to be uploaded";
	case ENAMETOOLONG:
		return "too long; a key has at most 4095 bytes, a name 255, "
		       "and a bucket's key 1024";
	case ELOOP:
		return "keys do not follow symbolic links; use the link's target";
	case EMSGSIZE:
		return "the file is larger than the buffers; its size is in the result";
	case ERANGE:
		return "the range passes the end of the file; allocate it first";
	case EFBIG:
		return "larger than the daemon can hold; see its limits, and --disk-size";
	case ESTALE:
		return "it was truncated or removed meanwhile; try again";
	case ENOSYS:
		return "the daemon is older than this library; upgrade it";
	case EMFILE:
		return "out of file descriptors; raise ulimit -n";
	default:
		return strerror(-status);
	}
}

void call_complete_item(struct call *call, size_t index, int status, const char *why)
{
	struct tierfs_item *item = &call->items[index];

	if (item->status != ITEM_PENDING)
		return;
	call->answered++;
	item->status = status == ITEM_PENDING ? -EIO : status;
	if (!status || status == TIERFS_MISS || index > call->problem_index)
		return;
	call->problem_index = index;
	problem_set(&call->problem, status, "%.300s: %s",
	            item->key ? (item->key[0] ? item->key : ".") : "an item",
	            why ? why : reason_for(status));
}

void call_validate(struct call *call)
{
	for (size_t i = 0; i < call->count; i++) {
		struct tierfs_item *item = &call->items[i];

		item->status = ITEM_PENDING;
		item->tier = TIERFS_TIER_NONE;
		item->size = 0;
		if (!item->key)
			call_complete_item(call, i, -EINVAL, "its key is NULL");
		else if (strnlen(item->key, WIRE_MAX_KEY + 1) > WIRE_MAX_KEY)
			call_complete_item(call, i, -ENAMETOOLONG, NULL);
		else if (call->plan->moves_bytes && !buffers_are_valid(item))
			call_complete_item(call, i, -EFAULT, "a buffer is NULL or impossibly long");
		else if (item->target < 0 || item->target > TIERFS_TIER_REMOTE || item->reserved)
			call_complete_item(call, i, -EINVAL,
			                   "zero the fields that the call does not need");
	}
}

bool call_seek(const struct call *call, size_t *index)
{
	while (*index < call->count && call->items[*index].status != ITEM_PENDING)
		++*index;
	return *index < call->count;
}

bool call_add_keyed(struct call *call, struct frame *frame, size_t index, struct wire_step step)
{
	return frame_add(frame, index, call->items[index].key, step);
}

static struct wire_step hint_for(const struct call *call, size_t index)
{
	const struct tierfs_item *item = &call->items[index];

	if (call->plan->op != WIRE_RANGE)
		return (struct wire_step){.op = WIRE_HINT};
	return (struct wire_step){
	        .op = WIRE_HINT, .offset = item->offset, .length = buffers_length(item)};
}

void call_hint(struct call *call, struct frame *frame, size_t upto)
{
	struct progress *progress = &call->progress;
	size_t end = upto;
	uint64_t bytes = 0;

	while (end < call->count && end < upto + HINT_ITEMS && bytes < HINT_BYTES) {
		const struct tierfs_item *item = &call->items[end++];

		if (call->plan->moves_bytes && item->status == ITEM_PENDING)
			bytes += min_u64(buffers_length(item), HINT_BYTES);
	}
	/* Skip the item that is sent next, and leave half of the key space for the real steps. */
	progress->ahead = max_u64(progress->ahead, progress->next + 1);
	while (call_seek(call, &progress->ahead) && progress->ahead < end &&
	       frame->request.key_bytes < WIRE_MAX_KEY_BYTES / 2 &&
	       call_add_keyed(call, frame, progress->ahead, hint_for(call, progress->ahead)))
		progress->ahead++;
}

void call_copy(struct call *call, const struct answer *answer, uint64_t offset, uint64_t length)
{
	call->copies[call->copy_count++] =
	        (struct copy){answer->index, answer->item, answer->fd, offset, length, 0};
}

void call_push_transfer(struct call *call, const struct answer *answer, uint64_t length)
{
	struct progress *progress = &call->progress;
	size_t at = (progress->first_transfer + progress->transfer_count++) % CALL_MAX_TRANSFERS;

	progress->transfers[at] = (struct transfer){answer->index, answer->result->slot, 0, length};
}

struct transfer *call_transfer(struct call *call)
{
	struct progress *progress = &call->progress;

	return progress->transfer_count ? &progress->transfers[progress->first_transfer] : NULL;
}

struct transfer *call_transfer_of(struct call *call, size_t index)
{
	struct progress *progress = &call->progress;
	size_t at = progress->first_transfer;

	while (progress->transfers[at].item != index)
		at = (at + 1) % CALL_MAX_TRANSFERS;
	return &progress->transfers[at];
}

bool call_end_transfer(struct call *call, struct frame *frame, enum wire_op op)
{
	struct progress *progress = &call->progress;
	const struct transfer *transfer = call_transfer(call);

	if (!frame_add(frame, transfer->item, "",
	               (struct wire_step){.op = op, .slot = transfer->slot}))
		return false;
	progress->first_transfer = (progress->first_transfer + 1) % CALL_MAX_TRANSFERS;
	progress->transfer_count--;
	return true;
}

static bool result_is_valid(const struct wire_result *result)
{
	return result->status <= 0 && wire_fits(result->at, result->length, WIRE_BOUNCE_SIZE);
}

static void fail_item(struct call *call, const struct answer *answer)
{
	const struct wire_result *result = answer->result;
	struct problem why;

	/* The server that died may have removed the key, and only its reply was lost. */
	if (answer->step->op == WIRE_REMOVE && result->status == TIERFS_MISS &&
	    answer->index < call->in_doubt) {
		call_complete_item(call, answer->index, 0, NULL);
		return;
	}
	if (answer->bytes)
		problem_set(&why, 0, "%.*s", (int)result->length, answer->bytes);
	call_complete_item(call, answer->index, result->status, answer->bytes ? why.text : NULL);
}

static int dispatch_results(struct call *call, const struct frame *frame,
                            const struct wire_result *results, const struct wire_fds *fds)
{
	size_t fds_used = 0;

	for (size_t i = 0; i < frame->request.step_count; i++) {
		const struct wire_result *result = &results[i];
		struct answer answer = {
		        .index = frame->items[i],
		        .item = &call->items[frame->items[i]],
		        .step = &frame->steps[i],
		        .result = result,
		        .fd = -1,
		};

		if (!result_is_valid(result))
			return -EPROTO;
		/* A server that is stopping cuts its steps short, and the next one does them. */
		if (result->status == -ESHUTDOWN || result->status == -EINTR)
			return -ECONNRESET;
		if (answer.step->op == WIRE_HINT) {
			answer.item->tier = result->tier;
			continue;
		}
		if (result->has & WIRE_HAS_BYTES)
			answer.bytes = frame->bounce + result->at;
		if (result->status)
			fail_item(call, &answer);
		else if ((result->has & WIRE_HAS_FD) && fds_used == fds->count)
			call_complete_item(call, answer.index, -EMFILE, NULL);
		else if (result->has & WIRE_HAS_FD)
			answer.fd = fds->fds[fds_used++];
		call->plan->on_result(call, &answer);
	}
	return 0;
}

static int receive_reply(struct call *call, struct connection *connection,
                         const struct frame *frame, const struct cancel *cancel)
{
	struct wire_fds fds = {.count = 0};
	int err = connection_await(connection, cancel);

	if (err)
		return err;
	call->heard_at = clock_now();
	call->copy_count = 0;
	fork_block();
	err = connection_receive(connection, frame, &fds, cancel);
	if (!err)
		err = dispatch_results(call, frame, connection->results, &fds);
	if (!err && call->copy_count)
		buffers_copy(call->copies, call->copy_count, call->plan->writes,
		             call->client->options.copy_threads, &call->cancel);
	wire_close_fds(&fds);
	fork_unblock();
	for (size_t i = 0; !err && i < call->copy_count; i++) {
		if (call->copies[i].status == -ETIMEDOUT)
			return -ETIMEDOUT;
		call->plan->copied(call, &call->copies[i]);
	}
	return err;
}

/* A sync waits a little past its deadline, so that the daemon's reply can say what is missing. */
static struct cancel reply_deadline(const struct call *call)
{
	struct cancel cancel = call->cancel;

	if (call->plan == &plan_sync && cancel.deadline)
		cancel.deadline += 5 * CANCEL_POLL;
	return cancel;
}

static int run_on_connection(struct call *call, struct connection *connection)
{
	struct cancel cancel = reply_deadline(call);
	size_t sent = 0, answered = 0;
	int err = 0;

	call->generation = connection->generation;
	memset(&call->progress, 0, sizeof(call->progress));
	while (!err) {
		if (cancel_check(&cancel))
			return -ETIMEDOUT;
		if (sent - answered < WIRE_BOUNCE_BUFFERS) {
			struct frame *frame =
			        connection_frame(connection, sent % WIRE_BOUNCE_BUFFERS);

			call->plan->fill(call, frame);
			if (frame->request.step_count) {
				err = connection_send(connection, frame, &cancel);
				call->sent = err ? call->sent : call->progress.next;
				sent++;
				continue;
			}
		}
		if (sent == answered)
			break;
		err = receive_reply(call, connection,
		                    &connection->frames[answered++ % WIRE_BOUNCE_BUFFERS], &cancel);
	}
	return err;
}

/* Every step is safe to repeat, so the pending items go to a new connection when one breaks. */
static int run_through_breaks(struct call *call, struct problem *problem)
{
	size_t first = 0;
	int err = -ECONNRESET;

	for (int breaks = 0; err == -ECONNRESET && breaks < MAX_BREAKS; breaks++) {
		struct connection *connection;
		size_t answered = call->answered;

		if (!call_seek(call, &first))
			return 0;
		err = pool_get(call->client, call->plan->reserved, &call->cancel, &connection,
		               problem);
		if (err)
			break;
		problem->text[0] = '\0';
		err = run_on_connection(call, connection);
		pool_put(call->client, connection, !err);
		call->in_doubt = max_u64(call->in_doubt, call->sent);
		if (call->answered > answered)
			breaks = 0;
	}
	return err;
}

int call_run(struct call *call)
{
	struct problem problem;
	size_t first = 0;

	if (!call_seek(call, &first))
		return 0;
	problem.text[0] = '\0';
	call->heard_at = clock_now();
	int err = silence_await_end(call->client, call->began, &call->cancel);

	if (!err && (err = run_through_breaks(call, &problem)) == -ETIMEDOUT)
		silence_begin(call->client, call->heard_at);
	if (!err || !call_seek(call, &first))
		return 0;
	if (err == -ECONNRESET)
		err = problem_set(&problem, -ENOTCONN, "the daemon keeps hanging up; see its log");
	text_copy(call->problem.text, sizeof(call->problem.text), problem.text);
	return err;
}

int call_finish(struct call *call, int err)
{
	for (size_t i = 0; err && call_seek(call, &i); i++)
		call->items[i].status = err;
	if (err == -ETIMEDOUT)
		return call_report(err, "the daemon did not finish in time");
	return call_report(err,
	                   err && !call->problem.text[0] ? strerror(-err) : call->problem.text);
}
