/* The ticket that clients of --socket hold, kept so that it is still good after a restart. */
#pragma once

#include "util/locate.h"

/*
 * Replaces `ticket` with the one that an earlier daemon of this mount saved since the machine
 * booted, or else saves it for the next daemon. Call it while the engine holds the disk folder.
 */
MUST_CHECK int ticket_keep(const char *mountpoint, const char *disk_dir,
                           char ticket[LOCATE_TICKET_LENGTH + 1]);
