/* Extended attributes, which are kept in one blob in the node's row. */
#include "cache/namespace/private.h"

#include "cache/catalog/xattrs.h"
#include "cache/node/journal.h"
#include "util/text.h"

int engine_getxattr(struct engine *engine, uint64_t ino, const char *name, void *out, size_t *size)
{
	struct xattr xattr;
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err || text_starts_with(name, XATTR_RESERVED) ||
	    !xattr_find(node->row.xattrs, name, &xattr))
		return unlock_and_return(engine, err ? err : -ENODATA);
	if (*size && *size < xattr.size)
		return unlock_and_return(engine, -ERANGE);
	if (*size)
		memcpy(out, xattr.value, xattr.size);
	*size = xattr.size;
	return unlock_and_return(engine, 0);
}

int engine_listxattr(struct engine *engine, uint64_t ino, char *out, size_t *size)
{
	struct xattr xattr = {0};
	struct node *node;
	size_t used = 0;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	while (!err && xattr_next(node->row.xattrs, &xattr)) {
		size_t length = strlen(xattr.name) + 1;

		if (text_starts_with(xattr.name, XATTR_RESERVED))
			continue;
		if (*size && used + length > *size)
			err = -ERANGE;
		else if (*size)
			memcpy(out + used, xattr.name, length);
		used += length;
	}
	*size = used;
	return unlock_and_return(engine, err);
}

int engine_setxattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                    const char *name, const void *value, size_t size, int flags)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err)
		return unlock_and_return(engine, err);
	err = check_changeable(engine, node_hold(node));
	if (!err)
		err = text_starts_with(name, XATTR_RESERVED)
		              ? -EOPNOTSUPP
		              : xattr_replace(&node->row.xattrs, name, value, size, flags);
	if (!err) {
		attributes_changed(engine, caller, node);
		journal_sign(engine, caller, node);
		err = node->class == CLASS_CACHE ? 0 : commit_change(engine, ino);
	}
	node_release(node);
	return unlock_and_return(engine, err);
}
