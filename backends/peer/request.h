/*
 * A request between peers, and its signature. It is a GET of
 *
 *   /1/MEMBER/EXPIRES/OFFSET/LENGTH/WAIT/VERSION/KEY
 *
 * The numbers are decimal, with EXPIRES in seconds since 1970 and WAIT in milliseconds. VERSION and
 * KEY are in hexadecimal. A ping has no key and no length. The Authorization header is "Tierfs "
 * and the path's HMAC-SHA256. The answer has the hashes in a header, as little-endian words.
 */
#pragma once

#include "backends/peer/peer.h"
#include "util/hex.h"

#define REQUEST_PATH_SIZE (128 + HEX_SIZE(PEER_VERSION_MAX + PEER_KEY_MAX))
#define AUTHORIZATION_SIZE (sizeof("Tierfs ") + HEX_SIZE(32))
/* This is also how far two members' clocks may differ. */
#define REQUEST_LIFETIME (120 * SECOND)
#define HASHES_HEADER "Tierfs-Hashes"
#define HASHES_TEXT_SIZE HEX_SIZE(PEER_HASHES_MAX * sizeof(uint64_t))

struct peer_request {
	uint64_t member, expires;
	struct peer_range range; /* points to the strings below */
	char key[PEER_KEY_MAX + 1], version[PEER_VERSION_MAX + 1];
};

/* False if the range is beyond the limits of peer.h. `expires` is a clock_wall() time. */
MUST_CHECK bool peer_request_format(uint64_t member, const struct peer_range *range,
                                    int64_t expires, char out[REQUEST_PATH_SIZE]);
MUST_CHECK bool peer_request_parse(const char *path, struct peer_request *out);
/* Whether it has yet to expire, and was not made to last. */
bool peer_request_is_current(const struct peer_request *request, int64_t wall_time);

MUST_CHECK bool peer_request_sign(const char *path, const unsigned char secret[CLUSTER_SECRET_SIZE],
                                  char out[AUTHORIZATION_SIZE]);
bool peer_request_is_signed(const char *path, const char *authorization,
                            const unsigned char secret[CLUSTER_SECRET_SIZE]);

void peer_hashes_format(const uint64_t *hashes, size_t count, char out[HASHES_TEXT_SIZE]);
/* Takes the hashes from a line of an answer's head, if it is their header. False if malformed. */
MUST_CHECK bool peer_hashes_parse(const char *line, size_t length, uint64_t out[PEER_HASHES_MAX],
                                  size_t *count);
