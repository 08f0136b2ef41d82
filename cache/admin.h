/*
 * What tierctl asks of the engine. Each call takes a file or a tree, and allows the caller nothing
 * that the modes would refuse: looking needs read permission, and changing needs write permission
 * or ownership. Entries that are refused or fail are reported one by one, and the rest are done.
 */
#pragma once

#include "backends/remote/remote.h"
#include "cache/counters.h"
#include "cache/engine.h"

struct tally {
	uint64_t files, bytes;
	uint64_t total_files, total_bytes; /* 0 while unknown */
	uint64_t failures;
};

/* Both callbacks are optional, and run unlocked on the calling thread. */
struct report {
	void (*progress)(void *context, const struct tally *tally); /* a few times a second */
	void (*finding)(void *context, const char *path, const char *what);
	void *context;
	struct tally tally;     /* out */
	struct problem problem; /* out, on failure */
};

/* Drives that are no longer given count until they are forgotten. */
#define ENGINE_MAX_DRIVES 64

/* One drive of the disk tier. Its texts last as long as the engine. */
struct drive_status {
	const char *dir;
	const char *failure; /* why it has failed, and the fix; NULL while it has not */
	uint64_t limit, used;
	int64_t silent_for; /* how long it has held a request, once that is unusual; or 0 */
	bool draining;
};

struct engine_status {
	struct drive_status drives[ENGINE_MAX_DRIVES]; /* the catalog's comes first */
	size_t drive_count;
	struct engine_counters counters;
	struct engine_gauges gauges;
	struct remote_stats remote;
	bool huge_pages, io_uring, direct_io;
	bool leases;         /* without them, nothing can be lent */
	bool memory_bounded; /* by the kernel, which direct writes need */
	char huge_pages_why[160], io_uring_why[160], direct_io_why[160]; /* why not, and the fix */
	char memory_dir[PATH_MAX];
	uint64_t memory_file_limit;
	unsigned upload_workers, download_workers;
	int64_t refresh;
};

/* It answers within seconds, whatever the drives do. */
void engine_status(struct engine *engine, struct engine_status *out);
/* Fails if a drive is in a state in which no other process could take this engine's place. */
MUST_CHECK int engine_check_restart(struct engine *engine, struct problem *problem);

struct engine_room {
	uint64_t memory_used, memory_limit, disk_used, disk_limit;
};

/* The budgets as they stand. Unlike the status, this commits nothing and asks no drive. */
struct engine_room engine_room(struct engine *engine);

/* Where a file's bytes are, or the sums over a tree. */
struct placement {
	uint64_t files, size, memory_bytes, disk_bytes, remote_bytes;
	uint64_t pinned_files;
	uint64_t hits;    /* opens for reading, on this node */
	int64_t last_use; /* the date of the latest such open or write; 0 without files */
	enum tier pinned; /* of a single file */
	enum file_class class;
};

MUST_CHECK int engine_locate(struct engine *engine, const struct caller *caller, uint64_t ino,
                             struct placement *out, struct report *report);

/*
 * Waits until all that was closed under `ino` before the call is in the lowest tier that its class
 * reaches. When the caller's deadline passes, the findings name what is not, and why.
 */
MUST_CHECK int engine_sync(struct engine *engine, const struct caller *caller, uint64_t ino,
                           struct report *report);

struct warm_request {
	enum tier to; /* TIER_MEMORY or TIER_DISK */
	bool pin;     /* -ENOSPC, and nothing pinned, if the whole cannot fit */
	bool no_wait; /* returns once the totals are known */
};

MUST_CHECK int engine_warm(struct engine *engine, const struct caller *caller, uint64_t ino,
                           const struct warm_request *request, struct report *report);
MUST_CHECK int engine_unpin(struct engine *engine, const struct caller *caller, uint64_t ino,
                            struct report *report);
/* Writes down what is needed, then drops the copies above `to`: TIER_DISK or TIER_REMOTE. */
MUST_CHECK int engine_evict(struct engine *engine, const struct caller *caller, uint64_t ino,
                            enum tier to, struct report *report);

/* Applies "name=value ..." to a directory. */
MUST_CHECK int engine_set(struct engine *engine, const struct caller *caller, uint64_t dir,
                          const char *assignments, struct report *report);
/* The settings in force. Only those that the directory sets itself count as given. */
MUST_CHECK int engine_settings(struct engine *engine, uint64_t dir, struct settings *out);

/* What lies under a directory that has settings. */
struct dir_usage {
	uint64_t local_bytes;     /* what max-size bounds */
	uint64_t droppable_bytes; /* the part of those that can be evicted */
	uint64_t remote_bytes;    /* what remote-size bounds: the objects of `cache` files */
};

/* -ENODATA for anything but such a directory. */
MUST_CHECK int engine_usage(struct engine *engine, uint64_t dir, struct dir_usage *out);
/* False while the bucket may hold settings that this mount has yet to read. */
bool engine_knows_settings(struct engine *engine);

/* Lists the bucket under `ino` now, and waits for that. */
MUST_CHECK int engine_refresh(struct engine *engine, const struct caller *caller, uint64_t ino,
                              struct report *report);

struct gc_request {
	int64_t older_than; /* negative: no limit on age */
	uint64_t max_size;  /* UINT64_MAX: no limit on size */
	bool by_use; /* an object is as old as its last use by any node, and not as its upload */
	bool dry_run;
};

/* Deletes the oldest objects of a `cache` directory. The tally has what went, of what there was. */
MUST_CHECK int engine_gc(struct engine *engine, const struct caller *caller, uint64_t dir,
                         const struct gc_request *request, struct report *report);

/* Verifies every stored copy. -EIO if damage is left; tally.failures counts those files. */
MUST_CHECK int engine_check(struct engine *engine, const struct caller *caller, uint64_t ino,
                            bool repair, struct report *report);
