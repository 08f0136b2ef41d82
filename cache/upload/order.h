/*
 * order=safe: which uploads and deletions have to wait, so that the bucket never shows a state that
 * would mislead a restart.
 *
 * Terms:
 *   pending    said of a `keep` file that is closed, and not yet at its key, from row.since on
 *   turn       the time at which a file was last closed, fsynced or renamed, or a directory above
 * it was renamed; or at which a tombstone's name was removed. row.used keeps it. abandoned  said of
 * a pending file that is removed survey     what is known of the pending files: the oldest, and the
 * largest under each directory
 *
 * O1  A file is not sent while one of over twice its size, in its directory or below, has been
 *     pending since its turn or earlier.
 * O2  A deletion is not sent while any file has been pending since its turn or earlier. If such a
 *     file is abandoned, the deletion's turn moves to that moment.
 * O3  Only what cannot be uploaded here is not waited for (holds_others()). O1 points to ever
 * larger files, and an upload that needs a key does not wait for a turn, so there is no cycle. O4
 * No run remembers what an earlier one abandoned, so no turn is earlier than the start.
 *
 * The survey reads the queue once for each scan, only as far as it has to, and hears of every
 * change meanwhile. It forgets nothing until the scan starts again, so it can only err towards
 * waiting.
 */
#pragma once

#include "cache/node/keys.h"

MUST_CHECK int order_create(struct engine *engine);
void order_destroy(struct engine *engine);
/* Call before each scan. Waits. */
MUST_CHECK int order_start(struct engine *engine);
/* Drops the survey, since the scan starts again. */
void order_forget(struct engine *engine);
void order_node_changed(struct engine *engine, struct node *node);

/* When the node's present complete version became that. */
int64_t order_closed_at(const struct engine *engine, const struct node *node);
/* The turn of a linked node's version that was complete at `closed_at`. */
int64_t order_turn(const struct engine *engine, const struct node *node, int64_t closed_at);
/* The same for its present complete version. */
int64_t order_present_turn(const struct engine *engine, const struct node *node);
/* Whether a due node may be dispatched. Only the dispatcher calls this. Waits. */
bool order_admits(struct engine *engine, struct node *node);
/* Whether some node has been held back since the scan started. */
bool order_holds_any(const struct engine *engine);
/* Makes the deletion of a key that `node` has moved away from wait as it would for a removal. */
void order_pass_to_tombstone(struct engine *engine, const struct node *node,
                             struct node *tombstone);
