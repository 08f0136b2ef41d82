/* Giving a name to a node that has content: renames, exchanges and atomic puts. */
#include "cache/namespace/private.h"

#include "cache/data/data.h"
#include "cache/fleet/fleet.h"
#include "cache/index/index.h"
#include "cache/loan/loan.h"
#include "cache/node/commit.h"
#include "cache/node/grace.h"
#include "cache/node/journal.h"
#include "cache/node/keys.h"
#include "cache/node/offline.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/space/quotas.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"
#include "cache/upload/upload.h"

#include <stdio.h>

/* H3: otherwise a power loss could leave neither the old version nor the new one. */
static bool must_save_first(const struct node *node, const struct node *replaced)
{
	return replaced && replaced->class != CLASS_CACHE &&
	       (replaced->content.durable || !is_file(replaced)) && is_file(node) &&
	       !node_is_durable(node);
}

static int save_first(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = content_await_append(engine, caller, node_hold(node));

	if (!err)
		err = write_back(engine, caller, &node, 1);
	/* The journal would keep the new name through a crash, but not the durable version. */
	if (!err && is_linked(node))
		err = commit(engine);
	node_release(node);
	return err;
}

static int note_path_length(void *context, struct node *node)
{
	size_t *longest = context;

	if (node->class == CLASS_LOCAL)
		return TREE_SKIP;
	size_t suffix = S_ISLNK(node->row.mode) ? strlen(SYMLINK_SUFFIX) : is_dir(node);

	*longest = max_u64(*longest, node_path_length(node) + suffix);
	return 0;
}

static size_t path_length_at(const struct place *place)
{
	return node_path_length(place->dir) + (place->dir->parent != NULL) + strlen(place->name);
}

/*
 * Before a directory moves, all that is under it must be known, and every new path must fit in a
 * key. Waits.
 */
static int prepare_dir(struct engine *engine, const struct caller *caller, struct node *dir,
                       const struct place *to)
{
	size_t length = node_path_length(dir), longest = 0;
	struct node *target = node_hold(to->dir);
	int err = revalidate_dir(engine, caller, node_hold(dir), true);

	/* If the remote cannot be asked, its unknown keys stay under the old name. */
	if (!err)
		err = unless_remote_failed(index_ensure_listed(engine, caller, dir, true));
	if (!err && path_length_at(to) > length &&
	    key_check_name(
	            engine, target, to->name, S_IFDIR,
	            excess(stored_facts(engine)->longest_path + strlen(SYMLINK_SUFFIX), length))) {
		err = tree_walk(engine, caller, dir, note_path_length, &longest);
		if (!err)
			err = key_check_name(engine, target, to->name, S_IFDIR,
			                     excess(longest, length));
	}
	node_release(dir);
	node_release(target);
	return err;
}

/* A file cannot change its class by a rename: -EXDEV makes mv copy it instead. */
static int check_move(const struct engine *engine, const struct node *node, const struct place *to)
{
	bool own_class = node->settings && node->settings->given & 1U << SETTING_CLASS;

	if (node_is_under(to->dir, node))
		return -EINVAL;
	if (node->parent->class != to->dir->class && !own_class)
		return -EXDEV;
	return key_check_name(engine, to->dir, to->name, node->row.mode, 0);
}

/* Resolves both ends, and gives the error that rename(2) would. Waits. */
static int check(struct engine *engine, struct place *from, struct place *to, unsigned flags)
{
	int err;

	atomically (engine) {
		err = place_resolve(engine, from);
		if (!err)
			err = from->node ? place_resolve_to_add(engine, to)
			                 : place_resolve(engine, to);
	}
	if (err || !from->node || (flags & RENAME_EXCHANGE && !to->node))
		return err ? err : -ENOENT;
	if (to->node && flags & RENAME_NOREPLACE && !node_is_hidden(engine, to->node))
		return -EEXIST;
	if (from->node == to->node)
		return 0;
	err = check_move(engine, from->node, to);
	if (err || !to->node)
		return err;
	if (flags & RENAME_EXCHANGE)
		return check_move(engine, to->node, from);
	if (is_dir(from->node) != is_dir(to->node))
		return is_dir(to->node) ? -EISDIR : -ENOTDIR;
	return to->node->row.children ? -ENOTEMPTY : 0;
}

#define NOTHING_TO_DO 1

enum step {
	CHECK_CATALOG,
	FETCH_SOURCE,
	FETCH_TARGET,
	LIST_SOURCE,
	LIST_TARGET,
	ROOM_AT_TARGET,
	ROOM_AT_SOURCE,
	RECORD,
	SAVE_SOURCE,
	SAVE_TARGET,
	STEP_COUNT
};

/* Peers serve a file only under its old name, so a copy needs all its bytes first. Waits. */
static int fetch_copy(struct engine *engine, const struct caller *caller, struct node *node)
{
	int err = content_materialize(engine, caller, node_hold(node));

	node_release(node);
	return err == -EIO || err == -ESTALE ? -ENOENT : err;
}

/* Waits. */
static int prepare_record(struct engine *engine, const struct caller *caller, struct node *dir,
                          const struct place *to, struct rename **record)
{
	struct node *target = node_hold(to->dir);
	int err = rename_prepare(engine, caller, node_hold(dir), target, to->name, record);

	node_release(dir);
	node_release(target);
	return err;
}

/* Waits. */
static int make_room(struct engine *engine, const struct caller *caller, struct node *node,
                     const struct place *to)
{
	struct node *target = node_hold(to->dir);
	int err = quota_await_move(engine, caller, node_hold(node), target, to->node);

	node_release(node);
	node_release(target);
	return err;
}

/* Takes one of the steps that may wait. NOTHING_TO_DO means that it did not wait. */
static int prepare(struct engine *engine, const struct caller *caller, enum step step,
                   const struct place *from, const struct place *to, unsigned flags,
                   struct rename **record)
{
	bool exchange = flags & RENAME_EXCHANGE;

	/* A directory may have files of other classes under it, and an exchange is no removal. */
	if (step == CHECK_CATALOG && catalog_is_offline(engine) && !engine->read_only &&
	    (from->node->class != CLASS_CACHE || is_dir(from->node) || exchange))
		return catalog_await_online(engine, caller);
	if (step == CHECK_CATALOG && (engine->read_only || commit_status(engine)->error))
		return check_changeable(engine, from->dir);
	if (step == FETCH_SOURCE && is_peer_copy(from->node))
		return fetch_copy(engine, caller, from->node);
	if (step == FETCH_TARGET && exchange && is_peer_copy(to->node))
		return fetch_copy(engine, caller, to->node);
	if (step == LIST_SOURCE && is_dir(from->node))
		return prepare_dir(engine, caller, from->node, to);
	if (step == LIST_TARGET && to->node && is_dir(to->node))
		return prepare_dir(engine, caller, to->node, exchange ? from : to);
	if (step == ROOM_AT_TARGET && quota_is_entered(from->node, to->dir))
		return make_room(engine, caller, from->node, to);
	if (step == ROOM_AT_SOURCE && exchange && quota_is_entered(to->node, from->dir))
		return make_room(engine, caller, to->node, from);
	/* Recording an exchange would hide both names, so that a crash could leave neither. */
	if (step == RECORD && is_dir(from->node) && !exchange)
		return prepare_record(engine, caller, from->node, to, record);
	if (step == SAVE_SOURCE && must_save_first(from->node, to->node))
		return save_first(engine, caller, from->node);
	if (step == SAVE_TARGET && exchange && must_save_first(to->node, from->node))
		return save_first(engine, caller, to->node);
	return NOTHING_TO_DO;
}

static int link_at(struct engine *engine, struct node *node, struct node *dir, char *name,
                   uint64_t old_hash)
{
	node_link(engine, node, dir, name);
	node->row.ctime = clock_wall();
	node->row.flags |= is_dir(node) ? ROW_RENAMED : 0;
	node->state &= ~NODE_UPLOAD_BLOCKED;
	space_note_rename(engine, node, old_hash);
	key_check_place(engine, node);
	node_delay_upload(node, 0);
	int err = is_dir(node) ? dir_load_settings(engine, node) : 0;

	if (is_dir(node) &&
	    (engine->remote || overrides_exist(engine) || accounts_of(engine)->by_ino.count))
		dir_needs_walk(engine, node);
	node_changed(engine, node, CHANGED_USERS);
	return err;
}

/* `node` is about to take a name that `other`, if any, has now. */
static void tell_fleet(struct engine *engine, struct node *node, struct node *other, bool exchange)
{
	if (is_linked(node))
		fleet_note_rename(engine, node);
	if (other && exchange)
		fleet_note_rename(engine, other);
	else if (other)
		fleet_note_removal(engine, other, true);
}

/* Makes the change, without a wait, so that nobody sees a name missing or doubled. */
static int apply(struct engine *engine, const struct caller *caller, const struct place *from,
                 const struct place *to, unsigned flags, struct rename *record, bool *promised)
{
	struct node *node = from->node, *other = flags & RENAME_EXCHANGE ? to->node : NULL;
	char *name = strdup(to->name), *other_name = other ? strdup(from->name) : NULL;
	uint64_t hash = node->by_name.hash;
	size_t here = path_length_at(from), there = path_length_at(to);

	if (!name || (other && !other_name)) {
		free(name);
		free(other_name);
		return -ENOMEM;
	}
	rename_begin(engine, record, node, to->dir, to->name);
	*promised = node->class != CLASS_CACHE || is_dir(node) || other;
	if (is_dir(node) || (other && is_dir(other)))
		stored_facts(engine)->longest_path +=
		        other ? max_u64(here, there) - min_u64(here, there) : excess(there, here);
	if (engine->fleet)
		tell_fleet(engine, node, to->node, other);
	upload_note_rename(engine, node, other ? NULL : to->node);
	if (other) {
		upload_note_rename(engine, other, NULL);
		space_forget(engine, other);
		node_unlink(engine, other);
	} else if (to->node) {
		*promised |= node_delete(engine, caller, to->node);
	}
	node_unlink(engine, node);
	int err = link_at(engine, node, to->dir, name, hash);
	int other_err = other ? link_at(engine, other, from->dir, other_name, hash) : 0;

	if (!other)
		traffic_note_rename(engine, node, hash, caller->thread);
	journal_sign(engine, caller, node);
	dir_changed(engine, from->dir);
	dir_mark_if_only_open(engine, from->dir);
	dir_changed(engine, to->dir);
	return err ? err : other_err;
}

static bool moves_dir_across_bound(const struct place *from, const struct place *to)
{
	return (is_dir(from->node) || (to->node && is_dir(to->node))) &&
	       bound_of(account_of(from->dir)) != bound_of(account_of(to->dir));
}

int engine_rename(struct engine *engine, const struct caller *caller, uint64_t parent,
                  const char *name, uint64_t new_parent, const char *new_name, unsigned flags)
{
	struct place from = {.parent = parent, .name = name},
	             to = {.parent = new_parent, .name = new_name};
	struct rename *record = NULL;
	bool promised = false;

	if (flags != 0 && flags != RENAME_NOREPLACE && flags != RENAME_EXCHANGE)
		return -EINVAL;
	engine_lock(engine);
	int err = revalidate_cached_name(engine, caller, parent, name);

	if (!err)
		err = check(engine, &from, &to, flags);
	/* Anything may change during a wait, so both ends are looked up again after each step. */
	for (enum step step = 0; !err && from.node != to.node && step < STEP_COUNT; step++) {
		err = prepare(engine, caller, step, &from, &to, flags, &record);
		if (err == NOTHING_TO_DO)
			err = 0;
		else if (!err)
			err = check(engine, &from, &to, flags);
	}
	bool recount = !err && from.node != to.node && moves_dir_across_bound(&from, &to);

	forbid_waits(engine);
	uint64_t replaced =
	        err || flags & RENAME_EXCHANGE || is_dir(from.node) ? 0 : cached_ino(to.node);

	if (!err && from.node != to.node)
		err = apply(engine, caller, &from, &to, flags, record, &promised);
	allow_waits(engine);
	rename_end(engine, record);
	if (promised && commit_removal(engine, new_parent, replaced)) {
		name_invalidate(engine, parent, name);
		name_invalidate(engine, new_parent, new_name);
		err = -EIO;
	}
	/* The bounds count the files at their new place when the call returns, or else soon (M3).
	 */
	if (recount && !err && walk_changed_dirs(engine, caller))
		log_debug("a renamed directory is left to be counted in the background");
	if (!err && promised && !(err = await_name(engine, caller, new_parent, new_name)))
		err = await_name(engine, caller, parent, name);
	return unlock_and_return(engine, err);
}

/* Waits. */
static int check_publish(struct engine *engine, const struct node *node, struct place *to)
{
	int err = place_resolve_to_add(engine, to);

	if (!err)
		err = key_check_name(engine, to->dir, to->name, S_IFREG, 0);
	if (!err && to->node && is_dir(to->node))
		err = -EISDIR;
	return !err && to->dir->class != node->class ? -EXDEV : err;
}

int engine_publish(struct handle *handle, const struct caller *caller, const char *name)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct place to = {.parent = handle->parent_ino, .name = name};

	engine_lock(engine);
	int err = node->state & NODE_ANONYMOUS ? node->content.write_error : -EINVAL;

	if (!err && handle->lent_writable)
		err = loan_take_back(handle);
	if (!err)
		err = check_publish(engine, node, &to);
	if (!err && must_save_first(node, to.node)) {
		err = save_first(engine, caller, node);
		if (!err)
			err = check_publish(engine, node, &to);
	}
	char *copy = err ? NULL : strdup(name);

	if (!copy)
		return unlock_and_return(engine, err ? err : -ENOMEM);
	if (engine->fleet)
		tell_fleet(engine, node, to.node, false);
	upload_note_rename(engine, node, to.node);
	uint64_t replaced = cached_ino(to.node);
	bool promised =
	        (to.node && node_delete(engine, caller, to.node)) || node->class != CLASS_CACHE;

	node->state = (node->state & ~NODE_ANONYMOUS) | NODE_PAGES_CHANGED;
	grace_note_put(node, to.node != NULL);
	node_link(engine, node, to.dir, copy);
	dir_changed(engine, to.dir);
	node_invalidate(engine, to.dir);
	if (!node_is_durable(node))
		node_mark_unsaved(engine, node);
	traffic_note_published(engine, node);
	node_used(engine, node, handle->thread, TIER_NONE);
	handle->writable = false;
	node_writer_left(engine, node);
	if (promised && !(err = commit_removal(engine, to.parent, replaced)))
		err = await_name(engine, caller, to.parent, name);
	return unlock_and_return(engine, err);
}
