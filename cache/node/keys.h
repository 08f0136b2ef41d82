/*
 * A node's object in the bucket. row.key is the key that the node answers for now, and key_of() is
 * the one where it belongs; after a rename they differ until the upload has caught up. keys.c has
 * the bucket's layout, and upload.h the rules for writing to a key.
 */
#pragma once

#include "cache/node/node.h"

#define RESERVED_NAME ".tierfs"
#define SETTINGS_PREFIX RESERVED_NAME "/settings/"
#define SYMLINK_SUFFIX ".tierfs-symlink"
#define REMOVALS_PREFIX RESERVED_NAME "/removed/"
#define KEY_SIZE (REMOTE_KEY_MAX + 1)
/* An upload waits this long after a change, which is enough for a temporary name to be renamed. */
#define UPLOAD_DELAY SECOND
/* How long the release of a file that has been closed may take to arrive. */
#define RELEASE_TIMEOUT SECOND

enum key_kind { KEY_FILE, KEY_SYMLINK, KEY_MARKER, KEY_SETTINGS };

/* Between paths and keys. */

/* The key where the node belongs. Fails if it is unlinked, or if its path cannot be a key. */
MUST_CHECK int key_of(const struct engine *engine, const struct node *node, char key[KEY_SIZE]);
MUST_CHECK int key_for(const char *path, enum key_kind kind, char key[KEY_SIZE]);
/* -EINVAL for a key that cannot be a path. */
MUST_CHECK int key_parse(const char *key, char path[KEY_SIZE], enum key_kind *kind);
/* Checks that a node of this mode may have the name. `below` is the longest path under it. */
MUST_CHECK int key_check_name(const struct engine *engine, const struct node *dir, const char *name,
                              mode_t mode, size_t below);
uint64_t key_hash(const char *key);

/* From keys to nodes. */

/* Finds the node at the key's path, or else the last one along it. -EINVAL for no path. Waits. */
MUST_CHECK int key_find_nearest(struct engine *engine, const char *key, struct node **out);
/* The same, as far as the catalog can be read. NULL if the key is not a path. Waits. */
struct node *key_nearest_node(struct engine *engine, const char *key);
/* The same among the nodes that are in memory. */
struct node *key_nearest_in_memory(struct engine *engine, const char *key);

/* What a node knows about its object. */

/* Takes over `key` and `etag`, which may be NULL, and forgets the rest about the old object. */
void node_set_key(struct engine *engine, struct node *node, char *key, char *etag);
/* Each node takes the other's key and object, and neither is synced any more. */
void node_swap_keys(struct engine *engine, struct node *a, struct node *b);
/* Notes which object is now at the node's key. */
MUST_CHECK int node_set_object(struct engine *engine, struct node *node,
                               const struct remote_object *object);
/* Records that the key holds no object. The node keeps the key, and any doubt about it. */
void node_clear_object(struct engine *engine, struct node *node);
/* Sets or clears ROW_MOVED, after the node's path or key has changed. */
void key_check_place(struct engine *engine, struct node *node);

/* Whether and when a node is uploaded. */

/* Whether the node is of a kind that belongs in the bucket, be it there yet or not. */
bool node_is_uploaded(const struct engine *engine, const struct node *node);
/* Whether it belongs in the bucket, and has yet to be sent. */
bool node_is_unsent(const struct engine *engine, const struct node *node);
/* Whether it is a `keep` node under order=safe. */
bool node_is_ordered(const struct node *node);
/* Whether it is a `keep` file or symlink in the queue, which others may have to wait for. */
bool node_is_pending(const struct node *node);
/* Whether close() has just returned for the file, so that its release may be on the way. */
bool node_is_closing(const struct engine *engine, const struct node *node);
/* Whether its next upload copies from its object, which is too large to download for that. */
bool node_is_patched(const struct node *node);
/* Whether the file needs pages of its object, and cannot follow the bucket to another one. */
bool is_tied_to_object(const struct node *node);
/* Queues a new upload because the bucket holds the wrong version. Every page must be local. */
void node_upload_again(struct engine *engine, struct node *node);
/* Puts the node's upload off by `delay`, or with 0, by UPLOAD_DELAY. */
void node_delay_upload(struct node *node, int64_t delay);
