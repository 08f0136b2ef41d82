/* Naming, encoding and decoding the records of renames. */
#include "cache/index/rename_record.h"

#include "cache/node/tree.h"
#include "util/text.h"

#include <inttypes.h>
#include <jansson.h>

#define HEX_DIGITS 16
#define DONE_SUFFIX ".done"

void rename_id_make(int64_t time, uint64_t node, char id[RENAME_ID_SIZE])
{
	text_format(id, RENAME_ID_SIZE, "%016" PRIx64 "-%016" PRIx64, (uint64_t)time, node);
}

uint64_t rename_id_node(const char *id)
{
	return strtoull(id + HEX_DIGITS + 1, NULL, 16);
}

void rename_key_of(const char *id, bool done, char key[KEY_SIZE])
{
	text_format(key, KEY_SIZE, RENAMES_PREFIX "%s%s", id, done ? DONE_SUFFIX : "");
}

static bool is_hex(const char *text)
{
	return strspn(text, "0123456789abcdef") == HEX_DIGITS;
}

bool rename_key_parse(const char *key, char id[RENAME_ID_SIZE], bool *done)
{
	if (!text_starts_with(key, RENAMES_PREFIX))
		return false;
	key += strlen(RENAMES_PREFIX);
	if (!is_hex(key) || key[HEX_DIGITS] != '-' || !is_hex(key + HEX_DIGITS + 1))
		return false;
	text_copy(id, RENAME_ID_SIZE, key);
	*done = !strcmp(key + RENAME_ID_SIZE - 1, DONE_SUFFIX);
	return *done || !key[RENAME_ID_SIZE - 1];
}

char *rename_record_encode(const struct rename_record *record)
{
	json_t *json = json_pack("{ss ss sI sI sI}", "from", record->from, "to", record->to, "time",
	                         (json_int_t)record->time, "listed_at",
	                         (json_int_t)record->listed_at, "skew", (json_int_t)record->skew);
	char *text = json ? json_dumps(json, JSON_COMPACT) : NULL;

	json_decref(json);
	return text;
}

static bool copy_prefix(char out[KEY_SIZE], const char *prefix)
{
	char path[KEY_SIZE];
	enum key_kind kind;

	return !key_parse(prefix, path, &kind) && kind == KEY_MARKER &&
	       text_copy(out, KEY_SIZE, prefix);
}

/* Sums of a few such times cannot overflow. */
static bool is_time(json_int_t time)
{
	return time > -INT64_MAX / 3 && time < INT64_MAX / 3;
}

int rename_record_decode(const char *id, const char *text, struct rename_record *out)
{
	json_t *json = json_loads(text, 0, NULL);
	json_int_t time = 0, listed_at = 0, skew = 0;
	const char *from, *to;
	bool valid = json &&
	             !json_unpack(json, "{ss ss sI sI sI}", "from", &from, "to", &to, "time", &time,
	                          "listed_at", &listed_at, "skew", &skew) &&
	             copy_prefix(out->from, from) && copy_prefix(out->to, to) &&
	             !prefixes_overlap(from, to) && is_time(time) && is_time(listed_at) &&
	             is_time(skew) && text_copy(out->id, sizeof(out->id), id);

	json_decref(json);
	out->time = time;
	out->listed_at = listed_at;
	out->skew = skew;
	return valid ? 0 : -EBADMSG;
}

bool dir_prefix(const struct node *dir, char prefix[KEY_SIZE])
{
	char path[KEY_SIZE];

	return !node_path(dir, path, sizeof(path)) && !key_for(path, KEY_MARKER, prefix);
}

bool key_is_under(const char *key, const char *prefix)
{
	return text_starts_with(
	        key + (text_starts_with(key, SETTINGS_PREFIX) ? strlen(SETTINGS_PREFIX) : 0),
	        prefix);
}

bool prefixes_overlap(const char *a, const char *b)
{
	return text_starts_with(a, b) || text_starts_with(b, a);
}
