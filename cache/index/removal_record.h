/*
 * The record of a directory's removal: an empty object whose key says it all.
 *
 *   .tierfs/removed/PATH/.TIME-NODE
 *
 * TIME is in nanoseconds by the remote's clock, and NODE is the remover's id. Each has 16 hex
 * digits. Readers skip a key of any other form, so a later release can add some.
 */
#pragma once

#include "cache/node/keys.h"

struct removal_record {
	char prefix[KEY_SIZE]; /* the directory's path, with a slash at its end */
	int64_t time;
	uint64_t node;
};

/* False if the key would be too long. */
bool removal_key_of(const struct removal_record *record, char key[KEY_SIZE]);
/* False for a key that is not a record's. */
bool removal_key_parse(const char *key, struct removal_record *out);
