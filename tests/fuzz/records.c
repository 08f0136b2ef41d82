/* The records of removals and renames: any text is either refused, or survives being written again.
 */
#include "cache/index/removal_record.h"
#include "cache/index/rename_record.h"

#include <assert.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_removal_key(const char *key)
{
	struct removal_record record;
	char again[KEY_SIZE];

	if (!removal_key_parse(key, &record))
		return;
	assert(record.time > 0 && record.prefix[0] && record.prefix[0] != '/');
	assert(removal_key_of(&record, again) && !strcmp(again, key));
}

static void check_rename_key(const char *key)
{
	char id[RENAME_ID_SIZE], again[KEY_SIZE];
	bool done;

	if (!rename_key_parse(key, id, &done))
		return;
	rename_key_of(id, done, again);
	assert(!strcmp(again, key));
}

static void check_rename(const char *text)
{
	struct rename_record record, again;
	char id[RENAME_ID_SIZE];

	rename_id_make(1, 1, id);
	if (rename_record_decode(id, text, &record))
		return;
	char *encoded = rename_record_encode(&record);

	assert(encoded && !rename_record_decode(id, encoded, &again));
	assert(!strcmp(record.from, again.from) && !strcmp(record.to, again.to));
	assert(record.time == again.time && record.listed_at == again.listed_at &&
	       record.skew == again.skew);
	assert(!prefixes_overlap(record.from, record.to));
	free(encoded);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size);

	assert(text);
	check_removal_key(text);
	check_rename_key(text);
	check_rename(text);
	free(text);
	return 0;
}
