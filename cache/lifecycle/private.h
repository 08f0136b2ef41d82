/* What only this module's files share. */
#pragma once

#include "cache/core/core.h"

/* startup.c */

/* Opens the tiers and the catalog, and takes up what the last run left. */
MUST_CHECK int open_tiers(struct engine *engine, const struct engine_config *config,
                          struct problem *problem);

/* recover.c */

/* Restores each file that was not stable, and clears the memory tier of all else. It fills in
 * the problem only where the error alone would not explain it. */
MUST_CHECK int recover_files(struct engine *engine, struct problem *problem);
