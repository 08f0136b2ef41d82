/* The names of nodes: linking and removing them, their paths, and the kernel's cache of them. */
#pragma once

#include "cache/node/node.h"

/* A node's path, for a message. */
struct display_path {
	char text[512];
};

/* Changing names. */

/* Gives an unlinked node a name that is free. Takes over `name`, which is on the heap. */
void node_link(struct engine *engine, struct node *node, struct node *dir, char *name);
/* Takes only the name away, for a caller that goes on to give the node another. */
void node_unlink(struct engine *engine, struct node *node);
/*
 * Unlinks the node for good. Its versions go, and its object is queued for deletion. With
 * `invalidate`, the kernel did not ask for the removal, and is told of it.
 */
void node_remove(struct engine *engine, struct node *node, bool invalidate);
/* Makes a node under a name that is free, with assumed attributes and the directory's class. */
MUST_CHECK int node_make_default(struct engine *engine, struct node *dir, const char *name,
                                 mode_t type, struct node **out);
/* Updates the directory's times after a client has added or removed an entry. */
void dir_changed(struct engine *engine, struct node *dir);

/* Paths. They have no leading slash, and the root's is empty. */

/* -ENOENT if the node is unlinked, and -ENAMETOOLONG if the path does not fit. */
MUST_CHECK int node_path(const struct node *node, char *out, size_t size);
size_t node_path_length(const struct node *node);
struct display_path node_display_path(const struct node *node);
/* Whether the node is `top` or one of its descendants. */
bool node_is_under(const struct node *node, const struct node *top);
/* The hash that a node with this name has in by_name. */
uint64_t name_hash(uint64_t parent, const char *name);

/* Telling the kernel, through the engine's watcher. Neither waits. */

/* The attributes that it has cached for the node are out of date. */
void node_invalidate(struct engine *engine, const struct node *node);
/* The name no longer leads where it did. */
void name_invalidate(struct engine *engine, uint64_t parent, const char *name);
