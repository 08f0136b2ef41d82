/* Upload jobs: giving nodes to the workers, and backing off when an attempt fails. */
#include "cache/upload/private.h"

#include "cache/space/quotas.h"
#include "cache/upload/order.h"
#include "util/text.h"

#define BUSY_RETRY (50 * MILLISECOND)
#define BLOCKED_RETRY (60 * SECOND)
/* After any other failure, the delay starts at FIRST_RETRY and doubles up to 8 s. */
#define FIRST_RETRY (250 * MILLISECOND)
#define MAX_DOUBLINGS 5
#define MAX_DOUBT_PAUSE (30 * SECOND)

/* One node, or a batch of tombstones. Each is held and NODE_DISPATCHED until the job ends. */
struct upload_job {
	struct job job;
	bool deletions, large;
	size_t count;
	struct node *nodes[];
};

/* Records why the attempt failed, and delays the next one. */
static void note_failure(struct engine *engine, struct node *node, int err, const char *why)
{
	if (!node->retry)
		node->retry = calloc(1, sizeof(*node->retry));
	struct retry_state spare = {0}, *retry = node->retry ? node->retry : &spare;

	text_copy(retry->why, sizeof(retry->why), why[0] ? why : strerror(-err));
	retry->error = err;
	if (err == -EBUSY) {
		retry->blocked_since = retry->blocked_since ? retry->blocked_since : clock_now();
		node_delay_upload(node, BUSY_RETRY);
		return;
	}
	order_note_failure(engine, node);
	quota_note_upload_failure(node);
	engine->counters.upload_failures++;
	engine->uploads->failing = true;
	if (err == -EINVAL || err == -EIO || stays_local(err))
		node->state |= NODE_UPLOAD_BLOCKED;
	bool blocked = node->state & NODE_UPLOAD_BLOCKED;

	node_delay_upload(node, blocked ? BLOCKED_RETRY
	                                : FIRST_RETRY << min_u64(retry->failures, MAX_DOUBLINGS));
	/* A blocked file is logged once. An outage is logged for as long as it lasts. */
	if (!retry->failures++ || !blocked)
		log_warn("cannot %s %s yet: %s", is_linked(node) ? "upload" : "delete",
		         node_display_path(node).text, retry->why);
}

/*
 * Checks a key in doubt, and schedules the next check. The pauses grow, because one lost reply can
 * put a whole batch of deletions in doubt. Waits.
 */
static int check_doubt(struct engine *engine, struct node *node, struct problem *problem)
{
	uint64_t age = excess((uint64_t)engine_time(engine), (uint64_t)node->row.since);

	node_delay_upload(node, (int64_t)min_u64(max_u64(age / 2, SECOND), MAX_DOUBT_PAUSE));
	return reconcile_doubt(engine, node, problem);
}

/* Gives the node back to the dispatcher, in whichever queue it now belongs. */
static void finish_attempt(struct engine *engine, struct node *node, int err,
                           const struct problem *problem)
{
	assert(node->state & NODE_DISPATCHED);
	node->state &= ~NODE_DISPATCHED;
	node->fsync_will_return = false;
	if (!err) {
		engine->uploads->failing = false;
		free(node->retry);
		node->retry = NULL;
		node->turn.urgent = false;
		node->state &= ~NODE_UPLOAD_BLOCKED;
	} else if (err != -ERESTART && !engine->halting) {
		note_failure(engine, node, err, problem->text);
	}
	node_changed(engine, node, CHANGED_USERS);
	node_refresh(engine, node);
	if (node->row.since)
		restart_scan_by(engine->uploads, node->upload_due ? node->upload_due : clock_now());
	if (order_holds_any(engine))
		restart_scan_by(engine->uploads, clock_now());
	node_release(node);
}

/* Waits. */
static void job_run(struct worker *worker, struct job *pool_job)
{
	struct engine *engine = worker->engine;
	struct upload_job *job = CONTAINER_OF(pool_job, struct upload_job, job);
	struct node *node = job->nodes[0];
	int results[REMOTE_REMOVE_MAX] = {0};
	struct problem problem = {{0}};
	int err = 0;

	if (engine->halting)
		err = -ESHUTDOWN;
	else if (job->deletions)
		reconcile_deletions(engine, job->nodes, job->count, results, &problem);
	else if (node->row.queue == QUEUE_DOUBT)
		err = check_doubt(engine, node, &problem);
	else
		err = reconcile(engine, node, &problem);
	for (size_t i = 0; i < job->count; i++)
		finish_attempt(engine, job->nodes[i], err ? err : results[i], &problem);
	engine->uploads->running--;
	engine->uploads->large -= job->large;
	free(job);
	pthread_cond_broadcast(&engine->remote_changed);
	pthread_cond_broadcast(&engine->space_changed);
	timer_wake(engine, TIMER_DISPATCH, 0);
}

static bool has_free_worker(struct engine *engine)
{
	const struct uploads *uploads = engine->uploads;

	/* While the remote is down, one request a second finds out when it is back. */
	if (remote_failing(engine->remote))
		return clock_now() >= uploads->next_probe_at &&
		       uploads->running < engine->upload_workers;
	/* With a single worker, a large file gets an extra one, so that small files can pass it. */
	return uploads->running <
	       engine->upload_workers + (engine->upload_workers == 1 ? uploads->large : 0);
}

/* Reserves a worker for a job of up to `room` nodes. NULL without a free worker, or memory. */
static struct upload_job *job_new(struct engine *engine, size_t room)
{
	struct upload_job *job = has_free_worker(engine)
	                                 ? calloc(1, sizeof(*job) + room * sizeof(struct node *))
	                                 : NULL;

	if (job) {
		job->job.run = job_run;
		engine->uploads->running++;
		engine->uploads->next_probe_at = clock_now() + SECOND;
	}
	return job;
}

static void job_add(struct engine *engine, struct upload_job *job, struct node *node)
{
	assert(!(node->state & NODE_DISPATCHED));
	if (!node->retry) {
		node->sent_at = uploads_progress_at(engine);
		node->sent_most = 0;
	}
	job->nodes[job->count++] = node_hold(node);
	node->state |= NODE_DISPATCHED;
}

bool job_start(struct engine *engine, struct node *node, bool large)
{
	struct upload_job *job = job_new(engine, 1);

	if (!job)
		return false;
	job_add(engine, job, node);
	job->large = large;
	engine->uploads->large += large;
	engine->uploads->checks_go_first = node->row.queue != QUEUE_DOUBT;
	pool_add(engine, POOL_UPLOAD, &job->job, true);
	return true;
}

bool job_add_deletion(struct engine *engine, struct node *tombstone)
{
	struct uploads *uploads = engine->uploads;

	if (!uploads->deletions) {
		uploads->deletions = job_new(engine, REMOTE_REMOVE_MAX);
		if (!uploads->deletions)
			return false;
		uploads->deletions->deletions = true;
		uploads->checks_go_first = true;
	}
	job_add(engine, uploads->deletions, tombstone);
	if (uploads->deletions->count == REMOTE_REMOVE_MAX)
		job_start_deletions(engine);
	return true;
}

void job_start_deletions(struct engine *engine)
{
	struct uploads *uploads = engine->uploads;

	if (uploads->deletions)
		pool_add(engine, POOL_UPLOAD, &uploads->deletions->job, true);
	uploads->deletions = NULL;
}
