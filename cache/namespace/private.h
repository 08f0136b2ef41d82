/* What only this module's files share. */
#pragma once

#include "cache/data/data.h"
#include "cache/namespace/close_to_open.h"
#include "cache/namespace/namespace.h"

/* How long a caller waits for an upload that makes no progress. */
#define REMOTE_FSYNC_TIMEOUT (60 * SECOND)

/* The handle is readable unless the caller says otherwise. */
MUST_CHECK int handle_new(struct engine *engine, const struct caller *caller, struct node *node,
                          bool writable, struct handle **out);
/* Frees the handle. Waits. */
void handle_close(struct handle *handle);
/* After removing a name: has a marker sent if only open files are left, which imply nothing yet. */
void dir_mark_if_only_open(struct engine *engine, struct node *dir);
/* Counts a use of the file for eviction, prefetching, expiry and reports. A write is served by
 * TIER_NONE. */
void node_used(struct engine *engine, struct node *node, uint32_t thread, enum tier served_by);

/* A name in a directory. place_resolve() finds `dir`, and `node`, which is NULL if it is free. */
struct place {
	uint64_t parent;
	const char *name;
	struct node *dir, *node;
};

/* Both nodes are as of its return. Waits. */
MUST_CHECK int place_resolve(struct engine *engine, struct place *place);
/* The same before adding the name, which brings the directory back if it has departed. Waits. */
MUST_CHECK int place_resolve_to_add(struct engine *engine, struct place *place);

/* Returns once the bucket has the held file's content, attributes and name. Waits. */
MUST_CHECK int await_upload(struct engine *engine, const struct caller *caller, struct node *node);

/* Before a change: -EROFS on a read-only mount, or why the catalog takes no changes. Waits. */
MUST_CHECK int check_changeable(struct engine *engine, const struct node *node);
/*
 * Commits a promised change to the node or its entries, which has been made in memory (H2). -EIO if
 * that fails: the change then holds, but may not outlast the daemon. The kernel takes an error to
 * mean that nothing has changed, so the caller invalidates the names that are gone. Waits.
 */
MUST_CHECK int commit_change(struct engine *engine, uint64_t ino);
/*
 * Whether the node is a `cache` file that needs the remote while that is failing, or has just
 * failed for this file. Its name then counts as absent, so that a client can write it again.
 */
bool node_is_hidden(const struct engine *engine, const struct node *node);

/* Sets the node's ctime after a change of its attributes, and has its row written. */
void attributes_changed(struct engine *engine, const struct caller *caller, struct node *node);

/* The inode number of a node of class `cache`, and 0 for any other, or for none. */
static inline uint64_t cached_ino(const struct node *node)
{
	return node && node->class == CLASS_CACHE ? node->row.ino : 0;
}

/* commit_change() after a name's removal. That of a `cached` node needs no catalog (C6). Waits. */
MUST_CHECK int commit_removal(struct engine *engine, uint64_t dir, uint64_t cached);
/* engine_readdir() while the catalog is offline. The caller holds the directory. Waits. */
MUST_CHECK int dir_list_offline(struct engine *engine, const struct node *dir, const char *after,
                                struct dir_entry *entries, size_t *count);
