/* What `tierctl status` shows. This is its --json output too, so fields are only ever added. */
#pragma once

#include "fs/daemon.h"
#include "util/message.h"

/* The last error may name any file, so only the `trusted` get its text. NULL without memory. */
json_t *status_json(const struct daemon *daemon, bool trusted);

/* Logs the limits in force, and which fast paths are on or why not. */
void status_log(const struct daemon *daemon);
