/* The short commands: tierctl stat, sync, set and refresh. */
#include "cache/admin/private.h"

#include "cache/index/index.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"
#include "cache/node/extension.h"
#include "cache/node/hits.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/space/quotas.h"
#include "cache/upload/upload.h"
#include "util/text.h"

struct locating {
	struct admin_walk walk;
	struct placement *placement;
};

void placement_add(struct placement *placement, const struct node *node)
{
	const struct content *content = &node->content;

	for (uint32_t i = 0; i < content->page_count; i++)
		if (page_source(node, content->pages[i], content->pages[i]->index) == TIER_MEMORY)
			placement->memory_bytes += content->pages[i]->length;
	placement->files++;
	placement->size += node->row.size;
	placement->disk_bytes += content_disk_bytes(node);
	placement->remote_bytes += is_synced(node) ? node->row.size : 0;
	placement->pinned_files += node->row.pin != TIER_NONE;
	placement->hits += hits_of(node);
	placement->last_use = clock_later(placement->last_use, last_use_of(node));
}

static int add_placement(struct admin_walk *walk, struct node *node)
{
	placement_add(CONTAINER_OF(walk, struct locating, walk)->placement, node);
	return 0;
}

int engine_locate(struct engine *engine, const struct caller *caller, uint64_t ino,
                  struct placement *out, struct report *report)
{
	struct locating locating = {.placement = out};
	int err = admin_walk_begin(&locating.walk, engine, caller, ino, ACCESS_READ, report);

	if (!err) {
		node_refresh(engine, locating.walk.top);
		*out = (struct placement){.pinned = locating.walk.top->row.pin,
		                          .class = locating.walk.top->class};
		err = admin_walk_files(&locating.walk, add_placement);
	}
	return admin_walk_end(&locating.walk, err);
}

int engine_sync(struct engine *engine, const struct caller *caller, uint64_t ino,
                struct report *report)
{
	struct admin_walk walk;
	int err = admin_walk_begin(&walk, engine, caller, ino, ACCESS_LOOK, report);

	return admin_walk_end(&walk, err ? err : sync_tree(engine, caller, walk.top, report));
}

/* A listing ignores a key whose last write is in doubt, so each such key gets a HEAD. Waits. */
static int ask_about_doubt(void *context, struct node *node)
{
	const struct admin_walk *walk = context;
	struct problem problem;
	int err = caller_check(walk->engine, walk->caller);

	while (!err && node->state & NODE_SENDING)
		err = node_wait(walk->engine, node, walk->caller);
	if (err || node->row.queue != QUEUE_DOUBT ||
	    (is_linked(node) && !node_is_under(node, walk->top)))
		return err;
	err = reconcile_doubt(walk->engine, node, &problem);
	node_changed(walk->engine, node, CHANGED_STATE);
	return err == -ERESTART ? 0 : err;
}

int engine_refresh(struct engine *engine, const struct caller *caller, uint64_t ino,
                   struct report *report)
{
	struct admin_walk walk;
	int err = admin_walk_begin(&walk, engine, caller, ino, ACCESS_READ, report);

	if (!err && engine->remote)
		err = index_refresh(engine, caller, walk.top, &report->problem);
	if (!err && engine->remote && is_dir(walk.top))
		err = removals_read(engine, caller);
	if (!err && engine->remote)
		err = scan_walk(engine, caller, SCAN_QUEUE, QUEUE_DOUBT, &(struct position){0},
		                ask_about_doubt, &walk);
	return admin_walk_end(&walk, err ? err : walk_changed_dirs(engine, caller));
}

int engine_settings(struct engine *engine, uint64_t dir, struct settings *out)
{
	struct node *node;

	engine_lock(engine);
	int err = dir_get(engine, dir, &node);

	if (!err) {
		node_settings(node, out);
		out->given = node->settings ? node->settings->given : 0;
	}
	return unlock_and_return(engine, err);
}

bool engine_knows_settings(struct engine *engine)
{
	engine_lock(engine);
	bool known = index_knows_settings(engine);

	engine_unlock(engine);
	return known;
}

/* A setting can cause files to be dropped, so the caller must be allowed to remove them all. */
static int check_may_remove(void *context, struct node *node)
{
	const struct admin_walk *walk = context;

	if (node != walk->top)
		return caller_may_remove(walk->caller, node) ? 0 : -EACCES;
	/* Settings also cover the files that others will add, which a sticky directory protects. */
	return node->row.mode & S_ISVTX && node->row.uid != walk->caller->uid ? -EACCES : 0;
}

static bool has_room_for_settings(const struct engine *engine, const struct node *dir,
                                  bool extended)
{
	char path[KEY_SIZE], key[KEY_SIZE], other[KEY_SIZE];

	return !engine->remote ||
	       (!node_path(dir, path, sizeof(path)) && !key_for(path, KEY_SETTINGS, key) &&
	        (extended ? extension_key(engine, key, other)
	                  : strlen(key) <= remote_key_room(engine->remote)));
}

/* Puts the settings into the row. After an error, it is as it was. */
static int store_texts(struct engine *engine, struct node *dir, struct settings settings,
                       const char *extension, struct problem *problem)
{
	char text[SETTINGS_TEXT_SIZE];

	settings.given &= SETTINGS_BASIC;
	settings_format(&settings, text);
	bool any = text[0] || extension[0];

	if (any && !has_room_for_settings(engine, dir, extension[0]))
		return problem_set(
		        problem, -ENAMETOOLONG,
		        "the path is too long to store settings under; set them higher up");
	/* An extension needs the other object, even if that has nothing to say. */
	char *copy = any ? strdup(text[0] ? text : "\n") : NULL;
	int err = any && !copy ? -ENOMEM : 0;

	/* An extension that is emptied is still sent, so that it replaces the old one. */
	if (!err && (extension[0] || extension_text(dir)))
		err = extension_store(engine, dir, extension, NULL);
	if (err) {
		free(copy);
		return err;
	}
	free(dir->row.text);
	dir->row.text = copy;
	return 0;
}

/* The class that the directory would have with these stored settings. */
static enum file_class class_with(const struct engine *engine, const struct node *dir,
                                  struct settings stored)
{
	struct settings settings = {0}, outer;
	char path[PATH_MAX];
	const struct settings *override =
	        node_path(dir, path, sizeof(path)) ? NULL : override_for(engine, path);

	if (override)
		settings = *override;
	settings_inherit(&settings, &stored);
	node_settings(dir->parent, &outer);
	settings_inherit(&settings, &outer);
	return settings.class;
}

static int store_settings(struct engine *engine, struct node *dir, const char *assignments,
                          struct problem *problem)
{
	const char *old = dir->row.text && extension_text(dir) ? extension_text(dir) : "";
	struct settings settings = {0};

	/* Stored settings that this version cannot read have been logged, and are replaced. */
	if (dir->row.text && settings_parse(&settings, dir->row.text, NULL))
		settings = (struct settings){0};
	settings_parse_extension(&settings, old);
	int err = settings_parse(&settings, assignments, problem);

	if (!err && settings_assigns(assignments, SETTING_REMOTE_SIZE))
		err = settings_check_class(settings.remote_size, class_with(engine, dir, settings),
		                           problem);
	if (err)
		return err;
	char *extension = settings_format_extension(&settings, old);

	err = extension ? store_texts(engine, dir, settings, extension, problem) : -ENOMEM;
	free(extension);
	if (err)
		return err;
	dir->row.flags &= ~ROW_SYNCED;
	dir->content.revision++;
	key_check_place(engine, dir);
	err = dir_load_settings(engine, dir);
	dir_needs_walk(engine, dir);
	return err;
}

/* Waits. */
static void warn_if_overdrawn(const struct admin_walk *walk)
{
	struct problem warning;

	if (walk->top->account && quota_is_overdrawn(walk->top->account, &warning))
		admin_walk_report(walk, walk->top, warning.text);
}

/* Names each assignment that an option of this mount keeps from taking effect. Waits. */
static void warn_if_overridden(const struct admin_walk *walk, const char *assignments)
{
	char path[PATH_MAX], stored[SETTINGS_TEXT_SIZE], in_force[SETTINGS_TEXT_SIZE];
	const struct settings *override =
	        node_path(walk->top, path, sizeof(path)) ? NULL : override_for(walk->engine, path);
	struct settings assigned = {0};
	char warning[3 * SETTINGS_TEXT_SIZE];

	if (!override || settings_parse(&assigned, assignments, NULL))
		return;
	for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
		const char *name = settings_name(setting);

		settings_value(&assigned, setting, stored, sizeof(stored));
		settings_value(override, setting, in_force, sizeof(in_force));
		if (!(assigned.given & override->given & 1U << setting) ||
		    !strcmp(stored, in_force))
			continue;
		text_format(warning, sizeof(warning),
		            "%s=%s is stored, but this mount's options give %s=%s, which stays in "
		            "force; change its --class or --set",
		            name, stored, name, in_force);
		admin_walk_report(walk, walk->top, warning);
	}
}

int engine_set(struct engine *engine, const struct caller *caller, uint64_t dir,
               const char *assignments, struct report *report)
{
	struct admin_walk walk;
	int err = admin_walk_begin(&walk, engine, caller, dir, ACCESS_CHANGE, report);

	if (!err && !is_dir(walk.top))
		err = problem_set(&report->problem, -ENOTDIR,
		                  "only directories have settings; name the one that holds it");
	if (!err && engine->read_only)
		err = problem_set(
		        &report->problem, -EROFS,
		        "the mount is read-only; use --set for settings of this mount alone");
	if (!err)
		err = index_ensure_settings(engine, caller, walk.top);
	if (!err && caller->uid)
		err = tree_walk(engine, caller, walk.top, check_may_remove, &walk);
	if (!err)
		err = is_linked(walk.top)
		              ? store_settings(engine, walk.top, assignments, &report->problem)
		              : -ENOENT;
	if (!err && settings_assigns(assignments, SETTING_CLASS))
		err = tree_walk(engine, caller, walk.top, node_release_class, engine);
	if (!err)
		err = walk_changed_dirs(engine, caller);
	if (!err) {
		warn_if_overridden(&walk, assignments);
		warn_if_overdrawn(&walk);
	}
	return admin_walk_end(&walk, err ? err : commit_durably(engine));
}
