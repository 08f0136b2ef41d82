/*
 * order=safe: which uploads and deletions have to wait, so that the bucket never shows a state that
 * would mislead a restart.
 *
 * Terms:
 *   pending    said of a `keep` file that is closed, and not yet at its key, from row.since on
 *   turn       when a file was last closed, fsynced or renamed, or a directory above it was
 *              renamed; for a tombstone, when its name was removed. row.used keeps it.
 *   abandoned  said of a pending file that is removed
 *   heir       a closed file that is renamed over a pending one, and is pending since that one was
 *
 * O1  A file is not sent while one of over twice its size, in its directory or below, has been
 *     pending since its turn or earlier. Nor is it for a second after that one is abandoned, since
 *     `rm -rf` may be about to remove it too.
 * O2  A deletion is not sent while any file has been pending since its turn or earlier. If such a
 *     file is abandoned without an heir, the deletion's turn moves to that moment.
 * O3  Every pending file is waited for, unless it cannot be sent from here (survey.c). There
 *     is no cycle: O1 points to ever larger files, and a key that an upload needs is given up out
 *     of turn.
 * O4  No run remembers what an earlier one abandoned, so no turn is earlier than the run's start.
 *
 * survey.h finds the files that a node has to wait for.
 */
#pragma once

#include "cache/node/keys.h"
#include "cache/upload/private.h"

MUST_CHECK int order_create(struct engine *engine);
void order_destroy(struct engine *engine);
/* Call before each scan. Waits. */
MUST_CHECK int order_start(struct engine *engine);
/* Drops the survey, since the scan starts again. */
void order_forget(struct engine *engine);
void order_node_changed(struct engine *engine, struct node *node);
/* Call when a version has been written to `key`. */
void order_note_sent(struct engine *engine, const struct frozen *sent, const char *key);
/* Call when an attempt has failed, and node->retry says why. */
void order_note_failure(struct engine *engine, const struct node *node);

/* When the node's present complete version became that. */
int64_t order_closed_at(const struct engine *engine, const struct node *node);
/* The turn of a linked node's version that was complete at `closed_at`. */
int64_t order_turn(const struct engine *engine, const struct node *node, int64_t closed_at);
/* The same for its present complete version, or for a tombstone's deletion. */
int64_t order_present_turn(const struct engine *engine, const struct node *node);
/* Whether the deletion has to wait for its turn at all. */
bool order_binds_deletion(struct engine *engine, const struct node *tombstone);
/* Whether a due node may be dispatched. Only the dispatcher calls this. Waits. */
bool order_admits(struct engine *engine, struct node *node);
/* Whether some node has been held back since the scan started. */
bool order_holds_any(const struct engine *engine);
/* Makes the deletion of a key that `node` has moved away from wait as it would for a removal. */
void order_pass_to_tombstone(struct engine *engine, const struct node *node,
                             struct node *tombstone);
