/*
 * Keeping a removed file readable for a moment.
 *
 * The kernel resolves a name and opens the file in separate requests, and a rename or an unlink may
 * come between the two. It retries after one ESTALE, but passes a second on to the program. So a
 * removed file stays readable for a grace period, as if it were open, which is what the program
 * would have got had it been a moment quicker.
 *
 * That is right only for a caller who resolved the name before the removal. The kernel drops the
 * names that it removes itself. It cannot know that libtierfs has replaced one, so a file that the
 * library is likely to replace is one whose name the kernel is not allowed to cache.
 */
#pragma once

#include "cache/node/node.h"

/* How long a removed file stays readable, unless the kernel forgets it first. */
#define GRACE_PERIOD SECOND

/* Notes that libtierfs has given the file its name, and whether that replaced another file. */
void grace_note_put(struct node *node, bool replaces);
/* Notes that the kernel has looked the file up. Returns whether it must not cache the name. */
bool grace_note_lookup(struct node *node);
/* Begins the period of a node that a client is about to remove, if it needs one. */
void grace_begin(struct engine *engine, struct node *node, const struct caller *remover);
/* Ends the periods that are over by `now`. Returns when the next one is, or 0. */
int64_t grace_expire(struct engine *engine, int64_t now);
