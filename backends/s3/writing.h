/* What the requests that write have in common: tags, Content-MD5, and the result. */
#pragma once

#include "backends/s3/request.h"

#define S3_MD5_SIZE 25
#define S3_HEX_SIZE 17

struct s3_tag_texts {
	char checksum[S3_HEX_SIZE], writer[S3_HEX_SIZE], copy_of[S3_HEX_SIZE];
	char attributes[4][REMOTE_ATTRIBUTE_SIZE];
};

/* Adds metadata that is a number, unless that is zero. `text` has to outlive the request. */
void s3_add_number(struct s3_request *request, const char *name, uint64_t number,
                   char text[S3_HEX_SIZE]);
/* `texts` has to outlive the request. */
void s3_add_tags(struct s3_request *request, const struct remote_tags *tags,
                 struct s3_tag_texts *texts);
/* `headers` is optional, and has to outlive the request. */
void s3_add_foreign_headers(struct s3_request *request, const struct foreign_headers *headers);
/* Adds the encryption and the storage class to a request that makes an object. */
void s3_add_storage(const struct s3 *s3, struct s3_request *request);
/* Computes the value of Content-MD5, which reads the whole body once. */
MUST_CHECK int s3_body_md5(const struct http_body *body, const struct cancel *cancel,
                           char out[S3_MD5_SIZE]);
/* Reads the ETag, and the time if it is there, from an XML reply with this root. */
MUST_CHECK int s3_read_result(const struct http_transfer *reply, const char *root,
                              struct remote_object *out);
