/*
 * The record of a directory's rename. A bucket has no rename, so the keys move one by one, and
 * these two objects tell other mounts when the new name is whole:
 *
 *   .tierfs/renames/TIME-NODE        written before any key under the new name: the rename is open
 *   .tierfs/renames/TIME-NODE.done   written after the last, and before any old key is deleted
 *
 * TIME and NODE are 16 hex digits each. Both objects hold the same JSON, with the members of the
 * struct below but `id`. Readers ignore members that they do not know.
 *
 * upload/renames.c writes records, and arrivals.c reads and deletes them.
 */
#pragma once

#include "cache/node/keys.h"

#define RENAMES_PREFIX RESERVED_NAME "/renames/"
#define RENAME_ID_SIZE 34
#define RENAME_RECORD_MAX (16 * KIB)
/* An open record is written again this often, which shows that its node is alive. */
#define RENAME_HEARTBEAT (20 * SECOND)

struct rename_record {
	char id[RENAME_ID_SIZE];
	char from[KEY_SIZE], to[KEY_SIZE]; /* paths, each with a slash at its end */
	int64_t time;                      /* of the rename, by its node's clock_wall() */
	int64_t listed_at; /* by that clock; the node moves every key that the bucket had then */
	int64_t skew;      /* from that clock to the remote's */
};

void rename_id_make(int64_t time, uint64_t node, char id[RENAME_ID_SIZE]);
uint64_t rename_id_node(const char *id);
void rename_key_of(const char *id, bool done, char key[KEY_SIZE]);
/* False for a key that is not a record's. */
bool rename_key_parse(const char *key, char id[RENAME_ID_SIZE], bool *done);

/* The caller frees the text. NULL without memory. */
char *rename_record_encode(const struct rename_record *record);
/* -EBADMSG if the text is not a record. */
MUST_CHECK int rename_record_decode(const char *id, const char *text, struct rename_record *out);

/* The directory's path with a slash at its end. False if it is unlinked, or that is too long. */
bool dir_prefix(const struct node *dir, char prefix[KEY_SIZE]);
/* Whether the key belongs to the directory with this prefix, or to something under it. */
bool key_is_under(const char *key, const char *prefix);
/* Whether one of two directories is the other, or under it. */
bool prefixes_overlap(const char *a, const char *b);
