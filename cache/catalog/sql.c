/* Running statements, and turning SQLite's errors into the engine's. */
#include "cache/catalog/private.h"

#include "util/log.h"
#include "util/text.h"

#include <stdatomic.h>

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

int catalog_note_failed_sync(struct catalog *catalog, int err)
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
		return catalog_note_failed_sync(catalog, err);
	if (err && !is_open)
		text_copy(catalog->open_error, sizeof(catalog->open_error),
		          sqlite3_errmsg(connection));
	if (err == -EUCLEAN && is_open && !catalog_create_file(catalog, SUSPECT))
		log_error("the catalog %s seems damaged; restart tierfs to have it checked",
		          catalog->path);
	return err;
}

int catalog_execute(struct catalog *catalog, sqlite3 *connection, const char *sql)
{
	return catalog_error(catalog, connection, sqlite3_exec(connection, sql, NULL, NULL, NULL));
}

int catalog_step(struct catalog *catalog, sqlite3_stmt *statement)
{
	int code = sqlite3_step(statement);

	return code == SQLITE_ROW ? 1 : catalog_error(catalog, sqlite3_db_handle(statement), code);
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
