/* What only this module's files share. */
#pragma once

#include "cache/core/health.h"
#include "cache/node/accounts.h"
#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/node/keys.h"
#include "cache/node/offline.h"
#include "cache/node/settings.h"
#include "cache/node/setup.h"
#include "cache/node/slabs.h"
#include "cache/node/tree.h"

/* What --class and --set say about one directory. */
struct override {
	char *path;
	struct table_link by_path;
	struct settings settings;
};

struct journal {
	struct shared_log *log;    /* NULL until journal_start(), and if there is no journal */
	struct images *images;     /* from journal_load() until every one has been restored */
	uint64_t first_id;         /* that this process has given out */
	size_t next_image;         /* those before it have been */
	uint64_t unrestored_bytes; /* what the others take of the memory budget */
	struct list pending;       /* nodes */
	struct list bases;         /* nodes, by the positions of their bases */
	uint64_t base_bytes;
};

struct lookups {
	struct atomic_section *running; /* the outermost one of the lock's holder, or NULL */
	struct list waiting; /* the sections that have waited and not ended, oldest first */
	uint64_t trims;      /* how often nodes_trim() has been called */
	struct absences *absences;
	struct filter *filter;      /* NULL until the first is built */
	struct filter *next_filter; /* while one is being built */
	uint64_t filter_builds;
	bool filter_failed; /* the latest build has, and the timer will try again by itself */
};

/* A job of POOL_COMMIT, which is queued or running while job.run is set. */
struct committer {
	struct job job;
	uint64_t begun, ended; /* how many of its runs have */
	int error;             /* of the latest */
};

/* See offline.h. */
struct offline {
	struct committer committer, syncer;
	uint64_t withdrawn_until; /* the batch that ends the list of withdrawn files, or 0 */
	struct list guesses;
	struct table by_name; /* the same */
	bool read_failed;     /* since the drive has failed */
	bool closed;          /* until the next mount (C8) */
};

/* Guarded by the engine's lock. */
struct nodes {
	struct node *root;
	struct table by_ino, by_name, by_key;
	struct node_lists lists;
	struct lookups lookups;
	uint64_t trimmed_to, trimmed_batch; /* the count and the commit at the last nodes_trim() */
	struct list changed;                /* nodes whose changes are yet to be applied, held */

	struct override *overrides;
	size_t override_count;
	struct table overrides_by_path;
	struct accounts accounts;
	bool walk_due; /* some directory may have ROW_WALK */

	struct facts facts;
	struct totals totals;
	struct commit_status commits;
	struct catalog_call writing; /* while commits.committing is set */
	struct offline offline;
	struct list dirty; /* the nodes of the open batch */
	bool syncing;      /* some thread is in catalog_sync() */
	bool recovered;    /* recovery is over */
	bool memory_valid; /* memory_mark_valid() has succeeded */

	struct list free_after_commit, free_after_sync; /* replaced versions, oldest first (V2) */
	struct list with_dead_slots;                    /* nodes */
	unsigned freeing_slots;                         /* threads that are giving slots back */
	bool leaked;                                    /* some could not be given back */
	struct slabs *slabs;

	struct journal journal;

	struct memory_usage usage;
	struct list departures;    /* oldest first */
	struct table by_old_place; /* the same */
	struct list dead;          /* resident files that have lost their nodes */
};

/* The tables. */

/* Enters a new or loaded node under its inode number. */
void node_enter(struct engine *engine, struct node *node);
/* Makes it the most recently used, and returns it. */
struct node *node_mark_found(struct engine *engine, struct node *node);
/* Frees the memory of a node that is in no table, and nothing else: its files and its row stay. */
void node_free(struct node *node);
/* These enter the node under its row's name, and hold `dir` for it; and undo that. */
void name_table_add(struct engine *engine, struct node *node, struct node *dir);
void name_table_remove(struct engine *engine, struct node *node);
/* The same for its key, if it has one. */
void key_table_add(struct engine *engine, struct node *node);
void key_table_remove(struct engine *engine, struct node *node);

/* Cold lookups. */

/* These go around a read of the catalog, which is made without the lock. Both wait. */
MUST_CHECK bool read_begin(struct engine *engine);
void read_end(struct engine *engine, bool unlocked);
/*
 * Loads the wanted node with its ancestors, if there is one that is not in memory. It relies on N6,
 * so only an atomic section that is waiting may call it. Waits.
 */
MUST_CHECK int node_load(struct engine *engine, const struct wanted *wanted);
/* The same for any other caller, which may ask for a name that is in memory as well. Waits. */
MUST_CHECK int node_load_outside_section(struct engine *engine, const struct wanted *wanted);
/* Whether N6 keeps the node in memory. */
bool lookups_need(const struct engine *engine, const struct node *node);
MUST_CHECK int absences_create(struct engine *engine);
void absences_destroy(struct engine *engine);
/* Notes that no node outside memory is the wanted one. Takes over the text, which is on the heap.
 */
void absence_add(struct engine *engine, const struct wanted *wanted);
bool absence_known(struct engine *engine, const struct wanted *wanted);
/* Forgets the absences that have this hash. */
void absences_forget(struct engine *engine, uint64_t hash);

/* What follows from a node's state. */

/* The upload queue that the node belongs in. */
enum queue node_queue(const struct engine *engine, const struct node *node);
/* Makes a `cache` file that has been removed the first that nodes_trim() frees. */
void node_demote_if_gone(struct engine *engine, struct node *node);
/* Puts the node in the open batch. */
void node_mark_dirty(struct engine *engine, struct node *node);
/* Notes that some directory has this ttl, or 0 for none. The shortest sets the pace of expiry. */
void expiry_note_ttl(struct engine *engine, int64_t ttl);

/* Whether the catalog has all that is needed to load the node again (N1). */
bool row_says_all(const struct engine *engine, const struct node *node);

/* While the catalog is offline. */

/* The batch that has, or will have, every change so far. */
uint64_t commit_wanted(struct engine *engine);
/* Follows each commit that has succeeded. */
void offline_note_commit(struct engine *engine);
/* Takes a removed node that has no row out of the open batch (C7). */
void offline_settle(struct engine *engine, struct node *node);
/* Removes a `cache` file that has no row, if it is idle (C7). */
void offline_forget(struct engine *engine, struct node *node);
/* Whether no row can be read now. */
bool catalog_is_unreadable(const struct engine *engine);
/* For a node that is being loaded: whether a guess has outdated it. -EIO if it is a directory. */
MUST_CHECK int guess_check_row(struct engine *engine, const struct node *node, bool *outdated);
/* Loads the row that has the oldest guess's name, if there is one, and ends that guess. Waits. */
MUST_CHECK int guesses_check_next(struct engine *engine);
void guesses_free(struct engine *engine);

/* The journal. */

/* Notes that the pages from `index` on have changed or gone. */
void journal_note_cut(struct engine *engine, struct node *node, uint32_t index);
/* Writes and commits what has been noted. */
void journal_flush(struct engine *engine);
/* Lets the node's entries be cleaned away. */
void journal_forget(struct engine *engine, struct node *node);
/* Whether the node has an image that is yet to be restored. */
bool journal_has_image(const struct engine *engine, uint64_t ino);
/* Gives a node that is being loaded, and has an image, the row of that. */
MUST_CHECK int journal_override_row(struct engine *engine, struct node *node);
/* Gives a node that has just been loaded the rest of its image, if that is settled. */
void journal_restore_settled(struct engine *engine, struct node *node);

/* Versions, slots and resident files. */

/* Brings the committed version up to the live content, and the durable one if it needs no sync. */
MUST_CHECK int content_snapshot(struct engine *engine, struct node *node);
/* Releases the versions that the catalog no longer points to, or with `all`, every one. */
void deferred_frees_release(struct engine *engine, bool all);
/* Whether they have the same size and extents. To match, they also have the same revision. */
bool versions_share_layout(const struct version *a, const struct version *b);
bool versions_match(const struct version *a, const struct version *b);
/* The disk space of the committed and durable versions, with each slot counted once. */
uint64_t versions_disk_bytes(const struct node *node);
MUST_CHECK int version_encode(const struct node *node, const struct version *version,
                              struct blob *out);
/* Also enters the version's slots in the node's content. -EUCLEAN if the blob is damaged. */
MUST_CHECK int version_decode(struct engine *engine, struct node *node, struct blob blob,
                              struct version **out);
/* Takes note of how a removal or a punch has ended. */
void note_freed(struct engine *engine, int err);
/* Gives the content at least `count` slots, the new ones free. */
MUST_CHECK int slots_extend(struct content *content, uint32_t count);
/* Forgets every resident file, and leaves the memory tier as it is. */
void resident_files_free(struct engine *engine);
