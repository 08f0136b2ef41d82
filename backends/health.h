/* The checks of a remote for `tierctl doctor`. The daemon or tierctl itself runs them. */
#pragma once

#include "backends/remote/remote.h"

#include <jansson.h>

enum verdict { VERDICT_OK, VERDICT_WARNING, VERDICT_FAILED, VERDICT_SKIPPED };

/* Appends {"name", "verdict", "detail"}. Unless the verdict is ok, the detail ends with the fix. */
void health_add(json_t *checks, const char *name, enum verdict verdict, const char *format, ...)
        PRINTF_LIKE(4);

/* Checks proxies, credentials, the clock, and a round trip of a small object under .tierfs/. */
void health_check_remote(json_t *checks, struct remote *remote, bool read_only,
                         const struct cancel *cancel);
