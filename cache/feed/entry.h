/*
 * One object of the change feed. Its key is FEED_PREFIX, the time in microseconds by the remote's
 * clock, a dash and the writer's node, both as 16 hex digits. Its text, in version 1, is a header
 * and then lines of JSON:
 *
 *   tierfs-feed 1 <XXH3 of all that follows this line, 16 hex digits>
 *   {"key":"a","size":5,"mtime":<nanoseconds>,"etag":"...","checksum":"<hex>","writer":"<hex>"}
 *   {"key":"b","deleted":true}
 *   {"lost":true}
 *
 * The first may also have "attributes", as remote_attributes_format() gives them, and "keep":true
 * for an object that was written in that class. The last says that the writer had to drop changes.
 * Readers ignore fields and lines that they do not know, so adding some needs no new version.
 */
#pragma once

#include "cache/feed/feed.h"

#define FEED_REQUEST_TIMEOUT (10 * SECOND)
#define FEED_ENTRY_MAX (256 * KIB)
#define FEED_HEADER_SIZE (sizeof("tierfs-feed 1 0123456789abcdef\n") - 1)
#define FEED_LINE_MAX (8 * KIB) /* fits the longest key with every byte escaped */
#define FEED_LOST_LINE "{\"lost\":true}\n"

/* A poll lists from this long before the newest entry, so it finds one that landed that late. */
#define FEED_LOOKBACK (5 * SECOND)

/* An entry's key, parsed. Names sort in the same order as keys. */
struct feed_name {
	uint64_t microseconds, node;
};

struct feed_key {
	char text[sizeof(FEED_PREFIX) + 33];
};

/* An alias stands in for the node in a name (F6): the relay's tag, but for these bits of the node.
 */
#define FEED_ALIAS_BITS 24

static inline uint64_t feed_alias(uint64_t tag, uint64_t node)
{
	return tag << FEED_ALIAS_BITS | (node & ((1U << FEED_ALIAS_BITS) - 1));
}

struct feed_key feed_key_of(struct feed_name name);
/* False for a key that no mount wrote. */
bool feed_name_of(const char *key, struct feed_name *out);

/* Writes a line, with its newline. -EINVAL if readers would refuse the change. */
MUST_CHECK int feed_line_encode(const struct feed_change *change, char line[FEED_LINE_MAX],
                                size_t *length);
/* Writes the header into the first FEED_HEADER_SIZE bytes, which the lines follow. */
void feed_entry_seal(char *text, size_t size);

struct feed_entry {
	struct feed_change *changes;
	size_t count;
	bool lost; /* its writer had to drop changes (F4) */
};

/* Decodes all or nothing (F3): -EBADMSG if it is damaged, -EPROTONOSUPPORT for a later version. */
MUST_CHECK int feed_entry_decode(const char *text, size_t size, struct feed_entry *out);
void feed_entry_free(struct feed_entry *entry);
