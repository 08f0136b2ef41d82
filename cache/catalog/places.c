/* The tables of drives and slabs. Their statements are not kept, since format 1 lacks them. */
#include "cache/catalog/private.h"

#include "cache/catalog/places.h"
#include "util/blocking.h"

struct cell_change {
	struct slot_place place;
	uint32_t size;
	bool stored;
};

int catalog_upgrade(struct catalog *catalog)
{
	assert_may_block();
	if (catalog->format == CATALOG_FORMAT)
		return 0;
	int err = catalog_health(catalog);

	if (!err)
		err = catalog_execute(catalog, catalog->writer,
		                      "BEGIN IMMEDIATE;" PLACE_TABLES USAGE_TABLES SET_FORMAT
		                      "COMMIT;");
	if (err)
		return catalog_roll_back(catalog, err);
	catalog->format = CATALOG_FORMAT;
	/*
	 * Once the database's own header has the format, an older tierfs refuses it unopened. Until
	 * then it finds the format in the WAL, so a checkpoint that has to come later will do.
	 */
	readers_end_views(catalog);
	err = catalog_execute(catalog, catalog->writer, "PRAGMA wal_checkpoint(PASSIVE)");
	return err == -ENOSPC || err == -EBUSY ? 0 : err;
}

static int prepare(struct catalog *catalog, const char *sql, sqlite3_stmt **out)
{
	return catalog_error(catalog, catalog->writer,
	                     sqlite3_prepare_v2(catalog->writer, sql, -1, out, NULL));
}

/* Drive 0 has no row of its own: it holds what the others do not, as it held all in format 1. */
int catalog_drive_bytes(struct catalog *catalog, uint64_t bytes[MAX_DRIVES])
{
	sqlite3_stmt *statement = NULL;

	memset(bytes, 0, MAX_DRIVES * sizeof(*bytes));
	bytes[0] = catalog->totals.disk_bytes;
	if (catalog->format < CATALOG_FORMAT)
		return 0;
	int err = prepare(catalog, "SELECT number, bytes FROM drives", &statement);

	while (!err && (err = catalog_step(catalog, statement)) > 0) {
		uint64_t number = number_at(statement, 0), held = number_at(statement, 1);

		err = number && number < MAX_DRIVES ? 0 : -EUCLEAN;
		if (!err) {
			bytes[number] = held;
			bytes[0] = excess(bytes[0], held);
		}
	}
	sqlite3_finalize(statement);
	return err;
}

int catalog_each_slab(struct catalog *catalog,
                      int (*visit)(void *context, const struct stored_slab *slab), void *context)
{
	sqlite3_stmt *statement = NULL;

	if (catalog->format < CATALOG_FORMAT)
		return 0;
	int err = prepare(catalog, "SELECT id, drive, cell_size, cells FROM slabs", &statement);

	while (!err && (err = catalog_step(catalog, statement)) > 0) {
		struct stored_slab slab = {
		        number_at(statement, 0), (uint32_t)number_at(statement, 1),
		        (uint32_t)number_at(statement, 2), sqlite3_column_blob(statement, 3), 0};

		slab.size = (size_t)sqlite3_column_bytes(statement, 3);
		err = slab.drive < MAX_DRIVES && slab.size <= SLAB_BITMAP_SIZE
		              ? visit(context, &slab)
		              : -EUCLEAN;
	}
	sqlite3_finalize(statement);
	return err;
}

/* A version that is missing, or too damaged for any node to have loaded, places nothing. */
static struct stored_version placed_version(struct blob blob)
{
	struct stored_version version;

	return !blob.data || layout_read(blob, &version) || !version.placed
	               ? (struct stored_version){0}
	               : version;
}

bool record_is_placed(const struct record *record)
{
	return placed_version(record->durable).placed || placed_version(record->committed).placed;
}

static int count_extent(struct place_changes *changes, struct stored_extent extent, bool stored)
{
	uint32_t size = (uint32_t)round_up(extent.slot_length, DISK_BLOCK);

	changes->bytes[extent.place.drive] += stored ? size : -(int64_t)size;
	if (!extent.place.slab)
		return 0;
	if (changes->count == changes->room) {
		size_t room = 2 * changes->room + 64;
		struct cell_change *cells = reallocarray(changes->cells, room, sizeof(*cells));

		if (!cells)
			return -ENOMEM;
		changes->cells = cells;
		changes->room = room;
	}
	changes->cells[changes->count++] = (struct cell_change){extent.place, size, stored};
	return 0;
}

int places_count(struct place_changes *changes, struct blob durable, struct blob committed,
                 bool stored)
{
	struct stored_version first = placed_version(durable), second = placed_version(committed);
	int err = 0;

	for (uint32_t i = 0; !err && i < first.count; i++)
		err = count_extent(changes, layout_extent(&first, i), stored);
	/* A slot that both have counts once. Extents are sorted by index. */
	for (uint32_t i = 0, at = 0; !err && i < second.count; i++) {
		struct stored_extent extent = layout_extent(&second, i);

		while (at < first.count && layout_extent(&first, at).index < extent.index)
			at++;
		if (at == first.count || layout_extent(&first, at).slot != extent.slot)
			err = count_extent(changes, extent, stored);
	}
	return err;
}

static int write_drives(struct catalog *catalog, const struct place_changes *changes)
{
	sqlite3_stmt *statement = NULL;
	int err = 0;

	for (int number = 1; !err && number < MAX_DRIVES; number++) {
		if (!changes->bytes[number])
			continue;
		if (!statement)
			err = prepare(catalog,
			              "INSERT OR REPLACE INTO drives VALUES (?1, ?2 +"
			              " ifnull((SELECT bytes FROM drives WHERE number = ?1), 0))",
			              &statement);
		if (!err)
			err = sqlite3_bind_int(statement, 1, number) ||
			                      sqlite3_bind_int64(statement, 2,
			                                         changes->bytes[number])
			              ? -EIO
			              : catalog_run(catalog, statement);
	}
	sqlite3_finalize(statement);
	return err;
}

static int compare_changes(const void *a, const void *b)
{
	const struct slot_place *first = &((const struct cell_change *)a)->place;
	const struct slot_place *second = &((const struct cell_change *)b)->place;

	if (first->slab != second->slab)
		return first->slab < second->slab ? -1 : 1;
	return (first->cell > second->cell) - (first->cell < second->cell);
}

enum { READ_SLAB, WRITE_SLAB, DELETE_SLAB, SLAB_STATEMENTS };

static int read_bitmap(struct catalog *catalog, sqlite3_stmt *statement, uint64_t slab,
                       uint8_t cells[SLAB_BITMAP_SIZE])
{
	int found = sqlite3_bind_int64(statement, 1, (int64_t)slab)
	                    ? -EIO
	                    : catalog_step(catalog, statement);
	const void *stored = found > 0 ? sqlite3_column_blob(statement, 0) : NULL;

	if (stored)
		memcpy(cells, stored,
		       min_u64((uint64_t)sqlite3_column_bytes(statement, 0), SLAB_BITMAP_SIZE));
	sqlite3_reset(statement);
	/* No bitmap is stored empty, so SQLite lacked the memory for this one. */
	return found < 0 ? found : found && !stored ? -ENOMEM : 0;
}

/* Applies `count` changes, which are all of one slab's. */
static int write_slab(struct catalog *catalog, sqlite3_stmt **statements,
                      const struct cell_change *changes, size_t count)
{
	uint8_t cells[SLAB_BITMAP_SIZE] = {0};
	size_t size = sizeof(cells);
	int err = read_bitmap(catalog, statements[READ_SLAB], changes->place.slab, cells);

	if (err)
		return err;
	/* A row may be written several times, so a cell's changes are added up. */
	for (size_t i = 0; i < count;) {
		uint32_t cell = changes[i].place.cell;
		int rows = cells[cell / 8] >> cell % 8 & 1;

		for (; i < count && changes[i].place.cell == cell; i++)
			rows += changes[i].stored ? 1 : -1;
		cells[cell / 8] =
		        (uint8_t)((cells[cell / 8] & ~(1 << cell % 8)) | (rows > 0) << cell % 8);
	}
	while (size && !cells[size - 1])
		size--;
	sqlite3_stmt *statement = statements[size ? WRITE_SLAB : DELETE_SLAB];

	if (sqlite3_bind_int64(statement, 1, (int64_t)changes->place.slab) ||
	    (size && (sqlite3_bind_int64(statement, 2, changes->place.drive) ||
	              sqlite3_bind_int64(statement, 3, changes->size) ||
	              sqlite3_bind_blob64(statement, 4, cells, size, SQLITE_STATIC))))
		return -EIO;
	return catalog_run(catalog, statement);
}

static int write_slabs(struct catalog *catalog, struct place_changes *changes)
{
	static const char *const texts[SLAB_STATEMENTS] = {
	        [READ_SLAB] = "SELECT cells FROM slabs WHERE id = ?",
	        [WRITE_SLAB] = "INSERT OR REPLACE INTO slabs VALUES (?, ?, ?, ?)",
	        [DELETE_SLAB] = "DELETE FROM slabs WHERE id = ?",
	};
	sqlite3_stmt *statements[SLAB_STATEMENTS] = {0};
	const struct cell_change *cells = changes->cells;
	int err = 0;

	qsort(changes->cells, changes->count, sizeof(*cells), compare_changes);
	for (int i = 0; !err && i < SLAB_STATEMENTS; i++)
		err = prepare(catalog, texts[i], &statements[i]);
	for (size_t first = 0, end = 0; !err && first < changes->count; first = end) {
		while (end < changes->count && cells[end].place.slab == cells[first].place.slab)
			end++;
		err = write_slab(catalog, statements, cells + first, end - first);
	}
	for (int i = 0; i < SLAB_STATEMENTS; i++)
		sqlite3_finalize(statements[i]);
	return err;
}

int places_write(struct catalog *catalog, struct place_changes *changes)
{
	int err = write_drives(catalog, changes);

	return err || !changes->count ? err : write_slabs(catalog, changes);
}
