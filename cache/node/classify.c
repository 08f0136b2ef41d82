/* What follows from a node's state: its class, its place in the upload queue, what may be freed. */
#include "cache/internal.h"

#include "cache/policy/policy.h"

/* Long enough for a temporary name to be renamed. */
#define UPLOAD_DELAY SECOND

void node_settings(const struct node *node, struct settings *out)
{
	*out = (struct settings){0};
	for (; node; node = node->parent)
		if (node->settings)
			settings_inherit(out, node->settings);
}

int dir_load_settings(struct engine *engine, struct node *dir)
{
	struct settings settings = {0}, stored = {0};
	struct problem problem;
	char path[PATH_MAX];

	if (dir->row.text && settings_parse(&stored, dir->row.text, &problem))
		log_warn("the settings of %s are ignored: %s", node_display_path(dir).text,
		         problem.text);
	expiry_note_ttl(engine, stored.ttl);
	if (engine->override_count && !node_path(dir, path, sizeof(path)))
		for (size_t i = engine->override_count; i--;)
			if (!strcmp(path, engine->overrides[i].path))
				settings_inherit(&settings, &engine->overrides[i].settings);
	settings_inherit(&settings, &stored);
	if (!dir->settings && settings.given)
		dir->settings = malloc(sizeof(settings));
	if (dir->settings)
		*dir->settings = settings;
	return dir->settings || !settings.given ? 0 : -ENOMEM;
}

bool node_is_uploaded(const struct engine *engine, const struct node *node)
{
	struct settings settings;

	if (!engine->remote || !is_linked(node))
		return false;
	if (is_dir(node))
		return node->row.text || (node->class == CLASS_KEEP && node->parent &&
		                          !node->row.children && !(node->row.flags & ROW_IMPLIED));
	if (node->class == CLASS_LOCAL || !(is_file(node) || S_ISLNK(node->row.mode)))
		return false;
	if (node->class == CLASS_KEEP)
		return true;
	node_settings(node, &settings);
	return node->row.size &&
	       (settings.upload == UPLOAD_ALWAYS ||
	        (settings.upload == UPLOAD_REUSED && node->row.flags & ROW_WAS_READ));
}

bool node_is_unsent(const struct engine *engine, const struct node *node)
{
	/* A marker that was only seen may be none at all (keys.c), so it is not relied on. */
	bool trusted = is_synced(node) && !(is_dir(node) && node->row.flags & ROW_UNVERIFIED);

	return !trusted && node_is_uploaded(engine, node);
}

bool node_is_droppable(const struct node *node)
{
	return is_file(node) && is_linked(node) && !node->row.pin &&
	       (node->class == CLASS_CACHE || is_synced(node));
}

static enum queue queue_for(const struct engine *engine, const struct node *node)
{
	const struct row *row = &node->row;
	enum queue settled = row->key && row->flags & ROW_IN_DOUBT ? QUEUE_DOUBT : QUEUE_NONE;

	/* An unlinked node's key is to be deleted. In doubt and without an ETag, it has been. */
	if (!is_linked(node))
		return row->key && !(row->queue == QUEUE_DOUBT && !row->etag) ? QUEUE_KEEP
		                                                              : settled;
	if (row->flags & ROW_WALK)
		return QUEUE_WALK;
	if (!(row->flags & ROW_MOVED) && !node_is_unsent(engine, node))
		return settled;
	if (node->writers && !(row->flags & ROW_MOVED) && !node->remote_fsyncs &&
	    row->queue != QUEUE_KEEP && row->queue != QUEUE_CACHE)
		return QUEUE_OPEN;
	return node->class == CLASS_CACHE && !is_dir(node) ? QUEUE_CACHE : QUEUE_KEEP;
}

void node_delay_upload(struct node *node, int64_t delay)
{
	node->delayed_at = clock_now();
	node->upload_due = node->delayed_at + (delay ? delay : UPLOAD_DELAY);
}

static void review_class(struct engine *engine, struct node *node)
{
	struct settings settings;

	node_settings(node, &settings);
	if (!is_linked(node) || settings.class == node->class)
		return;
	bool was_cache = node->class == CLASS_CACHE;

	node->class = (uint8_t)settings.class;
	if (!is_file(node))
		return;
	node->state |= NODE_PAGES_CHANGED;
	if (node->class == CLASS_CACHE)
		node_mark_saved(engine, node);
	else if (was_cache && !is_synced(node))
		node_mark_unsaved(engine, node);
	node_touch(engine, node);
}

void node_review(struct engine *engine, struct node *node)
{
	struct row *row = &node->row;

	review_class(engine, node);
	enum queue queue = queue_for(engine, node);

	if (row->droppable != node_is_droppable(node) && row->disk_bytes)
		node_touch(engine, node);
	if (queue == row->queue)
		return;
	bool waited =
	        row->queue == QUEUE_KEEP || row->queue == QUEUE_CACHE || row->queue == QUEUE_WALK;

	if (queue == QUEUE_NONE || queue == QUEUE_OPEN)
		row->since = 0;
	else if (!waited || queue == QUEUE_DOUBT)
		row->since = engine_time(engine);
	row->queue = (uint8_t)queue;
	node_touch(engine, node);
	if (!waited)
		node_delay_upload(node, 0);
	if (row->since)
		timer_wake(&engine->dispatcher, queue == QUEUE_WALK ? 0 : UPLOAD_DELAY);
	if (waited)
		pthread_cond_broadcast(&engine->remote_changed);
}

void node_upload_again(struct engine *engine, struct node *node)
{
	node->row.flags &= ~ROW_SYNCED;
	node->row.queue = QUEUE_NONE;
	node->content.origin_limit = 0;
	if (is_file(node) && is_linked(node)) {
		node->state |= NODE_PAGES_CHANGED;
		node_mark_unsaved(engine, node);
	}
	node_touch(engine, node);
	node_review(engine, node);
}

void node_settle(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	const struct row *row = &node->row;

	if (!is_file(node) || content->busy)
		return;
	if (!is_linked(node) && !node->handles) {
		content_cut(engine, node, 0);
		content->origin_limit = 0;
	}
	if (content->resident && !content->resident->pages && !content->resident->loan_users &&
	    !content->resident->mapped_writable)
		resident_file_detach(engine, node, 0);
	if (!is_linked(node) || node->writers)
		return;
	if (content->resident && row->pin != TIER_MEMORY)
		policy_admit(engine->memory_policy, node->by_name.hash, row->ino, row->size, false);
	if (content->live_slots && node_is_droppable(node))
		policy_admit(engine->disk_policy, node->by_name.hash, row->ino, row->size, false);
}

void node_invalidate(struct engine *engine, const struct node *node)
{
	if (engine->watcher.attributes_changed)
		engine->watcher.attributes_changed(engine->watcher.context, node->row.ino);
}

void name_invalidate(struct engine *engine, uint64_t parent, const char *name)
{
	if (engine->watcher.name_gone)
		engine->watcher.name_gone(engine->watcher.context, parent, name);
}

void node_remove(struct engine *engine, struct node *node, bool unseen)
{
	if (unseen) {
		/* Asking for its attributes finds it stale, unless it is open or is a directory. */
		if (node->handles || is_dir(node))
			name_invalidate(engine, node->row.parent, node->row.name);
		node_invalidate(engine, node);
		node->state |= NODE_VANISHED;
	}
	policy_remove(engine->memory_policy, node->by_name.hash, node->row.ino);
	policy_remove(engine->disk_policy, node->by_name.hash, node->row.ino);
	prefetch_outcome(engine, node, false);
	node_unlink(engine, node);
	node->row.pin = TIER_NONE;
	node->row.flags &= ~(ROW_WALK | ROW_MOVED);
	if (node->row.queue == QUEUE_DOUBT)
		node->row.queue = QUEUE_NONE;
	node->state &= ~NODE_UPLOAD_BLOCKED;
	node_mark_saved(engine, node);
	node_set_committed(engine, node, NULL);
	node_set_durable(engine, node, NULL);
	node_review(engine, node);
	node_settle(engine, node);
	node_signal(engine, node);
}

void dir_needs_walk(struct engine *engine, struct node *dir)
{
	if (dir->row.children) {
		dir->row.flags |= ROW_WALK;
		dir->content.revision++;
		engine->walk_due = true;
	}
	node_touch(engine, dir);
	node_review(engine, dir);
	timer_wake(&engine->dispatcher, 0);
}

struct walk {
	struct engine *engine;
	const struct caller *caller;
	int64_t since;
	bool found;
};

static int review_descendant(void *context, struct node *node)
{
	const struct walk *walk = context;
	struct engine *engine = walk->engine;
	bool was_droppable = node->row.droppable;
	int err = is_dir(node) ? dir_load_settings(engine, node) : 0;

	key_check_place(engine, node);
	node_review(engine, node);
	/* It was written as `cache`, so its slots may never have been synced. */
	if (is_file(node) && was_droppable && !node_is_droppable(node) && !node->row.pin)
		node_mark_unsaved(engine, node);
	/* Whoever waits for the directory's change waits for this one. */
	if (node->row.since > walk->since && node->row.queue != QUEUE_DOUBT) {
		node->row.since = walk->since;
		node_touch(engine, node);
	}
	node_settle(engine, node);
	return err;
}

static int walk_dir(void *context, struct node *dir)
{
	struct walk *walk = context;
	uint64_t revision = dir->content.revision;

	if (!(dir->row.flags & ROW_WALK))
		return 0;
	walk->found = true;
	walk->since = dir->row.since;
	int err = tree_walk(walk->engine, walk->caller, dir, review_descendant, walk);

	if (!err && revision == dir->content.revision) {
		dir->row.flags &= ~ROW_WALK;
		node_touch(walk->engine, dir);
		node_review(walk->engine, dir);
	}
	return err;
}

int walk_changed_dirs(struct engine *engine, const struct caller *caller)
{
	struct walk walk = {.engine = engine, .caller = caller, .found = true};
	int err = 0;

	while (!err && walk.found) {
		struct position position = {0};

		walk.found = false;
		err = commit(engine);
		if (!err)
			err = scan_walk(engine, caller, SCAN_QUEUE, QUEUE_WALK, &position, walk_dir,
			                &walk);
	}
	return err;
}
