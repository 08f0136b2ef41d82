/*
 * The S3 remote, from the bottom up:
 *   http, sigv4, xml, reply             the wire
 *   profiles, settings, credentials     whom to ask, and as whom
 *   request, verdict, writing           one request: attempts, and what a reply means
 *   get, put, multipart, remove, s3     the calls
 */
#pragma once

#include "backends/remote/ops.h"
#include "backends/s3/credentials.h"
#include "backends/s3/gate.h"

#define S3_PART_MIN (5 * MIB)
#define S3_PART_MAX ((uint64_t)5000000000) /* also the most for one PUT or copy */
#define S3_PARTS_MAX 10000

extern const struct remote_ops s3_ops;

struct s3 {
	struct remote remote;
	struct s3_settings settings;
	uint64_t part_size, multipart_threshold;
	unsigned part_workers;
	struct http_pool *pool;
	struct credentials credentials;
	/* A part enters both, in this order. `parts` is narrower, to leave room for whole files. */
	struct gate parts, uploads;

	pthread_mutex_t lock; /* guards all below */
	char region[S3_REGION_SIZE];
	int64_t signing_offset; /* added to our clock, once the server has refused it */
	int64_t bucket_seen_at; /* the last proof that the bucket exists */
	int64_t usual_latency;  /* of a GET's first byte; 0 until one is known */
	unsigned hedge_debt;
	bool no_batch_delete;
	bool gives_request_ids; /* as most servers do, and a proxy that answers for one does not */
};

static inline struct s3 *s3_of(struct remote *remote)
{
	return CONTAINER_OF(remote, struct s3, remote);
}

/* `upload_mark` is optional, and tells which multipart upload made the object. */
MUST_CHECK int s3_head(struct s3 *s3, struct remote_call *call, const char *key,
                       struct remote_object *out, uint64_t *upload_mark);
MUST_CHECK int s3_get(struct remote *remote, struct remote_call *call,
                      const struct remote_range *range, struct remote_object *out);
MUST_CHECK int s3_put(struct remote *remote, struct remote_call *call, const char *key,
                      const struct remote_source *source, const struct remote_journal *journal,
                      struct remote_object *out);
MUST_CHECK int s3_copy(struct remote *remote, struct remote_call *call, const char *from,
                       const struct remote_object *version, const char *to,
                       const struct remote_journal *journal, struct remote_object *out);
void s3_remove(struct remote *remote, struct remote_call *call, const char *const *keys,
               size_t count, int *results);
MUST_CHECK int s3_abort(struct remote *remote, struct remote_call *call, const char *key,
                        const char *upload_id);
