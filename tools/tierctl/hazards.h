/* doctor's checks of what can harm a mount that works for now. Each adds at most one check. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

/* Whether a kernel of that release mishandles writes through shared mappings. */
void hazards_check_mappings(json_t *checks, const char *release);
/* Before a mount: how large a memory tier fits under the limit. See memory_margin(). */
void hazards_check_room(json_t *checks, uint64_t limit, unsigned transfers);
/* For a running mount: whether its limit covers the memory tier and the margin. */
void hazards_check_margin(json_t *checks, uint64_t limit, uint64_t needed);
/* Whether systemd-logind would delete the memory tier. Its files are looked for under `root`. */
void hazards_check_logout(json_t *checks, const char *root, uid_t user, const char *memory_dir);
