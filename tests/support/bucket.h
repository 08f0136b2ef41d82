/*
 * A real S3 server on loopback, and a client for it that shares no code with the product's.
 * The first test to ask starts a server, and the program's other tests share it.
 */
#pragma once

#include "util/base.h"

/* In the form that Garage insists on. They are in the environment of every test. */
#define TEST_ACCESS_KEY "GK000000000000000000000001"
#define TEST_SECRET_KEY "5ec2e70000000000000000000000000000000000000000000000000000000001"
#define TEST_REGION "us-east-1"
#define TEST_PREFIX "kv"

struct test_bucket {
	const char *server; /* minio, garage, weed or moto */
	int port;
	const char *endpoint; /* http://127.0.0.1:PORT */
	const char *name;
	const char *url; /* s3://NAME/kv. The keys below are relative to that prefix */
};

/*
 * A new, empty bucket on the server that TIERFS_TEST_S3 names. Without that, on MinIO, or on moto
 * as a stand-in, which CI=true refuses.
 */
struct test_bucket *test_bucket_create(void);
/* On "minio", "garage", "weed" or "moto". Skips the test if that is not installed. */
struct test_bucket *test_bucket_create_on(const char *server);

void test_bucket_put(struct test_bucket *bucket, const char *key, const void *data, size_t size);
void test_bucket_put_text(struct test_bucket *bucket, const char *key, const char *text);
void test_bucket_put_sample(struct test_bucket *bucket, const char *key, uint64_t seed,
                            size_t size);
/* The object with a NUL after it, or NULL if there is none. `size` is optional. */
const char *test_bucket_get(struct test_bucket *bucket, const char *key, size_t *size);
bool test_bucket_has(struct test_bucket *bucket, const char *key);
bool test_bucket_has_bytes(struct test_bucket *bucket, const char *key, const void *bytes,
                           size_t size);
bool test_bucket_has_sample(struct test_bucket *bucket, const char *key, uint64_t seed,
                            size_t size);
void test_bucket_delete(struct test_bucket *bucket, const char *key);
/* Every key that starts with `prefix`, sorted, as a NULL-ended array. */
const char **test_bucket_list(struct test_bucket *bucket, const char *prefix);
/* The sorted keys with a space between them, without directory markers and .tierfs/. */
const char *test_bucket_files(struct test_bucket *bucket);
/* Multipart uploads that were begun and neither completed nor aborted. */
size_t test_bucket_unfinished_uploads(struct test_bucket *bucket);
