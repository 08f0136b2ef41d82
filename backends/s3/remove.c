/* Deletion: one batch for the keys that XML can carry, then a request for each that is left. */
#include "backends/s3/writing.h"
#include "util/text.h"

#include <assert.h>
#include <string.h>

struct removal {
	struct s3 *s3;
	struct remote_call *call;
	const char *const *keys;
	const char *const *etags; /* optional, and so is each */
	size_t count;
	int *results;
	bool batched[REMOTE_REMOVE_MAX];
	int outcomes[REMOTE_REMOVE_MAX]; /* according to the last reply */
	bool unknown_key;                /* that reply named a key that was not sent */
};

/* Whether XML can carry the text. It cannot hold control characters, U+FFFE or U+FFFF. */
static bool survives_xml(const char *text)
{
	for (const char *at = text; *at; at++)
		if ((unsigned char)*at < ' ')
			return false;
	return !strstr(text, "\xef\xbf\xbe") && !strstr(text, "\xef\xbf\xbf");
}

/* A server that trims white space from a key would delete some other key. */
static bool has_plain_ends(const char *prefix, const char *key)
{
	unsigned char first = (unsigned char)(*prefix ? *prefix : *key);
	unsigned char last = (unsigned char)key[strlen(key) - 1];

	/* Beyond ASCII there are more kinds of white space. */
	return first > ' ' && first < 0x80 && last > ' ' && last < 0x80;
}

static void note_undeleted(void *context, const char *key, const char *code)
{
	struct removal *removal = context;
	const char *prefix = removal->s3->settings.prefix;
	int err = s3_errno_for(code, 200);
	bool known = false;

	if (err == -ENOENT)
		return;
	for (size_t i = 0; i < removal->count && text_starts_with(key, prefix); i++) {
		if (!removal->batched[i] || strcmp(removal->keys[i], key + strlen(prefix)) != 0)
			continue;
		removal->outcomes[i] = err == -EACCES || err == -ESTALE ? err : REMOVE_PENDING;
		known = true;
	}
	removal->unknown_key |= !known;
}

static int accept_batch(struct s3_request *request, const struct http_transfer *reply)
{
	struct removal *removal = request->context;

	memset(removal->outcomes, 0, sizeof(removal->outcomes));
	removal->unknown_key = false;
	return reply_undeleted(reply->content.data, reply->content.length, note_undeleted, removal);
}

/* Returns how many keys went in. */
static size_t write_batch(struct removal *removal, struct buffer *xml)
{
	const char *prefix = removal->s3->settings.prefix;
	size_t count = 0;

	buffer_add_text(xml, "<Delete><Quiet>true</Quiet>");
	for (size_t i = 0; i < removal->count; i++) {
		const char *key = removal->keys[i];

		removal->batched[i] = removal->results[i] == REMOVE_PENDING &&
		                      survives_xml(prefix) && survives_xml(key) &&
		                      has_plain_ends(prefix, key);
		if (!removal->batched[i])
			continue;
		buffer_add_text(xml, "<Object><Key>");
		buffer_add_xml(xml, prefix);
		buffer_add_xml(xml, key);
		buffer_add_text(xml, "</Key>");
		if (removal->etags && removal->etags[i]) {
			buffer_add_text(xml, "<ETag>\"");
			buffer_add_xml(xml, removal->etags[i]);
			buffer_add_text(xml, "\"</ETag>");
		}
		buffer_add_text(xml, "</Object>");
		count++;
	}
	buffer_add_text(xml, "</Delete>");
	return count;
}

static int send_batch(struct removal *removal, const struct buffer *xml)
{
	const struct http_body body = http_text_body(xml);
	struct s3_request request = {.kind = REMOTE_KIND_delete,
	                             .policy = S3_WRITE,
	                             .method = "POST",
	                             .body = &body,
	                             .accept = accept_batch,
	                             .context = removal};
	char md5[S3_MD5_SIZE];
	int err = xml->failed ? -ENOMEM : s3_body_md5(&body, NULL, md5);

	if (err)
		return err;
	buffer_add_parameter(&request.query, "delete", "");
	s3_add_header(&request, "content-md5", md5);
	s3_add_header(&request, "content-type", "application/xml");
	return s3_perform(removal->s3, removal->call, &request);
}

static void take_outcomes(struct removal *removal)
{
	for (size_t i = 0; i < removal->count && !removal->unknown_key; i++) {
		if (!removal->batched[i])
			continue;
		removal->results[i] = removal->outcomes[i];
		if (removal->results[i] == -EACCES)
			problem_set(&removal->call->problem, 0,
			            "deleting %s is denied; allow the credentials s3:DeleteObject",
			            removal->keys[i]);
	}
}

/* If the error may be a refusal of the conditions, the removal goes on without them. */
static bool refuses_conditions(struct removal *removal, int err)
{
	if (!removal->etags || (err != -EOPNOTSUPP && err != -EINVAL))
		return false;
	removal->etags = NULL;
	pthread_mutex_lock(&removal->s3->lock);
	removal->s3->no_conditional_delete |= err == -EOPNOTSUPP;
	pthread_mutex_unlock(&removal->s3->lock);
	return true;
}

/* Fails only if single requests would fare no better, or with -ERESTART. */
static int remove_batch(struct removal *removal)
{
	struct s3 *s3 = removal->s3;
	struct buffer xml = {0};

	pthread_mutex_lock(&s3->lock);
	bool supported = !s3->no_batch_delete;

	pthread_mutex_unlock(&s3->lock);
	bool worth_it = supported && write_batch(removal, &xml) > 1;
	int err = worth_it ? send_batch(removal, &xml) : 0;

	buffer_free(&xml);
	if (refuses_conditions(removal, err))
		return -ERESTART;
	if (worth_it && !err)
		take_outcomes(removal);
	if (err == -EOPNOTSUPP) {
		pthread_mutex_lock(&s3->lock);
		s3->no_batch_delete = true;
		pthread_mutex_unlock(&s3->lock);
	}
	return err == -EOPNOTSUPP || err == -EINVAL || err == -ENOENT || err == -ESTALE ? 0 : err;
}

/* A real deletion has an empty reply. One with a body is some proxy's page. */
static int accept_deleted(struct s3_request *request, const struct http_transfer *reply)
{
	(void)request;
	return reply->content.length ? -EBADMSG : 0;
}

static int remove_one(struct removal *removal, size_t index)
{
	char etag[REMOTE_ETAG_SIZE + 2];
	struct s3_request request = {.kind = REMOTE_KIND_delete,
	                             .policy = S3_WRITE,
	                             .method = "DELETE",
	                             .key = removal->keys[index],
	                             .accept = accept_deleted};

	if (removal->etags && removal->etags[index]) {
		text_format(etag, sizeof(etag), "\"%s\"", removal->etags[index]);
		s3_add_header(&request, "if-match", etag);
	}
	int err = s3_perform(removal->s3, removal->call, &request);

	if (refuses_conditions(removal, err))
		return -ERESTART;
	return err == -ENOENT ? 0 : refused_if_unsupported(err);
}

void s3_remove(struct remote *remote, struct remote_call *call, const char *const *keys,
               const char *const *etags, size_t count, int *results)
{
	struct removal removal = {.s3 = s3_of(remote),
	                          .call = call,
	                          .keys = keys,
	                          .count = count,
	                          .results = results};

	assert(count <= REMOTE_REMOVE_MAX);
	pthread_mutex_lock(&removal.s3->lock);
	removal.etags = removal.s3->no_conditional_delete ? NULL : etags;
	pthread_mutex_unlock(&removal.s3->lock);
	int fatal = remove_batch(&removal);

	if (fatal == -ERESTART)
		fatal = remove_batch(&removal);
	for (size_t i = 0; i < count; i++) {
		if (results[i] != REMOVE_PENDING)
			continue;
		results[i] = fatal ? fatal : remove_one(&removal, i);
		if (results[i] == -ERESTART)
			results[i] = remove_one(&removal, i);
		if (results[i] != -EINVAL && results[i] != -EACCES && results[i] != -ESTALE &&
		    !fatal)
			fatal = results[i];
	}
}
