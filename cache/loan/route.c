/* Choosing how the kernel serves an open file: through the daemon, or by passthrough. */
#include "cache/internal.h"

/* A smaller file gains little, and is the kind that is held open while it grows, such as a log. */
#define PASSTHROUGH_FROM (32 * KIB)

static void shadow(struct node *node)
{
	node->writers += !node->content.holding->shadowed;
	node->content.holding->shadowed = true;
}

static int attach(struct handle *handle, uint64_t bytes)
{
	struct engine *engine = handle->engine;
	struct holding *holding = handle->node->content.holding;
	struct passthrough passthrough = engine->passthrough;
	int fd, id = 0, err = 0;

	loan_begin(engine, handle->node, bytes);
	if (!holding->routed++ && !holding->backing_id) {
		unlock(engine);
		err = memory_acquire(holding->file, &fd);
		if (!err) {
			err = passthrough.attach(passthrough.context, fd, &id);
			memory_release(holding->file);
		}
		lock(engine);
		holding->backing_id = id;
		engine->attached += !err;
		node_signal(engine, handle->node);
	}
	if (err) {
		holding->routed--;
		loan_user_left(engine, holding);
	}
	return err;
}

static bool is_routed(const struct node *node)
{
	return node->content.holding && node->content.holding->routed;
}

/* The kernel's open of a file must not meet the lease of a test: with O_NONBLOCK, it would fail. */
static bool must_wait(const struct node *node, bool reader)
{
	const struct holding *holding = node->content.holding;

	return is_routed(node) ? !holding->backing_id : reader && holding && holding->testing;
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
		return handle->writable && !node->content.holding->direct ? ROUTE_MIXED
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

	lock(engine);
	if (passthrough)
		engine->passthrough = *passthrough;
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
		return leave(engine, 0);
	}
	*id = node->content.holding->backing_id;
	if (handle->writable && (handle->readable || handle->route == ROUTE_DIRECT))
		shadow(node);
	node->content.holding->direct += handle->writable && handle->route == ROUTE_DIRECT;
	engine->counters.passthrough_opens += !handle->writable;
	engine->counters.read_bytes += handle->writable ? 0 : node->row.size;
	if (handle->allowance)
		direct_writes_preallocate(handle);
	return leave(engine, 0);
}

void handle_unroute(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct holding *holding = node->content.holding;

	if (handle->blank)
		loan_user_left(engine, holding);
	if (!handle->routed)
		return;
	if (handle->route == ROUTE_DAEMON) {
		node->daemon_routes--;
		return;
	}
	if (handle->writable && handle->route == ROUTE_DIRECT)
		direct_writes_end(handle);
	holding->routed--;
	loan_user_left(engine, holding);
	/* A shadow counts as a writer, so it should not outlast its handle for nothing. */
	if (holding->shadowed && !holding->testing)
		loan_test(engine, node);
}

void engine_close_routed(struct engine *engine)
{
	struct list routed;

	list_init(&routed);
	lock(engine);
	list_each (link, &engine->handles) {
		if (CONTAINER_OF(link, struct handle, link)->routed) {
			list_remove(link);
			list_append(&routed, link);
		}
	}
	list_each (link, &routed)
		handle_cut_off(CONTAINER_OF(link, struct handle, link));
	while (engine->attached) {
		loans_settle(engine, true);
		engine_yield(engine);
	}
	unlock(engine);
}
