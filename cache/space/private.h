/* The state of cache/space/, and what its files call in each other. */
#pragma once

#include "cache/space/quotas.h"
#include "cache/space/space.h"

/* A budget's limit is worked out again once it is this old. */
#define MEASURE_EVERY (10 * MILLISECOND)

/* How long a caller waits for room while no upload makes progress. */
#define UPLOAD_TIMEOUT (10 * SECOND)
#define MAX_FRESH 256

struct leftovers {
	struct list files; /* not locked: only recovery, and then one timer, use it */
	uint64_t bytes;
	uint64_t batch; /* until this commit, the catalog may name some of the files */
	int64_t checked_at;
};

struct fresh_file {
	uint64_t ino, name_hash, size;
	int64_t written_at;
	bool renamed;
	bool spared_in_memory, spared_on_disk; /* that tier's policy has chosen it */
};

struct fresh {
	struct fresh_file files[MAX_FRESH]; /* oldest first */
	size_t count;
	uint64_t bytes;
	bool any_spared; /* since the list was last empty; otherwise a read need not search it */
	int64_t renames_until; /* until then, clients are taken to rename what they write */
};

/* The jobs that free the memory of evicted pages. */
struct droppers {
	struct job jobs[MAX_DROPPERS]; /* one that has no `run` is free */
	unsigned running;              /* or queued */
	uint64_t removing;             /* the bytes of the memory files that they are removing */
};

/* Pages that wait for a load or a save, by their jobs' links. */
struct page_queue {
	struct list urgent, later;
};

static inline void page_queue_init(struct page_queue *queue)
{
	list_init(&queue->urgent);
	list_init(&queue->later);
}

static inline void page_queue_add(struct page_queue *queue, struct page *page, bool urgent)
{
	list_append(urgent ? &queue->urgent : &queue->later, &page->job.link);
}

/* NULL if the queue is empty. */
static inline struct page *page_queue_first(const struct page_queue *queue)
{
	const struct list *list = list_empty(&queue->urgent) ? &queue->later : &queue->urgent;

	return list_empty(list) ? NULL : CONTAINER_OF(list->next, struct page, job.link);
}

/* Whether nobody can want the file's pages any more. */
static inline bool node_is_abandoned(const struct engine *engine, const struct node *node)
{
	return engine->abandoned || (!is_linked(node) && !node->handles);
}

/* What a drive has spent of --disk-writes. */
struct allowance {
	double spent;
	int64_t at;       /* by engine_time(), at which that was so */
	uint64_t advance; /* what its note has paid for beyond that */
	bool due;         /* the note is to be written again */
};

/* What this module keeps for each drive. */
struct drive_work {
	struct allowance allowance;
	struct page_queue loads;
	uint64_t queued_bytes; /* of those */
	unsigned reading;      /* batches that the drive has in hand */
	unsigned load_batches; /* that are being read, or checked and copied */
	bool in_syncfs;
	bool syncfs_failed; /* from then on, each file is synced by itself */
};

/* Guarded by the engine's lock. */
struct space {
	struct policy *memory_policy, *disk_policy;
	struct leftovers leftovers;
	struct fresh fresh;
	struct droppers droppers;
	bool bounds_writes;
	uint64_t daily_writes; /* then, for each drive */
	int64_t sampled_at;    /* when the drives were last asked for their free space */
	uint64_t claimed_for_uploads, claimed_for_readers; /* the sums of content.claim */

	uint64_t memory_ceiling; /* what fitted when the tmpfs last refused an allocation */
	int64_t memory_ceiling_until;
	bool memory_awaits_downloads; /* nothing can be freed until one of them has ended */
	int64_t memory_stuck_since;   /* since when no memory could be freed; 0 if some can */
	uint64_t progress_seen;       /* by the last run of reclaim_memory() */
	unsigned files_looked_at;     /* by eviction, ever */

	/* After a failure, eviction starts no save until then. It is 0 once a save works again. */
	int64_t saves_paused_until;

	/* A scan of the catalog for droppable files that the disk policy does not know. */
	bool choosing_victims; /* a thread is in drop_victims() */
	struct position untracked_cursor;
	int64_t untracked_end; /* it stops at files used after this; 0 while there is no scan */

	unsigned saves, write_backs; /* how many are under way */
	uint64_t write_back_batch;   /* until it is synced, a power loss undoes a write-back */

	struct page_queue queued_saves;
	struct job saver; /* starts the next batch of them */
	struct drive_work drives[MAX_DRIVES];
	struct list slab_syncs; /* that are under way */
	uint64_t slab_sync_tickets;
};

/* A version whose slots are to be synced. */
struct unsynced {
	struct node *node;
	const struct version *version;
	uint64_t drives; /* for sync_slots() itself */
	int err;         /* -ERESTART has the file written back again */
};

/* Gives each of the files its result. Waits. */
void sync_slots(struct engine *engine, struct unsynced *files, size_t count);
/* How much of the disk budget is kept free, so that writers rarely wait for eviction. */
uint64_t disk_headroom(const struct engine *engine);

/* Whether the memory budget is lower than configured because the tmpfs cannot give more. */
bool memory_is_limited_by_tmpfs(const struct engine *engine);
/* disk_await_room() for a write-back, which must not wait for itself (S4). Waits. */
MUST_CHECK int disk_await_room_in_write_back(struct engine *engine, const struct caller *caller,
                                             const struct node *node, uint64_t bytes);

/* Whether half of the disk would still be there for writers if the file took `bytes` more. */
bool disk_is_half_free(const struct engine *engine, const struct node *node, uint64_t bytes);
/*
 * Drops about `bytes` of the slots that the bucket has too, from changed files and optionally from
 * synced ones that are in use, least recently used first. Returns whether it found any.
 */
bool drop_copies_in_use(struct engine *engine, uint64_t bytes, bool synced_too);
/* Whether the slots that the file shares with its object may go, although it is in use. */
bool node_may_give_way(const struct node *node);
/* Ends the node's claim, if what it was for is over. */
void disk_claim_check(struct engine *engine, struct node *node);

/* Sees to it that the pages on memory_usage.droppable are dropped. */
void droppers_wake(struct engine *engine);

/* --disk-writes. */

/* The mask of the drives whose allowance would cover a save of the page. */
uint64_t allowance_drives(const struct engine *engine, const struct page *page);
void allowance_spend(struct engine *engine, unsigned drive, const struct page *page);

/* Bounds (quotas.h). */

bool bound_fits(const struct account *bound, uint64_t bytes);
/* The innermost bound that the bytes do not fit, of those that `moved`, if any, is not under. */
struct account *bound_lacking(struct account *account, uint64_t bytes, const struct node *moved);
/*
 * Evicts from the held bound until `bytes` fit, but one batch at most, and never `own`. With
 * `insist` it tries every file that can go. Returns whether it got anywhere. Waits.
 */
bool bound_evict(struct engine *engine, struct account *bound, uint64_t bytes,
                 const struct node *own, bool insist);
/* Drops a file from both local tiers, as far as its readers allow. Needs node_may_drop(). Waits. */
void node_give_up_copies(struct engine *engine, struct node *node);
/* Starts evicting the clean pages that have no slot and are not in use, without saving them. */
void node_evict_unsaved(struct engine *engine, struct node *node);
/* Enters a file that has not been used in the policies of its bounds. */
void quota_admit(struct engine *engine, const struct node *node);

/* Fresh files (S8). */

enum freshness { NOT_FRESH, FRESH, FRESH_UNTIL_RENAMED };

enum freshness fresh_state(struct engine *engine, const struct node *node);
void fresh_add(struct engine *engine, const struct node *node);
/* The file has been read, so the policies' earlier choice of it no longer holds. */
void fresh_note_read(struct engine *engine, const struct node *node);
void fresh_remove(struct engine *engine, const struct node *node);
void fresh_note_rename(struct engine *engine, const struct node *node);
/* Whether the file, which that tier is about to drop, is fresh and has to stay. */
bool fresh_spare(struct engine *engine, const struct node *node, enum tier tier);
/* Gives the files that are no longer fresh back to the policies. */
void fresh_expire(struct engine *engine);
/* Gives back one that the tier has spared. False if there is none, or its rename is still due. */
bool fresh_release_for(struct engine *engine, enum tier tier);

/* Removes the leftovers that nobody holds any more. Only reclaim_memory() calls it. Waits. */
void leftovers_collect(struct engine *engine);
/* Forgets the leftovers, and leaves their files for the next start. */
void leftovers_free(struct engine *engine);
