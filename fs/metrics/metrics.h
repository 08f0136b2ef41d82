/*
 * Reports on a running daemon: request latencies, the access log, the Prometheus endpoint and
 * `tierctl status`. This module only reads the other parts, and never changes them.
 *
 *   metrics_open()   requests can be recorded; the HTTP server answers 503
 *   metrics_start()  reports can be made; the HTTP server answers 200
 *   metrics_stop()   the HTTP server is gone, so the mount may be stopped
 *   metrics_close()  the access log is flushed and closed
 */
#pragma once

#include "fs/fleet/fleet.h"
#include "fs/fuse/mount.h"
#include "fs/options/options.h"

#include <jansson.h>

struct metrics;

/* The parts to report on. They must stay valid until metrics_stop(). */
struct metrics_sources {
	const char *mountpoint, *disk_dir;
	int64_t started; /* the clock_now() of the mount */
	uint64_t restarts;
	int covered;               /* the folder under the mount, or -1 */
	struct remote *remote;     /* optional */
	const struct fleet *fleet; /* optional */
	struct engine *engine;
	struct mount *mount;
};

/*
 * Opens what --metrics and --access-log ask for. `options` must outlive the result. Unless
 * `strict`, one that cannot be opened is left out, with a warning.
 */
MUST_CHECK int metrics_open(const struct options *options, const struct descriptors *inherited,
                            bool strict, struct metrics **out, struct problem *problem);
/* Adds the descriptors that the next server needs. They stay this one's own. */
void metrics_keep(const struct metrics *metrics, struct descriptors *kept);
void metrics_start(struct metrics *metrics, const struct metrics_sources *sources);
void metrics_stop(struct metrics *metrics);
/* Call it after metrics_stop(), once no thread can be in metrics_record(). */
void metrics_close(struct metrics *metrics);

/* Records a finished request. `engine` supplies its path. Any thread may call it. */
void metrics_record(const struct metrics *metrics, struct engine *engine,
                    const struct mount_event *event);
/* Whether an event's `ino` and `name` are used. */
bool metrics_want_paths(const struct metrics *metrics);
/* Makes the access log reopen its file, for logrotate. */
void metrics_reopen_log(struct metrics *metrics);

/*
 * Returns the output of `tierctl status --json`, whose fields are only ever added to, or NULL if
 * memory runs out. The last error may name any file, so its text is included only if `privileged`.
 */
json_t *metrics_status_json(const struct metrics *metrics, bool privileged);
/* Logs the limits in force, and which fast paths are on or why they are not. */
void metrics_log_status(const struct metrics *metrics);
