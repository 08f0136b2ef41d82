/*
 * Listing a folder in pages. Directories have no order to resume from, and offsets into them do
 * not survive a reopening everywhere. So a listing keeps its directories open between pages, in a
 * cursor that the token names: every entry is read once, and memory follows the tree's depth.
 *
 * A token whose cursor is gone starts the listing again. That repeats keys, but never omits one.
 */
#include "backends/dir/private.h"
#include "util/log.h"
#include "util/text.h"

#include <assert.h>
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PAGE_KEYS 1000
#define DEPTH_MAX (REMOTE_KEY_MAX / 2 + 1)
#define TOKEN_SIZE 40
#define ABANDONED_AFTER (60 * SECOND)
/* A tmp file that has not grown for this long belongs to a node that died. */
#define MAX_TMP_AGE (86400 * SECOND)

enum found_kind { FOUND_OBJECT, FOUND_PREFIX, FOUND_UNREADABLE };

struct found {
	char *key;
	enum found_kind kind;
	struct remote_object object;
};

struct dir_cursor {
	uint64_t id;
	int64_t used_at;
	uint64_t keys_given;
	struct level {
		DIR *stream;
		size_t path_length;
	} levels[DEPTH_MAX];
	size_t depth;
	char path[REMOTE_KEY_MAX + NAME_MAX + 2];
	/* The page being built. It is kept until the visitor has accepted all of it. */
	struct found *page;
	size_t count;
	uint64_t page_number;
};

struct walk {
	struct dir *dir;
	const struct remote_listing *listing;
	struct dir_cursor *cursor;
};

static void clear_page(struct dir_cursor *cursor)
{
	while (cursor->count)
		free(cursor->page[--cursor->count].key);
	free(cursor->page);
	cursor->page = NULL;
}

static void cursor_free(struct dir_cursor *cursor)
{
	if (!cursor)
		return;
	clear_page(cursor);
	while (cursor->depth)
		closedir(cursor->levels[--cursor->depth].stream);
	free(cursor);
}

void dir_close_cursors(struct dir *dir)
{
	for (size_t i = 0; i < DIR_CURSORS_MAX; i++)
		cursor_free(dir->cursors[i]);
}

static void name_cursor(const struct dir_cursor *cursor, char out[TOKEN_SIZE])
{
	text_format(out, TOKEN_SIZE, "%" PRIx64 ".%" PRIx64, cursor->id, cursor->page_number);
}

static struct dir_cursor *take_cursor(struct dir *dir, const char *token)
{
	struct dir_cursor *cursor = NULL;
	char name[TOKEN_SIZE];

	pthread_mutex_lock(&dir->lock);
	for (size_t i = 0; i < DIR_CURSORS_MAX && !cursor; i++) {
		if (!dir->cursors[i])
			continue;
		name_cursor(dir->cursors[i], name);
		if (strcmp(name, token) == 0) {
			cursor = dir->cursors[i];
			dir->cursors[i] = NULL;
		}
	}
	pthread_mutex_unlock(&dir->lock);
	return cursor;
}

/*
 * Ranks a cursor by the work that evicting it would waste, so that many short listings cannot evict
 * a long one.
 */
static uint64_t eviction_cost(const struct dir_cursor *cursor, int64_t now)
{
	return !cursor ? 0 : now - cursor->used_at > ABANDONED_AFTER ? 1 : 2 + cursor->keys_given;
}

static bool is_cheaper(const struct dir_cursor *a, const struct dir_cursor *b, int64_t now)
{
	if (a && b && eviction_cost(a, now) == eviction_cost(b, now))
		return a->used_at < b->used_at;
	return eviction_cost(a, now) < eviction_cost(b, now);
}

static void park_cursor(struct dir *dir, struct dir_cursor *cursor)
{
	int64_t now = cursor->used_at = clock_now();
	size_t slot = 0;

	pthread_mutex_lock(&dir->lock);
	for (size_t i = 1; i < DIR_CURSORS_MAX; i++)
		if (is_cheaper(dir->cursors[i], dir->cursors[slot], now))
			slot = i;
	struct dir_cursor *dropped = dir->cursors[slot];

	dir->cursors[slot] = cursor;
	pthread_mutex_unlock(&dir->lock);
	cursor_free(dropped);
}

static bool is_before_start(const struct walk *walk)
{
	const char *after = walk->listing->start_after;

	return after && strcmp(walk->cursor->path, after) <= 0;
}

/* Adds the current path to the page. `object` is NULL unless it is one. */
static int add(const struct walk *walk, enum found_kind kind, const struct remote_object *object)
{
	struct dir_cursor *cursor = walk->cursor;

	if (object && is_before_start(walk))
		return 0;
	struct found *found = &cursor->page[cursor->count];

	*found = (struct found){.key = strdup(cursor->path), .kind = kind};
	if (!found->key)
		return -ENOMEM;
	if (object)
		found->object = *object;
	cursor->count++;
	return 0;
}

/* Takes over the descriptor of the directory at the current path. */
static int enter(const struct walk *walk, int fd)
{
	struct dir_cursor *cursor = walk->cursor;
	struct remote_object marker;
	DIR *stream = fdopendir(fd);

	if (!stream) {
		int err = -errno;

		close(fd);
		return err;
	}
	assert(cursor->depth < DEPTH_MAX);
	cursor->levels[cursor->depth++] = (struct level){stream, strlen(cursor->path)};
	if (!cursor->path[0] || !text_starts_with(cursor->path, walk->listing->prefix))
		return 0;
	int err = dir_describe_marker(fd, &marker);

	return err == -ENOENT ? 0 : err ? err : add(walk, FOUND_OBJECT, &marker);
}

static int take_directory(const struct walk *walk, int parent_fd, const char *name)
{
	char *path = walk->cursor->path;
	size_t length = strlen(path);
	int fd;

	if (length >= REMOTE_KEY_MAX)
		return -ENAMETOOLONG;
	memcpy(path + length, "/", 2);
	if (is_before_start(walk) && !text_starts_with(walk->listing->start_after, path))
		return 0; /* everything in it sorts before start_after too */
	if (walk->listing->shallow)
		return add(walk, FOUND_PREFIX, NULL);
	int err = dir_open_child(parent_fd, name, &fd);

	return err ? err : enter(walk, fd);
}

static void sweep_if_stale(struct dir *dir, int parent_fd, const char *name)
{
	struct remote_object file;
	struct stat status;

	if (dir->remote.read_only || !text_starts_with(name, DIR_TMP_PREFIX) ||
	    fstatat(parent_fd, name, &status, AT_SYMLINK_NOFOLLOW) || !S_ISREG(status.st_mode))
		return;
	dir_describe(&status, &file);
	if (file.mtime < meter_clock(&dir->remote.meter) - MAX_TMP_AGE)
		(void)unlinkat(parent_fd, name, 0);
}

static int take_entry(const struct walk *walk, int parent_fd, const struct dirent *entry)
{
	const char *path = walk->cursor->path, *name = entry->d_name;
	struct remote_object object;
	struct stat status;

	if (!remote_path_is_plain(name) || !text_starts_with(path, walk->listing->prefix))
		return 0;
	if (dir_name_is_reserved(name)) {
		sweep_if_stale(walk->dir, parent_fd, name);
		return 0;
	}
	if (strlen(path) > REMOTE_KEY_MAX || !text_is_utf8(name, strlen(name)))
		return -ENAMETOOLONG;
	if (entry->d_type == DT_DIR)
		return take_directory(walk, parent_fd, name);
	if (entry->d_type == DT_REG && is_before_start(walk))
		return 0;
	if (fstatat(parent_fd, name, &status, AT_SYMLINK_NOFOLLOW))
		return -errno;
	if (S_ISDIR(status.st_mode))
		return take_directory(walk, parent_fd, name);
	/*
	 * A symlink may replace a directory that was moved, so its keys are unknown and not absent.
	 */
	if (S_ISLNK(status.st_mode)) {
		memcpy(walk->cursor->path + strlen(path), "/", 2);
		return add(walk, FOUND_UNREADABLE, NULL);
	}
	dir_describe(&status, &object);
	/* New attributes leave the version as it is, and show only in the ctime. */
	if (S_ISREG(status.st_mode) && status.st_ctim.tv_sec > status.st_mtim.tv_sec)
		(void)dir_load_tags_at(parent_fd, name, &object);
	return S_ISREG(status.st_mode) ? add(walk, FOUND_OBJECT, &object) : 0;
}

/* Whether an error is about one file or directory, rather than the share or this process. */
static bool is_local_fault(int err)
{
	return err == -EACCES || err == -EPERM || err == -EIO || err == -EUCLEAN ||
	       err == -EBADMSG || err == -ELOOP;
}

/* Reports a path as unreadable, so that one lost+found does not fail every listing. */
static int skip_unreadable(const struct walk *walk, int err)
{
	log_warn("cannot read %s/%s: %s; what is known of it stays as it is", walk->dir->root,
	         walk->cursor->path, strerror(-err));
	return add(walk, FOUND_UNREADABLE, NULL);
}

/* NFS says ESTALE both of a directory that another node removed and of a share in trouble. */
static bool was_removed(const struct walk *walk, const struct level *level, int err)
{
	const char *leaf;
	int fd = -1;

	if (err != -ESTALE)
		return err == -ENOENT;
	walk->cursor->path[level->path_length] = '\0';
	err = dir_open_parent(walk->dir, walk->cursor->path, false, &fd, &leaf);
	if (!err)
		close(fd);
	return err == -ENOENT;
}

/* Adds at most one key to the page. */
static int step(const struct walk *walk)
{
	struct dir_cursor *cursor = walk->cursor;
	const struct level *level = &cursor->levels[cursor->depth - 1];

	errno = 0;
	const struct dirent *entry = readdir(level->stream);

	if (!entry) {
		int err = -errno;

		cursor->path[level->path_length] = '\0';
		if (is_local_fault(err) && cursor->depth > 1)
			err = skip_unreadable(walk, err);
		if (err && !was_removed(walk, level, err))
			return err;
		closedir(level->stream);
		cursor->depth--;
		return 0;
	}
	text_copy(cursor->path + level->path_length, NAME_MAX + 1, entry->d_name);
	int err = take_entry(walk, dirfd(level->stream), entry);

	if (is_local_fault(err))
		return skip_unreadable(walk, err);
	if (err == -ENAMETOOLONG)
		log_warn("leaving out %s/%s: a key is UTF-8 of up to 1024 bytes", walk->dir->root,
		         cursor->path);
	else if (err != -ENOTDIR && !was_removed(walk, level, err))
		return err;
	return 0;
}

static int begin_walk(const struct walk *walk)
{
	const char *prefix = walk->listing->prefix, *leaf;
	int fd, err = dir_open_parent(walk->dir, prefix, false, &fd, &leaf);

	pthread_mutex_lock(&walk->dir->lock);
	walk->cursor->id = ++walk->dir->cursors_made;
	pthread_mutex_unlock(&walk->dir->lock);
	if (err == -ENOENT || err == -ENAMETOOLONG || err == -EILSEQ)
		return 0;
	const char *slash = strrchr(prefix, '/');

	text_copy_part(walk->cursor->path, sizeof(walk->cursor->path), prefix,
	               slash ? (size_t)(slash - prefix) + 1 : 0);
	/* The obstacle may be a symlink. If it is a file, a listing of its parent reports that. */
	if (err == -ENOTDIR)
		return add(walk, FOUND_UNREADABLE, NULL);
	return err ? err : enter(walk, fd);
}

/* Fails with a plain -errno. A cancellation only leaves the page unfinished. */
static int fill_page(const struct walk *walk, const struct cancel *cancel)
{
	struct dir_cursor *cursor = walk->cursor;
	unsigned asked = walk->listing->max_keys;
	size_t wanted = asked && asked < PAGE_KEYS ? asked : PAGE_KEYS;

	if (!cursor->page)
		cursor->page = malloc(PAGE_KEYS * sizeof(*cursor->page));
	int err = !cursor->page ? -ENOMEM : cursor->id ? 0 : begin_walk(walk);

	while (!err && cursor->depth && cursor->count < wanted && !cancel_check(cancel)) {
		err = step(walk);
		meter_progress(&walk->dir->remote.meter);
	}
	return err;
}

static int deliver_page(struct dir_cursor *cursor, struct remote_listing *listing)
{
	char name[TOKEN_SIZE], *token = NULL;

	for (size_t i = 0; i < cursor->count; i++) {
		const struct found *found = &cursor->page[i];
		int err = 0;

		if (found->kind == FOUND_UNREADABLE)
			listing->unreadable(listing->context, found->key);
		else
			err = listing->visit(listing->context, found->key,
			                     found->kind == FOUND_OBJECT ? &found->object : NULL);
		if (err)
			return err;
	}
	cursor->keys_given += cursor->count;
	cursor->page_number++;
	clear_page(cursor);
	name_cursor(cursor, name);
	if (cursor->depth) {
		token = strdup(name);
		if (!token)
			return -ENOMEM;
	}
	free(listing->token);
	listing->token = token;
	return 0;
}

/* The state of reading one page. */
struct page_read {
	char prefix[REMOTE_KEY_MAX + 1], start_after[REMOTE_KEY_MAX + 1];
	bool shallow, resumed;
	unsigned max_keys;
	struct dir_cursor *cursor; /* NULL once it has failed */
};

static int read_page(struct dir *dir, struct remote_call *call, void *state)
{
	struct page_read *read = state;
	struct remote_listing listing = {.prefix = read->prefix,
	                                 .start_after =
	                                         read->start_after[0] ? read->start_after : NULL,
	                                 .shallow = read->shallow,
	                                 .max_keys = read->max_keys};

	dir_begin(dir);
	int err = fill_page(&(struct walk){dir, &listing, read->cursor}, call->cancel);

	if (err) {
		cursor_free(read->cursor);
		read->cursor = NULL;
		err = dir_fail(dir, call, err, "list", read->prefix);
	}
	return dir_end(dir, REMOTE_KIND_list, err, 0);
}

/* After a page that was not delivered, the caller's token still names the cursor. */
static void keep_for_retry(struct dir *dir, void *state)
{
	const struct page_read *read = state;

	if (read->cursor && read->resumed)
		park_cursor(dir, read->cursor);
	else
		cursor_free(read->cursor);
}

int dir_list(struct remote *remote, struct remote_call *call, struct remote_listing *listing)
{
	static const struct dir_operation list = {sizeof(struct page_read), read_page,
	                                          keep_for_retry};
	struct dir *dir = dir_of(remote);
	struct page_read read = {.shallow = listing->shallow,
	                         .max_keys = listing->max_keys,
	                         .cursor =
	                                 listing->token ? take_cursor(dir, listing->token) : NULL};

	text_copy(read.prefix, sizeof(read.prefix), listing->prefix);
	if (listing->start_after)
		text_copy(read.start_after, sizeof(read.start_after), listing->start_after);
	read.resumed = read.cursor != NULL;
	if (!read.resumed && !(read.cursor = calloc(1, sizeof(*read.cursor))))
		return -ENOMEM;
	int err = dir_run(dir, call, &list, &read);

	if (!err)
		err = remote_cancelled(call->cancel, &call->problem);
	if (!err)
		err = deliver_page(read.cursor, listing);
	if (err)
		keep_for_retry(dir, &read);
	else if (listing->token)
		park_cursor(dir, read.cursor);
	else
		cursor_free(read.cursor);
	return err;
}
