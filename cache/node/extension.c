#include "cache/node/extension.h"

#include "cache/catalog/xattrs.h"
#include "util/text.h"

#include <stdio.h>

/* The value is the text and then the object's ETag, each with a NUL after it. */
#define ATTRIBUTE XATTR_RESERVED "settings"
#define KEY_SUFFIX "2"

const char *extension_text(const struct node *dir)
{
	struct xattr xattr;

	return xattr_find(dir->row.xattrs, ATTRIBUTE, &xattr) && xattr.size &&
	                       strnlen(xattr.value, xattr.size) < xattr.size - 1 &&
	                       !xattr.value[xattr.size - 1]
	               ? xattr.value
	               : NULL;
}

bool extension_matches(const struct node *dir, const struct remote_object *object)
{
	const char *text = extension_text(dir);

	return text && object ? !strcmp(text + strlen(text) + 1, object->etag) : !text && !object;
}

int extension_store(struct engine *engine, struct node *dir, const char *text,
                    const struct remote_object *object)
{
	char *value = NULL;
	int length = text ? asprintf(&value, "%s%c%s", text, 0, object ? object->etag : "") : 0;

	if (length < 0)
		return -ENOMEM;
	int err = xattr_replace(&dir->row.xattrs, ATTRIBUTE, value, (size_t)length + 1, 0);

	free(value);
	node_changed(engine, dir, CHANGED_ROW);
	return err == -ENODATA ? 0 : err;
}

static bool is_settings_key(const char *key)
{
	char path[KEY_SIZE];
	enum key_kind kind;

	return !key_parse(key, path, &kind) && kind == KEY_SETTINGS;
}

bool extension_key(const struct engine *engine, const char *key, char out[KEY_SIZE])
{
	return is_settings_key(key) && text_format(out, KEY_SIZE, "%s" KEY_SUFFIX, key) &&
	       strlen(out) <= remote_key_room(engine->remote);
}

bool extension_base_key(const char *key, char out[KEY_SIZE])
{
	if (!text_starts_with(key, SETTINGS_PREFIX) || !text_ends_with(key, KEY_SUFFIX))
		return false;
	text_copy_part(out, KEY_SIZE, key, strlen(key) - strlen(KEY_SUFFIX));
	return is_settings_key(out);
}
