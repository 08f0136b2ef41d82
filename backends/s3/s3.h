/*
 * The S3 remote, from the bottom up:
 *   http, sigv4, xml, reply             the protocol
 *   profiles, settings, credentials     the server's address, and the keys
 *   request, errors, writing            one request: its retries, and what a reply means
 *   get, put, multipart, strays,        the calls of remote.h
 *   remove, s3
 */
#pragma once

#include "backends/remote/ops.h"
#include "backends/s3/credentials.h"
#include "backends/s3/semaphore.h"

#define S3_PART_MIN (5 * MIB)
#define S3_PART_MAX ((uint64_t)5000000000) /* also the most for one PUT or copy */
#define S3_PARTS_MAX 10000
#define S3_UPLOAD_ID_SIZE 1024

extern const struct remote_ops s3_ops;

struct s3 {
	struct remote remote;
	struct s3_settings settings;
	uint64_t part_size, multipart_threshold;
	unsigned part_workers;
	struct http_pool *pool;
	struct credentials credentials;
	/*
	 * A part takes a slot of both, in this order. `parts` has one slot fewer, so that one large
	 * upload cannot block all other files.
	 */
	struct semaphore parts, uploads;

	pthread_mutex_t lock; /* guards all below */
	char region[S3_REGION_SIZE];
	int64_t signing_offset;  /* added to our clock, once the server has refused it */
	int64_t bucket_seen_at;  /* the last proof that the bucket exists */
	int64_t average_latency; /* of a GET's first byte; 0 until one is known */
	unsigned hedge_debt;
	bool no_batch_delete, no_conditional_delete;
	bool gives_request_ids; /* a 404 without one then comes from a proxy */
};

static inline struct s3 *s3_of(struct remote *remote)
{
	return CONTAINER_OF(remote, struct s3, remote);
}

MUST_CHECK int s3_head(struct s3 *s3, struct remote_call *call, const char *key,
                       struct remote_object *out);
/* Asks for what other tools have stored with an object. */
MUST_CHECK int s3_foreign_headers(struct s3 *s3, struct remote_call *call, const char *key,
                                  struct foreign_headers *out);
MUST_CHECK int s3_get(struct remote *remote, struct remote_call *call,
                      const struct remote_range *range, struct remote_object *out);
MUST_CHECK int s3_put(struct remote *remote, struct remote_call *call, const char *key,
                      const struct remote_source *source, const struct remote_journal *journal,
                      struct remote_object *out);
MUST_CHECK int s3_copy(struct remote *remote, struct remote_call *call, const char *from,
                       const struct remote_object *version, bool retagged, const char *to,
                       const struct remote_journal *journal, struct remote_object *out);
void s3_remove(struct remote *remote, struct remote_call *call, const char *const *keys,
               const char *const *etags, size_t count, int *results);
MUST_CHECK int s3_abort(struct remote *remote, struct remote_call *call, const char *key,
                        const char *upload_id);
MUST_CHECK int s3_abort_strays(struct remote *remote, struct remote_call *call,
                               const struct remote_strays *strays);
