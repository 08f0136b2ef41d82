/*
 * The bucket's layout. A listing shows nothing but keys, so a key alone says what a thing is:
 *
 *   PATH                              a file
 *   PATH.tierfs-symlink               a symlink; the body is its target
 *   PATH/                             a directory that is, or once was, empty
 *   .tierfs/settings/PATH/.settings   a directory with settings; the body is their text
 *   .tierfs/settings/PATH/.settings2  the rest of those settings (extension.h)
 *
 * Folders, and some S3 servers, also show a marker for any directory that is empty, even if only in
 * the middle of an upload or a deletion. Such a marker vanishes with the directory's last object.
 */
#include "cache/node/private.h"

#include "util/text.h"

#define SETTINGS_NAME ".settings"

static enum key_kind kind_of(mode_t mode, bool has_settings)
{
	if (S_ISDIR(mode))
		return has_settings ? KEY_SETTINGS : KEY_MARKER;
	return S_ISLNK(mode) ? KEY_SYMLINK : KEY_FILE;
}

int key_for(const char *path, enum key_kind kind, char key[KEY_SIZE])
{
	const char *slash = path[0] && (kind == KEY_MARKER || kind == KEY_SETTINGS) ? "/" : "";
	const char *suffix = kind == KEY_SYMLINK ? SYMLINK_SUFFIX : "";

	if (kind == KEY_SETTINGS)
		suffix = SETTINGS_NAME;
	return text_format(key, KEY_SIZE, "%s%s%s%s", kind == KEY_SETTINGS ? SETTINGS_PREFIX : "",
	                   path, slash, suffix)
	               ? 0
	               : -ENAMETOOLONG;
}

int key_of(const struct engine *engine, const struct node *node, char key[KEY_SIZE])
{
	enum key_kind kind = kind_of(node->row.mode, node->row.text), parsed;
	char path[KEY_SIZE];
	int err = node_path(node, path, sizeof(path));

	if (!err)
		err = key_for(path, kind, key);
	if (err)
		return err;
	if (engine->remote && strlen(key) > remote_key_room(engine->remote))
		return -ENAMETOOLONG;
	if (!text_is_utf8(key, strlen(key)))
		return -EILSEQ;
	/* A name such as a.tierfs-symlink gives a key that would be read as something else. */
	return key_parse(key, path, &parsed) || parsed != kind ? -EINVAL : 0;
}

/* Whether each component is a possible name, and the first is not the reserved one. */
static bool is_path(const char *path)
{
	for (const char *name = path;; name++) {
		size_t length = strcspn(name, "/");

		if (!length || length > NAME_MAX || (length <= 2 && strspn(name, ".") == length))
			return false;
		if (name == path && length == strlen(RESERVED_NAME) &&
		    text_starts_with(name, RESERVED_NAME))
			return false;
		name += length;
		if (!*name)
			return true;
	}
}

static bool cut_suffix(char *text, const char *suffix)
{
	bool present = text_ends_with(text, suffix);

	if (present)
		text[strlen(text) - strlen(suffix)] = '\0';
	return present;
}

int key_parse(const char *key, char path[KEY_SIZE], enum key_kind *kind)
{
	bool settings = text_starts_with(key, SETTINGS_PREFIX);

	if (!text_copy(path, KEY_SIZE, key + (settings ? strlen(SETTINGS_PREFIX) : 0)))
		return -EINVAL;
	if (settings) {
		*kind = KEY_SETTINGS;
		if (!strcmp(path, SETTINGS_NAME)) {
			path[0] = '\0';
			return 0;
		}
		if (!cut_suffix(path, "/" SETTINGS_NAME))
			return -EINVAL;
	} else if (cut_suffix(path, "/")) {
		*kind = KEY_MARKER;
	} else {
		*kind = cut_suffix(path, SYMLINK_SUFFIX) ? KEY_SYMLINK : KEY_FILE;
	}
	return is_path(path) ? 0 : -EINVAL;
}

/* Leaves *node at the last node along the key's path, even after a failed lookup. */
static int descend(struct engine *engine, const char *key, bool in_memory, struct node **node)
{
	char path[KEY_SIZE], *rest = path;
	enum key_kind kind;
	int err = key_parse(key, path, &kind);

	*node = err ? NULL : engine->nodes->root;
	for (const char *name; !err && is_dir(*node) && (name = strsep(&rest, "/")) && name[0];) {
		struct node *child;

		if (in_memory)
			child = node_child_in_memory(engine, *node, name);
		else
			err = node_child_if_any(engine, *node, name, &child);
		if (!child)
			break;
		*node = child;
	}
	return err;
}

int key_find_nearest(struct engine *engine, const char *key, struct node **out)
{
	char copy[KEY_SIZE]; /* the key may be a node's, which can be freed during the wait */
	int err;

	*out = NULL;
	if (!text_copy(copy, sizeof(copy), key))
		return -EINVAL;
	atomically (engine)
		err = descend(engine, copy, false, out);
	return err;
}

struct node *key_nearest_node(struct engine *engine, const char *key)
{
	struct node *node;

	return key_find_nearest(engine, key, &node) == -EINVAL ? NULL : node;
}

struct node *key_nearest_in_memory(struct engine *engine, const char *key)
{
	struct node *node;

	return descend(engine, key, true, &node) ? NULL : node;
}

int key_check_name(const struct engine *engine, const struct node *dir, const char *name,
                   mode_t mode, size_t below)
{
	size_t length = strlen(name);

	if (length > NAME_MAX)
		return -ENAMETOOLONG;
	if (!length || strchr(name, '/') || !strcmp(name, ".") || !strcmp(name, ".."))
		return -EINVAL;
	if (!engine->remote || dir->class == CLASS_LOCAL)
		return 0;
	if (!text_is_utf8(name, length))
		return -EILSEQ;
	if ((!dir->parent && !strcmp(name, RESERVED_NAME)) || text_ends_with(name, SYMLINK_SUFFIX))
		return -EINVAL;
	/* Folders, and servers that store objects in them, limit each part of a key. */
	if (S_ISLNK(mode) && length + strlen(SYMLINK_SUFFIX) > NAME_MAX)
		return -ENAMETOOLONG;
	/* The longest key is the path, and then a suffix, a slash or the path of a descendant. */
	length += node_path_length(dir) + (dir->parent != NULL);
	length += S_ISLNK(mode) ? strlen(SYMLINK_SUFFIX) : max_u64(below, S_ISDIR(mode));
	return length > remote_key_room(engine->remote) ? -ENAMETOOLONG : 0;
}
