/* What AWS demands or does, as far as a proxy in front of another server can show it. */
#include "backends/s3/writing.h"
#include "tests/backends/rig.h"

#include <openssl/evp.h>

#define CREATED \
	"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
#define ETAG "ETag: \"tag\"\r\n"

static void answer(struct rig *rig, const char *methods, const char *target, const char *headers,
                   const char *body)
{
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = methods, .target = target,
	             .status = 200, .headers = headers, .body = body);
}

/* The headers of the last request with this method and this in its target. */
static const char *headers_of(struct rig *rig, const char *method, const char *target)
{
	struct proxy_request request;
	const char *headers = NULL;

	for (size_t i = 0; proxy_logged(rig->proxy, i, &request); i++)
		if (!strcmp(request.method, method) && strstr(request.target, target))
			headers = request.headers;
	assert_that(headers, "there was no %s of %s", method, target);
	return headers;
}

Test(aws, every_new_object_gets_the_encryption_and_files_the_storage_class)
{
	struct rig *mock = rig_on_mock();

	mock->config.sse_kms_key = "alias/key";
	mock->config.storage_class = "standard_ia";
	struct rig *rig = rig_open(mock->config);

	answer(mock, "POST", "?uploads", NULL, CREATED);
	answer(mock, "POST", NULL, NULL,
	       "<CompleteMultipartUploadResult><ETag>tag</ETag></CompleteMultipartUploadResult>");
	answer(mock, "PUT", "/copy", NULL, "<CopyObjectResult><ETag>tag</ETag></CopyObjectResult>");
	answer(mock, NULL, NULL, ETAG, NULL);
	put_text(rig, "small", "");
	put_text(rig, ".tierfs/feed/entry", "text");
	put_sample(rig, "large", 1, PUTS_IN_PARTS);
	call_succeeds(rig,
	              remote_copy(rig->remote, &rig->call, "small", "tag", 0, "copy", NULL, NULL));
	const char *const requests[] = {
	        headers_of(mock, "PUT", "/entry"), headers_of(mock, "PUT", "/small"),
	        headers_of(mock, "PUT", "/copy"), headers_of(mock, "POST", "?uploads")};

	for (size_t i = 0; i < COUNT_OF(requests); i++) {
		assert_contains(requests[i], "x-amz-server-side-encryption: aws:kms\r\n");
		assert_contains(requests[i], "encryption-aws-kms-key-id: alias/key\r\n");
		assert_equal(strstr(requests[i], "x-amz-storage-class: STANDARD_IA") != NULL,
		             i > 0);
	}
	/* AWS refuses a part that has them. */
	assert_that(!strstr(headers_of(mock, "PUT", "partNumber"), "encryption"));
}

static int store_directly(struct rig *rig, const char *key, const char *const *headers)
{
	struct s3_request request = {
	        .kind = REMOTE_KIND_put, .policy = S3_WRITE, .method = "PUT", .key = key};
	const struct buffer bytes = {.data = sample_bytes(1, PUTS_IN_PARTS),
	                             .length = PUTS_IN_PARTS};
	const struct http_body body = http_text_body(&bytes);

	request.body = &body;
	for (; *headers; headers += 2)
		s3_add_header(&request, headers[0], headers[1]);
	return s3_perform(s3_of(rig->remote), &rig->call, &request);
}

Test(aws, a_copy_in_parts_keeps_what_other_tools_have_stored)
{
	struct rig *rig = rig_behind_proxy(test_bucket_create_on("minio"));
	const char *const names[] = {"a", "b", "c"};

	call_succeeds(rig, store_directly(rig, "a",
	                                  WORDS("content-type", "video/mp4", "x-amz-meta-origin",
	                                        "camera", "x-amz-tagging", "the%20team=a%2Bb")));
	/* The second copy can send only what the first has stored. */
	for (size_t i = 1; i < COUNT_OF(names); i++)
		call_succeeds(rig, remote_copy(rig->remote, &rig->call, names[i - 1], NULL,
		                               PUTS_IN_PARTS, names[i], NULL, NULL));
	const char *headers = headers_of(rig, "POST", "/c?uploads");

	assert_contains(headers, "content-type: video/mp4\r\n");
	assert_contains(headers, "x-amz-meta-origin: camera\r\n");
	assert_contains(headers, "x-amz-tagging: the%20team=a%2Bb\r\n");
}

static bool trips_breaker(const char *error, bool listing)
{
	struct rig *rig = rig_on_mock();

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 403, .body = error);
	for (int i = 0; i < 3; i++)
		assert_error(listing ? try_list(rig) : try_put_text(rig, "f", ""), EACCES);
	return remote_failing(rig->remote);
}

Test(aws, only_refused_credentials_or_listings_are_an_outage)
{
	assert_that(!trips_breaker(S3_ERROR("AccessDenied"), false));
	assert_that(trips_breaker(S3_ERROR("AccessDenied"), true));
	assert_that(trips_breaker(S3_ERROR("InvalidAccessKeyId"), false));
}

#if OPENSSL_VERSION_MAJOR >= 3
Test(aws, bodies_get_their_md5_in_fips_mode)
{
	const struct buffer nothing = {0};
	const struct http_body body = http_text_body(&nothing);
	char md5[S3_MD5_SIZE];

	assert_that(EVP_set_default_properties(NULL, "fips=yes"));
	assert_ok(s3_body_md5(&body, NULL, md5));
	assert_text(md5, "1B2M2Y8AsgTpgAmY7PhCfg==");
}
#endif
