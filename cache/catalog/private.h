/* What the catalog's files share: the connections and their statements. */
#pragma once

#include "cache/catalog/usage.h"

#include <errno.h>
#include <pthread.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

/* While a file of the catalog's name plus this exists, catalog_open() checks the catalog. */
#define SUSPECT "-suspect"

#define QUOTE(text) #text
#define EXPANDED(macro) QUOTE(macro)
#define SET_APPLICATION_ID "PRAGMA application_id = 1953064306;" /* "tier" */
#define SET_FORMAT "PRAGMA user_version = " EXPANDED(CATALOG_FORMAT) ";"
#define PLACE_TABLES                                                                           \
	"CREATE TABLE drives (number INTEGER PRIMARY KEY, bytes INTEGER);"                     \
	"CREATE TABLE slabs (id INTEGER PRIMARY KEY, drive INTEGER, cell_size INTEGER, cells " \
	"BLOB);"
#define USAGE_TABLES                                                                     \
	"CREATE TABLE accounts (ino INTEGER PRIMARY KEY, kept INTEGER, pending INTEGER," \
	" droppable INTEGER, remote INTEGER);"                                           \
	"CREATE TABLE evictable (account INTEGER, used INTEGER, ino INTEGER,"            \
	" PRIMARY KEY (account, used, ino)) WITHOUT ROWID;"

/* Where the numbers are in a row of the table `nodes`. */
enum column {
	COLUMN_ino,
#define X(type, column) COLUMN_##column,
	ROW_NUMBERS(X)
#undef X
};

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
	SQL_ALL_NAMES_AFTER,
	SQL_KEYS_AFTER,
	SQL_SCAN, /* one for each enum scan */
	SQL_COUNT = SQL_SCAN + SCAN_PINNED + 1,
};

/* So many reads can wait for the drive at once. */
#define READERS 8

struct reader {
	sqlite3 *connection;
	sqlite3_stmt *statements[SQL_COUNT]; /* those of the reading side */
	uint64_t generation;                 /* its view, if it has one, began in this one */
	bool busy;
};

struct readers {
	pthread_mutex_t lock; /* guards the rest, but not a busy reader's connection */
	pthread_cond_t one_is_idle, view_ended;
	uint64_t generation; /* goes up whenever the open views have to end */
	struct reader all[READERS];
};

struct catalog {
	char path[PATH_MAX];
	char open_error[160]; /* SQLite's own words, if it could not be opened */
	sqlite3 *writer, *checkpointer;
	sqlite3_stmt *statements[SQL_BEGIN_VIEW]; /* those of the writing side */
	sqlite3_stmt *update;                     /* see update_prepare() */
	struct readers readers;
	int log_fd; /* of the WAL, for catalog_sync(); -1 until the catalog is open */
	_Atomic uint64_t log_size;
	_Atomic bool sync_failed; /* see K4 */
	_Atomic uint64_t format;  /* which is older than CATALOG_FORMAT until catalog_upgrade() */
	struct facts facts;
	struct totals totals;
};

struct file_path {
	char text[PATH_MAX + 16];
};

/* The SQL that makes a new catalog, and that of each statement. */
extern const char catalog_schema[];
extern const char *const catalog_statements[SQL_COUNT];

/* The path of the database, with a suffix. */
struct file_path catalog_path(const struct catalog *catalog, const char *suffix);
/* Makes that file, empty, unless it exists. */
MUST_CHECK int catalog_create_file(const struct catalog *catalog, const char *suffix);

/* Turns SQLite's code into 0 or -errno. It notes a failed sync, and marks damage as SUSPECT. */
int catalog_error(struct catalog *catalog, sqlite3 *connection, int code);
/* Puts K4 in force, and returns -EIO. */
int catalog_note_failed_sync(struct catalog *catalog, int err);

MUST_CHECK int catalog_execute(struct catalog *catalog, sqlite3 *connection, const char *sql);
/* Ends the writing side's transaction, if it has one, after an error. Returns that, or -EIO. */
MUST_CHECK int catalog_roll_back(struct catalog *catalog, int err);
/* Returns 1 for a row, 0 at the end, or an error. */
MUST_CHECK int catalog_step(struct catalog *catalog, sqlite3_stmt *statement);
/* Steps a statement that returns no rows, and resets it. */
MUST_CHECK int catalog_run(struct catalog *catalog, sqlite3_stmt *statement);
/* Binds a text as a blob, since names need not be UTF-8. Returns SQLite's code. */
int catalog_bind_text(sqlite3_stmt *statement, int index, const char *text);
/* Copies bytes, which may be NULL, to the heap, with a NUL after them. False without memory. */
bool catalog_copy_bytes(void **to, const void *from, size_t size);

/*
 * Prepares the statement that rewrites a row whose parent, name and mode are as they were. It takes
 * the parameters of SQL_INSERT, and changes no other row.
 */
MUST_CHECK int update_prepare(struct catalog *catalog);

/* What a transaction has yet to write to the table of accounts, and the statements for usage. */
struct account_changes {
	struct {
		uint64_t account;
		struct usage usage;
	} all[16];
	size_t count;
	sqlite3_stmt *add_to_sums, *delete_sums, *insert_file, *delete_file;
};

/* Binds the record's usage over the column that it takes. Returns SQLite's code. */
int file_usage_bind(sqlite3_stmt *statement, const struct record *record);
/* Reads one, from a result that has those two columns of `nodes`. */
struct file_usage file_usage_at(sqlite3_stmt *statement, int children, int object_size);
/* Notes that a row with this usage is being stored, or else replaced or deleted. */
MUST_CHECK int accounts_count_row(struct catalog *catalog, struct account_changes *changes,
                                  uint64_t ino, int64_t used, const struct file_usage *usage,
                                  bool stored);
/* Writes the rest, unless there has been an error, and frees the statements. */
MUST_CHECK int accounts_end_changes(struct catalog *catalog, struct account_changes *changes,
                                    int err);

void readers_init(struct readers *readers);
void readers_close(struct readers *readers);
/* Waits for an idle reader. If that has a view, it shows the last write. */
struct reader *reader_take(struct catalog *catalog);
void reader_give_back(struct catalog *catalog, struct reader *reader);
/* Call after a write, so that later reads see it. */
void readers_note_write(struct catalog *catalog);
/* Returns once every view that was open has ended. An open one holds the WAL back. */
void readers_end_views(struct catalog *catalog);

static inline uint64_t number_at(sqlite3_stmt *statement, int column)
{
	return (uint64_t)sqlite3_column_int64(statement, column);
}
