/* Whether the remote that answers is the one that the disk folder's catalog describes. */
#pragma once

#include "cache/node/node.h"

/*
 * Refuses a start with the wrong remote, and guards every later call to it. Changes nothing in the
 * disk folder `dir`. Waits.
 */
MUST_CHECK int identity_check(struct engine *engine, const char *dir, struct problem *problem);
/* Notes the remote in the catalog, once the start has succeeded. Waits. */
MUST_CHECK int identity_record(struct engine *engine);
void identity_free(struct engine *engine);
/* Gives an identity object that is being found or made a moment to arrive. Waits. */
void identity_await_object(struct engine *engine, const struct caller *caller);

/* Whether the user has asked for the remote to be accepted, whichever one it is. Waits. */
bool identity_look_for_acceptance(struct engine *engine);
/* Whether such a request was found, and the remote has yet to be listed whole since. */
bool identity_is_accepting(const struct engine *engine);
/* Removes the request, after that listing. Waits. */
void identity_end_accepting(struct engine *engine);
