/* Any bytes as a reply's headers and as each kind of body. What is accepted must be safe to use. */
#include "backends/s3/reply.h"

#include <assert.h>
#include <string.h>

static void check_etag(const char *etag)
{
	char again[REMOTE_ETAG_SIZE];

	assert(!strpbrk(etag, "\r\n\""));
	assert(!etag[0] || (reply_etag(etag, again) == 0 && strcmp(again, etag) == 0));
}

static void as_headers(const char *text, size_t size)
{
	struct reply_head head = {0};
	struct remote_object object;

	for (size_t at = 0, length; at < size; at += length) {
		const char *end = memchr(text + at, '\n', size - at);

		length = end ? (size_t)(end - text) + 1 - at : size - at;
		reply_head_line(&head, text + at, length);
	}
	assert(!head.region[0] || is_region_name(head.region));
	if (reply_object(&head, &object))
		return;
	check_etag(object.etag);
	assert(object.size <= INT64_MAX && object.mtime >= 0);
	assert(head.status != 206 || (head.first <= head.last && head.last < object.size));
}

static void as_page(const char *text, size_t size)
{
	struct reply_page page;
	int err = reply_page(text, size, &page);

	for (size_t i = 0; !err && i < reply_page_count(&page); i++) {
		const struct reply_entry *entry = reply_page_entry(&page, i);

		assert(entry->key_at + strlen(reply_page_key(&page, i)) < page.keys.length);
		assert(entry->object.size <= INT64_MAX && entry->object.mtime >= 0);
		check_etag(entry->object.etag);
	}
	reply_page_free(&page);
}

static void count_undeleted(void *context, const char *key, const char *code)
{
	assert(strlen(key) <= REMOTE_KEY_MAX + 1 && strlen(code) < S3_CODE_SIZE);
	++*(size_t *)context;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const char *text = (const char *)data;
	struct reply_error error;
	size_t undeleted = 0;

	as_headers(text, size);
	as_page(text, size);
	if (reply_error(text, size, &error))
		assert(!error.region[0] || is_region_name(error.region));
	if (reply_undeleted(text, size, count_undeleted, &undeleted) == 0)
		assert(undeleted <= size / strlen("<Error/>"));
	return 0;
}
