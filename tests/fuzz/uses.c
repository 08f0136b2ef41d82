/* A record of uses: any bytes are either refused, or survive being written again and merged. */
#include "cache/index/use_record.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Merging a set with itself, and keeping `limit` uses, drops none that is later than one kept. */
static void check_merge(const struct use_set *set, size_t limit)
{
	struct use_set merged = {0};
	uint32_t earliest = UINT32_MAX;
	int err = use_set_merge(&merged, set, MAX_USES);

	assert(!err && merged.count == set->count);
	err = use_set_merge(&merged, set, limit);
	assert(!err && merged.count == min_u64(set->count, limit));
	for (size_t i = 0; i < merged.count; i++) {
		assert(!i || merged.all[i].hash > merged.all[i - 1].hash);
		assert(merged.all[i].time == use_set_find(set, merged.all[i].hash));
		earliest = (uint32_t)min_u64(earliest, merged.all[i].time);
	}
	for (size_t i = 0; i < set->count; i++)
		assert(set->all[i].time <= earliest || use_set_find(&merged, set->all[i].hash));
	free(merged.all);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct use_set set;
	size_t encoded_size;

	if (use_record_decode((const char *)data, size, UINT32_MAX, &set))
		return 0;
	char *encoded = use_record_encode(&set, &encoded_size);

	assert(encoded && encoded_size == size && !memcmp(encoded, data, size));
	check_merge(&set, 1 + data[size - 1] % 8);
	free(encoded);
	free(set.all);
	return 0;
}
