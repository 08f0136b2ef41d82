/*
 * libtierfs: batches and zero copy on the files of a tierfs mount. See libtierfs(3).
 *
 * A key is a path from the directory that the client connected by. A call takes an array of items,
 * of any length, and gives each its own status. It returns 0 if every item got an answer, even a
 * miss or a refusal. Otherwise it returns -errno, which is also the status of the items that got
 * none: -ETIMEDOUT, or -ENOTCONN while the daemon is away.
 *
 * Any number of threads may share a client, and a forked child may go on using it.
 */
#ifndef TIERFS_H
#define TIERFS_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TIERFS_MISS (-ENOENT)    /* the status of a key that is not there */
#define TIERFS_FOREVER (-1)      /* as a timeout */
#define TIERFS_REVISION_SIZE 129 /* holds any revision, with its NUL */

struct tierfs;
struct tierfs_job;

enum tierfs_tier { TIERFS_TIER_NONE, TIERFS_TIER_MEMORY, TIERFS_TIER_DISK, TIERFS_TIER_REMOTE };

/* Zero the fields that a call does not need. */
struct tierfs_item {
	const char *key;
	/* The bytes: the segments in order if there are any, or else `length` at `data`. */
	void *data;
	size_t length;
	const struct iovec *segments;
	size_t segment_count;
	uint64_t offset; /* in the file, for TIERFS_READ and TIERFS_WRITE */

	uint64_t size;   /* out: the size of the file */
	uint64_t ticket; /* the library's own */
	int32_t status;  /* out: 0, TIERFS_MISS or another -errno */
	int32_t tier;    /* out: the tierfs_tier that served a get, a read or a view */

	int32_t target;   /* the tierfs_tier to warm, pin or evict to; 0 for the usual one */
	int32_t reserved; /* 0 */
};

enum tierfs_op {
	/* Reads. */
	TIERFS_EXISTS, /* gives the size */
	TIERFS_LOCATE, /* gives the size, and the tier that would serve a get */
	TIERFS_GET,    /* the whole file; -EMSGSIZE, with the size, if the buffers are too small */
	TIERFS_READ,   /* fills the buffers from `offset`; -ERANGE if that passes the file's end */

	/* Writes. */
	TIERFS_PUT,      /* replaces the whole file at once, and makes missing directories */
	TIERFS_REMOVE,   /* unlinks */
	TIERFS_ALLOCATE, /* makes a sparse file of at least `length` bytes; keeps what is there */
	TIERFS_WRITE,    /* in place at `offset`; -ERANGE if that passes the file's end */
	TIERFS_FLUSH,    /* fsync(2) */

	/* Upkeep, as by tierctl(1). A key may be a directory; "" is the client's own. */
	TIERFS_WARM,    /* loads into memory, or to the target */
	TIERFS_PIN,     /* warms, and keeps it there */
	TIERFS_UNPIN,   /* lets it go again */
	TIERFS_EVICT,   /* drops the copies above the disk, or above the target */
	TIERFS_SYNC,    /* waits until it is in the lowest tier that its class reaches */
	TIERFS_REFRESH, /* takes in what the bucket holds there now */
};

/* Zeroed but for `size`, it has the defaults. */
struct tierfs_options {
	uint32_t size;         /* sizeof(struct tierfs_options) */
	uint32_t copy_threads; /* that one call may use for large items; 0: up to 4 */
	int64_t timeout_ms;    /* of the calls that take none; 0: no limit */
	int64_t reconnect_ms;  /* how long a call waits for an absent daemon; 0: it tries once */
};

struct tierfs_limits {
	uint64_t max_key_length, max_name_length; /* of a key, and of each of its components */
	uint64_t max_value_size;                  /* of one put */
	uint64_t max_file_size;                   /* of a sparse file */
	uint64_t page_size;                       /* the unit in which tiers hold a file */
	uint64_t memory_size, memory_used;
	uint64_t memory_lent; /* held by views, reservations and readers */
	uint64_t disk_size, disk_used;
};

/*
 * `path` is a directory in a mount; a file, for its directory; or the daemon's --socket, for the
 * root of its mount. `options` may be NULL.
 */
int tierfs_connect(const char *path, const struct tierfs_options *options, struct tierfs **out);
/* No call may be running, and every job must have been waited for. Views stay valid. */
void tierfs_disconnect(struct tierfs *client);
/* The absolute path that the client connected by; for a socket, its mountpoint. */
const char *tierfs_path(const struct tierfs *client);
/* Fills in the first `size` bytes of *out. */
int tierfs_get_limits(struct tierfs *client, struct tierfs_limits *out, size_t size);
/*
 * The `revision` setting in force for a directory, or "" if it has none. The key "" is the client's
 * own. -EAGAIN until the mount has read the bucket's settings; -ENOSYS from an older daemon.
 */
int tierfs_get_revision(struct tierfs *client, const char *key, char *out, size_t size);

/* Why this thread's latest call failed, or else why its first refused item was; "" if neither. */
const char *tierfs_error(void);
const char *tierfs_version(void);

/* Runs a batch on the calling thread. Once it has returned, nothing touches the buffers. */
int tierfs_run(struct tierfs *client, enum tierfs_op op, struct tierfs_item *items, size_t count,
               int64_t timeout_ms);

/* tierfs_run() with the client's timeout. *leading, if given, counts the hits before any miss. */
int tierfs_exists(struct tierfs *client, struct tierfs_item *items, size_t count, size_t *leading);
int tierfs_get(struct tierfs *client, struct tierfs_item *items, size_t count);
int tierfs_put(struct tierfs *client, struct tierfs_item *items, size_t count);
int tierfs_remove(struct tierfs *client, struct tierfs_item *items, size_t count);

/*
 * Runs a batch in the background, for at most `timeout_ms` from now. The items, their keys and
 * their buffers are the job's until tierfs_wait(). Writes run in the order of submission; reads,
 * writes and upkeep never wait for each other.
 */
int tierfs_submit(struct tierfs *client, enum tierfs_op op, struct tierfs_item *items, size_t count,
                  int64_t timeout_ms, struct tierfs_job **out);
/* 1 if the job ends within the timeout, or else 0; it goes on running. */
int tierfs_poll(struct tierfs_job *job, int64_t timeout_ms);
/*
 * Frees the job and returns its result. If it has not ended within the timeout, it is stopped
 * first. Either way, its items and buffers are never touched again.
 */
int tierfs_wait(struct tierfs_job *job, int64_t timeout_ms);

/*
 * Points each hit's `data` and `length` at the file's bytes, read-only. A view outlasts eviction,
 * removal, a put of its key and the daemon, until tierfs_release().
 */
int tierfs_view(struct tierfs *client, struct tierfs_item *items, size_t count);
/* Points each item's `data` at `length` zeroed bytes of a file that has no name yet. */
int tierfs_reserve(struct tierfs *client, struct tierfs_item *items, size_t count);
/*
 * Gives reserved files their keys, like a put. The memory then no longer holds the file, but stays
 * mapped until tierfs_release(). Items whose reservation failed keep their status.
 */
int tierfs_commit(struct tierfs *client, struct tierfs_item *items, size_t count);
/*
 * Unmaps views and reservations, and discards those that were not committed. It skips items that
 * have neither. `client` may be NULL for views, and once it has been disconnected.
 */
void tierfs_release(struct tierfs *client, struct tierfs_item *items, size_t count);

#ifdef __cplusplus
}
#endif

#endif
