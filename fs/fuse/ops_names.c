/* Operations on names and attributes. */
#include "fs/fuse/private.h"

#include "fs/fuse/retries.h"
#include "util/text.h"

#include <stdlib.h>
#include <string.h>

/* A virtual attribute, which says where files are sure to be kept: none, disk or remote. */
#define ASSURED_XATTR "system.tierfs.assured"

static void end_with_entry(struct call *call, int err, const struct attributes *attributes)
{
	if (err) {
		call_end(call, err);
		return;
	}
	struct fuse_entry_param entry = entry_of(attributes);

	if (attributes->uncached_name)
		entry.entry_timeout = 0;
	call_replied(call, fuse_reply_entry(call->request, &entry));
}

static void end_with_attributes(struct call *call, int err, const struct attributes *attributes)
{
	if (err)
		call_end(call, err);
	else
		call_replied(call, fuse_reply_attr(call->request, &attributes->stat,
		                                   entry_of(attributes).attr_timeout));
}

static void op_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
	struct attributes attributes;
	struct call call;

	call_begin(&call, request, MOUNT_OP_lookup, parent, name);
	int err = engine_lookup(call.engine, &call.caller, parent, name, &attributes);

	end_with_entry(&call, retry_after_lookup(call.caller.thread, &attributes, err),
	               &attributes);
}

/*
 * Lookups are not counted, because an inode number stays valid whether or not the kernel holds it.
 */
static void op_forget(fuse_req_t request, fuse_ino_t ino, uint64_t lookups)
{
	const struct mount *mount = fuse_req_userdata(request);

	(void)lookups;
	engine_forget(mount->engine, ino);
	fuse_reply_none(request);
}

static void op_getattr(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct attributes attributes;
	struct call call;

	call_begin(&call, request, MOUNT_OP_getattr, ino, NULL);
	/* The kernel gives a handle when it wants the size for a read or a seek. */
	call.caller.has_handle = file != NULL;
	int err = engine_getattr(call.engine, &call.caller, ino, &attributes);

	end_with_attributes(&call, retry_after_getattr(call.caller.thread, ino, err), &attributes);
}

static void op_setattr(fuse_req_t request, fuse_ino_t ino, struct stat *values, int given,
                       struct fuse_file_info *file)
{
	static const struct {
		int given;
		unsigned change;
	} fields[] = {{FUSE_SET_ATTR_MODE, CHANGE_MODE},   {FUSE_SET_ATTR_UID, CHANGE_UID},
	              {FUSE_SET_ATTR_GID, CHANGE_GID},     {FUSE_SET_ATTR_SIZE, CHANGE_SIZE},
	              {FUSE_SET_ATTR_ATIME, CHANGE_ATIME}, {FUSE_SET_ATTR_MTIME, CHANGE_MTIME}};
	struct attributes attributes;
	struct call call;
	unsigned changes = 0;

	(void)file;
	call_begin(&call, request, MOUNT_OP_setattr, ino, NULL);
	for (size_t i = 0; i < COUNT_OF(fields); i++)
		changes |= given & fields[i].given ? fields[i].change : 0;
	if (given & FUSE_SET_ATTR_ATIME_NOW)
		values->st_atim.tv_nsec = UTIME_NOW;
	if (given & FUSE_SET_ATTR_MTIME_NOW)
		values->st_mtim.tv_nsec = UTIME_NOW;
	end_with_attributes(
	        &call, engine_setattr(call.engine, &call.caller, ino, values, changes, &attributes),
	        &attributes);
}

/* What is left of a change that an earlier attempt has made to this name. */
static int finish(const struct call *call, fuse_ino_t parent, const char *name)
{
	return engine_await_name(call->engine, &call->caller, parent, name);
}

static void make(fuse_req_t request, enum mount_op op, fuse_ino_t parent, const char *name,
                 struct new_node what)
{
	struct attributes attributes;
	struct call call;

	call_begin(&call, request, op, parent, name);
	bool done = call.done;
	int err = done ? finish(&call, parent, name)
	               : engine_make(call.engine, &call.caller, parent, name, &what, &attributes);

	if (!err && done)
		err = engine_getattr(call.engine, &call.caller, call.slot->receipt.ino,
		                     &attributes);
	end_with_entry(&call, err, &attributes);
}

static void op_mknod(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                     dev_t device)
{
	make(request, MOUNT_OP_create, parent, name,
	     (struct new_node){.mode = mode, .device = device});
}

static void op_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode)
{
	make(request, MOUNT_OP_mkdir, parent, name,
	     (struct new_node){.mode = S_IFDIR | (mode & 07777)});
}

static void op_symlink(fuse_req_t request, const char *target, fuse_ino_t parent, const char *name)
{
	make(request, MOUNT_OP_create, parent, name,
	     (struct new_node){.mode = S_IFLNK | 0777, .target = target});
}

/* Hard links are refused, because a file is one object under one key in the bucket. */
static void op_link(fuse_req_t request, fuse_ino_t ino, fuse_ino_t parent, const char *name)
{
	struct call call;

	(void)ino;
	call_begin(&call, request, MOUNT_OP_other, parent, name);
	call_end(&call, -EPERM);
}

static void op_readlink(fuse_req_t request, fuse_ino_t ino)
{
	char target[PATH_MAX];
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	int err = engine_readlink(call.engine, &call.caller, ino, target);

	if (err)
		call_end(&call, err);
	else
		call_replied(&call, fuse_reply_readlink(request, target));
}

static void op_unlink(fuse_req_t request, fuse_ino_t parent, const char *name)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_unlink, parent, name);
	call_end(&call, call.done ? finish(&call, parent, name)
	                          : engine_unlink(call.engine, &call.caller, parent, name));
}

static void op_rmdir(fuse_req_t request, fuse_ino_t parent, const char *name)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_unlink, parent, name);
	call_end(&call, call.done ? finish(&call, parent, name)
	                          : engine_rmdir(call.engine, &call.caller, parent, name));
}

static void op_rename(fuse_req_t request, fuse_ino_t parent, const char *name,
                      fuse_ino_t new_parent, const char *new_name, unsigned flags)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_rename, new_parent, new_name);
	int err = call.done ? finish(&call, new_parent, new_name)
	                    : engine_rename(call.engine, &call.caller, parent, name, new_parent,
	                                    new_name, flags);

	call_end(&call, !err && call.done ? finish(&call, parent, name) : err);
}

static void op_statfs(fuse_req_t request, fuse_ino_t ino)
{
	struct statvfs numbers;
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	engine_statfs(call.engine, &numbers);
	engine_bound_statfs(call.engine, ino, &numbers);
	call_replied(&call, fuse_reply_statfs(request, &numbers));
}

static int read_location(const struct call *call, uint64_t ino, char *out, size_t *size)
{
	struct location location = call->mount->config.location;
	int err = engine_path(call->engine, ino, location.path, sizeof(location.path));
	ssize_t length = err ? err : locate_encode(&location, out, *size);

	*size = length < 0 ? 0 : (size_t)length;
	return length < 0 ? (int)length : 0;
}

static int read_assured_tier(const struct call *call, uint64_t ino, char *out, size_t *size)
{
	enum tier tier = TIER_NONE;
	int err = engine_assured_tier(call->engine, ino, &tier);
	const char *name = tier == TIER_REMOTE ? "remote" : tier == TIER_DISK ? "disk" : "none";

	if (!err && *size && !text_copy(out, *size + 1, name))
		err = -ERANGE;
	*size = strlen(name);
	return err;
}

/* Serves getxattr, or listxattr if `name` is NULL. */
static void read_xattrs(fuse_req_t request, fuse_ino_t ino, const char *name, size_t room)
{
	char *buffer = malloc(room + 1);
	size_t size = room;
	struct call call;
	int err;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	if (!buffer)
		err = -ENOMEM;
	else if (!name)
		err = engine_listxattr(call.engine, ino, buffer, &size);
	else if (!strcmp(name, LOCATE_XATTR))
		err = read_location(&call, ino, buffer, &size);
	else if (!strcmp(name, ASSURED_XATTR))
		err = read_assured_tier(&call, ino, buffer, &size);
	else
		err = text_starts_with(name, "user.")
		              ? engine_getxattr(call.engine, ino, name, buffer, &size)
		              : -ENODATA;
	if (err)
		call_end(&call, err);
	else
		call_replied(&call, room ? fuse_reply_buf(request, buffer, size)
		                         : fuse_reply_xattr(request, size));
	free(buffer);
}

static void op_listxattr(fuse_req_t request, fuse_ino_t ino, size_t room)
{
	read_xattrs(request, ino, NULL, room);
}

static void op_setxattr(fuse_req_t request, fuse_ino_t ino, const char *name, const char *value,
                        size_t size, int flags)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_setattr, ino, NULL);
	if (!text_starts_with(name, "user."))
		call_end(&call, -EOPNOTSUPP);
	else
		call_end(&call, call.done ? 0
		                          : engine_setxattr(call.engine, &call.caller, ino, name,
		                                            value, size, flags));
}

static void op_removexattr(fuse_req_t request, fuse_ino_t ino, const char *name)
{
	op_setxattr(request, ino, name, NULL, 0, 0);
}

void ops_add_names(struct fuse_lowlevel_ops *ops)
{
	ops->lookup = op_lookup;
	ops->forget = op_forget;
	ops->getattr = op_getattr;
	ops->setattr = op_setattr;
	ops->mknod = op_mknod;
	ops->mkdir = op_mkdir;
	ops->symlink = op_symlink;
	ops->link = op_link;
	ops->readlink = op_readlink;
	ops->unlink = op_unlink;
	ops->rmdir = op_rmdir;
	ops->rename = op_rename;
	ops->statfs = op_statfs;
	ops->getxattr = read_xattrs;
	ops->listxattr = op_listxattr;
	ops->setxattr = op_setxattr;
	ops->removexattr = op_removexattr;
}
