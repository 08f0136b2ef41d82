/* The input is what a client sends on the control socket after its greeting. */
#include "fs/socket/request.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_invariants(const struct request *request)
{
	json_t *encoded = message_bytes(request->path), *shown = message_text(request->path);
	char decoded[PATH_MAX];
	int err = message_get_bytes(encoded, decoded, sizeof(decoded));

	assert(!err && strcmp(decoded, request->path) == 0 && shown);
	assert(request->command < COMMAND_COUNT && request->to <= TIER_REMOTE);
	assert(request->timeout <= INT64_MAX - clock_now());
	assert(request->command != COMMAND_gc || request->gc.older_than >= 0 ||
	       request->gc.max_size != UINT64_MAX);
	json_decref(encoded);
	json_decref(shown);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct request request;
	struct problem problem;
	json_t *message;
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) ||
	    send(ends[1], data, size, MSG_DONTWAIT) < 0)
		abort();
	close(ends[1]);

	struct message_reader reader = {.fd = ends[0]};

	while (message_receive(&reader, 0, &message) == 0) {
		if (request_parse(message, &request, &problem) == 0)
			check_invariants(&request);
		json_decref(message);
	}
	close(ends[0]);
	return 0;
}
