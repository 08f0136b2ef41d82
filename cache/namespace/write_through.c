/*
 * close-to-open: waiting until the bucket has a change. The waits go by the state of a name, and
 * not by what a call did to it, so a call that is made again can take its wait up.
 */
#include "cache/namespace/private.h"

#include "cache/index/rename_record.h"
#include "cache/node/attributes.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/upload/upload.h"
#include "util/text.h"

#define KEYS_AT_A_TIME 128

static bool writes_through(const struct engine *engine, const struct node *node)
{
	return engine->remote && !engine->read_only && node_is_close_to_open(node);
}

/* The uploads that one name calls for are all made due first, so that they go side by side. */
struct wait {
	struct engine *engine;
	struct caller caller; /* its `began` moves on whenever an awaited node is done */
	const struct node *top;
	bool hurrying;
};

/* A node that has failed since the call began keeps its pause. */
static void hurry(const struct wait *wait, struct node *node)
{
	if (node->row.queue != QUEUE_KEEP)
		return;
	node->turn.urgent = true;
	if (!node->retry || node->delayed_at <= wait->caller.began)
		node->upload_due = 0;
}

/* Waits. */
static int pause_for_node(const struct wait *wait, struct node *node)
{
	struct engine *engine = wait->engine;

	if (node->state & NODE_UPLOAD_BLOCKED)
		return -EIO;
	int64_t progress_at = upload_progress_at(engine, node);

	return engine_wait_for_remote(engine, &engine->remote_changed, &wait->caller,
	                              caller_waiting_since(&wait->caller, progress_at) +
	                                      REMOTE_FSYNC_TIMEOUT);
}

/*
 * Returns once the directory's present mtime has been written, or that has failed. Left for later,
 * the write could hide or undo another mount's removal of the directory. Others here may go on
 * changing the mtime, so one write that begins from now on is enough. Waits.
 */
static int await_mtime(struct wait *wait, struct node *dir)
{
	int writes = dir->state & NODE_SENDING ? 2 : 1, err = 0;

	node_refresh(wait->engine, node_hold(dir));
	while (!err && writes && is_linked(dir) && dir->row.queue == QUEUE_KEEP && !dir->retry) {
		int64_t written_at = dir->uploaded_at;

		hurry(wait, dir);
		uploads_expedite(wait->engine, 0);
		err = pause_for_node(wait, dir);
		writes -= dir->uploaded_at != written_at;
	}
	node_release(dir);
	return err == -ETIME ? 0 : err;
}

/*
 * Every close of a duplicate is a flush, and a child that is forked while a file is being written
 * closes one. Sending the file then would stall the child, and put a part of it in the bucket. The
 * process that writes it has a close of its own to come. Waits.
 */
static bool is_bystander(struct handle *handle, const struct caller *caller)
{
	if (handle->any_close_counts || caller->thread == handle->thread ||
	    !caller->is_other_process || is_mapped_writable(handle->node))
		return false;
	engine_unlock(handle->engine);
	bool other = caller->is_other_process(caller->cancel.context, handle->thread);

	engine_lock(handle->engine);
	return other && !handle->any_close_counts;
}

int await_close(struct handle *handle, const struct caller *caller)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	if (!writes_through(engine, node) || is_bystander(handle, caller))
		return 0;
	handle->any_close_counts = true;
	struct wait wait = {.engine = engine, .caller = caller_begun(caller)};
	int err = 0;

	node_refresh(engine, node);
	if (node->parent)
		hurry(&wait, node->parent);
	if (node->row.queue != QUEUE_NONE && node->row.queue != QUEUE_DOUBT)
		err = await_upload(engine, caller, node);
	if (!err && node->parent)
		err = await_mtime(&wait, node->parent);
	node->sent_at_close = clock_now();
	return err;
}

static bool lacks_only_mtime(const struct engine *engine, const struct node *node)
{
	return is_dir(node) && !(node->row.flags & ROW_MOVED) && !node_is_unsent(engine, node) &&
	       node->row.etag && !attributes_are_awaited(engine, node);
}

/* Returns once the node is at its key, unless it is below the name and being written. Waits. */
static int await_node(void *context, struct node *node)
{
	struct wait *wait = context;
	bool left = node != wait->top && is_half_written(node) && !(node->row.flags & ROW_MOVED);
	int err = 0;

	node_refresh(wait->engine, node);
	if (node->class != CLASS_KEEP)
		return TREE_SKIP;
	if (left || (node->row.queue != QUEUE_KEEP && node->row.queue != QUEUE_OPEN))
		return 0;
	if (wait->hurrying) {
		hurry(wait, node);
		return 0;
	}
	if (is_file(node))
		err = await_upload(wait->engine, &wait->caller, node);
	while (!err && !is_file(node) && is_linked(node) && node->row.queue == QUEUE_KEEP &&
	       !lacks_only_mtime(wait->engine, node))
		err = pause_for_node(wait, node);
	if (!err && is_dir(node))
		err = await_mtime(wait, node);
	wait->caller.began = clock_now();
	return err;
}

/* The node that holds the key, if that is yet to give it up; otherwise NULL. Waits. */
static struct node *leaving_holder(struct engine *engine, const char *key)
{
	struct node *node;

	if (node_with_key(engine, key, &node))
		return NULL;
	node_refresh(engine, node);
	if (is_linked(node))
		return node->class == CLASS_KEEP && node->row.flags & ROW_MOVED ? node : NULL;
	return node->row.queue == QUEUE_KEEP ? node : NULL;
}

/* Returns once the key has no object that the tree has removed or moved. Waits. */
static int await_key(struct wait *wait, const char *key)
{
	struct node *holder = leaving_holder(wait->engine, key);
	int err = 0;

	if (holder && wait->hurrying)
		hurry(wait, holder);
	if (!holder || wait->hurrying)
		return 0;
	while (!err && (holder = leaving_holder(wait->engine, key)))
		err = pause_for_node(wait, holder);
	wait->caller.began = clock_now();
	return err;
}

/* Waits. */
static int await_keys_under(struct wait *wait, const char *prefix)
{
	char key[KEY_SIZE];
	int err = 0;

	text_copy(key, sizeof(key), prefix);
	for (unsigned i = 1; !err && text_starts_with(key, prefix); i++) {
		err = await_key(wait, key);
		if (i % KEYS_AT_A_TIME == 0)
			engine_yield(wait->engine);
		if (!err)
			err = next_written_key(wait->engine, key);
	}
	return err;
}

/* Visits what the name has, and then each key that it may have had. Waits. */
static int visit_name(struct wait *wait, struct node *top, const char *path)
{
	char key[KEY_SIZE];
	int err = top ? tree_walk(wait->engine, &wait->caller, top, await_node, wait) : 0;

	if (!err && !wait->hurrying && top && is_dir(top))
		err = renames_await(wait->engine, &wait->caller, top);
	for (enum key_kind kind = KEY_FILE; !err && kind <= KEY_SETTINGS; kind++)
		if (!key_for(path, kind, key))
			err = kind == KEY_MARKER ? await_keys_under(wait, key)
			                         : await_key(wait, key);
	return err;
}

int await_name(struct engine *engine, const struct caller *caller, uint64_t parent,
               const char *name)
{
	char prefix[KEY_SIZE], path[KEY_SIZE];
	struct node *dir, *top = NULL;

	if (node_get(engine, parent, &dir) || !writes_through(engine, dir) ||
	    !dir_prefix(dir, prefix) || !text_format(path, sizeof(path), "%s%s", prefix, name))
		return 0;
	int err = node_child_if_any(engine, dir, name, &top);
	struct wait wait = {engine, caller_begun(caller), top, .hurrying = true};

	if (err)
		return err;
	/* A deletion follows the marker of the directory that it leaves empty. */
	node_refresh(engine, node_hold(dir));
	hurry(&wait, dir);
	if (top && node_hold(top)->row.flags & ROW_WALK)
		err = walk_changed_dirs(engine, caller);
	if (!err)
		err = visit_name(&wait, top, path);
	uploads_expedite(engine, 0);
	wait.hurrying = false;
	if (!err)
		err = visit_name(&wait, top, path);
	if (!err)
		err = await_mtime(&wait, dir);
	if (top)
		node_release(top);
	node_release(dir);
	/* The kernel takes an error to mean that nothing has changed. */
	if (err && err != -EINPROGRESS)
		name_invalidate(engine, parent, name);
	return err == -ETIME ? -EIO : err;
}

int engine_await_name(struct engine *engine, const struct caller *caller, uint64_t parent,
                      const char *name)
{
	engine_lock(engine);
	return unlock_and_return(engine, await_name(engine, caller, parent, name));
}
