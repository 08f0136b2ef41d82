/* Encoding and decoding the feed's entries, in the format that entry.h describes. */
#include "cache/feed/entry.h"

#include "util/text.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define MAGIC "tierfs-feed "
#define MAGIC_AND_VERSION MAGIC "1 "
#define HEX_DIGITS 16

struct hex {
	char text[HEX_DIGITS + 1];
};

static struct hex hex_of(uint64_t value)
{
	struct hex hex;

	text_format(hex.text, sizeof(hex.text), "%016" PRIx64, value);
	return hex;
}

/* Accepts exactly what hex_of() writes, followed by `end`. */
static bool parse_hex(const char *text, char end, uint64_t *value)
{
	if (strspn(text, "0123456789abcdef") != HEX_DIGITS || text[HEX_DIGITS] != end)
		return false;
	*value = strtoull(text, NULL, 16);
	return true;
}

struct feed_key feed_key_of(struct feed_name name)
{
	struct feed_key key;

	text_format(key.text, sizeof(key.text), FEED_PREFIX "%s-%s", hex_of(name.microseconds).text,
	            hex_of(name.node).text);
	return key;
}

bool feed_name_of(const char *key, struct feed_name *out)
{
	if (!text_starts_with(key, FEED_PREFIX))
		return false;
	key += strlen(FEED_PREFIX);
	return parse_hex(key, '-', &out->microseconds) &&
	       parse_hex(key + HEX_DIGITS + 1, '\0', &out->node);
}

static bool is_valid(const struct feed_change *change)
{
	size_t length = strlen(change->key);

	if (!length || length > REMOTE_KEY_MAX || !text_is_utf8(change->key, length))
		return false;
	if (!change->object)
		return true;
	/* An ETag is sent back in a header, between quotes. */
	for (const char *at = change->object->etag; *at; at++)
		if (*at < ' ' || *at > '~' || *at == '"')
			return false;
	return change->object->size <= INT64_MAX && change->object->mtime >= 0;
}

static json_t *change_to_json(const struct feed_change *change)
{
	const struct remote_object *object = change->object;

	if (!object)
		return json_pack("{ss sb}", "key", change->key, "deleted", 1);
	char attributes[4 * REMOTE_ATTRIBUTE_SIZE];

	remote_attributes_format(&object->tags.attributes, attributes);
	return json_pack("{ss sI sI ss ss ss ss*}", "key", change->key, "size",
	                 (json_int_t)object->size, "mtime", (json_int_t)object->mtime, "etag",
	                 object->etag, "checksum", hex_of(object->tags.checksum).text, "writer",
	                 hex_of(object->tags.writer).text, "attributes",
	                 object->has_all_tags ? attributes : NULL);
}

int feed_line_encode(const struct feed_change *change, char line[FEED_LINE_MAX], size_t *length)
{
	if (!is_valid(change))
		return -EINVAL;

	json_t *json = change_to_json(change);

	if (change->object && change->object->tags.keep &&
	    json_object_set_new(json, "keep", json_true())) {
		json_decref(json);
		return -ENOMEM;
	}
	size_t used = json ? json_dumpb(json, line, FEED_LINE_MAX, JSON_COMPACT) : 0;

	json_decref(json);
	if (!used || used >= FEED_LINE_MAX)
		return -ENOMEM;
	line[used] = '\n';
	*length = used + 1;
	return 0;
}

void feed_entry_seal(char *text, size_t size)
{
	uint64_t checksum = XXH3_64bits(text + FEED_HEADER_SIZE, size - FEED_HEADER_SIZE);

	text_format(text, FEED_HEADER_SIZE, MAGIC_AND_VERSION "%s", hex_of(checksum).text);
	text[FEED_HEADER_SIZE - 1] = '\n';
}

static int check_header(const char *text, size_t size)
{
	char header[FEED_HEADER_SIZE + 1] = "";
	uint64_t checksum;

	memcpy(header, text, min_u64(size, FEED_HEADER_SIZE));
	if (!text_starts_with(header, MAGIC))
		return -EBADMSG;
	if (strtoul(header + strlen(MAGIC), NULL, 10) > 1)
		return -EPROTONOSUPPORT;
	if (!text_starts_with(header, MAGIC_AND_VERSION) ||
	    !parse_hex(header + strlen(MAGIC_AND_VERSION), '\n', &checksum) ||
	    checksum != XXH3_64bits(text + FEED_HEADER_SIZE, size - FEED_HEADER_SIZE))
		return -EBADMSG;
	return 0;
}

static bool object_from_json(json_t *json, struct remote_object *object)
{
	const char *etag, *checksum, *writer;
	const char *attributes = json_string_value(json_object_get(json, "attributes"));
	json_int_t size, mtime;

	if (json_unpack(json, "{sI sI ss ss ss}", "size", &size, "mtime", &mtime, "etag", &etag,
	                "checksum", &checksum, "writer", &writer))
		return false;
	object->tags.keep = json_is_true(json_object_get(json, "keep"));
	object->size = size;
	object->mtime = mtime;
	object->has_all_tags = attributes;
	if (attributes)
		remote_attributes_parse(&object->tags.attributes, attributes);
	return text_copy(object->etag, sizeof(object->etag), etag) &&
	       parse_hex(checksum, '\0', &object->tags.checksum) &&
	       parse_hex(writer, '\0', &object->tags.writer);
}

/*
 * Appends a copy of the change; the entry's array is large enough. The key and the object share one
 * allocation, which starts at the key.
 */
static int append_copy(struct feed_entry *entry, const struct feed_change *change)
{
	size_t key_size = strlen(change->key) + 1;
	size_t object_at = round_up(key_size, _Alignof(struct remote_object));
	char *copy = malloc(object_at + (change->object ? sizeof(*change->object) : 0));

	if (!copy)
		return -ENOMEM;
	entry->changes[entry->count++] = (struct feed_change){
	        .key = memcpy(copy, change->key, key_size),
	        .object = change->object ? memcpy(copy + object_at, change->object,
	                                          sizeof(*change->object))
	                                 : NULL,
	};
	return 0;
}

static int decode_line(struct feed_entry *entry, json_t *json)
{
	const json_t *key = json_object_get(json, "key");
	struct feed_change change = {.key = json_string_value(key)};
	struct remote_object object = {0};

	if (!json_is_object(json))
		return -EBADMSG;
	entry->lost |= json_is_true(json_object_get(json, "lost"));
	if (!key)
		return 0;
	if (!json_is_true(json_object_get(json, "deleted"))) {
		if (!object_from_json(json, &object))
			return -EBADMSG;
		change.object = &object;
	}
	return change.key && is_valid(&change) ? append_copy(entry, &change) : -EBADMSG;
}

static int decode_lines(struct feed_entry *entry, const char *line, const char *end)
{
	int err = 0;

	while (!err && line < end) {
		const char *newline = memchr(line, '\n', min_u64(end - line, FEED_LINE_MAX));

		if (!newline)
			return -EBADMSG;

		json_t *json = json_loadb(line, newline - line, JSON_REJECT_DUPLICATES, NULL);

		err = decode_line(entry, json);
		json_decref(json);
		line = newline + 1;
	}
	return err;
}

int feed_entry_decode(const char *text, size_t size, struct feed_entry *out)
{
	const size_t shortest_change = strlen("{\"key\":\"a\",\"deleted\":true}");
	int err = size > FEED_ENTRY_MAX ? -EBADMSG : check_header(text, size);

	*out = (struct feed_entry){0};
	if (err)
		return err;
	out->changes = calloc(size / shortest_change, sizeof(*out->changes));
	if (!out->changes)
		return -ENOMEM;
	err = decode_lines(out, text + FEED_HEADER_SIZE, text + size);
	if (err)
		feed_entry_free(out);
	return err;
}

void feed_entry_free(struct feed_entry *entry)
{
	for (size_t i = 0; i < entry->count; i++)
		free((char *)entry->changes[i].key);
	free(entry->changes);
	*entry = (struct feed_entry){0};
}
