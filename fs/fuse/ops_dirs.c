/*
 * Reading directories. A stream resumes after the name that an offset stands for, so an entry that
 * is not renamed or removed meanwhile appears exactly once. Entries carry no attributes (there is
 * no READDIRPLUS), because the engine needs to see each stat to steer prefetching.
 */
#include "fs/fuse/cookies.h"

#include "util/text.h"

#include <stdlib.h>

#define DOTS 2
#define DIR_BATCH 232
#define SMALLEST_ENTRY 32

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
	stream_init(stream, ino);
	file->fh = call.slot->handle = stream->entry.number;
	handle_publish(&stream->entry);
	mount_hand_over(call.mount);
	int sent = fuse_reply_open(request, file);

	if (sent)
		stream_free(&call.mount->dirs, stream);
	call_replied(&call, sent);
}

/* The reply to one request. */
struct page {
	struct call *call;
	char *buffer;
	size_t room, used;
};

static bool has_room(const struct page *page, const char *name)
{
	return fuse_add_direntry(page->call->request, NULL, 0, name, NULL, 0) <=
	       page->room - page->used;
}

static void add_entry(struct page *page, const char *name, uint64_t ino, mode_t type,
                      uint64_t next_offset)
{
	page->used += fuse_add_direntry(
	        page->call->request, page->buffer + page->used, page->room - page->used, name,
	        &(struct stat){.st_ino = ino, .st_mode = type}, (off_t)next_offset);
}

/*
 * Finds the name for a cookie that the log lacks, by counting from the start. That is right for a
 * directory that has not changed, even if the cookie is another stream's.
 */
static int count_names(struct call *call, uint64_t cookie, struct dir_entry *entries,
                       char name[NAME_MAX + 1])
{
	for (size_t count = DIR_BATCH; cookie && count; cookie -= count) {
		count = min_u64(cookie, DIR_BATCH);
		int err = engine_readdir(call->engine, &call->caller, call->event.ino, name,
		                         entries, &count);

		if (err)
			return err;
		if (count)
			text_copy(name, NAME_MAX + 1, entries[count - 1].name);
	}
	return 0;
}

static int fill(struct page *page, struct stream *stream, uint64_t offset,
                struct dir_entry *entries)
{
	static const char *const dot_names[DOTS] = {".", ".."};
	struct call *call = page->call;
	struct cursor cursor = cursor_at(&call->mount->dirs, stream, excess(offset, DOTS));
	size_t count = min_u64(page->room / SMALLEST_ENTRY, DIR_BATCH);
	uint64_t dots[DOTS] = {call->event.ino};
	char after[NAME_MAX + 1] = "";
	int err = cursor.name ? 0 : count_names(call, cursor.cookie, entries, after);

	if (!err)
		err = engine_readdir(call->engine, &call->caller, dots[0],
		                     cursor.name ? cursor.name : after, entries, &count);
	if (!err && offset < DOTS)
		err = engine_parent(call->engine, dots[0], &dots[1]);
	for (; !err && offset < DOTS; offset++) {
		if (!has_room(page, dot_names[offset]))
			return 0;
		add_entry(page, dot_names[offset], dots[offset], S_IFDIR, offset + 1);
	}
	for (size_t i = 0; !err && i < count && has_room(page, entries[i].name); i++) {
		err = cursor_advance(&cursor, entries[i].name);
		if (!err)
			add_entry(page, entries[i].name, entries[i].ino, entries[i].type,
			          DOTS + cursor.cookie);
	}
	return err;
}

static void op_readdir(fuse_req_t request, fuse_ino_t ino, size_t room, off_t offset,
                       struct fuse_file_info *file)
{
	struct call call;
	struct page page = {&call, malloc(room), room, 0};
	struct dir_entry *entries = malloc(DIR_BATCH * sizeof(*entries));

	call_begin(&call, request, MOUNT_OP_readdir, ino, NULL);
	struct stream *stream = handle_find(&call.mount->dirs, file->fh);
	int err = !stream ? -EBADF : !page.buffer || !entries ? -ENOMEM : 0;

	if (!err)
		err = fill(&page, stream, (uint64_t)offset, entries);
	mount_hand_over(call.mount);
	if (err)
		call_end(&call, err);
	else
		call_replied(&call, fuse_reply_buf(request, page.buffer, page.used));
	free(page.buffer);
	free(entries);
}

static void op_releasedir(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
	struct call call;

	call_begin(&call, request, MOUNT_OP_other, ino, NULL);
	struct stream *stream = handle_find(&call.mount->dirs, file->fh);

	if (stream)
		stream_free(&call.mount->dirs, stream);
	call_end(&call, 0);
}

void ops_add_dirs(struct fuse_lowlevel_ops *ops)
{
	ops->opendir = op_opendir;
	ops->readdir = op_readdir;
	ops->releasedir = op_releasedir;
}
