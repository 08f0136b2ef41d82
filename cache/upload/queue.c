/* The dispatcher: it scans the queues, oldest first, and starts a job for each node that is due. */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/offline.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/upload/order.h"

/* Files of this size get only a quarter of the workers, so that small ones keep moving. */
#define LARGE_FILE (64 * MIB)
/* Even an overdue file waits this long after its close, as it may have a temporary name. */
#define TIME_TO_RENAME (100 * MILLISECOND)
/* Ten times what a look at a node costs, so that skipping a backlog takes a tenth of the time. */
#define PAUSE_PER_NODE (100 * MICROSECOND)
/* Returned by dispatch_node() to end the scan, which later resumes at the same node. */
#define WORKERS_FULL 1

static const enum queue queues[DISPATCHED_QUEUES] = {QUEUE_KEEP, QUEUE_CACHE, QUEUE_DOUBT};

void restart_scan_by(struct uploads *uploads, int64_t time)
{
	if (!uploads->restart_due || time < uploads->restart_due)
		uploads->restart_due = time;
}

void uploads_expedite(struct engine *engine, int64_t before)
{
	struct uploads *uploads = engine->uploads;

	assert_locked(engine);
	if (before > uploads->expedited_before)
		uploads->expedited_before = before;
	uploads->expedited = true;
	restart_scan_by(uploads, clock_now());
	timer_wake(engine, TIMER_DISPATCH, 0);
}

bool upload_is_expedited(const struct engine *engine, const struct node *node)
{
	int64_t expedited_before = engine->uploads->expedited_before;

	return expedited_before && node->row.since - engine->wall_offset <= expedited_before;
}

/*
 * Returns 0 if the node is due, and otherwise when it may be. Each close begins a new delay, which
 * must neither go on for ever nor keep a sync waiting.
 */
static int64_t delayed_until(const struct engine *engine, const struct node *node, int64_t now)
{
	int64_t due = clock_later(node->upload_due, log_paced_until(node));

	if (node->row.queue == QUEUE_DOUBT)
		return now < node->upload_due ? node->upload_due : 0;
	if (now >= due || node->delayed_at <= engine->uploads->expedited_before)
		return 0;
	/* Expediting earns a failing node one attempt, above. After that, its back-off holds. */
	if (node->retry)
		return due;
	bool has_its_name = now - node->delayed_at > TIME_TO_RENAME || node->turn.inherited ||
	                    is_half_written(node) || log_spare(node);

	return upload_is_expedited(engine, node) || (log_is_overdue(engine, node) && has_its_name)
	               ? 0
	               : due;
}

/* Whether the node is a tombstone whose key has yet to be deleted. */
static bool is_deletion(const struct node *node)
{
	return !is_linked(node) && node->row.queue != QUEUE_DOUBT;
}

/*
 * Whether a deletion must wait for the marker of the directory that it leaves empty. Otherwise
 * other mounts would see the directory vanish with its last object.
 */
static bool awaits_marker(struct engine *engine, const struct node *node)
{
	if (!is_deletion(node) || !node->row.key)
		return false;
	const struct node *dir = key_nearest_node(engine, node->row.key);

	return dir && is_dir(dir) && !dir->row.children && dir->row.queue == QUEUE_KEEP &&
	       !dir->retry;
}

/* Returns 0 if the node may be dispatched now, and otherwise when to look at it again. */
static int64_t not_before(struct engine *engine, const struct node *node, bool large)
{
	int64_t now = clock_now(), delayed = delayed_until(engine, node, now);

	if (delayed)
		return delayed;
	if (node->state & NODE_SENDING ||
	    (large && engine->uploads->large >= max_u64(engine->upload_workers / 4, 1)))
		return now + 100 * MILLISECOND;
	if (is_linked(node) && !log_can_send(node) && !is_synced(node))
		return now + SECOND;
	if (rename_before(engine, node))
		return now + SECOND;
	if (is_deletion(node) && deletion_successor(engine, node))
		return now + SECOND;
	return awaits_marker(engine, node) || awaits_restricted_dir(engine, node)
	               ? now + 50 * MILLISECOND
	               : 0;
}

static bool is_large(const struct node *node)
{
	return is_linked(node) && node->row.size >= LARGE_FILE && node->row.queue != QUEUE_DOUBT;
}

/* Whether the node may be dispatched now, but for its order. If not, the scan returns to it. Waits.
 */
static bool is_ready(struct engine *engine, const struct node *node)
{
	int64_t later;
	bool queued;

	atomically (engine) {
		/* The scan reads a commit, and the node may have left its queue since (N1). */
		queued = node->row.since && node->row.queue != QUEUE_WALK &&
		         !(node->state & NODE_DISPATCHED);
		later = queued ? not_before(engine, node, is_large(node)) : 0;
	}
	if (later)
		restart_scan_by(engine->uploads, later);
	return queued && !later;
}

/* Waits. */
static int dispatch_node(void *context, struct node *node)
{
	struct engine *engine = context;

	engine->uploads->scanned++;
	if (!is_ready(engine, node))
		return 0;
	if (!order_admits(engine, node)) {
		restart_scan_by(engine->uploads, clock_now() + SECOND);
		return 0;
	}
	/* The node may have changed while its order was looked at. */
	if (!is_ready(engine, node))
		return 0;
	/* A removed file that is still open gets its own job, to download it first (U2). */
	bool started = is_deletion(node) && !readers_need_object(node)
	                       ? job_add_deletion(engine, node)
	                       : job_start(engine, node, is_large(node));

	return started ? 0 : WORKERS_FULL;
}

/*
 * Rewinds the cursors. The scan sees only what is committed, so this commits if somebody waits;
 * otherwise the periodic commits are soon enough. Waits.
 */
static void restart_scan(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;
	bool expedited = uploads->expedited;

	memset(uploads->cursors, 0, sizeof(uploads->cursors));
	order_forget(engine);
	uploads->restart_due = 0;
	uploads->expedited = false;
	/* If commits fail, the scan goes on with the last good one, since uploads free the disk. */
	if (expedited && commit(engine))
		uploads->expedited = true;
}

/*
 * Starts jobs until the workers are full. Checks of keys in doubt take turns with the other jobs at
 * going first: either kind can fill the workers for a long time, and must not starve the other.
 * Waits.
 */
static int scan_queues(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;
	size_t first = uploads->checks_go_first ? DISPATCHED_QUEUES - 1 : 0;
	int err = 0;

	for (size_t i = 0; !err && i < DISPATCHED_QUEUES; i++) {
		size_t at = (first + i) % DISPATCHED_QUEUES;

		err = scan_walk(engine, &engine->background, SCAN_QUEUE, queues[at],
		                &uploads->cursors[at], dispatch_node, engine);
	}
	job_start_deletions(engine);
	return err;
}

int64_t dispatch_run(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;

	assert_locked(engine);
	if (catalog_is_offline(engine))
		return 0;
	uploads->walk_failing = walk_changed_dirs_if_due(engine) != 0;
	if (uploads->walk_failing)
		timer_wake(engine, TIMER_DISPATCH, SECOND);
	if (!engine->remote || engine->read_only)
		return 0;
	if (order_start(engine))
		return clock_now() + SECOND;
	logs_run(engine);
	bool restart = uploads->restart_due && clock_now() >= uploads->restart_due &&
	               clock_now() >= uploads->restart_allowed;

	if (restart)
		restart_scan(engine);
	uploads->scanned = 0;
	bool uncommitted = commit_status(engine)->dirty_count || commit_status(engine)->committing;
	int err = scan_queues(engine);
	int64_t now = clock_now();

	/* The pause goes by the work and not by the clock, since the scan may have waited. */
	if (restart)
		uploads->restart_allowed =
		        now + clock_later(uploads->scanned * PAUSE_PER_NODE, 10 * MILLISECOND);
	/* A later commit may put rows behind the cursors, where only a restart finds them. */
	if (stored_totals(engine)->backlog_files || uncommitted)
		restart_scan_by(uploads, now + SECOND);
	if (err)
		return now + 100 * MILLISECOND;
	if (!uploads->restart_due)
		return uploads->open_files_due;
	return clock_later(uploads->restart_due, uploads->restart_allowed);
}

void uploads_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	assert_locked(engine);
	order_node_changed(engine, node);
	if (node->log.spare)
		timer_wake(engine, TIMER_DISPATCH, UPLOAD_DELAY);
	if (changes & (CHANGED_QUEUE | CHANGED_WRITERS) && node->row.since)
		timer_wake(engine, TIMER_DISPATCH,
		           node->row.queue == QUEUE_WALK ? 0 : UPLOAD_DELAY);
	if (changes & CHANGED_QUEUE && engine->uploads->rename_count && node->class != CLASS_CACHE)
		timer_wake(engine, TIMER_RENAMES, 0);
	/* A listing or the feed suggests that a key in doubt has changed, so check it now. */
	if (changes & CHANGED_OBJECT_SEEN) {
		node->upload_due = 0;
		uploads_expedite(engine, 0);
	}
}
