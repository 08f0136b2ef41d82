/*
 * The survey: what is known of the pending files (order.h), namely the oldest of all, and the
 * largest under each directory. It spares each upload a search of the queue.
 *
 * It reads the queue once for each scan, only as far as it has to, and hears of every change
 * meanwhile. It forgets nothing until the scan starts again, so it can only err towards waiting.
 */
#pragma once

#include "cache/node/keys.h"
#include "cache/upload/private.h"

MUST_CHECK int survey_create(struct engine *engine);
void survey_destroy(struct engine *engine);
void survey_forget(struct engine *engine);
void survey_note_change(struct engine *engine, struct node *node);
/*
 * Whether no pending file has to go before the node, if this is its turn (O1, O2). Otherwise
 * turn.held_by names one, if that is known. Waits.
 */
bool survey_allows(struct engine *engine, struct node *node, int64_t turn);

/* The size of what the node is to send. */
uint64_t closed_size(const struct engine *engine, const struct node *node);
/* Since when the node is pending, or will have been once it joins the queue. */
int64_t pending_since(const struct engine *engine, const struct node *node);
/* Whether its latest attempt has failed with this lack of room, and was not among its first. */
bool keeps_failing_with(const struct node *node, int err);
