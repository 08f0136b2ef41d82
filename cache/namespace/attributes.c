/* Modes, owners, times and sizes. */
#include "cache/namespace/private.h"

#include "cache/data/data.h"
#include "cache/fleet/fleet.h"
#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "cache/node/settings.h"

#include <unistd.h>

static struct timespec to_timespec(int64_t time)
{
	int64_t rest = time % SECOND;

	return (struct timespec){time / SECOND - (rest < 0), rest < 0 ? rest + SECOND : rest};
}

/* A time outside the years 1678 to 2262 does not fit in 64 bits, and is clamped. */
static int64_t from_timespec(struct timespec time)
{
	const int64_t limit = INT64_MAX / SECOND - 1;

	if (time.tv_nsec == UTIME_NOW)
		return clock_wall();
	if (time.tv_sec > limit || time.tv_sec < -limit)
		return (time.tv_sec > 0 ? limit : -limit) * SECOND;
	return time.tv_sec * SECOND + time.tv_nsec;
}

void node_attributes(const struct node *node, struct attributes *out)
{
	const struct row *row = &node->row;
	uint64_t filled = node->content.origin_limit + node->content.page_count * ENGINE_PAGE;

	out->stat = (struct stat){
	        .st_ino = row->ino,
	        .st_mode = row->mode,
	        .st_nlink = is_linked(node) ? (is_dir(node) ? 2 + row->subdirs : 1) : 0,
	        .st_uid = row->uid,
	        .st_gid = row->gid,
	        .st_rdev = is_file(node) ? 0 : row->device,
	        .st_size = (off_t)(is_dir(node) ? DISK_BLOCK : row->size),
	        .st_blksize = MIB,
	        .st_blocks = (blkcnt_t)(round_up(min_u64(row->size, filled), DISK_BLOCK) / 512),
	        .st_atim = to_timespec(row->atime),
	        .st_mtim = to_timespec(row->mtime),
	        .st_ctim = to_timespec(row->ctime),
	};
	out->provisional = attributes_are_provisional(node);
	/* T1. The daemon's user can reach the bucket in any case. */
	if (out->provisional) {
		out->stat.st_uid = geteuid();
		out->stat.st_gid = getegid();
		if (!S_ISLNK(row->mode))
			out->stat.st_mode = is_dir(node) ? S_IFDIR | 0700 : S_IFREG | 0600;
	}
	out->uncached_name = false;
	out->shared = node_is_close_to_open(node) ||
	              (is_dir(node) && node->parent && node_is_close_to_open(node->parent));
	bool small = is_file(node) && row->size <= ENGINE_WHOLE_FILE;

	out->in_memory = small && content_source(node) <= TIER_MEMORY;
	out->cold = small && !out->in_memory && node->class == CLASS_CACHE && !node->writers;
}

bool engine_permits(const struct caller *caller, const struct stat *stat, int wanted)
{
	bool member = caller->gid == stat->st_gid;

	if (!caller->uid)
		return true;
	for (size_t i = 0; i < caller->group_count; i++)
		member |= caller->groups[i] == stat->st_gid;
	int shift = caller->uid == stat->st_uid ? 6 : member ? 3 : 0;

	return ((int)stat->st_mode >> shift & wanted) == wanted;
}

/* truncate(2) has no handle. A short-lived one makes its end count as a writer's close. Waits. */
static int truncate_as_writer(struct engine *engine, const struct caller *caller, struct node *node,
                              uint64_t size)
{
	struct handle *handle;
	int err = is_file(node)  ? handle_new(engine, caller, node, true, &handle)
	          : is_dir(node) ? -EISDIR
	                         : -EINVAL;

	if (err)
		return err;
	err = content_truncate(engine, caller, node, size);
	if (!err)
		node->row.mtime = clock_wall();
	handle_close(handle);
	return err;
}

void attributes_changed(struct engine *engine, const struct caller *caller, struct node *node)
{
	node->row.ctime = clock_wall();
	node_changed(engine, node, CHANGED_ROW);
	if (!caller->is_kernel)
		node_invalidate(engine, node);
}

static void change_access(struct engine *engine, struct node *node, const struct stat *values,
                          unsigned changes)
{
	struct row *row = &node->row;
	const struct row before = *row;

	if (changes & CHANGE_MODE)
		row->mode = (row->mode & S_IFMT) | (values->st_mode & 07777);
	if (changes & CHANGE_UID)
		row->uid = values->st_uid;
	if (changes & CHANGE_GID)
		row->gid = values->st_gid;
	attributes_mark_unsent(node,
	                       (changes & CHANGE_MODE ? REMOTE_MODE : 0) |
	                               (changes & (CHANGE_UID | CHANGE_GID) ? REMOTE_OWNER : 0));
	if (engine->fleet &&
	    (row->mode != before.mode || row->uid != before.uid || row->gid != before.gid))
		fleet_note_access(engine, node);
	/* Other mounts take subdirectories that have no marker to be like this one. */
	if (engine->remote && node->class == CLASS_CACHE && is_dir(node) && row->subdirs &&
	    (row->mode & ~before.mode || row->uid != before.uid || row->gid != before.gid))
		dir_needs_walk(engine, node);
}

int engine_setattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                   const struct stat *values, unsigned changes, struct attributes *out)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err)
		return unlock_and_return(engine, err);
	struct row *row = &node_hold(node)->row;

	err = content_await_append(engine, caller, node);
	if (!err)
		err = check_changeable(engine, node);
	/* A user and a group are sent together, so neither may be a guess. */
	if (!err && changes & (CHANGE_UID | CHANGE_GID))
		err = index_ensure_attributes(engine, caller, node);
	if (!err && attributes_are_provisional(node) &&
	    !(changes & CHANGE_UID) != !(changes & CHANGE_GID))
		err = -EIO;
	/* The kernel believes the size in the reply, so direct writes are counted first. */
	if (!err && has_direct_writer(node))
		err = content_import_writes(engine, node);
	if (!err && changes & CHANGE_SIZE)
		err = values->st_size < 0
		              ? -EINVAL
		              : truncate_as_writer(engine, caller, node, (uint64_t)values->st_size);
	if (!err) {
		change_access(engine, node, values, changes);
		if (changes & (CHANGE_MTIME | CHANGE_SIZE))
			attributes_mark_unsent(node, REMOTE_MTIME);
		if (changes & CHANGE_ATIME)
			row->atime = from_timespec(values->st_atim);
		if (changes & CHANGE_MTIME)
			row->mtime = from_timespec(values->st_mtim);
		attributes_changed(engine, caller, node);
		err = node->class == CLASS_CACHE ? 0 : commit_change(engine, ino);
		node_attributes(node, out);
	}
	node_release(node);
	return unlock_and_return(engine, err);
}
