/* tierctl sync: waiting until a tree is in the lowest tier that its classes reach. */
#include "cache/admin/private.h"

#include "cache/admin.h"
#include "cache/index/index.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "cache/upload/upload.h"
#include "util/text.h"

#include <inttypes.h>
#include <unistd.h>

#define WRITER_TIMEOUT (5 * SECOND)
#define MAX_FINDINGS 100

struct sync {
	struct engine *engine;
	const struct caller *caller;
	struct node *top;
	char path[KEY_SIZE];
	int64_t barrier, expedited_at;
	struct report *report;
	int64_t reported_at;
	enum queue queue; /* that is being scanned */
	struct position position;
	bool waited;
};

/* Whether the node has a change, made before the sync began, that the bucket has yet to see. */
static bool is_awaited(const struct sync *sync, const struct node *node)
{
	const struct row *row = &node->row;
	/* A date in the future comes from an earlier run whose clock was ahead. */
	bool early = row->since <= sync->barrier || row->since > engine_time(sync->engine) ||
	             (row->flags & ROW_FSYNCED && node->log.fsynced_at <= sync->expedited_at);

	return (row->queue == QUEUE_KEEP || row->queue == QUEUE_CACHE) && early &&
	       upload_is_in_tree(node, sync->top, sync->path);
}

static bool cannot_succeed(const struct sync *sync, struct node *node)
{
	struct node *successor = is_linked(node) ? NULL : deletion_successor(sync->engine, node);
	const struct node *own = successor ? successor : node;
	const struct node *sender = upload_awaited(sync->engine, successor ? successor : node);
	int64_t closed_at = clock_later(own->delayed_at, sync->expedited_at);

	/*
	 * Without a deadline, a file that stays open is given up on: its writer may be the very
	 * program that waits for the sync.
	 */
	if (!sync->caller->cancel.deadline && !log_can_send(own) &&
	    !(own->state & NODE_DISPATCHED) && clock_now() - closed_at > WRITER_TIMEOUT)
		return true;
	/*
	 * The cause of an earlier failure may be mended, so only one since the sync began counts.
	 */
	return sync->engine->read_only || upload_is_stuck(sender, sync->expedited_at);
}

static void show_progress(struct sync *sync)
{
	struct engine *engine = sync->engine;
	struct report *report = sync->report;
	struct tally *tally = &report->tally;

	if (!report->progress || clock_now() - sync->reported_at < 200 * MILLISECOND)
		return;
	sync->reported_at = clock_now();
	tally->files = excess(tally->total_files, stored_totals(engine)->backlog_files);
	tally->bytes = excess(tally->total_bytes, stored_totals(engine)->backlog_bytes);
	engine_unlock(engine);
	report->progress(report->context, tally);
	engine_lock(engine);
}

/* Waits. */
static bool is_worth_waiting(const struct sync *sync, struct node *node)
{
	bool worth;

	atomically (sync->engine)
		worth = is_awaited(sync, node) && !cannot_succeed(sync, node);
	return worth;
}

/* Waits. */
static int await_node(void *context, struct node *node)
{
	struct sync *sync = context;
	int err = 0;
	bool was_awaited = is_awaited(sync, node);

	sync->waited |= upload_overtook_scan(node, sync->queue, sync->position, sync->barrier);
	while (!err && is_worth_waiting(sync, node)) {
		sync->waited = true;
		err = engine_wait(sync->engine, &sync->engine->remote_changed, sync->caller);
		show_progress(sync);
	}
	sync->waited |= was_awaited && !is_awaited(sync, node);
	return err;
}

static int count_node(void *context, struct node *node)
{
	struct sync *sync = context;

	if (is_awaited(sync, node)) {
		sync->report->tally.total_files++;
		sync->report->tally.total_bytes +=
		        is_linked(node) && !is_synced(node) ? node->row.size : 0;
	}
	return 0;
}

static bool may_see(const struct caller *caller, const struct node *node)
{
	struct attributes attributes;

	for (const struct node *dir = node->parent; dir; dir = dir->parent) {
		node_attributes(dir, &attributes);
		if (!engine_permits(caller, &attributes.stat, R_OK | X_OK))
			return false;
	}
	return is_linked(node) || !caller->uid || caller->uid == geteuid();
}

static int report_node(void *context, struct node *node)
{
	struct sync *sync = context;
	struct report *report = sync->report;
	char why[PATH_MAX + 256];
	const struct node *sender, *awaited;
	bool failed;

	atomically (sync->engine) {
		struct node *successor =
		        is_linked(node) ? NULL : deletion_successor(sync->engine, node);

		failed = is_awaited(sync, node) && !(successor && is_awaited(sync, successor));
		sender = successor ? successor : node;
		awaited = upload_awaited(sync->engine, successor ? successor : node);
	}
	if (!failed)
		return 0;
	if (report->tally.failures++ >= MAX_FINDINGS || !report->finding ||
	    !may_see(sync->caller, node))
		return 0;
	struct display_path path = node_display_path(node);
	const char *verb = is_linked(node) ? "uploaded" : "deleted";

	if (awaited == sender)
		text_format(why, sizeof(why), "not %s: %s", verb,
		            upload_obstacle(sync->engine, sender));
	else
		text_format(why, sizeof(why), "not %s: under order=safe, %s goes first", verb,
		            may_see(sync->caller, awaited) ? node_display_path(awaited).text
		                                           : "another file");
	engine_unlock(sync->engine);
	report->finding(report->context, path.text, why);
	engine_lock(sync->engine);
	return 0;
}

static int each_queued(struct sync *sync, const struct caller *caller,
                       int (*visit)(void *context, struct node *node))
{
	int err = commit(sync->engine);

	for (enum queue queue = QUEUE_KEEP; !err && queue <= QUEUE_CACHE; queue++) {
		sync->queue = queue;
		sync->position = (struct position){0};
		err = scan_walk(sync->engine, caller, SCAN_QUEUE, queue, &sync->position, visit,
		                sync);
	}
	return err;
}

static int await_uploads(struct sync *sync)
{
	struct engine *engine = sync->engine;
	struct report *report = sync->report;
	int err = each_queued(sync, sync->caller, count_node);

	/* An upload can queue a deletion, so passes go on until one has nothing to wait for. */
	for (sync->waited = true; !err && sync->waited;) {
		sync->waited = false;
		err = each_queued(sync, sync->caller, await_node);
	}
	int named = err == -EINTR ? err : each_queued(sync, &engine->background, report_node);

	if (named)
		return problem_set(&report->problem, named, "cannot read the upload queue: %s",
		                   strerror(-named));
	report->tally.files = excess(report->tally.total_files, report->tally.failures);
	if (report->tally.failures)
		return problem_set(&report->problem, err ? err : -EIO,
		                   "%" PRIu64 " of %" PRIu64 " changes have not reached the bucket",
		                   report->tally.failures,
		                   max_u64(report->tally.total_files, report->tally.failures));
	report->tally.bytes = report->tally.total_bytes;
	return err ? problem_set(&report->problem, err, "the uploads were not waited for: %s",
	                         strerror(-err))
	           : 0;
}

/* A write-back under way has taken its files off the unsaved list, and may yet fail. */
static void save_again(void *context, struct node *node)
{
	const struct sync *sync = context;

	if (node->state & NODE_WRITING_BACK && node_is_under(node, sync->top))
		node_mark_unsaved(sync->engine, node);
}

static int save_locally(struct sync *sync)
{
	struct engine *engine = sync->engine;
	const struct caller *caller = sync->caller;
	const struct node *top = sync->top;

	nodes_each(engine, save_again, sync);
	int err = write_back_unsaved(engine, caller, top, clock_now());

	if (!err)
		err = write_back_cached(engine, caller, top);
	return err ? err : commit_durably(engine);
}

int sync_tree(struct engine *engine, const struct caller *caller, struct node *top,
              struct report *report)
{
	struct sync sync = {.engine = engine, .caller = caller, .top = top, .report = report};
	int err = await_releases(engine, caller, top);

	if (!err)
		err = walk_changed_dirs(engine, caller);
	sync.barrier = engine_time(engine);
	if (node_path(top, sync.path, sizeof(sync.path)))
		text_copy(sync.path, sizeof(sync.path), RESERVED_NAME);
	sync.expedited_at = clock_now();
	uploads_expedite(engine, sync.expedited_at);
	/* After the expediting, no upload in flight leaves fsynced bytes behind in QUEUE_OPEN. */
	if (!err && engine->remote)
		err = uploads_queue_fsynced(engine, caller, top);
	if (!err)
		err = save_locally(&sync);
	if (err && (err != -ETIMEDOUT || !engine->remote))
		return problem_set(&report->problem, err, "not everything is on disk: %s",
		                   strerror(-err));
	if (!engine->remote)
		return 0;
	int uploaded = await_uploads(&sync);

	if (!uploaded && (uploaded = renames_await(engine, caller, top)))
		problem_set(&report->problem, uploaded,
		            "a renamed directory does not show on other mounts yet: %s",
		            strerror(-uploaded));
	if ((!uploaded || uploaded == -EIO) && !err && !engine->read_only)
		index_flush_feed(engine, caller);
	if (!uploaded && err)
		return problem_set(&report->problem, err, "not everything is on disk: %s",
		                   strerror(-err));
	return uploaded;
}
