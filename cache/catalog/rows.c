/* Reading and writing the catalog's rows. */
#include "cache/catalog/private.h"

#include "cache/engine.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Texts and blobs alike get a NUL behind them. */
static bool copy_bytes(void **to, const void *from, size_t size)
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
	whole &= copy_bytes(&to->xattrs.data, from->xattrs.data, from->xattrs.size);
	return whole ? 0 : -ENOMEM;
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

/* `sign` is 1, or -1 as an unsigned number. */
static void count_row(struct totals *totals, const struct row *row, bool has_key, uint64_t sign)
{
	bool waiting = row->queue == QUEUE_KEEP || row->queue == QUEUE_CACHE;

	totals->files += sign * (row->parent != 0);
	totals->objects += sign * has_key;
	totals->disk_bytes += sign * row->disk_bytes;
	totals->droppable_bytes += sign * row->droppable * row->disk_bytes;
	totals->remote_bytes += sign * has_key * row->object_size;
	totals->backlog_files += sign * waiting;
	totals->backlog_bytes +=
	        sign * (waiting && row->parent && !(row->flags & ROW_SYNCED)) * row->size;
	totals->memory_pinned_bytes += sign * (row->pin == TIER_MEMORY) * row->size;
	totals->disk_pinned_bytes += sign * (row->pin == TIER_DISK) * row->size;
}

static uint64_t number_at(sqlite3_stmt *statement, int column)
{
	return (uint64_t)sqlite3_column_int64(statement, column);
}

/* 1 for a row, 0 at the end, or an error. */
static int step(struct catalog *catalog, sqlite3_stmt *statement)
{
	int code = sqlite3_step(statement);

	return code == SQLITE_ROW ? 1 : catalog_error(catalog, sqlite3_db_handle(statement), code);
}

static int uncount_stored_row(struct catalog *catalog, uint64_t ino, struct totals *totals)
{
	sqlite3_stmt *statement = catalog->statements[SQL_READ_TOTALLED];
	int found =
	        sqlite3_bind_int64(statement, 1, (int64_t)ino) ? -EIO : step(catalog, statement);

	if (found > 0) {
		struct row row = {
		        .parent = number_at(statement, 0),
		        .size = number_at(statement, 1),
		        .object_size = number_at(statement, 2),
		        .disk_bytes = number_at(statement, 3),
		        .flags = (uint8_t)number_at(statement, 4),
		        .pin = (uint8_t)number_at(statement, 5),
		        .queue = (uint8_t)number_at(statement, 6),
		        .droppable = (uint8_t)number_at(statement, 7),
		};

		count_row(totals, &row, number_at(statement, 8), UINT64_MAX);
	}
	sqlite3_reset(statement);
	return found < 0 ? found : 0;
}

static int bind_blob(sqlite3_stmt *statement, int index, struct blob blob)
{
	return sqlite3_bind_blob64(statement, index, blob.data, blob.size, SQLITE_STATIC);
}

static int write_record(struct catalog *catalog, const struct record *record, struct totals *totals)
{
	const struct row *row = &record->row;
	sqlite3_stmt *statement = catalog->statements[record->remove ? SQL_DELETE : SQL_INSERT];
	int err = record->existed ? uncount_stored_row(catalog, row->ino, totals) : 0;
	int at = 1, failed = sqlite3_bind_int64(statement, at++, (int64_t)row->ino);

	if (!record->remove) {
#define X(type, column) failed |= sqlite3_bind_int64(statement, at++, (int64_t)row->column);
		ROW_NUMBERS(X)
#undef X
#define X(column) failed |= catalog_bind_text(statement, at++, row->column);
		ROW_TEXTS(X)
#undef X
		failed |= bind_blob(statement, at++, row->xattrs);
		failed |= bind_blob(statement, at++, record->durable);
		failed |= bind_blob(statement, at, record->committed);
		count_row(totals, row, row->key, 1);
	}
	if (err || failed)
		return err ? err : -EIO;
	return catalog_run(catalog, statement);
}

static int write_summary(struct catalog *catalog, const struct facts *facts,
                         const struct totals *totals)
{
	sqlite3_stmt *statement = catalog->statements[SQL_SET_SUMMARY];
	int at = 0, failed = 0;

#define X(name) failed |= sqlite3_bind_int64(statement, ++at, (int64_t)facts->name);
	CATALOG_FACTS(X)
#undef X
#define X(name) failed |= sqlite3_bind_int64(statement, ++at, (int64_t)totals->name);
	CATALOG_TOTALS(X)
#undef X
	return failed ? -EIO : catalog_run(catalog, statement);
}

int catalog_write(struct catalog *catalog, const struct record *records, size_t count,
                  const struct facts *facts)
{
	struct totals totals = catalog->totals;
	int err = catalog_health(catalog);

	if (!err)
		err = catalog_run(catalog, catalog->statements[SQL_BEGIN_WRITE]);
	for (size_t i = 0; !err && i < count; i++)
		err = write_record(catalog, &records[i], &totals);
	if (!err)
		err = write_summary(catalog, facts, &totals);
	if (!err)
		err = catalog_run(catalog, catalog->statements[SQL_COMMIT]);
	if (!err) {
		catalog->facts = *facts;
		catalog->totals = totals;
	} else if (!sqlite3_get_autocommit(catalog->writer) &&
	           sqlite3_exec(catalog->writer, "ROLLBACK", NULL, NULL, NULL)) {
		err = -EIO;
	}
	return err;
}

int catalog_set_note(struct catalog *catalog, const char *kind, const char *name, const char *value)
{
	sqlite3_stmt *statement = catalog->statements[value ? SQL_SET_NOTE : SQL_DELETE_NOTE];

	if (catalog_health(catalog) || catalog_bind_text(statement, 1, kind) ||
	    catalog_bind_text(statement, 2, name) ||
	    (value && catalog_bind_text(statement, 3, value)))
		return -EIO;
	return catalog_run(catalog, statement);
}

/* One transaction spans many lookups, which spares each the locks and the cache check. */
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

static bool read_blob(sqlite3_stmt *statement, int column, struct blob *out)
{
	bool present = sqlite3_column_type(statement, column) != SQLITE_NULL;
	const void *data = sqlite3_column_blob(statement, column);

	out->size = (size_t)sqlite3_column_bytes(statement, column);
	return copy_bytes(&out->data, present && !out->size ? "" : data, out->size);
}

int catalog_read(struct catalog *catalog, uint64_t ino, struct record *out)
{
	sqlite3_stmt *statement = in_view(catalog, SQL_READ);
	struct blob text;
	bool whole = true;
	int at = 1;

	if (!statement || sqlite3_bind_int64(statement, 1, (int64_t)ino))
		return -EIO;
	int found = step(catalog, statement);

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
	int found = statement ? step(catalog, statement) : -EIO;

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

	while (!err && (err = step(catalog, statement)) > 0)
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
		err = step(catalog, statement);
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
	while (*count < room && (more = step(catalog, statement)) > 0)
		found[(*count)++] = (struct position){sqlite3_column_int64(statement, 0),
		                                      number_at(statement, 1)};
	sqlite3_reset(statement);
	return more < 0 ? more : 0;
}
