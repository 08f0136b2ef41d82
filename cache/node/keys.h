/* The bucket's layout: which key a node belongs at. */
#pragma once

#include "cache/node/node.h"

#define RESERVED_NAME ".tierfs"
#define SETTINGS_PREFIX RESERVED_NAME "/settings/"
#define KEY_SIZE (REMOTE_KEY_MAX + 1)

enum key_kind { KEY_FILE, KEY_SYMLINK, KEY_MARKER, KEY_SETTINGS };

/* keys.c */

/* Where the node belongs in the bucket. */
MUST_CHECK int key_of(const struct engine *engine, const struct node *node, char key[KEY_SIZE]);
MUST_CHECK int key_for(const char *path, enum key_kind kind, char key[KEY_SIZE]);
/* -EINVAL for a key that cannot be a path. */
MUST_CHECK int key_parse(const char *key, char path[KEY_SIZE], enum key_kind *kind);
/* What is at the key's path, or as far along it as there is anything. NULL if it has no path. */
struct node *key_nearest_node(struct engine *engine, const char *key);
/* Whether a node of this type may have the name. `below` is the longest path under it. */
MUST_CHECK int key_check_name(const struct engine *engine, const struct node *dir, const char *name,
                              mode_t mode, size_t below);
/* Sets or clears ROW_MOVED. */
void key_check_place(struct engine *engine, struct node *node);
