/* Opening the catalog, its schema, and the upkeep of its log. */
#include "cache/catalog/private.h"

#include "util/io.h"
#include "util/log.h"
#include "util/text.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define APPLICATION_ID 1953064306 /* "tier" */
#define SUSPECT "-suspect"
/* A catalog up to this size is checked at every start, and a larger one once it is suspect. */
#define ALWAYS_CHECKED (32 * MIB)

#define QUOTE(text) #text
#define EXPANDED(macro) QUOTE(macro)
#define NUMBER_COLUMN(type, column) ", " #column " INTEGER"
#define TEXT_COLUMN(column) ", " #column " BLOB"
#define SUMMARY_COLUMN(name) ", " #name " INTEGER"
#define NUMBER_MARK(type, column) ", ?"
#define MARK(column) ", ?"

const char *const catalog_files[] = {"catalog.db-wal", "catalog.db-shm", "catalog.db-suspect",
                                     "catalog.db", NULL};

/* clang-format off */
static const char schema[] =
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
	"PRAGMA application_id = " EXPANDED(APPLICATION_ID) ";"
	"PRAGMA user_version = " EXPANDED(CATALOG_FORMAT) ";"
	"COMMIT;";

static const char *const statement_texts[SQL_COUNT] = {
	[SQL_BEGIN_WRITE] = "BEGIN IMMEDIATE",
	[SQL_COMMIT] = "COMMIT",
	[SQL_READ_TOTALLED] = "SELECT parent, size, object_size, disk_bytes, flags, pin, queue,"
		" droppable, key IS NOT NULL FROM nodes WHERE ino = ?",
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
	[SQL_FIND_NAME] = "SELECT ino FROM nodes WHERE parent > 0 AND parent = ? AND name = ?",
	[SQL_FIND_KEY] = "SELECT ino FROM nodes WHERE key = ?2",
	[SQL_NOTES] = "SELECT name, value FROM notes WHERE kind = ?",
	[SQL_NAMES_AFTER] = "SELECT ino, mode, name FROM nodes INDEXED BY by_name"
		" WHERE parent > 0 AND parent = ? AND name > ? ORDER BY name",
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

/* Commits never sync and never fold the log: the engine chooses when, and on which thread. */
static const char connection_settings[] =
	"PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA cache_size = -8192;"
	"PRAGMA journal_size_limit = 4194304; PRAGMA temp_store = MEMORY;"
	"PRAGMA cell_size_check = ON;";
/* clang-format on */

struct file_path {
	char text[PATH_MAX + 16];
};

static struct file_path path_with(const struct catalog *catalog, const char *suffix)
{
	struct file_path path;

	text_format(path.text, sizeof(path.text), "%s%s", catalog->path, suffix);
	return path;
}

static int touch(const char *path)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	return fd < 0 || close(fd) ? -errno : 0;
}

static int errno_of(sqlite3 *connection, int code)
{
	int cause = connection ? sqlite3_system_errno(connection) : 0;

	switch (code & 0xff) {
	case SQLITE_OK:
	case SQLITE_DONE:
		return 0;
	case SQLITE_NOMEM:
		return -ENOMEM;
	case SQLITE_FULL:
		return -ENOSPC;
	case SQLITE_BUSY:
		return -EBUSY;
	case SQLITE_CORRUPT:
	case SQLITE_NOTADB:
		return -EUCLEAN;
	case SQLITE_IOERR:
	case SQLITE_CANTOPEN:
		return cause == ENOSPC || cause == EDQUOT || code == SQLITE_IOERR_SHMSIZE ? -ENOSPC
		                                                                          : -EIO;
	default:
		return -EIO;
	}
}

static int note_failed_sync(struct catalog *catalog, int err)
{
	if (!atomic_exchange(&catalog->sync_failed, true))
		log_error("cannot sync the catalog %s: %s; it takes no more changes, "
		          "so check the drive and restart tierfs",
		          catalog->path, strerror(-err));
	return -EIO;
}

int catalog_error(struct catalog *catalog, sqlite3 *connection, int code)
{
	int err = errno_of(connection, code);
	bool is_open = catalog->log_fd >= 0;

	if (code == SQLITE_IOERR_FSYNC)
		return note_failed_sync(catalog, err);
	if (err && !is_open)
		text_copy(catalog->open_error, sizeof(catalog->open_error),
		          sqlite3_errmsg(connection));
	if (err == -EUCLEAN && is_open && !touch(path_with(catalog, SUSPECT).text))
		log_error("the catalog %s seems damaged; restart tierfs to have it checked",
		          catalog->path);
	return err;
}

int catalog_run(struct catalog *catalog, sqlite3_stmt *statement)
{
	int err = catalog_error(catalog, sqlite3_db_handle(statement), sqlite3_step(statement));

	sqlite3_reset(statement);
	return err;
}

int catalog_bind_text(sqlite3_stmt *statement, int index, const char *text)
{
	return sqlite3_bind_blob64(statement, index, text, text ? strlen(text) : 0, SQLITE_STATIC);
}

static int execute(struct catalog *catalog, sqlite3 *connection, const char *sql)
{
	return catalog_error(catalog, connection, sqlite3_exec(connection, sql, NULL, NULL, NULL));
}

static int connect_to(struct catalog *catalog, sqlite3 **connection)
{
	int code = sqlite3_open_v2(catalog->path, connection,
	                           SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL);

	if (!code)
		code = sqlite3_extended_result_codes(*connection, 1);
	if (!code)
		code = sqlite3_busy_timeout(*connection, 5000);
	/* Only a catalog that opened whole is folded at close: see catalog_close(). */
	if (!code)
		code = sqlite3_db_config(*connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
	return code ? catalog_error(catalog, *connection, code)
	            : execute(catalog, *connection, connection_settings);
}

/* The first row of a query, as numbers. They stay as they are if there is none. */
static int query_numbers(struct catalog *catalog, sqlite3 *connection, const char *sql,
                         uint64_t *numbers, int count)
{
	sqlite3_stmt *statement = NULL;
	int code = sqlite3_prepare_v2(connection, sql, -1, &statement, NULL);

	if (!code)
		code = sqlite3_step(statement);
	for (int i = 0; code == SQLITE_ROW && i < count; i++)
		numbers[i] = (uint64_t)sqlite3_column_int64(statement, i);
	sqlite3_finalize(statement);
	return code == SQLITE_ROW ? 0 : catalog_error(catalog, connection, code);
}

/* SQLite would delete a log whose database is missing or empty. */
static int create_if_new(const struct catalog *catalog)
{
	struct stat log;

	if (stat(path_with(catalog, "-wal").text, &log))
		return errno == ENOENT ? touch(catalog->path) : -errno;
	return log.st_size ? -EUCLEAN : touch(catalog->path);
}

/* Reads the format from the file's header, as SQLite changes the folder merely by opening it. */
static int peek(const struct catalog *catalog, uint64_t *format, uint64_t *size)
{
	uint32_t header[16] = {0};
	struct stat file;
	size_t got = 0;
	int fd = open(catalog->path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return errno == ENOENT ? create_if_new(catalog) : -errno;
	int err = fstat(fd, &file) ? -errno : io_read_at(fd, header, sizeof(header), 0, &got);

	close(fd);
	if (err || !got)
		return err ? err : create_if_new(catalog);
	*size = (uint64_t)file.st_size;
	*format = be32toh(header[15]);
	return memcmp(header, "SQLite format 3", 16) != 0 ? -EUCLEAN : 0;
}

static int verify_with(struct catalog *catalog, sqlite3 *connection)
{
	sqlite3_stmt *statement = NULL;
	int code = sqlite3_prepare_v2(connection, "PRAGMA quick_check(1)", -1, &statement, NULL);

	if (!code)
		code = sqlite3_step(statement);
	if (code == SQLITE_ROW) {
		const char *finding = (const char *)sqlite3_column_text(statement, 0);

		code = !finding ? SQLITE_NOMEM : strcmp(finding, "ok") ? SQLITE_CORRUPT : SQLITE_OK;
	}
	sqlite3_finalize(statement);
	return catalog_error(catalog, connection, code);
}

static int load_summary(struct catalog *catalog)
{
	uint64_t numbers[1 + (sizeof(struct facts) + sizeof(struct totals)) / sizeof(uint64_t)] = {
	        0};
	int err = query_numbers(catalog, catalog->writer, "SELECT * FROM summary", numbers,
	                        COUNT_OF(numbers));

	memcpy(&catalog->facts, numbers + 1, sizeof(struct facts));
	memcpy(&catalog->totals, numbers + 1 + sizeof(struct facts) / sizeof(uint64_t),
	       sizeof(struct totals));
	return err;
}

static int note_log_size(void *context, sqlite3 *connection, const char *database, int pages)
{
	struct catalog *catalog = context;

	(void)connection, (void)database;
	catalog->log_size = (uint64_t)pages * 4096;
	return SQLITE_OK;
}

static int prepare_statements(struct catalog *catalog)
{
	int err = 0;

	for (int i = 0; !err && i < SQL_COUNT; i++) {
		sqlite3 *connection = i < SQL_BEGIN_VIEW ? catalog->writer : catalog->reader;

		err = catalog_error(catalog, connection,
		                    sqlite3_prepare_v3(connection, statement_texts[i], -1,
		                                       SQLITE_PREPARE_PERSISTENT,
		                                       &catalog->statements[i], NULL));
	}
	return err;
}

/*
 * A sync of the last run may have failed, which leaves parts of its log in the page cache alone.
 * Copying the log into the database writes them again. A full disk must not stop a start.
 */
static int retire_old_log(struct catalog *catalog)
{
	int err = execute(catalog, catalog->writer, "PRAGMA wal_checkpoint(RESTART)");

	return err == -ENOSPC ? 0 : err;
}

static int open_database(struct catalog *catalog, bool suspect, uint64_t *format)
{
	uint64_t size = 0;
	int err = peek(catalog, format, &size);

	if (!err && *format <= CATALOG_FORMAT)
		err = connect_to(catalog, &catalog->writer);
	if (!err && *format <= CATALOG_FORMAT)
		err = query_numbers(catalog, catalog->writer, "PRAGMA user_version", format, 1);
	if (err || *format > CATALOG_FORMAT)
		return err ? err : -EPROTO;
	err = execute(catalog, catalog->writer, "PRAGMA journal_mode = WAL");
	if (!err && !*format)
		err = execute(catalog, catalog->writer, schema);
	if (!err &&
	    (suspect || size <= ALWAYS_CHECKED || !access(path_with(catalog, SUSPECT).text, F_OK)))
		err = verify_with(catalog, catalog->writer);
	if (!err && unlink(path_with(catalog, SUSPECT).text) && errno != ENOENT)
		err = -errno;
	if (!err)
		err = retire_old_log(catalog);
	if (!err)
		err = connect_to(catalog, &catalog->reader);
	if (!err)
		err = connect_to(catalog, &catalog->folder);
	if (!err)
		err = prepare_statements(catalog);
	if (!err)
		err = load_summary(catalog);
	if (err)
		return err;
	sqlite3_wal_hook(catalog->writer, note_log_size, catalog);
	/* SQLite keeps no lock on this file, so a second descriptor cannot drop one. */
	catalog->log_fd = open(path_with(catalog, "-wal").text, O_RDONLY | O_CLOEXEC);
	return catalog->log_fd < 0 ? -errno : 0;
}

static int try_open(const char *folder, bool suspect, struct catalog **out, struct problem *problem)
{
	struct catalog *catalog = calloc(1, sizeof(*catalog));
	uint64_t format = 0;

	if (!catalog)
		return problem_set(problem, -ENOMEM, "out of memory");
	catalog->log_fd = -1;
	int err = text_format(catalog->path, sizeof(catalog->path), "%s/catalog.db", folder)
	                  ? open_database(catalog, suspect, &format)
	                  : -ENAMETOOLONG;

	if (err == -EPROTO)
		problem_set(problem, err,
		            "%s has format version %llu, and this tierfs knows only %d; "
		            "upgrade tierfs, or choose another --disk-dir",
		            catalog->path, (unsigned long long)format, CATALOG_FORMAT);
	else if (err)
		problem_set(problem, err,
		            "cannot open the catalog %s with SQLite %s: %s; nothing was changed, "
		            "so mend that, or choose another --disk-dir",
		            catalog->path, sqlite3_libversion(),
		            catalog->open_error[0] ? catalog->open_error : strerror(-err));
	if (err)
		catalog_close(catalog);
	else
		*out = catalog;
	return err;
}

static int read_through(const char *path)
{
	char buffer[64 * KIB];
	int err = 0, fd = open(path, O_RDONLY | O_CLOEXEC);
	size_t got = sizeof(buffer);

	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	for (uint64_t at = 0; !err && got == sizeof(buffer); at += got)
		err = io_read_at(fd, buffer, sizeof(buffer), at, &got);
	close(fd);
	return err;
}

int catalog_open(const char *folder, struct catalog **out, struct problem *problem)
{
	int err = try_open(folder, false, out, problem);

	if (err != -EUCLEAN)
		return err;
	/*
	 * SQLite reports some failed reads as corruption. So damage is proven only if every file
	 * can be read, and a second check finds it again.
	 */
	for (const char *const *name = catalog_files; *name; name++) {
		struct file_path path;

		text_format(path.text, sizeof(path.text), "%s/%s", folder, *name);
		err = read_through(path.text);
		if (err)
			return problem_set(problem, err == -EUCLEAN ? -EIO : err,
			                   "cannot read %s: %s; nothing was changed, so check the "
			                   "drive, or choose another --disk-dir",
			                   path.text, strerror(-err));
	}
	return try_open(folder, true, out, problem);
}

void catalog_close(struct catalog *catalog)
{
	for (int i = 0; i < SQL_COUNT; i++)
		sqlite3_finalize(catalog->statements[i]);
	sqlite3_close(catalog->reader);
	sqlite3_close(catalog->folder);
	if (catalog->log_fd >= 0) {
		sqlite3_db_config(catalog->writer, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE,
		                  (int)catalog->sync_failed, NULL);
		close(catalog->log_fd);
	}
	sqlite3_close(catalog->writer);
	free(catalog);
}

void catalog_summary(const struct catalog *catalog, struct facts *facts, struct totals *totals)
{
	if (facts)
		*facts = catalog->facts;
	*totals = catalog->totals;
}

int catalog_health(const struct catalog *catalog)
{
	return catalog->sync_failed ? -EIO : 0;
}

int catalog_sync(struct catalog *catalog)
{
	if (fdatasync(catalog->log_fd))
		return note_failed_sync(catalog, -errno);
	return catalog_health(catalog);
}

uint64_t catalog_log_size(const struct catalog *catalog)
{
	return catalog->log_size;
}

int catalog_checkpoint(struct catalog *catalog)
{
	int err = catalog_health(catalog);

	return err ? err : execute(catalog, catalog->folder, "PRAGMA wal_checkpoint(PASSIVE)");
}

int catalog_reset_log(struct catalog *catalog)
{
	int err = catalog_health(catalog);

	/* The first write after a complete fold restarts the log, and pays for a sync. */
	return err ? err
	           : execute(catalog, catalog->writer,
	                     "PRAGMA user_version = " EXPANDED(CATALOG_FORMAT));
}

int catalog_verify(struct catalog *catalog)
{
	sqlite3 *connection = NULL;
	int err = connect_to(catalog, &connection);

	if (!err)
		err = verify_with(catalog, connection);
	sqlite3_close(connection);
	return err;
}
