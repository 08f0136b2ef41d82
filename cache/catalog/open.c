/* Opening and closing the catalog, and checking it for damage. */
#include "cache/catalog/private.h"

#include "util/blocking.h"
#include "util/io.h"
#include "util/text.h"

#include <endian.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* A catalog up to this size is checked at every mount, and a larger one once it is suspect. */
#define SMALL_CATALOG (32 * MIB)

#define FACT_COUNT (sizeof(struct facts) / sizeof(uint64_t))
#define TOTAL_COUNT (sizeof(struct totals) / sizeof(uint64_t))

const char *const catalog_files[] = {"catalog.db-wal", "catalog.db-shm", "catalog.db-suspect",
                                     "catalog.db", NULL};

/* A commit neither syncs nor checkpoints the WAL: the engine chooses when, and on which thread. */
static const char connection_settings[] =
        "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA cache_size = -8192;"
        "PRAGMA journal_size_limit = 4194304; PRAGMA temp_store = MEMORY;"
        "PRAGMA cell_size_check = ON;";

/* Each new name changes a page of its own, and the pages of the largest commit have to fit. */
static const char writer_settings[] = "PRAGMA journal_mode = WAL; PRAGMA cache_size = -32768;";

struct file_path catalog_path(const struct catalog *catalog, const char *suffix)
{
	struct file_path path;

	text_format(path.text, sizeof(path.text), "%s%s", catalog->path, suffix);
	return path;
}

int catalog_create_file(const struct catalog *catalog, const char *suffix)
{
	int fd = open(catalog_path(catalog, suffix).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	return fd < 0 || close(fd) ? -errno : 0;
}

static int connect_to(struct catalog *catalog, sqlite3 **connection)
{
	int code = sqlite3_open_v2(catalog->path, connection,
	                           SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL);

	if (!code)
		code = sqlite3_extended_result_codes(*connection, 1);
	if (!code)
		code = sqlite3_busy_timeout(*connection, 5000);
	/* Closing must not change a catalog that failed to open. catalog_close() undoes this. */
	if (!code)
		code = sqlite3_db_config(*connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
	return code ? catalog_error(catalog, *connection, code)
	            : catalog_execute(catalog, *connection, connection_settings);
}

/* Reads the first row of a query as numbers, which stay as they are if there is no row. */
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

/* Makes an empty database, unless a WAL shows that there was one: SQLite would delete that WAL. */
static int create_if_new(const struct catalog *catalog)
{
	struct stat log;

	if (stat(catalog_path(catalog, "-wal").text, &log))
		return errno == ENOENT ? catalog_create_file(catalog, "") : -errno;
	return log.st_size ? -EUCLEAN : catalog_create_file(catalog, "");
}

/* Reads the format from the file's header, as SQLite changes the folder merely by opening it. */
static int read_header(const struct catalog *catalog, uint64_t *format, uint64_t *size)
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
	*format = be32toh(header[15]); /* user_version */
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
	/* The columns are the primary key, the facts and the totals. */
	uint64_t numbers[1 + FACT_COUNT + TOTAL_COUNT] = {0};
	int err = query_numbers(catalog, catalog->writer, "SELECT * FROM summary", numbers,
	                        COUNT_OF(numbers));

	memcpy(&catalog->facts, numbers + 1, sizeof(struct facts));
	memcpy(&catalog->totals, numbers + 1 + FACT_COUNT, sizeof(struct totals));
	return err;
}

/* SQLite calls this after each transaction that has written something. */
static int note_write(void *context, sqlite3 *connection, const char *database, int pages)
{
	struct catalog *catalog = context;

	(void)connection, (void)database;
	catalog->log_size = (uint64_t)pages * 4096;
	readers_note_write(catalog);
	return SQLITE_OK;
}

/* Prepares the statements from `first` up to `end`. */
static int prepare_statements(struct catalog *catalog, sqlite3 *connection,
                              sqlite3_stmt **statements, int first, int end)
{
	int err = 0;

	for (int i = first; !err && i < end; i++)
		err = catalog_error(catalog, connection,
		                    sqlite3_prepare_v3(connection, catalog_statements[i], -1,
		                                       SQLITE_PREPARE_PERSISTENT, &statements[i],
		                                       NULL));
	return err;
}

/* All are opened now, so that no lookup can fail for want of a descriptor. */
static int open_readers(struct catalog *catalog)
{
	int err = 0;

	for (size_t i = 0; !err && i < READERS; i++) {
		struct reader *reader = &catalog->readers.all[i];

		err = connect_to(catalog, &reader->connection);
		if (!err)
			err = prepare_statements(catalog, reader->connection, reader->statements,
			                         SQL_BEGIN_VIEW, SQL_COUNT);
	}
	return err;
}

/*
 * A sync of the last run may have failed, which leaves parts of its WAL in the page cache alone.
 * Copying the WAL into the database writes them again. A full disk must not stop a start.
 */
static int checkpoint_old_log(struct catalog *catalog)
{
	int err = catalog_execute(catalog, catalog->writer, "PRAGMA wal_checkpoint(RESTART)");

	return err == -ENOSPC ? 0 : err;
}

static int open_database(struct catalog *catalog, uint64_t check_up_to, uint64_t *format)
{
	uint64_t size = 0;
	int err = read_header(catalog, format, &size);

	if (!err && *format <= CATALOG_FORMAT)
		err = connect_to(catalog, &catalog->writer);
	/* The WAL may hold a later format than the header showed. */
	if (!err && *format <= CATALOG_FORMAT)
		err = query_numbers(catalog, catalog->writer, "PRAGMA user_version", format, 1);
	if (err || *format > CATALOG_FORMAT)
		return err ? err : -EPROTO;
	catalog->format = *format ? *format : CATALOG_FORMAT;
	err = catalog_execute(catalog, catalog->writer, writer_settings);
	if (!err && !*format)
		err = catalog_execute(catalog, catalog->writer, catalog_schema);
	if (!err && (size <= check_up_to || !access(catalog_path(catalog, SUSPECT).text, F_OK)))
		err = verify_with(catalog, catalog->writer);
	if (!err && unlink(catalog_path(catalog, SUSPECT).text) && errno != ENOENT)
		err = -errno;
	if (!err)
		err = checkpoint_old_log(catalog);
	if (!err)
		err = open_readers(catalog);
	if (!err)
		err = connect_to(catalog, &catalog->checkpointer);
	if (!err)
		err = prepare_statements(catalog, catalog->writer, catalog->statements, 0,
		                         SQL_BEGIN_VIEW);
	if (!err)
		err = update_prepare(catalog);
	if (!err)
		err = load_summary(catalog);
	if (err)
		return err;
	sqlite3_wal_hook(catalog->writer, note_write, catalog);
	/* SQLite keeps no lock on this file, so a second descriptor cannot drop one. */
	catalog->log_fd = open(catalog_path(catalog, "-wal").text, O_RDONLY | O_CLOEXEC);
	return catalog->log_fd < 0 ? -errno : 0;
}

static int try_open(const char *folder, uint64_t check_up_to, struct catalog **out,
                    struct problem *problem)
{
	struct catalog *catalog = calloc(1, sizeof(*catalog));
	uint64_t format = 0;

	if (!catalog)
		return problem_set(problem, -ENOMEM, "out of memory");
	catalog->log_fd = -1;
	readers_init(&catalog->readers);
	int err = text_format(catalog->path, sizeof(catalog->path), "%s/catalog.db", folder)
	                  ? open_database(catalog, check_up_to, &format)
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

/* Reads a whole file, only to learn whether it can be read. */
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

int catalog_open(const char *folder, bool in_haste, struct catalog **out, struct problem *problem)
{
	int err = try_open(folder, in_haste ? 0 : SMALL_CATALOG, out, problem);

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
	return try_open(folder, UINT64_MAX, out, problem);
}

void catalog_close(struct catalog *catalog)
{
	for (int i = 0; i < SQL_BEGIN_VIEW; i++)
		sqlite3_finalize(catalog->statements[i]);
	sqlite3_finalize(catalog->update);
	readers_close(&catalog->readers);
	sqlite3_close(catalog->checkpointer);
	/* The last connection to close checkpoints the WAL, if the catalog is sound (K4). */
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

int catalog_verify(struct catalog *catalog)
{
	assert_may_block();
	sqlite3 *connection = NULL;
	int err = connect_to(catalog, &connection);

	if (!err)
		err = verify_with(catalog, connection);
	sqlite3_close(connection);
	return err;
}
