/*
 * Background batches. Reads, writes and admin operations each have a queue and on-demand workers.
 */
#include "client/call.h"
#include "client/client.h"
#include "util/thread.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

struct tierfs_job {
	struct call call;
	atomic_bool stopped;
	/* The client's lock guards these. No worker refers to a job once it is JOB_DONE. */
	struct list link;
	enum { JOB_WAITING, JOB_RUNNING, JOB_DONE } state;
	int result;
};

/* A single writer keeps writes in order. */
static const unsigned max_workers[QUEUE_COUNT] = {
        [QUEUE_READS] = 4, [QUEUE_WRITES] = 1, [QUEUE_ADMIN] = 4};

static enum queue_kind queue_for(enum tierfs_op op)
{
	if (op <= TIERFS_READ)
		return QUEUE_READS;
	return op <= TIERFS_FLUSH ? QUEUE_WRITES : QUEUE_ADMIN;
}

static bool is_stopped(void *context)
{
	struct tierfs_job *job = context;

	return atomic_load(&job->stopped);
}

static void end_job(struct tierfs_job *job, int result)
{
	assert(job->state != JOB_DONE);
	list_remove(&job->link);
	job->state = JOB_DONE;
	job->result = result;
}

static void *work(void *context)
{
	struct queue *queue = context;
	struct tierfs *client = queue->client;

	pthread_mutex_lock(&client->lock);
	for (struct list *link; (link = list_shift(&queue->waiting));) {
		struct tierfs_job *job = CONTAINER_OF(link, struct tierfs_job, link);

		job->state = JOB_RUNNING;
		list_append(&queue->running, link);
		pthread_mutex_unlock(&client->lock);

		int result = call_run(&job->call);

		pthread_mutex_lock(&client->lock);
		end_job(job, result);
		pthread_cond_broadcast(&client->changed);
	}
	queue->workers--;
	pthread_cond_broadcast(&client->changed);
	pthread_mutex_unlock(&client->lock);
	return NULL;
}

static int enqueue(struct tierfs *client, enum queue_kind kind, struct tierfs_job *job)
{
	struct queue *queue = &client->queues[kind];
	pthread_t worker;

	pthread_mutex_lock(&client->lock);
	if (queue->workers < max_workers[kind] &&
	    thread_start(&worker, "tierfs-job", work, queue) == 0) {
		pthread_detach(worker);
		queue->workers++;
	}

	bool served = queue->workers > 0;

	if (served)
		list_append(&queue->waiting, &job->link);
	pthread_mutex_unlock(&client->lock);
	return served ? 0 : -EAGAIN;
}

int tierfs_submit(struct tierfs *client, enum tierfs_op op, struct tierfs_item *items, size_t count,
                  int64_t timeout_ms, struct tierfs_job **out)
{
	const struct plan *plan = plan_for(op);

	if (!client || !plan || (count && !items) || !out)
		return call_report(-EINVAL,
		                   "tierfs_submit() needs a client, an operation and items");

	struct tierfs_job *job = calloc(1, sizeof(*job));

	*out = NULL;
	if (!job)
		return call_report(-ENOMEM, "out of memory");
	call_init(&job->call, client, plan, items, count, timeout_ms);
	job->call.cancel.gone = is_stopped;
	job->call.cancel.context = job;
	call_validate(&job->call);

	int err = enqueue(client, queue_for(op), job);

	if (err) {
		call_finish(&job->call, err);
		free(job);
		return call_report(err, "cannot start a thread; raise ulimit -u");
	}
	*out = job;
	return call_report(0, "");
}

/*
 * Waits, with the client locked, until the job is done or `until` passes. It also expires a job
 * that is still queued, because no worker watches that job's deadline.
 */
static bool await(struct tierfs_job *job, int64_t until)
{
	struct tierfs *client = job->call.client;
	int64_t own = job->call.cancel.deadline;

	for (;;) {
		int64_t now = clock_now();
		bool can_expire = job->state == JOB_WAITING && own;

		if (can_expire && now >= own)
			end_job(job, -ETIMEDOUT);
		if (job->state == JOB_DONE || (until && now >= until))
			return job->state == JOB_DONE;
		clock_cond_wait(&client->changed, &client->lock,
		                can_expire && (!until || own < until) ? own : until);
	}
}

int tierfs_poll(struct tierfs_job *job, int64_t timeout_ms)
{
	if (!job)
		return call_report(-EINVAL, "the job is NULL");
	pthread_mutex_lock(&job->call.client->lock);

	bool done = await(job, call_deadline(timeout_ms));

	pthread_mutex_unlock(&job->call.client->lock);
	return done;
}

int tierfs_wait(struct tierfs_job *job, int64_t timeout_ms)
{
	if (!job)
		return call_report(-EINVAL, "the job is NULL");
	pthread_mutex_lock(&job->call.client->lock);
	if (!await(job, call_deadline(timeout_ms))) {
		atomic_store(&job->stopped, true);
		if (job->state == JOB_WAITING)
			end_job(job, -ETIMEDOUT);
		await(job, 0);
	}
	pthread_mutex_unlock(&job->call.client->lock);

	int result = call_finish(&job->call, job->result);

	free(job);
	return result;
}

void jobs_init(struct tierfs *client)
{
	for (size_t i = 0; i < QUEUE_COUNT; i++) {
		client->queues[i] = (struct queue){.client = client};
		list_init(&client->queues[i].waiting);
		list_init(&client->queues[i].running);
	}
}

void jobs_await_workers(struct tierfs *client)
{
	pthread_mutex_lock(&client->lock);
	for (size_t i = 0; i < QUEUE_COUNT; i++)
		while (client->queues[i].workers)
			clock_cond_wait(&client->changed, &client->lock, 0);
	pthread_mutex_unlock(&client->lock);
}

static void abandon_all(struct list *jobs)
{
	list_each (link, jobs) {
		struct tierfs_job *job = CONTAINER_OF(link, struct tierfs_job, link);

		end_job(job,
		        problem_set(&job->call.problem, -ECANCELED,
		                    "the job was submitted before a fork, and is the parent's"));
	}
}

void jobs_abandon(struct tierfs *client)
{
	for (size_t i = 0; i < QUEUE_COUNT; i++) {
		abandon_all(&client->queues[i].waiting);
		abandon_all(&client->queues[i].running);
	}
	jobs_init(client);
}
