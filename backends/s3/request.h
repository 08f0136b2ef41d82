/* One S3 request, with its retries. Each attempt is signed again. */
#pragma once

#include "backends/s3/s3.h"

#define S3_OWN_HEADERS_MAX 48

/* The policy selects a request's timeouts, according to what giving up would cost. */
enum s3_policy {
	S3_READ,  /* short: somebody is waiting, and a retry is harmless */
	S3_LIST,  /* longer, because a listing can take the server a while */
	S3_STEP,  /* a step of a multipart upload: harmless if it lands twice, or late */
	S3_WRITE, /* changes an object, so it is never sent again while it may yet be answered */
};

struct s3_request {
	enum remote_kind kind;
	enum s3_policy policy;
	const char *method;
	const char *key;        /* NULL for the bucket */
	const char *permission; /* for a refusal's message, unless the kind implies it */
	struct buffer query;    /* freed by s3_perform() */
	struct header headers[S3_OWN_HEADERS_MAX];
	size_t header_count;
	bool stores; /* it makes an object, and says how that is to be stored */
	const struct http_body *body;
	/* Optional. Parses a 2xx reply that holds no error. -EBADMSG causes a retry. */
	int (*accept)(struct s3_request *request, const struct http_transfer *reply);
	/* Optional. Replaces the usual attempt, and returns what s3_interpret() would. */
	int (*attempt)(struct s3_request *request);
	void *context;

	/* Set by s3_perform(). */
	struct s3 *s3;
	struct remote_call *call;
	struct keys keys;
	char region[S3_REGION_SIZE];
	int64_t signed_at;
	unsigned stalls;
	bool expect_continue;
	bool unanswered;      /* some attempt was sent whole and never answered */
	bool may_have_landed; /* some attempt failed in a way that does not rule out its effect */
	/* These describe the last reply. */
	int status;
	bool has_request_id, is_xml;
	struct reply_error error;
};

/* The value has to outlive the request. */
void s3_add_header(struct s3_request *request, const char *name, const char *value);
/* Fails as remote.h says, or with -EOPNOTSUPP. Sets call->in_doubt, and never clears it. */
MUST_CHECK int s3_perform(struct s3 *s3, struct remote_call *call, struct s3_request *request);

/*
 * For an attempt() callback. Fills in and signs a transfer, which must be released even on failure.
 */
MUST_CHECK int s3_prepare(struct s3_request *request, struct http_transfer *transfer);
/* Counts a transfer that is done. */
void s3_count(const struct s3_request *request, const struct http_transfer *transfer, int err);

/* Turns a finished transfer into 0 or -errno. Fills in status, error and the call's problem. */
MUST_CHECK int s3_interpret(struct s3_request *request, const struct http_transfer *transfer);
/* Whether a policy or a KMS key has refused the request, as opposed to its credentials failing. */
bool s3_denies_only_request(const struct s3_request *request);
/* Maps an S3 error code and an HTTP status to -errno. */
int s3_errno_for(const char *code, int status);

/* Turns -EOPNOTSUPP into a plain refusal, for calls that have no fallback. */
static inline int refused_if_unsupported(int err)
{
	return err == -EOPNOTSUPP ? -EINVAL : err;
}
