/* The module's state, and what it tells callers who wait for an upload. */
#include "cache/upload/private.h"

int uploads_create(struct engine *engine)
{
	engine->uploads = calloc(1, sizeof(*engine->uploads));
	if (!engine->uploads)
		return -ENOMEM;
	list_init(&engine->uploads->orphans);
	return 0;
}

void uploads_destroy(struct engine *engine)
{
	if (engine->uploads)
		orphans_free(engine->uploads);
	free(engine->uploads);
}

uint64_t uploads_progress(const struct engine *engine)
{
	struct remote_stats stats = {0};

	assert_locked(engine);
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

const char *upload_obstacle(const struct engine *engine, const struct node *node)
{
	assert_locked(engine);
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
