/* A peer's request and the head of its answer: refused, or within the limits and the same again. */
#include "backends/peer/request.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_path(const char *text)
{
	struct peer_request request, again;
	char path[REQUEST_PATH_SIZE];

	if (!peer_request_parse(text, &request))
		return;
	assert(request.range.length <= PEER_RANGE_MAX && request.range.offset <= INT64_MAX);
	assert(!peer_request_is_current(&request, 0) || request.expires < 1000);
	assert(peer_request_format(request.member, &request.range, 0, path));
	assert(peer_request_parse(path, &again) && again.member == request.member);
	assert(!strcmp(again.key, request.key) && !strcmp(again.version, request.version));
	assert(again.range.offset == request.range.offset &&
	       again.range.length == request.range.length &&
	       again.range.wait == request.range.wait);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const unsigned char secret[CLUSTER_SECRET_SIZE] = {1};
	char *text = strndup((const char *)data, size);
	uint64_t hashes[PEER_HASHES_MAX];
	size_t count = 0;

	assert(text && !peer_request_is_signed(text, text, secret));
	check_path(text);
	assert(peer_hashes_parse((const char *)data, size, hashes, &count) || !count);
	assert(count <= PEER_HASHES_MAX);
	free(text);
	return 0;
}
