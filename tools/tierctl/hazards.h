/*
 * `tierctl doctor`'s checks for settings that can break a mount later, although it works now. Each
 * function appends at most one check to the list.
 */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

/* Warns if a kernel of that release mishandles writes through shared mappings. */
void hazards_check_mappings(json_t *checks, const char *release);
/* Reports, before a mount, how large a memory tier fits under the limit. See memory_margin(). */
void hazards_check_room(json_t *checks, uint64_t limit, unsigned transfers);
/* Warns if a running mount's limit does not cover the memory tier and the margin. */
void hazards_check_margin(json_t *checks, uint64_t limit, uint64_t needed);
/* Warns if a write to a folder with no tierfs on it would succeed. Adds nothing for a file. */
void hazards_check_bare_folder(json_t *checks, const char *folder);
/* The same for the folder under a running mount, from its status. */
void hazards_check_guard(json_t *checks, const json_t *status);
/* Warns if systemd-logind would delete the memory tier. logind's files are read under `root`. */
void hazards_check_logout(json_t *checks, const char *root, uid_t user, const char *memory_dir);
