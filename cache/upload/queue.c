/*
 * The upload queue. It is an index of the catalog, so a backlog of any size costs no memory and
 * outlasts a restart. The dispatcher goes through it, `keep` before `cache` and oldest first, and
 * passes over what is put off or failing.
 */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "util/text.h"

#define LARGE_FILE (64 * MIB)
#define MAX_DELAY (10 * SECOND)
#define TIME_TO_RENAME (100 * MILLISECOND)
#define FULL 1 /* from a visit */
#define MAX_DOUBT_PAUSE (30 * SECOND)

static const enum queue queues[DISPATCHED_QUEUES] = {QUEUE_KEEP, QUEUE_CACHE, QUEUE_DOUBT};

struct upload_job {
	struct job job;
	bool deletions, large;
	size_t count;
	struct node *nodes[];
};

int uploads_create(struct engine *engine)
{
	engine->uploads = calloc(1, sizeof(*engine->uploads));
	if (!engine->uploads)
		return -ENOMEM;
	list_init(&engine->uploads->orphan_uploads);
	return 0;
}

void uploads_destroy(struct engine *engine)
{
	if (engine->uploads)
		uploads_free_orphans(engine);
	free(engine->uploads);
}

uint64_t uploads_progress(const struct engine *engine)
{
	struct remote_stats stats = {0};

	if (engine->remote)
		remote_stats(engine->remote, &stats);
	return engine->uploads->progress + engine->counters.disk_written_bytes +
	       stats.kinds[REMOTE_KIND_put].requests - stats.kinds[REMOTE_KIND_put].failures;
}

void uploads_advance(struct engine *engine, uint64_t amount)
{
	/* Resending bytes is no progress. uploads_progress() still counts accepted parts. */
	if (!engine->uploads->failing)
		engine->uploads->progress += amount;
}

static void restart_by(struct engine *engine, int64_t time)
{
	struct uploads *uploads = engine->uploads;

	if (!uploads->restart_due || time < uploads->restart_due)
		uploads->restart_due = time;
}

void uploads_expedite(struct engine *engine, int64_t before)
{
	if (before > engine->uploads->expedited_before)
		engine->uploads->expedited_before = before;
	engine->uploads->expedited = true;
	restart_by(engine, clock_now());
	timer_wake(engine, TIMER_DISPATCH, 0);
}

const char *upload_obstacle(const struct engine *engine, const struct node *node)
{
	if (engine->read_only)
		return "the mount is read-only";
	if (is_half_written(node) && !(node->state & NODE_SENDING))
		return "it is open for writing again";
	if (node->retry)
		return node->retry->why;
	if (remote_failing(engine->remote))
		return "the remote is failing";
	return node->state & NODE_SENDING ? "it is being sent" : "it is waiting its turn";
}

static void note_failure(struct engine *engine, struct node *node, int err, const char *why)
{
	if (!node->retry)
		node->retry = calloc(1, sizeof(*node->retry));
	struct retry_state spare = {0}, *retry = node->retry ? node->retry : &spare;

	text_copy(retry->why, sizeof(retry->why), why[0] ? why : strerror(-err));
	if (err == -EBUSY) {
		retry->blocked_since = retry->blocked_since ? retry->blocked_since : clock_now();
		node_delay_upload(node, 50 * MILLISECOND);
		return;
	}
	engine->counters.upload_failures++;
	engine->uploads->failing = true;
	if (err == -EINVAL || err == -EIO)
		node->state |= NODE_UPLOAD_BLOCKED;
	node_delay_upload(node, node->state & NODE_UPLOAD_BLOCKED
	                                ? 60 * SECOND
	                                : (250 * MILLISECOND) << min_u64(retry->failures, 5));
	/* One line for each file that cannot go, and one now and then for an outage. */
	if (!retry->failures++ || !(node->state & NODE_UPLOAD_BLOCKED))
		log_warn("cannot %s %s yet: %s", is_linked(node) ? "upload" : "delete",
		         node_display_path(node).text, retry->why);
}

/* Ever more rarely, since one lost reply can put a whole batch of deletions in doubt. */
static int check_doubt(struct engine *engine, struct node *node, struct problem *problem)
{
	uint64_t age = excess((uint64_t)engine_time(engine), (uint64_t)node->row.since);

	node_delay_upload(node, (int64_t)min_u64(max_u64(age / 2, SECOND), MAX_DOUBT_PAUSE));
	return reconcile_doubt(engine, node, problem);
}

static void conclude(struct engine *engine, struct node *node, int err,
                     const struct problem *problem)
{
	node->state &= ~NODE_DISPATCHED;
	if (!err) {
		engine->uploads->failing = false;
		free(node->retry);
		node->retry = NULL;
		node->state &= ~NODE_UPLOAD_BLOCKED;
	} else if (err != -ERESTART && !engine->halting) {
		note_failure(engine, node, err, problem->text);
	}
	node_changed(engine, node, CHANGED_USERS);
	node_refresh(engine, node);
	if (node->row.since)
		restart_by(engine, node->upload_due ? node->upload_due : clock_now());
	node_release(node);
}

static void run_upload_job(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct upload_job *upload_job = CONTAINER_OF(job, struct upload_job, job);
	struct node *node = upload_job->nodes[0];
	int results[REMOTE_REMOVE_MAX] = {0};
	struct problem problem = {{0}};
	int err = 0;

	if (engine->halting)
		err = -ESHUTDOWN;
	else if (upload_job->deletions)
		reconcile_deletions(engine, upload_job->nodes, upload_job->count, results,
		                    &problem);
	else if (node->row.queue == QUEUE_DOUBT)
		err = check_doubt(engine, node, &problem);
	else
		err = reconcile(engine, node, &problem);
	for (size_t i = 0; i < upload_job->count; i++)
		conclude(engine, upload_job->nodes[i], err ? err : results[i], &problem);
	engine->uploads->running--;
	engine->uploads->large -= upload_job->large;
	free(upload_job);
	pthread_cond_broadcast(&engine->remote_changed);
	pthread_cond_broadcast(&engine->space_changed);
	timer_wake(engine, TIMER_DISPATCH, 0);
}

static bool has_room(struct engine *engine)
{
	const struct uploads *uploads = engine->uploads;

	/* While the remote is down, one request a second finds out when it is back. */
	if (remote_failing(engine->remote))
		return clock_now() >= uploads->paced_until &&
		       uploads->running < engine->upload_workers;
	/* With a single worker, a large file gets one of its own. */
	return uploads->running <
	       engine->upload_workers + (engine->upload_workers == 1 ? uploads->large : 0);
}

static struct upload_job *upload_job_new(struct engine *engine, size_t room)
{
	struct upload_job *upload_job =
	        calloc(1, sizeof(*upload_job) + room * sizeof(struct node *));

	if (upload_job) {
		upload_job->job.run = run_upload_job;
		engine->uploads->running++;
		engine->uploads->checks_go_first = true;
		engine->uploads->paced_until = clock_now() + SECOND;
	}
	return upload_job;
}

static void upload_job_add(struct upload_job *upload_job, struct node *node)
{
	upload_job->nodes[upload_job->count++] = node_hold(node);
	node->state |= NODE_DISPATCHED;
}

static void send_deletions(struct engine *engine)
{
	if (engine->uploads->deletions)
		pool_add(engine, POOL_UPLOAD, &engine->uploads->deletions->job, true);
	engine->uploads->deletions = NULL;
}

static int gather_deletion(struct engine *engine, struct node *node)
{
	struct uploads *uploads = engine->uploads;

	if (!uploads->deletions) {
		if (!has_room(engine) ||
		    !(uploads->deletions = upload_job_new(engine, REMOTE_REMOVE_MAX)))
			return FULL;
		uploads->deletions->deletions = true;
	}
	upload_job_add(uploads->deletions, node);
	if (uploads->deletions->count == REMOTE_REMOVE_MAX)
		send_deletions(engine);
	return 0;
}

/* Each close puts an upload off anew, which must not go on for ever, nor keep a sync waiting. */
static bool is_overdue(const struct engine *engine, const struct node *node, int64_t now)
{
	int64_t since = node->row.since - engine->wall_offset;

	if (node->row.queue == QUEUE_DOUBT)
		return false;
	if (node->delayed_at <= engine->uploads->expedited_before)
		return true;
	return !node->retry &&
	       ((engine->uploads->expedited_before && since <= engine->uploads->expedited_before) ||
	        (now - since > MAX_DELAY && now - node->delayed_at > TIME_TO_RENAME));
}

/* The marker goes first, or other nodes would see the directory vanish with its last object. */
static bool awaits_marker(struct engine *engine, const struct node *node)
{
	if (is_linked(node) || node->row.queue == QUEUE_DOUBT || !node->row.key)
		return false;
	const struct node *dir = key_nearest_node(engine, node->row.key);

	return dir && is_dir(dir) && !dir->row.children && dir->row.queue == QUEUE_KEEP &&
	       !dir->retry;
}

/* 0 if it is due, and otherwise when to look again. */
static int64_t not_before(struct engine *engine, const struct node *node, bool large)
{
	int64_t now = clock_now();

	if (now < node->upload_due && !is_overdue(engine, node, now))
		return node->upload_due;
	if (node->state & NODE_SENDING ||
	    (large && engine->uploads->large >= max_u64(engine->upload_workers / 4, 1)))
		return now + 100 * MILLISECOND;
	if (is_linked(node) ? is_half_written(node) && !is_synced(node)
	                    : node->row.queue != QUEUE_DOUBT && deletion_successor(engine, node))
		return now + SECOND;
	return awaits_marker(engine, node) ? now + 50 * MILLISECOND : 0;
}

static int consider(void *context, struct node *node)
{
	struct engine *engine = context;
	bool large =
	        is_linked(node) && node->row.size >= LARGE_FILE && node->row.queue != QUEUE_DOUBT;

	if (!node->row.since || node->row.queue == QUEUE_WALK || node->state & NODE_DISPATCHED)
		return 0;
	int64_t later = not_before(engine, node, large);

	if (later) {
		restart_by(engine, later);
		return 0;
	}
	if (!is_linked(node) && node->row.queue != QUEUE_DOUBT &&
	    !(node->handles && content_needs_object(node)))
		return gather_deletion(engine, node);
	struct upload_job *upload_job = has_room(engine) ? upload_job_new(engine, 1) : NULL;

	if (!upload_job)
		return FULL;
	upload_job_add(upload_job, node);
	upload_job->large = large;
	engine->uploads->large += large;
	engine->uploads->checks_go_first = node->row.queue != QUEUE_DOUBT;
	pool_add(engine, POOL_UPLOAD, &upload_job->job, true);
	return 0;
}

/* The queue is read from the catalog. Unless somebody waits, the janitor's commits will do. */
static void start_over(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;
	bool expedited = uploads->expedited;

	memset(uploads->cursors, 0, sizeof(uploads->cursors));
	uploads->restart_due = 0;
	uploads->expedited = false;
	/* Uploads go on from the last commit even while no other succeeds: they free the disk. */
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
		                &uploads->cursors[at], consider, engine);
	}
	send_deletions(engine);
	return err;
}

int64_t dispatch_run(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;

	if (walk_changed_dirs_if_due(engine))
		timer_wake(engine, TIMER_DISPATCH, SECOND);
	if (!engine->remote || engine->read_only)
		return 0;
	bool restart = uploads->restart_due && clock_now() >= uploads->restart_due &&
	               clock_now() >= uploads->restart_allowed;

	if (restart)
		start_over(engine);
	int64_t began = clock_now();
	bool uncommitted = commit_status(engine)->dirty_count || commit_status(engine)->committing;
	int err = scan_queues(engine);
	int64_t now = clock_now();

	/* Passing over a long backlog again must not be most of what this thread does. */
	if (restart)
		uploads->restart_allowed =
		        now + (int64_t)max_u64(10 * (uint64_t)(now - began), 10 * MILLISECOND);
	if (stored_totals(engine)->backlog_files || uncommitted)
		restart_by(engine, now + SECOND);
	if (err)
		return now + 100 * MILLISECOND;
	return uploads->restart_due ? (int64_t)max_u64((uint64_t)uploads->restart_due,
	                                               (uint64_t)uploads->restart_allowed)
	                            : 0;
}

void uploads_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	if (changes & (CHANGED_QUEUE | CHANGED_WRITERS) && node->row.since)
		timer_wake(engine, TIMER_DISPATCH,
		           node->row.queue == QUEUE_WALK ? 0 : UPLOAD_DELAY);
	/* A key that is watched for late writes seems to have changed, so it is checked now. */
	if (changes & CHANGED_OBJECT_SEEN) {
		node->upload_due = 0;
		uploads_expedite(engine, 0);
	}
}
