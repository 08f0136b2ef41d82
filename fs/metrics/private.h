/* The state that the reports in this folder are made from. */
#pragma once

#include "fs/metrics/access_log.h"
#include "fs/metrics/http.h"
#include "fs/metrics/latency.h"
#include "fs/metrics/metrics.h"

/* No lock is needed: only the main thread sets these fields, and never while they are read. */
struct metrics {
	const struct options *options;
	struct metrics_sources sources; /* zero until metrics_start() */
	struct latency *latency;
	struct http_server *http;      /* NULL without --metrics */
	struct access_log *access_log; /* NULL without --access-log */
};

/* Writes the /metrics page. `context` is the struct metrics. */
void prometheus_print(void *context, FILE *out);
/* Returns how many lines the access log has dropped, or 0 if there is no log. */
uint64_t metrics_dropped_lines(const struct metrics *metrics);
/* JSON's null without --profile-lock, and NULL without memory. */
json_t *lock_profile_json(struct engine *engine);
