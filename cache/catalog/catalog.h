/*
 * The catalog: an SQLite database in WAL mode, with one row (row.h) for every file, directory and
 * link, and for every object that is yet to be deleted. Besides the rows it has the summary, which
 * is the facts and the totals below, and notes, which are short texts filed by kind and name.
 *
 * It knows nothing of nodes or of the engine's lock. cache/node/commit.c decides when each of these
 * steps is taken:
 *
 *   catalog_write() --> IN THE WAL --catalog_sync()--> SYNCED
 *                       survives kill -9               survives a power loss
 *                             |                          |
 *                             '--- catalog_checkpoint() -+--> IN THE DATABASE FILE, and synced
 *
 * K1  The writing side has one connection, for one thread at a time: the owner of the commit. The
 *     reading side has a pool of them, for any thread. Neither side waits for the other.
 * K2  A read sees one whole state of the catalog, with every write that had returned when it began.
 *     Only a checkpoint and a reset of the WAL wait for reads, and only for those under way.
 * K3  The summary and the tables of places.h are written in the same transaction as the rows, so
 *     they always match them.
 * K4  Once a sync has failed, every write, sync and checkpoint fails until the catalog is opened
 *     again. Linux reports a failed write-back once and calls the pages clean, so a later sync
 *     would succeed without them. Only catalog_open() can check the WAL and write it again.
 * K5  A change to the columns, or to the meaning of their values, needs a new CATALOG_FORMAT.
 */
#pragma once

#include "cache/catalog/row.h"

#include <limits.h>

#define CATALOG_FORMAT 2

struct catalog;

/* The totals are sums over all rows. count_row() in write_side.c defines each. */
/* clang-format off */
#define CATALOG_TOTALS(X) \
	X(files) X(objects) X(disk_bytes) X(droppable_bytes) X(remote_bytes) X(backlog_files) \
	X(backlog_bytes) X(memory_pinned_bytes) X(disk_pinned_bytes)
/* clang-format on */

struct totals {
#define X(name) uint64_t name;
	CATALOG_TOTALS(X)
#undef X
};

/* The facts are what the engine stores about the filesystem as a whole, as in a superblock. */
#define CATALOG_FACTS(X)                                                              \
	X(node_id)      /* tells this disk folder from every other */                 \
	X(next_id)      /* for the next inode, memory file or disk file */            \
	X(clean)        /* the last run stopped with all saved, and no slot leaked */ \
	X(indexed)      /* the bucket has been listed whole at least once */          \
	X(rules)        /* a hash of the options that decide classes and uploads */   \
	X(longest_path) /* no path is longer */                                       \
	X(shortest_ttl) /* no stored ttl is shorter; 0 if there is none */

struct facts {
#define X(name) uint64_t name;
	CATALOG_FACTS(X)
#undef X
};

/* Opening and closing. */

/* The names of the files that make up a catalog, ending in NULL. */
extern const char *const catalog_files[];

/*
 * Makes the catalog if the folder has none. -EPROTO for a format that this version does not know,
 * and -EUCLEAN only for proven damage. `in_haste` skips the check that a small one otherwise gets.
 */
MUST_CHECK int catalog_open(const char *folder, bool in_haste, struct catalog **out,
                            struct problem *problem);
void catalog_close(struct catalog *catalog);
/* As of the last write, which must have ended. `facts` may be NULL. A new catalog has zeros. */
void catalog_summary(const struct catalog *catalog, struct facts *facts, struct totals *totals);

/* The writing side. */

/* Writes the records and the summary in one transaction, or on an error, none of them. */
MUST_CHECK int catalog_write(struct catalog *catalog, const struct record *records, size_t count,
                             const struct facts *facts);
/* Writes a note, in a transaction of its own. A NULL value removes it. */
MUST_CHECK int catalog_set_note(struct catalog *catalog, const char *kind, const char *name,
                                const char *value);
/* Makes the WAL start over, if catalog_checkpoint() has copied all of it, and cuts it to `keep`. */
MUST_CHECK int catalog_reset_log(struct catalog *catalog, uint64_t keep);

/* These may run beside both sides. */

/* -EIO once any sync of the catalog has failed (K4). */
MUST_CHECK int catalog_health(const struct catalog *catalog);
/* Makes every finished transaction survive a power loss. */
MUST_CHECK int catalog_sync(struct catalog *catalog);
/* The bytes in the WAL, as of the last write. */
uint64_t catalog_log_size(const struct catalog *catalog);
/* Copies the WAL into the database, up to the last write. One thread at a time. */
MUST_CHECK int catalog_checkpoint(struct catalog *catalog);
/* Runs SQLite's own check of its structure, which reads the whole database. */
MUST_CHECK int catalog_verify(struct catalog *catalog);

/*
 * The reading side. A search that finds nothing gives -ENOENT, and damage gives -EUCLEAN. Each call
 * may wait for the drive.
 */

MUST_CHECK int catalog_read(struct catalog *catalog, uint64_t ino, struct record *out);
/* Finds the row with this name in a directory; or with parent 0, with this key. */
MUST_CHECK int catalog_find(struct catalog *catalog, uint64_t parent, const char *text,
                            struct record *out);
/* Here and below, a visit that returns nonzero ends the loop with that result. It may not read. */
MUST_CHECK int catalog_each_note(struct catalog *catalog, const char *kind,
                                 int (*visit)(void *context, const char *name, const char *value),
                                 void *context);

typedef int text_visit(void *context, uint64_t ino, uint32_t mode, const char *text);

/* Visits, in order, a directory's names that come after `after`; or with parent 0, the keys. */
MUST_CHECK int catalog_each_after(struct catalog *catalog, uint64_t parent, const char *after,
                                  size_t limit, text_visit *visit, void *context);
/* The same, but it goes on into later directories, and gives each name's directory as `ino`. */
MUST_CHECK int catalog_each_name(struct catalog *catalog, uint64_t parent, const char *after,
                                 size_t limit, text_visit *visit, void *context);

enum scan {
	SCAN_QUEUE,     /* the rows in one queue, by `since` */
	SCAN_DROPPABLE, /* the droppable rows, by `used` */
	SCAN_UNSTABLE,  /* the unstable rows, by inode number */
	SCAN_PINNED,    /* the pinned rows, by inode number */
};

/* Where a row stands in a scan. Zeroed, it stands before them all. */
struct position {
	int64_t time;
	uint64_t ino;
};

/* Finds up to *count rows after a position, and sets *count. Fewer means that the scan is over. */
MUST_CHECK int catalog_scan(struct catalog *catalog, enum scan scan, enum queue queue,
                            struct position after, struct position *found, size_t *count);
