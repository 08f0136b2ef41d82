/* What `tierctl doctor` asks of this machine. Each function appends to a list of checks. */
#pragma once

#include <jansson.h>

void machine_check_fuse(json_t *checks);
/* As far as can be told without a mount: passthrough, huge pages and io_uring. */
void machine_check_fast_paths(json_t *checks);
/* Permissions, kind of filesystem and free space. The folder need not exist yet. */
void machine_check_folder(json_t *checks, const char *folder);
