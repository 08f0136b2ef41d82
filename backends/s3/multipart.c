#include "backends/s3/multipart.h"

#include "backends/s3/writing.h"
#include "backends/s3/xml.h"
#include "util/text.h"
#include "util/thread.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

/* A cancelled call still spends this long on aborting its upload. */
#define ABORT_GRACE (500 * MILLISECOND)

struct upload {
	struct s3 *s3;
	const struct s3_multipart *plan;
	struct remote_call *call;
	char id[S3_UPLOAD_ID_SIZE];
	uint64_t mark;     /* a random tag in the object's metadata, which identifies this upload */
	uint64_t *offsets; /* of each part, and of the end */
	unsigned part_count;
	bool stray_upload; /* the remote may have created one whose id never arrived */
	char (*etags)[REMOTE_ETAG_SIZE]; /* each is written by the one thread that sends the part */
	atomic_uint next_part;
	atomic_bool stray_part; /* a part got no answer, and may land after an abort */
	atomic_int err;         /* the first failure; whoever sets it sets the call's problem */
};

uint64_t s3_part_size(uint64_t object_size, uint64_t minimum)
{
	uint64_t needed = object_size / S3_PARTS_MAX + (object_size % S3_PARTS_MAX != 0);

	return round_up(max_u64(needed, max_u64(minimum, S3_PART_MIN)), REMOTE_CHUNK);
}

static int accept_upload_id(struct s3_request *request, const struct http_transfer *reply)
{
	struct upload *upload = request->context;
	const struct xml_field fields[] = {{"UploadId", upload->id, sizeof(upload->id)}, {0}};
	int err = xml_read_fields(reply->content.data, reply->content.length, NULL, fields);

	return !err && !upload->id[0] ? -EBADMSG : err;
}

static int create(struct upload *upload)
{
	struct s3_request request = {.kind = REMOTE_KIND_post,
	                             .policy = S3_STEP,
	                             .method = "POST",
	                             .key = upload->plan->key,
	                             .accept = accept_upload_id,
	                             .context = upload};
	struct s3_tag_texts tags;
	char mark[S3_HEX_SIZE];

	if (getrandom(&upload->mark, sizeof(upload->mark), GRND_NONBLOCK) != sizeof(upload->mark))
		upload->mark = (uint64_t)clock_wall();
	upload->mark |= 1;
	buffer_add_parameter(&request.query, "uploads", "");
	s3_add_number(&request, S3_META_UPLOAD, upload->mark, mark);
	s3_add_tags(&request, &upload->plan->tags, &tags);
	s3_add_foreign_headers(&request, upload->plan->foreign);
	s3_add_storage(upload->s3, &request);
	if (upload->plan->tagging && upload->plan->tagging->length)
		s3_add_header(&request, "x-amz-tagging", upload->plan->tagging->data);
	int err = s3_perform(upload->s3, upload->call, &request);

	upload->stray_upload = request.unanswered || request.may_have_landed;
	return err;
}

/* A lost upload and an absent key both give -ENOENT, and callers must not confuse them. */
static int upload_lost(const struct upload *upload, struct remote_call *call)
{
	return problem_set(&call->problem, -EAGAIN, "the remote has dropped the upload of %s",
	                   upload->plan->key);
}

static bool should_stop(void *context)
{
	struct upload *upload = context;

	return upload->err || cancel_check(upload->call->cancel) == -EINTR;
}

/* A part does not start after another has failed, but one that has started is left to finish. */
static int send_part(struct upload *upload, struct remote_call *call, unsigned index)
{
	const struct s3_multipart *plan = upload->plan;
	struct s3_request request = {.policy = S3_STEP, .method = "PUT", .key = plan->key};
	uint64_t offset = upload->offsets[index];
	const struct s3_part part = {&request, offset, upload->offsets[index + 1] - offset,
	                             upload->etags[index]};
	const struct cancel turn = {call->cancel ? call->cancel->deadline : 0, should_stop, upload};
	int err = semaphore_acquire(&upload->s3->parts, &turn);

	if (err)
		return err;
	buffer_format(&request.query, "partNumber=%u", index + 1);
	buffer_add_parameter(&request.query, "uploadId", upload->id);
	err = plan->send(plan->context, call, &part);
	buffer_free(&request.query);
	semaphore_release(&upload->s3->parts);
	if (request.unanswered)
		upload->stray_part = true;
	return strcmp(request.error.code, "NoSuchUpload") == 0 ? upload_lost(upload, call) : err;
}

static void *send_parts(void *context)
{
	struct upload *upload = context;
	struct remote_call call = {.cancel = upload->call->cancel};
	unsigned index;

	while (!upload->err && (index = upload->next_part++) < upload->part_count) {
		int err = send_part(upload, &call, index), none = 0;

		if (err && atomic_compare_exchange_strong(&upload->err, &none, err))
			upload->call->problem = call.problem;
	}
	return NULL;
}

/* Each part in flight gets a thread, since its MD5 takes about as long as sending it. */
static int send_all_parts(struct upload *upload)
{
	size_t threads = min_u64(upload->part_count, upload->s3->part_workers);

	thread_run_parallel("upload-part", threads, send_parts, upload);
	return upload->err;
}

static int accept_completion(struct s3_request *request, const struct http_transfer *reply)
{
	return s3_read_result(reply, "CompleteMultipartUploadResult", request->context);
}

/*
 * Handles a completion that found no upload. An earlier attempt whose answer was lost may have
 * completed it, which the object's tag shows.
 */
static int find_completed(struct upload *upload, struct remote_object *out)
{
	int err = s3_head(upload->s3, upload->call, upload->plan->key, out);

	if (!err && out->mark == upload->mark)
		return 0;
	upload->call->in_doubt = true;
	return !err || err == -ENOENT ? upload_lost(upload, upload->call) : err;
}

static int complete(struct upload *upload, struct remote_object *out)
{
	struct buffer xml = {0};

	buffer_add_text(&xml, "<CompleteMultipartUpload>");
	for (unsigned i = 0; i < upload->part_count; i++) {
		buffer_format(&xml, "<Part><PartNumber>%u</PartNumber><ETag>\"", i + 1);
		buffer_add_xml(&xml, upload->etags[i]);
		buffer_add_text(&xml, "\"</ETag></Part>");
	}
	buffer_add_text(&xml, "</CompleteMultipartUpload>");
	const struct http_body body = http_text_body(&xml);
	struct s3_request request = {.kind = REMOTE_KIND_post,
	                             .policy = S3_WRITE,
	                             .method = "POST",
	                             .key = upload->plan->key,
	                             .body = &body,
	                             .accept = accept_completion,
	                             .context = out};
	int err = -ENOMEM;

	*out = (struct remote_object){.size = upload->plan->size, .tags = upload->plan->tags};
	s3_add_header(&request, "content-type", "application/xml");
	if (!xml.failed) {
		buffer_add_parameter(&request.query, "uploadId", upload->id);
		err = s3_perform(upload->s3, upload->call, &request);
	}
	buffer_free(&xml);
	return err == -ENOENT ? find_completed(upload, out) : err;
}

int s3_abort(struct remote *remote, struct remote_call *call, const char *key,
             const char *upload_id)
{
	struct s3_request request = {
	        .kind = REMOTE_KIND_delete, .policy = S3_STEP, .method = "DELETE", .key = key};

	buffer_add_parameter(&request.query, "uploadId", upload_id);
	int err = s3_perform(s3_of(remote), call, &request);

	return err == -ENOENT ? 0 : refused_if_unsupported(err);
}

static bool abort_upload(const struct upload *upload)
{
	const struct cancel grace = {.deadline = clock_now() + ABORT_GRACE};
	const struct cancel *own = upload->call->cancel;
	struct remote_call call = {.cancel = cancel_check(own) ? &grace : own};

	return s3_abort(&upload->s3->remote, &call, upload->plan->key, upload->id) == 0;
}

static int unrecorded(const struct upload *upload, int err)
{
	return problem_set(&upload->call->problem, err, "cannot record the upload of %s: %s",
	                   upload->plan->key, strerror(-err));
}

/* Creates the upload, so that at every moment the journal has what it takes to abort it. */
static int begin(struct upload *upload)
{
	const struct remote_journal *journal = upload->plan->journal;
	bool announces = journal && journal->creating;
	int err = announces ? journal->creating(journal->context, upload->plan->key) : 0;

	if (err)
		return unrecorded(upload, err);
	err = create(upload);
	if (err == -ENOENT || err == -ESTALE) {
		err = upload_lost(upload, upload->call);
	} else if (!err && journal &&
	           (err = journal->began(journal->context, upload->plan->key, upload->id))) {
		upload->stray_upload |= !abort_upload(upload);
		unrecorded(upload, err);
	}
	if (announces && !upload->stray_upload)
		journal->created(journal->context);
	return err;
}

static int run(struct upload *upload, struct remote_object *out)
{
	const struct s3_multipart *plan = upload->plan;
	const struct remote_journal *journal = plan->journal;
	int err = begin(upload);

	if (err)
		return err;
	err = send_all_parts(upload);
	if (!err && plan->completing)
		err = plan->completing(plan->context, upload->call, upload->mark);
	if (!err)
		err = complete(upload, out);
	if ((!err || (abort_upload(upload) && !upload->stray_part)) && journal)
		journal->ended(journal->context, upload->id);
	return err;
}

int s3_multipart(struct s3 *s3, struct remote_call *call, const struct s3_multipart *plan,
                 struct remote_object *out)
{
	struct upload upload = {.s3 = s3, .plan = plan, .call = call};

	if (plan->size > 5 * GIB * S3_PARTS_MAX)
		return problem_set(&call->problem, -EINVAL, "%s is larger than any object can be",
		                   plan->key);
	uint64_t usual = s3_part_size(plan->size, plan->min_part_size);
	size_t most = round_up(plan->size, usual) / usual;

	upload.etags = calloc(most, sizeof(upload.etags[0]));
	upload.offsets = calloc(most + 1, sizeof(upload.offsets[0]));
	for (uint64_t at = 0; upload.offsets && at < plan->size;) {
		at += plan->part_length ? plan->part_length(plan->context, at, usual) : usual;
		upload.offsets[++upload.part_count] = min_u64(at, plan->size);
	}
	int err = upload.etags && upload.offsets ? run(&upload, out) : -ENOMEM;

	free(upload.offsets);
	free(upload.etags);
	return err;
}
