/*
 * A directory's extension: the settings that are not SETTINGS_BASIC, which have an object of their
 * own. A node answers for one key, so the extension goes with the directory's key of settings. It
 * is written before that key, read and deleted after it, and counts only while that key has an
 * object. The row keeps it in a reserved extended attribute, where older releases leave it alone.
 */
#pragma once

#include "cache/node/keys.h"

/* The stored text, valid until the row changes. NULL if the bucket is to have no such object. */
const char *extension_text(const struct node *dir);
/* Whether the stored text is that of this object, or with NULL, whether there is none. */
bool extension_matches(const struct node *dir, const struct remote_object *object);
/* Stores the text, or NULL for none. `object` is NULL for a text that has yet to be sent. */
MUST_CHECK int extension_store(struct engine *engine, struct node *dir, const char *text,
                               const struct remote_object *object);

/* The key of the extension that goes with `key`. False if there can be none. */
bool extension_key(const struct engine *engine, const char *key, char out[KEY_SIZE]);
/* The reverse. False if `key` is not that of an extension. */
bool extension_base_key(const char *key, char out[KEY_SIZE]);
