/*
 * Keeps the ticket valid across restarts, for clients of --socket. The ticket is the secret that a
 * client sends to prove that it can see the mount.
 */
#pragma once

#include "util/locate.h"

/*
 * Replaces `ticket` with the one that an earlier daemon of this mount saved since the machine
 * booted, or else saves it for the next daemon. The engine must have locked the disk folder.
 */
MUST_CHECK int ticket_load_or_save(const char *mountpoint, const char *disk_dir,
                                   char ticket[LOCATE_TICKET_LENGTH + 1]);
