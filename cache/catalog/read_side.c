/* Reading rows and notes, within a view. */
#include "cache/catalog/private.h"

/*
 * Opens a view if there is none, and returns the statement, or NULL. One transaction spans many
 * lookups, which spares each of them SQLite's file locks and the check of its cache.
 */
static sqlite3_stmt *in_view(struct catalog *catalog, enum statement which)
{
	if (sqlite3_get_autocommit(catalog->reader) &&
	    catalog_run(catalog, catalog->statements[SQL_BEGIN_VIEW]))
		return NULL;
	return catalog->statements[which];
}

void catalog_release_view(struct catalog *catalog)
{
	/* Ending a transaction that only read cannot fail, once its statements are reset. */
	if (!sqlite3_get_autocommit(catalog->reader) &&
	    catalog_run(catalog, catalog->statements[SQL_END_VIEW]))
		abort();
}

/* Returns false without memory. SQLite gives NULL for an empty blob, which is not a missing one. */
static bool read_blob(sqlite3_stmt *statement, int column, struct blob *out)
{
	bool present = sqlite3_column_type(statement, column) != SQLITE_NULL;
	const void *data = sqlite3_column_blob(statement, column);

	out->size = (size_t)sqlite3_column_bytes(statement, column);
	return catalog_copy_bytes(&out->data, present && !out->size ? "" : data, out->size);
}

int catalog_read(struct catalog *catalog, uint64_t ino, struct record *out)
{
	sqlite3_stmt *statement = in_view(catalog, SQL_READ);
	struct blob text;
	bool whole = true;
	int at = 1;

	if (!statement || sqlite3_bind_int64(statement, 1, (int64_t)ino))
		return -EIO;
	int found = catalog_step(catalog, statement);

	if (found > 0) {
		*out = (struct record){.row.ino = ino};
#define X(type, column) out->row.column = (type)number_at(statement, at++);
		ROW_NUMBERS(X)
#undef X
#define X(column)                                   \
	whole &= read_blob(statement, at++, &text); \
	out->row.column = text.data;
		ROW_TEXTS(X)
#undef X
		whole &= read_blob(statement, at++, &out->row.xattrs);
		whole &= read_blob(statement, at++, &out->durable);
		whole &= read_blob(statement, at, &out->committed);
	}
	sqlite3_reset(statement);
	if (found <= 0)
		return found ? found : -ENOENT;
	if (!whole)
		record_free(out);
	return whole ? 0 : -ENOMEM;
}

/* Returns a statement with a parent and a text bound to it, or NULL. */
static sqlite3_stmt *by_text(struct catalog *catalog, enum statement which, uint64_t parent,
                             const char *text)
{
	sqlite3_stmt *statement = in_view(catalog, which);

	if (!statement || sqlite3_bind_int64(statement, 1, (int64_t)parent) ||
	    catalog_bind_text(statement, 2, text))
		return NULL;
	return statement;
}

static int find(struct catalog *catalog, sqlite3_stmt *statement, uint64_t *ino)
{
	int found = statement ? catalog_step(catalog, statement) : -EIO;

	if (found > 0)
		*ino = number_at(statement, 0);
	sqlite3_reset(statement);
	if (found <= 0)
		return found ? found : -ENOENT;
	return 0;
}

int catalog_find_name(struct catalog *catalog, uint64_t parent, const char *name, uint64_t *ino)
{
	return find(catalog, by_text(catalog, SQL_FIND_NAME, parent, name), ino);
}

int catalog_find_key(struct catalog *catalog, const char *key, uint64_t *ino)
{
	return find(catalog, by_text(catalog, SQL_FIND_KEY, 0, key), ino);
}

static const char *text_at(sqlite3_stmt *statement, int column)
{
	const unsigned char *text = sqlite3_column_text(statement, column);

	return text ? (const char *)text : "";
}

int catalog_each_note(struct catalog *catalog, const char *kind,
                      int (*visit)(void *context, const char *name, const char *value),
                      void *context)
{
	sqlite3_stmt *statement = in_view(catalog, SQL_NOTES);
	int err = !statement || catalog_bind_text(statement, 1, kind) ? -EIO : 0;

	while (!err && (err = catalog_step(catalog, statement)) > 0)
		err = visit(context, text_at(statement, 0), text_at(statement, 1));
	sqlite3_reset(statement);
	return err;
}

int catalog_each_after(struct catalog *catalog, uint64_t parent, const char *after, size_t limit,
                       int (*visit)(void *context, uint64_t ino, uint32_t mode, const char *text),
                       void *context)
{
	sqlite3_stmt *statement =
	        by_text(catalog, parent ? SQL_NAMES_AFTER : SQL_KEYS_AFTER, parent, after);
	int err = statement ? 0 : -EIO;

	for (size_t i = 0; !err && i < limit; i++) {
		err = catalog_step(catalog, statement);
		if (err <= 0)
			break;
		err = visit(context, number_at(statement, 0), (uint32_t)number_at(statement, 1),
		            text_at(statement, 2));
	}
	sqlite3_reset(statement);
	return err;
}

int catalog_scan(struct catalog *catalog, enum scan scan, enum queue queue, struct position after,
                 struct position *found, size_t *count)
{
	sqlite3_stmt *statement = in_view(catalog, (enum statement)(SQL_SCAN + scan));
	size_t room = *count;
	int more = 0;

	*count = 0;
	if (!statement || sqlite3_bind_int64(statement, 1, after.time) ||
	    sqlite3_bind_int64(statement, 2, (int64_t)after.ino) ||
	    (scan == SCAN_QUEUE && sqlite3_bind_int(statement, 3, (int)queue)))
		return -EIO;
	while (*count < room && (more = catalog_step(catalog, statement)) > 0)
		found[(*count)++] = (struct position){sqlite3_column_int64(statement, 0),
		                                      number_at(statement, 1)};
	sqlite3_reset(statement);
	return more < 0 ? more : 0;
}
