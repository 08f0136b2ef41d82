/* Whether the remote that answers is the one that the disk folder's catalog describes. */
#pragma once

#include "cache/internal.h"

/* Refuses a start with the wrong remote. Changes nothing in the disk folder `dir`. Waits. */
MUST_CHECK int identity_check(struct engine *engine, const char *dir, struct problem *problem);
/* Notes the remote in the catalog, once the start has succeeded. Waits. */
MUST_CHECK int identity_record(struct engine *engine);
