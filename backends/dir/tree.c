/* The layout of the folder: directories for keys, markers, etags and tags. */
#include "backends/dir/private.h"
#include "util/io.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

/* This attribute holds format version 1, size, mtime, checksum and writer, in hexadecimal. */
#define TAGS_XATTR "user.tierfs.tags"
#define TAGS_SIZE 80
/* This one starts in the same way, and goes on as remote_attributes_format() does. */
#define ATTRIBUTES_XATTR "user.tierfs.attributes"
#define ATTRIBUTES_SIZE (TAGS_SIZE + 4 * REMOTE_ATTRIBUTE_SIZE)
#define LEAD_WORDS 3
/* This one says `keep`, or is absent. */
#define CLASS_XATTR "user.tierfs.class"
#define DIRECTORY_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)

/*
 * Fails if the root's filesystem type has changed. An unmounted share leaves an empty folder
 * behind, which must not be mistaken for a remote whose objects were all deleted.
 */
static int check_still_mounted(struct dir *dir, int fd, dev_t device)
{
	struct statfs filesystem;

	pthread_mutex_lock(&dir->lock);
	bool same = dir->device == device;

	pthread_mutex_unlock(&dir->lock);
	if (same)
		return 0;
	if (fstatfs(fd, &filesystem))
		return -errno;
	pthread_mutex_lock(&dir->lock);
	same = !dir->device || dir->filesystem_type == (long)filesystem.f_type;
	if (same) {
		dir->device = device;
		dir->filesystem_type = (long)filesystem.f_type;
	}
	pthread_mutex_unlock(&dir->lock);
	return same ? 0 : -ENXIO;
}

/* Every call opens the root again, so that a share may be remounted under a running daemon. */
static int open_root(struct dir *dir, int *fd, mode_t *mode)
{
	struct stat status;

	*fd = open(dir->root, DIRECTORY_FLAGS);
	if (*fd < 0)
		return errno == ENOENT || errno == ENOTDIR || errno == ELOOP ? -ENXIO : -errno;
	int err = fstat(*fd, &status) ? -errno : 0;

	if (!err) {
		*mode = status.st_mode & ACCESSPERMS;
		err = check_still_mounted(dir, *fd, status.st_dev);
	}
	if (err)
		close(*fd);
	return err;
}

int dir_open_child(int parent_fd, const char *name, int *fd)
{
	*fd = openat(parent_fd, name, DIRECTORY_FLAGS | O_NOFOLLOW);
	return *fd >= 0 ? 0 : -errno; /* a symlink gives ENOTDIR */
}

int dir_sync(int fd)
{
	return fsync(fd) && errno != EINVAL ? -errno : 0;
}

/*
 * After a failed fsync the kernel marks the directory clean, so a second one would succeed without
 * writing. Touching the directory makes the filesystem commit again. If touching it is not allowed,
 * the earlier change was not allowed either, and there is nothing to sync.
 */
int dir_sync_again(int fd)
{
	if (futimens(fd, NULL) && errno != EACCES && errno != EPERM && errno != EROFS)
		return -errno;
	return dir_sync(fd);
}

static int make_child(int parent_fd, const char *name, mode_t mode, int *fd)
{
	int err = mkdirat(parent_fd, name, mode) && errno != EEXIST ? -errno : dir_sync(parent_fd);

	/*
	 * Remove it again, because the next attempt assumes that an existing directory is synced.
	 */
	if (err)
		(void)unlinkat(parent_fd, name, AT_REMOVEDIR);
	return err ? err : dir_open_child(parent_fd, name, fd);
}

bool dir_name_is_reserved(const char *name)
{
	return text_starts_with(name, DIR_TMP_PREFIX) || strcmp(name, DIR_MARKER) == 0;
}

int dir_open_parent(struct dir *dir, const char *key, bool create, int *fd, const char **leaf)
{
	mode_t mode = 0;
	int err = open_root(dir, fd, &mode);

	for (const char *slash; !err && (slash = strchr(key, '/')); key = slash + 1) {
		char name[REMOTE_KEY_MAX + 1];
		int parent_fd = *fd;

		text_copy_part(name, sizeof(name), key, (size_t)(slash - key));
		if (!name[0] || !remote_path_is_plain(name) || dir_name_is_reserved(name))
			err = -EILSEQ;
		else
			err = dir_open_child(parent_fd, name, fd);
		if (err == -ENOENT && create)
			err = make_child(parent_fd, name, mode, fd);
		close(parent_fd);
	}
	if (err)
		*fd = -1;
	*leaf = key;
	return err;
}

const char *dir_file_name(const char *leaf)
{
	return *leaf ? leaf : DIR_MARKER;
}

int dir_sync_nearest(struct dir *dir, const char *key)
{
	char path[REMOTE_KEY_MAX + 1], *slash;
	const char *leaf;
	int fd, err;

	text_copy(path, sizeof(path), key);
	while ((err = dir_open_parent(dir, path, false, &fd, &leaf)) == -ENOENT &&
	       (slash = strrchr(path, '/')))
		*slash = '\0';
	if (err)
		return err;
	err = dir_sync_again(fd);
	close(fd);
	return err;
}

static bool remove_if_empty(struct dir *dir, const char *path)
{
	const char *name;
	int fd;

	if (dir_open_parent(dir, path, false, &fd, &name))
		return false;
	bool removed = unlinkat(fd, name, AT_REMOVEDIR) == 0;

	close(fd);
	return removed;
}

int dir_prune(struct dir *dir, const char *key)
{
	char path[REMOTE_KEY_MAX + 1];
	bool pruned = false;

	text_copy(path, sizeof(path), key);
	for (char *slash; (slash = strrchr(path, '/')); pruned = true) {
		*slash = '\0';
		if (!remove_if_empty(dir, path))
			break;
	}
	/* An empty directory that came back after a power loss would count as a marker. */
	return pruned ? dir_sync_nearest(dir, key) : 0;
}

void dir_describe(const struct stat *status, struct remote_object *out)
{
	uint64_t time =
	        (uint64_t)status->st_mtim.tv_sec * SECOND + (uint64_t)status->st_mtim.tv_nsec;

	*out = (struct remote_object){.size = (uint64_t)status->st_size, .mtime = (int64_t)time};
	text_format(out->etag, sizeof(out->etag), "%" PRIx64 "-%" PRIx64 "-%" PRIx64,
	            (uint64_t)status->st_ino, out->size, time);
	/* Like the etag, this is known before the file gets its name, and needs no attribute. */
	out->mark = (time ^ (uint64_t)status->st_ino << 32) | UINT64_C(1) << 63;
}

static int is_entry(void *context, int folder_fd, const char *name)
{
	(void)context;
	(void)folder_fd;
	(void)name;
	return 1;
}

int dir_describe_marker(int fd, struct remote_object *out)
{
	struct stat status;

	if (fstatat(fd, DIR_MARKER, &status, AT_SYMLINK_NOFOLLOW)) {
		int found = errno == ENOENT ? io_each_entry(fd, ".", is_entry, NULL) : -errno;

		if (found)
			return found < 0 ? found : -ENOENT;
		if (fstat(fd, &status))
			return -errno;
	}
	status.st_size = 0;
	dir_describe(&status, out);
	return 0;
}

/* Writes the prefix that valid tags of this version must have, and returns its length. */
static size_t write_tags_lead(const struct remote_object *object, char out[TAGS_SIZE])
{
	text_format(out, TAGS_SIZE, "1 %" PRIx64 " %" PRIx64 " ", object->size,
	            (uint64_t)object->mtime);
	return strlen(out);
}

void dir_store_tags(int fd, const struct remote_object *object)
{
	char text[TAGS_SIZE];
	size_t lead = write_tags_lead(object, text);

	text_format(text + lead, sizeof(text) - lead, "%" PRIx64 " %" PRIx64, object->tags.checksum,
	            object->tags.writer);
	if (object->tags.keep)
		(void)fsetxattr(fd, CLASS_XATTR, "keep", strlen("keep"), 0);
	if (object->tags.checksum || object->tags.writer)
		(void)fsetxattr(fd, TAGS_XATTR, text, strlen(text), 0);
}

int dir_store_attributes(int fd, const struct remote_object *object)
{
	char text[ATTRIBUTES_SIZE];

	if (!object->tags.attributes.given)
		return 0;
	remote_attributes_format(&object->tags.attributes, text + write_tags_lead(object, text));
	if (fsetxattr(fd, ATTRIBUTES_XATTR, text, strlen(text), 0) == 0)
		return 0;
	if (errno != ENOTSUP)
		return -errno;
	log_warn("the remote's filesystem has no user attributes, so modes, owners and mtimes do "
	         "not reach other nodes");
	return 0;
}

/* A file that another tool has changed in place keeps its mode and owner, but not its mtime. */
static int load_attributes(int fd, struct remote_object *object)
{
	char text[ATTRIBUTES_SIZE] = "", lead[TAGS_SIZE], *rest = text;

	if (fgetxattr(fd, ATTRIBUTES_XATTR, text, sizeof(text) - 1) < 0)
		return errno == ENODATA || errno == ENOTSUP || errno == ERANGE ? 0 : -errno;
	write_tags_lead(object, lead);
	bool unchanged = text_starts_with(text, lead);

	for (int i = 0; i < LEAD_WORDS; i++)
		strsep(&rest, " ");
	remote_attributes_parse(&object->tags.attributes, rest ? rest : "");
	object->tags.attributes.given &= unchanged ? REMOTE_ALL_ATTRIBUTES : ~REMOTE_MTIME;
	return 0;
}

static void load_checksum_and_writer(int fd, struct remote_object *object)
{
	char text[TAGS_SIZE] = "", expected[TAGS_SIZE], *end;
	size_t lead = write_tags_lead(object, expected);

	if (fgetxattr(fd, TAGS_XATTR, text, sizeof(text) - 1) < 0 ||
	    !text_starts_with(text, expected))
		return;
	struct remote_tags tags = {.checksum = strtoull(text + lead, &end, 16)};

	tags.writer = strtoull(end, &end, 16);
	tags.keep = fgetxattr(fd, CLASS_XATTR, NULL, 0) > 0;
	if (!*end)
		object->tags = tags;
}

int dir_load_tags(int fd, struct remote_object *object)
{
	load_checksum_and_writer(fd, object);
	int err = load_attributes(fd, object);

	object->has_all_tags = !err;
	return err;
}

int dir_load_tags_at(int parent_fd, const char *name, struct remote_object *object)
{
	int fd = openat(parent_fd, name, DIR_FILE_FLAGS);

	if (fd < 0)
		return -errno;
	int err = dir_load_tags(fd, object);

	close(fd);
	return err;
}
