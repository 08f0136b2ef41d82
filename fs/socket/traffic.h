/* The answers to `tierctl top` and `tierctl advise`, as JSON. Each gives NULL without memory. */
#pragma once

#include "cache/traffic.h"

#include <jansson.h>

json_t *directory_use_json(const struct directory_use *use, bool with_placement);
json_t *advice_json(const struct advice *advice, const struct engine_status *status);
