/* Choosing how the kernel serves an open file: through the daemon, or by passthrough. */
#include "cache/loan/private.h"

#include "cache/loan/page_cache.h"
#include "cache/traffic/traffic.h"

/* A smaller file gains little, and is often one that is held open while it grows, like a log. */
#define MIN_PASSTHROUGH_SIZE (32 * KIB)

/* Counts a passthrough handle among those that can write to the file unseen, if it is one. */
static void note_writer(struct handle *handle)
{
	struct node *node = handle->node;
	struct loan *loan = &node->content.resident->loan;

	/* A shared writable mapping needs a descriptor that can read too. */
	if (!handle->writable || !(handle->readable || handle->route == ROUTE_DIRECT))
		return;
	/* The loan becomes one of the node's writers (B6). */
	node->writers += !loan->mapped_writable;
	loan->mapped_writable = true;
	loan->direct += handle->route == ROUTE_DIRECT;
	journal_note(handle->engine, node);
}

/* Makes the handle a user of the loan, and gives the file to the kernel unless it has it. Waits. */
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

/* Whether the file has a passthrough handle. */
static bool is_routed(const struct node *node)
{
	return node->content.resident && node->content.resident->loan.routed;
}

/*
 * Whether to wait before choosing a route. Another handle may still be getting the backing id that
 * this one has to share (B5). Or a test may hold a lease, which would fail the kernel's open of the
 * file if that has O_NONBLOCK.
 */
static bool must_wait(const struct node *node, bool reader)
{
	const struct resident_file *resident = node->content.resident;

	return is_routed(node) ? !resident->loan.backing_id
	                       : reader && resident && resident->loan.testing;
}

/* Whether the file could have its first passthrough handle, as a reader (B5). */
static bool suits_passthrough(const struct node *node)
{
	return !is_routed(node) && !node->daemon_routes && node_is_lendable(node);
}

/* Passthrough is for direct writers and for readers of a file that is wholly in memory. Waits. */
static enum route choose_route(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	bool reader = !handle->writable && node->row.size >= MIN_PASSTHROUGH_SIZE;

	if (!is_routed(node) && direct_writes_begin(handle))
		return ROUTE_DIRECT;
	if (reader && suits_passthrough(node))
		reader = loan_make_room(engine, node, node->row.size);
	while (must_wait(node, reader))
		node_wait(engine, node, NULL);
	/* A writer that joins readers has to share their backing id, but its writes must be seen.
	 */
	if (is_routed(node))
		return handle->writable && !node->content.resident->loan.direct ? ROUTE_MIXED
		                                                                : ROUTE_DIRECT;
	if (reader && suits_passthrough(node) && loan_is_allowed(engine, node, node->row.size))
		return ROUTE_DIRECT;
	return ROUTE_DAEMON;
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
	note_writer(handle);
	engine->counters.passthrough_opens += !handle->writable;
	traffic_count_read(engine, node, handle->writable ? 0 : node->row.size);
	if (handle->allowance)
		direct_writes_preallocate(handle);
	return unlock_and_return(engine, 0);
}

void handle_reroute(struct handle *handle, enum route route, int backing_id,
                    const struct passthrough *passthrough)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	handle->routed = true;
	handle->route = route;
	if (route == ROUTE_DAEMON) {
		node->daemon_routes++;
		return;
	}
	struct loan *loan = &node->content.resident->loan;

	assert_rule(B5, !loan->backing_id || loan->backing_id == backing_id);
	engine->loans->passthrough = *passthrough;
	engine->loans->attached += !loan->backing_id;
	loan_begin(engine, node, node->row.size);
	loan->backing_id = backing_id;
	loan->routed++;
	note_writer(handle);
}

void handle_unroute(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct resident_file *resident = node->content.resident;

	assert_locked(engine);
	if (handle->lent_writable)
		loan_user_left(engine, resident);
	if (!handle->routed)
		return;
	if (handle->route == ROUTE_DAEMON) {
		node->daemon_routes--;
		page_cache_remove_handle(handle);
		return;
	}
	if (handle->writable && handle->route == ROUTE_DIRECT)
		direct_writes_import(engine, node);
	if (handle->allowance)
		direct_writes_cancel(handle);
	resident->loan.routed--;
	loan_user_left(engine, resident);
	/* Such a loan counts as a writer (B6), so it is tested at once, in case nothing maps it. */
	if (resident->loan.mapped_writable && !resident->loan.testing)
		loan_test(engine, node);
}
