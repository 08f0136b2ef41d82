/*
 * A node's mode, owner and mtime, which travel in the tags of its object. A directory's object is
 * its settings or its marker. `cache` files carry none, and the root's are each mount's own.
 *
 * A listing shows no tags, so a node has to ask for them (index/attributes.c). Two flags say where
 * the row's values come from:
 *
 *   CHECKED            they are the node's own
 *   CHECKED, ASSUMED   the object states none, so they follow the directory and the options
 *   ASSUMED            nobody has asked yet
 *   neither            they were its own, in an earlier version of the object or of tierfs
 *
 * Three more flags say which of them were changed here, and have yet to be sent.
 *
 * T1  A node grants nothing on a guess. Until it is checked, it is private to the daemon's user,
 *     unless it has values of its own and its content is here, which an outage must not lock away.
 * T2  A field that is unsent beats the bucket's, and only such a field replaces the bucket's.
 * T3  The bucket never chooses a node's type, and never makes a file setuid or setgid.
 */
#pragma once

#include "cache/node/node.h"

/* Masks of fields are those of struct remote_attributes. */
#define ACCESS_FIELDS (REMOTE_MODE | REMOTE_OWNER)

/* Whether the node's attributes belong in the bucket. */
bool attributes_travel(const struct node *node);
/* Whether the node has to pass for private (T1). */
bool attributes_are_provisional(const struct node *node);

/* Changes made here. The caller reports the change of the row. */

/* For a node that a client has made in `dir`. */
void attributes_begin(struct node *node, const struct node *dir);
void attributes_mark_unsent(struct node *node, unsigned fields);
void attributes_mark_sent(struct node *node, unsigned fields);
unsigned attributes_unsent(const struct node *node);
/* Whether the node needs a write for the sake of its attributes. */
bool attributes_await_write(const struct engine *engine, const struct node *node);
/* The same, but for a directory's mtime, which others may go on changing while a caller waits. */
bool attributes_are_awaited(const struct engine *engine, const struct node *node);
/* What a write of the node is to state. Nothing is given if its attributes do not travel. */
struct remote_attributes attributes_to_state(const struct node *node);

/* Directories that other mounts would show as more open, if they had no object. */

bool dir_is_restricted(const struct node *dir);
/* Gets such a directory a marker, if it has no object. Any other node is left as it is. */
void dir_mark_if_restricted(struct engine *engine, struct node *node);

/* Taking attributes in. */

/* For a node that has just been linked because the bucket or an option names it. */
void attributes_assume(const struct engine *engine, struct node *node);
/* Gives the node the present defaults, if its attributes are assumed. */
void attributes_follow_defaults(struct engine *engine, struct node *node);
/* For the node of an object's new version. `before` is the row of the node that it replaces. */
void attributes_succeed(struct node *node, const struct row *before);
/* Returns the fields that attributes_adopt() would change. */
unsigned attributes_differ(const struct node *node, const struct remote_tags *tags);
/*
 * Takes in tags that may be out of date: their owner, and of their mode only what it forbids. The
 * caller reports the change of the row.
 */
void attributes_narrow(struct node *node, const struct remote_tags *tags);
/* Takes in all the tags that the node's object has, which makes the node checked. */
void attributes_adopt(struct engine *engine, struct node *node, const struct remote_tags *tags);
