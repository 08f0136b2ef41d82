/* Multipart uploads, whether the parts are sent or copied. */
#pragma once

#include "backends/s3/request.h"

/* One part. `request` has its key, query and policy set, and send() fills in the rest. */
struct s3_part {
	struct s3_request *request;
	uint64_t offset, length;
	char *etag; /* out */
};

struct s3_multipart {
	const char *key;
	uint64_t size, min_part_size;
	struct remote_tags tags;
	const struct foreign_headers *foreign; /* optional */
	const struct buffer *tagging;          /* optional: S3's own tags, as a query */
	const struct remote_journal *journal;
	/* Sends or copies one part. It runs on several threads at once. */
	int (*send)(void *context, struct remote_call *call, const struct s3_part *part);
	/* Optional. The length of the part at an offset: `usual` or more, or all that is left. */
	uint64_t (*part_length)(void *context, uint64_t offset, uint64_t usual);
	/* Optional. Runs between the last part and the completion, which an error prevents. */
	int (*completing)(void *context, struct remote_call *call, uint64_t mark);
	void *context;
};

/* Stores the whole object, or aborts the upload. */
MUST_CHECK int s3_multipart(struct s3 *s3, struct remote_call *call,
                            const struct s3_multipart *plan, struct remote_object *out);
/*
 * Returns a multiple of REMOTE_CHUNK, at least `minimum`, that fits the object into 10,000 parts.
 */
uint64_t s3_part_size(uint64_t object_size, uint64_t minimum);
