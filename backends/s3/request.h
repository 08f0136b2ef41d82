/* One S3 request: signed afresh for each of a few attempts, and its outcome put into words. */
#pragma once

#include "backends/s3/s3.h"

#define S3_OWN_HEADERS_MAX 6

/* How long to wait, which follows from what giving up would cost. */
enum s3_manner {
	S3_READ,  /* somebody is waiting, and another attempt is free */
	S3_LIST,  /* the same, but the server may have to think */
	S3_STEP,  /* of a multipart upload: harmless if it lands twice, or late */
	S3_WRITE, /* changes an object, so it is never sent again while it may yet be answered */
};

struct s3_request {
	enum remote_kind kind;
	enum s3_manner manner;
	const char *method;
	const char *key;     /* NULL for the bucket */
	struct buffer query; /* freed by s3_perform() */
	struct header headers[S3_OWN_HEADERS_MAX];
	size_t header_count;
	const struct http_body *body;
	/* Optional. Reads a 2xx reply that holds no error; -EBADMSG earns another attempt. */
	int (*accept)(struct s3_request *request, const struct http_transfer *reply);
	/* Optional. Makes one attempt in its own way, and returns the verdict. */
	int (*attempt)(struct s3_request *request);
	void *context;

	/* Set by s3_perform(). */
	struct s3 *s3;
	struct remote_call *call;
	struct keys keys;
	char region[S3_REGION_SIZE];
	int64_t signed_at;
	unsigned stalls;
	bool ask_first;
	bool unanswered; /* some attempt was sent whole and never answered */
	/* Of the last reply. */
	int status;
	bool has_request_id, is_xml;
	struct reply_error error;
};

/* The value has to outlive the request. */
void s3_add_header(struct s3_request *request, const char *name, const char *value);
/* Fails as remote.h says, or with -EOPNOTSUPP. Sets call->in_doubt, and never clears it. */
MUST_CHECK int s3_perform(struct s3 *s3, struct remote_call *call, struct s3_request *request);

/* For attempts of one's own: fills in and signs a transfer, which is to be released either way. */
MUST_CHECK int s3_prepare(struct s3_request *request, struct http_transfer *transfer);
/* Counts a transfer that is done. */
void s3_count(const struct s3_request *request, const struct http_transfer *transfer, int err);

/* What a transfer that is done means. Fills in status, error and the call's problem. */
MUST_CHECK int s3_verdict(struct s3_request *request, const struct http_transfer *transfer);
/* The verdict on an error code and an HTTP status alone. */
int s3_error_meaning(const char *code, int status);

/* For calls with no other way to try, to which "unsupported" is a plain refusal. */
static inline int refused_if_unsupported(int err)
{
	return err == -EOPNOTSUPP ? -EINVAL : err;
}
