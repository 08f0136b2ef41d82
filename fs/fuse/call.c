/* The start and the end of every request, and its cancellation if the caller is killed. */
#include "fs/fuse/private.h"

#include "fs/fuse/requester.h"
#include "fs/fuse/workers.h"
#include "util/blocking.h"
#include "util/log.h"

#include <string.h>

/* How often a waiting request checks its caller's signals, with and without an interrupt. */
#define INTERRUPTED_CHECK_PERIOD (100 * MILLISECOND)
#define QUIET_CHECK_PERIOD (500 * MILLISECOND)
/* A caller that /proc does not show is assumed to be killed this long after an interrupt. */
#define HIDDEN_CALLER_TIMEOUT (10 * SECOND)
/*
 * How long the kernel caches names and attributes, in seconds. Names can be cached longer: a name
 * is checked whenever its attributes are, and the invalidator announces changes anyway.
 */
#define ENTRY_TIMEOUT 600
#define ATTRIBUTE_TIMEOUT 10

/*
 * Programs do not expect EINTR from a file, so only a caller that is being killed may get it. The
 * kernel's interrupt does not tell which callers those are: it is sent for the first signal of any
 * kind, never for a later one, and not at all for readahead or asynchronous direct I/O. So a
 * request that waits keeps looking at its caller's pending signals.
 */
static bool is_caller_killed(struct call *call)
{
	struct request *slot = call->slot;
	int64_t now = clock_now(), unchecked_for = now - slot->checked_at;

	if (unchecked_for < INTERRUPTED_CHECK_PERIOD)
		return false;
	if (!slot->interrupted_at && fuse_req_interrupted(call->request))
		slot->interrupted_at = now;
	if (!slot->interrupted_at && unchecked_for < QUIET_CHECK_PERIOD)
		return false;
	slot->checked_at = now;

	enum requester_state state =
	        call->mount->sees_callers ? requester_state(call->caller.thread) : REQUESTER_HIDDEN;

	if (state == REQUESTER_HIDDEN)
		return slot->interrupted_at && now - slot->interrupted_at > HIDDEN_CALLER_TIMEOUT;
	return state == REQUESTER_KILLED;
}

static bool is_cancelled(void *context)
{
	struct call *call = context;

	if (!call->killed && is_caller_killed(call))
		call->killed = true;
	return call->killed || call->mount->stopping;
}

static void note_foreign_caller(struct mount *mount)
{
	if (!mount->foreign_callers && !atomic_exchange(&mount->foreign_callers, true))
		log_warn("a program outside the daemon's PID namespace uses the mount; "
		         "run tierfs with hostPID: true or --pid=host, so that it can tell "
		         "callers apart and see when one is killed");
}

static void will_block(void *context)
{
	((struct call *)context)->slot->running = false;
	workers_will_block();
}

static bool is_other_process(void *context, uint32_t thread)
{
	const struct call *call = context;

	return call->mount->sees_callers && requesters_differ(call->caller.thread, thread);
}

void call_begin(struct call *call, fuse_req_t request, enum mount_op op, uint64_t ino,
                const char *name)
{
	const struct fuse_ctx *client = fuse_req_ctx(request);
	struct mount *mount = fuse_req_userdata(request);
	struct request *slot = request_current();

	if (!slot->began) {
		slot->began = clock_now();
		atomic_store_explicit(&slot->checked_at, slot->began, memory_order_relaxed);
		atomic_store_explicit(&slot->interrupted_at, 0, memory_order_relaxed);
	}
	/* Only opens count: the kernel itself sends some other requests, which have no pid. */
	if ((!client->pid || !mount->sees_callers) &&
	    (op == MOUNT_OP_open || op == MOUNT_OP_create))
		note_foreign_caller(mount);
	(void)atomic_load_explicit(&mount->handovers, memory_order_acquire);
	*call = (struct call){
	        .request = request,
	        .slot = slot,
	        .mount = mount,
	        .engine = mount->engine,
	        .caller = {.uid = client->uid,
	                   .gid = client->gid,
	                   .thread = (uint32_t)client->pid,
	                   .is_kernel = true,
	                   .cancel = {.gone = is_cancelled, .context = call},
	                   .will_block = will_block,
	                   .is_other_process = is_other_process,
	                   .receipt = &slot->receipt,
	                   .began = slot->began,
	                   .no_remote_wait = slot->no_remote_wait},
	        .event = {.op = op,
	                  .ino = ino,
	                  .name = name,
	                  .uid = client->uid,
	                  .thread = (uint32_t)client->pid},
	        .done = slot->receipt.position,
	};
}

void mount_hand_over(struct mount *mount)
{
	atomic_fetch_add_explicit(&mount->handovers, 1, memory_order_release);
}

void call_replied(struct call *call, int sent)
{
	const struct mount_config *config = &call->mount->config;

	assert_may_block();
	if (sent && sent != -ENOENT)
		log_debug("the kernel did not take a reply: %s", strerror(-sent));
	call->event.duration = clock_now() - call->slot->began;
	config->on_request(config->context, &call->event);
}

void call_end(struct call *call, int err)
{
	if (err == -EINPROGRESS && !is_cancelled(call)) {
		call->slot->deferred = true;
		fuse_reply_none(call->request);
		return;
	}
	if (err == -EINPROGRESS)
		err = -EINTR;
	/* Programs retry after EINTR, and would do so for ever on a mount that is stopping. */
	if (err == -ESHUTDOWN || (err == -EINTR && call->mount->stopping))
		err = -ENOTCONN;
	call->event.result = err == -EUCLEAN || err == -EAGAIN ? -EIO : err;
	call_replied(call, fuse_reply_err(call->request, -call->event.result));
}

struct fuse_entry_param entry_of(const struct attributes *attributes)
{
	return (struct fuse_entry_param){
	        .ino = attributes->stat.st_ino,
	        .attr = attributes->stat,
	        .attr_timeout = attributes->cold || attributes->shared || attributes->provisional
	                                ? 0
	                                : ATTRIBUTE_TIMEOUT,
	        .entry_timeout = attributes->shared ? 0 : ENTRY_TIMEOUT,
	};
}
