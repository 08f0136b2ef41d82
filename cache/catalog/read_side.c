/* Reading rows and notes. */
#include "cache/catalog/private.h"

/* One statement on one reader. Every query_begin() needs a query_end(), even if it fails. */
struct query {
	struct catalog *catalog;
	struct reader *reader;
	sqlite3_stmt *statement;
};

static int query_begin(struct query *query, struct catalog *catalog, enum statement which)
{
	struct reader *reader = reader_take(catalog);

	*query = (struct query){catalog, reader, reader->statements[which]};
	return sqlite3_get_autocommit(reader->connection)
	               ? catalog_run(catalog, reader->statements[SQL_BEGIN_VIEW])
	               : 0;
}

/* The same for a statement that takes a parent and a text. */
static int query_by_text(struct query *query, struct catalog *catalog, enum statement which,
                         uint64_t parent, const char *text)
{
	int err = query_begin(query, catalog, which);

	if (!err && (sqlite3_bind_int64(query->statement, 1, (int64_t)parent) ||
	             catalog_bind_text(query->statement, 2, text)))
		err = -EIO;
	return err;
}

/* Returns `result`. */
static int query_end(const struct query *query, int result)
{
	sqlite3_reset(query->statement);
	reader_give_back(query->catalog, query->reader);
	return result;
}

/* Returns false without memory. SQLite gives NULL for an empty blob, which is not a missing one. */
static bool read_blob(sqlite3_stmt *statement, int column, struct blob *out)
{
	bool present = sqlite3_column_type(statement, column) != SQLITE_NULL;
	const void *data = sqlite3_column_blob(statement, column);

	out->size = (size_t)sqlite3_column_bytes(statement, column);
	return catalog_copy_bytes(&out->data, present && !out->size ? "" : data, out->size);
}

static int read_record(const struct query *query, struct record *out)
{
	sqlite3_stmt *statement = query->statement;
	int found = catalog_step(query->catalog, statement), at = 1;
	struct blob text;
	bool whole = true;

	if (found <= 0)
		return found ? found : -ENOENT;
	*out = (struct record){
	        .row.ino = number_at(statement, 0),
	        .usage = file_usage_at(statement, COLUMN_children, COLUMN_object_size)};
#define X(type, column) out->row.column = (type)number_at(statement, at++);
	ROW_NUMBERS(X)
#undef X
	if (out->usage.account)
		out->row.children = 0;
#define X(column)                                   \
	whole &= read_blob(statement, at++, &text); \
	out->row.column = text.data;
	ROW_TEXTS(X)
#undef X
	whole &= read_blob(statement, at++, &out->row.xattrs);
	whole &= read_blob(statement, at++, &out->durable);
	whole &= read_blob(statement, at, &out->committed);
	if (!whole)
		record_free(out);
	return whole ? 0 : -ENOMEM;
}

int catalog_read(struct catalog *catalog, uint64_t ino, struct record *out)
{
	struct query query;
	int err = query_begin(&query, catalog, SQL_READ);

	if (!err && sqlite3_bind_int64(query.statement, 1, (int64_t)ino))
		err = -EIO;
	return query_end(&query, err ? err : read_record(&query, out));
}

int catalog_find(struct catalog *catalog, uint64_t parent, const char *text, struct record *out)
{
	struct query query;
	int err =
	        query_by_text(&query, catalog, parent ? SQL_FIND_NAME : SQL_FIND_KEY, parent, text);

	return query_end(&query, err ? err : read_record(&query, out));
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
	struct query query;
	int err = query_begin(&query, catalog, SQL_NOTES);

	if (!err && catalog_bind_text(query.statement, 1, kind))
		err = -EIO;
	while (!err && (err = catalog_step(catalog, query.statement)) > 0)
		err = visit(context, text_at(query.statement, 0), text_at(query.statement, 1));
	return query_end(&query, err);
}

static int each_text(struct catalog *catalog, enum statement which, uint64_t parent,
                     const char *after, size_t limit, text_visit *visit, void *context)
{
	struct query query;
	int err = query_by_text(&query, catalog, which, parent, after);

	for (size_t i = 0; !err && i < limit && (err = catalog_step(catalog, query.statement)) > 0;
	     i++)
		err = visit(context, number_at(query.statement, 0),
		            (uint32_t)number_at(query.statement, 1), text_at(query.statement, 2));
	return query_end(&query, err);
}

int catalog_each_after(struct catalog *catalog, uint64_t parent, const char *after, size_t limit,
                       text_visit *visit, void *context)
{
	return each_text(catalog, parent ? SQL_NAMES_AFTER : SQL_KEYS_AFTER, parent, after, limit,
	                 visit, context);
}

int catalog_each_name(struct catalog *catalog, uint64_t parent, const char *after, size_t limit,
                      text_visit *visit, void *context)
{
	return each_text(catalog, SQL_ALL_NAMES_AFTER, parent, after, limit, visit, context);
}

int catalog_scan(struct catalog *catalog, enum scan scan, enum queue queue, struct position after,
                 struct position *found, size_t *count)
{
	struct query query;
	int err = query_begin(&query, catalog, (enum statement)(SQL_SCAN + scan));
	sqlite3_stmt *statement = query.statement;
	size_t room = *count;

	*count = 0;
	if (err || sqlite3_bind_int64(statement, 1, after.time) ||
	    sqlite3_bind_int64(statement, 2, (int64_t)after.ino) ||
	    (scan == SCAN_QUEUE && sqlite3_bind_int(statement, 3, (int)queue)))
		return query_end(&query, err ? err : -EIO);
	while (*count < room && (err = catalog_step(catalog, statement)) > 0)
		found[(*count)++] = (struct position){sqlite3_column_int64(statement, 0),
		                                      number_at(statement, 1)};
	return query_end(&query, err < 0 ? err : 0);
}
