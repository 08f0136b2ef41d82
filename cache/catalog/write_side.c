/* Writing rows and notes, and keeping the totals. */
#include "cache/catalog/private.h"

#include "cache/catalog/places.h"
#include "cache/engine.h"
#include "util/blocking.h"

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
	}
	sqlite3_reset(statement);
	return found < 0 ? found : 0;
}

static int bind_blob(sqlite3_stmt *statement, int index, struct blob blob)
{
	return sqlite3_bind_blob64(statement, index, blob.data, blob.size, SQLITE_STATIC);
}

static int write_record(struct catalog *catalog, const struct record *record, struct sums *sums)
{
	const struct row *row = &record->row;
	sqlite3_stmt *statement = catalog->statements[record->remove ? SQL_DELETE : SQL_INSERT];
	int err = record->existed ? uncount_stored_row(catalog, row->ino, sums) : 0;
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
		count_row(&sums->totals, row, row->key, 1);
		if (!err)
			err = places_count(&sums->places, record->durable, record->committed, true);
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
