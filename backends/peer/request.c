#include "backends/peer/request.h"

#include "util/text.h"

#include <assert.h>
#include <endian.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PREFIX "/1/"

static bool is_within_limits(const struct peer_range *range)
{
	return range->length <= PEER_RANGE_MAX && range->offset <= INT64_MAX - range->length &&
	       strlen(range->key) <= PEER_KEY_MAX && strlen(range->version) <= PEER_VERSION_MAX &&
	       range->wait >= 0 && range->wait <= PEER_WAIT_MAX &&
	       (range->key[0] || !range->length);
}

bool peer_request_format(uint64_t member, const struct peer_range *range, int64_t expires,
                         char out[REQUEST_PATH_SIZE])
{
	char key[HEX_SIZE(PEER_KEY_MAX)], version[HEX_SIZE(PEER_VERSION_MAX)];

	return is_within_limits(range) &&
	       text_format(out, REQUEST_PATH_SIZE,
	                   PREFIX "%" PRIu64 "/%" PRId64 "/%" PRIu64 "/%" PRIu64 "/%" PRId64
	                          "/%s/%s",
	                   member, expires / SECOND, range->offset, range->length,
	                   range->wait / MILLISECOND,
	                   hex_encode(version, range->version, strlen(range->version)),
	                   hex_encode(key, range->key, strlen(range->key)));
}

/* These two read a field and the character that ends it, and move *path past both. */
static bool take_number(const char **path, uint64_t *out)
{
	size_t digits = strspn(*path, "0123456789");

	if (!digits || (*path)[digits] != '/')
		return false;
	errno = 0;
	*out = strtoull(*path, NULL, 10);
	*path += digits + 1;
	return !errno;
}

static bool take_text(const char **path, char end, char *out, size_t size)
{
	size_t digits = strcspn(*path, "/");

	if ((*path)[digits] != end || digits / 2 >= size || !hex_decode(out, *path, digits))
		return false;
	out[digits / 2] = '\0';
	*path += digits + 1;
	return strlen(out) == digits / 2;
}

bool peer_request_parse(const char *path, struct peer_request *out)
{
	uint64_t wait;

	if (!text_starts_with(path, PREFIX))
		return false;
	path += strlen(PREFIX);
	out->range = (struct peer_range){.key = out->key, .version = out->version};
	if (!take_number(&path, &out->member) || !take_number(&path, &out->expires) ||
	    !take_number(&path, &out->range.offset) || !take_number(&path, &out->range.length) ||
	    !take_number(&path, &wait) || wait > PEER_WAIT_MAX / MILLISECOND ||
	    !take_text(&path, '/', out->version, sizeof(out->version)) ||
	    !take_text(&path, '\0', out->key, sizeof(out->key)))
		return false;
	out->range.wait = (int64_t)wait * MILLISECOND;
	return is_within_limits(&out->range);
}

bool peer_request_is_current(const struct peer_request *request, int64_t wall_time)
{
	return request->expires >= (uint64_t)(wall_time / SECOND) &&
	       request->expires <= (uint64_t)((wall_time + 2 * REQUEST_LIFETIME) / SECOND);
}

bool peer_request_sign(const char *path, const unsigned char secret[CLUSTER_SECRET_SIZE],
                       char out[AUTHORIZATION_SIZE])
{
	unsigned char digest[SHA256_DIGEST_LENGTH];
	char hex[HEX_SIZE(sizeof(digest))];

	return HMAC(EVP_sha256(), secret, CLUSTER_SECRET_SIZE, (const unsigned char *)path,
	            strlen(path), digest, NULL) &&
	       text_format(out, AUTHORIZATION_SIZE, "Tierfs %s",
	                   hex_encode(hex, digest, sizeof(digest)));
}

bool peer_request_is_signed(const char *path, const char *authorization,
                            const unsigned char secret[CLUSTER_SECRET_SIZE])
{
	char expected[AUTHORIZATION_SIZE];

	return peer_request_sign(path, secret, expected) &&
	       strlen(authorization) == strlen(expected) &&
	       CRYPTO_memcmp(authorization, expected, strlen(expected)) == 0;
}

void peer_hashes_format(const uint64_t *hashes, size_t count, char out[HASHES_TEXT_SIZE])
{
	_Static_assert(BYTE_ORDER == LITTLE_ENDIAN, "hashes travel as little-endian words");
	assert(count <= PEER_HASHES_MAX);
	hex_encode(out, hashes, count * sizeof(*hashes));
}

bool peer_hashes_parse(const char *line, size_t length, uint64_t out[PEER_HASHES_MAX],
                       size_t *count)
{
	const size_t name = strlen(HASHES_HEADER ": "), word = 2 * sizeof(*out);

	if (length < name || strncasecmp(line, HASHES_HEADER ": ", name) != 0)
		return true;

	size_t digits = length - name;

	while (digits && (line[name + digits - 1] == '\r' || line[name + digits - 1] == '\n'))
		digits--;

	bool valid = digits % word == 0 && digits / word <= PEER_HASHES_MAX &&
	             hex_decode(out, line + name, digits);

	*count = valid ? digits / word : 0;
	return valid;
}
