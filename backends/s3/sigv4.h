/* AWS Signature Version 4. The signer in the libcurl that distros ship is wrong for S3. */
#pragma once

#include "backends/s3/buffer.h"

#define SIGV4_HEADERS_MAX 56
#define SIGV4_HASH_SIZE 65
#define SIGV4_DATE_SIZE 17
#define SIGV4_UNSIGNED "UNSIGNED-PAYLOAD"

struct header {
	const char *name; /* lower case */
	const char *value;
};

struct sigv4_request {
	const char *method;
	const char *path, *query;     /* encoded and sorted, exactly as they are sent */
	const struct header *headers; /* all that are to be signed, in any order */
	size_t header_count;
	const char *payload_hash;
	const char *date; /* from sigv4_date(), and also the value of x-amz-date */
	const char *region, *service;
	const char *access_key, *secret_key;
};

void sigv4_date(int64_t wall_time, char out[SIGV4_DATE_SIZE]);
MUST_CHECK int sigv4_hash(const void *data, size_t length, char out[SIGV4_HASH_SIZE]);
/* Appends the value of the Authorization header. */
MUST_CHECK int sigv4_authorization(const struct sigv4_request *request, struct buffer *out);
