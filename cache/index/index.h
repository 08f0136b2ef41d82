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
 *
 * Read apply.c first, then listing.c. Every function here is called with the engine's lock held.
 */
#pragma once

#include "cache/node/tree.h"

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
/* Starts the feed's threads. The engine must have a remote. */
MUST_CHECK int index_start_feed(struct engine *engine);
/* The body of TIMER_INDEX: lists the whole bucket. Returns when to run next. Waits. */
int64_t index_run(struct engine *engine);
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

/* Whether the whole bucket has been listed in this run. */
bool index_is_complete(const struct engine *engine);
/* Call before reporting a name as absent. Fails only with -EINTR or -EINPROGRESS. Waits. */
MUST_CHECK int index_ensure_name(struct engine *engine, const struct caller *caller,
                                 struct node *dir, const char *name);
/* Call before relying on a directory's names, or with `deep`, on all that is under it. Waits. */
MUST_CHECK int index_ensure_listed(struct engine *engine, const struct caller *caller,
                                   struct node *dir, bool deep);
/* Call before adding to a directory's stored settings. Fails like index_ensure_name(). Waits. */
MUST_CHECK int index_ensure_settings(struct engine *engine, const struct caller *caller,
                                     struct node *dir);
/* Brings a file, or a directory and all under it, up to date with the bucket now. Waits. */
MUST_CHECK int index_refresh(struct engine *engine, const struct caller *caller, struct node *node,
                             struct problem *problem);

/* Applying observations. */

/*
 * Applies the observation that the key had this object, or with NULL none, at some moment after
 * `seen_at`, a clock_now() value. -EAGAIN if the key keeps changing. Waits.
 */
MUST_CHECK int index_apply(struct engine *engine, const struct caller *caller, const char *key,
                           const struct remote_object *object, int64_t seen_at);
/* Asks the remote about a key, and applies the answer. Waits. */
MUST_CHECK int index_fetch(struct engine *engine, const struct caller *caller, const char *key);
/* A request has found the node's object gone (-ENOENT) or replaced (-ESTALE). Waits. */
void index_object_lost(struct engine *engine, struct node *node, int err);
/*
 * Whether the key is the marker of a directory that was removed or moved here, and shows only
 * because the keys under it are still being deleted. Applying it would bring the directory back.
 */
bool index_is_stale_marker(struct engine *engine, const char *key, int64_t seen_at);

/* Reporting this mount's own writes. */

/* Makes every observation of the key from before now stale (X2). */
void index_mark_changed(struct engine *engine, const char *key);
/* Call after deleting a key: the directories above it may have shown markers meanwhile. */
void index_note_deletion(struct engine *engine, const char *key);
/* Queues word for other mounts that the key now has this object, or with NULL none. */
void index_publish(struct engine *engine, const char *key, const struct remote_object *object);
/* Sends what is queued, if that can be done within a few seconds. The feed must run. Waits. */
void index_flush_feed(struct engine *engine, const struct caller *caller);
