/*
 * What every module of the engine shares: the backends, the lock, the two budgets and the counters.
 * Each module keeps the rest of its state in a struct of its own, to which `struct engine` points.
 *
 * One mutex guards all of that state. A function that needs to do something slow holds the node or
 * pins the page, unlocks, works, locks again, and then looks again at whatever may have changed.
 * Such a function, and every function that calls one, says "Waits." in its comment.
 *
 * L1  Every function of the engine is called with the lock held, unless its comment says otherwise
 *     or it is declared in cache/engine.h or cache/admin.h. No thread takes the lock twice.
 * L2  The lock is not held across file data I/O, a read or a write of the catalog, or the network.
 *     The start and the end of a stop, which have only one thread, are the exceptions.
 * L3  The lock is not released between forbid_waits() and allow_waits().
 * L4  A wait that depends on the remote has a deadline, and honours caller.no_remote_wait. The
 *     deadline follows from caller.began and from the engine's state, never from the call's own,
 *     so that a call which is made again keeps it. docs/reliability.md lists the deadlines.
 * L5  A hold takes well under a millisecond, however many files there are. Longer work is done in
 *     slices, with engine_pause() between them. `tierfs --profile-lock` finds what breaks this.
 */
#pragma once

#include "backends/disk/disk.h"
#include "backends/memory/memory.h"
#include "backends/remote/remote.h"
#include "cache/counters.h"
#include "cache/engine.h"
#include "util/blocking.h"
#include "util/list.h"
#include "util/log.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Nodes share this many condition variables, by inode number. */
#define NODE_CONDITIONS 64
/* How long a caller waits for a download or a listing that makes no progress. */
#define REMOTE_TIMEOUT (20 * SECOND)

struct lock_timer;
struct download;
struct disk_drive;
struct node;
struct resident_file;

/* The bytes that one local tier may hold. */
struct budget {
	uint64_t size;  /* as configured */
	uint64_t limit; /* the size, or less while the filesystem cannot give that much */
	uint64_t used;
	uint64_t wanted;     /* by the callers who are waiting for room */
	int64_t measured_at; /* when the limit was last worked out; 0 has that done again */
};

/* The downloads that are queued or running. cache/data/download.c keeps this up to date. */
struct downloads {
	unsigned count, running;
	/*
	 * A clock that keeps up with clock_now() while at least half of the running downloads make
	 * progress, and falls behind otherwise. Those who wait their turn count from it.
	 */
	int64_t flowed_at;
	bool failing; /* the latest one to end did not bring its bytes */
	/* Their waiters have conditions of their own, so that no hit has to wake them. */
	pthread_cond_t any_ended, ended[NODE_CONDITIONS];
};

/*
 * Every call from a module to one above it. lifecycle/engine.c fills the table in. All are called
 * with the lock held.
 */
struct engine_hooks {
	/* The lock is about to be released, and `changes_pending` is set. */
	void (*apply_changes)(struct engine *engine);
	/* The node has had these changes, a mask of enum change. It may not wait. */
	void (*node_changed)(struct engine *engine, struct node *node, unsigned changes);
	/* A resident file has lost its node, so it will never be lent again. */
	void (*resident_file_detached)(struct engine *engine, struct resident_file *resident);
	/* Ends the loans that nobody uses. Returns when to call again, or 0. Waits. */
	int64_t (*loans_test_due)(struct engine *engine, bool eager);
	/* Ends the page cache's unused copies, or `all`. Returns likewise. Waits. */
	int64_t (*page_cache_expire)(struct engine *engine, bool all);
	/* A download has found the node's object gone or replaced. Waits. */
	void (*object_lost)(struct engine *engine, struct node *node, int err);
	/* A writer needs the disk space that uploads will free, and watches them make progress. */
	void (*uploads_expedite)(struct engine *engine, int64_t before);
	int64_t (*uploads_progress_at)(struct engine *engine);
	bool (*uploads_drop_spares)(struct engine *engine);
	/* Some pinned file may not be in its tier, and should be loaded within `delay`. */
	void (*load_pinned)(struct engine *engine, int64_t delay);
	/* The drive has failed, or serves again. It may not wait. */
	void (*drive_changed)(struct engine *engine, const struct disk_drive *drive);

	/* These are called only if the engine has a fleet. */

	/* The node is about to lose its name, or its content to the bucket's news. Neither waits.
	 */
	void (*name_ending)(struct engine *engine, struct node *node);
	void (*version_ending)(struct engine *engine, struct node *node);
	/* Fills the run's pages and gives their hashes. -ENOENT if no peer does. Waits. */
	int (*download_from_peers)(struct engine *engine, struct download *download,
	                           uint64_t *hashes);
	/* The file has pages from a peer, and has failed its checksum. */
	void (*peer_was_wrong)(struct engine *engine, struct node *node);
};

struct engine {
	/* These do not change once the engine has started. */
	const struct engine_hooks *hooks;
	struct memory *memory;
	struct disk *disk; /* of drive 0, which has the catalog */
	struct catalog *catalog;
	struct remote *remote;
	struct caller background; /* gives up once `halting` is set */
	char io_uring_why[160];
	bool io_uring, read_only;
	struct default_attributes defaults;
	unsigned upload_workers, download_workers;
	uint64_t memory_file_limit; /* how many files the memory tier may hold */
	int64_t refresh;            /* between two listings; 0 for the default */
	int64_t started_at;         /* by clock_now() */
	uint64_t former_node_id;    /* the one before the last reboot, or 0 */
	int64_t wall_offset;        /* from clock_now() to the date, as of the start */

	atomic_bool halting;                   /* the engine's threads are to end */
	struct lock_timer *_Atomic lock_timer; /* NULL until engine_profile_lock() */

	pthread_mutex_t lock; /* guards the rest, and each module's state */
	pthread_cond_t node_conditions[NODE_CONDITIONS];
	pthread_cond_t space_changed;   /* a budget has more room, or a save has ended */
	pthread_cond_t catalog_changed; /* a commit or a sync has ended */
	pthread_cond_t remote_changed; /* an upload, a listing or a check of the remote has ended */
	unsigned waits_forbidden;      /* see L3 */
	bool threads_running;
	bool changes_pending; /* some node has changes whose consequences are yet to be applied */
	bool abandoned;       /* nothing more may be written, as after kill -9 */
	struct engine_watcher watcher;
	struct engine_counters counters;

	struct downloads downloads;
	struct disk_drive *drives;  /* MAX_DRIVES of them: see drives.h */
	unsigned drive_count;       /* none from this number on is in use */
	uint64_t unreadable_drives; /* a bit for each that takes no reads */
	uint64_t drive_changes;     /* how often one has failed or come back */
	struct budget memory_budget, disk_budget;
	uint64_t downloading; /* the part of memory_budget.used that downloads are filling */
	uint64_t unwritten; /* the part of disk_budget.used that the filesystem does not show yet */

	/* Each of these is private to one module. */
	struct threads *threads;
	struct health *health;
	struct nodes *nodes;
	struct traffic_state *traffic;
	struct space *space;
	struct prefetcher *prefetcher;
	struct loans *loans;
	struct index *index;
	struct fleet *fleet; /* NULL without a cluster */
	struct uses *uses;
	struct uploads *uploads;
	struct handles *handles;
	struct maintenance *maintenance;
};

/* The engine whose lock this thread holds, if any. */
extern _Thread_local const struct engine *locked_engine;

/* Asserts one of the numbered rules that head the modules' headers, and names it if it fails. */
#define assert_rule(rule, condition) assert((condition) && "rule " #rule)
#define assert_locked(engine) assert_rule(L1, locked_engine == (engine))

/* For lock.c and the functions below: before taking the lock, after that, and before releasing. */
void lock_timer_prepare(const char *function);
void lock_timer_start(struct lock_timer *timer);
void lock_timer_stop(struct lock_timer *timer, const char *function);

static inline void note_locked(const struct engine *engine)
{
	locked_engine = engine;
	/* The backends assert L2 by this flag. */
	if (engine->threads_running)
		blocking_forbid();
	if (engine->lock_timer)
		lock_timer_start(engine->lock_timer);
}

static inline void engine_lock_in(struct engine *engine, const char *function)
{
	assert_rule(L1, !locked_engine);
	if (engine->lock_timer)
		lock_timer_prepare(function);
	pthread_mutex_lock(&engine->lock);
	note_locked(engine);
}

/* Applies the pending changes of nodes first, so that no other thread sees them missing (N2). */
static inline void engine_unlock_in(struct engine *engine, const char *function)
{
	assert_locked(engine);
	assert_rule(L3, !engine->waits_forbidden);
	if (engine->changes_pending)
		engine->hooks->apply_changes(engine);
	if (engine->lock_timer)
		lock_timer_stop(engine->lock_timer, function);
	locked_engine = NULL;
	if (!blocking_is_allowed())
		blocking_allow();
	pthread_mutex_unlock(&engine->lock);
}

/* These are macros so that the profile can say where a hold began and ended. */
#define engine_lock(engine) engine_lock_in(engine, __func__)
#define engine_unlock(engine) engine_unlock_in(engine, __func__)

/* Between these two, releasing the lock is a bug, as it is while a list is being walked. */
static inline void forbid_waits(struct engine *engine)
{
	assert_locked(engine);
	engine->waits_forbidden++;
}

static inline void allow_waits(struct engine *engine)
{
	engine->waits_forbidden--;
}

static inline int unlock_and_return_in(struct engine *engine, int result, const char *function)
{
	engine_unlock_in(engine, function);
	return result;
}

/* For `return unlock_and_return(engine, f())`, where f() needs the lock. */
#define unlock_and_return(engine, result) unlock_and_return_in(engine, result, __func__)

/* The date in nanoseconds, by a clock that does not jump while the engine runs. */
static inline int64_t engine_time(const struct engine *engine)
{
	return clock_now() + engine->wall_offset;
}

/* Waiting. A wait may end early, so its caller loops over its condition. */

/* Takes the lock if it is free. Called unlocked. */
bool engine_try_lock(struct engine *engine);
/* Lets other threads have the lock, between two slices of a long job (L5). Waits. */
void engine_pause_in(struct engine *engine, const char *function);
#define engine_pause(engine) engine_pause_in(engine, __func__)
/*
 * Waits for the condition to be signalled. With a caller, it also returns after CANCEL_POLL, with
 * -EINTR or -ETIMEDOUT if the caller has given up. Without one it always returns 0.
 */
int engine_wait(struct engine *engine, pthread_cond_t *condition, const struct caller *caller);
/*
 * engine_wait() for what only the remote can bring about (L4). It gives -ETIME once the deadline
 * has passed, and otherwise -EINPROGRESS to a caller who will not wait. Waits.
 */
int engine_wait_for_remote(struct engine *engine, pthread_cond_t *condition,
                           const struct caller *caller, int64_t deadline);
/* Waits for the condition to be signalled, or for the deadline, unless that is 0. */
void engine_wait_until(struct engine *engine, pthread_cond_t *condition, int64_t deadline);
/* cancel_check(), without the lock if that has to ask whether a client is there. Waits. */
int caller_check(struct engine *engine, const struct caller *caller);
/* Warns the caller that its thread is about to block. engine_wait() does that by itself. */
void caller_blocks(const struct caller *caller);
/* When the call began, or `progress_at` if that is later: what a deadline counts from. */
int64_t caller_waiting_since(const struct caller *caller, int64_t progress_at);
/* A copy of the caller whose `began` is set, for a call that waits more than once. */
struct caller caller_begun(const struct caller *caller);
/* What a caller with no_remote_wait gets in place of a request: -EINPROGRESS, or -ETIMEDOUT. */
int caller_postpone(const struct caller *caller);
/* A copy of the caller that gives up at the deadline, if not before. */
struct caller caller_until(const struct caller *caller, int64_t deadline);

/* Budgets. */

bool budget_fits(const struct budget *budget, uint64_t bytes);
/* How much of the memory budget is kept free, so that writers rarely wait for eviction. */
uint64_t memory_headroom(const struct engine *engine);
uint64_t memory_headroom_of(uint64_t limit);

/* Checksums, which are part of the stored formats. Neither needs the lock. */

/* XXH3. */
uint64_t page_hash(const void *data, size_t length);
/* An object's checksum, from the hashes of its pages. */
uint64_t checksum_add_up(const uint64_t *hashes, size_t count);

/* Makes an engine that has no module yet. Called unlocked. */
MUST_CHECK int core_create(const struct engine_config *config, const struct engine_hooks *hooks,
                           struct engine **out);
/* Unlocks and frees the engine, once every thread has stopped and every module is gone. */
void core_destroy(struct engine *engine);
