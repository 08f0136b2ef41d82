/* tierctl evict. */
#include "cache/admin/private.h"

#define SAVE_WINDOW 64
/* For the releases of readers who have just closed. */
#define RELEASE_GRACE (500 * MILLISECOND)

struct eviction {
	struct survey survey;
	enum tier to;
	int64_t grace_until;
};

static bool is_lent(const struct node *node)
{
	return node->content.holding && node->content.holding->lent;
}

/* Gets the writing started, so that the files of a tree go down together. */
static int start_eviction(struct survey *survey, struct node *node)
{
	const struct eviction *eviction = CONTAINER_OF(survey, struct eviction, survey);
	struct engine *engine = survey->engine;
	int err = 0;

	while (!err && engine->saving > SAVE_WINDOW)
		err = engine_wait(engine, &engine->space_changed, survey->caller);
	if (!err && eviction->to == TIER_DISK && node->row.pin != TIER_MEMORY)
		node_evict_pages(engine, node, UINT64_MAX);
	return err ? err : survey_count(survey, node);
}

static int evict_to_disk(struct survey *survey, struct node *node)
{
	struct engine *engine = survey->engine;
	const struct content *content = &node->content;
	uint32_t failures = content->save_failures;
	int err = 0;

	while (!err && content->holding && content->holding->pages && !is_lent(node) &&
	       !node->writers) {
		bool started = node_evict_pages(engine, node, UINT64_MAX),
		     under_way = content->busy;

		for (uint32_t i = 0; i < content->page_count; i++)
			under_way |= content->pages[i]->flags & PAGE_LEAVING;
		if (failures != content->save_failures)
			err = content->save_error;
		else if (under_way)
			err = node_wait(engine, node, survey->caller);
		else if (!started && content->holding)
			err = -ENOSPC;
	}
	return !err && content->holding && content->holding->pages ? -EBUSY : err;
}

static int evict_to_remote(struct survey *survey, struct node *node)
{
	int err = 0;

	while (!err && !node->handles &&
	       (node->content.busy || node->state & (NODE_SENDING | NODE_CHECKPOINTING)))
		err = node_wait(survey->engine, node, survey->caller);
	if (err || node->handles || is_shadowed(node))
		return err ? err : -EBUSY;
	if (is_synced(node))
		content_forget_local(survey->engine, node);
	return is_synced(node) || !node->row.size ? 0 : -ENODATA;
}

static int evict_file(struct survey *survey, struct node *node)
{
	const struct eviction *eviction = CONTAINER_OF(survey, struct eviction, survey);
	struct engine *engine = survey->engine;
	int err = 0;

	if (node->row.pin && node->row.pin < eviction->to)
		return survey_fail(survey, node, -EBUSY, "it is pinned; run `tierctl unpin` first");
	while (!err && node->handles && clock_now() < eviction->grace_until)
		err = node_wait(engine, node, survey->caller);
	loan_test(engine, node);
	if (!err)
		err = eviction->to == TIER_DISK ? evict_to_disk(survey, node)
		                                : evict_to_remote(survey, node);
	if (err == -ENODATA)
		return survey_fail(survey, node, -EIO,
		                   node->row.since ? upload_obstacle(engine, node)
		                                   : "its settings keep it out of the bucket");
	if (err)
		return survey_fail(survey, node, err,
		                   err == -EBUSY ? "it is open or mapped" : NULL);
	survey_advance(survey, node->row.size);
	return 0;
}

int engine_evict(struct engine *engine, const struct caller *caller, uint64_t ino, enum tier to,
                 struct report *report)
{
	struct eviction eviction = {.to = to};
	struct survey *survey = &eviction.survey;
	struct report synced = {0};
	int err = survey_begin(survey, engine, caller, ino, ACCESS_CHANGE, report);

	if (!err && to != TIER_DISK)
		err = to == TIER_REMOTE ? survey_need_remote(survey) : -EINVAL;
	if (!err)
		err = await_releases(engine, caller, survey->top);
	/* What could not be uploaded is named below, file by file. */
	if (!err && to == TIER_REMOTE && sync_tree(engine, caller, survey->top, &synced))
		err = cancel_check(&caller->cancel);
	if (!err)
		err = survey_files(survey, start_eviction);
	eviction.grace_until = clock_now() + RELEASE_GRACE;
	if (!err)
		err = survey_files(survey, evict_file);
	if (!err)
		err = disk_collect(engine);
	memory_collect(engine);
	return survey_end(survey, err);
}
