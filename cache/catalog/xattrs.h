/* The blob in which a row keeps its extended attributes. */
#pragma once

#include "cache/catalog/row.h"

/* Names with this prefix are the engine's own, and clients neither see nor set them. */
#define XATTR_RESERVED "tierfs."

/* One entry of the blob: the name, a NUL, the length in 4 little-endian bytes, and the value. */
struct xattr {
	const char *name, *value;
	size_t start, end, size;
};

/* Steps from an entry, or a zeroed one, to the next. False at the end. */
bool xattr_next(struct blob blob, struct xattr *xattr);
bool xattr_find(struct blob blob, const char *name, struct xattr *xattr);
/* As setxattr(2), or with a NULL value, removexattr(2). */
MUST_CHECK int xattr_replace(struct blob *blob, const char *name, const void *value, size_t size,
                             int flags);
