/*
 * The index: making the tree show what the bucket holds. It is the opposite direction to upload/.
 *
 * Terms:
 *   observation  that a key had some object, or none, at some moment after a time `seen_at`. It
 *                comes from a listing, the feed or a request, and may be stale when it arrives.
 *   holder       the node whose row.key is a given key
 *   pass         a listing of all keys with a prefix, followed by a sweep, which applies the
 *                absence of each key that the catalog has and the listing did not show
 *   history      which keys have changed lately, and when
 *   marker       the key `PATH/`, which stands for a directory (see node/keys.c)
 *   implied      said of a directory that lasts only as long as the bucket has keys under it
 *
 * The life of an observation:
 *
 *   apply_listed_key(), sweep(), apply_change()
 *               |
 *               v           index_would_change(): it is known already, or X1 forbids it
 *     +----> observed ------------------------------------------------------------------> ignored
 *     |       |    |
 *     |       |    |        apply(): the key has not changed since `seen_at`
 *     |       |    +--------------------------------------------------------------------> applied
 *     |       | index_apply(): the history shows a change since `seen_at`
 *     |       v
 *     +----- stale
 *      fetch()
 *
 * The index as a whole, in each run. Until it is complete, the index_ensure functions ask the
 * remote about just what a caller needs. Without a remote it is complete from the start.
 *
 *             index_run(): a pass                    index_run(): a pass
 *             over the settings                      over all other keys
 *   started ----------------------> settings known ----------------------> complete
 *
 * Rules:
 *   X1  Local changes win. An observation changes a key's holder only if that is synced and in its
 *       place, and has no writer and no write in flight or in doubt. The exception loses nothing: a
 *       file that a newly accepted remote lacks is queued for upload again.
 *   X2  An observation is applied only if its key has not changed since `seen_at`. So whoever
 *       writes a key calls index_mark_changed() both before and after.
 *   X3  A new version of a file's object is a new inode, so no reader sees parts of two versions.
 *   X4  A pass takes a key for deleted only if its listing reached the end, could read the key's
 *       directory, and did not show the key, and nobody has changed the key since the pass began.
 *   X5  Nothing is removed or replaced on the word of a remote that has not shown itself to be the
 *       one that the catalog describes. identity.c has the states of that check.
 *   X6  A directory that another mount renames shows under its new name whole or not at all. So
 *       whoever brings an observation calls arrivals_screen() first.
 *   X7  A file keeps its version while it is locked, and a directory its name while it is open.
 *
 * Read apply.c first, then listing.c. Every function here is called with the engine's lock held.
 */
#pragma once

#include "cache/node/tree.h"

struct feed_change;
struct feed_relay;
struct rename_record;

/* The shortest time between two passes, unless --refresh gives one. */
#define DEFAULT_REFRESH (60 * SECOND)

/* Starting and stopping. */

MUST_CHECK int index_create(struct engine *engine);
/*
 * Refuses a start with the wrong remote, and guards every later call to it (X5). Changes nothing in
 * the disk folder `dir`. Without `ask_now`, the remote is first asked by that guard. Waits.
 */
MUST_CHECK int identity_check(struct engine *engine, const char *dir, bool ask_now,
                              struct problem *problem);
/* Records the remote in the catalog, once the start has succeeded. Waits. */
MUST_CHECK int identity_record(struct engine *engine);
/* Starts the feed's threads. The engine must have a remote. `relay` is optional. */
MUST_CHECK int index_start_feed(struct engine *engine, const struct feed_relay *relay);
/* The body of TIMER_INDEX: lists the whole bucket. Returns when to run next. Waits. */
int64_t index_run(struct engine *engine);
/* The body of TIMER_ARRIVALS: takes in other mounts' renames. Returns when to run next. Waits. */
int64_t index_run_arrivals(struct engine *engine);
/* The body of TIMER_IN_USE: applies the changes that X7 has put off. Waits. */
int64_t index_run_deferrals(struct engine *engine);
/* Gives the stored settings and the identity object a moment to arrive after the start. Waits. */
void index_await_settings(struct engine *engine);
/* Does nothing if the feed is not running. Waits. */
void index_stop_feed(struct engine *engine);
/* Also safe if index_create() failed or was never called. */
void index_destroy(struct engine *engine);

/* Before relying on the tree. The caller holds the node that it passes. */

/* For who can do without the remote's answer: keeps only an error that is about the caller. */
static inline int unless_remote_failed(int err)
{
	return err == -EINTR || err == -EINPROGRESS ? err : 0;
}

/* Whether the whole bucket has been listed in this run, and no renamed directory awaits that. */
bool index_is_complete(const struct engine *engine);
/* Whether the stored settings are those of the bucket, as far as that can be asked. */
bool index_knows_settings(const struct engine *engine);
/* Call before reporting a name as absent. Fails only with -EINTR or -EINPROGRESS. Waits. */
MUST_CHECK int index_ensure_name(struct engine *engine, const struct caller *caller,
                                 struct node *dir, const char *name);
/* Call before relying on a directory's names, or with `deep`, on all that is under it. Waits. */
MUST_CHECK int index_ensure_listed(struct engine *engine, const struct caller *caller,
                                   struct node *dir, bool deep);
/* Call before adding to a directory's stored settings. Fails like index_ensure_name(). Waits. */
MUST_CHECK int index_ensure_settings(struct engine *engine, const struct caller *caller,
                                     struct node *dir);
/*
 * Call before showing a node's attributes or deciding by them. If the remote cannot say, they may
 * stay provisional. The node may turn out to be gone. Fails like index_ensure_name(). Waits.
 */
MUST_CHECK int index_ensure_attributes(struct engine *engine, const struct caller *caller,
                                       struct node *node);
/* Call before the node's object, which may be all that has its attributes, is given up. Waits. */
MUST_CHECK int index_learn_attributes(struct engine *engine, struct node *node,
                                      struct problem *problem);
/* Brings a file, or a directory and all under it, up to date with the bucket now. Waits. */
MUST_CHECK int index_refresh(struct engine *engine, const struct caller *caller, struct node *node,
                             struct problem *problem);

/* These two ask the bucket whatever is known, and fail if it does not answer. Both wait. */
MUST_CHECK int index_revalidate_name(struct engine *engine, const struct caller *caller,
                                     struct node *dir, const char *name);
MUST_CHECK int index_revalidate_dir(struct engine *engine, const struct caller *caller,
                                    struct node *dir, bool deep);

/* Renames of directories. */

/*
 * Takes in the keys under a prefix that is about to be moved, as far as the remote tells in time.
 * Those that it had at *listed_at, a clock_wall() value, are then known. Waits.
 */
MUST_CHECK int index_list_for_rename(struct engine *engine, const struct caller *caller,
                                     const char *prefix, int64_t *listed_at);
/* A ticket is satisfied by any listing of the records of renames that begins later. */
uint64_t arrivals_ticket(const struct engine *engine);
/* Deletes other mounts' open records from before the ticket that have the same new name. Waits. */
MUST_CHECK int index_supersede_renames(struct engine *engine, const struct rename_record *record,
                                       uint64_t ticket);

/* Applying observations. */

/* Lists the records of removals, applies the recent ones, and deletes the needless. Waits. */
MUST_CHECK int removals_read(struct engine *engine, const struct caller *caller);
/*
 * Applies the observation that the key had this object, or with NULL none, at some moment after
 * `seen_at`, a clock_now() value. -EAGAIN if the key keeps changing. Waits.
 */
MUST_CHECK int index_apply(struct engine *engine, const struct caller *caller, const char *key,
                           const struct remote_object *object, int64_t seen_at);
/* Asks the remote about a key, and applies the answer. Waits. */
MUST_CHECK int index_fetch(struct engine *engine, const struct caller *caller, const char *key);
/*
 * If the node's key has the object of its last patch, or a copy of its object with other
 * attributes, makes that the node's object. -ESTALE if it has any other or none. Needs
 * is_tied_to_object(), and the node held. Waits.
 */
MUST_CHECK int index_adopt_object(struct engine *engine, struct node *node,
                                  struct problem *problem);
/* A request has found the node's object gone (-ENOENT) or replaced (-ESTALE). Waits. */
void index_object_lost(struct engine *engine, struct node *node, int err);
/*
 * Whether the key is the marker of a directory that was removed or moved here, and shows only
 * because the keys under it are still being deleted. Applying it would bring the directory back.
 * MinIO also lists `a/` while the object `a` is being written or deleted. Waits.
 */
bool index_is_stale_marker(struct engine *engine, const char *key, int64_t seen_at);

/* For the members of a cluster. */

/*
 * Gives a number on which all mounts of this remote agree. If the remote cannot be asked, it fails,
 * and gives the catalog's guess or 0. Waits.
 */
MUST_CHECK int index_shared_identity(struct engine *engine, uint64_t *out);
/* Applies an entry of the feed that has come by another way. Called unlocked. */
void index_take_changes(struct engine *engine, uint64_t node, int64_t date,
                        const struct feed_change *changes, size_t count);
/* Makes a held copy a synced file, if nothing here speaks against a peer's word for it. Waits. */
void index_settle_copy(struct engine *engine, struct node *copy,
                       const struct remote_object *object);
/*
 * Removes a file that follows the bucket, or an empty directory that is only implied, and deletes
 * no object. Returns false, and does nothing, for any other node.
 */
bool index_forget(struct engine *engine, struct node *node);

/* Reporting this mount's own writes. */

/*
 * Call before an rmdir, in an atomic section. Gives the key of its record, with KEY_SIZE bytes, or
 * "" if it needs none. `time` is by remote_clock().
 */
MUST_CHECK int removal_prepare(struct engine *engine, const struct node *dir, int64_t time,
                               char *key);
/* Queues a tombstone that has such a key. */
MUST_CHECK int removal_record(struct engine *engine, const char *key);
/* Writes the key of such a tombstone, which is being sent, and ends it. Waits. */
MUST_CHECK int removal_send(struct engine *engine, struct node *tombstone,
                            struct remote_call *call);
/* Makes every observation of the key from before now stale (X2). */
void index_mark_changed(struct engine *engine, const char *key);
/* Call after deleting a key: the directories above it may have shown markers meanwhile. */
void index_note_deletion(struct engine *engine, const char *key);
/* Queues word for other mounts that the key now has this object, or with NULL none. */
void index_publish(struct engine *engine, const char *key, const struct remote_object *object);
/* Sends what is queued, if that can be done within a few seconds. The feed must run. Waits. */
void index_flush_feed(struct engine *engine, const struct caller *caller);
