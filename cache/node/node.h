/*
 * The tree of files in memory, and keeping the catalog in step with it. This header has the node
 * itself. The rest of the module:
 *
 *   content.h   a file's pages, slots and versions      commit.h    writing nodes to the catalog
 *   tree.h      names, paths and removal                walk.h      visiting many nodes
 *   keys.h      a node's object in the bucket           settings.h  directory settings
 *   grace.h     keeping a removed file readable         setup.h     start, stop and self-check
 *   journal.h   keeping nodes for the next process      departed.h  directories that may return
 *   lookup.h    finding nodes                           filter.h    answering misses
 *   hits.h      a file's hit count and last use
 *   attributes.h  modes, owners and mtimes              sharing.h   a file's part in the fleet
 *   accounts.h  what a directory holds
 * slabs.h     the slots of small files
 *
 * A node is a file, directory, symlink or special file that is in memory. It is loaded from its
 * row in the catalog when it is first needed, and freed once it is idle and there are too many. A
 * node is linked while it has a name. An unlinked one lives on while it is open, and keeps its row
 * for as long as its object is yet to be deleted.
 *
 * Code that changes a node does not work out what follows. It says what happened, with
 * node_changed(), which only adds to the node's mask and puts the node on a list. Before the lock
 * is next released, changes.c takes each node on that list through these steps:
 *
 *   1. It gives the node the class that its directories' settings say.
 *   2. It moves the node to the upload queue that its state calls for.
 *   3. After CHANGED_USERS, it frees the pages and the memory file that nobody needs any more.
 *      It brings what the node counts in its account up to date.
 *   4. Unless only STATE, ROW or PAGES changed, it tells the modules above, through
 *      engine_hooks.node_changed, and wakes the threads in node_wait().
 *   5. Once all have been through those, it writes what has changed to the journal.
 *
 * Reporting too much is harmless. invariants.c works steps 1 to 3 out again, so a change that
 * nobody reported fails the tests.
 *
 * N1  A node in memory overrides its row, and stays in memory until the row has caught up.
 * N2  A change's consequences are applied before the lock is released, and before each commit.
 *     Applying them never waits, and causes no further change to be left pending for that node.
 * N3  A pointer to a node is good only until the next wait or nodes_trim(), unless the node is
 *     held or its content is busy. A lookup may wait, so whoever needs an earlier node after it
 *     holds that node, or makes both lookups in one atomic section (lookup.h, which has N5 to N7).
 * N4  Every linked node but the root has one parent, and holds it, so its path is all in memory.
 */
#pragma once

#include "cache/node/content.h"
#include "cache/node/lookup.h"
#include "cache/node/sharing.h"
#include "util/table.h"

enum node_state {
	NODE_UNLINKED = 1 << 0,
	NODE_VANISHED = 1 << 1,      /* unlinked, and not at the kernel's request */
	NODE_IN_CATALOG = 1 << 2,    /* it has a row, or a commit has begun to write one */
	NODE_PAGES_CHANGED = 1 << 3, /* its pages may differ from its committed version */
	NODE_FROZEN = 1 << 4,        /* one thread, as in a truncation, has the content to itself */
	NODE_WRITING_BACK = 1 << 5,  /* a write-back is making it a new durable version */
	NODE_FREEING_SLOTS = 1 << 6, /* a thread is giving its dead slots back */
	NODE_DISPATCHED = 1 << 7,    /* it has an upload job, queued or running */
	NODE_SENDING = 1 << 8,       /* a write to its key is being prepared or is in flight */
	NODE_UPLOAD_BLOCKED = 1 << 9, /* trying that write again will not help */
	NODE_LISTED = 1 << 10,        /* a directory whose names are all known */
	NODE_PREFETCHED = 1 << 11,    /* loaded in advance, and not read since */
	NODE_WRITTEN = 1 << 12,       /* changed since it last had no writers */
	NODE_WARMING = 1 << 13,       /* it is being loaded on request, and must not be dropped */
	NODE_ANONYMOUS = 1 << 14,     /* unlinked because it has yet to get its name */
	NODE_HEAL_COUNTED = 1 << 15,  /* so that a file with several bad pages is one repair */
};

/* What has happened to a node. */
enum change {
	CHANGED_STATE = 1 << 0,       /* something that need not be committed, or not at once */
	CHANGED_ROW = 1 << 1,         /* a field of its row, which is to be committed */
	CHANGED_PAGES = 1 << 2,       /* its pages, which are to become its committed version */
	CHANGED_USERS = 1 << 3,       /* a handle, loan or job let go, or its name or pin is new */
	CHANGED_WRITERS = 1 << 4,     /* its last writer has left */
	CHANGED_REMOVED = 1 << 5,     /* it has lost its name for good */
	CHANGED_LEFT_MEMORY = 1 << 6, /* its resident file has been detached */
	CHANGED_OBJECT_SEEN = 1 << 7, /* the bucket shows something unexpected at a key in doubt */
	CHANGED_QUEUE = 1 << 8,       /* it is in another upload queue; only changes.c sets this */
	CHANGED_LEFT_DISK = 1 << 9,   /* its disk copy has been dropped */
};

/* Why a node's upload has not succeeded yet. cache/upload/ allocates it at the first failure. */
struct retry_state {
	unsigned failures;
	int error;             /* of the latest */
	int64_t blocked_since; /* since when another node has had the key that this one needs */
	char why[200];
};

/* What upload/ notes about a node to keep the order of uploads. Times are by engine_time(). */
struct turn {
	int64_t admitted;  /* a version that was complete by then has had its turn */
	int64_t renamed;   /* when it last got a new name in this run, or 0 */
	uint64_t held_by;  /* the node that it was last found to wait for, or 0 */
	int64_t abandoned; /* its `since`, if it has just been removed while unsent; otherwise 0 */

	/* Of a file that was renamed over a pending one, and takes over its place in the queue. */
	int64_t inherited;    /* that file's `since`, or 0 */
	int64_t unsent_since; /* its own, if an upload of that file is under way and lands; or 0 */

	/* Of a directory: the latest large file under it that was removed while pending. */
	struct {
		int64_t at, since;
		uint64_t size;
	} removed;

	bool has_heir; /* such a rename has replaced it, so whoever waited for it goes on waiting */
	bool urgent;   /* a call under close-to-open waits for it */
};

/* What upload/ notes about a file that goes on changing. Times are by clock_now(). */
struct log_state {
	struct frozen *spare;   /* a complete version that is kept for its upload, or NULL */
	int64_t fsynced_at;     /* of the first fsync that the bucket has not seen */
	int64_t appended_at;    /* of its latest upload, if that only added to the object; or 0 */
	uint32_t rewrites_sent; /* complete.rewrites, as of its latest upload */
};

/* Where a node is in the journal. */
struct journal_place {
	struct list pending_link; /* while it has changes that are yet to be written, held */
	struct list base_link;    /* while it has a base */
	uint64_t base;            /* that entry's position */
	uint32_t base_size;
	uint32_t first, end; /* the indexes of the pages among those changes */
};

/* Its times are by clock_now(), unlike the row's. */
struct node {
	struct row row;
	struct node *parent;
	struct table_link by_ino, by_name, by_key;
	struct list link; /* in node_lists.all */
	struct list changed_link, dirty_link, unsaved_link, dead_slots_link, grace_link;
	struct settings *settings; /* of a directory that has any, stored or from the options */
	struct account *account;   /* a directory's own, or the one that a file is in; or NULL */
	struct file_usage live, stored; /* of a file: what it counts there, and what its row says */
	struct retry_state *retry;
	struct departure *departure; /* see departed.h */
	struct turn turn;
	struct log_state log;
	struct journal_place journal;
	struct sharing sharing;
	struct content content; /* of a regular file */

	uint64_t batch;        /* the latest commit that took its row */
	uint64_t found_at;     /* nodes_trim()'s count when a lookup last gave it (N6) */
	int64_t read_at;       /* when it was last opened for reading, by engine_time(); or 0 */
	int64_t unsaved_since; /* when it joined node_lists.unsaved */
	int64_t delayed_at;    /* when its upload was last put off */
	int64_t upload_due;    /* and until when */
	int64_t flushed_at; /* of the first close() since its last write, by engine_time(); or 0 */
	int64_t miss_until; /* after a failed download, a lookup misses it until then */
	int64_t uncached_until; /* the kernel may not cache its name before this */
	int64_t grace_until;    /* until then, the kernel may open it by a name that it has lost */
	int64_t sent_at;        /* when its upload last got further than it had before */
	int64_t uploaded_at;    /* when its last upload in this run ended, by clock_wall() */
	int64_t sent_at_close;  /* when a close last ended its wait for the upload */
	uint64_t sent_most;     /* the most bytes that one attempt at that upload has taken */
	uint64_t uploaded_revision; /* content.revision, as of what was last uploaded */
	uint32_t holds;             /* by children, handles, jobs and callers */
	uint32_t handles;
	uint32_t withdrawn_in;   /* the open batch when it was last withdrawn (C6), cut short */
	uint32_t unsaved_hits;   /* see hits.h */
	uint32_t writers;        /* writable handles, and one more while it is mapped writable */
	uint32_t daemon_routes;  /* handles whose I/O the kernel sends to the daemon */
	uint32_t cached_handles; /* of those, the ones that use the kernel's page cache */
	uint32_t remote_fsyncs;  /* callers of fsync who are waiting for its upload */
	uint16_t state;          /* enum node_state */
	uint16_t changes;        /* enum change: those whose consequences are yet to be applied */
	uint8_t class;
	bool just_written;   /* its last use was a write */
	bool chosen_on_disk; /* it was busy when the disk tier chose to evict it, and goes next */
	bool passed_over;    /* its bound has found it in use, and has yet to be offered it again */
	bool in_page_cache;  /* it has had a cached handle since its pages were last dropped */
	bool name_never_cached; /* the kernel was told so when it last got the name */
	bool fsync_will_return; /* one got -EINPROGRESS; this lasts for one attempt at the upload */
};

/* Lists of nodes. Other modules only read them. */
struct node_lists {
	struct list all;      /* every node in memory, least recently used first */
	struct list unsaved;  /* files that need a write-back, oldest first */
	struct list in_grace; /* removed files, oldest first; each counts as having a handle */
	uint64_t unsaved_count;
};

static inline bool is_file(const struct node *node)
{
	return S_ISREG(node->row.mode);
}

static inline bool is_dir(const struct node *node)
{
	return S_ISDIR(node->row.mode);
}

static inline bool is_linked(const struct node *node)
{
	return !(node->state & NODE_UNLINKED);
}

/* Whether the object at the node's key has the node's present content. */
static inline bool is_synced(const struct node *node)
{
	return node->row.flags & ROW_SYNCED;
}

static inline struct disk_name disk_name_of(const struct node *node)
{
	return (struct disk_name){.ino = node->row.ino, .id = node->row.store};
}

/* Whether it is a `cache` file that has come from a peer, and has no object (fleet/fleet.h). */
static inline bool is_peer_copy(const struct node *node)
{
	return node->row.flags & ROW_FROM_PEER;
}

/* The caller reports the change of the row. */
static inline void node_end_peer_copy(struct node *node)
{
	node->row.flags &= ~ROW_FROM_PEER;
	node->row.checksum = 0;
}

/* Whether the bucket or a peer has the node's present content, whose checksum the row may have. */
static inline bool mirrors_origin(const struct node *node)
{
	return is_synced(node) || is_peer_copy(node);
}

/* Whether a download of the file would turn to a peer that is known. */
static inline bool has_peer_source(const struct engine *engine, const struct node *node)
{
	return engine->fleet && (is_peer_copy(node) || node->sharing.holders[0]);
}

/* Whether the pages that the file lacks are not worth asking for. */
static inline bool is_out_of_reach(const struct engine *engine, const struct node *node)
{
	return !has_peer_source(engine, node) &&
	       (is_peer_copy(node) || !engine->remote || remote_failing(engine->remote));
}

/* A regular file has no device, so that column keeps its timestamp in the fleet, or 0. */
static inline int64_t node_timestamp(const struct node *node)
{
	return is_file(node) ? (int64_t)node->row.device : 0;
}

static inline void node_set_timestamp(struct node *node, int64_t timestamp)
{
	node->row.device = (uint64_t)timestamp;
}

/* Whether the kernel or a client may be changing the memory file without telling the engine. */
static inline bool is_mapped_writable(const struct node *node)
{
	return node->content.resident && node->content.resident->loan.mapped_writable;
}

static inline bool fsync_awaits_upload(const struct node *node)
{
	return node->remote_fsyncs || node->fsync_will_return;
}

/* Whether its bytes may be in a state that nobody has closed, or asked to have uploaded. */
static inline bool is_half_written(const struct node *node)
{
	return node->writers && !fsync_awaits_upload(node) &&
	       (node->state & NODE_WRITTEN || is_mapped_writable(node));
}

/* Whether the file has writers, who have changed its complete version. */
static inline bool lacks_complete_version(const struct node *node)
{
	return is_half_written(node) &&
	       (node->class != CLASS_KEEP || node->row.flags & ROW_REWRITTEN);
}

/* Whether the kernel may be growing the file, so that row.size needs content_import_writes(). */
static inline bool has_direct_writer(const struct node *node)
{
	return is_mapped_writable(node) && node->content.resident->loan.direct;
}

/* Making and keeping nodes. None of these waits, or holds the node that it gives (N3). */

/* Makes a node that is not linked yet. */
MUST_CHECK int node_new(struct engine *engine, mode_t mode, struct node **out);
struct node *root_node(const struct engine *engine);
struct node *node_hold(struct node *node);
void node_release(struct node *node);
/* Frees idle nodes while there are too many. */
void nodes_trim(struct engine *engine);
const struct node_lists *node_lists(const struct engine *engine);
size_t nodes_in_memory(const struct engine *engine);

/* Reporting changes. */

/* Says what has happened to the node, as a mask of enum change. */
void node_changed(struct engine *engine, struct node *node, unsigned changes);
/*
 * Applies the node's changes now, for a caller that is about to read its class or its queue. It
 * also catches up with settings that have changed in a directory above.
 */
void node_refresh(struct engine *engine, struct node *node);
/* Applies every pending change. */
void nodes_apply_changes(struct engine *engine);

/* Waiting. */

/* engine_wait() for node_signal(). It may return early, so it belongs in a loop. Waits. */
int node_wait(struct engine *engine, const struct node *node, const struct caller *caller);
void node_signal(struct engine *engine, const struct node *node);
/* Trims the nodes and lets other threads have the lock, in the middle of a long job. Waits. */
void engine_yield(struct engine *engine);
