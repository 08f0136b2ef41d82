/* What the catalog's files share: the connections and their statements. */
#pragma once

#include "cache/catalog/catalog.h"

#include <sqlite3.h>

enum statement {
	/* The writing side. */
	SQL_BEGIN_WRITE,
	SQL_COMMIT,
	SQL_READ_TOTALLED,
	SQL_INSERT,
	SQL_DELETE,
	SQL_SET_SUMMARY,
	SQL_SET_NOTE,
	SQL_DELETE_NOTE,
	/* The reading side. */
	SQL_BEGIN_VIEW,
	SQL_END_VIEW,
	SQL_READ,
	SQL_FIND_NAME,
	SQL_FIND_KEY,
	SQL_NOTES,
	SQL_NAMES_AFTER,
	SQL_KEYS_AFTER,
	SQL_SCAN, /* one for each enum scan */
	SQL_COUNT = SQL_SCAN + SCAN_PINNED + 1,
};

struct catalog {
	char path[PATH_MAX];
	char open_error[160]; /* SQLite's own words, if it could not be opened */
	sqlite3 *writer, *reader, *folder;
	sqlite3_stmt *statements[SQL_COUNT];
	int log_fd;
	_Atomic uint64_t log_size;
	_Atomic bool sync_failed; /* see catalog_health() */
	struct facts facts;
	struct totals totals;
};

/* Turns SQLite's code into an errno, and leaves word of damage for the next start. */
int catalog_error(struct catalog *catalog, sqlite3 *connection, int code);
/* Steps a statement that returns no rows, and resets it. */
MUST_CHECK int catalog_run(struct catalog *catalog, sqlite3_stmt *statement);
/* Text is stored as it is, as a blob: names need not be UTF-8. */
int catalog_bind_text(sqlite3_stmt *statement, int index, const char *text);
