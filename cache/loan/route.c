/* Choosing how the kernel serves an open file: through the daemon, or by passthrough. */
#include "cache/loan/private.h"

/* A smaller file gains little, and is the kind that is held open while it grows, such as a log. */
#define PASSTHROUGH_FROM (32 * KIB)

static void note_writable_mapping(struct node *node)
{
	node->writers += !node->content.resident->loan.mapped_writable;
	node->content.resident->loan.mapped_writable = true;
}

static int attach(struct handle *handle, uint64_t bytes)
{
	struct engine *engine = handle->engine;
	struct resident_file *resident = handle->node->content.resident;
	struct passthrough passthrough = engine->loans->passthrough;
	int fd, id = 0, err = 0;

	loan_begin(engine, handle->node, bytes);
	if (!resident->loan.routed++ && !resident->loan.backing_id) {
		engine_unlock(engine);
		err = memory_acquire(resident->file, &fd);
		if (!err) {
			err = passthrough.attach(passthrough.context, fd, &id);
			memory_release(resident->file);
		}
		engine_lock(engine);
		resident->loan.backing_id = id;
		engine->loans->attached += !err;
		node_signal(engine, handle->node);
	}
	if (err) {
		resident->loan.routed--;
		loan_user_left(engine, resident);
	}
	return err;
}

static bool is_routed(const struct node *node)
{
	return node->content.resident && node->content.resident->loan.routed;
}

/* The kernel's open of a file must not meet the lease of a test: with O_NONBLOCK, it would fail. */
static bool must_wait(const struct node *node, bool reader)
{
	const struct resident_file *resident = node->content.resident;

	return is_routed(node) ? !resident->loan.backing_id
	                       : reader && resident && resident->loan.testing;
}

static enum route choose_route(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	bool reader = !handle->writable && node->row.size >= PASSTHROUGH_FROM;

	if (!is_routed(node) && direct_writes_begin(handle))
		return ROUTE_DIRECT;
	if (reader && !is_routed(node) && !node->daemon_routes && node_is_lendable(node))
		reader = loan_can_be_had(engine, node, node->row.size);
	while (must_wait(node, reader))
		node_wait(engine, node, NULL);
	if (is_routed(node))
		return handle->writable && !node->content.resident->loan.direct ? ROUTE_MIXED
		                                                                : ROUTE_DIRECT;
	return reader && !node->daemon_routes && node_is_lendable(node) &&
	                       loan_fits(engine, node, node->row.size) &&
	                       memory_facts(engine->memory)->leases
	               ? ROUTE_DIRECT
	               : ROUTE_DAEMON;
}

int engine_route(struct handle *handle, const struct passthrough *passthrough, enum route *route,
                 int *id)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	engine_lock(engine);
	if (passthrough)
		engine->loans->passthrough = *passthrough;
	handle->route = passthrough ? choose_route(handle) : ROUTE_DAEMON;
	if (handle->route != ROUTE_DAEMON &&
	    attach(handle, max_u64(node->row.size, handle->allowance))) {
		direct_writes_cancel(handle);
		handle->route = ROUTE_DAEMON;
	}
	handle->routed = true;
	*route = handle->route;
	if (handle->route == ROUTE_DAEMON) {
		node->daemon_routes++;
		return unlock_and_return(engine, 0);
	}
	*id = node->content.resident->loan.backing_id;
	if (handle->writable && (handle->readable || handle->route == ROUTE_DIRECT))
		note_writable_mapping(node);
	node->content.resident->loan.direct += handle->writable && handle->route == ROUTE_DIRECT;
	engine->counters.passthrough_opens += !handle->writable;
	engine->counters.read_bytes += handle->writable ? 0 : node->row.size;
	if (handle->allowance)
		direct_writes_preallocate(handle);
	return unlock_and_return(engine, 0);
}

void handle_unroute(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct resident_file *resident = node->content.resident;

	if (handle->blank)
		loan_user_left(engine, resident);
	if (!handle->routed)
		return;
	if (handle->route == ROUTE_DAEMON) {
		node->daemon_routes--;
		return;
	}
	if (handle->writable && handle->route == ROUTE_DIRECT)
		direct_writes_end(handle);
	resident->loan.routed--;
	loan_user_left(engine, resident);
	/* A shadow counts as a writer, so it should not outlast its handle for nothing. */
	if (resident->loan.mapped_writable && !resident->loan.testing)
		loan_test(engine, node);
}
