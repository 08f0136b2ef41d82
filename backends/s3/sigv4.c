#include "backends/s3/sigv4.h"

#include "util/clock.h"
#include "util/text.h"

#include <assert.h>
#include <errno.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ALGORITHM "AWS4-HMAC-SHA256"
#define DAY_DIGITS 8

void sigv4_date(int64_t wall_time, char out[SIGV4_DATE_SIZE])
{
	time_t seconds = (time_t)(wall_time / SECOND);
	struct tm fields;

	if (!gmtime_r(&seconds, &fields) ||
	    !strftime(out, SIGV4_DATE_SIZE, "%Y%m%dT%H%M%SZ", &fields))
		text_copy(out, SIGV4_DATE_SIZE, "19700101T000000Z");
}

static void to_hex(const unsigned char digest[SHA256_DIGEST_LENGTH], char out[SIGV4_HASH_SIZE])
{
	for (size_t i = 0; i < SHA256_DIGEST_LENGTH; i++) {
		*out++ = "0123456789abcdef"[digest[i] >> 4];
		*out++ = "0123456789abcdef"[digest[i] & 15];
	}
	*out = '\0';
}

int sigv4_hash(const void *data, size_t length, char out[SIGV4_HASH_SIZE])
{
	unsigned char digest[SHA256_DIGEST_LENGTH];

	if (!SHA256(data, length, digest))
		return -ENOMEM;
	to_hex(digest, out);
	return 0;
}

static int by_name(const void *a, const void *b)
{
	return strcmp(((const struct header *)a)->name, ((const struct header *)b)->name);
}

/* Drops the spaces at both ends, and squeezes each run inside to one. */
static void add_squeezed(struct buffer *out, const char *value)
{
	value += strspn(value, " ");
	while (*value) {
		size_t word = strcspn(value, " ");

		buffer_add(out, value, word);
		value += word + strspn(value + word, " ");
		if (*value)
			buffer_add_text(out, " ");
	}
}

static int hash_request(const struct sigv4_request *request, struct buffer *names,
                        char out[SIGV4_HASH_SIZE])
{
	struct header sorted[SIGV4_HEADERS_MAX];
	struct buffer text = {0};

	assert(request->header_count <= SIGV4_HEADERS_MAX);
	memcpy(sorted, request->headers, request->header_count * sizeof(sorted[0]));
	qsort(sorted, request->header_count, sizeof(sorted[0]), by_name);
	buffer_format(&text, "%s\n%s\n%s\n", request->method, request->path, request->query);
	for (size_t i = 0; i < request->header_count; i++) {
		buffer_format(names, "%s%s", i ? ";" : "", sorted[i].name);
		buffer_format(&text, "%s:", sorted[i].name);
		add_squeezed(&text, sorted[i].value);
		buffer_add_text(&text, "\n");
	}
	buffer_format(&text, "\n%s\n%s", buffer_text(names), request->payload_hash);
	int err = text.failed || names->failed ? -ENOMEM : sigv4_hash(text.data, text.length, out);

	buffer_free(&text);
	return err;
}

/* Replaces the key by its HMAC of the text. */
static bool fold(struct buffer *key, const char *text)
{
	unsigned char digest[SHA256_DIGEST_LENGTH];

	if (key->failed || !HMAC(EVP_sha256(), key->data, (int)key->length,
	                         (const unsigned char *)text, strlen(text), digest, NULL))
		return false;
	explicit_bzero(key->data, key->length);
	buffer_clear(key);
	buffer_add(key, digest, sizeof(digest));
	return !key->failed;
}

static int sign(const struct sigv4_request *request, const char *day, const char *text,
                char out[SIGV4_HASH_SIZE])
{
	struct buffer key = {0};

	buffer_add_text(&key, "AWS4");
	buffer_add_text(&key, request->secret_key);
	bool done = fold(&key, day) && fold(&key, request->region) &&
	            fold(&key, request->service) && fold(&key, "aws4_request") && fold(&key, text);

	if (done)
		to_hex((const unsigned char *)key.data, out);
	buffer_free(&key);
	return done ? 0 : -ENOMEM;
}

int sigv4_authorization(const struct sigv4_request *request, struct buffer *out)
{
	char day[DAY_DIGITS + 1], scope[160], text[320];
	char hash[SIGV4_HASH_SIZE], signature[SIGV4_HASH_SIZE];
	struct buffer names = {0};
	int err = hash_request(request, &names, hash);

	text_copy(day, sizeof(day), request->date);
	text_format(scope, sizeof(scope), "%s/%s/%s/aws4_request", day, request->region,
	            request->service);
	if (!err) {
		text_format(text, sizeof(text), ALGORITHM "\n%s\n%s\n%s", request->date, scope,
		            hash);
		err = sign(request, day, text, signature);
	}
	if (!err)
		buffer_format(out, ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s",
		              request->access_key, scope, buffer_text(&names), signature);
	buffer_free(&names);
	return out->failed ? -ENOMEM : err;
}
