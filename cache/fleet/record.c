/* Encoding and checking records and the stream's messages. */
#include "cache/fleet/record.h"

#include "cache/engine.h"

#include <assert.h>
#include <string.h>

#define FORMAT 1
#define FIXED_SIZE 60
/* Dates are added to and subtracted from, so they stay well inside 64 bits. */
#define DATE_MAX (INT64_MAX / 2)

static_assert(FIXED_SIZE + REMOTE_ETAG_SIZE <= CLUSTER_RECORD_MAX, "a record must fit");

static void put(unsigned char **at, uint64_t value, size_t size)
{
	for (size_t i = 0; i < size; i++)
		*(*at)++ = (unsigned char)(value >> 8 * i);
}

static uint64_t take(const unsigned char **at, size_t size)
{
	uint64_t value = 0;

	for (size_t i = 0; i < size; i++)
		value |= (uint64_t) * (*at)++ << 8 * i;
	return value;
}

size_t record_encode(const struct fleet_record *record, unsigned char out[CLUSTER_RECORD_MAX])
{
	size_t etag_length = strlen(record->etag);
	unsigned char *at = out;

	put(&at, FORMAT, 1);
	put(&at, record->kind, 1);
	put(&at, record->flags, 1);
	put(&at, etag_length, 1);
	put(&at, record->mode, 2);
	put(&at, record->reach, 2);
	put(&at, record->uid, 4);
	put(&at, record->gid, 4);
	put(&at, record->ancestry, 4);
	put(&at, (uint64_t)record->timestamp, 8);
	put(&at, record->size, 8);
	put(&at, record->checksum, 8);
	put(&at, (uint64_t)record->mtime, 8);
	put(&at, (uint64_t)record->object_mtime, 8);
	memcpy(at, record->etag, etag_length);
	return FIXED_SIZE + etag_length;
}

/* An ETag goes into the headers of requests to the bucket. */
static bool is_etag(const unsigned char *text, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (text[i] <= ' ' || text[i] > '~' || text[i] == '"')
			return false;
	return length < REMOTE_ETAG_SIZE;
}

bool record_decode(const void *data, size_t length, int64_t latest, struct fleet_record *out)
{
	const unsigned char *at = data;

	*out = (struct fleet_record){0};
	if (length < FIXED_SIZE || take(&at, 1) != FORMAT)
		return false;
	out->kind = (uint8_t)take(&at, 1);
	out->flags = (uint8_t)take(&at, 1);
	size_t etag_length = take(&at, 1);

	out->mode = (uint16_t)(take(&at, 2) & (out->kind == RECORD_DIR ? ALLPERMS : ACCESSPERMS));
	out->reach = (uint16_t)take(&at, 2);
	out->uid = (uint32_t)take(&at, 4);
	out->gid = (uint32_t)take(&at, 4);
	out->ancestry = (uint32_t)take(&at, 4);
	out->timestamp = (int64_t)take(&at, 8);
	out->size = take(&at, 8);
	out->checksum = take(&at, 8);
	out->mtime = (int64_t)take(&at, 8);
	out->object_mtime = (int64_t)take(&at, 8);
	if (etag_length > length - FIXED_SIZE || !is_etag(at, etag_length))
		return false;
	memcpy(out->etag, at, etag_length);
	return out->kind >= RECORD_FILE && out->kind <= RECORD_TREE_REMOVAL &&
	       out->timestamp >= 0 && out->timestamp <= latest && out->object_mtime >= 0 &&
	       out->object_mtime <= DATE_MAX && out->size <= ENGINE_MAX_FILE_SIZE &&
	       out->uid != UINT32_MAX && out->gid != UINT32_MAX;
}

size_t notice_encode(const struct fleet_record *record, const char *path,
                     unsigned char out[NOTICE_MAX])
{
	size_t record_length = record_encode(record, out + 2), path_length = strlen(path);
	unsigned char *at = out;

	assert(path_length <= REMOTE_KEY_MAX);
	put(&at, record_length, 2);
	at += record_length;
	put(&at, path_length, 2);
	/* NOLINTNEXTLINE(bugprone-not-null-terminated-result): its length goes before it */
	memcpy(at, path, path_length);
	return 4 + record_length + path_length;
}

/* Finds a length and as many bytes. NULL if the message ends first. */
static const unsigned char *take_part(const unsigned char **at, const unsigned char *end,
                                      size_t *length)
{
	if (end - *at < 2)
		return NULL;
	*length = take(at, 2);
	if (*length > (size_t)(end - *at))
		return NULL;
	*at += *length;
	return *at - *length;
}

bool notice_next(const unsigned char **at, const unsigned char *end, int64_t latest,
                 struct notice *out)
{
	for (;;) {
		size_t record_length = 0, path_length = 0;
		const unsigned char *record = take_part(at, end, &record_length);
		const unsigned char *path = record ? take_part(at, end, &path_length) : NULL;

		if (!path)
			return false;
		if (!path_length || path_length > REMOTE_KEY_MAX || memchr(path, 0, path_length) ||
		    !record_decode(record, record_length, latest, &out->record))
			continue;
		memcpy(out->path, path, path_length);
		out->path[path_length] = '\0';
		return true;
	}
}

void feed_message_encode(uint64_t node, int64_t date, unsigned char out[FEED_MESSAGE_HEADER])
{
	put(&out, MESSAGE_FEED, 1);
	put(&out, node, 8);
	put(&out, (uint64_t)date, 8);
}

void feed_message_decode(const unsigned char header[FEED_MESSAGE_HEADER], uint64_t *node,
                         int64_t *date)
{
	header++;
	*node = take(&header, 8);
	*date = (int64_t)take(&header, 8);
}
