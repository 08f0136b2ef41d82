/*
 * The settings that are in force for a node. Each comes from the nearest directory above it that
 * gives one, where an override (--class or --set) beats the directory's stored text.
 *
 * A node's class, key and queue depend on the directories above it. So a directory that is renamed
 * or gets new settings is marked ROW_WALK, and a later walk brings its descendants up to date. The
 * mark is in the catalog, so a crash does not lose the walk.
 *
 * Settings from the bucket never weaken a file that only this node has. The directory is held in
 * its class until the walk has passed the hold on to such files, which keep it until they are
 * uploaded, or a class is set on this node.
 */
#pragma once

#include "cache/node/node.h"

/* Whether consistency=close-to-open is in force, which it is only for `keep`. */
bool node_is_close_to_open(const struct node *node);
/* Returns the ROW_HELD flag that overrules their class, or 0. */
uint32_t node_settings(const struct node *node, struct settings *out);
/* Call when settings from the bucket have replaced those that gave `before`. */
void dir_hold_class(struct engine *engine, struct node *dir, enum file_class before);
/* A visit of tree_walk(), with the engine as its context. Ends the node's hold. */
int node_release_class(void *engine, struct node *node);
/* Works dir->settings out again, after the directory's text or path has changed. */
MUST_CHECK int dir_load_settings(struct engine *engine, struct node *dir);
/* The settings that the options give the directory with this path, or NULL. */
const struct settings *override_for(const struct engine *engine, const char *path);
/* Whether --class or --set was given. */
bool overrides_exist(const struct engine *engine);

/* Marks a directory whose descendants have a new path or new settings. */
void dir_needs_walk(struct engine *engine, struct node *dir);
/* Whether the node, which may be NULL, or a directory above it is marked. */
bool walk_is_due_at(const struct node *node);
/* Brings the descendants of every marked directory up to date. Waits. */
MUST_CHECK int walk_changed_dirs(struct engine *engine, const struct caller *caller);
/* The same, if any directory has been marked since the last call. Waits. */
MUST_CHECK int walk_changed_dirs_if_due(struct engine *engine);
