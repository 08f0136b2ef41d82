/*
 * Operations on open files. File locks are left to the kernel, so they hold on this machine only.
 */
#include "fs/fuse/private.h"

#include <fcntl.h>

static struct handle *handle_of(const struct fuse_file_info *file)
{
	return (struct handle *)(uintptr_t)file->fh;
}

static void end_with_handle(struct call *call, struct handle *handle, int flags,
                            const struct fuse_entry_param *entry)
{
	struct mount *mount = call->mount;
	struct open_reply open_reply = {.handle = (uintptr_t)handle};
	struct handle_facts facts;
	enum route route = ROUTE_DAEMON;
	int err = engine_route(handle, mount->status.passthrough ? &mount->passthrough : NULL,
	                       &route, &open_reply.backing_id);

	if (err) {
		engine_close(handle);
		call_end(call, err);
		return;
	}
	engine_handle_facts(handle, &facts);
	/*
	 * The page cache would be a second copy in memory, but before Linux 6.6 a shared mapping
	 * needs it. It is then dropped at each open: FOPEN_KEEP_CACHE could serve stale bytes,
	 * because writes through libtierfs do not pass through the kernel.
	 */
	open_reply.direct = route != ROUTE_DIRECT && mount->kernel.direct_mmap;
	open_reply.no_flush = facts.class == CLASS_CACHE || (flags & O_ACCMODE) == O_RDONLY;
	call_hand_over(call);
	int sent = kernel_reply_open(call->request, entry, &open_reply);

	if (sent)
		engine_close(handle);
	call_replied(call, sent);
}

static void op_open(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct handle *handle;
	struct call call;

	call_begin(&call, request, MOUNT_OP_open, ino, NULL);
	int err = engine_open(call.engine, &call.caller, ino, file->flags & (O_ACCMODE | O_TRUNC),
	                      &handle);

	if (err)
		call_end(&call, err);
	else
		end_with_handle(&call, handle, file->flags, NULL);
}

static void op_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
	struct attributes attributes;
	struct handle *handle;
	struct call call;

	call_begin(&call, request, MOUNT_OP_create, parent, name);
	int err =
	        engine_create(call.engine, &call.caller, parent, name, mode, &attributes, &handle);

	if (err) {
		/*
		 * If the name appeared after its lookup, ESTALE makes the kernel look it up again
		 * and open it.
		 */
		call_end(&call, err == -EEXIST && !(file->flags & O_EXCL) ? -ESTALE : err);
		return;
	}
	struct fuse_entry_param entry = entry_of(&attributes);

	end_with_handle(&call, handle, O_RDWR, &entry);
}

static void reply_with_bytes(void *context, const void *data, size_t length)
{
	struct call *call = context;

	call->event.length = length;
	call_replied(call, fuse_reply_buf(call->request, data, length));
}

static void op_read(fuse_req_t request, fuse_ino_t ino, size_t length, off_t offset,
                    struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_read, ino, NULL);
	call.event.offset = (uint64_t)offset;
	int err = engine_read(handle_of(file), &call.caller, (uint64_t)offset, length,
	                      reply_with_bytes, &call);

	if (err)
		call_end(&call, err);
}

static void reply_written(void *context)
{
	struct call *call = context;

	call_replied(call, fuse_reply_write(call->request, call->event.length));
}

static void op_write(fuse_req_t request, fuse_ino_t ino, const char *data, size_t length,
                     off_t offset, struct fuse_file_info *file)
{
	struct handle *handle = handle_of(file);
	struct call call;
	int err;

	call_begin(&call, request, MOUNT_OP_write, ino, NULL);
	call.event.offset = (uint64_t)offset;
	call.event.length = length;
	/* With direct I/O the kernel sends no fsync for O_SYNC or O_DSYNC, so it is done here. */
	if (file->flags & O_DSYNC) {
		err = engine_write(handle, &call.caller, (uint64_t)offset, data, length);
		if (!err && !(err = engine_fsync(call.engine, &call.caller, ino)))
			reply_written(&call);
	} else {
		err = engine_write_behind(handle, &call.caller, (uint64_t)offset, data, length,
		                          reply_written, &call);
	}
	if (err)
		call_end(&call, err);
}

static void op_fallocate(fuse_req_t request, fuse_ino_t ino, int mode, off_t offset, off_t length,
                         struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	call_end(&call, engine_fallocate(handle_of(file), &call.caller, mode, (uint64_t)offset,
	                                 (uint64_t)length));
}

static void op_flush(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_flush, ino, NULL);
	call_end(&call, engine_flush(handle_of(file), &call.caller));
}

static void op_fsync(fuse_req_t request, fuse_ino_t ino, int data_only, struct fuse_file_info *file)
{
	struct call call;

	(void)data_only, (void)file;
	call_begin(&call, request, MOUNT_OP_fsync, ino, NULL);
	call_end(&call, engine_fsync(call.engine, &call.caller, ino));
}

static void op_release(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	engine_close(handle_of(file));
	call_end(&call, 0);
}

void ops_add_files(struct fuse_lowlevel_ops *ops)
{
	ops->open = op_open;
	ops->create = op_create;
	ops->read = op_read;
	ops->write = op_write;
	ops->fallocate = op_fallocate;
	ops->flush = op_flush;
	ops->fsync = op_fsync;
	ops->fsyncdir = op_fsync;
	ops->release = op_release;
}
