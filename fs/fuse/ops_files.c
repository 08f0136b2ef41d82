/*
 * Operations on open files. File locks are left to the kernel, so they hold on this machine only.
 */
#include "fs/fuse/private.h"

#include "fs/fuse/retries.h"

#include <fcntl.h>

/* NULL if the file was lost with an earlier server. */
static struct handle *file_handle(struct mount *mount, uint64_t number)
{
	const struct file_entry *file = handle_find(&mount->files, number);
	struct handle *handle = file ? file->handle : NULL;

	/* Another worker will change the entry, when the file is released. */
	mount_hand_over(mount);
	return handle;
}

/*
 * The entry goes before the handle, since the next server would open the file again for it. But it
 * must outlast an append that is still being copied, which that server would have to finish.
 */
static void close_file(struct mount *mount, struct file_entry *file)
{
	struct handle *handle = file->handle;

	if (handle && file->writable)
		engine_await_append(handle);
	handle_remove(&mount->files, &file->entry);
	if (handle)
		engine_close(handle);
}

static void end_with_handle(struct call *call, struct handle *handle, int flags,
                            const struct fuse_entry_param *entry)
{
	struct mount *mount = call->mount;
	struct file_entry *file = handle_take(&mount->files);
	struct open_reply open_reply = {0};
	struct handle_facts facts;
	enum route route = ROUTE_DAEMON;

	if (!file) {
		engine_close(handle);
		call_end(call, -ENFILE);
		return;
	}
	file->handle = handle;
	file->writable = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
	file->readable = (flags & O_ACCMODE) != O_WRONLY;
	int err = engine_route(handle, mount->status.passthrough ? &mount->passthrough : NULL,
	                       &route, &open_reply.backing_id);

	if (err) {
		close_file(mount, file);
		call_end(call, err);
		return;
	}
	/* A reader with O_DIRECT would never fill or use the copy that is charged for it. */
	bool never_cached = mount->status.passthrough || (flags & O_DIRECT && !file->writable);
	enum caching caching = never_cached ? CACHING_NONE : engine_choose_caching(handle);

	engine_handle_facts(handle, &facts);
	call->event.served_by = file->writable ? TIER_NONE : facts.served_by;
	file->ino = facts.ino;
	file->backing_id = open_reply.backing_id;
	file->route = (uint8_t)route;
	file->cached = caching != CACHING_NONE;
	open_reply.handle = call->slot->handle = file->entry.number;
	handle_publish(&file->entry);
	/* Before Linux 6.6 a shared mapping needs the page cache, so every handle then uses it. */
	open_reply.direct = route != ROUTE_DIRECT && !file->cached &&
	                    mount->connection->init.agreed.direct_mmap;
	open_reply.keep_cache = caching == CACHING_KEEP;
	open_reply.no_flush = facts.class == CLASS_CACHE || (flags & O_ACCMODE) == O_RDONLY;
	mount_hand_over(mount);
	int sent = kernel_reply_open(call->request, entry, &open_reply);

	if (sent)
		close_file(mount, file);
	call_replied(call, sent);
}

static void op_open(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct handle *handle;
	struct call call;

	call_begin(&call, request, MOUNT_OP_open, ino, NULL);
	int flags = file->flags & (O_ACCMODE | O_TRUNC | O_DIRECT);

	/* A file that has been truncated already is only opened, and still as by a writer. */
	if (call.done)
		flags = (flags & O_WRONLY ? O_WRONLY : O_RDWR) | O_CREAT;
	int err = engine_open(call.engine, &call.caller, ino, flags, &handle);

	err = retry_after_open(call.caller.thread, ino, err);
	if (err)
		call_end(&call, err);
	else
		end_with_handle(&call, handle, flags, NULL);
}

static int open_created(struct call *call, struct attributes *attributes, struct handle **out)
{
	uint64_t ino = call->slot->receipt.ino;
	int err = engine_getattr(call->engine, &call->caller, ino, attributes);

	return err ? err : engine_open(call->engine, &call->caller, ino, O_RDWR | O_CREAT, out);
}

static void op_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
	struct attributes attributes;
	struct handle *handle;
	struct call call;

	call_begin(&call, request, MOUNT_OP_create, parent, name);
	int err = call.done ? open_created(&call, &attributes, &handle)
	                    : engine_create(call.engine, &call.caller, parent, name, mode,
	                                    &attributes, &handle);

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
	/* The memory file is made now, while the client is still waking up. */
	engine_expect_write(call.engine, entry.ino);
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
	struct handle *handle = file_handle(call.mount, file->fh);
	int err = handle ? engine_read(handle, &call.caller, (uint64_t)offset, length,
	                               reply_with_bytes, &call)
	                 : -EIO;

	if (err)
		call_end(&call, err);
}

static void reply_written(void *context)
{
	struct call *call = context;

	call->slot->answered = true;
	order_stores();
	call_replied(call, fuse_reply_write(call->request, call->event.length));
}

/* With direct I/O the kernel sends no fsync for O_SYNC or O_DSYNC, so it is done here. */
static int write_then_reply(struct call *call, struct handle *handle, const char *data, bool sync)
{
	const struct mount_event *write = &call->event;
	int err = call->done
	                  ? 0
	                  : engine_write(handle, &call->caller, write->offset, data, write->length);

	if (!err && sync)
		err = engine_fsync(call->engine, &call->caller, write->ino);
	if (!err)
		reply_written(call);
	return err;
}

static void op_write(fuse_req_t request, fuse_ino_t ino, const char *data, size_t length,
                     off_t offset, struct fuse_file_info *file)
{
	struct call call;
	int err = -EIO;

	call_begin(&call, request, MOUNT_OP_write, ino, NULL);
	call.event.offset = (uint64_t)offset;
	call.event.length = length;
	struct handle *handle = file_handle(call.mount, file->fh);

	if (handle && (call.done || file->flags & O_DSYNC))
		err = write_then_reply(&call, handle, data, file->flags & O_DSYNC);
	else if (handle)
		err = engine_write_behind(handle, &call.caller, (uint64_t)offset, data, length,
		                          reply_written, &call);
	/* The last server has told the writer that these bytes were stored. */
	if (err && call.slot->answered)
		engine_fail_writers(call.engine, ino);
	if (err)
		call_end(&call, err);
}

static void op_fallocate(fuse_req_t request, fuse_ino_t ino, int mode, off_t offset, off_t length,
                         struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	struct handle *handle = file_handle(call.mount, file->fh);

	call_end(&call, handle ? engine_fallocate(handle, &call.caller, mode, (uint64_t)offset,
	                                          (uint64_t)length)
	                       : -EIO);
}

static void op_flush(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_flush, ino, NULL);
	struct handle *handle = file_handle(call.mount, file->fh);

	call_end(&call, handle ? engine_flush(handle, &call.caller) : -EIO);
}

static void op_fsync(fuse_req_t request, fuse_ino_t ino, int data_only, struct fuse_file_info *file)
{
	struct call call;

	(void)data_only, (void)file;
	call_begin(&call, request, MOUNT_OP_fsync, ino, NULL);
	call_end(&call, engine_fsync(call.engine, &call.caller, ino));
}

void file_release(struct mount *mount, uint64_t number)
{
	struct file_entry *file = handle_find(&mount->files, number);

	if (file)
		close_file(mount, file);
}

static void op_release(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	file_release(call.mount, file->fh);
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
