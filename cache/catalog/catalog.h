/*
 * The catalog: one SQLite row for every file, directory and link, and for every object that is yet
 * to be deleted. It has a writing side and a reading side, which never wait for each other. Each
 * side is for one thread at a time.
 */
#pragma once

#include "util/problem.h"

#include <limits.h>

#define CATALOG_FORMAT 1

struct catalog;

struct blob {
	void *data; /* NULL for none */
	size_t size;
};

/* The values are part of the format. */
enum row_flag {
	ROW_SYNCED = 1 << 0, /* the object at `key` is this content */
	ROW_MOVED = 1 << 1,  /* `key` is not where the node belongs */
	/* Has downloaded pages that the object's checksum has not seen, or a marker not its own. */
	ROW_UNVERIFIED = 1 << 2,
	ROW_WAS_READ = 1 << 3,
	ROW_IMPLIED = 1 << 4,  /* a directory that lasts as long as the bucket has keys under it */
	ROW_WALK = 1 << 5,     /* a directory whose descendants have a new path or new settings */
	ROW_IN_DOUBT = 1 << 6, /* a write to `key` was sent and not answered, and may yet land */
	ROW_MAY_VANISH = 1 << 7, /* and one such write was a deletion */
};

#define ROW_DOUBTS (ROW_IN_DOUBT | ROW_MAY_VANISH)

enum queue {
	QUEUE_NONE,
	QUEUE_WALK,
	QUEUE_KEEP, /* with every deletion */
	QUEUE_CACHE,
	QUEUE_OPEN,  /* will join one of those two when its writers are gone */
	QUEUE_DOUBT, /* done, but watched for a while */
};

/* X(type, column). Times are nanoseconds since 1970. */
#define ROW_NUMBERS(X)                                                         \
	X(uint64_t, parent) /* 0 for the root and for what has no name */      \
	X(uint64_t, size)                                                      \
	X(uint64_t, device)                                                    \
	X(int64_t, atime)                                                      \
	X(int64_t, mtime)                                                      \
	X(int64_t, ctime)                                                      \
	X(int64_t, used)  /* last opened, roughly */                           \
	X(int64_t, since) /* the oldest change that the bucket has not seen */ \
	X(uint64_t, object_size)                                               \
	X(int64_t, object_mtime)                                               \
	X(uint64_t, checksum)   /* of the object; 0 if unknown */              \
	X(uint64_t, store)      /* names the disk file */                      \
	X(uint64_t, disk_bytes) /* of both versions together */                \
	X(uint32_t, mode)                                                      \
	X(uint32_t, uid)                                                       \
	X(uint32_t, gid)                                                       \
	X(uint32_t, children)                                                  \
	X(uint32_t, subdirs)                                                   \
	X(uint8_t, flags)                                                      \
	X(uint8_t, pin) /* an enum tier */                                     \
	X(uint8_t, queue)                                                      \
	X(uint8_t, droppable)                                                  \
	X(uint8_t, unstable) /* what a power loss would leave is not what is recorded */

#define ROW_TEXTS(X)                                                                 \
	X(name)                                                                      \
	X(key) /* the object that this row answers for; no two rows have the same */ \
	X(etag)                                                                      \
	X(text) /* a symlink's target, or a directory's settings */

struct row {
	uint64_t ino;
#define X(type, column) type column;
	ROW_NUMBERS(X)
#undef X
#define X(column) char *column;
	ROW_TEXTS(X)
#undef X
	struct blob xattrs;
};

/* A row with its encoded versions. Everything in it is on the heap. */
struct record {
	struct row row;
	struct blob durable, committed; /* the second only if the row is unstable */
	bool existed, remove;           /* for catalog_write() */
};

MUST_CHECK int row_copy(struct row *to, const struct row *from);
void row_free(struct row *row);
void record_free(struct record *record);

/* Sums over all rows. */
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

/* What the engine keeps about the catalog as a whole. */
#define CATALOG_FACTS(X)                                                            \
	X(node_id)      /* tells this disk folder from every other */               \
	X(next_id)      /* of inodes and files */                                   \
	X(clean)        /* the last run stopped with everything saved and tidy */   \
	X(indexed)      /* the bucket has been listed whole at least once */        \
	X(rules)        /* a hash of the options that decide classes and uploads */ \
	X(longest_path) /* no path is longer */                                     \
	X(shortest_ttl) /* no stored ttl is shorter; 0 if there is none */

struct facts {
#define X(name) uint64_t name;
	CATALOG_FACTS(X)
#undef X
};

/* The files that make up a catalog, ending in NULL. */
extern const char *const catalog_files[];

/* -EPROTO for a format that this version does not know, and -EUCLEAN only for proven damage. */
MUST_CHECK int catalog_open(const char *folder, struct catalog **out, struct problem *problem);
void catalog_close(struct catalog *catalog);
/* As of the last commit. Facts are zero in a new catalog. */
void catalog_summary(const struct catalog *catalog, struct facts *facts, struct totals *totals);

/* The writing side. */

/* One transaction, which survives the process but not yet the machine. */
MUST_CHECK int catalog_write(struct catalog *catalog, const struct record *records, size_t count,
                             const struct facts *facts);
/* Short texts by kind and name. A NULL value removes one. */
MUST_CHECK int catalog_set_note(struct catalog *catalog, const char *kind, const char *name,
                                const char *value);
/* Lets the log start over. It is quick after catalog_checkpoint(), and with the view released. */
MUST_CHECK int catalog_reset_log(struct catalog *catalog);

/* These may run beside both sides. */

/*
 * -EIO once any sync of the catalog has failed, and every write then fails too. Linux reports a
 * failed write-back once and calls the pages clean, so a later sync would succeed without them.
 * Only catalog_open() can check the log and write it again.
 */
MUST_CHECK int catalog_health(const struct catalog *catalog);
/* Makes every finished transaction survive a power loss. */
MUST_CHECK int catalog_sync(struct catalog *catalog);
uint64_t catalog_log_size(const struct catalog *catalog);
/* Copies the log into the database. One thread at a time. */
MUST_CHECK int catalog_checkpoint(struct catalog *catalog);
/* SQLite's own check of its structure. Slow. */
MUST_CHECK int catalog_verify(struct catalog *catalog);

/* The reading side. It sees one snapshot until the view is released. */

void catalog_release_view(struct catalog *catalog);
MUST_CHECK int catalog_read(struct catalog *catalog, uint64_t ino, struct record *out);
MUST_CHECK int catalog_find_name(struct catalog *catalog, uint64_t parent, const char *name,
                                 uint64_t *ino);
MUST_CHECK int catalog_find_key(struct catalog *catalog, const char *key, uint64_t *ino);
MUST_CHECK int catalog_each_note(struct catalog *catalog, const char *kind,
                                 int (*visit)(void *context, const char *name, const char *value),
                                 void *context);

/* Rows in the order of a text: a directory's names, or with parent 0, all keys. */
MUST_CHECK int
catalog_each_after(struct catalog *catalog, uint64_t parent, const char *after, size_t limit,
                   int (*visit)(void *context, uint64_t ino, uint32_t mode, const char *text),
                   void *context);

enum scan {
	SCAN_QUEUE,     /* one queue, by `since` */
	SCAN_DROPPABLE, /* by `used` */
	SCAN_UNSTABLE,
	SCAN_PINNED,
};

/* Where a row stands in a scan. Zeroed, it stands before them all. */
struct position {
	int64_t time;
	uint64_t ino;
};

/* Up to *count rows after a position. Fewer means the end. */
MUST_CHECK int catalog_scan(struct catalog *catalog, enum scan scan, enum queue queue,
                            struct position after, struct position *found, size_t *count);
