/*
 * Reading directories. A stream resumes after the last name that it returned, so an entry that is
 * not renamed or removed meanwhile appears exactly once. Entries carry no attributes (there is no
 * READDIRPLUS), because the engine needs to see each stat to steer prefetching.
 */
#include "fs/fuse/private.h"

#include "util/text.h"

#include <stdlib.h>

#define DOTS 2

static struct batch *batch_of(struct stream *stream)
{
	return &stream->batches[stream->current];
}

/* Moves to a batch that is yet to be loaded. */
static void begin_batch(struct stream *stream, uint64_t first, const char *after)
{
	struct batch *next = &stream->batches[!stream->current];

	*next = (struct batch){.first = first};
	text_copy(next->after, sizeof(next->after), after);
	order_stores();
	stream->current = !stream->current;
	order_stores();
}

static void op_opendir(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct attributes attributes;
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	int err = engine_getattr(call.engine, &call.caller, ino, &attributes);
	struct stream *stream = err ? NULL : handle_take(&call.mount->dirs);

	if (!stream) {
		call_end(&call, err ? err : -ENFILE);
		return;
	}
	begin_batch(stream, 0, "");
	file->fh = call.slot->handle = stream->entry.number;
	handle_publish(&stream->entry);
	mount_hand_over(call.mount);
	int sent = fuse_reply_open(request, file);

	if (sent)
		handle_remove(&call.mount->dirs, &stream->entry);
	call_replied(&call, sent);
}

static int load_batch(struct call *call, struct stream *stream)
{
	struct batch *batch = batch_of(stream);
	size_t count = DIR_BATCH;
	int err = engine_readdir(call->engine, &call->caller, call->event.ino, batch->after,
	                         stream->entries, &count);

	batch->count = (uint32_t)count;
	order_stores();
	batch->loaded = !err;
	return err;
}

/* Loads the batch that holds a position, unless the directory ends before it. */
static int seek_stream(struct call *call, struct stream *stream, uint64_t position)
{
	if (position < batch_of(stream)->first)
		begin_batch(stream, 0, "");
	for (;;) {
		const struct batch *batch = batch_of(stream);
		int err = batch->loaded ? 0 : load_batch(call, stream);

		if (err || batch->count < DIR_BATCH || position < batch->first + batch->count)
			return err;
		begin_batch(stream, batch->first + DIR_BATCH, stream->entries[DIR_BATCH - 1].name);
	}
}

static int fill(struct call *call, struct stream *stream, uint64_t offset, char *buffer,
                size_t room, size_t *used)
{
	static const char *const dot_names[DOTS] = {".", ".."};
	uint64_t dots[DOTS] = {call->event.ino};
	int err = seek_stream(call, stream, excess(offset, DOTS));
	const struct batch *batch = batch_of(stream);

	if (!err && offset < DOTS)
		err = engine_parent(call->engine, dots[0], &dots[1]);
	/* A reply never spans two batches, as the kernel may ask again for any part of it. */
	for (; !err && offset < DOTS + batch->first + batch->count; offset++) {
		const struct dir_entry *entry =
		        offset < DOTS ? NULL : &stream->entries[offset - DOTS - batch->first];
		struct stat stat = {.st_ino = entry ? entry->ino : dots[offset],
		                    .st_mode = entry ? entry->type : S_IFDIR};
		size_t size = fuse_add_direntry(call->request, buffer + *used, room - *used,
		                                entry ? entry->name : dot_names[offset], &stat,
		                                (off_t)offset + 1);

		if (size > room - *used)
			break;
		*used += size;
	}
	return err;
}

static void op_readdir(fuse_req_t request, fuse_ino_t ino, size_t room, off_t offset,
                       struct fuse_file_info *file)
{
	char *buffer = malloc(room);
	struct call call;
	size_t used = 0;

	call_begin(&call, request, MOUNT_OP_readdir, ino, NULL);
	struct stream *stream = handle_find(&call.mount->dirs, file->fh);
	int err = !stream ? -EBADF : !buffer ? -ENOMEM : 0;

	if (!err && !offset)
		begin_batch(stream, 0, "");
	if (!err)
		err = fill(&call, stream, (uint64_t)offset, buffer, room, &used);
	mount_hand_over(call.mount);
	if (err)
		call_end(&call, err);
	else
		call_replied(&call, fuse_reply_buf(request, buffer, used));
	free(buffer);
}

static void op_releasedir(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	struct stream *stream = handle_find(&call.mount->dirs, file->fh);

	if (stream)
		handle_remove(&call.mount->dirs, &stream->entry);
	call_end(&call, 0);
}

void ops_add_dirs(struct fuse_lowlevel_ops *ops)
{
	ops->opendir = op_opendir;
	ops->readdir = op_readdir;
	ops->releasedir = op_releasedir;
}
