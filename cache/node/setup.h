/* Starting, checking and freeing this module, for cache/lifecycle/. */
#pragma once

#include "cache/node/node.h"

/* A start calls these in this order. */

MUST_CHECK int nodes_create(struct engine *engine);
/* Reads --class and --set. */
MUST_CHECK int overrides_parse(struct engine *engine, const struct engine_config *config,
                               struct problem *problem);
/* Reads the facts and the totals from a catalog that has just been opened. */
void facts_load(struct engine *engine);
/* Loads the root, or makes it if the catalog is new. */
MUST_CHECK int root_load(struct engine *engine, const struct engine_config *config);
/* Commits what recovery has found. From then on, the memory tier is valid after a crash. Waits. */
MUST_CHECK int commit_recovery(struct engine *engine);
/* Queues a walk if the options have changed. It can also make the directories that --set names. */
MUST_CHECK int overrides_apply(struct engine *engine, bool make_dirs, struct problem *problem);

/* Checks the bookkeeping, given how many handles are open and how many pages are being saved. */
MUST_CHECK int nodes_check(const struct engine *engine, uint64_t handles, unsigned saves,
                           struct problem *problem);
/* Frees every node, and leaves the files and the catalog as they are. */
void nodes_destroy(struct engine *engine);
/* Call after commit_upgrade(). A walk then counts the files of format 1 in their accounts. */
void rules_note_upgrade(struct engine *engine);
