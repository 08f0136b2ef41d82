/* Multipart uploads, whether the parts are sent or copied. */
#pragma once

#include "backends/s3/request.h"

/* One part. `request` has its key, query and manner; the rest is the sender's to fill in. */
struct s3_part {
	struct s3_request *request;
	uint64_t offset, length;
	char *etag; /* out */
};

struct s3_multipart {
	const char *key;
	uint64_t size, least_part_size;
	struct remote_tags tags;
	const struct remote_journal *journal;
	/* Any thread, several at once. */
	int (*send)(void *context, struct remote_call *call, const struct s3_part *part);
	void *context;
};

/* Stores the whole object, or aborts the upload. */
MUST_CHECK int s3_multipart(struct s3 *s3, struct remote_call *call,
                            const struct s3_multipart *plan, struct remote_object *out);
/* A multiple of REMOTE_CHUNK that is at least `least`, and fits the object into 10,000 parts. */
uint64_t s3_part_size(uint64_t object_size, uint64_t least);
