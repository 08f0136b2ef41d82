/*
 * The sources of credentials. Each returns -ENOENT if it is not set up, so that the next is tried.
 * One that is set up and fails ends the search, because the next might give another identity.
 */
#pragma once

#include "backends/s3/credentials.h"

#define PROVIDER_REPLY_MAX (64 * KIB)

struct key_search {
	const struct s3_settings *settings;
	struct http_pool *pool;
	const struct cancel *cancel;
	int64_t now;             /* by the remote's clock */
	const char *last_source; /* NULL at the first search */
	struct problem *problem;
};

struct role {
	const char *arn;
	const char *session_name, *external_id, *duration; /* optional */
	struct choice endpoint;                            /* of STS; no value for AWS's */
};

/* Tries every source in order. Fails with -EACCES, or -EAGAIN if a source is unreachable. */
MUST_CHECK int keys_find(const struct key_search *search, struct keys *out);

MUST_CHECK int keys_from_process(const struct key_search *search, const char *command,
                                 struct keys *out);
MUST_CHECK int keys_from_role(const struct key_search *search, const struct role *role,
                              const struct keys *caller, struct keys *out);
MUST_CHECK int keys_from_web_identity(const struct key_search *search, const struct role *role,
                                      const char *token_file, struct keys *out);
MUST_CHECK int keys_from_container(const struct key_search *search, struct keys *out);
MUST_CHECK int keys_from_instance(const struct key_search *search, struct keys *out);

/* Checks and copies what a source gave. The token and the expiry may be NULL. */
struct key_texts {
	const char *access, *secret, *token, *expiry;
};

MUST_CHECK int keys_fill(const struct key_search *search, const char *source,
                         const struct key_texts *texts, struct keys *out);
MUST_CHECK int keys_from_json(const struct key_search *search, const char *source,
                              const struct buffer *json, struct keys *out);
