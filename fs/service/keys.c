/* Resolves keys to files, with the permission checks that the kernel makes for the mount. */
#include "fs/service/private.h"

#include "util/text.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static bool is_dot(const char *name)
{
	return !name[0] || strcmp(name, ".") == 0;
}

static int look_up(struct session *session, const struct stat *parent, const char *name,
                   struct attributes *out)
{
	if (strcmp(name, "..") == 0)
		return -EINVAL;
	if (strlen(name) > NAME_MAX)
		return -ENAMETOOLONG;
	if (!engine_permits(&session->caller, parent, X_OK))
		return -EACCES;

	int err = engine_lookup(session->engine, &session->caller, parent->st_ino, name, out);

	return err == -ESTALE ? -ENOENT : err;
}

static int make_directory(struct session *session, const struct stat *parent, const char *name,
                          struct attributes *out)
{
	struct new_node node = {.mode = S_IFDIR | (0777 & ~session->umask)};

	if (!engine_permits(&session->caller, parent, W_OK | X_OK))
		return -EACCES;
	session->changed = true;

	int err = engine_make(session->engine, &session->caller, parent->st_ino, name, &node, out);

	return err == -EEXIST ? look_up(session, parent, name, out) : err;
}

/* Walks a path of directories from `at`, and leaves the last one in `at`. */
static int descend(struct session *session, const char *path, bool make, struct attributes *at)
{
	char copy[PATH_MAX], *rest = copy;

	text_copy(copy, sizeof(copy), path);
	for (const char *name; (name = strsep(&rest, "/"));) {
		struct stat parent = at->stat;

		if (is_dot(name))
			continue;

		int err = look_up(session, &parent, name, at);

		if (err == -ENOENT && make)
			err = make_directory(session, &parent, name, at);
		if (err)
			return err;
		if (!S_ISDIR(at->stat.st_mode))
			return S_ISLNK(at->stat.st_mode) ? -ELOOP : -ENOTDIR;
	}
	return 0;
}

static int resolve_directory(struct session *session, const char *key, size_t length, bool make)
{
	struct dir_cache *dir_cache = &session->dir_cache;
	struct attributes *at = &dir_cache->attributes;

	if (dir_cache->known && dir_cache->length == length &&
	    memcmp(dir_cache->text, key, length) == 0 && !(make && dir_cache->status))
		return dir_cache->status;
	memcpy(dir_cache->text, key, length);
	dir_cache->text[length] = '\0';
	dir_cache->length = length;
	dir_cache->known = true;

	int err = engine_getattr(session->engine, &session->caller, ENGINE_ROOT, at);

	if (!err)
		err = descend(session, session->base, make, at);
	if (!err)
		err = descend(session, dir_cache->text, make, at);
	dir_cache->status = err;
	return err;
}

static bool has_dot_dot(const char *key)
{
	for (const char *dots = key; (dots = strstr(dots, "..")); dots++)
		if ((dots == key || dots[-1] == '/') && (!dots[2] || dots[2] == '/'))
			return true;
	return false;
}

static int split_key(struct session *session, const char *key, bool make, const char **name)
{
	const char *slash = strrchr(key, '/');

	*name = slash ? slash + 1 : key;
	if (key[0] == '/' || has_dot_dot(key))
		return -EINVAL;
	if (strlen(*name) > NAME_MAX)
		return -ENAMETOOLONG;
	if (make && is_dot(*name))
		return -EISDIR;
	return resolve_directory(session, key, (size_t)(*name - key), make);
}

int session_find_parent(struct session *session, const char *key, bool make, struct stat *parent,
                        const char **name)
{
	int err = split_key(session, key, make, name);

	if (!err)
		*parent = session->dir_cache.attributes.stat;
	return err;
}

int session_find(struct session *session, const char *key, struct attributes *out)
{
	const char *name;
	int err = split_key(session, key, false, &name);

	if (err)
		return err;
	if (!is_dot(name))
		return look_up(session, &session->dir_cache.attributes.stat, name, out);
	*out = session->dir_cache.attributes;
	return 0;
}

int session_find_file(struct session *session, const char *key, int wanted, struct attributes *out)
{
	int err = session_find(session, key, out);

	if (err)
		return err;
	if (S_ISDIR(out->stat.st_mode))
		return -EISDIR;
	if (!S_ISREG(out->stat.st_mode))
		return S_ISLNK(out->stat.st_mode) ? -ELOOP : -ENXIO;
	return !wanted || engine_permits(&session->caller, &out->stat, wanted) ? 0 : -EACCES;
}

int session_find_directory(struct session *session, const char *key, int wanted,
                           struct attributes *out)
{
	int err = session_find(session, key, out);

	if (err)
		return err;
	if (!S_ISDIR(out->stat.st_mode))
		return S_ISLNK(out->stat.st_mode) ? -ELOOP : -ENOTDIR;
	return engine_permits(&session->caller, &out->stat, wanted) ? 0 : -EACCES;
}

static int open_once(struct session *session, const char *key, int flags,
                     struct attributes *attributes, struct handle **out)
{
	int err = session_find_file(session, key, flags == O_RDONLY ? R_OK : W_OK, attributes);

	return err ? err
	           : engine_open(session->engine, &session->caller, attributes->stat.st_ino, flags,
	                         out);
}

int session_open(struct session *session, const char *key, int flags, struct attributes *attributes,
                 struct handle **out)
{
	return RETRY_IF_REPLACED(open_once(session, key, flags, attributes, out));
}

int session_may_remove(const struct session *session, const struct stat *parent,
                       const struct stat *file)
{
	uid_t uid = session->caller.uid;

	if (!engine_permits(&session->caller, parent, W_OK | X_OK))
		return -EACCES;
	if ((parent->st_mode & S_ISVTX) && uid != 0 && uid != parent->st_uid && uid != file->st_uid)
		return -EPERM;
	return S_ISDIR(file->st_mode) ? -EISDIR : 0;
}

/* A put overwrites a file and replaces its name, so it needs the permissions for both. */
int session_may_put(struct session *session, const struct stat *parent, const char *name)
{
	struct attributes old;

	if (session->caller.uid == 0)
		return 0;
	if (!engine_permits(&session->caller, parent, W_OK | X_OK))
		return -EACCES;

	int err = look_up(session, parent, name, &old);

	if (err)
		return err == -ENOENT ? 0 : err;
	if (!engine_permits(&session->caller, &old.stat, W_OK))
		return -EACCES;
	return session_may_remove(session, parent, &old.stat);
}
