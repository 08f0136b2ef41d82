/* What only this module's files share. */
#pragma once

#include "cache/admin/maintenance.h"

/* What a command does with a file: see its attributes, read its bytes, or change where it is. */
enum access { ACCESS_LOOK, ACCESS_READ, ACCESS_CHANGE };

/* A walk over a tree on someone's behalf, with a report. A command embeds it in its own state. */
struct admin_walk {
	struct engine *engine;
	const struct caller *caller;
	struct report *report;
	struct node *top;
	enum access access; /* that each file needs */
	bool quiet;         /* an earlier pass has reported what is refused */
	int first_error;
	int64_t reported_at;
	int (*visit)(struct admin_walk *walk, struct node *node);
};

/* Locks the engine and holds the top. Whatever it returns goes to admin_walk_end(). Waits. */
MUST_CHECK int admin_walk_begin(struct admin_walk *walk, struct engine *engine,
                                const struct caller *caller, uint64_t ino, enum access access,
                                struct report *report);
/* Visits each regular file that the caller has access to, and reports the rest. Waits. */
MUST_CHECK int admin_walk_files(struct admin_walk *walk,
                                int (*visit)(struct admin_walk *walk, struct node *node));
/* Unlocks, and sums up what went wrong. */
MUST_CHECK int admin_walk_end(struct admin_walk *walk, int err);

/* Asks the bucket for the node's mode and owner, if they matter and are unknown. Waits. */
MUST_CHECK int admin_walk_learn_rights(const struct admin_walk *walk, struct node *node);
bool caller_may(const struct caller *caller, const struct node *node, enum access access);
bool caller_may_remove(const struct caller *caller, const struct node *node);
/* Fails, with a message, on a mount that has no remote. */
MUST_CHECK int admin_walk_need_remote(const struct admin_walk *walk);
/* Tells the caller something about a node. Waits. */
void admin_walk_report(const struct admin_walk *walk, const struct node *node, const char *what);
/* Counts and reports a node that failed. Fails only if the caller has given up. Waits. */
MUST_CHECK int admin_walk_fail(struct admin_walk *walk, const struct node *node, int err,
                               const char *what);
/* Counts a file that is done, and reports progress now and then. Waits. */
void admin_walk_advance(struct admin_walk *walk, uint64_t bytes);
/* Adds a file to the sums. */
void placement_add(struct placement *placement, const struct node *node);
/* A visit that only adds to the totals. */
int admin_walk_count(struct admin_walk *walk, struct node *node);

/* Whether gc and remote-size may delete the file's object. */
bool object_is_collectable(struct engine *engine, struct node *node);
/* Removes such a file. Its object is spared if it proves to have been written as `keep` (U8). */
void object_collect(struct engine *engine, const struct caller *caller, struct node *node);

/* Guarded by the engine's lock. */
struct maintenance {
	uint64_t first_id; /* no file with a later id is an orphan */
	uint64_t unswept;  /* a bit for each drive that may hold what no row names */
	int64_t expiry_due;
	uint64_t expiry_ttl; /* the shortest ttl that expiry_due was set for */
	bool warm_due;       /* some pinned file may not be in its tier */
	bool pinning;        /* one request pins files at a time, so that they all fit */
	struct list warm_requests;
	uint64_t pin_requests;    /* how many there have been */
	int64_t lease_refused_at; /* when another mount last had one that remote_size.c asked for */
};

/* Loads the pinned files if that is due, and what was asked for without waiting. Waits. */
void warm_in_background(struct engine *engine);
void warm_requests_free(struct engine *engine);
