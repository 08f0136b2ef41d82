/* Waiting until the bucket has the names under a directory, as its fsync does. */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"

/* How long the wait lasts without progress. */
#define TIMEOUT (60 * SECOND)

struct wait {
	struct engine *engine;
	struct caller caller;
	const struct node *top;
	char path[KEY_SIZE];
	enum queue queue; /* that is being scanned */
	struct position position;
	bool waited;
};

bool upload_is_in_tree(const struct node *node, const struct node *top, const char *top_path)
{
	size_t length = strlen(top_path);
	char path[KEY_SIZE];
	enum key_kind kind;

	if (!top->parent || node_is_under(node, top))
		return true;
	return node->row.key && !key_parse(node->row.key, path, &kind) &&
	       !strncmp(path, top_path, length) && (!path[length] || path[length] == '/');
}

bool upload_overtook_scan(const struct node *node, enum queue queue, struct position reached,
                          int64_t barrier)
{
	return queue != QUEUE_OPEN && node->row.queue != queue && reached.time <= barrier;
}

/* A file whose object is at its name already has only new bytes, which are its own fsync's job. */
static bool is_awaited(const struct wait *wait, const struct node *node)
{
	const struct row *row = &node->row;
	bool placed = is_file(node) && is_linked(node) && row->etag && !(row->flags & ROW_MOVED);
	bool closing = row->queue == QUEUE_OPEN && node_is_closing(wait->engine, node);
	int64_t since = closing ? node->flushed_at : row->since;

	return (row->queue == QUEUE_KEEP || closing) && !placed &&
	       since - wait->engine->wall_offset <= wait->caller.began &&
	       upload_is_in_tree(node, wait->top, wait->path);
}

/* The node that has to be sent for this one's change to be done. Waits. */
static const struct node *sender_of(struct engine *engine, struct node *node)
{
	const struct node *sender;

	atomically (engine) {
		struct node *successor = is_linked(node) ? NULL : deletion_successor(engine, node);

		sender = upload_awaited(engine, successor ? successor : node);
	}
	return sender;
}

/* Waits. */
static int await_node(void *context, struct node *node)
{
	struct wait *wait = context;
	struct engine *engine = wait->engine;
	int err = 0;

	wait->waited |= upload_overtook_scan(node, wait->queue, wait->position,
	                                     wait->caller.began + engine->wall_offset);
	while (!err && is_awaited(wait, node)) {
		const struct node *sender = sender_of(engine, node);

		if (!is_awaited(wait, node)) {
			wait->waited = true;
			break;
		}
		if (upload_is_stuck(sender, wait->caller.began))
			return sender == node && !node->row.key && node->retry &&
			                       stays_local(node->retry->error)
			               ? 0
			               : -EIO;
		/* A file that has never been sent, and is being written, has no name to wait for.
		 */
		if (!node->row.key && !log_can_send(node) && !node_is_closing(engine, node))
			return 0;
		wait->waited = true;
		err = engine_wait_for_remote(
		        engine, &engine->remote_changed, &wait->caller,
		        caller_waiting_since(&wait->caller, upload_progress_at(engine, node)) +
		                TIMEOUT);
	}
	return err;
}

/* Waits. */
static int await_queue(struct wait *wait, const struct caller *caller, enum queue queue)
{
	wait->queue = queue;
	wait->position = (struct position){0};
	return scan_walk(wait->engine, caller, SCAN_QUEUE, queue, &wait->position, await_node,
	                 wait);
}

int uploads_await_names(struct engine *engine, const struct caller *caller, const struct node *dir)
{
	struct wait wait = {engine, caller_begun(caller), dir, .waited = true};
	int err = walk_changed_dirs(engine, caller);

	if (err || node_path(dir, wait.path, sizeof(wait.path)))
		return err;
	uploads_expedite(engine, wait.caller.began);
	/* A copy queues a deletion, so passes go on until one has nothing to wait for. */
	while (!err && wait.waited) {
		wait.waited = false;
		err = commit(engine);
		if (!err)
			err = await_queue(&wait, caller, QUEUE_OPEN);
		if (!err)
			err = await_queue(&wait, caller, QUEUE_KEEP);
	}
	if (!err)
		err = renames_await(engine, &wait.caller, dir);
	return err == -ETIME ? -EIO : err;
}
