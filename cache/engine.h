/*
 * The engine: a tree of files kept in memory, on disk and in a bucket. It knows neither FUSE nor
 * HTTP. Every call is thread-safe, may block, and returns 0 or -errno.
 *
 * Files are named by inode numbers, which are stable across restarts and never reused. A number
 * whose file has vanished gives -ESTALE: look the name up again.
 *
 * Permissions are the caller's business, as the kernel checks them for a mount. Whoever acts for
 * another process uses engine_resolve() and engine_permits(). The calls of cache/admin.h check
 * for themselves.
 *
 * The folders beside this file implement it. docs/architecture.md has the map.
 */
#pragma once

#include "cache/settings.h"
#include "util/cancel.h"

#include <limits.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#define ENGINE_ROOT 1
#define ENGINE_PAGE (2 * MIB)
#define ENGINE_MIN_MEMORY (8 * MIB)
#define ENGINE_MIN_DISK (8 * MIB)
#define ENGINE_MAX_EXTRA_DISKS 32
#define ENGINE_MAX_FILE_SIZE (GIB << 16)
/* Files up to this size are fetched and verified whole, before engine_open() returns. */
#define ENGINE_WHOLE_FILE (64 * MIB)

struct cluster;
struct engine;
struct handle;
struct peers;
struct receipt;
struct remote;
struct resumption;
struct shared_log;

enum disk_io { DISK_IO_AUTO, DISK_IO_URING, DISK_IO_THREADS };
/* TIER_PEER only ever says who has served an open. Otherwise a peer stands in for the remote. */
enum tier { TIER_NONE, TIER_MEMORY, TIER_DISK, TIER_REMOTE, TIER_PEER };

/* For objects that state no owner or mode. What is not set comes from their directory. */
struct default_attributes {
	bool has_uid, has_gid, has_umask;
	uid_t uid;
	gid_t gid;
	mode_t umask;
};

/* A drive of the disk tier besides the one that has the catalog. */
struct extra_disk {
	const char *dir; /* absolute */
	uint64_t size;   /* these two are like disk_size and disk_percent */
	double percent;
	bool drain; /* it is to be emptied, and then forgotten */
};

struct engine_config {
	const char *disk_dir;   /* absolute; created if missing */
	const char *memory_dir; /* NULL: a private tmpfs in disk_dir, or else /dev/shm */
	uint64_t memory;
	uint64_t disk_size;  /* 0: disk_percent of what the filesystem can give */
	double disk_percent; /* 0: 80 */
	const struct extra_disk *extra_disks;
	size_t extra_disk_count;
	bool bounds_disk_writes;
	uint64_t disk_writes;  /* then: the bytes of `cache` files that each drive takes in a day */
	int64_t drive_timeout; /* a drive that holds a probe this long has failed; 0: 4 s */
	enum disk_io disk_io;
	struct remote *remote;                     /* optional; outlives the engine */
	bool read_only;                            /* never changes the bucket */
	unsigned upload_workers, download_workers; /* 0: 8 and 32 */
	int64_t refresh;                           /* 0: a minute, longer for a huge bucket */
	const char *root_class;                    /* optional: --class */
	const char *const *sets;                   /* each --set: "DIR name=value ..." */
	size_t set_count;
	uid_t root_uid; /* of the root directory, when the catalog is new */
	gid_t root_gid;
	mode_t root_mode;
	struct default_attributes defaults;
	/* Optional, as a pair, and they outlive the engine, which joins and serves by itself. */
	struct cluster *cluster;
	struct peers *peers;
	int64_t peer_timeout; /* as in peer_config */
	/* cache/resume.h explains these two. Both are optional, and the journal outlives the
	 * engine. */
	struct shared_log *journal;
	const struct resumption *resumption; /* given exactly if the journal is a killed engine's */
};

/* On whose behalf a call is made. Zeroed, it is root, who has no deadline of its own. */
struct caller {
	uid_t uid;
	gid_t gid;
	const gid_t *groups;
	size_t group_count;
	uint32_t thread;  /* the client's; eviction and prefetching follow each thread's uses */
	bool is_kernel;   /* then the watcher is not told of the caller's changes */
	bool has_handle;  /* it asks through an open file, so no cached name is behind the call */
	bool no_prefetch; /* its stats are no sign of reads to come */
	/*
	 * A call that would wait for the remote, or for room that only the remote can free, gives
	 * -EINPROGRESS instead. Making it again with the same `began` is then right, unless its
	 * receipt is signed: engine_await_name() finishes such a change of a name.
	 */
	bool no_remote_wait;
	int64_t began; /* by clock_now(); the engine's deadlines count from it. 0 means now. */
	int64_t looked_ahead_at; /* from engine_look_ahead(), if the call is about its paths */
	struct cancel cancel;
	/* Optional. Called with cancel.context and the engine locked, before the call waits. */
	void (*will_block)(void *context);
	/* Optional, and called likewise but unlocked: whether `thread` is surely another process's.
	 */
	bool (*is_other_process)(void *context, uint32_t thread);
	struct receipt *receipt; /* optional: see cache/resume.h */
};

struct attributes {
	struct stat stat;
	bool in_memory;   /* a file of up to ENGINE_WHOLE_FILE that a read would not have to load */
	bool cold;        /* its stats steer prefetching, so they should not be cached */
	bool shared;      /* other nodes change it unannounced, so nothing about it may be cached */
	bool provisional; /* the bucket could not be asked, so it passes for private; not cached */
	bool uncached_name; /* from a lookup: the kernel must ask again at each use of the name */
};

/* Recovers what the folder holds and starts the engine's threads. */
MUST_CHECK int engine_start(const struct engine_config *config, struct engine **out,
                            struct problem *problem);
/*
 * Brings a disk folder of an older format up to date, once nothing can refuse the start any more.
 * Otherwise that happens when the first data needs it.
 */
void engine_upgrade_format(struct engine *engine);
/*
 * Closes what is still open, saves everything to disk, uploads for up to `drain`, and frees the
 * engine. If something could not be saved, it fails and leaves the memory tier for the next start.
 */
MUST_CHECK int engine_stop(struct engine *engine, int64_t drain);
/* Frees the engine and saves nothing, leaving its folders as kill -9 would. */
void engine_abandon(struct engine *engine);
/* Checks the engine's bookkeeping against itself. Holds at any moment; costs a pass over memory. */
MUST_CHECK int engine_check_invariants(struct engine *engine, struct problem *problem);

/* Tells a cache above the engine, such as the kernel's, of changes that it did not ask for. */
struct engine_watcher {
	/* Both are called with the engine locked, so they may only queue the news. */
	void (*attributes_changed)(void *context, uint64_t ino);
	void (*name_gone)(void *context, uint64_t parent, const char *name);
	void *context;
	/* Optional, and called likewise: whether a program has the directory open. */
	bool (*is_open)(void *context, uint64_t dir);
	/* Optional: whether a program has a lock on the file. Called unlocked, even after the
	 * watch. */
	bool (*is_locked)(dev_t device, uint64_t ino);
	dev_t device;
	/* Optional, and called locked: the file's pages are to leave that cache. */
	void (*drop_pages)(void *context, uint64_t ino);
};

/* NULL ends the watch. */
void engine_watch(struct engine *engine, const struct engine_watcher *watcher);

/* Names. */

MUST_CHECK int engine_lookup(struct engine *engine, const struct caller *caller, uint64_t parent,
                             const char *name, struct attributes *out);
/*
 * Walks a relative path from `start`, with the caller's search permission and without following
 * symlinks. `..` gives -EINVAL. An empty path is `start` itself.
 */
MUST_CHECK int engine_resolve(struct engine *engine, const struct caller *caller, uint64_t start,
                              const char *path, struct attributes *out);
/*
 * Asks the cluster, in one round trip, about those of the paths under `base` that are missing here.
 * Returns what caller.looked_ahead_at is to be for their lookups, which then do not ask again.
 */
int64_t engine_look_ahead(struct engine *engine, const struct caller *caller, const char *base,
                          const char *const *paths, size_t count);
/* Whether the modes give the caller R_OK, W_OK and X_OK as wanted. */
bool engine_permits(const struct caller *caller, const struct stat *stat, int wanted);
/* The path from the root, with no leading slash; empty for the root. */
MUST_CHECK int engine_path(struct engine *engine, uint64_t ino, char *out, size_t size);

struct new_node {
	mode_t mode;        /* with the type */
	dev_t device;       /* of a device node */
	const char *target; /* of a symlink */
};

MUST_CHECK int engine_make(struct engine *engine, const struct caller *caller, uint64_t parent,
                           const char *name, const struct new_node *what, struct attributes *out);
MUST_CHECK int engine_unlink(struct engine *engine, const struct caller *caller, uint64_t parent,
                             const char *name);
MUST_CHECK int engine_rmdir(struct engine *engine, const struct caller *caller, uint64_t parent,
                            const char *name);
/* flags: RENAME_NOREPLACE or RENAME_EXCHANGE. */
MUST_CHECK int engine_rename(struct engine *engine, const struct caller *caller, uint64_t parent,
                             const char *name, uint64_t new_parent, const char *new_name,
                             unsigned flags);
/*
 * In a close-to-open directory, returns once the bucket has what the name has here, and no longer
 * what it had. The calls above end with this. After -EIO the change holds here, and is still sent.
 */
MUST_CHECK int engine_await_name(struct engine *engine, const struct caller *caller,
                                 uint64_t parent, const char *name);
/* The kernel has dropped the inode, so if the file has been removed, nobody will open it. */
void engine_forget(struct engine *engine, uint64_t ino);
MUST_CHECK int engine_readlink(struct engine *engine, const struct caller *caller, uint64_t ino,
                               char out[PATH_MAX]);

struct dir_entry {
	uint64_t ino;
	mode_t type;
	char name[NAME_MAX + 1];
};

/* Up to *count entries that sort after `after` ("" at first). Fewer means the end. No . or .. */
MUST_CHECK int engine_readdir(struct engine *engine, const struct caller *caller, uint64_t dir,
                              const char *after, struct dir_entry *entries, size_t *count);
MUST_CHECK int engine_parent(struct engine *engine, uint64_t dir, uint64_t *parent);

/* Attributes. */

enum {
	CHANGE_MODE = 1 << 0,
	CHANGE_UID = 1 << 1,
	CHANGE_GID = 1 << 2,
	CHANGE_SIZE = 1 << 3,
	CHANGE_ATIME = 1 << 4,
	CHANGE_MTIME = 1 << 5,
};

MUST_CHECK int engine_getattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                              struct attributes *out);
/* Takes from `values` the fields that `changes` names. A time may be UTIME_NOW. */
MUST_CHECK int engine_setattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                              const struct stat *values, unsigned changes, struct attributes *out);
/* *size is the room in `out`, then the length. With no room, only the length is reported. */
MUST_CHECK int engine_getxattr(struct engine *engine, uint64_t ino, const char *name, void *out,
                               size_t *size);
MUST_CHECK int engine_listxattr(struct engine *engine, uint64_t ino, char *out, size_t *size);
/* A NULL value removes the attribute. flags: XATTR_CREATE or XATTR_REPLACE. */
MUST_CHECK int engine_setxattr(struct engine *engine, const struct caller *caller, uint64_t ino,
                               const char *name, const void *value, size_t size, int flags);
/* The lowest tier that the files there are sure to reach; TIER_NONE if they may be dropped. */
MUST_CHECK int engine_assured_tier(struct engine *engine, uint64_t ino, enum tier *out);
void engine_statfs(struct engine *engine, struct statvfs *out);
/* Narrows what engine_statfs() has given to the max-size of the directories above a node. */
void engine_bound_statfs(struct engine *engine, uint64_t ino, struct statvfs *numbers);

/* Files. */

/*
 * flags: the access mode, O_TRUNC, and O_CREAT for a file that counts as unfinished, as if it had
 * just been made. A `cache` file that cannot be had within 2 s gives -ENOENT,
 * or -ESTALE if it was to be written.
 */
MUST_CHECK int engine_open(struct engine *engine, const struct caller *caller, uint64_t ino,
                           int flags, struct handle **out);
/* Makes an empty file and opens it for reading and writing. -EEXIST if the name is taken. */
MUST_CHECK int engine_create(struct engine *engine, const struct caller *caller, uint64_t parent,
                             const char *name, mode_t mode, struct attributes *attributes,
                             struct handle **out);
/* A hint that a new file is about to be written. It makes the file's memory file in advance. */
void engine_expect_write(struct engine *engine, uint64_t ino);
void engine_close(struct handle *handle);
/* Waits up to a second for the kernel to release the files that were closed a moment ago. */
void engine_await_releases(struct engine *engine);
/*
 * Closes every handle that has been through engine_route(), none of which a call may be using.
 * `cache` files that were still being written are dropped. Every file is detached by its return.
 */
void engine_close_routed(struct engine *engine);

struct handle_facts {
	uint64_t ino, size;
	enum file_class class;
	enum tier served_by; /* the slowest tier that held a part of the file when it was opened */
};

void engine_handle_facts(struct handle *handle, struct handle_facts *out);

/*
 * Calls deliver once, unlocked, with the bytes: fewer than asked for only at the end of the file.
 * It is not called after a failure. The bytes may be a mapping that others can punch, so they are
 * for passing to the kernel, which survives that. Reads and writes take at most ENGINE_PAGE bytes a
 * call.
 */
MUST_CHECK int engine_read(struct handle *handle, const struct caller *caller, uint64_t offset,
                           size_t length,
                           void (*deliver)(void *context, const void *data, size_t length),
                           void *context);
/* Reads exactly `length` bytes, or gives -ESTALE if the file ends first. */
MUST_CHECK int engine_read_into(struct handle *handle, const struct caller *caller, uint64_t offset,
                                void *out, size_t length);
/* A `cache` file whose write fails is dropped, and its later writes fail too. */
MUST_CHECK int engine_write(struct handle *handle, const struct caller *caller, uint64_t offset,
                            const void *data, size_t length);
/*
 * engine_write(), which calls `accepted`, unlocked, exactly if it returns 0. For an append that is
 * before the copy, which then overlaps the client's next step. Every other call waits for the copy,
 * and should it fail, so do the next write, flush and fsync; a `cache` file is dropped.
 */
MUST_CHECK int engine_write_behind(struct handle *handle, const struct caller *caller,
                                   uint64_t offset, const void *data, size_t length,
                                   void (*accepted)(void *context), void *context);
/* mode: as for fallocate(2), with KEEP_SIZE, PUNCH_HOLE and ZERO_RANGE. */
MUST_CHECK int engine_fallocate(struct handle *handle, const struct caller *caller, int mode,
                                uint64_t offset, uint64_t length);
/* What close() promises: the file survives the daemon's death, and with close-to-open is uploaded.
 */
MUST_CHECK int engine_flush(struct handle *handle, const struct caller *caller);
/* What fsync() promises, for a file or a directory: it now survives a power loss. */
MUST_CHECK int engine_fsync(struct engine *engine, const struct caller *caller, uint64_t ino);

/* A file to prefetch. The range matters only if it is too large to be fetched whole. */
struct prefetch {
	uint64_t ino, offset, length;
};

/* Starts loading what is about to be read, as far as there is room. Does not wait. */
void engine_prefetch(struct engine *engine, const struct prefetch *wanted, size_t count);

/*
 * Loans: the memory tier's own file, handed to the kernel or to a client. It stays whole and in
 * place until every copy of the descriptor, and every mapping of it, is gone, which the engine
 * finds out by itself. Loans take at most half of the memory tier, pinned files aside.
 */

/*
 * A new read-only descriptor of the whole file, which the caller closes. -EAGAIN unless the file
 * is wholly in memory, has no writer and fits: use engine_read() then. `to_read` bytes are counted.
 */
MUST_CHECK int engine_lend(struct handle *handle, uint64_t to_read, int *fd);

/* How the kernel is given a file for passthrough, the same for all handles. Called unlocked. */
struct passthrough {
	int (*attach)(void *context, int fd, int *id);
	void (*detach)(void *context, int id);
	void *context;
	bool direct_writes;
};

enum route {
	ROUTE_DAEMON, /* every request comes to the engine */
	ROUTE_DIRECT, /* none does */
	ROUTE_MIXED,  /* reads and writes do, and mappings go to the backing file */
};

/*
 * Chooses how the kernel serves a handle. The kernel wants one backing id for all the handles of
 * a file, or none for any, so every handle of a mount must pass through here.
 */
MUST_CHECK int engine_route(struct handle *handle, const struct passthrough *passthrough,
                            enum route *route, int *id);

/* How a handle uses the kernel's page cache. */
enum caching {
	CACHING_NONE,   /* it need not */
	CACHING_AFRESH, /* it must, and its open must empty that */
	CACHING_KEEP,   /* it must, and what that holds of the file is current */
};

/* Follows engine_route() on a mount without passthrough. Only a reader may go without it. */
enum caching engine_choose_caching(struct handle *handle);

/* Atomic puts: a file is written with no name, and then appears whole. */

/* The file has `parent`'s class. Closing it unpublished discards it. */
MUST_CHECK int engine_create_unnamed(struct engine *engine, const struct caller *caller,
                                     uint64_t parent, mode_t mode, struct handle **out);
/*
 * Makes an empty, unnamed file `size` long, with its pages allocated, and gives a new writable
 * descriptor of it, which the caller closes. -EAGAIN if it does not fit among the loans: use
 * engine_write() then.
 */
MUST_CHECK int engine_lend_writable(struct handle *handle, const struct caller *caller,
                                    uint64_t size, int *fd);
/*
 * Names the file, replacing any other, with the promises of close() and rename(). -EBUSY while a
 * descriptor from engine_lend_writable(), or a mapping of it, still exists; -EINVAL if the size was
 * changed through it.
 */
MUST_CHECK int engine_publish(struct handle *handle, const struct caller *caller, const char *name);
