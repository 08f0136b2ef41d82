/*
 * Finding out that a drive has failed, and that it is back.
 *
 * An error or a slow request only makes a drive suspect. The verdict comes from a probe, which
 * reads and writes one block. Each drive has a thread for its probes, and for measuring its free
 * space.
 *
 *           the probe gives an error                    the probe, or a request, takes too long
 *   BROKEN <------------------------- SERVING ---------------------------------------------> FROZEN
 *     |                                ^   ^                                                   |
 *     '-------- a probe passes --------'   '---- a probe passes, and old requests have ended --'
 *
 * W5  For `cache` files and the status, only that thread and the queue's enter a drive.
 * W6  A read's error counts as damage only after a probe has passed since.
 * W7  A frozen drive may be in a snapshot. So work that cannot do without it waits for a while, and
 *     is refused only then.
 */
#pragma once

#include "cache/core/drives.h"

#define CATALOG_DRIVE 0

static inline bool drive_has_failed(const struct engine *engine, unsigned number)
{
	return engine->drives[number].failed;
}

/* Has the drive probed, and does not wait for that. */
void drive_suspect(struct engine *engine, struct disk_drive *drive);
/* For a caller who has had an error from the drive: whether it has failed (W6). Waits. */
bool drive_confirm_failure(struct engine *engine, unsigned number);
/* Whether a drive that serves is holding a request for so long that it may soon be given up. */
bool drives_are_slow(const struct engine *engine);
/* Returns once the probes that have been asked for have given their verdicts. Waits. */
void drives_await_verdicts(struct engine *engine);

/* Returns 0 once the drive serves, or else -EIO (W7). The caller may be NULL. Waits. */
MUST_CHECK int drive_await_return(struct engine *engine, const struct caller *caller,
                                  unsigned number);
/* Whether some drive is frozen, and W7 still has callers wait for it. */
bool drives_may_thaw(const struct engine *engine);
/* Whether a drive holds one of this process's threads, so that the process cannot end. */
bool drive_is_frozen(const struct engine *engine, const struct disk_drive *drive);

/* Has the drive's free space measured, after which drives_measure() is called. */
void drive_sample_space(struct engine *engine, struct disk_drive *drive);
/* Measures every drive that serves, and returns once the disk budget shows that. Waits. */
void drives_await_samples(struct engine *engine);

/* Probes the drives, unless that was just done. Returns when a report must stop waiting. Waits. */
int64_t drives_probe_for_report(struct engine *engine);
/* Why the drive has failed, and the fix. NULL if it has not. */
const char *drive_failure(const struct disk_drive *drive);
/* How long the drive has held a request, once that has made it suspect. Otherwise 0. */
int64_t drive_silent_for(const struct engine *engine, const struct disk_drive *drive);

/* SQLite's calls pass no queue, so whoever makes one says so. */
struct catalog_call {
	struct list link;
	int64_t began;
	bool reads;
};

void catalog_call_begin(struct engine *engine, struct catalog_call *call, bool reads);

static inline void catalog_call_end(struct catalog_call *call)
{
	list_remove(&call->link);
}

/* Has a start open a known drive, which stays failed unless a probe passes in time. Waits. */
MUST_CHECK int drive_open_in_time(struct engine *engine, struct disk_drive *drive);
/* Closes a drive that has failed, unless something still uses it. Returns whether it is. Waits. */
bool drive_try_close(struct engine *engine, struct disk_drive *drive);

/* The body of TIMER_HEALTH. Returns when to run next. */
int64_t health_run(struct engine *engine);
MUST_CHECK int health_create(struct engine *engine, const struct engine_config *config);
/* Ends the drives' threads, which takes for as long as one is frozen. Waits. */
void health_destroy(struct engine *engine);
