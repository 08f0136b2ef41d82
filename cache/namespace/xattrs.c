/* Extended attributes, which are kept in one blob in the node's row. */
#include "cache/namespace/private.h"

#include "cache/node/journal.h"

#include <endian.h>
#include <sys/xattr.h>

/* The most bytes that all of a node's names and values may take together. */
#define XATTR_ROOM (68 * KIB)

/* One entry of the blob: the name, a NUL, the length in 4 little-endian bytes, and the value. */
struct xattr {
	const char *name, *value;
	size_t start, end, size;
};

static bool next_xattr(struct blob blob, struct xattr *xattr)
{
	size_t start = xattr->end;
	uint32_t size;

	if (start >= blob.size)
		return false;
	const char *name = (const char *)blob.data + start;
	size_t header = strnlen(name, blob.size - start) + 1 + sizeof(size);

	if (header > blob.size - start)
		return false;
	memcpy(&size, name + header - sizeof(size), sizeof(size));
	size = le32toh(size);
	*xattr = (struct xattr){name, name + header, start, start + header + size, size};
	return xattr->end <= blob.size;
}

static bool find_xattr(struct blob blob, const char *name, struct xattr *xattr)
{
	*xattr = (struct xattr){0};
	while (next_xattr(blob, xattr))
		if (!strcmp(xattr->name, name))
			return true;
	*xattr = (struct xattr){0};
	return false;
}

int engine_getxattr(struct engine *engine, uint64_t ino, const char *name, void *out, size_t *size)
{
	struct xattr xattr;
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err || !find_xattr(node->row.xattrs, name, &xattr))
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

	while (!err && next_xattr(node->row.xattrs, &xattr)) {
		size_t length = strlen(xattr.name) + 1;

		if (*size && used + length > *size)
			err = -ERANGE;
		else if (*size)
			memcpy(out + used, xattr.name, length);
		used += length;
	}
	*size = used;
	return unlock_and_return(engine, err);
}

static int replace_xattr(struct blob *blob, const char *name, const void *value, size_t size,
                         int flags)
{
	struct xattr old;
	bool exists = find_xattr(*blob, name, &old);
	size_t name_size = strlen(name) + 1, kept = blob->size - (old.end - old.start);
	uint32_t stored_size = htole32((uint32_t)size);
	size_t total = kept + (value ? name_size + sizeof(stored_size) + size : 0);

	if (exists ? flags & XATTR_CREATE : flags & XATTR_REPLACE || !value)
		return exists ? -EEXIST : -ENODATA;
	if (size > XATTR_ROOM || total > XATTR_ROOM)
		return -ENOSPC;
	char *data = malloc(total + 1);

	if (!data)
		return -ENOMEM;
	if (kept) {
		memcpy(data, blob->data, old.start);
		memcpy(data + old.start, (const char *)blob->data + old.end, blob->size - old.end);
	}
	if (value)
		memcpy(mempcpy(mempcpy(data + kept, name, name_size), &stored_size,
		               sizeof(stored_size)),
		       value, size);
	free(blob->data);
	*blob = (struct blob){data, total};
	return 0;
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
		err = replace_xattr(&node->row.xattrs, name, value, size, flags);
	if (!err) {
		attributes_changed(engine, caller, node);
		journal_sign(engine, caller, node);
		err = node->class == CLASS_CACHE ? 0 : commit_change(engine, ino);
	}
	node_release(node);
	return unlock_and_return(engine, err);
}
