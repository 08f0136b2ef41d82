/* The directory settings that are in force for a node, and passing changed ones down the tree. */
#include "cache/node/private.h"

#include "cache/node/attributes.h"
#include "cache/node/extension.h"
#include "cache/node/walk.h"

uint32_t node_settings(const struct node *node, struct settings *out)
{
	uint32_t held = 0;

	*out = (struct settings){0};
	for (; node; node = node->parent) {
		if (!held && !(out->given & 1U << SETTING_CLASS))
			held = node->row.flags & ROW_HELD;
		if (node->settings)
			settings_inherit(out, node->settings);
	}
	if (!held || out->class == CLASS_KEEP ||
	    (held == ROW_HELD_LOCAL && out->class == CLASS_LOCAL))
		return 0;
	out->class = held == ROW_HELD_LOCAL ? CLASS_LOCAL : CLASS_KEEP;
	return held;
}

void dir_hold_class(struct engine *engine, struct node *dir, enum file_class before)
{
	struct settings now;

	node_settings(dir, &now);
	if (!dir->row.children || before == CLASS_CACHE || now.class == before ||
	    now.class == CLASS_KEEP)
		return;
	dir->row.flags &= ~ROW_HELD;
	dir->row.flags |= before == CLASS_KEEP ? ROW_HELD_KEEP : ROW_HELD_LOCAL;
	dir_needs_walk(engine, dir);
}

int node_release_class(void *engine, struct node *node)
{
	if (node->row.flags & ROW_HELD) {
		node->row.flags &= ~ROW_HELD;
		node_changed(engine, node, CHANGED_ROW | CHANGED_USERS);
	}
	return 0;
}

bool node_is_close_to_open(const struct node *node)
{
	struct settings settings;

	if (node->class != CLASS_KEEP)
		return false;
	node_settings(node, &settings);
	return settings.consistency == CONSISTENCY_CLOSE_TO_OPEN;
}

void expiry_note_ttl(struct engine *engine, int64_t ttl)
{
	struct facts *facts = &engine->nodes->facts;

	if (!ttl || (facts->shortest_ttl && facts->shortest_ttl <= (uint64_t)ttl))
		return;
	facts->shortest_ttl = (uint64_t)ttl;
	timer_wake(engine, TIMER_MAINTENANCE, 0);
}

int dir_load_settings(struct engine *engine, struct node *dir)
{
	struct settings settings = {0}, stored = {0};
	struct problem problem;
	char path[PATH_MAX];

	if (dir->row.text && settings_parse(&stored, dir->row.text, &problem))
		log_warn("the settings of %s are ignored: %s", node_display_path(dir).text,
		         problem.text);
	if (dir->row.text && extension_text(dir))
		settings_parse_extension(&stored, extension_text(dir));
	expiry_note_ttl(engine, stored.ttl);
	const struct settings *override =
	        overrides_exist(engine) && !node_path(dir, path, sizeof(path))
	                ? override_for(engine, path)
	                : NULL;

	if (override)
		settings = *override;
	settings_inherit(&settings, &stored);
	if (!dir->settings && settings.given)
		dir->settings = malloc(sizeof(settings));
	if (dir->settings)
		*dir->settings = settings;
	return dir->settings || !settings.given ? dir_update_account(engine, dir) : -ENOMEM;
}

void dir_needs_walk(struct engine *engine, struct node *dir)
{
	if (dir->row.children) {
		dir->row.flags |= ROW_WALK;
		/* For the order of uploads, all that is under it counts as closed just now. */
		dir->row.used = engine_time(engine);
		/* This tells a walk that is under way that it has to go round again. */
		dir->content.revision++;
		engine->nodes->walk_due = true;
	}
	node_changed(engine, dir, CHANGED_ROW);
	timer_wake(engine, TIMER_DISPATCH, 0);
}

bool walk_is_due_at(const struct node *node)
{
	while (node && !(node->row.flags & ROW_WALK))
		node = node->parent;
	return node;
}

struct walk {
	struct engine *engine;
	const struct caller *caller;
	int64_t since; /* when the directory that is being walked was changed */
	bool found;    /* this pass has met a marked directory */
};

static int update_descendant(void *context, struct node *node)
{
	const struct walk *walk = context;
	struct engine *engine = walk->engine;
	bool was_droppable = node->row.droppable;
	int err = is_dir(node) ? dir_load_settings(engine, node) : 0;

	key_check_place(engine, node);
	dir_mark_if_restricted(engine, node);
	node_refresh(engine, node);
	/* The kernel must ask about such a node at each use, whatever it was told before. */
	if (node_is_close_to_open(node))
		node_invalidate(engine, node);
	/* A file that was written as `cache` and now has to last may have unsynced slots. */
	if (is_file(node) && was_droppable && !node_is_droppable(node) && !node->row.pin)
		node_mark_unsaved(engine, node);
	/* The upload is dated with the directory's change, so that a sync of that waits for it. */
	if (node->row.since > walk->since && node->row.queue != QUEUE_DOUBT) {
		node->row.since = walk->since;
		node_changed(engine, node, CHANGED_ROW);
	}
	node_changed(engine, node, CHANGED_USERS);
	return err;
}

/* Waits. */
static int walk_dir(void *context, struct node *dir)
{
	struct walk *walk = context;
	uint64_t revision = dir->content.revision;

	if (!(dir->row.flags & ROW_WALK))
		return 0;
	walk->found = true;
	walk->since = dir->row.since;
	dir->row.used = clock_later(dir->row.used, dir->row.since);
	node_changed(walk->engine, dir, CHANGED_ROW);
	int err = tree_walk(walk->engine, walk->caller, dir, update_descendant, walk);

	/* The files that need the hold have it now, and another round updates the rest. */
	if (!err && revision == dir->content.revision && dir->row.flags & ROW_HELD)
		return node_release_class(walk->engine, dir);
	if (!err && revision == dir->content.revision) {
		dir->row.flags &= ~ROW_WALK;
		accounts_note_walk(walk->engine, dir);
		node_changed(walk->engine, dir, CHANGED_ROW);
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

int walk_changed_dirs_if_due(struct engine *engine)
{
	if (!engine->nodes->walk_due)
		return 0;
	engine->nodes->walk_due = false;
	int err = walk_changed_dirs(engine, &engine->background);

	engine->nodes->walk_due |= err != 0;
	return err;
}
