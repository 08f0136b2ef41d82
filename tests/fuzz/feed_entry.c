/* Any text either fails to decode, or gives changes that survive being encoded again. */
#include "cache/feed/entry.h"

#include <stdlib.h>
#include <string.h>

static void require(bool condition)
{
	if (!condition)
		abort();
}

static void check_round_trip(const struct feed_change *change)
{
	char text[FEED_HEADER_SIZE + FEED_LINE_MAX];
	struct feed_entry again;
	size_t length;

	require(!feed_line_encode(change, text + FEED_HEADER_SIZE, &length));
	feed_entry_seal(text, FEED_HEADER_SIZE + length);
	require(!feed_entry_decode(text, FEED_HEADER_SIZE + length, &again) && again.count == 1);

	const struct remote_object *before = change->object, *after = again.changes[0].object;

	require(!strcmp(change->key, again.changes[0].key) && !before == !after);
	if (before) {
		require(before->size == after->size && !strcmp(before->etag, after->etag));
		require(before->tags.keep == after->tags.keep &&
		        before->has_all_tags == after->has_all_tags);
		require(before->tags.attributes.given == after->tags.attributes.given &&
		        !remote_attributes_differ(&before->tags.attributes,
		                                  &after->tags.attributes));
	}
	feed_entry_free(&again);
}

static void check_entry(const char *text, size_t size)
{
	struct feed_entry entry;

	if (feed_entry_decode(text, size, &entry))
		return;
	for (size_t i = 0; i < entry.count; i++)
		check_round_trip(&entry.changes[i]);
	feed_entry_free(&entry);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = calloc(FEED_HEADER_SIZE + size + 1, 1);
	struct feed_name name;

	require(text != NULL);
	check_entry((const char *)data, size);

	char *lines = memcpy(text + FEED_HEADER_SIZE, data, size);

	if (feed_name_of(lines, &name))
		require(!strcmp(feed_key_of(name).text, lines));
	/* No fuzzer guesses a checksum, so the input also gets a valid header. */
	feed_entry_seal(text, FEED_HEADER_SIZE + size);
	check_entry(text, FEED_HEADER_SIZE + size);
	free(text);
	return 0;
}
