/*
 * Uploads: making the bucket match the tree.
 *
 * No log of operations is replayed. Each attempt compares the key that a node has with the key that
 * its path calls for, and takes the next safe step: upload, copy or delete. The queues are an index
 * of the catalog (row.queue, ordered by row.since), so a backlog of any size costs no memory and
 * outlasts a restart.
 *
 * Terms:
 *   write      a PUT, a copy or a deletion of one key
 *   holder     the node whose row.key is a given key; it need not belong there
 *   tombstone  an unlinked node that holds a key until the object there is deleted or replaced
 *   in doubt   said of a key when a write to it was sent and never answered. That write may still
 *              land, even on top of a later one.
 *   patch      an upload that copies the unchanged pages from the node's object, inside the bucket
 *   expedite   to make uploads that are delayed due at once, because somebody waits for them
 *
 * The states of a node's upload. node_queue(), in node/, picks the queue after every change.
 *
 *   +------> QUEUE_NONE ---------------------------------------------> QUEUE_OPEN
 *   |            |           node_queue(): changed, and still open         |
 *   |            |                                                         | node_queue():
 *   |            | node_queue(): changed, moved or removed                 | closed
 *   |            v                                                         v
 *   |        QUEUE_KEEP or QUEUE_CACHE <-----------------------------------+<--------+
 *   |            |                                                         ^         |
 *   |            | dispatch_node(): it is due, and a worker is free        |         |
 *   |            v                                                         |         |
 *   |        NODE_DISPATCHED                                               |         |
 *   |            |                                                         |         |
 *   |            | begin_sending()                                         |         |
 *   |            v                                                         |         |
 *   |        NODE_SENDING -+-----------------------------------------------+         |
 *   |          |           |   finish_attempt(): it failed, or changed meanwhile     |
 *   +<---------+           |                                                         |
 *   | finish_attempt():    | finish_attempt(): done, but the key is in doubt         |
 *   | done                 v                                                         |
 *   |               QUEUE_DOUBT -----------------------------------------------------+
 *   |                 |          reconcile_doubt(): a write of ours has landed late
 *   +<----------------+          node_queue(): changed, moved or removed
 *     end_doubt(): nothing has landed in time, or somebody else has written the key
 *
 * The two NODE_ states are flags in memory: the row stays in its queue, so an attempt that a crash
 * cuts short is made again. Each check of a key in doubt sets them too. Deletions and directories
 * go in QUEUE_KEEP, which is served before QUEUE_CACHE. A file in QUEUE_OPEN that has been fsynced
 * joins it when logs.c says so, and order.h says who waits for whom in it. QUEUE_WALK belongs to
 * node/: it has the directories whose descendants must be classified again, and the dispatcher only
 * runs that walk.
 *
 * Rules:
 *   U1  A key has at most one holder, and at most one write in flight. The holder is in the catalog
 *       before the write is sent.
 *   U2  An object is not replaced or deleted while some content has pages only there, except by
 *       a patch of that content, which has the same bytes in those pages.
 *   U3  A key is committed as in doubt before a write to it is sent, so that after a crash the next
 *       run watches it. The write clears its own mark only if every request was answered.
 *   U4  An upload sends one durable version. Its slots never change (V1), so writers need not wait.
 *       Under --disk-writes a `cache` file goes from memory instead, and again if it changes.
 *   U5  No key is written that would give the bucket both `a` and `a/b`, since stores disagree
 *       about what that means.
 *   U6  When a `keep` directory is renamed, no key under the new name is written before the
 *       rename's record, and none under the old name is deleted or replaced before the record is
 *       done. rename_holds.c has the exceptions.
 *   U7  Before a patch replaces its own base, row.checksum durably holds the new object's mark.
 *       Whoever finds that mark at the key adopts the object. One patch at most can still land.
 *       A copy that changes only attributes names its source, and is adopted likewise.
 *   U8  A deletion applies to the version that this node saw, or may have written. The key is
 *       looked at first, because many servers ignore a condition. vet.c has the cases.
 *
 * Read queue.c (what goes next), job.c (one attempt, and retries) and reconcile.c first. Every
 * function here is called with the engine's lock held.
 */
#pragma once

#include "cache/node/tree.h"

/* Starting and stopping. */

MUST_CHECK int uploads_create(struct engine *engine);
/* Also safe if uploads_create() failed or was never called. */
void uploads_destroy(struct engine *engine);

/* Scheduling. */

/* The body of TIMER_DISPATCH: starts the jobs that are due. Returns when to run next. Waits. */
int64_t dispatch_run(struct engine *engine);
/* Wakes the dispatcher if the node's changes, a mask of enum change, give it work. */
void uploads_node_changed(struct engine *engine, struct node *node, unsigned changes);
/*
 * Has the queues committed and scanned again at once. Uploads whose delay began by `before`, a
 * clock_now() value, become due; with 0, no delay is cut short.
 */
void uploads_expedite(struct engine *engine, int64_t before);

/* What clients do to a file. */

/* One of its writable descriptors is being closed. */
void upload_note_flush(struct engine *engine, struct node *node);
/* Its present content is being fsynced. */
void upload_note_fsync(struct engine *engine, struct node *node);
/* It is about to get a new name, which `replaced` has unless that is NULL. */
void upload_note_rename(struct engine *engine, struct node *node, struct node *replaced);
/* It is about to lose its name for good. */
void upload_note_removal(struct engine *engine, const struct node *node);
/* It may be about to change. If its upload is due, this sets a version aside for that. Waits. */
void upload_offer(struct engine *engine, const struct caller *caller, struct node *node);
/* Gives up every such version, and the disk room that it takes. Returns whether there was any. */
bool uploads_drop_spares(struct engine *engine);

/* For callers that wait for uploads. */

/* Queues the files under `top` that have been fsynced and are still open. Waits. */
MUST_CHECK int uploads_queue_fsynced(struct engine *engine, const struct caller *caller,
                                     const struct node *top);
/* Returns once the bucket has the renames, deletions and new names under the directory. Waits. */
MUST_CHECK int uploads_await_names(struct engine *engine, const struct caller *caller,
                                   const struct node *dir);
/*
 * Whether a node that a scan has come to, after `reached`, may be a change from before `barrier`
 * that was sent while the scan was being read. It may have queued a deletion that only another scan
 * shows.
 */
bool upload_overtook_scan(const struct node *node, enum queue queue, struct position reached,
                          int64_t barrier);
/* A key that is yet to be deleted or moved belongs to the tree in which it lies now. */
bool upload_is_in_tree(const struct node *node, const struct node *top, const char *top_path);
/*
 * The node that this one waits for under order=safe, directly or not; or else itself. Call in an
 * atomic section.
 */
struct node *upload_awaited(struct engine *engine, struct node *node);
/* Whether the node has a version to send, as opposed to waiting for its writers. */
bool log_can_send(const struct node *node);
/* Whether an attempt since this clock_now() value has shown that trying again will not help. */
bool upload_is_stuck(const struct node *node, int64_t since);

/* When any upload, copy or deletion last made progress. */
int64_t uploads_progress_at(struct engine *engine);
/* The same for the node's own upload or deletion, or else for whatever that is waiting for. Waits.
 */
int64_t upload_progress_at(struct engine *engine, struct node *node);
/* Why the node's upload is not done, for a message. The text is valid until the next wait. */
const char *upload_obstacle(const struct engine *engine, const struct node *node);
/*
 * The queued node that will overwrite a tombstone's key, which spares the deletion; or NULL. Call
 * in an atomic section.
 */
struct node *deletion_successor(struct engine *engine, const struct node *tombstone);

/*
 * Replaces `key`, which has KEY_SIZE bytes, with the next that the catalog has, or with "". That
 * includes every key that has been written (U1), but only node_with_key() knows its present holder.
 * Waits.
 */
MUST_CHECK int next_written_key(struct engine *engine, char *key);

/* Renames of directories (U6). */

struct rename;

/*
 * Call before moving a directory, with both directories held. Leaves *out alone if no record is
 * needed. Whatever it returns, rename_end() must follow. Waits.
 */
MUST_CHECK int rename_prepare(struct engine *engine, const struct caller *caller, struct node *dir,
                              const struct node *new_parent, const char *new_name,
                              struct rename **out);
/* Call just before the move, with no wait from here to rename_end(). Both take NULL. */
void rename_begin(struct engine *engine, struct rename *rename, const struct node *dir,
                  const struct node *new_parent, const char *new_name);
/* Waits, but only if the move was not made. */
void rename_end(struct engine *engine, struct rename *rename);
/*
 * Returns once other mounts can see the renames made so far of the node, of directories above it
 * and of those under it. The old keys may still exist. -EIO if one makes no progress for a
 * minute, or is blocked. The caller holds the node. Waits.
 */
MUST_CHECK int renames_await(struct engine *engine, const struct caller *caller,
                             const struct node *node);
/* The body of TIMER_RENAMES. Returns when to run next. Waits. */
int64_t renames_run(struct engine *engine);
/* Reads the unfinished renames of earlier runs from the catalog. Waits. */
MUST_CHECK int uploads_load_renames(struct engine *engine);

/* Keys in doubt. */

/*
 * Asks the remote what a key in doubt holds, and repairs or accepts any difference. The caller
 * holds the node. -ERESTART if the key is being written, or the node has none. Waits.
 */
MUST_CHECK int reconcile_doubt(struct engine *engine, struct node *node, struct problem *problem);

/* Orphans: multipart uploads that were neither completed nor aborted, and are still billed. */

/* Reads the orphans of earlier runs from the catalog. */
MUST_CHECK int uploads_load_orphans(struct engine *engine);
/* Aborts the orphans. Fails if some are left for the next call. One thread at a time. Waits. */
MUST_CHECK int uploads_abort_orphans(struct engine *engine, const struct caller *caller);
