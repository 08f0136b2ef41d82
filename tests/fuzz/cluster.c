/* A cluster's URL, and whatever Valkey may send: it is refused, or comes out within its limits. */
#include "backends/cluster/formats.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_host(const struct endpoint *endpoint)
{
	assert(endpoint->port && !strpbrk(endpoint->host, "/@?#[]% \r\n"));
}

static void check_url(const char *text)
{
	struct valkey_url url, again;

	if (valkey_url_parse(text, &url, NULL))
		return;
	check_host(&url.endpoint);
	assert(!valkey_url_parse(url.shown, &again, NULL) && !again.password[0] && !again.user[0]);
	assert(!strcmp(again.shown, url.shown) && again.tls == url.tls);
}

static void check_value(const char *value, size_t length)
{
	struct cluster_holder holders[CLUSTER_HOLDERS];
	struct cluster_member member;
	size_t count = holders_parse(value, length, holders), at = 0;

	for (size_t i = 0; i < count; i++) {
		char again[HOLDER_MAX];
		size_t size = holder_format(again, holders[i].member, holders[i].record,
		                            holders[i].length);

		assert(holders[i].member && at + size <= length &&
		       !memcmp(again, value + at, size));
		at += size;
	}
	if (member_parse(value, length, &member))
		assert(!member.address[strspn(member.address, "0123456789abcdef.:[]")] &&
		       strncmp(member.address, "169.254.", 8) != 0 && !strchr(member.pin, ';'));
}

static void check_reply(const redisReply *reply)
{
	struct slot_range range;
	struct change change;

	if (slot_range_parse(reply, &range) || redirect_parse(reply, &range)) {
		assert(range.first <= range.last && range.last < SLOT_COUNT);
		check_host(&range.endpoint);
	}
	if (change_parse(reply, &change))
		assert(strlen(change.id) < CLUSTER_ID_SIZE && change.length <= CLUSTER_CHANGE_MAX &&
		       (change.data || !change.member));
	assert(!member_number_parse(reply) || reply->len == MEMBER_BYTES);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size);
	redisReader *reader = reply_reader_create();
	void *reply;

	assert(text && reader && redisReaderFeed(reader, (const char *)data, size) == REDIS_OK);
	check_url(text);
	check_value((const char *)data, size);
	while (redisReaderGetReply(reader, &reply) == REDIS_OK && reply) {
		check_reply(reply);
		freeReplyObject(reply);
	}
	redisReaderFree(reader);
	free(text);
	return 0;
}
