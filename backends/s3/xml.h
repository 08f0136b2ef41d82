/* S3's XML, read with expat and reported as a flat series of paths and texts. */
#pragma once

#include "util/base.h"

/*
 * Called as each element closes, with a path such as "ListBucketResult/Contents/Key". An element
 * with children has empty text. Nonzero ends the reading with that result.
 */
typedef int xml_visitor(void *context, const char *path, const char *text);

/* -EBADMSG unless the document is whole and well formed, and its root is the one named. */
MUST_CHECK int xml_read(const char *document, size_t length, const char *root, xml_visitor *visit,
                        void *context);

struct xml_field {
	const char *name; /* of an element at any depth */
	char *value;      /* out: empty if there is none, or it does not fit */
	size_t size;
};

/* `fields` ends with a NULL name. A NULL root stands for any. */
MUST_CHECK int xml_read_fields(const char *document, size_t length, const char *root,
                               const struct xml_field *fields);
