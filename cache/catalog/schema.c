/* The tables, and the statements that read and write them. */
#include "cache/catalog/private.h"

#define NUMBER_COLUMN(type, column) ", " #column " INTEGER"
#define TEXT_COLUMN(column) ", " #column " BLOB"
#define SUMMARY_COLUMN(name) ", " #name " INTEGER"
#define NUMBER_MARK(type, column) ", ?"
#define MARK(column) ", ?"

/* clang-format off */
const char catalog_schema[] =
	"BEGIN;"
	"CREATE TABLE nodes (ino INTEGER PRIMARY KEY" ROW_NUMBERS(NUMBER_COLUMN)
	ROW_TEXTS(TEXT_COLUMN) ", xattrs BLOB, stable BLOB, recorded BLOB);"
	"CREATE INDEX by_name ON nodes (parent, name, mode) WHERE parent > 0;"
	"CREATE INDEX by_key ON nodes (key) WHERE key IS NOT NULL;"
	"CREATE INDEX by_queue ON nodes (queue, since) WHERE queue > 0;"
	"CREATE INDEX droppable ON nodes (used) WHERE droppable > 0;"
	"CREATE INDEX unstable ON nodes (ino) WHERE unstable > 0;"
	"CREATE INDEX pinned ON nodes (ino) WHERE pin > 0;"
	"CREATE TABLE summary (one INTEGER PRIMARY KEY" CATALOG_FACTS(SUMMARY_COLUMN)
	CATALOG_TOTALS(SUMMARY_COLUMN) ");"
	"CREATE TABLE notes (kind BLOB, name BLOB, value BLOB, PRIMARY KEY (kind, name));"
	PLACE_TABLES
	USAGE_TABLES
	SET_APPLICATION_ID
	SET_FORMAT
	"COMMIT;";

const char *const catalog_statements[SQL_COUNT] = {
	[SQL_BEGIN_WRITE] = "BEGIN IMMEDIATE",
	[SQL_COMMIT] = "COMMIT",
	[SQL_READ_TOTALLED] = "SELECT parent, size, object_size, disk_bytes, flags, pin, queue,"
		" droppable, key IS NOT NULL, stable, recorded, used, children"
		" FROM nodes WHERE ino = ?",
	[SQL_INSERT] = "INSERT OR REPLACE INTO nodes VALUES (?" ROW_NUMBERS(NUMBER_MARK)
		ROW_TEXTS(MARK) ", ?, ?, ?)",
	[SQL_DELETE] = "DELETE FROM nodes WHERE ino = ?",
	[SQL_SET_SUMMARY] = "INSERT OR REPLACE INTO summary VALUES (1" CATALOG_FACTS(MARK)
		CATALOG_TOTALS(MARK) ")",
	[SQL_SET_NOTE] = "INSERT OR REPLACE INTO notes VALUES (?, ?, ?)",
	[SQL_DELETE_NOTE] = "DELETE FROM notes WHERE kind = ? AND name = ?",
	[SQL_BEGIN_VIEW] = "BEGIN",
	/* Unlike COMMIT, this also ends a transaction in which a read has failed. */
	[SQL_END_VIEW] = "ROLLBACK",
	[SQL_READ] = "SELECT * FROM nodes WHERE ino = ?",
	[SQL_FIND_NAME] = "SELECT * FROM nodes WHERE parent > 0 AND parent = ? AND name = ?",
	[SQL_FIND_KEY] = "SELECT * FROM nodes WHERE key = ?2",
	[SQL_NOTES] = "SELECT name, value FROM notes WHERE kind = ?",
	[SQL_NAMES_AFTER] = "SELECT ino, mode, name FROM nodes INDEXED BY by_name"
		" WHERE parent > 0 AND parent = ? AND name > ? ORDER BY name",
	/* `parent > 0` admits the index, and comes last so that SQLite does not seek by it. */
	[SQL_ALL_NAMES_AFTER] =
		"SELECT parent, 0, name FROM nodes WHERE parent = ?1 AND name > ?2 AND parent > 0"
		" UNION ALL SELECT parent, 0, name FROM nodes WHERE parent > ?1 AND parent > 0"
		" ORDER BY 1, 3",
	[SQL_KEYS_AFTER] = "SELECT ino, 0, key FROM nodes WHERE key > ?2 ORDER BY key",
	/* Two ranges, since SQLite does not seek on a pair that ends in the row's number. */
	[SQL_SCAN + SCAN_QUEUE] =
		"SELECT since, ino FROM nodes WHERE queue > 0 AND queue = ?3 AND since = ?1 AND ino > ?2"
		" UNION ALL SELECT since, ino FROM nodes WHERE queue > 0 AND queue = ?3 AND since > ?1"
		" ORDER BY 1, 2",
	[SQL_SCAN + SCAN_DROPPABLE] =
		"SELECT used, ino FROM nodes WHERE droppable > 0 AND used = ?1 AND ino > ?2"
		" UNION ALL SELECT used, ino FROM nodes WHERE droppable > 0 AND used > ?1 ORDER BY 1, 2",
	[SQL_SCAN + SCAN_UNSTABLE] = "SELECT 0, ino FROM nodes INDEXED BY unstable"
		" WHERE unstable > 0 AND ino > ?2 ORDER BY ino",
	[SQL_SCAN + SCAN_PINNED] = "SELECT 0, ino FROM nodes INDEXED BY pinned"
		" WHERE pin > 0 AND ino > ?2 ORDER BY ino",
};
/* clang-format on */
