/* What every operation shares. */
#include "fs/ops.h"

#include "fs/workers.h"
#include "util/log.h"

#include <string.h>

/*
 * Local filesystems never fail with EINTR, and programs rely on that. So a signal ends only a wait
 * that has become long.
 */
#define INTERRUPTIBLE_AFTER SECOND
/* In seconds. A name is checked whenever its attributes are, and changes are announced anyway. */
#define ENTRY_TIMEOUT 600
#define ATTRIBUTE_TIMEOUT 10

static bool has_given_up(void *context)
{
	const struct call *call = context;

	return call->mount->stopping || (clock_now() - call->began > INTERRUPTIBLE_AFTER &&
	                                 fuse_req_interrupted(call->request));
}

static void will_block(void *context)
{
	(void)context;
	workers_relieve();
}

void call_begin(struct call *call, fuse_req_t request, enum mount_op op, uint64_t ino,
                const char *name)
{
	const struct fuse_ctx *client = fuse_req_ctx(request);
	struct mount *mount = fuse_req_userdata(request);

	(void)atomic_load_explicit(&mount->handovers, memory_order_acquire);
	*call = (struct call){
	        .request = request,
	        .mount = mount,
	        .engine = mount->engine,
	        .caller = {.uid = client->uid,
	                   .gid = client->gid,
	                   .thread = (uint32_t)client->pid,
	                   .is_kernel = true,
	                   .cancel = {.gone = has_given_up, .context = call},
	                   .will_block = will_block},
	        .event = {.op = op,
	                  .ino = ino,
	                  .name = name,
	                  .uid = client->uid,
	                  .thread = (uint32_t)client->pid},
	        .began = clock_now(),
	};
}

void call_hand_over(struct call *call)
{
	atomic_fetch_add_explicit(&call->mount->handovers, 1, memory_order_release);
}

void call_replied(struct call *call, int sent)
{
	const struct mount_config *config = &call->mount->config;

	if (sent && sent != -ENOENT)
		log_debug("the kernel did not take a reply: %s", strerror(-sent));
	if (config->observe) {
		call->event.duration = clock_now() - call->began;
		config->observe(config->context, &call->event);
	}
}

void call_end(struct call *call, int err)
{
	/* Programs try again after EINTR, which would be for ever on a mount that is going. */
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
	        .attr_timeout = attributes->cold ? 0 : ATTRIBUTE_TIMEOUT,
	        .entry_timeout = ENTRY_TIMEOUT,
	};
}
