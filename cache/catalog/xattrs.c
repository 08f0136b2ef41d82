#include "cache/catalog/xattrs.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

/* The most bytes that all of a node's names and values may take together. */
#define XATTR_ROOM (68 * KIB)

bool xattr_next(struct blob blob, struct xattr *xattr)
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

bool xattr_find(struct blob blob, const char *name, struct xattr *xattr)
{
	*xattr = (struct xattr){0};
	while (xattr_next(blob, xattr))
		if (!strcmp(xattr->name, name))
			return true;
	*xattr = (struct xattr){0};
	return false;
}

int xattr_replace(struct blob *blob, const char *name, const void *value, size_t size, int flags)
{
	struct xattr old;
	bool exists = xattr_find(*blob, name, &old);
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
