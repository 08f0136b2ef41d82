/* The stored format of the change feed. */
#include "cache/feed/entry.h"
#include "tests/support/support.h"

#define GOLDEN_LINES                                                                            \
	"{\"key\":\"a/\\\"é\\n\",\"size\":5,\"mtime\":1700000000000000000,\"etag\":\"abc-2\"," \
	"\"checksum\":\"ffffffffffffffff\",\"writer\":\"0000000000000007\"}\n"                  \
	"{\"key\":\"b\",\"deleted\":true}\n"
/* An entry as version 1 wrote it, which every later version must be able to read. */
#define GOLDEN "tierfs-feed 1 02d10a803615a19f\n" GOLDEN_LINES

static int decode_lines(const char *lines, struct feed_entry *entry)
{
	char *text = (char *)strf("%*s%s", (int)FEED_HEADER_SIZE, "", lines);
	size_t size = strlen(text);

	feed_entry_seal(text, size);
	return feed_entry_decode(text, size, entry);
}

Test(entry, version_1_is_read_and_written_as_ever)
{
	char text[FEED_HEADER_SIZE + 2 * FEED_LINE_MAX] = "";
	size_t size = FEED_HEADER_SIZE, length;
	struct feed_entry entry;

	assert_ok(feed_entry_decode(GOLDEN, strlen(GOLDEN), &entry));
	assert_equal(entry.count, 2);
	assert_text(entry.changes[0].key, "a/\"é\n");
	assert_equal(entry.changes[0].object->size, 5);
	assert_equal(entry.changes[0].object->tags.checksum, UINT64_MAX);
	assert_that(!entry.changes[1].object && !entry.lost);
	for (size_t i = 0; i < entry.count; i++) {
		assert_ok(feed_line_encode(&entry.changes[i], text + size, &length));
		size += length;
	}
	feed_entry_seal(text, size);
	assert_text(text, GOLDEN);
	feed_entry_free(&entry);
}

Test(entry, every_cut_and_every_flipped_bit_is_noticed)
{
	char text[] = GOLDEN;
	struct feed_entry entry;

	for (size_t at = 0; at < strlen(GOLDEN); at++) {
		assert_error(feed_entry_decode(text, at, &entry), EBADMSG);
		for (int bit = 1; bit < 256; bit *= 2) {
			text[at] ^= bit;
			assert_that(feed_entry_decode(text, strlen(GOLDEN), &entry) < 0);
			text[at] ^= bit;
		}
	}
}

Test(entry, additions_are_ignored_and_a_later_version_is_told_apart)
{
	struct feed_entry entry;

	assert_ok(
	        decode_lines("{\"new\":1}\n{\"key\":\"b\",\"deleted\":true,\"new\":[]}\n", &entry));
	assert_equal(entry.count, 1);
	feed_entry_free(&entry);
	assert_error(feed_entry_decode("tierfs-feed 2 x", 15, &entry), EPROTONOSUPPORT);
}

Test(entry, nonsense_with_a_good_checksum_is_refused_whole)
{
	const char *tags = "\"checksum\":\"0000000000000000\",\"writer\":\"0000000000000000\"";
	const char *lines[] = {
	        "[]\n",
	        "{\"key\":\"no newline\",\"deleted\":true}",
	        "{\"key\":\"\",\"deleted\":true}\n",
	        "{\"key\":7,\"deleted\":true}\n",
	        "{\"key\":\"a\\u0000b\",\"deleted\":true}\n",
	        "{\"key\":\"a\"}\n",
	        strf("{\"key\":\"%01025d\",\"deleted\":true}\n", 0),
	        strf("{\"key\":\"a\",\"size\":-1,\"mtime\":1,\"etag\":\"e\",%s}\n", tags),
	        strf("{\"key\":\"a\",\"size\":1,\"mtime\":1,\"etag\":\"e\\r\\nX: y\",%s}\n", tags),
	        strf("{\"key\":\"a\",\"size\":1,\"mtime\":1,\"etag\":\"%0200d\",%s}\n", 0, tags),
	};
	struct feed_entry entry;

	for (size_t i = 0; i < COUNT_OF(lines); i++)
		assert_that(decode_lines(strf("%s%s", GOLDEN_LINES, lines[i]), &entry) == -EBADMSG,
		            "%s", lines[i]);
}

Test(entry, the_longest_key_fits_a_line)
{
	char *key = memset(test_alloc(REMOTE_KEY_MAX + 1), '\1', REMOTE_KEY_MAX);
	struct remote_object object = {.size = INT64_MAX, .mtime = INT64_MAX};
	char line[FEED_LINE_MAX];
	size_t length;

	memset(object.etag, '\\', REMOTE_ETAG_SIZE - 1);
	assert_ok(feed_line_encode(&(struct feed_change){key, &object}, line, &length));
}

Test(entry, only_our_own_keys_are_names)
{
	struct feed_name name;

	assert_text(feed_key_of((struct feed_name){0xabc, 7}).text,
	            ".tierfs/feed/0000000000000abc-0000000000000007");
	assert_that(feed_name_of(".tierfs/feed/0000000000000abc-0000000000000007", &name));
	assert_that(name.microseconds == 0xabc && name.node == 7);
	assert_that(!feed_name_of(".tierfs/feed/0000000000000abc-0000000000000007.tmp", &name));
	assert_that(!feed_name_of(".tierfs/feed/0000000000000abc", &name));
	assert_that(!feed_name_of(".tierfs/feed/", &name));
}
