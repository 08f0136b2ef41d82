/* The tables of accounts and of evictable files. Format 1 lacks them, so no statement is kept. */
#include "cache/catalog/private.h"

#include <assert.h>
#include <endian.h>

/*
 * A regular file has no children, so that column has its usage, if any, as a blob of two
 * little-endian words: the account and the local bytes. Those are whole blocks, which leaves their
 * low bits for the rest.
 */
#define KIND_MASK 3
#define EVICTABLE 4
#define OBJECT_COUNTS 8 /* its remote bytes are the row's object_size */
#define LOW_BITS 15

int file_usage_bind(sqlite3_stmt *statement, const struct record *record)
{
	const struct file_usage *usage = &record->usage;
	uint64_t words[] = {htole64(usage->account),
	                    htole64(usage->local_bytes | usage->kind |
	                            (usage->evictable ? EVICTABLE : 0) |
	                            (usage->remote_bytes ? OBJECT_COUNTS : 0))};

	if (!usage->account)
		return SQLITE_OK;
	assert(!(usage->local_bytes & LOW_BITS) && usage->kind < USAGE_OPEN);
	assert(!usage->remote_bytes || usage->remote_bytes == record->row.object_size);
	return sqlite3_bind_blob(statement, COLUMN_children + 1, words, sizeof(words),
	                         SQLITE_TRANSIENT);
}

struct file_usage file_usage_at(sqlite3_stmt *statement, int children, int object_size)
{
	const void *blob = sqlite3_column_type(statement, children) == SQLITE_BLOB
	                           ? sqlite3_column_blob(statement, children)
	                           : NULL;
	uint64_t words[2];

	if (!blob || sqlite3_column_bytes(statement, children) != sizeof(words))
		return (struct file_usage){0};
	memcpy(words, blob, sizeof(words));
	uint64_t local = le64toh(words[1]);

	return (struct file_usage){
	        .account = le64toh(words[0]),
	        .local_bytes = local & ~(uint64_t)LOW_BITS,
	        .remote_bytes = local & OBJECT_COUNTS ? number_at(statement, object_size) : 0,
	        .kind = local & KIND_MASK,
	        .evictable = local & EVICTABLE,
	};
}

/* Prepares *statement unless that is done, and binds the numbers. */
static int prepare(struct catalog *catalog, sqlite3 *connection, const char *sql,
                   sqlite3_stmt **statement, const uint64_t *numbers, size_t count)
{
	int err = *statement
	                  ? 0
	                  : catalog_error(catalog, connection,
	                                  sqlite3_prepare_v2(connection, sql, -1, statement, NULL));

	for (size_t i = 0; !err && i < count; i++)
		if (sqlite3_bind_int64(*statement, (int)i + 1, (int64_t)numbers[i]))
			err = -EIO;
	return err;
}

static int run(struct catalog *catalog, const char *sql, sqlite3_stmt **statement,
               const uint64_t *numbers, size_t count)
{
	int err = prepare(catalog, catalog->writer, sql, statement, numbers, count);

	return err ? err : catalog_run(catalog, *statement);
}

static int write_sums(struct catalog *catalog, struct account_changes *changes)
{
	int err = 0;

	for (; !err && changes->count; changes->count--) {
		const struct usage *usage = &changes->all[changes->count - 1].usage;
		uint64_t numbers[] = {changes->all[changes->count - 1].account,
		                      usage->local_bytes[USAGE_KEPT],
		                      usage->local_bytes[USAGE_PENDING],
		                      usage->local_bytes[USAGE_DROPPABLE], usage->remote_bytes};

		err = run(
		        catalog,
		        "INSERT INTO accounts VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (ino) DO "
		        "UPDATE"
		        " SET kept = kept + ?2, pending = pending + ?3, droppable = droppable + ?4,"
		        " remote = remote + ?5",
		        &changes->add_to_sums, numbers, COUNT_OF(numbers));
		if (!err)
			err = run(catalog,
			          "DELETE FROM accounts WHERE ino = ? AND"
			          " kept = 0 AND pending = 0 AND droppable = 0 AND remote = 0",
			          &changes->delete_sums, numbers, 1);
	}
	return err;
}

int accounts_count_row(struct catalog *catalog, struct account_changes *changes, uint64_t ino,
                       int64_t used, const struct file_usage *usage, bool stored)
{
	uint64_t place[] = {usage->account, (uint64_t)used, ino};
	struct usage sum = usage_of(usage);
	size_t at = 0;

	if (!usage->account || !catalog_has_usage(catalog))
		return 0;
	while (at < changes->count && changes->all[at].account != usage->account)
		at++;
	int err = at == COUNT_OF(changes->all) ? write_sums(catalog, changes) : 0;

	if (err)
		return err;
	if (at >= changes->count) {
		at = changes->count++;
		changes->all[at].account = usage->account;
		changes->all[at].usage = (struct usage){0};
	}
	usage_add(&changes->all[at].usage, &sum, stored ? 1 : UINT64_MAX);
	if (!usage->evictable)
		return 0;
	return stored ? run(catalog, "INSERT OR REPLACE INTO evictable VALUES (?, ?, ?)",
	                    &changes->insert_file, place, COUNT_OF(place))
	              : run(catalog,
	                    "DELETE FROM evictable WHERE account = ? AND used = ? AND ino = ?",
	                    &changes->delete_file, place, COUNT_OF(place));
}

int accounts_end_changes(struct catalog *catalog, struct account_changes *changes, int err)
{
	if (!err)
		err = write_sums(catalog, changes);
	sqlite3_finalize(changes->add_to_sums);
	sqlite3_finalize(changes->delete_sums);
	sqlite3_finalize(changes->insert_file);
	sqlite3_finalize(changes->delete_file);
	return err;
}

bool catalog_has_usage(const struct catalog *catalog)
{
	return catalog->format >= CATALOG_FORMAT;
}

int catalog_each_account(struct catalog *catalog,
                         int (*visit)(void *context, uint64_t account, const struct usage *usage),
                         void *context)
{
	sqlite3_stmt *statement = NULL;

	if (!catalog_has_usage(catalog))
		return 0;
	int err = prepare(catalog, catalog->writer,
	                  "SELECT ino, kept, pending, droppable, remote FROM accounts", &statement,
	                  NULL, 0);

	while (!err && (err = catalog_step(catalog, statement)) > 0) {
		struct usage usage = {.local_bytes = {[USAGE_KEPT] = number_at(statement, 1),
		                                      [USAGE_PENDING] = number_at(statement, 2),
		                                      [USAGE_DROPPABLE] = number_at(statement, 3)},
		                      .remote_bytes = number_at(statement, 4)};

		err = visit(context, number_at(statement, 0), &usage);
	}
	sqlite3_finalize(statement);
	return err;
}

int catalog_next_evictable(struct catalog *catalog, uint64_t account, struct position *position)
{
	if (!catalog_has_usage(catalog))
		return -ENOENT;
	uint64_t after[] = {account, (uint64_t)position->time, position->ino};
	struct reader *reader = reader_take(catalog);
	sqlite3_stmt *statement = NULL;
	int err =
	        prepare(catalog, reader->connection,
	                "SELECT used, ino FROM evictable WHERE account = ? AND (used, ino) > (?, ?)"
	                " ORDER BY used, ino LIMIT 1",
	                &statement, after, COUNT_OF(after));
	int found = err ? err : catalog_step(catalog, statement);

	if (found > 0)
		*position = (struct position){sqlite3_column_int64(statement, 0),
		                              number_at(statement, 1)};
	sqlite3_finalize(statement);
	reader_give_back(catalog, reader);
	return found > 0 ? 0 : found ? found : -ENOENT;
}

int catalog_each_file_usage(struct catalog *catalog,
                            int (*visit)(void *context, uint64_t ino,
                                         const struct file_usage *usage),
                            void *context)
{
	struct reader *reader = reader_take(catalog);
	sqlite3_stmt *statement = NULL;
	int err = prepare(catalog, reader->connection,
	                  "SELECT ino, children, object_size FROM nodes", &statement, NULL, 0);

	while (!err && (err = catalog_step(catalog, statement)) > 0) {
		struct file_usage usage = file_usage_at(statement, 1, 2);

		err = usage.account ? visit(context, number_at(statement, 0), &usage) : 0;
	}
	sqlite3_finalize(statement);
	reader_give_back(catalog, reader);
	return err;
}
