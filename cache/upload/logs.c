/*
 * Uploading `keep` files that go on changing, as logs do: when they are due, and which version
 * goes.
 *
 * What is sent is always a complete version (content.h). Appends leave that in place. A file that
 * is rewritten all the time may never have one for long enough, so once it is due, whoever opens or
 * fsyncs it first sets a spare version aside. That also gives a busy file a turn that does not move
 * (order.h). Spares are not worth a crash's care or a writer's disk room, and either ends them.
 */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "cache/upload/order.h"

/* How often a file goes up that is closed again and again, and one that is only fsynced. */
#define CLOSED_INTERVAL (10 * SECOND)
#define FSYNCED_INTERVAL (60 * SECOND)
/* Beyond this size both grow with the file, so that it takes a steady share of the bandwidth. */
#define INTERVAL_SIZE (64 * MIB)

static int64_t interval(const struct node *node, int64_t least)
{
	return least / 16 * (int64_t)max_u64(node->row.size / (INTERVAL_SIZE / 16), 16);
}

bool log_is_overdue(const struct engine *engine, const struct node *node)
{
	return engine_time(engine) - node->row.since > interval(node, CLOSED_INTERVAL);
}

int64_t log_paced_until(const struct node *node)
{
	bool only_appended = node->log.appended_at && !(node->row.flags & ROW_MOVED) &&
	                     node->log.rewrites_sent == node->content.complete.rewrites &&
	                     node->row.size > node->row.object_size;

	return only_appended && is_linked(node) && !fsync_awaits_upload(node)
	               ? node->log.appended_at + interval(node, CLOSED_INTERVAL)
	               : 0;
}

/* Freezing a version. */

int log_freeze(struct engine *engine, const struct caller *caller, struct node *node,
               struct frozen *out)
{
	const struct complete *complete = &node->content.complete;

	if (lacks_complete_version(node))
		return -ERESTART;
	if (is_file(node) && !is_half_written(node))
		content_note_complete(engine, node);
	uint64_t size = complete->size;

	*out = (struct frozen){
	        .node = node,
	        .revision = is_file(node) ? complete->revision : node->content.revision,
	        .rewrites = complete->rewrites,
	        .taken_at = engine_time(engine),
	        .closed_at = order_closed_at(engine, node),
	};
	if (is_file(node) && allowance_spares_upload(engine, node) && !node_is_durable(node))
		return version_take(node, size, true, &out->version);
	int err = is_file(node) ? write_back(engine, caller, &node, 1) : 0;
	struct version *durable = node->content.durable;

	if (err || !is_file(node))
		return err;
	bool intact = complete->rewrites == out->rewrites && !(node->row.flags & ROW_REWRITTEN);

	/* A version that has been written over is worth sending only if an fsync waits for it. */
	if (!durable || (intact && durable->origin_limit > size) ||
	    !(durable->revision == out->revision || (intact && durable->size >= size) ||
	      node->remote_fsyncs))
		return -ERESTART;
	out->version = version_prefix(node, durable, intact ? size : durable->size);
	return out->version ? 0 : -ENOMEM;
}

/* Spare versions. */

const struct frozen *log_spare(const struct node *node)
{
	const struct frozen *spare = node->log.spare;

	return spare && !spare->is_void && node_is_pending(node) && !is_synced(node) ? spare : NULL;
}

bool log_can_send(const struct node *node)
{
	return !lacks_complete_version(node) || log_spare(node);
}

void log_drop_spare(struct engine *engine, struct node *node)
{
	struct frozen *spare = node->log.spare;

	if (!spare)
		return;
	node->log.spare = NULL;
	list_remove(&spare->link);
	version_put(engine, node, spare->version);
	free(spare);
	node_release(node);
}

void log_keep_spare(struct engine *engine, const struct frozen *frozen)
{
	struct frozen *spare = frozen->version ? malloc(sizeof(*spare)) : NULL;

	if (!spare)
		return;
	*spare = *frozen;
	node_hold(spare->node);
	version_hold(spare->version);
	log_drop_spare(engine, spare->node);
	spare->node->log.spare = spare;
	list_append(&engine->uploads->spares, &spare->link);
}

static void drop_spares(struct engine *engine, bool all)
{
	list_each (link, &engine->uploads->spares) {
		struct node *node = CONTAINER_OF(link, struct frozen, link)->node;

		if (all || !log_spare(node))
			log_drop_spare(engine, node);
	}
}

bool uploads_drop_spares(struct engine *engine)
{
	bool any = !list_empty(&engine->uploads->spares);

	drop_spares(engine, true);
	return any;
}

void logs_note_abandoned(struct engine *engine, int64_t since, uint64_t size)
{
	/* A marker that was waiting for the file may name it. */
	list_each (link, &engine->uploads->spares) {
		struct frozen *spare = CONTAINER_OF(link, struct frozen, link);

		spare->is_void |= since <= spare->closed_at && size > 2 * spare->version->size;
	}
}

void upload_offer(struct engine *engine, const struct caller *caller, struct node *node)
{
	uint64_t uploaded = node->uploaded_revision;
	struct frozen frozen = {0};

	assert_locked(engine);
	if (!node_is_pending(node) || is_synced(node) || log_spare(node) ||
	    (node->content.origin_limit && !node_is_patched(node)) ||
	    node->state & NODE_DISPATCHED || engine->read_only || remote_failing(engine->remote) ||
	    !(log_is_overdue(engine, node) || upload_is_expedited(engine, node)))
		return;
	/* An upload that has begun meanwhile may be of a later version. */
	if (!log_freeze(engine, caller, node, &frozen) && !(node->state & NODE_DISPATCHED) &&
	    node->uploaded_revision == uploaded && node_is_pending(node)) {
		log_keep_spare(engine, &frozen);
		uploads_expedite(engine, 0);
	}
	version_put(engine, node, frozen.version);
}

/* Files that stay open. */

static void look_at_open_files_by(struct engine *engine, int64_t time)
{
	struct uploads *uploads = engine->uploads;

	if (uploads->open_files_due && uploads->open_files_due <= time)
		return;
	uploads->open_files_due = time;
	timer_wake(engine, TIMER_DISPATCH, 0);
}

static int64_t fsynced_due(const struct node *node)
{
	return node->log.fsynced_at ? node->log.fsynced_at + interval(node, FSYNCED_INTERVAL) : 1;
}

void upload_note_fsync(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	if (!is_file(node) || !node->writers || node->class != CLASS_KEEP || !node->row.size ||
	    !node_is_unsent(engine, node))
		return;
	if (node->content.complete.revision != node->content.revision)
		node->row.used = engine_time(engine);
	content_note_complete(engine, node);
	/* The bucket has had this version already. */
	if (node->content.revision == node->uploaded_revision)
		return;
	node->content.complete.fsynced_revision = node->content.revision;
	if (!(node->row.flags & ROW_FSYNCED))
		node->log.fsynced_at = clock_now();
	node->row.flags |= ROW_FSYNCED;
	node_changed(engine, node, CHANGED_ROW);
	look_at_open_files_by(engine, fsynced_due(node));
}

struct promotion {
	struct engine *engine;
	const struct node *top; /* all files under it are due; NULL for none */
};

static int promote(void *context, struct node *node)
{
	const struct promotion *promotion = context;
	struct engine *engine = promotion->engine;

	if (node->row.queue != QUEUE_OPEN || !(node->row.flags & ROW_FSYNCED))
		return 0;
	if (clock_now() < fsynced_due(node) &&
	    !(promotion->top && node_is_under(node, promotion->top))) {
		look_at_open_files_by(engine, fsynced_due(node));
		return 0;
	}
	node->row.queue = QUEUE_KEEP;
	node->row.since = (node->log.fsynced_at ? node->log.fsynced_at : engine->started_at) +
	                  engine->wall_offset;
	node->upload_due = node->log.appended_at = 0;
	node_changed(engine, node, CHANGED_ROW | CHANGED_USERS);
	uploads_expedite(engine, 0);
	return 0;
}

int uploads_queue_fsynced(struct engine *engine, const struct caller *caller,
                          const struct node *top)
{
	struct promotion promotion = {engine, top};
	int err = commit(engine);

	return err ? err
	           : scan_walk(engine, caller, SCAN_QUEUE, QUEUE_OPEN, &(struct position){0},
	                       promote, &promotion);
}

void logs_run(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;

	drop_spares(engine, false);
	if (!uploads->open_files_due || clock_now() < uploads->open_files_due)
		return;
	uploads->open_files_due = 0;
	if (uploads_queue_fsynced(engine, &engine->background, NULL))
		look_at_open_files_by(engine, clock_now() + SECOND);
}

/* After an upload. */

void log_note_sent(struct engine *engine, const struct frozen *sent, bool appended)
{
	struct node *node = sent->node;
	const struct complete *complete = &node->content.complete;
	int64_t taken_at = sent->taken_at - engine->wall_offset;

	log_drop_spare(engine, node);
	node->log.appended_at =
	        appended && node->log.rewrites_sent == sent->rewrites ? taken_at : 0;
	node->log.rewrites_sent = sent->rewrites;
	node->log.fsynced_at = taken_at;
	if (!(node->row.flags & ROW_MOVED))
		node->turn.inherited = 0;
	if (complete->fsynced_revision <= sent->revision)
		node->row.flags &= ~ROW_FSYNCED;
	if (!node->row.since || !is_linked(node))
		return;
	/* The bucket has all that was complete by then, unless an heir went to its old name. */
	node->row.since = node->turn.inherited ? node->turn.inherited : sent->taken_at;
	bool fsynced = node->row.flags & ROW_FSYNCED;

	/* No sync has to wait for the changes of a writer that is still open, unless it fsynced. */
	if (!is_half_written(node) || complete->closed_revision > sent->revision ||
	    node->row.flags & ROW_MOVED || (fsynced && upload_is_expedited(engine, node)))
		return;
	node->row.queue = QUEUE_OPEN;
	node->row.since = 0;
	if (fsynced)
		look_at_open_files_by(engine, fsynced_due(node));
}
