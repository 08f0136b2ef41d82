/*
 * The engine's data. One mutex guards all of it, and is never held across file data I/O, copying,
 * hashing or the network: hold what you need, unlock, work, lock, and look again.
 *
 * A file has three descriptions, which share its memory file and its disk slots:
 *
 *   live      node->content, which reads and writes see
 *   recorded  what the catalog says for after kill -9; may point into the memory tier
 *   stable    what the catalog says for after a power loss; all on disk or in the bucket
 *
 * I1  A slot's bytes never change: a changed page goes to a new one.
 * I2  Nothing that the catalog points to is freed or changed in size before the catalog has stopped
 *     pointing to it: a commit for `recorded`, a sync for `stable`.
 * I3  A page that is not resident is a hole in the memory file. Its bytes are in its slot; without
 *     one, in the object if it starts below origin_limit; and otherwise they are zeros.
 * I4  Every key has at most one node that answers for it, and at most one write in flight. The key
 *     has such a node in the catalog before the write is sent.
 * I5  An object is not replaced or deleted while some content has pages only there.
 * I6  A node in memory overrides its row, and stays in memory until the row has caught up.
 */
#pragma once

#include "backends/disk.h"
#include "backends/memory.h"
#include "backends/remote.h"
#include "cache/catalog/catalog.h"
#include "cache/counters.h"
#include "cache/engine.h"
#include "util/list.h"
#include "util/table.h"

#include <stdatomic.h>

#define WHOLE_FILE_PAGES (ENGINE_WHOLE_FILE / ENGINE_PAGE)
/* The most pages that one download asks for, and the same of a remote that is quick. */
#define RUN_PAGES 4
#define LONG_RUN_PAGES 16
#define NODE_CONDITIONS 64
/* Whoever finds more changed nodes than this waits for a commit. */
#define MAX_DIRTY 8192
/* How long a removed file stays readable, unless the kernel forgets it first. */
#define GRACE_PERIOD SECOND
/* An upload waits this long after a change, which is enough for a temporary name to be renamed. */
#define UPLOAD_DELAY SECOND
#define COMMIT_RETRY SECOND
#define DEFAULT_REFRESH (60 * SECOND)

struct worker {
	struct engine *engine;
	struct pool *pool;
	pthread_t thread;
	struct disk_ring *ring; /* of a mover, if io_uring is on */
	void *buffer;           /* of a mover: one page */
};

struct job {
	struct list link;
	void (*run)(struct worker *worker, struct job *job); /* entered and left locked */
};

/* Threads that take jobs, started as they are needed. */
struct pool {
	const char *name;
	struct list urgent, later;
	pthread_cond_t work;
	struct worker *workers;
	unsigned limit, started, idle, queued;
	bool moves_pages, closing;
};

/* A thread with one duty. */
struct timer {
	struct engine *engine;
	int64_t (*run)(struct engine *engine); /* locked; returns when to run next, or 0 */
	pthread_t thread;
	pthread_cond_t wake;
	int64_t due;
	bool started;
};

enum page_flag {
	PAGE_RESIDENT = 1 << 0,
	PAGE_DIRTY = 1 << 1,     /* memory has bytes that nothing else has */
	PAGE_REWRITTEN = 1 << 2, /* since its save took a copy */
	PAGE_LOADING = 1 << 3,
	PAGE_SAVING = 1 << 4,
	PAGE_COPYING = 1 << 5,    /* its save is taking that copy, and writers wait */
	PAGE_EVICTING = 1 << 6,   /* chosen for eviction; a use reprieves it */
	PAGE_DROPPING = 1 << 7,   /* past reprieve */
	PAGE_READ_AHEAD = 1 << 8, /* loaded in advance, and not read yet */
	PAGE_HASHED = 1 << 9,     /* `hash` is of the bytes that were downloaded */
};

struct page {
	struct job job; /* its load or save; or its place in engine->droppable */
	struct node *node;
	uint64_t hash;
	uint32_t index;
	uint32_t slot;     /* 0 for none */
	uint32_t saved;    /* bytes of the slot that count; the rest are zeros */
	uint32_t length;   /* the same for memory */
	uint32_t charge;   /* to the memory budget */
	uint32_t reserved; /* from the disk budget, for its next save */
	uint16_t flags;
	uint16_t run;           /* pages in the download that this one leads */
	uint16_t pins, writers; /* requests using it, and of those, copying into it */
	int16_t error;          /* of its last load */
};

/* One page's place in the disk file. Free if it has no length, and dead if it has no references. */
struct slot {
	uint64_t hash;
	uint32_t length, references;
};

struct extent {
	uint32_t index;
	uint32_t slot; /* 0: in the memory tier only */
	uint32_t length;
};

/* A frozen description of a file, which holds references to its slots. */
struct version {
	uint64_t size, origin_limit;
	uint64_t memory_id; /* 0 unless an extent is in the memory tier */
	uint64_t revision;  /* of the content, if this is exactly that; otherwise 0 */
	uint32_t references, count;
	bool mirrors_object;
	struct extent extents[];
};

/* A file of the memory tier. It outlives its node's use of it until I2 and its loan allow. */
struct resident_file {
	struct memory_file *file;
	struct node *node; /* NULL once dead */
	struct list link;  /* in engine->resident, or engine->dead */
	struct list large_link;
	uint64_t bytes;
	uint32_t pages;  /* that have a charge */
	uint32_t cursor; /* where eviction goes on */
	uint64_t batch;  /* dead: the commit that must come first */

	struct list loan_link; /* in engine->resting or ->lingering, while it has no users */
	uint64_t lent;         /* bytes, 0 without a loan */
	uint64_t lent_charge;  /* what it counts in engine->lent */
	int64_t lingering_since, test_due;
	uint32_t loan_users;     /* routed handles, and descriptors being opened */
	uint32_t routed, direct; /* passthrough handles, and of those, direct writers */
	uint32_t loan_serial;
	int backing_id;       /* the kernel's, which is kept until the loan is tested */
	bool mapped_writable; /* may be written through a mapping, unseen */
	bool resting, testing;

	/* For direct writes. */
	bool written_directly;
	uint64_t preallocated; /* pages past this offset are charged to the writer's cgroup */
	uint64_t times_full;   /* memory_times_full() when they began */
};

struct content {
	struct page **pages; /* by index */
	uint32_t page_count, page_room;
	uint64_t origin_limit;
	uint64_t revision; /* grows with every change of the bytes */
	struct resident_file *resident;
	struct version *committed, *durable;

	struct slot *slots; /* slot n is slots[n - 1], at (n - 1) * ENGINE_PAGE */
	uint32_t slot_count, slot_room, first_free_slot;
	uint32_t live_slots, dead_slots;

	uint32_t busy; /* pins, loads, saves and drops: whatever works on it unlocked */
	uint32_t truncations, save_failures;
	int save_error;
	bool quick_remote;   /* one of its downloads was over so soon that longer ones pay */
	bool append_pending; /* an append has been answered, and is still being copied */
	int write_error; /* of such a copy, or of any write to a `cache` file, while it has writers
	                  */
	bool sync_in_doubt; /* slots outside the stable version may have missed the drive */
	bool withdrawing;   /* it has no versions, but that is not committed yet */
};

enum node_state {
	NODE_UNLINKED = 1 << 0,
	NODE_VANISHED = 1 << 1, /* unlinked, and not by the kernel */
	NODE_IN_CATALOG = 1 << 2,
	NODE_PAGES_CHANGED = 1 << 3, /* its pages are not as recorded */
	NODE_FROZEN = 1 << 4,        /* a truncation has it to itself */
	NODE_WRITING_BACK = 1 << 5,
	NODE_FREEING_SLOTS = 1 << 6,
	NODE_DISPATCHED = 1 << 7,
	NODE_SENDING = 1 << 8,        /* a write to its key is being prepared or is in flight */
	NODE_UPLOAD_BLOCKED = 1 << 9, /* trying that write again will not help */
	NODE_LISTED = 1 << 10,        /* a directory whose names are all known */
	NODE_PREFETCHED = 1 << 11,
	NODE_WRITTEN = 1 << 12, /* changed by writers that are still there */
	NODE_WARMING = 1 << 13,
	NODE_ANONYMOUS = 1 << 14,    /* unlinked because it has yet to get its name */
	NODE_HEAL_COUNTED = 1 << 15, /* counted as such, however many of its pages were bad */
};

/* Why a node's upload is not done. Most nodes never need one. */
struct retry_state {
	unsigned failures;
	int64_t blocked_since; /* by another node's key */
	char why[200];
};

struct node {
	struct row row;
	struct node *parent;
	struct table_link by_ino, by_name, by_key;
	struct list link; /* in engine->nodes */
	struct list changed_link, dirty_link, unsaved_link, dead_slots_link, grace_link;
	struct settings *settings; /* of a directory that has any, options included */
	struct retry_state *retry;
	struct content content; /* of a regular file */

	uint64_t batch; /* the commit that has its latest change */
	int64_t unsaved_since;
	int64_t delayed_at, upload_due;
	int64_t miss_until;
	int64_t uncached_until; /* the kernel may not cache its name before this */
	int64_t grace_until;    /* until then, the kernel may open it by a name that it has lost */
	uint64_t uploaded_revision;
	uint32_t holds; /* children, handles, jobs and callers */
	uint32_t handles, writers, daemon_routes, remote_fsyncs;
	uint16_t state;
	uint16_t changes; /* enum change: those whose consequences are yet to be applied */
	uint8_t class;
};

struct handle {
	struct engine *engine;
	struct node *node;
	struct list link;
	uint64_t parent_ino; /* of an unnamed file */
	uint64_t allowance;  /* memory set aside for direct writes */
	uint32_t thread;
	uint32_t window, next_page; /* read-ahead: its size in pages, and the page expected */
	enum tier served_by;
	enum route route;
	bool writable, readable, routed, blank;
};

struct budget {
	uint64_t limit, used;
	uint64_t wanted; /* by those who wait */
};

struct override {
	char *path;
	struct settings settings;
};

/* What has happened to a node. Every change has its class and its upload queue brought up to date.
 */
enum change {
	CHANGED_STATE = 1 << 0, /* something that is not stored, or that need not be at once */
	CHANGED_ROW = 1 << 1,   /* a field of its row, which is to be committed */
	CHANGED_PAGES = 1 << 2, /* its pages, which are to become its committed version */
	CHANGED_USERS =
	        1 << 3, /* a handle, a loan or a job has let go, or its name or pin is new */
	CHANGED_WRITERS = 1 << 4,     /* its last writer has left */
	CHANGED_REMOVED = 1 << 5,     /* it has lost its name for good */
	CHANGED_LEFT_MEMORY = 1 << 6, /* its resident file has been detached */
	CHANGED_OBJECT_SEEN = 1 << 7, /* the bucket shows something unexpected at a key in doubt */
	CHANGED_QUEUE = 1 << 8, /* it has moved to another upload queue; only node/ sets this */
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
	/* A download has found the node's object gone or replaced. Waits. */
	void (*object_lost)(struct engine *engine, struct node *node, int err);
	/* A writer needs the disk space that uploads will free, and watches them make progress. */
	void (*uploads_expedite)(struct engine *engine, int64_t before);
	uint64_t (*uploads_progress)(const struct engine *engine);
	/* Some pinned file may not be in its tier, and should be loaded within `delay`. */
	void (*load_pinned)(struct engine *engine, int64_t delay);
};

struct engine {
	/* These do not change while it runs. */
	const struct engine_hooks *hooks;
	struct memory *memory;
	struct disk *disk;
	struct catalog *catalog;
	struct remote *remote;
	struct feed *feed;
	struct override *overrides;
	size_t override_count;
	struct caller background; /* gives up once `halting` is set */
	char io_uring_why[160];
	bool io_uring, read_only;
	unsigned upload_workers, download_workers;
	uint64_t memory_size, disk_size, memory_file_limit;
	int64_t refresh, started_at, wall_offset;

	atomic_bool halting;

	pthread_mutex_t lock; /* guards the rest, and the catalog's reading side */
	pthread_cond_t node_conditions[NODE_CONDITIONS];
	pthread_cond_t space_changed, catalog_changed, remote_changed;
	struct engine_watcher watcher;
	struct engine_counters counters;
	bool abandoned, recovered, memory_valid;

	bool changes_pending;
	unsigned waits_forbidden;
	struct list changed;
	struct node *root;
	struct table by_ino, by_name, by_key;
	struct list nodes; /* all that are in memory, least recently used first */
	uint64_t trimmed_to, trimmed_batch;
	struct list handles;
	uint64_t handle_count;
	struct list in_grace; /* removed files, oldest first; each counts as having a handle */

	struct facts facts;
	struct totals totals;
	struct list dirty;
	size_t dirty_count;
	uint64_t open_batch, committed_batch, synced_batch;
	uint64_t write_back_batch; /* until it is synced, a power loss undoes a checkpoint */
	bool committing;           /* owns the catalog's writing side */
	bool syncing;
	int commit_error;
	int64_t committed_at;

	struct list deferred_frees[2]; /* versions that wait for a commit, and for a sync */
	struct list with_dead_slots;   /* nodes with dead slots */
	unsigned freeing_slots;
	struct list unsaved; /* nodes that need a checkpoint, oldest first */
	uint64_t unsaved_count;
	unsigned saving, write_backs;
	bool in_syncfs, syncfs_failed; /* after a failure, each file is synced by itself */

	struct budget memory_budget; /* its limit is memory_size, or less: see memory_measure() */
	int64_t memory_measured_at;
	uint64_t memory_ceiling; /* what fitted when the tmpfs last refused an allocation */
	int64_t memory_ceiling_until;
	struct policy *memory_policy;
	struct list resident, large, dead, droppable;
	uint64_t memory_files, dead_files;
	uint64_t evicting, evicting_pages, large_bytes, downloading;
	int64_t memory_stuck_since;

	struct passthrough passthrough;
	struct list resting, lingering; /* loans with no users */
	uint64_t lent, resting_count;
	uint64_t attached; /* backing ids */
	uint64_t direct_estimate;

	struct budget disk_budget;
	struct policy *disk_policy;
	uint64_t unwritten; /* part of disk_budget.used that the filesystem does not show yet */
	int64_t disk_measured_at;
	int64_t disk_trouble_until; /* evictions pause till then; 0 once a save has worked again */
	struct position untracked;  /* how far the files that the policy never saw are used up */
	int64_t untracked_end;

	struct pool disk_workers, downloaders, uploaders;
	struct timer reclaimer, janitor, write_back_timer, dispatcher, indexer, maintenance;
	struct uploads *uploads;
	struct index *index;
	struct prefetcher *prefetcher;
	struct leftovers *leftovers;
	int64_t expedited_before; /* uploads that were put off before this are due */
	bool walk_due;            /* the dispatcher has yet to look for ROW_WALK */

	uint64_t first_id;        /* of this run */
	bool sweep_due, warm_due; /* chores */
	int64_t expiry_due;
	uint64_t expiry_ttl;
	struct list warm_requests, orphan_uploads;
	bool pinning;
};
