/*
 * HTTP on libcurl's multi interface. A caller borrows a session, which is a multi handle with its
 * open connections, and drives it on its own thread. So TLS and copying spread over as many cores
 * as there are callers, and bytes reach their sink with no hand-over between threads.
 */
#pragma once

#include "backends/remote/meter.h"
#include "backends/s3/reply.h"
#include "backends/s3/sigv4.h"

#include <curl/curl.h>
#include <sys/types.h>

struct http_pool;

struct http_body {
	uint64_t size;
	/* Copies at least one byte. Returns how many, or -errno. */
	ssize_t (*read)(void *context, uint64_t offset, void *buffer, size_t length);
	void *context;
};

struct http_transfer {
	const char *method;
	struct buffer url;
	struct curl_slist *headers;
	const struct http_body *body; /* optional */
	bool direct;                  /* ignores the proxy variables */
	bool expect_continue;         /* Expect: 100-continue */
	size_t content_max;
	int64_t stall_timeout;  /* how long it may make next to no progress */
	int64_t answer_timeout; /* if set, how long it may be silent once the request is out */
	/*
	 * If these are set, a 2xx reply goes to them and not to `content`. Nonzero ends the
	 * transfer.
	 */
	int (*begin)(struct http_transfer *transfer);
	int (*receive)(struct http_transfer *transfer, const char *data, size_t length);
	struct remote_meter *meter; /* optional */

	bool done;
	int err;        /* 0 if a whole reply came, whatever its status */
	bool local_err; /* err came from a callback or the caller, not from the network */
	bool stalled;
	unsigned sends;    /* libcurl sends again by itself when a reused connection dies */
	unsigned complete; /* how many of those went out whole */
	uint64_t sent, received;
	int64_t started_at;
	struct reply_head head;
	struct buffer content;
	CURLcode result;
	char reason[CURL_ERROR_SIZE];

	/* Private. */
	CURL *easy;
	uint64_t body_at, unmarked;
	size_t burst;      /* the bytes that the present http_step() has received */
	int64_t marked_at; /* when the stall timer was last reset */
	bool broken;       /* a header could not be stored */
};

/* `ca_bundle` is NULL or empty for the system's certificates. */
MUST_CHECK int http_pool_new(const char *ca_bundle, struct http_pool **out);
void http_pool_free(struct http_pool *pool);

/* Returns an idle session or a new one, or NULL when out of memory. */
CURLM *http_session_get(struct http_pool *pool);
void http_session_put(struct http_pool *pool, CURLM *session);

/* A value with a line break makes the transfer fail with -EINVAL, unsent. */
void http_add_header(struct http_transfer *transfer, const char *name, const char *value);
/* Adds the request's headers, and its signature unless the access key is empty. */
MUST_CHECK int http_add_signed_headers(struct http_transfer *transfer,
                                       const struct sigv4_request *request);
/* A transfer that cannot start is done at once. */
void http_start(struct http_pool *pool, CURLM *session, struct http_transfer *transfer);
/* Advances the session's transfers, all of which are given. Waits up to CANCEL_POLL, unless one of
 * them ends. */
void http_step(CURLM *session, struct http_transfer *const *transfers, size_t count);
/* Ends a transfer with the caller's error, unless it is done already. */
void http_stop(CURLM *session, struct http_transfer *transfer, int err);
/* Runs one transfer from start to end on a pooled session, and returns its err. */
int http_run(struct http_pool *pool, struct http_transfer *transfer, const struct cancel *cancel);
/* Frees what a transfer holds. It must be done, or never have been started. */
void http_release(struct http_transfer *transfer);

/* The text has to outlive the body. */
struct http_body http_text_body(const struct buffer *text);
