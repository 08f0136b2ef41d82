/* What the files of index/ share. */
#pragma once

#include "cache/index/index.h"

/* How many directories may be gone through at once, each with its own window. */
#define STAT_RUNS 16

/* Callers who have had to wait for the attributes of one directory's entries, in order. */
struct stat_run {
	uint64_t dir;
	size_t window;              /* how many entries are asked about in advance */
	char last[NAME_MAX + 1];    /* the latest entry that was waited for */
	char horizon[NAME_MAX + 1]; /* a wait for a name up to this one continues the run */
};

/* Guarded by the engine's lock. */
struct index {
	struct feed *feed; /* NULL while it is not running */
	struct history *history;
	struct arrivals *arrivals;
	struct identity *identity;     /* NULL until identity_check() */
	struct list passes;            /* those under way */
	struct list deferrals;         /* see in_use.c */
	struct list uncovered;         /* see kinds.c */
	unsigned rechecks;             /* jobs that ask the remote about a change from the feed */
	bool settings_known, complete; /* see the diagram in index.h */
	int64_t removals_read_at;      /* by the remote's clock, with the index complete; or 0 */
	int last_error;                /* of the latest index_run() */

	struct list questions; /* jobs that ask for attributes */
	size_t question_count;
	struct stat_run stat_runs[STAT_RUNS];
	char listed_to[REMOTE_KEY_MAX + 1]; /* the latest key of the first pass over all keys */
};

/* Observations. */

/* Whether the node has no local change that an observation could undo (X1). */
bool follows_bucket(const struct node *node);
/* Removes the directory, and then each parent, while it is empty and only implied. */
void prune_implied_dirs(struct engine *engine, struct node *dir);
/* Removes a node without deleting anything in the bucket. */
void remove_locally(struct engine *engine, struct node *node);
/*
 * Returns 1 if this object, or its absence, differs from what is known and X1 lets it be applied;
 * otherwise 0 or an error. `holder` becomes NULL if the key has none. If the key is in doubt, a
 * difference has upload/ check it.
 */
MUST_CHECK int index_would_change(struct engine *engine, const char *key,
                                  const struct remote_object *object, struct node **holder);
/*
 * Finds or makes the directory at a path that the bucket shows as a marker or a prefix. -EEXIST if
 * a file with local changes is in the way.
 */
MUST_CHECK int index_imply_dir(struct engine *engine, const char *path, struct node **out);

/* Asks the remote for the extension that goes with a key of settings, and applies it. Waits. */
MUST_CHECK int extension_fetch(struct engine *engine, const struct caller *caller,
                               const char *settings_key);
/* The same, if `object`, which was seen at the extension's key, is not the known one. Waits. */
MUST_CHECK int extension_observe(struct engine *engine, const struct caller *caller,
                                 const char *settings_key, const struct remote_object *object);

/* Removes the directory, and then each parent, while it is empty and only implied. Waits. */
MUST_CHECK int index_prune(struct engine *engine, struct node *dir);

/* Files that have come from a peer. */

/* Whether a copy has the key's path, and only a HEAD can tell if the object is the same (N5). */
bool copy_needs_checksum(struct engine *engine, const char *key,
                         const struct remote_object *object);
/* An object has turned up at the copy's path. Returns false if the copy has made way for it. */
bool copy_outlasts(struct engine *engine, struct node *copy, const char *key,
                   const struct remote_object *object);

/* Names that change their kind. */

/*
 * The bucket has shown an object at the path of a node of another kind. Removes the node and
 * returns true if the object is to have the name now.
 */
bool node_gives_way(struct engine *engine, struct node *node, const struct remote_object *object);
/* Call before removing a node whose key is gone, as another kind may have waited for its name. */
void note_name_free(struct engine *engine, const struct node *node);
/* Asks the remote about those names. Waits. */
MUST_CHECK int fetch_uncovered(struct engine *engine, const struct caller *caller);
void uncovered_free(struct engine *engine);

/* Nodes that are in use (X7). If one of the defer functions is true, the change is made later. */

bool defer_if_open(struct engine *engine, const struct node *dir);
bool may_be_locked(const struct engine *engine, const struct node *node);
/* Only for a node that may be locked. Waits. */
bool defer_if_locked(struct engine *engine, struct node *node);
void deferrals_free(struct engine *engine);

/* Takes the attributes of an object that the node has just claimed, or notes that it lacks them. */
void attributes_note_new_object(struct engine *engine, struct node *node,
                                const struct remote_object *object);
/*
 * Looks for new attributes in an observation, if it is of the node's own version. Either may be
 * NULL. With a `seen_at` of 0 it is only a reason to ask.
 */
void attributes_note_same_object(struct engine *engine, struct node *node,
                                 const struct remote_object *object, int64_t seen_at);

/* Removed directories. */

/* Applies the record of a removal, if the key and its object, which may be NULL, are one. Waits. */
MUST_CHECK int removal_apply(struct engine *engine, const struct caller *caller, const char *key,
                             const struct remote_object *object);
/* 1 if the directory's settings, which are gone from the bucket, must go back; or 0. Waits. */
MUST_CHECK int settings_are_needed(struct engine *engine, const struct caller *caller,
                                   struct node *dir);

/* Listings. */

/* Runs a pass over the keys with this prefix. Waits. */
MUST_CHECK int run_pass(struct engine *engine, const struct caller *caller, const char *prefix,
                        struct problem *problem);
/*
 * A pass for a caller who relies on its result. It asks about a key that changes meanwhile, which
 * run_pass() leaves to the feed. It may be shallow, and with max_keys it sweeps only if one page
 * has shown all. Waits.
 */
MUST_CHECK int run_exact_pass(struct engine *engine, const struct caller *caller,
                              struct remote_listing listing);
/* Runs a pass over the settings of a directory and those below it, and one over its keys. Waits. */
MUST_CHECK int refresh_prefix(struct engine *engine, const struct caller *caller,
                              const char *prefix, struct problem *problem);
/* Applies what a listing shows, without a sweep. With max_keys, it reads only one page. Waits. */
MUST_CHECK int list_prefix(struct engine *engine, const struct caller *caller,
                           struct remote_listing listing);
/*
 * The caller, with a deadline for one request of a series. It counts from `answered_at`, or from
 * the start of the call if that is later. The engine's own work gets none.
 */
struct caller for_next_request(const struct engine *engine, const struct caller *caller,
                               int64_t answered_at);
/* Keeps every pass that is under way from taking this key for deleted (X4). */
void passes_note_key(struct engine *engine, const char *key);
/* Turns -EACCES into a warning, so that one unreadable key does not keep the rest from showing. */
MUST_CHECK int unless_denied(const char *key, int err);

/* Other mounts' renames (X6). */

MUST_CHECK int arrivals_create(struct engine *engine);
void arrivals_destroy(struct engine *engine);
/* Lists the records of renames, unless that has been done for the ticket. Waits. */
MUST_CHECK int arrivals_check(struct engine *engine, const struct caller *caller, uint64_t ticket);
/* The same, but only if a rename could be the reason why the key has an object. Waits. */
MUST_CHECK int arrivals_screen(struct engine *engine, const struct caller *caller, const char *key,
                               uint64_t ticket);
/* Whether the key is under the new name of a rename that is not done. */
bool arrivals_hide(const struct engine *engine, const char *key);
/* Whether some renamed directory is whole in the bucket, and has yet to be listed. */
bool arrivals_are_due(const struct engine *engine);
/* Returns once the directory, which the caller holds, is not in such a one. Waits. */
MUST_CHECK int arrivals_await(struct engine *engine, const struct caller *caller,
                              const struct node *dir);
/* Moves what the renaming mount has missed to the new name. Waits. */
MUST_CHECK int follow_rename(struct engine *engine, const struct rename_record *record);
/* One of the record's times, by this machine's clock. */
int64_t rename_time_here(const struct engine *engine, const struct rename_record *record,
                         int64_t time);
/* NULL if no directory has that path. */
struct node *dir_with_prefix(struct engine *engine, const char *prefix);

/* The remote's identity. */

/* Also takes the guard off the remote. No call to it may be under way. */
void identity_free(struct engine *engine);
/* Gives an identity object that is being found or made a moment to arrive. Waits. */
void identity_await_object(struct engine *engine, const struct caller *caller);
/* Whether the user has asked for the remote to be accepted, whichever one it is. Waits. */
bool identity_look_for_acceptance(struct engine *engine);
/* Whether such a request was found, and the remote has yet to be listed whole since. */
bool identity_is_accepting(const struct engine *engine);
/* Removes the request, after that listing. Waits. */
void identity_end_accepting(struct engine *engine);

/* What a remote's listing shows when it is compared with the catalog. */
struct evidence {
	bool any_known;     /* the catalog knows some version of some object */
	bool keep_at_stake; /* some `keep` file is in the bucket, or waits to go there */
	bool has_objects;   /* the remote is not empty */
	bool has_original;  /* it has a known object with the known date, so it is no copy */
	bool has_all;       /* it has every known object, if only as a copy */
};

/*
 * Lists the remote until it meets an original. With `own_uploads_only`, an upload by another node
 * counts as one only if its date is known exactly. Waits.
 */
MUST_CHECK int evidence_gather(struct engine *engine, struct remote_call *call,
                               bool own_uploads_only, struct evidence *out);
