/* Modes, owners, times and extended attributes. */
#include "cache/namespace/private.h"

#include "cache/data/data.h"

#include <endian.h>
#include <sys/xattr.h>

/* For all of a node's names and values together. */
#define XATTR_ROOM (68 * KIB)

static struct timespec to_timespec(int64_t time)
{
	int64_t rest = time % SECOND;

	return (struct timespec){time / SECOND - (rest < 0), rest < 0 ? rest + SECOND : rest};
}

/* Clamps to the years 1678 to 2262. */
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
	        .st_rdev = row->device,
	        .st_size = (off_t)(is_dir(node) ? DISK_BLOCK : row->size),
	        .st_blksize = MIB,
	        .st_blocks = (blkcnt_t)(round_up(min_u64(row->size, filled), DISK_BLOCK) / 512),
	        .st_atim = to_timespec(row->atime),
	        .st_mtim = to_timespec(row->mtime),
	        .st_ctim = to_timespec(row->ctime),
	};
	out->uncached_name = false;
	out->cold = is_file(node) && node->class == CLASS_CACHE && !node->writers &&
	            row->size <= ENGINE_WHOLE_FILE && content_source(node) > TIER_MEMORY;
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

static void attributes_changed(struct engine *engine, const struct caller *caller,
                               struct node *node)
{
	node->row.ctime = clock_wall();
	node_changed(engine, node, CHANGED_ROW);
	if (!caller->is_kernel)
		node_invalidate(engine, node);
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
	/* The reply carries the size, which the kernel then believes. */
	if (!err && has_direct_writer(node))
		err = content_import_writes(engine, node);
	if (!err && changes & CHANGE_SIZE)
		err = values->st_size < 0
		              ? -EINVAL
		              : truncate_as_writer(engine, caller, node, (uint64_t)values->st_size);
	if (!err) {
		if (changes & CHANGE_MODE)
			row->mode = (row->mode & S_IFMT) | (values->st_mode & 07777);
		if (changes & CHANGE_UID)
			row->uid = values->st_uid;
		if (changes & CHANGE_GID)
			row->gid = values->st_gid;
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

/* Stored back to back: the name, a NUL, the length in 4 little-endian bytes, and the value. */
struct xattr {
	const char *name, *value;
	size_t start, end, size;
};

static bool next_xattr(struct blob blob, struct xattr *xattr)
{
	size_t start = xattr->end;
	uint32_t size;

	if (start >= blob.size)
		return false;
	const char *name = (const char *)blob.data + start;
	size_t header = strnlen(name, blob.size - start) + 1 + sizeof(size);

	if (header > blob.size - start)
		return false;
	memcpy(&size, name + header - sizeof(size), sizeof(size));
	size = le32toh(size);
	*xattr = (struct xattr){name, name + header, start, start + header + size, size};
	return xattr->end <= blob.size;
}

static bool find_xattr(struct blob blob, const char *name, struct xattr *xattr)
{
	*xattr = (struct xattr){0};
	while (next_xattr(blob, xattr))
		if (!strcmp(xattr->name, name))
			return true;
	*xattr = (struct xattr){0};
	return false;
}

int engine_getxattr(struct engine *engine, uint64_t ino, const char *name, void *out, size_t *size)
{
	struct xattr xattr;
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err || !find_xattr(node->row.xattrs, name, &xattr))
		return unlock_and_return(engine, err ? err : -ENODATA);
	if (*size && *size < xattr.size)
		return unlock_and_return(engine, -ERANGE);
	if (*size)
		memcpy(out, xattr.value, xattr.size);
	*size = xattr.size;
	return unlock_and_return(engine, 0);
}

int engine_listxattr(struct engine *engine, uint64_t ino, char *out, size_t *size)
{
	struct xattr xattr = {0};
	struct node *node;
	size_t used = 0;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	while (!err && next_xattr(node->row.xattrs, &xattr)) {
		size_t length = strlen(xattr.name) + 1;

		if (*size && used + length > *size)
			err = -ERANGE;
		else if (*size)
			memcpy(out + used, xattr.name, length);
		used += length;
	}
	*size = used;
	return unlock_and_return(engine, err);
}

static int replace_xattr(struct blob *blob, const char *name, const void *value, size_t size,
                         int flags)
{
	struct xattr old;
	bool exists = find_xattr(*blob, name, &old);
	size_t name_size = strlen(name) + 1, kept = blob->size - (old.end - old.start);
	uint32_t stored_size = htole32((uint32_t)size);
	size_t total = kept + (value ? name_size + sizeof(stored_size) + size : 0);

	if (exists ? flags & XATTR_CREATE : flags & XATTR_REPLACE || !value)
		return exists ? -EEXIST : -ENODATA;
	if (size > XATTR_ROOM || total > XATTR_ROOM)
		return -ENOSPC;
	char *data = malloc(total + 1);

	if (!data)
		return -ENOMEM;
	if (kept) {
		memcpy(data, blob->data, old.start);
		memcpy(data + old.start, (const char *)blob->data + old.end, blob->size - old.end);
	}
	if (value)
		memcpy(mempcpy(mempcpy(data + kept, name, name_size), &stored_size,
		               sizeof(stored_size)),
		       value, size);
	free(blob->data);
	*blob = (struct blob){data, total};
	return 0;
}

int engine_setxattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                    const char *name, const void *value, size_t size, int flags)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err)
		return unlock_and_return(engine, err);
	err = check_changeable(engine, node_hold(node));
	if (!err)
		err = replace_xattr(&node->row.xattrs, name, value, size, flags);
	if (!err) {
		attributes_changed(engine, caller, node);
		err = node->class == CLASS_CACHE ? 0 : commit_change(engine, ino);
	}
	node_release(node);
	return unlock_and_return(engine, err);
}
