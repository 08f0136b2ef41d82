/*
 * What the files of upload/ share. Besides the usual errors, a step of an attempt may return:
 *
 *   -ERESTART      the state has changed, so the node is looked at again; this is no failure
 *   -EBUSY         another node has to give up a key first, so the attempt is repeated soon
 *   -EINVAL, -EIO  trying again will not help, so the node becomes NODE_UPLOAD_BLOCKED
 *   -EFBIG, -EILSEQ  the same, because no bucket could hold such a file or such a name
 *   -ENOSPC, -EDQUOT  there is no room on the disk, or in the remote
 */
#pragma once

#include "cache/upload/upload.h"

/* QUEUE_KEEP, QUEUE_CACHE and QUEUE_DOUBT. */
#define DISPATCHED_QUEUES 3
/* A request that has not landed after this long is assumed never to land. */
#define DOUBT_LASTS (120 * SECOND)
/* A lack of room counts as lasting after this many attempts. */
#define ROOM_ATTEMPTS 4

/* Guarded by the engine's lock. */
struct uploads {
	/* The scan. It resumes at the cursors, so a node that it skipped needs a restart. */
	struct position cursors[DISPATCHED_QUEUES];
	int64_t restart_due;      /* when the first skipped node is due; 0 if there is none */
	int64_t restart_allowed;  /* no restart comes before this */
	int64_t scanned;          /* how many nodes the latest scan has looked at */
	int64_t expedited_before; /* uploads whose delay began by then are due */
	bool expedited;       /* somebody waits for a change that the catalog may not have yet */
	bool checks_go_first; /* the latest job was not a check of a key in doubt */
	struct upload_job *deletions; /* the batch that the scan is filling, or NULL */

	bool walk_failing; /* so the order of uploads cannot wait for it */
	struct order *order;
	struct survey *survey;
	struct list spares;     /* struct frozen */
	int64_t open_files_due; /* when some file in QUEUE_OPEN may be due; 0 if none will be */

	/* The jobs. */
	unsigned running, large; /* all of them, and those that send a large file */
	int64_t next_probe_at;   /* while the remote is failing, no job starts before this */
	bool failing;            /* the latest attempt failed */

	int64_t progress_at;      /* when a write last ended well, or an upload got further */
	uint64_t copies_accepted; /* the remote's count of them, when it was last looked at */
	int64_t copied_at;        /* when that count was last seen to grow */

	struct list multiparts; /* struct multipart */

	struct list renames; /* those of directories that are not yet whole in the bucket */
	unsigned rename_count;
	int64_t last_rename;  /* the time in the latest one's id */
	int64_t progress_due; /* when their progress is next looked at */
	int64_t outage_at;    /* when one of them last found the remote failing */
};

/* A complete version of a node, for an upload (U4). Its times are by engine_time(). */
struct frozen {
	struct list link; /* in uploads.spares, if it is a spare */
	struct node *node;
	struct version *version; /* of a regular file that is not copied */
	uint64_t revision;
	uint32_t rewrites;
	int64_t taken_at, closed_at;
	bool is_void; /* a spare that must not be sent */
};

static inline bool stays_local(int err)
{
	return err == -EFBIG || err == -EILSEQ;
}

/* Whether an open file would lose data if its object went (U2). */
static inline bool readers_need_object(const struct node *node)
{
	return node->handles && content_needs_object(node);
}

/* Scheduling. */

/* Has the scan start again from the head of each queue, no later than `time`. */
void restart_scan_by(struct uploads *uploads, int64_t time);
/* Whether somebody waits for a change that the node had by then. */
bool upload_is_expedited(const struct engine *engine, const struct node *node);
/* Records that a write has ended well. */
void uploads_advance(struct engine *engine);
/* Records that the present attempt at the node's upload has taken this many bytes in all. */
void upload_note_sent(struct engine *engine, struct node *node, uint64_t bytes);

/* Files that go on changing. */

/* Queues the open files that are due, and frees the spares that are of no use. Waits. */
void logs_run(struct engine *engine);
/* Whether the file has been put off by its own changes for long enough. */
bool log_is_overdue(const struct engine *engine, const struct node *node);
/* When a file that is only ever appended to may go up again; 0 for any other. */
int64_t log_paced_until(const struct node *node);
/* Saves the node's complete version, and holds it. -ERESTART if it has none for now. Waits. */
MUST_CHECK int log_freeze(struct engine *engine, const struct caller *caller, struct node *node,
                          struct frozen *out);
/* The node's spare version, if it has one that may be sent. */
const struct frozen *log_spare(const struct node *node);
/* Makes a copy of `frozen` its node's spare, if there is memory. */
void log_keep_spare(struct engine *engine, const struct frozen *frozen);
void log_drop_spare(struct engine *engine, struct node *node);
/* A file of this size, which was pending from `since` on, has been removed. */
void logs_note_abandoned(struct engine *engine, int64_t since, uint64_t size);
/* Works out what is left to send after a write. With `appended`, its object has grown. */
void log_note_sent(struct engine *engine, const struct frozen *sent, bool appended);

/* Jobs. Each takes one worker of POOL_UPLOAD. */

/* Starts an upload, a copy or a check of a key in doubt. False if it has to wait for a worker. */
bool job_start(struct engine *engine, struct node *node, bool large);
/* Adds a tombstone to the batch of deletions. False if a new batch has to wait for a worker. */
bool job_add_deletion(struct engine *engine, struct node *tombstone);
/* Starts that batch, if there is one. */
void job_start_deletions(struct engine *engine);

/* One attempt. The caller holds the nodes. */

/* Takes the next step towards having the node's content at its key, and at no other. Waits. */
MUST_CHECK int reconcile(struct engine *engine, struct node *node, struct problem *problem);
/* Deletes the keys of up to REMOTE_REMOVE_MAX tombstones, with a result for each. Waits. */
void reconcile_deletions(struct engine *engine, struct node **nodes, size_t count, int *results,
                         struct problem *problem);
/* Whether the node's object moves with it when it is renamed, rather than being deleted. */
bool object_follows_name(const struct engine *engine, const struct node *node);

/* Writes the node's extension, if any, for the key that `target` holds and is sending. Waits. */
MUST_CHECK int extension_send(struct engine *engine, struct node *dir, const struct node *target,
                              struct remote_call *call);
/* Deletes the extension that goes with a key, if that is one of settings. Waits. */
MUST_CHECK int extension_delete(struct engine *engine, const char *settings_key,
                                struct remote_call *call);

/* Renames of directories (U6). */

/*
 * The rename that holds back the node's write, or the tombstone's deletion; or NULL. Call in an
 * atomic section.
 */
const struct rename *rename_before(struct engine *engine, const struct node *node);
/* Whether no other mount sees the key, and a rename is not done until it has gone. */
bool renames_hide_key(const struct engine *engine, const char *key);
/* Whether the remote keeps refusing a record because it is full. */
bool renames_lack_room(const struct engine *engine);
/* Call when the node has been written to `key`, and before it leaves its queue. */
void renames_note_sent(struct engine *engine, const struct node *node, const char *key);
/* Frees the list. The catalog keeps the renames for the next run. */
void renames_free(struct uploads *uploads);

/* Attributes. */

/* What a write of the node that begins now says beside its bytes. */
struct remote_retagging retagging_for(struct engine *engine, const struct node *node);
/* After that write has made `object`. */
void note_attributes_sent(struct engine *engine, struct node *node,
                          const struct remote_retagging *sent, struct remote_object *object);
/* After the remote has refused to copy in place. -ERESTART, or a failure. Waits. */
MUST_CHECK int upload_instead_of_retagging(struct engine *engine, struct node *node,
                                           struct problem *problem);
/* After a copy in place has found the object gone or replaced. -ERESTART, or a failure. Waits. */
MUST_CHECK int follow_replaced_object(struct engine *engine, struct node *node);
/* Whether other mounts would see the node before they see what keeps people away from it. */
bool awaits_restricted_dir(const struct engine *engine, const struct node *node);

/* Looking before deleting (U8). */

enum verdict { VERDICT_NONE, VERDICT_DELETE, VERDICT_GONE, VERDICT_SPARE };

struct deletion {
	struct node *tombstone; /* it is being sent, so its key stays as it is */
	int *result;
	uint32_t earlier_doubts; /* its ROW_DOUBTS before this attempt */
	enum verdict verdict;
	struct remote_object found; /* with an empty ETag unless one was seen */
};

/* Whether the tombstone has a directory's settings, which must outlast the keys under it. */
bool deletion_awaits_contents(struct engine *engine, const struct node *tombstone);
/*
 * Sorts the deletions, and gives verdicts for as long as the first ones stay fresh. A deletion that
 * gets none has -ERESTART, or an error, as its result. Waits.
 */
void deletions_vet(struct engine *engine, struct deletion *deletions, size_t count,
                   struct problem *problem);

/* Who holds a key. */

/* Between these two the node is held, and nobody else may write its key (U1). */
void begin_sending(struct node *node);
void end_sending(struct engine *engine, struct node *node);
/*
 * Queues a tombstone without delay, and dates it no later than `since` unless that is 0. A sync
 * that waits for the change made at `since` then waits for the tombstone too.
 */
void queue_tombstone(struct engine *engine, struct node *tombstone, int64_t since);
/* Turns a commit's -EIO into -EAGAIN, so that the upload is retried and not taken for blocked. */
MUST_CHECK int classify_commit_error(int err, struct problem *problem);
/* Downloads and saves whatever the node has only in its object (U2). Waits. */
MUST_CHECK int detach_from_object(struct engine *engine, struct node *node,
                                  struct problem *problem);
/* Detaches the node from its object, and hands its key to a new tombstone. Waits. */
MUST_CHECK int release_key(struct engine *engine, struct node *node, struct problem *problem);
/* Clears the keys that would make a file of a directory above `key`, or a directory of it (U5).
 * Waits. */
MUST_CHECK int clear_conflicts(struct engine *engine, struct node *node, const char *key,
                               struct problem *problem);

/* Who has a key that some node wants. */
struct holder {
	struct node *node; /* NULL if the key is free */
	bool busy;         /* it is being sent, or is about to move away by itself */
};

/* Call in an atomic section. */
MUST_CHECK int holder_find(struct engine *engine, const struct node *node, const char *key,
                           struct holder *out);
/*
 * Finds or makes the `target` that holds the key while the node is written to it: the node itself,
 * or a tombstone. `holder` has just been found. Waits, but only on the way to an error.
 */
MUST_CHECK int claim_key(struct engine *engine, struct node *node, const char *key,
                         struct holder holder, struct node **target, struct problem *problem);

/*
 * Finds out whether the node's last patch has landed, and sees to it that it cannot land later.
 * Waits.
 */
MUST_CHECK int settle_patch(struct engine *engine, struct node *node, struct problem *problem);

/* Requests that may take several parts. */

/*
 * Uploads a version of the node. -EIO if it is damaged, and -ENOENT or -ESTALE if it needs an
 * object that is gone. Waits.
 */
MUST_CHECK int upload_version(struct engine *engine, struct node *node,
                              const struct version *version, const char *key,
                              const struct remote_tags *tags, struct remote_call *call,
                              struct remote_object *out, uint64_t *copied);
/* Copies the node's object to `key`, inside the remote. Waits. */
MUST_CHECK int upload_copy(struct engine *engine, const struct node *node, const char *key,
                           const struct remote_retagging *retagging, struct remote_call *call,
                           struct remote_object *out);

/* Records the multipart uploads of one request in the catalog. Initialise it with the engine. */
struct journal {
	struct engine *engine;
	struct multipart *creating, *unfinished;
	struct node *patched; /* optional: the node whose object the request replaces (U7) */
	int err;              /* of the latest callback's commit */
};

/* The callbacks to give to the remote, which calls them without the lock. */
struct remote_journal journal_callbacks(struct journal *journal);
/*
 * After the request: a multipart upload that it left unfinished becomes an orphan. Returns the
 * request's `err`, or -EAGAIN if it was the catalog that failed, which says nothing about the file.
 */
MUST_CHECK int journal_finish(struct journal *journal, int err, struct problem *problem);
/* Aborts the orphans of a key, so that no completion of theirs can land later. Waits. */
MUST_CHECK int orphans_fence(struct engine *engine, const char *key, struct problem *problem);
/* Frees the records. The catalog keeps them for the next run. */
void multiparts_free(struct uploads *uploads);
