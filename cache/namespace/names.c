/* Finding, making, listing and removing names. */
#include "cache/namespace/private.h"

#include "cache/core/health.h"
#include "cache/data/data.h"
#include "cache/fleet/fleet.h"
#include "cache/index/index.h"
#include "cache/node/accounts.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/departed.h"
#include "cache/node/grace.h"
#include "cache/node/journal.h"
#include "cache/node/keys.h"
#include "cache/node/offline.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"
#include "cache/upload/upload.h"
#include "util/text.h"

#include <unistd.h>

int check_changeable(struct engine *engine, const struct node *node)
{
	if (engine->read_only && node->class != CLASS_LOCAL)
		return -EROFS;
	/*
	 * A `cache` directory goes on in memory. Others start no change that cannot be committed.
	 */
	if (node->class == CLASS_CACHE)
		return 0;
	int err = catalog_await_online(engine, NULL);

	return !err && commit_status(engine)->error ? commit(engine) : err;
}

/* Others may have seen the change, so it stays, and the commit is tried again. */
static int note_uncommitted(struct engine *engine, uint64_t ino)
{
	timer_wake(engine, TIMER_RECLAIM_DISK, SECOND);
	if (engine->watcher.attributes_changed)
		engine->watcher.attributes_changed(engine->watcher.context, ino);
	return -EIO;
}

int commit_change(struct engine *engine, uint64_t ino)
{
	assert_locked(engine);
	return commit(engine) ? note_uncommitted(engine, ino) : 0;
}

int commit_removal(struct engine *engine, uint64_t dir, uint64_t cached)
{
	if (!cached)
		return commit_change(engine, dir);
	return commit_or_withdraw(engine, cached) ? note_uncommitted(engine, dir) : 0;
}

bool node_is_hidden(const struct engine *engine, const struct node *node)
{
	if (node->class == CLASS_CACHE && !node->writers && !is_synced(node) &&
	    content_is_stranded(engine, node))
		return true;
	return node->class == CLASS_CACHE && node->content.origin_limit && !node->writers &&
	       (is_out_of_reach(engine, node) || clock_now() < node->miss_until) &&
	       content_source(node) == TIER_REMOTE;
}

/* Brings the directory back if it has departed, so that dir_get() finds it. Waits. */
static void dir_reuse(struct engine *engine, uint64_t ino)
{
	struct node *dir;

	if (!node_get(engine, ino, &dir) && dir->departure && !engine->read_only &&
	    dir_return(engine, dir) && !section_will_repeat(engine))
		log_debug("a directory that another mount removed cannot have its name again");
}

int dir_get(struct engine *engine, uint64_t ino, struct node **out)
{
	int err = node_get_live(engine, ino, out);

	if (err)
		return err;
	if (!is_dir(*out))
		return -ENOTDIR;
	if (!is_linked(*out))
		return -ENOENT;
	node_refresh(engine, *out);
	return 0;
}

int place_resolve(struct engine *engine, struct place *place)
{
	int err;

	atomically (engine) {
		err = dir_get(engine, place->parent, &place->dir);
		if (!err)
			err = node_child_if_any(engine, place->dir, place->name, &place->node);
	}
	if (!err && place->node)
		node_refresh(engine, place->node);
	return err;
}

int place_resolve_to_add(struct engine *engine, struct place *place)
{
	int err;

	atomically (engine) {
		dir_reuse(engine, place->parent);
		err = place_resolve(engine, place);
	}
	return err;
}

/* Waits. */
static int learn_attributes(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = index_ensure_attributes(engine, caller, node_hold(node));

	node_release(node);
	return err;
}

/* The same for an entry. If it turns out to be replaced, *node becomes its successor. Waits. */
static int learn_entry(struct engine *engine, const struct caller *caller, struct node *dir,
                       const char *name, struct node **node)
{
	int err = index_ensure_attributes(engine, caller, node_hold(*node));
	bool gone = !is_linked(*node);

	node_release(*node);
	return !err && gone ? node_child(engine, dir, name, node) : err;
}

/* Finds a name, asking the cluster, and the bucket if it is unlisted. Counts a miss. Waits. */
static int find(struct engine *engine, const struct caller *caller, struct node *dir,
                const char *name, struct node **out)
{
	if (strlen(name) > NAME_MAX)
		return -ENAMETOOLONG;
	int err = revalidate_name(engine, caller, node_hold(dir), name);

	node_release(dir);
	if (!err)
		err = node_child(engine, dir, name, out);
	if (engine->fleet && (!err || err == -ENOENT) &&
	    fleet_should_ask(engine, caller, dir, err ? NULL : *out)) {
		fleet_ask(engine, caller, node_hold(dir), name);
		node_release(dir);
		err = node_child(engine, dir, name, out);
	}
	if (err == -ENOENT && !index_is_complete(engine)) {
		err = index_ensure_name(engine, caller, node_hold(dir), name);
		node_release(dir);
		if (!err)
			err = node_child(engine, dir, name, out);
	}
	if (!err) {
		err = learn_entry(engine, caller, node_hold(dir), name, out);
		node_release(dir);
	}
	if (!err && node_is_hidden(engine, *out))
		err = -ENOENT;
	if (err == -ENOENT) {
		traffic_count_miss(engine, dir);
		space_note_miss(engine, dir, caller->thread);
	}
	return err;
}

/* Gives the node's attributes. A stat of a cold block is the first sign of a read. Waits. */
static int describe(struct engine *engine, const struct caller *caller, struct node *node,
                    struct attributes *out)
{
	int err = content_await_append(engine, caller, node);

	if (!err && has_direct_writer(node)) {
		err = content_import_writes(engine, node_hold(node));
		node_release(node);
	}
	node_attributes(node, out);
	if (out->cold && !caller->no_prefetch)
		prefetch_on_stat(engine, node, caller->thread);
	return err;
}

int engine_lookup(struct engine *engine, const struct caller *caller, uint64_t parent,
                  const char *name, struct attributes *out)
{
	struct node *dir, *node;

	engine_lock(engine);
	nodes_trim(engine);
	int err = dir_get(engine, parent, &dir);

	if (!err)
		err = find(engine, caller, dir, name, &node);
	if (err)
		return unlock_and_return(engine, err);
	bool uncached = caller->is_kernel && grace_note_lookup(node);

	err = describe(engine, caller, node, out);
	out->uncached_name = uncached;
	if (!err && caller->is_kernel)
		note_name_given(node);
	return unlock_and_return(engine, err);
}

int engine_getattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                   struct attributes *out)
{
	struct node *node;

	engine_lock(engine);
	int err = revalidate_cached_node(engine, caller, ino);

	if (!err)
		err = node_get_live(engine, ino, &node);
	if (!err)
		err = learn_attributes(engine, caller, node);
	if (!err && !is_linked(node))
		err = node_get_live(engine, ino, &node);
	if (!err && !node->handles && node_is_hidden(engine, node))
		err = -ESTALE;
	return unlock_and_return(engine, err ? err : describe(engine, caller, node, out));
}

/* Moves *node on by one component of a path. Waits. */
static int step(struct engine *engine, const struct caller *caller, struct node **node,
                const char *name)
{
	struct attributes attributes;

	if (!strcmp(name, ".."))
		return -EINVAL;
	if (!is_dir(*node))
		return -ENOTDIR;
	node_attributes(*node, &attributes);
	if (!engine_permits(caller, &attributes.stat, X_OK))
		return -EACCES;
	return strcmp(name, ".") ? find(engine, caller, *node, name, node) : 0;
}

int engine_resolve(struct engine *engine, const struct caller *caller, uint64_t start,
                   const char *path, struct attributes *out)
{
	struct node *node;

	engine_lock(engine);
	nodes_trim(engine);
	int err = node_get_live(engine, start, &node);

	if (!err)
		err = learn_attributes(engine, caller, node);
	for (path += strspn(path, "/"); !err && *path; path += strspn(path, "/")) {
		size_t length = strcspn(path, "/");
		char name[NAME_MAX + 1];

		text_copy(name, min_u64(length + 1, sizeof(name)), path);
		err = length > NAME_MAX ? -ENAMETOOLONG : step(engine, caller, &node, name);
		path += length;
	}
	return unlock_and_return(engine, err ? err : describe(engine, caller, node, out));
}

int engine_path(struct engine *engine, uint64_t ino, char *out, size_t size)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	return unlock_and_return(engine, err ? err : node_path(node, out, size));
}

int engine_parent(struct engine *engine, uint64_t dir, uint64_t *parent)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, dir, &node);

	if (!err)
		*parent = node->parent ? node->row.parent : dir;
	return unlock_and_return(engine, err);
}

static void node_set_owner(struct node *node, const struct caller *caller, const struct node *dir)
{
	bool inherits = dir->row.mode & S_ISGID;

	node->class = dir->class;
	node->row.uid = caller->uid;
	node->row.gid = inherits ? dir->row.gid : caller->gid;
	if (inherits && is_dir(node))
		node->row.mode |= S_ISGID;
	attributes_begin(node, dir);
}

bool node_delete(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct node *dir = node->parent;
	/* A crash must not bring back a `cache` file that was removed or replaced. */
	bool promised = node->class != CLASS_CACHE || node->state & NODE_IN_CATALOG;

	node->row.ctime = clock_wall();
	traffic_note_discard(engine, node);
	space_note_delete(engine, node);
	upload_note_removal(engine, node);
	grace_begin(engine, node, caller);
	node_remove(engine, node, !caller->is_kernel);
	node->row.flags &= ~ROW_DISCARDED;
	node_changed(engine, node, CHANGED_ROW);
	dir_changed(engine, dir);
	dir_mark_if_only_open(engine, dir);
	return promised;
}

static int get_changeable_dir(struct engine *engine, uint64_t ino, struct node **dir)
{
	/* Changes to `cache` files are not committed at once, so their backlog is bounded here. */
	if (commit_status(engine)->dirty_count > MAX_DIRTY)
		commit_if_possible(engine);
	nodes_trim(engine);
	int err = dir_get(engine, ino, dir);

	if (err)
		return err;
	err = check_changeable(engine, node_hold(*dir));
	node_release(*dir);
	return err || is_linked(*dir) ? err : -ENOENT;
}

/* Makes a node under a name that is free, or that only a hidden file has. Waits. */
static int make(struct engine *engine, const struct caller *caller, uint64_t parent,
                const char *name, const struct new_node *what, struct node **out)
{
	struct place place = {.parent = parent, .name = name};

	dir_reuse(engine, parent);
	int err = get_changeable_dir(engine, parent, &place.dir);

	if (!err)
		err = place_resolve_to_add(engine, &place);
	struct node *dir = place.dir, *old = place.node, *node = NULL;

	if (!err)
		err = key_check_name(engine, dir, name, what->mode, 0);
	if (err || (old && !node_is_hidden(engine, old)))
		return err ? err : -EEXIST;
	char *copy = strdup(name), *target = what->target ? strdup(what->target) : NULL;

	if (!copy || (what->target && !target) || node_new(engine, what->mode, &node)) {
		free(copy);
		free(target);
		return -ENOMEM;
	}
	if (old)
		node_remove(engine, old, true);
	node_set_owner(node, caller, dir);
	node->row.device = what->device;
	node->row.text = target;
	node->row.size = target ? strlen(target) : 0;
	node->state |= is_file(node) ? NODE_PAGES_CHANGED : dir->state & NODE_LISTED;
	node_link(engine, node, dir, copy);
	dir_changed(engine, dir);
	if (is_file(node))
		node_mark_unsaved(engine, node);
	journal_sign(engine, caller, node);
	*out = node;
	return is_dir(node) ? dir_load_settings(engine, node) : 0;
}

int engine_make(struct engine *engine, const struct caller *caller, uint64_t parent,
                const char *name, const struct new_node *what, struct attributes *out)
{
	struct node *node;

	if (S_ISLNK(what->mode) != (what->target != NULL))
		return -EINVAL;
	if (what->target && strlen(what->target) >= PATH_MAX)
		return -ENAMETOOLONG;
	engine_lock(engine);
	int err = make(engine, caller, parent, name, what, &node);

	if (err)
		return unlock_and_return(engine, err);
	node_refresh(engine, node);
	node_attributes(node, out);
	note_name_given(node);
	if (node->class != CLASS_CACHE && !(err = commit_change(engine, parent)))
		err = await_name(engine, caller, parent, name);
	return unlock_and_return(engine, err);
}

int engine_create(struct engine *engine, const struct caller *caller, uint64_t parent,
                  const char *name, mode_t mode, struct attributes *attributes, struct handle **out)
{
	struct new_node what = {.mode = S_IFREG | (mode & 07777)};
	struct node *node;

	engine_lock(engine);
	int err = make(engine, caller, parent, name, &what, &node);

	if (!err)
		err = handle_new(engine, caller, node, true, out);
	if (err)
		return unlock_and_return(engine, err);
	node->state |= NODE_WRITTEN;
	space_note_create(engine, node->parent, caller->thread);
	node_attributes(node, attributes);
	note_name_given(node);
	return unlock_and_return(engine, 0);
}

int engine_create_unnamed(struct engine *engine, const struct caller *caller, uint64_t parent,
                          mode_t mode, struct handle **out)
{
	struct node *dir, *node;

	engine_lock(engine);
	dir_reuse(engine, parent);
	int err = get_changeable_dir(engine, parent, &dir);

	if (!err)
		err = node_new(engine, S_IFREG | (mode & 07777), &node);
	if (!err)
		err = handle_new(engine, caller, node, true, out);
	if (err)
		return unlock_and_return(engine, err);
	node_set_owner(node, caller, dir);
	node->state |= NODE_ANONYMOUS | NODE_WRITTEN;
	node_join_account(engine, node, dir);
	(*out)->parent_ino = parent;
	return unlock_and_return(engine, 0);
}

/* Checks that the held node is still an empty directory in `dir`, and records its removal. Waits.
 */
static int prepare_rmdir(struct engine *engine, const struct caller *caller, const struct node *dir,
                         struct node *node)
{
	char record[KEY_SIZE];
	int err = revalidate_dir(engine, caller, node, false);

	/*
	 * The bucket may have entries that are not known here. If it cannot be asked, nothing is
	 * lost: they bring the directory back at the next listing.
	 */
	if (!err && !node->row.children)
		err = unless_remote_failed(index_ensure_listed(engine, caller, node, false));
	if (err)
		return err;
	int64_t time = engine->remote ? remote_clock(engine->remote) : 0;

	atomically (engine)
		err = removal_prepare(engine, node, time, record);
	if (node->row.children || node->parent != dir)
		return node->row.children ? -ENOTEMPTY : -ENOENT;
	return err || !record[0] ? err : removal_record(engine, record);
}

static int remove_name(struct engine *engine, const struct caller *caller, uint64_t parent,
                       const char *name, bool directory)
{
	struct node *dir, *node;

	engine_lock(engine);
	int err = revalidate_cached_name(engine, caller, parent, name);

	if (!err)
		err = get_changeable_dir(engine, parent, &dir);
	if (!err)
		err = node_child(engine, dir, name, &node);
	if (!err && is_dir(node) != directory)
		err = directory ? -ENOTDIR : -EISDIR;
	if (!err && directory) {
		err = prepare_rmdir(engine, caller, dir, node_hold(node));
		node_release(node);
	}
	if (err)
		return unlock_and_return(engine, err);
	if (!caller->is_kernel)
		node_invalidate(engine, dir);
	journal_sign(engine, caller, node);
	if (engine->fleet)
		fleet_note_removal(engine, node, false);
	uint64_t cached = cached_ino(node);

	if (node_delete(engine, caller, node) && (err = commit_removal(engine, parent, cached)))
		name_invalidate(engine, parent, name);
	return unlock_and_return(engine, err ? err : await_name(engine, caller, parent, name));
}

int engine_unlink(struct engine *engine, const struct caller *caller, uint64_t parent,
                  const char *name)
{
	return remove_name(engine, caller, parent, name, false);
}

int engine_rmdir(struct engine *engine, const struct caller *caller, uint64_t parent,
                 const char *name)
{
	return remove_name(engine, caller, parent, name, true);
}

int engine_readlink(struct engine *engine, const struct caller *caller, uint64_t ino,
                    char out[PATH_MAX])
{
	struct node *node;

	engine_lock(engine);
	int err = revalidate_cached_node(engine, caller, ino);

	if (!err)
		err = node_get_live(engine, ino, &node);
	if (!err && !S_ISLNK(node->row.mode))
		err = -EINVAL;
	if (!err && !node->row.text) {
		err = symlink_fetch(engine, caller, node_hold(node));
		node_release(node);
	}
	if (!err)
		text_copy(out, PATH_MAX, node->row.text);
	return unlock_and_return(engine, err);
}

struct listing {
	struct dir_entry *entries;
	size_t count;
};

static int add_entry(void *context, uint64_t ino, uint32_t mode, const char *name)
{
	struct listing *listing = context;
	struct dir_entry *entry = &listing->entries[listing->count++];

	entry->ino = ino;
	entry->type = mode & S_IFMT;
	text_copy(entry->name, sizeof(entry->name), name);
	return 0;
}

int engine_readdir(struct engine *engine, const struct caller *caller, uint64_t dir,
                   const char *after, struct dir_entry *entries, size_t *count)
{
	struct listing listing = {entries, 0};
	char from[NAME_MAX + 1];
	struct node *node;

	text_copy(from, sizeof(from), after); /* `after` may point into `entries` */
	engine_lock(engine);
	int err = dir_get(engine, dir, &node);

	if (err)
		return unlock_and_return(engine, err);
	node_hold(node);
	if (!from[0])
		err = revalidate_dir(engine, caller, node, false);
	if (!err)
		err = index_ensure_listed(engine, caller, node, false);
	/* The entries come from the catalog, which is behind only if the directory has changed. */
	if (!err && !node_is_committed(engine, node))
		err = commit_unless_offline(engine);
	if (!err && !catalog_is_offline(engine))
		err = rows_each_after(engine, dir, from, *count, add_entry, &listing);
	if (err == -EIO)
		drive_confirm_failure(engine, CATALOG_DRIVE);
	if (!listing.count && (!err || err == -EIO) && catalog_is_offline(engine)) {
		listing.count = *count;
		err = dir_list_offline(engine, node, from, entries, &listing.count);
	}
	node_release(node);
	*count = listing.count;
	return unlock_and_return(engine, !err || unless_remote_failed(err) ? err : -EIO);
}
