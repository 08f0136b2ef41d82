/*
 * What members say to each other. Nothing here needs the engine, and all input is checked.
 *
 * A record is these little-endian fields, and then the ETag if it names an object:
 *
 *   u8 format (1), u8 kind, u8 flags, u8 the ETag's length
 *   u16 mode, u16 reach, u32 uid, u32 gid, u32 ancestry
 *   u64 timestamp, u64 size, u64 checksum, u64 mtime, u64 the object's mtime
 *
 * A message on the stream begins with a byte. After MESSAGE_NOTICES come notices: a u16 length and
 * a record, then a u16 length and a path. After MESSAGE_FEED come the writer's node and the date,
 * as u64, and an entry of the feed (feed/entry.h). Readers skip what they do not know.
 */
#pragma once

#include "backends/cluster/cluster.h"
#include "backends/remote/remote.h"

enum record_kind {
	RECORD_FILE = 1,
	RECORD_DIR,
	RECORD_REMOVAL,      /* of the path */
	RECORD_TREE_REMOVAL, /* of all that is under it */
};

enum record_flag {
	RECORD_HELD = 1 << 0,    /* the member serves this version */
	RECORD_CACHE = 1 << 1,   /* it has the file in class `cache` */
	RECORD_ASSUMED = 1 << 2, /* the mode and the owner are only that member's defaults */
	RECORD_ORPHANS = 1 << 3, /* a removal that leaves the objects to those who know of them */
};

struct fleet_record {
	uint8_t kind, flags;
	uint16_t mode;
	/*
	 * `reach` is the part of a mode that the directories above leave usable, and `ancestry` a
	 * hash of their modes and owners. A reader whose directories differ applies `reach`.
	 */
	uint16_t reach;
	uint32_t uid, gid, ancestry;
	int64_t timestamp, mtime;
	uint64_t size, checksum;
	int64_t object_mtime;
	char etag[REMOTE_ETAG_SIZE]; /* empty unless the bucket has this version at the path */
};

/* Returns the length. */
size_t record_encode(const struct fleet_record *record, unsigned char out[CLUSTER_RECORD_MAX]);
/* False if it is malformed, of an unknown format, or has a timestamp after `latest`. */
bool record_decode(const void *data, size_t length, int64_t latest, struct fleet_record *out);

enum { MESSAGE_NOTICES = 'N', MESSAGE_FEED = 'F' };

#define FEED_MESSAGE_HEADER 17
#define NOTICE_MAX (4 + CLUSTER_RECORD_MAX + REMOTE_KEY_MAX)

struct notice {
	struct fleet_record record;
	char path[REMOTE_KEY_MAX + 1]; /* not empty, but not always a valid path */
};

/* Returns the length. */
size_t notice_encode(const struct fleet_record *record, const char *path,
                     unsigned char out[NOTICE_MAX]);
/* Reads the next notice that it can, and moves *at past it. False at the end. */
bool notice_next(const unsigned char **at, const unsigned char *end, int64_t latest,
                 struct notice *out);

void feed_message_encode(uint64_t node, int64_t date, unsigned char out[FEED_MESSAGE_HEADER]);
void feed_message_decode(const unsigned char header[FEED_MESSAGE_HEADER], uint64_t *node,
                         int64_t *date);
