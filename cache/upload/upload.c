/* The module's state, and what it tells callers who wait for an upload. */
#include "cache/upload/private.h"

#include "cache/node/keys.h"
#include "cache/upload/order.h"
#include "cache/upload/renames.h"

#define MAX_CHAIN 64

int uploads_create(struct engine *engine)
{
	engine->uploads = calloc(1, sizeof(*engine->uploads));
	if (!engine->uploads)
		return -ENOMEM;
	list_init(&engine->uploads->multiparts);
	list_init(&engine->uploads->renames);
	list_init(&engine->uploads->spares);
	/* The last run may have left files open that it had fsynced. */
	engine->uploads->open_files_due = clock_now();
	return order_create(engine);
}

void uploads_destroy(struct engine *engine)
{
	if (!engine->uploads)
		return;
	uploads_drop_spares(engine);
	order_destroy(engine);
	multiparts_free(engine->uploads);
	renames_free(engine->uploads);
	free(engine->uploads);
}

/* A copy inside the remote reads no bytes here, so only its accepted parts show its progress. */
static int64_t copies_progress_at(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;
	struct remote_stats stats = {0};

	if (engine->remote)
		remote_stats(engine->remote, &stats);
	uint64_t accepted =
	        stats.kinds[REMOTE_KIND_copy].requests - stats.kinds[REMOTE_KIND_copy].failures;

	if (accepted != uploads->copies_accepted)
		uploads->copied_at = clock_now();
	uploads->copies_accepted = accepted;
	return uploads->copied_at;
}

int64_t uploads_progress_at(struct engine *engine)
{
	assert_locked(engine);
	return clock_later(engine->uploads->progress_at, copies_progress_at(engine));
}

/* The node that has to be sent before this one can be, or else NULL. */
static struct node *next_in_chain(struct engine *engine, struct node *node)
{
	struct node *next = is_linked(node) ? NULL : deletion_successor(engine, node);
	char key[KEY_SIZE];

	if (next)
		return next;
	if (node->retry && node->retry->error == -EBUSY && !key_of(engine, node, key) &&
	    !node_with_key(engine, key, &next) && next != node && next->row.queue == QUEUE_KEEP &&
	    is_linked(next))
		return next;
	next = node->state & NODE_DISPATCHED ? node : upload_awaited(engine, node);
	return next == node ? NULL : next;
}

/*
 * Only a node that waits for a worker gains from the progress of all uploads. Otherwise a wait
 * behind a file that keeps failing would never end on a mount that has other files to send.
 */
static int64_t chain_progress_at(struct engine *engine, struct node *node)
{
	struct node *next;

	for (int hops = 0; hops < MAX_CHAIN && (next = next_in_chain(engine, node)); hops++)
		node = next;
	bool dispatched = node->state & NODE_DISPATCHED;
	const struct rename *rename = dispatched ? NULL : rename_before(engine, node);

	if (rename)
		return rename->progress_at;
	if (!node->retry && !(dispatched && is_linked(node)))
		return uploads_progress_at(engine);
	/* A renamed file is copied, and a small one that was changed is downloaded first. */
	if (!node->retry && node->row.flags & ROW_MOVED)
		return clock_later(node->sent_at, copies_progress_at(engine));
	if (!node->retry && content_needs_object(node) && !node_is_patched(node))
		return clock_later(node->sent_at, engine->downloads.flowed_at);
	return node->sent_at;
}

int64_t upload_progress_at(struct engine *engine, struct node *node)
{
	int64_t progress_at;

	node_hold(node);
	atomically (engine)
		progress_at = chain_progress_at(engine, node);
	node_release(node);
	return progress_at;
}

void uploads_advance(struct engine *engine)
{
	engine->uploads->progress_at = clock_now();
}

void upload_note_sent(struct engine *engine, struct node *node, uint64_t bytes)
{
	/* Sending the same bytes again is no progress. */
	if (bytes <= node->sent_most)
		return;
	node->sent_most = bytes;
	node->sent_at = clock_now();
	/* While uploads fail, a new file's first bytes go no further than the socket. */
	if (!engine->uploads->failing || node->retry)
		uploads_advance(engine);
}

bool upload_is_stuck(const struct node *node, int64_t since)
{
	return (node->state & (NODE_UPLOAD_BLOCKED | NODE_DISPATCHED)) == NODE_UPLOAD_BLOCKED &&
	       node->delayed_at > since;
}

const char *upload_obstacle(const struct engine *engine, const struct node *node)
{
	assert_locked(engine);
	if (engine->read_only)
		return "the mount is read-only";
	if (!log_can_send(node) && !(node->state & NODE_SENDING))
		return "it is open for writing again";
	if (node->retry)
		return node->retry->why;
	if (remote_failing(engine->remote))
		return "the remote is failing";
	return node->state & NODE_SENDING ? "it is being sent" : "it is waiting its turn";
}
