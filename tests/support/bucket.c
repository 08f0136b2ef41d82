#include "tests/support/bucket.h"

#include "tests/support/check.h"
#include "tests/support/process.h"
#include "tests/support/s3_server.h"
#include "tests/support/sample.h"
#include "util/text.h"

#include <ctype.h>
#include <curl/curl.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define UNSIGNED "UNSIGNED-PAYLOAD"
#define SIGNED_HEADERS "host;x-amz-content-sha256;x-amz-date"

struct exchange {
	int port;
	const char *method, *path, *query; /* encoded, with the query's pairs in order */
	const void *body;
	size_t body_size;
	char *reply; /* heap */
	size_t reply_size;
};

static const char *encoded(const char *text, bool keep_slashes)
{
	char *out = test_alloc(3 * strlen(text) + 1), *end = out;

	for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
		if (isalnum(*at) || strchr("-._~", *at) || (keep_slashes && *at == '/'))
			*end++ = (char)*at;
		else
			end += snprintf(end, 4, "%%%02X", *at);
	}
	return out;
}

static const char *decoded(const char *text)
{
	char *out = test_alloc(strlen(text) + 1), *end = out;

	for (; *text; text++) {
		if (text[0] == '%' && text[1] && text[2]) {
			*end++ = (char)strtol((char[]){text[1], text[2], 0}, NULL, 16);
			text += 2;
		} else {
			*end++ = (char)(*text == '+' ? ' ' : *text);
		}
	}
	return out;
}

static const char *hex(const unsigned char digest[SHA256_DIGEST_LENGTH])
{
	char *out = test_alloc(2 * SHA256_DIGEST_LENGTH + 1);

	for (size_t i = 0; i < SHA256_DIGEST_LENGTH; i++)
		text_format(out + 2 * i, 3, "%02x", digest[i]);
	return out;
}

/* By hand, since the signer of older libcurls is refused by every server. */
static const char *authorization(const struct exchange *exchange, const char *now)
{
	const char *scope = strf("%.8s/" TEST_REGION "/s3/aws4_request", now);
	const char *request =
	        strf("%s\n%s\n%s\nhost:127.0.0.1:%d\nx-amz-content-sha256:" UNSIGNED
	             "\nx-amz-date:%s\n\n" SIGNED_HEADERS "\n" UNSIGNED,
	             exchange->method, exchange->path, exchange->query, exchange->port, now);
	unsigned char key[128] = "AWS4" TEST_SECRET_KEY, digest[SHA256_DIGEST_LENGTH];
	size_t key_size = strlen((char *)key);

	SHA256((const unsigned char *)request, strlen(request), digest);
	const char *steps[] = {strf("%.8s", now), TEST_REGION, "s3", "aws4_request",
	                       strf("AWS4-HMAC-SHA256\n%s\n%s\n%s", now, scope, hex(digest))};

	for (size_t i = 0; i < COUNT_OF(steps); i++) {
		assert_that(HMAC(EVP_sha256(), key, (int)key_size, (const unsigned char *)steps[i],
		                 strlen(steps[i]), digest, NULL));
		key_size = sizeof(digest);
		memcpy(key, digest, key_size);
	}
	return strf("Authorization: AWS4-HMAC-SHA256 Credential=" TEST_ACCESS_KEY
	            "/%s, SignedHeaders=" SIGNED_HEADERS ", Signature=%s",
	            scope, hex(digest));
}

static struct curl_slist *signed_headers(const struct exchange *exchange)
{
	struct curl_slist *headers = NULL;
	time_t seconds = time(NULL);
	struct tm parts;
	char now[20];

	assert_that(strftime(now, sizeof(now), "%Y%m%dT%H%M%SZ", gmtime_r(&seconds, &parts)));
	const char *lines[] = {authorization(exchange, now), strf("x-amz-date: %s", now),
	                       strf("x-amz-content-sha256: %s", UNSIGNED),
	                       "Expect:", "Content-Type: application/octet-stream"};

	for (size_t i = 0; i < COUNT_OF(lines); i++) {
		headers = curl_slist_append(headers, lines[i]);
		assert_that(headers);
	}
	return headers;
}

/* The HTTP status, or 0 if there was no answer. */
static long perform(struct exchange *exchange)
{
	struct curl_slist *headers = signed_headers(exchange);
	FILE *sink = open_memstream(&exchange->reply, &exchange->reply_size);
	CURL *curl = curl_easy_init();
	long status = 0;

	assert_that(curl && sink);
	curl_easy_setopt(curl, CURLOPT_URL,
	                 strf("http://127.0.0.1:%d%s%s%s", exchange->port, exchange->path,
	                      exchange->query[0] ? "?" : "", exchange->query));
	curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, exchange->method);
	curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(strcmp(exchange->method, "HEAD") == 0));
	curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
	curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
	curl_easy_setopt(curl, CURLOPT_PROXY, "");
	curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
	curl_easy_setopt(curl, CURLOPT_TIMEOUT, 60L);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, sink);
	if (exchange->body) {
		curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE,
		                 (curl_off_t)exchange->body_size);
		curl_easy_setopt(curl, CURLOPT_POSTFIELDS, exchange->body);
	}
	if (curl_easy_perform(curl) == CURLE_OK)
		curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
	curl_easy_cleanup(curl);
	curl_slist_free_all(headers);
	assert_sys(fclose(sink));
	return status;
}

/* False if the key is absent. The caller frees the reply either way. */
static bool request(const struct test_bucket *bucket, const char *key, struct exchange *exchange)
{
	exchange->port = bucket->port;
	exchange->path = key ? strf("/%s/" TEST_PREFIX "/%s", bucket->name, encoded(key, true))
	                     : strf("/%s", bucket->name);
	exchange->query = exchange->query ? exchange->query : "";
	long status = perform(exchange);

	if (status == 404 && key && !exchange->body)
		return false;
	assert_that(status / 100 == 2, "%s %s gave %ld: %s", exchange->method, exchange->path,
	            status, exchange->reply);
	return true;
}

/* MinIO answers other requests a moment before it can store anything. */
static bool makes_buckets(int port)
{
	struct exchange exchange = {
	        .port = port, .method = "PUT", .path = "/first", .query = "", .body = ""};
	long status = perform(&exchange);

	free(exchange.reply);
	return status == 200 || status == 409;
}

struct test_bucket *test_bucket_create_on(const char *server)
{
	static unsigned count;
	struct test_bucket *bucket = test_alloc(sizeof(*bucket));
	struct exchange exchange = {.method = "PUT", .body = ""};

	bucket->server = server;
	bucket->port = s3_server_port(server, makes_buckets);
	bucket->endpoint = strf("http://127.0.0.1:%d", bucket->port);
	bucket->name = strf("test-%d-%x-%u", getpid(), (unsigned)(clock_now() / SECOND), count++);
	bucket->url = strf("s3://%s/" TEST_PREFIX, bucket->name);
	request(bucket, NULL, &exchange);
	free(exchange.reply);
	return bucket;
}

struct test_bucket *test_bucket_create(void)
{
	const char *server = getenv("TIERFS_TEST_S3"), *ci = getenv("CI");

	if (!server || !server[0])
		server = find_program("minio") ? "minio" : "moto";
	if (strcmp(server, "moto") == 0 && ci && strcmp(ci, "true") == 0)
		test_fail("CI=true allows no stand-in for an S3 server: put minio on PATH");
	return test_bucket_create_on(server);
}

void test_bucket_put(struct test_bucket *bucket, const char *key, const void *data, size_t size)
{
	struct exchange exchange = {.method = "PUT", .body = data ? data : "", .body_size = size};

	request(bucket, key, &exchange);
	free(exchange.reply);
}

void test_bucket_put_text(struct test_bucket *bucket, const char *key, const char *text)
{
	test_bucket_put(bucket, key, text, strlen(text));
}

void test_bucket_put_sample(struct test_bucket *bucket, const char *key, uint64_t seed, size_t size)
{
	char *data = malloc(size + 1);

	assert_that(data);
	sample_fill(seed, 0, data, size);
	test_bucket_put(bucket, key, data, size);
	free(data);
}

const char *test_bucket_get(struct test_bucket *bucket, const char *key, size_t *size)
{
	struct exchange exchange = {.method = "GET"};
	char *data = NULL;

	if (request(bucket, key, &exchange))
		data = memcpy(test_alloc(exchange.reply_size + 1), exchange.reply,
		              exchange.reply_size);
	if (size)
		*size = data ? exchange.reply_size : 0;
	free(exchange.reply);
	return data;
}

bool test_bucket_has(struct test_bucket *bucket, const char *key)
{
	struct exchange exchange = {.method = "HEAD"};
	bool found = request(bucket, key, &exchange);

	free(exchange.reply);
	return found;
}

bool test_bucket_has_bytes(struct test_bucket *bucket, const char *key, const void *bytes,
                           size_t size)
{
	struct exchange exchange = {.method = "GET"};
	bool same = request(bucket, key, &exchange) && exchange.reply_size == size &&
	            memcmp(exchange.reply, bytes, size) == 0;

	free(exchange.reply);
	return same;
}

bool test_bucket_has_sample(struct test_bucket *bucket, const char *key, uint64_t seed, size_t size)
{
	struct exchange exchange = {.method = "GET"};
	bool same = request(bucket, key, &exchange) && exchange.reply_size == size &&
	            sample_matches(seed, 0, exchange.reply, size);

	free(exchange.reply);
	return same;
}

void test_bucket_delete(struct test_bucket *bucket, const char *key)
{
	struct exchange exchange = {.method = "DELETE"};

	request(bucket, key, &exchange);
	free(exchange.reply);
}

/* The text of the next such element, moving *xml past it. Keys come percent-encoded. */
static const char *next_element(const char **xml, const char *opening)
{
	const char *found = strstr(*xml, opening);

	if (!found)
		return NULL;
	found += strlen(opening);
	*xml = found + strcspn(found, "<");
	return strf("%.*s", (int)(*xml - found), found);
}

static int compare_keys(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const char **test_bucket_list(struct test_bucket *bucket, const char *prefix)
{
	const char *query = strf("encoding-type=url&list-type=2&prefix=" TEST_PREFIX "%%2F%s",
	                         encoded(prefix, false));
	const char **keys = NULL, *token = NULL;
	size_t count = 0;

	do {
		struct exchange page = {.method = "GET", .query = query};
		const char **earlier = keys;

		if (token)
			page.query = strf("continuation-token=%s&%s", encoded(token, false), query);
		request(bucket, NULL, &page);
		keys = test_alloc((count + page.reply_size / strlen("<Key></Key>") + 1) *
		                  sizeof(*keys));
		if (earlier)
			memcpy(keys, earlier, count * sizeof(*keys));
		const char *xml = page.reply;

		for (const char *key; (key = next_element(&xml, "<Key>"));)
			keys[count++] = decoded(key) + strlen(TEST_PREFIX "/");
		xml = page.reply;
		token = strstr(xml, "<IsTruncated>true")
		                ? next_element(&xml, "<NextContinuationToken>")
		                : NULL;
		free(page.reply);
	} while (token);
	qsort(keys, count, sizeof(*keys), compare_keys);
	return keys;
}

const char *test_bucket_files(struct test_bucket *bucket)
{
	const char **keys = test_bucket_list(bucket, "");
	size_t room = 1;

	for (const char **key = keys; *key; key++)
		room += strlen(*key) + 1;
	char *names = test_alloc(room), *end = names;

	for (const char **key = keys; *key; key++)
		if (**key && !text_ends_with(*key, "/") && !text_starts_with(*key, ".tierfs/"))
			end = stpcpy(stpcpy(end, end == names ? "" : " "), *key);
	return names;
}

/* MinIO lists the uploads of all its buckets, and so those of the tests that run beside this one.
 */
static bool holds_upload(const struct test_bucket *bucket, const char *xml)
{
	const char *key = next_element(&(const char *){xml}, "<Key>");
	const char *id = next_element(&xml, "<UploadId>");

	assert_that(key && id);
	struct exchange parts = {.method = "GET", .query = strf("uploadId=%s", encoded(id, false))};
	bool held = text_starts_with(key, TEST_PREFIX "/") &&
	            request(bucket, key + strlen(TEST_PREFIX "/"), &parts);

	free(parts.reply);
	return held;
}

size_t test_bucket_unfinished_uploads(struct test_bucket *bucket)
{
	struct exchange exchange = {.method = "GET", .query = "uploads="};
	size_t count = 0;

	request(bucket, NULL, &exchange);
	for (const char *xml = exchange.reply; next_element(&xml, "<Upload>");)
		count += holds_upload(bucket, xml);
	free(exchange.reply);
	return count;
}
