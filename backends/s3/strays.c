/*
 * Finding the multipart uploads whose ids never arrived. A listing does not say who began one, so
 * they are known by their key, their date, and having no parts. Should one be another writer's that
 * has only just begun, that writer starts again.
 */
#include "backends/s3/request.h"
#include "backends/s3/xml.h"
#include "util/text.h"

#include <string.h>

/* The remote's clock is known only to a few seconds. */
#define CLOCK_TOLERANCE (5 * SECOND)

struct search {
	const struct remote_strays *strays;
	struct buffer ids; /* each with its terminator */
	char id[S3_UPLOAD_ID_SIZE];
	int64_t initiated;
};

static int read_upload(void *context, const char *path, const char *text)
{
	struct search *search = context;

	if (text_ends_with(path, "/Upload/UploadId")) {
		text_copy(search->id, sizeof(search->id), text);
	} else if (text_ends_with(path, "/Upload/Initiated")) {
		search->initiated = reply_time(text);
	} else if (text_ends_with(path, "/Upload")) {
		if (search->id[0] && search->initiated >= search->strays->since - CLOCK_TOLERANCE)
			buffer_add(&search->ids, search->id, strlen(search->id) + 1);
		search->id[0] = '\0';
		search->initiated = 0;
	}
	return search->ids.failed ? -ENOMEM : 0;
}

static int accept_uploads(struct s3_request *request, const struct http_transfer *reply)
{
	struct search *search = request->context;

	buffer_clear(&search->ids);
	return xml_read(reply->content.data, reply->content.length, "ListMultipartUploadsResult",
	                read_upload, search);
}

/* One page is enough, because a key sorts first among those that start with it. */
static int list_uploads(struct s3 *s3, struct remote_call *call, struct search *search)
{
	struct s3_request request = {.kind = REMOTE_KIND_list,
	                             .policy = S3_LIST,
	                             .method = "GET",
	                             .permission = "s3:ListBucketMultipartUploads",
	                             .accept = accept_uploads,
	                             .context = search};
	char prefix[2 * REMOTE_KEY_MAX];

	text_format(prefix, sizeof(prefix), "%s%s", s3->settings.prefix, search->strays->key);
	buffer_add_parameter(&request.query, "encoding-type", "url");
	buffer_add_parameter(&request.query, "prefix", prefix);
	buffer_add_parameter(&request.query, "uploads", "");
	return s3_perform(s3, call, &request);
}

static int accept_parts(struct s3_request *request, const struct http_transfer *reply)
{
	char number[16];
	const struct xml_field fields[] = {{"PartNumber", number, sizeof(number)}, {0}};
	int err = xml_read_fields(reply->content.data, reply->content.length, "ListPartsResult",
	                          fields);

	*(bool *)request->context = !err && !number[0];
	return err;
}

/* The upload of a longer key with the same beginning is not found under this one. */
static int abort_if_stray(struct s3 *s3, struct remote_call *call,
                          const struct remote_strays *strays, const char *id)
{
	bool empty = false;
	struct s3_request request = {.kind = REMOTE_KIND_list,
	                             .policy = S3_LIST,
	                             .method = "GET",
	                             .key = strays->key,
	                             .permission = "s3:ListMultipartUploadParts",
	                             .accept = accept_parts,
	                             .context = &empty};

	if (strays->in_use(strays->context, id))
		return 0;
	buffer_add_parameter(&request.query, "max-parts", "1");
	buffer_add_parameter(&request.query, "uploadId", id);
	int err = s3_perform(s3, call, &request);

	if (!err && empty)
		err = s3_abort(&s3->remote, call, strays->key, id);
	return err == -ENOENT ? 0 : err;
}

int s3_abort_strays(struct remote *remote, struct remote_call *call,
                    const struct remote_strays *strays)
{
	struct search search = {.strays = strays};
	int err = list_uploads(s3_of(remote), call, &search);

	for (size_t at = 0; !err && at < search.ids.length; at += strlen(search.ids.data + at) + 1)
		err = abort_if_stray(s3_of(remote), call, strays, search.ids.data + at);
	buffer_free(&search.ids);
	return err == -ENOENT ? 0 : refused_if_unsupported(err);
}
