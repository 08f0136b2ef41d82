/* What the bucket holds, taken in from listings and from the feed. */
#pragma once

#include "cache/node/node.h"

#define DEFAULT_REFRESH (60 * SECOND)

/* apply.c */

MUST_CHECK int index_create(struct engine *engine);
/* What was seen of this key before now may be out of date. */
void index_mark_changed(struct engine *engine, const char *key);
/* The directories above this key may have shown markers while it was being deleted. */
void index_note_deletion(struct engine *engine, const char *key);
/* Whether the key is such a marker, or a prefix, of a directory that was removed or moved here. */
bool index_is_stale_marker(struct engine *engine, const char *key, int64_t seen_at);
/* The key had this object, or none, at some time after `seen_at`. Waits. */
MUST_CHECK int index_apply(struct engine *engine, const struct caller *caller, const char *key,
                           const struct remote_object *object, int64_t seen_at);
/* Asks the remote about a key. Waits. */
MUST_CHECK int index_fetch(struct engine *engine, const struct caller *caller, const char *key);
/* The node's object turned out to be gone, or another version. Waits. */
void index_object_lost(struct engine *engine, struct node *node, int err);
void index_destroy(struct engine *engine);

/* feed_apply.c */

MUST_CHECK int index_start_feed(struct engine *engine);
/* Waits. */
void index_stop_feed(struct engine *engine);
/* Tells other nodes that the key now has this object, or none. */
void index_publish(struct engine *engine, const char *key, const struct remote_object *object);
/* Sends what has been published, if that can be done quickly. Waits. */
void index_flush_feed(struct engine *engine, const struct caller *caller);

/* listing.c */

int64_t index_run(struct engine *engine);
bool index_is_complete(const struct engine *engine);
/* Gives the stored directory settings a moment to arrive. Waits. */
void index_await_settings(struct engine *engine);
/* Before a directory's stored settings are added to. Waits. */
MUST_CHECK int index_ensure_settings(struct engine *engine, const struct caller *caller,
                                     struct node *dir);
/* Before a name is called absent, and before a directory's names are relied on. They wait. */
MUST_CHECK int index_ensure_name(struct engine *engine, const struct caller *caller,
                                 struct node *dir, const char *name);
MUST_CHECK int index_ensure_listed(struct engine *engine, const struct caller *caller,
                                   struct node *dir, bool deep);
MUST_CHECK int index_refresh(struct engine *engine, const struct caller *caller, struct node *node,
                             struct problem *problem);
