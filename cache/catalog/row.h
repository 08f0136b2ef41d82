/*
 * What the catalog stores about one node. The columns, their order and the values of the enums are
 * part of the stored format (K5).
 */
#pragma once

#include "util/problem.h"

struct blob {
	void *data; /* NULL for none */
	size_t size;
};

enum row_flag {
	ROW_SYNCED = 1 << 0, /* the object at `key` is this content */
	ROW_MOVED = 1 << 1,  /* `key` is not where the node belongs */
	/*
	 * A file's downloaded pages have not been checked against the object's checksum. For a
	 * directory, its marker was seen in a listing and not written by us.
	 */
	ROW_UNVERIFIED = 1 << 2,
	ROW_WAS_READ = 1 << 3, /* a `cache` file that has been read since it last changed */
	ROW_IMPLIED = 1 << 4,  /* a directory that lasts as long as the bucket has keys under it */
	ROW_WALK = 1 << 5,     /* a directory whose descendants have a new path or new settings */
	ROW_IN_DOUBT = 1 << 6, /* a write to `key` was sent and not answered, and may yet land */
	ROW_MAY_VANISH = 1 << 7, /* and one such write was a deletion */
	ROW_ORDERED = 1 << 8,    /* a tombstone that waits for its turn under order=safe */
	ROW_FSYNCED = 1 << 9,    /* fsynced while open, and further than the bucket has it */
	ROW_REWRITTEN = 1 << 10, /* an open file that no longer begins with its complete version */
	ROW_RENAMED = 1 << 11,   /* a directory that has been renamed on this mount */
	ROW_COVERS = 1 << 12,    /* the bucket has shown something of another kind under its name */

	ROW_FROM_PEER = 1 << 30, /* a copy, as cache/fleet/fleet.h explains */

	/* cache/node/attributes.h explains these five. */
	ROW_ATTRIBUTES_CHECKED = 1 << 17,
	ROW_ATTRIBUTES_ASSUMED = 1 << 18,
	ROW_MODE_UNSENT = 1 << 19,
	ROW_OWNER_UNSENT = 1 << 20,
	ROW_MTIME_UNSENT = 1 << 21,

	ROW_KEEP_OBJECT = 1 << 23, /* the object is known to have been written as `keep` */
	ROW_DISCARDED = 1 << 24,   /* it was removed as a `cache` file, and not by a client */
	/* It stays in its class although the bucket's settings have changed (node/settings.h). */
	ROW_HELD_KEEP = 1 << 25,
	ROW_HELD_LOCAL = 1 << 28,
};

#define ROW_HELD (ROW_HELD_KEEP | ROW_HELD_LOCAL)
#define ROW_DOUBTS (ROW_IN_DOUBT | ROW_MAY_VANISH)
/* These describe the object at `key`, and pass from node to node with it. */
#define ROW_OF_OBJECT (ROW_DOUBTS | ROW_KEEP_OBJECT | ROW_DISCARDED)

/* The upload queue that a node is in. Each queue is ordered by `since`. */
enum queue {
	QUEUE_NONE,
	QUEUE_WALK,  /* directories with ROW_WALK */
	QUEUE_KEEP,  /* uploads of `keep` files and directories, and all deletions */
	QUEUE_CACHE, /* uploads of `cache` files */
	QUEUE_OPEN,  /* files that will join one of those two when their writers are gone */
	QUEUE_DOUBT, /* nodes that are done, but whose keys are watched for a late write */
};

/* X(type, column). Times are nanoseconds since 1970. */
#define ROW_NUMBERS(X)                                                                     \
	X(uint64_t, parent) /* 0 for the root and for what has no name */                  \
	X(uint64_t, size)                                                                  \
	X(uint64_t, device) /* for a regular file, see node_timestamp() */                 \
	X(int64_t, atime)                                                                  \
	X(int64_t, mtime)                                                                  \
	X(int64_t, ctime)                                                                  \
	X(int64_t, used)  /* when it was last opened, roughly; see order.h */              \
	X(int64_t, since) /* the time of the oldest change that the bucket has not seen */ \
	X(uint64_t, object_size)                                                           \
	X(int64_t, object_mtime)                                                           \
	X(uint64_t, checksum)   /* the object's or a copy's, or 0; see U7 */               \
	X(uint64_t, store)      /* the id in its disk file's name; 0 if it has none */     \
	X(uint64_t, disk_bytes) /* of both versions together */                            \
	X(uint32_t, mode)                                                                  \
	X(uint32_t, uid)                                                                   \
	X(uint32_t, gid)                                                                   \
	X(uint32_t, children) /* a regular file stores its usage here; see usage.c */      \
	X(uint32_t, subdirs)  /* a regular file has its hit count here; see hits.h */      \
	X(uint32_t, flags)    /* enum row_flag */                                          \
	X(uint8_t, pin)       /* enum tier */                                              \
	X(uint8_t, queue)     /* enum queue */                                             \
	X(uint8_t, droppable) /* it has disk_bytes, and they may be thrown away */         \
	X(uint8_t, unstable)  /* a file whose committed version is not also its durable one */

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

/* Whether a file's local bytes can be given up. The last is never stored. */
enum usage_kind {
	USAGE_KEPT,      /* no: it is pinned, or nothing else will have it */
	USAGE_PENDING,   /* once it is uploaded */
	USAGE_DROPPABLE, /* yes */
	USAGE_OPEN,      /* not before it is closed: it is being written, or is removed */
	USAGE_KINDS
};

/* What a regular file counts towards the bounds above it (usage.h). Zeroed, it is nothing. */
struct file_usage {
	uint64_t account; /* the inode number of that account's directory */
	uint64_t local_bytes, remote_bytes;
	uint8_t kind;
	bool evictable; /* it is droppable, and under a max-size */
};

/* A row with its versions, which cache/node/version.c encodes. All it points to is on the heap. */
struct record {
	struct row row;
	struct blob durable;   /* the column `stable` */
	struct blob committed; /* the column `recorded`, and only if the row is unstable */
	struct file_usage usage;
	bool existed; /* for catalog_write(): the catalog may have this row already */
	bool remove;  /* and the row is to be deleted, so only row.ino counts */
};

/* Even after a failure, the copy is to be freed. */
MUST_CHECK int row_copy(struct row *to, const struct row *from);
/* Copies the columns that only a commit works out. */
void row_copy_derived(struct row *to, const struct row *from);
bool rows_match(const struct row *a, const struct row *b);
/* Whether they name the same version of the same object, or none. */
bool rows_share_object(const struct row *a, const struct row *b);
void row_free(struct row *row);
void record_free(struct record *record);
