/* Whatever a member says is either skipped, or gives a record that survives being encoded again. */
#include "cache/fleet/record.h"

#include <stdlib.h>
#include <string.h>

static void check_round_trip(const struct fleet_record *record, const char *path)
{
	unsigned char first[NOTICE_MAX], second[NOTICE_MAX];
	size_t length = notice_encode(record, path, first);
	const unsigned char *at = first;
	struct notice again;

	if (record->timestamp < 0 || strpbrk(record->etag, "\r\n\" ") ||
	    !notice_next(&at, first + length, INT64_MAX, &again) || at != first + length ||
	    notice_encode(&again.record, again.path, second) != length ||
	    memcmp(first, second, length) != 0)
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct notice notice;

	if (record_decode(data, size, INT64_MAX, &notice.record))
		check_round_trip(&notice.record, "a");
	for (const unsigned char *at = data; notice_next(&at, data + size, INT64_MAX, &notice);)
		check_round_trip(&notice.record, notice.path);
	return 0;
}
