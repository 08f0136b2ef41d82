/* Writing rows and notes, and keeping the totals. */
#include "cache/catalog/private.h"

#include "cache/catalog/places.h"
#include "cache/engine.h"
#include "util/blocking.h"
#include "util/text.h"

/* Adds a row to the totals if `sign` is 1, and subtracts it if `sign` is UINT64_MAX. */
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

/* What a transaction adds up, to be written at its end (K3). */
struct sums {
	struct totals totals;
	struct place_changes places;
	struct account_changes accounts;
};

/* The words of a version must be aligned, which a copy is. */
static int uncount_versions(sqlite3_stmt *statement, int column, struct place_changes *places)
{
	struct blob blobs[2] = {{0}};
	bool whole = true;

	for (int i = 0; i < 2; i++) {
		const void *data = sqlite3_column_blob(statement, column + i);

		blobs[i].size = (size_t)sqlite3_column_bytes(statement, column + i);
		whole &= catalog_copy_bytes(&blobs[i].data, data, blobs[i].size);
	}
	int err = whole ? places_count(places, blobs[0], blobs[1], false) : -ENOMEM;

	free(blobs[0].data);
	free(blobs[1].data);
	return err;
}

/* Subtracts a row that is about to be replaced or deleted from the totals (K3). */
static int uncount_stored_row(struct catalog *catalog, uint64_t ino, struct sums *sums)
{
	sqlite3_stmt *statement = catalog->statements[SQL_READ_TOTALLED];
	int found = sqlite3_bind_int64(statement, 1, (int64_t)ino)
	                    ? -EIO
	                    : catalog_step(catalog, statement);

	if (found > 0) {
		struct row row = {
		        .parent = number_at(statement, 0),
		        .size = number_at(statement, 1),
		        .object_size = number_at(statement, 2),
		        .disk_bytes = number_at(statement, 3),
		        .flags = (uint32_t)number_at(statement, 4),
		        .pin = (uint8_t)number_at(statement, 5),
		        .queue = (uint8_t)number_at(statement, 6),
		        .droppable = (uint8_t)number_at(statement, 7),
		};

		count_row(&sums->totals, &row, number_at(statement, 8), UINT64_MAX);
		found = uncount_versions(statement, 9, &sums->places);
		struct file_usage usage = file_usage_at(statement, 12, 2);

		if (!found)
			found = accounts_count_row(catalog, &sums->accounts, ino,
			                           sqlite3_column_int64(statement, 11), &usage,
			                           false);
	}
	sqlite3_reset(statement);
	return found < 0 ? found : 0;
}

static int bind_blob(sqlite3_stmt *statement, int index, struct blob blob)
{
	return sqlite3_bind_blob64(statement, index, blob.data, blob.size, SQLITE_STATIC);
}

/*
 * Names are hashes, so each has its own page of the index, which a commit writes and a checkpoint
 * writes again. SQLite leaves an index alone only if the statement sets none of its columns.
 */
int update_prepare(struct catalog *catalog)
{
	sqlite3_stmt *all = catalog->readers.all[0].statements[SQL_READ];
	sqlite3_str *set = sqlite3_str_new(NULL), *where = sqlite3_str_new(NULL);
	int sets = 0;

	sqlite3_str_appendall(set, "UPDATE nodes SET");
	for (int i = 1; i < sqlite3_bind_parameter_count(catalog->statements[SQL_INSERT]); i++) {
		const char *column = sqlite3_column_name(all, i);

		if (text_equal(column, "parent") || text_equal(column, "name") ||
		    text_equal(column, "mode"))
			sqlite3_str_appendf(where, " AND +%s IS ?%d", column, i + 1);
		else
			sqlite3_str_appendf(set, "%s %s = ?%d", sets++ ? "," : "", column, i + 1);
	}
	sqlite3_str_appendf(set, " WHERE ino = ?1%s", sqlite3_str_value(where));
	int code = sqlite3_str_errcode(set) ? sqlite3_str_errcode(set) : sqlite3_str_errcode(where);

	if (!code)
		code = sqlite3_prepare_v3(catalog->writer, sqlite3_str_value(set), -1,
		                          SQLITE_PREPARE_PERSISTENT, &catalog->update, NULL);
	sqlite3_free(sqlite3_str_finish(set));
	sqlite3_free(sqlite3_str_finish(where));
	return catalog_error(catalog, catalog->writer, code);
}

static int run_on_record(struct catalog *catalog, sqlite3_stmt *statement,
                         const struct record *record)
{
	const struct row *row = &record->row;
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
		failed |= file_usage_bind(statement, record);
	}
	return failed ? -EIO : catalog_run(catalog, statement);
}

static int write_record(struct catalog *catalog, const struct record *record, struct sums *sums)
{
	int err = record->existed ? uncount_stored_row(catalog, record->row.ino, sums) : 0;

	if (err || record->remove)
		return err ? err : run_on_record(catalog, catalog->statements[SQL_DELETE], record);
	count_row(&sums->totals, &record->row, record->row.key, 1);
	err = places_count(&sums->places, record->durable, record->committed, true);
	if (!err)
		err = accounts_count_row(catalog, &sums->accounts, record->row.ino,
		                         record->row.used, &record->usage, true);
	if (!err && record->existed)
		err = run_on_record(catalog, catalog->update, record);
	if (err || (record->existed && sqlite3_changes(catalog->writer)))
		return err;
	return run_on_record(catalog, catalog->statements[SQL_INSERT], record);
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
	assert_may_block();
	struct sums sums = {.totals = catalog->totals};
	int err = catalog_health(catalog);

	for (size_t i = 0; !err && i < count && catalog->format < CATALOG_FORMAT; i++)
		if (record_is_placed(&records[i]))
			err = catalog_upgrade(catalog);
	if (!err)
		err = catalog_run(catalog, catalog->statements[SQL_BEGIN_WRITE]);
	for (size_t i = 0; !err && i < count; i++)
		err = write_record(catalog, &records[i], &sums);
	if (!err)
		err = places_write(catalog, &sums.places);
	free(sums.places.cells);
	err = accounts_end_changes(catalog, &sums.accounts, err);
	if (!err)
		err = write_summary(catalog, facts, &sums.totals);
	if (!err)
		err = catalog_run(catalog, catalog->statements[SQL_COMMIT]);
	if (err)
		return catalog_roll_back(catalog, err);
	catalog->facts = *facts;
	catalog->totals = sums.totals;
	return 0;
}

int catalog_roll_back(struct catalog *catalog, int err)
{
	return !sqlite3_get_autocommit(catalog->writer) &&
	                       sqlite3_exec(catalog->writer, "ROLLBACK", NULL, NULL, NULL)
	               ? -EIO
	               : err;
}

int catalog_set_note(struct catalog *catalog, const char *kind, const char *name, const char *value)
{
	sqlite3_stmt *statement = catalog->statements[value ? SQL_SET_NOTE : SQL_DELETE_NOTE];

	assert_may_block();
	if (catalog_health(catalog) || catalog_bind_text(statement, 1, kind) ||
	    catalog_bind_text(statement, 2, name) ||
	    (value && catalog_bind_text(statement, 3, value)))
		return -EIO;
	return catalog_run(catalog, statement);
}
