/*
 * Reading directories. A stream resumes after the last name that it returned, so an entry that is
 * not renamed or removed meanwhile appears exactly once. Entries carry no attributes (there is no
 * READDIRPLUS), because the engine needs to see each stat to steer prefetching.
 */
#include "fs/fuse/private.h"

#include <stdlib.h>

#define BATCH 256
#define DOTS 2

/* An open directory. It needs no lock, because the kernel sends its requests one at a time. */
struct stream {
	struct list link;
	struct dir_entry *entries;
	uint64_t first; /* the position of entries[0], not counting the dots */
	size_t count;
	bool at_end;
};

static struct stream *stream_of(const struct fuse_file_info *file)
{
	return (struct stream *)(uintptr_t)file->fh;
}

static void stream_free(struct mount *mount, struct stream *stream)
{
	pthread_mutex_lock(&mount->open_dirs_lock);
	list_remove(&stream->link);
	pthread_mutex_unlock(&mount->open_dirs_lock);
	free(stream->entries);
	free(stream);
}

static void op_opendir(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct attributes attributes;
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	int err = engine_getattr(call.engine, &call.caller, ino, &attributes);
	struct stream *stream = err ? NULL : calloc(1, sizeof(*stream));

	if (!stream) {
		call_end(&call, err ? err : -ENOMEM);
		return;
	}
	pthread_mutex_lock(&call.mount->open_dirs_lock);
	list_append(&call.mount->open_dirs, &stream->link);
	pthread_mutex_unlock(&call.mount->open_dirs_lock);
	file->fh = (uintptr_t)stream;
	call_hand_over(&call);
	int sent = fuse_reply_open(request, file);

	if (sent)
		stream_free(call.mount, stream);
	call_replied(&call, sent);
}

static void rewind_stream(struct stream *stream)
{
	stream->first = stream->count = 0;
	stream->at_end = false;
}

/* Loads the batch that holds a position, unless the directory ends before it. */
static int seek_stream(struct call *call, struct stream *stream, uint64_t position)
{
	if (!stream->entries && !(stream->entries = malloc(BATCH * sizeof(*stream->entries))))
		return -ENOMEM;
	if (position < stream->first)
		rewind_stream(stream);
	while (position >= stream->first + stream->count && !stream->at_end) {
		size_t count = BATCH;
		int err =
		        engine_readdir(call->engine, &call->caller, call->event.ino,
		                       stream->count ? stream->entries[stream->count - 1].name : "",
		                       stream->entries, &count);

		if (err) {
			rewind_stream(stream);
			return err;
		}
		stream->first += stream->count;
		stream->count = count;
		stream->at_end = count < BATCH;
	}
	return 0;
}

static int fill(struct call *call, struct stream *stream, uint64_t offset, char *buffer,
                size_t room, size_t *used)
{
	static const char *const dot_names[DOTS] = {".", ".."};
	uint64_t dots[DOTS] = {call->event.ino};
	int err = seek_stream(call, stream, excess(offset, DOTS));

	if (!err && offset < DOTS)
		err = engine_parent(call->engine, dots[0], &dots[1]);
	/* A reply never spans two batches, as the kernel may ask again for any part of it. */
	for (; !err && offset < DOTS + stream->first + stream->count; offset++) {
		const struct dir_entry *entry =
		        offset < DOTS ? NULL : &stream->entries[offset - DOTS - stream->first];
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
	if (!offset)
		rewind_stream(stream_of(file));
	int err = buffer ? fill(&call, stream_of(file), (uint64_t)offset, buffer, room, &used)
	                 : -ENOMEM;

	call_hand_over(&call);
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
	stream_free(call.mount, stream_of(file));
	call_end(&call, 0);
}

void ops_add_dirs(struct fuse_lowlevel_ops *ops)
{
	ops->opendir = op_opendir;
	ops->readdir = op_readdir;
	ops->releasedir = op_releasedir;
}

void ops_close_dirs(struct mount *mount)
{
	list_each (link, &mount->open_dirs)
		stream_free(mount, CONTAINER_OF(link, struct stream, link));
}
