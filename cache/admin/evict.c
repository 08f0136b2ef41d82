/* tierctl evict: moving files down to the disk or to the remote. */
#include "cache/admin/private.h"

#include "cache/data/data.h"
#include "cache/loan/loan.h"
#include "cache/namespace/namespace.h"
#include "cache/space/space.h"
#include "cache/upload/upload.h"

#define SAVE_WINDOW 64
/* How long the releases of readers that have just closed are waited for. */
#define RELEASE_TIMEOUT (500 * MILLISECOND)

struct eviction {
	struct admin_walk walk;
	enum tier to;
	int64_t release_deadline;
};

static bool is_lent(const struct node *node)
{
	return node->content.resident && node->content.resident->loan.lent;
}

/* The first pass only starts the saves, so that the files of a tree are written in parallel. */
static int start_eviction(struct admin_walk *walk, struct node *node)
{
	const struct eviction *eviction = CONTAINER_OF(walk, struct eviction, walk);
	struct engine *engine = walk->engine;
	int err = 0;

	while (!err && space_saves_in_flight(engine) > SAVE_WINDOW)
		err = engine_wait(engine, &engine->space_changed, walk->caller);
	if (!err && eviction->to == TIER_DISK && node->row.pin != TIER_MEMORY)
		node_evict_pages(engine, node, UINT64_MAX);
	return err ? err : admin_walk_count(walk, node);
}

static int evict_to_disk(struct admin_walk *walk, struct node *node)
{
	struct engine *engine = walk->engine;
	const struct content *content = &node->content;
	uint32_t failures = content->save_failures;
	int err = 0;

	while (!err && content->resident && content->resident->pages && !is_lent(node) &&
	       !node->writers) {
		bool started = node_evict_pages(engine, node, UINT64_MAX),
		     under_way = content->busy;

		for (uint32_t i = 0; i < content->page_count; i++)
			under_way |= content->pages[i]->flags & PAGE_EVICTING;
		if (failures != content->save_failures)
			err = content->save_error;
		else if (under_way)
			err = node_wait(engine, node, walk->caller);
		else if (!started && content->resident)
			err = -ENOSPC;
	}
	return !err && content->resident && content->resident->pages ? -EBUSY : err;
}

static int evict_to_remote(struct admin_walk *walk, struct node *node)
{
	int err = 0;

	while (!err && !node->handles &&
	       (node->content.busy || node->state & (NODE_SENDING | NODE_WRITING_BACK)))
		err = node_wait(walk->engine, node, walk->caller);
	if (err || node->handles || is_mapped_writable(node))
		return err ? err : -EBUSY;
	if (mirrors_origin(node))
		content_forget_local(walk->engine, node);
	return mirrors_origin(node) || !node->row.size ? 0 : -ENODATA;
}

static int evict_file(struct admin_walk *walk, struct node *node)
{
	const struct eviction *eviction = CONTAINER_OF(walk, struct eviction, walk);
	struct engine *engine = walk->engine;
	int err = 0;

	if (node->row.pin && node->row.pin < eviction->to)
		return admin_walk_fail(walk, node, -EBUSY,
		                       "it is pinned; run `tierctl unpin` first");
	while (!err && node->handles && clock_now() < eviction->release_deadline)
		err = node_wait(engine, node, walk->caller);
	loan_test(engine, node);
	if (!err)
		err = eviction->to == TIER_DISK ? evict_to_disk(walk, node)
		                                : evict_to_remote(walk, node);
	if (err == -ENODATA)
		return admin_walk_fail(walk, node, -EIO,
		                       node->row.since ? upload_obstacle(engine, node)
		                                       : "its settings keep it out of the bucket");
	if (err)
		return admin_walk_fail(walk, node, err,
		                       err == -EBUSY ? "it is open or mapped" : NULL);
	admin_walk_advance(walk, node->row.size);
	return 0;
}

int engine_evict(struct engine *engine, const struct caller *caller, uint64_t ino, enum tier to,
                 struct report *report)
{
	struct eviction eviction = {.to = to};
	struct admin_walk *walk = &eviction.walk;
	struct report synced = {0};
	int err = admin_walk_begin(walk, engine, caller, ino, ACCESS_CHANGE, report);

	if (!err && to != TIER_DISK)
		err = to == TIER_REMOTE ? admin_walk_need_remote(walk) : -EINVAL;
	if (!err)
		err = await_releases(engine, caller, walk->top);
	/* A file that could not be uploaded is reported by the walk below. */
	if (!err && to == TIER_REMOTE && sync_tree(engine, caller, walk->top, &synced))
		err = caller_check(engine, caller);
	if (!err)
		err = admin_walk_files(walk, start_eviction);
	eviction.release_deadline = clock_now() + RELEASE_TIMEOUT;
	if (!err)
		err = admin_walk_files(walk, evict_file);
	if (!err)
		err = disk_collect(engine);
	memory_collect(engine);
	return admin_walk_end(walk, err);
}
