#include "cache/node/private.h"

#include "cache/core/health.h"

bool catalog_is_offline(const struct engine *engine)
{
	return drive_has_failed(engine, CATALOG_DRIVE) || engine->nodes->offline.closed ||
	       catalog_health(engine->catalog);
}

int catalog_await_online(struct engine *engine, const struct caller *caller)
{
	int err = engine->nodes->offline.closed ? -EIO : catalog_health(engine->catalog);

	return err ? err : drive_await_return(engine, caller, CATALOG_DRIVE);
}

/* Committing on another thread (C5). */

static void run_committer(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct committer *committer = CONTAINER_OF(job, struct committer, job);

	committer->begun++;
	committer->error = committer == &engine->nodes->offline.syncer ? commit_durably(engine)
	                                                               : commit(engine);
	committer->ended++;
	job->run = NULL;
	pthread_cond_broadcast(&engine->catalog_changed);
}

/* Has the committer run until *reached takes in every change so far. 0 is no deadline. Waits. */
static int delegate(struct engine *engine, struct committer *committer, const uint64_t *reached,
                    int64_t deadline)
{
	uint64_t wanted = commit_wanted(engine), first = committer->begun + 1;

	while (*reached < wanted) {
		if (catalog_is_offline(engine))
			return -EIO;
		if (committer->ended >= first && committer->error)
			return committer->error;
		if (deadline && clock_now() >= deadline)
			return -ETIMEDOUT;
		if (!committer->job.run) {
			committer->job.run = run_committer;
			pool_add(engine, POOL_COMMIT, &committer->job, false);
		}
		engine_wait_until(engine, &engine->catalog_changed, deadline);
	}
	return 0;
}

int commit_unless_offline(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	return pool_is_started(engine, POOL_COMMIT) ? delegate(engine, &nodes->offline.committer,
	                                                       &nodes->commits.committed_batch, 0)
	                                            : commit(engine);
}

int commit_durably_unless_offline(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	return pool_is_started(engine, POOL_COMMIT)
	               ? delegate(engine, &nodes->offline.syncer, &nodes->commits.synced_batch, 0)
	               : commit_durably(engine);
}

void commit_by(struct engine *engine, int64_t deadline)
{
	struct nodes *nodes = engine->nodes;

	if (!nodes->commits.error &&
	    delegate(engine, &nodes->offline.committer, &nodes->commits.committed_batch, deadline))
		timer_wake(engine, TIMER_RECLAIM_DISK, COMMIT_RETRY);
}

/* Withdrawing files (C6). The list is short and rarely used, so it is kept under the lock. */

static int withdraw(struct engine *engine, struct node *node)
{
	uint64_t batch = engine->nodes->commits.open_batch;

	if (node->withdrawn_in == (uint32_t)batch || !(node->state & NODE_IN_CATALOG))
		return 0;
	if (memory_withdraw(engine->memory, node->row.ino))
		return -EIO;
	node->withdrawn_in = (uint32_t)batch;
	engine->nodes->offline.withdrawn_until = batch;
	return 0;
}

int commit_or_withdraw(struct engine *engine, uint64_t ino)
{
	int err = commit_unless_offline(engine);

	if (!err || !catalog_is_offline(engine))
		return err;
	/* A node that has left memory has been committed (N1). */
	struct node *node = node_in_memory(engine, ino);

	return node ? withdraw(engine, node) : 0;
}

void offline_note_removal(struct engine *engine, struct node *node)
{
	if (is_file(node) && node->class == CLASS_CACHE && catalog_is_offline(engine) &&
	    withdraw(engine, node))
		log_warn(
		        "the memory tier is full, so a crash may bring an older `cache` file back");
}

static bool row_may_point_into_memory(const struct engine *engine, const struct node *node)
{
	const struct content *content = &node->content;

	return content->resident && content->resident->recorded &&
	       (!node_is_committed(engine, node) ||
	        (content->committed && content->committed->memory_id));
}

bool content_awaits_catalog(const struct engine *engine, const struct node *node)
{
	return node->class != CLASS_CACHE && catalog_is_offline(engine) &&
	       row_may_point_into_memory(engine, node);
}

int content_withdraw(struct engine *engine, struct node *node, bool whole)
{
	if (!row_may_point_into_memory(engine, node))
		return 0;
	/* Recovery notices a memory file that is gone, but not a hole in one. */
	return node->class != CLASS_CACHE ? -EIO : whole ? 0 : withdraw(engine, node);
}

void offline_note_commit(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;
	uint64_t *until = &nodes->offline.withdrawn_until;

	nodes->offline.read_failed = false;
	if (*until && nodes->commits.committed_batch >= *until && nodes->recovered &&
	    !memory_forget_withdrawn(engine->memory))
		*until = 0;
}

/* Keeping the dirty nodes bounded (C7). */

void offline_settle(struct engine *engine, struct node *node)
{
	if (is_linked(node) || node->row.key || node->state & (NODE_IN_CATALOG | NODE_ANONYMOUS) ||
	    !list_linked(&node->dirty_link) || !catalog_is_offline(engine) ||
	    engine->nodes->commits.taking)
		return;
	node->state &= ~NODE_PAGES_CHANGED;
	list_remove(&node->dirty_link);
	engine->nodes->commits.dirty_count--;
	journal_note(engine, node);
}

void offline_forget(struct engine *engine, struct node *node)
{
	if (!is_file(node) || node->class != CLASS_CACHE || !is_linked(node) || node->holds ||
	    node->content.resident || node->content.busy || node->state & NODE_IN_CATALOG ||
	    !catalog_is_offline(engine))
		return;
	engine->counters.dropped_files += !is_synced(node);
	/* Its object stays, and the next listing brings it back. */
	if (is_synced(node))
		node_set_key(engine, node, NULL, NULL);
	node_remove(engine, node, true);
}
