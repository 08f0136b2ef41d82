#include "cache/index/removal_record.h"

#include "util/text.h"

#include <inttypes.h>

#define HEX_DIGITS 16
#define NAME_LENGTH (2 * HEX_DIGITS + 2) /* of .TIME-NODE */

bool removal_key_of(const struct removal_record *record, char key[KEY_SIZE])
{
	return text_format(key, KEY_SIZE, REMOVALS_PREFIX "%s.%016" PRIx64 "-%016" PRIx64,
	                   record->prefix, (uint64_t)record->time, record->node);
}

bool removal_key_parse(const char *key, struct removal_record *out)
{
	char path[KEY_SIZE], again[KEY_SIZE];
	enum key_kind kind;

	if (!text_starts_with(key, REMOVALS_PREFIX) ||
	    strlen(key) < strlen(REMOVALS_PREFIX) + NAME_LENGTH)
		return false;
	const char *prefix = key + strlen(REMOVALS_PREFIX), *name = key + strlen(key) - NAME_LENGTH;

	out->time = strtoll(name + 1, NULL, 16);
	out->node = strtoull(name + NAME_LENGTH - HEX_DIGITS, NULL, 16);
	/* Writing the key again rules out every other spelling of the name. */
	return out->time > 0 &&
	       text_copy_part(out->prefix, KEY_SIZE, prefix, (size_t)(name - prefix)) &&
	       !key_parse(out->prefix, path, &kind) && kind == KEY_MARKER &&
	       removal_key_of(out, again) && !strcmp(again, key);
}
