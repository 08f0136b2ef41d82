/* Copying, comparing and freeing rows. */
#include "cache/catalog/private.h"

#include "util/text.h"

bool catalog_copy_bytes(void **to, const void *from, size_t size)
{
	char *copy = from ? malloc(size + 1) : NULL;

	if (copy) {
		memcpy(copy, from, size);
		copy[size] = '\0';
	}
	*to = copy;
	return copy || !from;
}

static bool copy_text(char **to, const char *from)
{
	*to = from ? strdup(from) : NULL;
	return *to || !from;
}

int row_copy(struct row *to, const struct row *from)
{
	bool whole = true;

	*to = *from;
#define X(column) whole &= copy_text(&to->column, from->column);
	ROW_TEXTS(X)
#undef X
	whole &= catalog_copy_bytes(&to->xattrs.data, from->xattrs.data, from->xattrs.size);
	return whole ? 0 : -ENOMEM;
}

void row_copy_derived(struct row *to, const struct row *from)
{
	to->unstable = from->unstable;
	to->disk_bytes = from->disk_bytes;
	to->droppable = from->droppable;
}

bool rows_match(const struct row *a, const struct row *b)
{
	bool same = a->xattrs.size == b->xattrs.size &&
	            (!a->xattrs.size || !memcmp(a->xattrs.data, b->xattrs.data, a->xattrs.size));

#define X(type, column) same &= a->column == b->column;
	ROW_NUMBERS(X)
#undef X
#define X(column) same &= text_equal(a->column, b->column);
	ROW_TEXTS(X)
#undef X
	return same;
}

bool rows_share_object(const struct row *a, const struct row *b)
{
	return text_equal(a->key, b->key) && text_equal(a->etag, b->etag);
}

void row_free(struct row *row)
{
#define X(column) free(row->column);
	ROW_TEXTS(X)
#undef X
	free(row->xattrs.data);
}

void record_free(struct record *record)
{
	row_free(&record->row);
	free(record->durable.data);
	free(record->committed.data);
}
