/* The directory settings that are in force for a node. */
#pragma once

#include "cache/node/node.h"

/* settings.c */

void node_settings(const struct node *node, struct settings *out);
/* After a directory's text or path has changed. */
MUST_CHECK int dir_load_settings(struct engine *engine, struct node *dir);
/* The node's descendants have a new path or new settings. */
void dir_needs_walk(struct engine *engine, struct node *dir);
/* Reviews the descendants of every such directory. Waits. */
MUST_CHECK int walk_changed_dirs(struct engine *engine, const struct caller *caller);
/* walk_changed_dirs(), if any directory has changed since the last call. Waits. */
MUST_CHECK int walk_changed_dirs_if_due(struct engine *engine);

/* overrides.c */

/* Reads --class and --set, before the root is loaded; and creates their directories, after. */
MUST_CHECK int overrides_parse(struct engine *engine, const struct engine_config *config,
                               struct problem *problem);
MUST_CHECK int overrides_apply(struct engine *engine, struct problem *problem);
/* Whether --class or --set was given. */
bool overrides_exist(const struct engine *engine);
