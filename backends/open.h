/*
 * Opening a remote by its URL. This is the only place that knows every kind of remote.
 *
 * remote/ is the interface, and dir/ and s3/ implement it without knowing each other. memory/ and
 * disk/ are the local tiers, and include nothing else in backends/.
 */
#pragma once

#include "backends/remote/remote.h"

/* Checks the configuration and makes no request. remote_close() frees the result. */
MUST_CHECK int remote_open(const struct remote_config *config, struct remote **out,
                           struct problem *problem);
