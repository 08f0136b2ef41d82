/*
 * PUT and copy. A request holds one chunk at a time, so a longer body is read twice: once for its
 * MD5, and once to send it.
 */
#include "backends/s3/multipart.h"
#include "backends/s3/writing.h"
#include "backends/s3/xml.h"
#include "util/text.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A body up to this size takes no upload slot, so the change feed never queues behind files. */
#define SMALL_BODY (256 * KIB)
/* The size of the parts that a put copies from its base. */
#define COPIED_PART (128 * MIB)
#define NO_CHUNK UINT64_MAX

/* A range of a source, starting at a chunk boundary, with the one chunk that is in memory. */
struct window {
	const struct remote_source *source;
	uint64_t start;
	char *chunk;
	uint64_t chunk_at; /* in the source */
};

static ssize_t read_window(void *context, uint64_t offset, void *buffer, size_t length)
{
	struct window *window = context;
	const struct remote_source *source = window->source;
	uint64_t inside = offset % REMOTE_CHUNK, chunk_at = window->start + offset - inside;
	size_t chunk_length = min_u64(REMOTE_CHUNK, source->size - chunk_at);

	assert(window->start % REMOTE_CHUNK == 0);
	if (window->chunk_at != chunk_at) {
		int err = source->read(source->context, chunk_at, window->chunk, chunk_length);

		window->chunk_at = err ? NO_CHUNK : chunk_at;
		if (err)
			return err < 0 ? err : -EIO;
	}
	length = min_u64(length, chunk_length - inside);
	memcpy(buffer, window->chunk + inside, length);
	return (ssize_t)length;
}

static int accept_stored(struct s3_request *request, const struct http_transfer *reply)
{
	struct remote_object *out = request->context;

	if (!reply->head.etag[0] || (request->body->size && !reply->complete))
		return -EBADMSG;
	text_copy(out->etag, sizeof(out->etag), reply->head.etag);
	out->mtime = reply->head.date ? reply->head.date : meter_clock(reply->meter);
	return 0;
}

struct sending {
	struct s3 *s3;
	const struct remote_source *source;
};

/* Sends the part's bytes as the body of its request. */
static int send_window(const struct sending *sending, struct remote_call *call,
                       const struct s3_part *part, struct remote_object *out)
{
	struct window window = {sending->source, part->offset, remote_chunk_new(part->length),
	                        NO_CHUNK};
	const struct http_body body = {part->length, read_window, &window};
	struct s3_request *request = part->request;
	char md5[S3_MD5_SIZE];
	int err = window.chunk ? s3_body_md5(&body, call->cancel, md5) : -ENOMEM;

	if (!err) {
		request->kind = REMOTE_KIND_put;
		request->body = &body;
		request->accept = accept_stored;
		request->context = out;
		s3_add_header(request, "content-md5", md5);
		err = s3_perform(sending->s3, call, request);
		request->body = NULL;
		request->header_count = 0;
	}
	remote_chunk_free(window.chunk, part->length);
	return err;
}

static int send_in_slot(const struct sending *sending, struct remote_call *call,
                        const struct s3_part *part, struct remote_object *out)
{
	struct semaphore *uploads = &sending->s3->uploads;

	if (part->length <= SMALL_BODY)
		return send_window(sending, call, part, out);
	int err = semaphore_acquire(uploads, call->cancel);

	if (err)
		return err;
	err = send_window(sending, call, part, out);
	semaphore_release(uploads);
	return err;
}

static int send_part(void *context, struct remote_call *call, const struct s3_part *part)
{
	struct remote_object stored = {0};
	int err = send_in_slot(context, call, part, &stored);

	text_copy(part->etag, REMOTE_ETAG_SIZE, stored.etag);
	return err;
}

static bool needs_parts(const struct s3 *s3, uint64_t size, uint64_t min_part_size)
{
	return size > S3_PART_MAX ||
	       (size >= s3->multipart_threshold && size > s3_part_size(size, min_part_size));
}

static int put_on_base(struct s3 *s3, struct remote_call *call, const char *key,
                       const struct remote_source *source, const struct remote_journal *journal,
                       struct remote_object *out);

int s3_put(struct remote *remote, struct remote_call *call, const char *key,
           const struct remote_source *source, const struct remote_journal *journal,
           struct remote_object *out)
{
	struct s3 *s3 = s3_of(remote);
	struct sending sending = {s3, source};
	int err;

	if (source->base)
		return put_on_base(s3, call, key, source, journal, out);
	if (needs_parts(s3, source->size, s3->part_size)) {
		const struct s3_multipart plan = {.key = key,
		                                  .size = source->size,
		                                  .min_part_size = s3->part_size,
		                                  .tags = source->tags,
		                                  .journal = journal,
		                                  .send = send_part,
		                                  .context = &sending};

		err = s3_multipart(s3, call, &plan, out);
	} else {
		struct s3_request request = {.policy = S3_WRITE, .method = "PUT", .key = key};
		const struct s3_part whole = {.request = &request, .length = source->size};
		struct s3_tag_texts tags;

		*out = (struct remote_object){.size = source->size, .tags = source->tags};
		s3_add_tags(&request, &source->tags, &tags);
		s3_add_storage(s3, &request);
		err = send_in_slot(&sending, call, &whole, out);
	}
	/*
	 * A plain write depends on no existing object, so these errors are nonsense and worth a
	 * retry.
	 */
	return err == -ENOENT || err == -ESTALE ? -EAGAIN : refused_if_unsupported(err);
}

struct copying {
	struct s3 *s3;
	struct buffer source;
	char etag[REMOTE_ETAG_SIZE + 2];
};

/* Free copying->source whatever the result. */
static int name_source(struct copying *copying, const char *key, const char *etag)
{
	const struct s3_settings *settings = &copying->s3->settings;

	buffer_format(&copying->source, "/%s/", settings->bucket);
	buffer_add_path(&copying->source, settings->prefix);
	buffer_add_path(&copying->source, key);
	text_format(copying->etag, sizeof(copying->etag), "\"%s\"", etag);
	return copying->source.failed ? -ENOMEM : 0;
}

/* Accepts any root element, because servers differ. Error documents were ruled out before. */
static int accept_copied(struct s3_request *request, const struct http_transfer *reply)
{
	return s3_read_result(reply, NULL, request->context);
}

static int perform_copy(const struct copying *copying, struct remote_call *call,
                        struct s3_request *request, struct remote_object *out)
{
	request->kind = REMOTE_KIND_copy;
	request->accept = accept_copied;
	request->context = out;
	s3_add_header(request, "x-amz-copy-source", copying->source.data);
	s3_add_header(request, "x-amz-copy-source-if-match", copying->etag);
	int err = s3_perform(copying->s3, call, request);

	request->header_count = 0;
	return err;
}

static int copy_part(void *context, struct remote_call *call, const struct s3_part *part)
{
	struct remote_object copied = {0};
	char range[64];

	text_format(range, sizeof(range), "bytes=%" PRIu64 "-%" PRIu64, part->offset,
	            part->offset + part->length - 1);
	s3_add_header(part->request, "x-amz-copy-source-range", range);
	int err = perform_copy(context, call, part->request, &copied);

	text_copy(part->etag, REMOTE_ETAG_SIZE, copied.etag);
	return err;
}

/*
 * Chooses the size of a copy's parts, or 0 for one request. An ETag depends on the parts, and ends
 * in their number. A copy in place tries for the same ones, or readers would see a new version.
 */
static uint64_t copy_part_size(const struct s3 *s3, const struct remote_object *version,
                               bool in_place)
{
	/* No bytes pass through here, so larger parts cost nothing and save requests. */
	const uint64_t large = max_u64(s3->part_size, min_u64(s3->multipart_threshold, GIB));
	const uint64_t usual[] = {s3->part_size, large}, size = version->size;
	const char *dash = strrchr(version->etag, '-');
	uint64_t parts = dash ? strtoull(dash + 1, NULL, 10) : 0;

	for (size_t i = 0; in_place && parts && i < COUNT_OF(usual); i++) {
		uint64_t part = s3_part_size(size, usual[i]);

		if (round_up(size, part) / part == parts)
			return usual[i];
	}
	return (in_place ? size > S3_PART_MAX : needs_parts(s3, size, large)) ? large : 0;
}

struct tagging_reader {
	struct buffer *query;
	struct buffer name, value;
};

static int read_tag(void *context, const char *path, const char *text)
{
	struct tagging_reader *reader = context;

	if (text_ends_with(path, "/Tag/Key")) {
		buffer_add_path(&reader->name, text);
	} else if (text_ends_with(path, "/Tag/Value")) {
		buffer_add_text(&reader->value, text);
	} else if (text_ends_with(path, "/Tag")) {
		buffer_add_parameter(reader->query, buffer_text(&reader->name),
		                     buffer_text(&reader->value));
		buffer_clear(&reader->name);
		buffer_clear(&reader->value);
	}
	return reader->name.failed || reader->value.failed || reader->query->failed ? -ENOMEM : 0;
}

static int accept_tagging(struct s3_request *request, const struct http_transfer *reply)
{
	struct tagging_reader reader = {.query = request->context};

	buffer_clear(reader.query);
	int err =
	        xml_read(reply->content.data, reply->content.length, "Tagging", read_tag, &reader);

	buffer_free(&reader.name);
	buffer_free(&reader.value);
	return err;
}

/* Gets an object's S3 tags, in the form of x-amz-tagging. */
static int read_tagging(struct s3 *s3, struct remote_call *call, const char *key,
                        struct buffer *out)
{
	struct s3_request request = {.kind = REMOTE_KIND_get,
	                             .policy = S3_READ,
	                             .method = "GET",
	                             .key = key,
	                             .permission = "s3:GetObjectTagging",
	                             .accept = accept_tagging,
	                             .context = out};

	buffer_add_parameter(&request.query, "tagging", "");
	return s3_perform(s3, call, &request);
}

int s3_copy(struct remote *remote, struct remote_call *call, const char *from,
            const struct remote_object *version, bool retagged, const char *to,
            const struct remote_journal *journal, struct remote_object *out)
{
	struct s3 *s3 = s3_of(remote);
	struct copying copying = {.s3 = s3};
	uint64_t part_size = copy_part_size(s3, version, strcmp(from, to) == 0);
	struct foreign_headers foreign = {0};
	struct buffer tagging = {0};
	struct s3_tag_texts tags;
	char mark[S3_HEX_SIZE];
	const struct s3_multipart plan = {.key = to,
	                                  .size = version->size,
	                                  .min_part_size = part_size,
	                                  .tags = version->tags,
	                                  .foreign = &foreign,
	                                  .tagging = &tagging,
	                                  .journal = journal,
	                                  .send = copy_part,
	                                  .context = &copying};
	struct s3_request request = {.policy = S3_WRITE, .method = "PUT", .key = to};
	/* Metadata can only be replaced as a whole, and a copy in parts starts with none. */
	int err = retagged || part_size ? s3_foreign_headers(s3, call, from, &foreign) : 0;

	if (err)
		return err;
	s3_add_storage(s3, &request);
	if (retagged) {
		s3_add_header(&request, "x-amz-metadata-directive", "REPLACE");
		s3_add_tags(&request, &version->tags, &tags);
		/* The source's writer may not know yet that its upload was completed. */
		s3_add_number(&request, S3_META_UPLOAD, version->mark, mark);
		s3_add_foreign_headers(&request, &foreign);
	}
	*out = *version;
	err = name_source(&copying, from, version->etag);
	if (!err && part_size && foreign.has_tagging)
		err = read_tagging(s3, call, from, &tagging);
	if (!err)
		err = part_size ? s3_multipart(s3, call, &plan, out)
		                : perform_copy(&copying, call, &request, out);
	buffer_free(&tagging);
	buffer_free(&copying.source);
	return err == -ESTALE ? remote_stale(call, from) : err;
}

/* A put whose parts are copied from its base where they can be, and otherwise sent. */
struct patching {
	struct sending sending;
	struct copying copying;
	const struct remote_journal *journal;
	bool copies; /* false once the server has refused to */
};

/* How many of the bytes from `offset` on, up to `most`, the base has too. */
static uint64_t shared_length(const struct patching *patching, uint64_t offset, uint64_t most)
{
	const struct remote_source *source = patching->sending.source;
	uint64_t length = 0;

	most = min_u64(most, source->size - offset);
	while (patching->copies && length < most &&
	       source->base->shared[(offset + length) / REMOTE_CHUNK])
		length += REMOTE_CHUNK;
	return min_u64(length, most);
}

/* A run of shared chunks is copied to its very end, so that none of it has to be downloaded. */
static uint64_t patch_part_length(void *context, uint64_t offset, uint64_t usual)
{
	uint64_t most = min_u64(COPIED_PART + usual, 4 * GIB);
	uint64_t shared = shared_length(context, offset, most);

	return max_u64(usual, shared < most ? shared : COPIED_PART);
}

static int patch_part(void *context, struct remote_call *call, const struct s3_part *part)
{
	struct patching *patching = context;
	const struct remote_source *source = patching->sending.source;

	if (shared_length(patching, part->offset, part->length) < part->length)
		return send_part(&patching->sending, call, part);
	int err = copy_part(&patching->copying, call, part);

	if (!err)
		source->base->copied(source->context, part->length);
	return err;
}

/* Looks at the base again, since a server that ignores conditions may have copied another. */
static int patch_completing(void *context, struct remote_call *call, uint64_t mark)
{
	const struct patching *patching = context;
	const struct remote_base *base = patching->sending.source->base;
	const struct remote_journal *journal = patching->journal;
	struct remote_object now;
	int err = patching->copies ? s3_head(patching->sending.s3, call, base->key, &now) : 0;

	if (!err && patching->copies && strcmp(now.etag, base->etag) != 0)
		err = -ESTALE;
	return err || !journal || !journal->completing
	               ? err
	               : journal->completing(journal->context, mark);
}

static int put_on_base(struct s3 *s3, struct remote_call *call, const char *key,
                       const struct remote_source *source, const struct remote_journal *journal,
                       struct remote_object *out)
{
	struct patching patching = {{s3, source}, {.s3 = s3}, journal, true};
	const struct s3_multipart plan = {.key = key,
	                                  .size = source->size,
	                                  .min_part_size = s3->part_size,
	                                  .tags = source->tags,
	                                  .journal = journal,
	                                  .send = patch_part,
	                                  .part_length = patch_part_length,
	                                  .completing = patch_completing,
	                                  .context = &patching};
	int err = name_source(&patching.copying, source->base->key, source->base->etag);

	if (!err)
		err = s3_multipart(s3, call, &plan, out);
	/* Some servers cannot copy a part, and some want all parts to be of one size. */
	if ((err == -EOPNOTSUPP || err == -EINVAL) && !call->in_doubt) {
		patching.copies = false;
		err = s3_multipart(s3, call, &plan, out);
	}
	buffer_free(&patching.copying.source);
	return err == -ESTALE ? remote_stale(call, source->base->key) : refused_if_unsupported(err);
}
