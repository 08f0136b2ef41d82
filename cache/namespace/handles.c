/* The list of open handles, and closing those that their clients will not. */
#include "cache/namespace/private.h"

#include "cache/data/data.h"
#include "cache/loan/loan.h"
#include "cache/loan/page_cache.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"

/* Guarded by the engine's lock. */
struct handles {
	struct list open;
	uint64_t count;
};

int handles_create(struct engine *engine)
{
	engine->handles = calloc(1, sizeof(*engine->handles));
	if (!engine->handles)
		return -ENOMEM;
	list_init(&engine->handles->open);
	return 0;
}

void handles_destroy(struct engine *engine)
{
	for (struct list *link; engine->handles && (link = list_shift(&engine->handles->open));)
		free(CONTAINER_OF(link, struct handle, link));
	free(engine->handles);
}

uint64_t handles_count(const struct engine *engine)
{
	return engine->handles->count;
}

void dir_mark_if_only_open(struct engine *engine, struct node *dir)
{
	uint32_t unsent = 0;

	if (dir->class != CLASS_KEEP || !dir->parent || dir->row.key || !dir->row.children ||
	    dir->row.children > engine->handles->count)
		return;
	/* A file with two writers counts twice, which at worst costs a needless marker. */
	list_each (link, &engine->handles->open) {
		const struct handle *handle = CONTAINER_OF(link, struct handle, link);

		unsent += handle->writable && handle->node->parent == dir && !handle->node->row.key;
	}
	if (unsent < dir->row.children)
		return;
	attributes_mark_unsent(dir, REMOTE_MTIME);
	node_changed(engine, dir, CHANGED_ROW);
}

int handle_new(struct engine *engine, const struct caller *caller, struct node *node, bool writable,
               struct handle **out)
{
	struct handle *handle = malloc(sizeof(*handle));

	assert_locked(engine);
	if (!handle)
		return -ENOMEM;
	*handle = (struct handle){
	        .engine = engine,
	        .node = node_hold(node),
	        .thread = caller->thread,
	        .served_by = TIER_MEMORY,
	        .writable = writable,
	        .readable = true,
	};
	list_append(&engine->handles->open, &handle->link);
	engine->handles->count++;
	node->handles++;
	if (writable && !node->writers)
		content_note_complete(engine, node);
	node->writers += writable;
	*out = handle;
	return 0;
}

int handle_resume(struct engine *engine, struct node *node, struct resumed_file *file,
                  const struct passthrough *passthrough)
{
	if (!is_file(node) || (file->route != ROUTE_DAEMON && !node->content.resident))
		return -EUCLEAN;
	int err = handle_new(engine, &engine->background, node, file->writable, &file->handle);

	if (err)
		return err;
	file->handle->readable = file->readable;
	handle_reroute(file->handle, file->route, file->backing_id, passthrough);
	if (file->cached && file->route == ROUTE_DAEMON)
		page_cache_add_handle(file->handle);
	return 0;
}

void engine_await_append(struct handle *handle)
{
	engine_lock(handle->engine);
	content_await_append(handle->engine, NULL, handle->node);
	engine_unlock(handle->engine);
}

void engine_fail_writers(struct engine *engine, uint64_t ino)
{
	struct node *node;

	engine_lock(engine);
	if (!node_get_live(engine, ino, &node)) {
		/* Counting as a writer keeps the error from waiting for one who comes later. */
		node_hold(node)->writers++;
		content_fail_writers(engine, node, -EIO);
		node_writer_left(engine, node);
		node_release(node);
	}
	engine_unlock(engine);
}

void handle_close(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	assert_locked(engine);
	assert_rule(H1, node->holds && node->handles && node->writers >= handle->writable);
	content_await_append(engine, NULL, node);
	handle_unroute(handle);
	if (handle->writable) {
		if (node->state & NODE_WRITTEN && node->writers == 1)
			node_used(engine, node, handle->thread, TIER_NONE);
		node_writer_left(engine, node);
	}
	list_remove(&handle->link);
	engine->handles->count--;
	if (!--node->handles && node->state & NODE_ANONYMOUS) {
		node->state &= ~NODE_ANONYMOUS;
		node_set_durable(engine, node, NULL);
	}
	node_changed(engine, node, CHANGED_USERS);
	node_release(node);
	free(handle);
}

/* Closes a handle for a client that has not. Waits. */
static void handle_cut_off(struct handle *handle)
{
	struct node *node = handle->node;

	/* The writer has not finished, and half a block would be a wrong block. */
	if (handle->writable && node->class == CLASS_CACHE && node->state & NODE_WRITTEN &&
	    is_linked(node))
		node_remove(handle->engine, node, true);
	handle_close(handle);
}

void engine_close(struct handle *handle)
{
	struct engine *engine = handle->engine;

	engine_lock(engine);
	handle_close(handle);
	engine_unlock(engine);
}

void engine_close_routed(struct engine *engine)
{
	struct list routed;

	list_init(&routed);
	engine_lock(engine);
	list_each (link, &engine->handles->open) {
		if (CONTAINER_OF(link, struct handle, link)->routed) {
			list_remove(link);
			list_append(&routed, link);
		}
	}
	list_each (link, &routed)
		handle_cut_off(CONTAINER_OF(link, struct handle, link));
	loans_detach_all(engine);
	engine_unlock(engine);
}

void handles_close_all(struct engine *engine)
{
	for (struct list *link; (link = list_shift(&engine->handles->open));)
		handle_cut_off(CONTAINER_OF(link, struct handle, link));
}

static bool has_writer_under(const struct engine *engine, const struct node *top, int64_t since)
{
	list_each (link, &engine->handles->open) {
		const struct handle *handle = CONTAINER_OF(link, struct handle, link);

		/*
		 * A file that has changed since the wait began is really open, so its release is
		 * not coming.
		 */
		if (handle->writable && handle->routed && handle->node->row.ctime < since &&
		    node_is_under(handle->node, top))
			return true;
	}
	return false;
}

int await_releases(struct engine *engine, const struct caller *caller, const struct node *top)
{
	int64_t began = clock_now(), wall = clock_wall();
	int err = 0;

	while (!err && has_writer_under(engine, top, wall) &&
	       clock_now() - began < RELEASE_TIMEOUT) {
		caller_blocks(caller);
		engine_wait_until(engine, &engine->remote_changed, clock_now() + MILLISECOND);
		err = caller_check(engine, caller);
	}
	loans_test_due(engine, true);
	return err ? err : loans_test_writable(engine, top);
}

void engine_await_releases(struct engine *engine)
{
	engine_lock(engine);
	if (await_releases(engine, &engine->background, root_node(engine)))
		log_debug("stopped waiting for files to be released");
	engine_unlock(engine);
}
