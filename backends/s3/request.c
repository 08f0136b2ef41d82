#include "backends/s3/request.h"

#include "util/log.h"
#include "util/text.h"

#include <assert.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define ATTEMPTS_MAX 4
#define STALLS_MAX 2
#define INITIAL_BACKOFF (20 * MILLISECOND)
#define THROTTLED_BACKOFF (100 * MILLISECOND)
/* Servers allow 5 to 15 minutes. A refusal with less skew than this has another cause. */
#define MIN_CLOCK_SKEW (240 * SECOND)
#define EMPTY_HASH "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

static const struct {
	int64_t stall_timeout, answer_timeout;
	size_t content_max;
} policies[] = {
        [S3_READ] = {5 * SECOND, 0, 256 * KIB},
        [S3_LIST] = {20 * SECOND, 0, 8 * MIB},
        [S3_STEP] = {30 * SECOND, 120 * SECOND, 256 * KIB},
        [S3_WRITE] = {30 * SECOND, 300 * SECOND, 4 * MIB},
};

void s3_add_header(struct s3_request *request, const char *name, const char *value)
{
	assert(request->header_count < S3_OWN_HEADERS_MAX);
	request->headers[request->header_count++] = (struct header){name, value};
}

static void add_path(const struct s3_request *request, const struct endpoint *server,
                     bool bucket_in_name, struct buffer *path)
{
	const struct s3_settings *settings = &request->s3->settings;

	buffer_format(path, "%s/%s", server->path, bucket_in_name ? "" : settings->bucket);
	if (!request->key)
		return;
	buffer_add_text(path, bucket_in_name ? "" : "/");
	buffer_add_path(path, settings->prefix);
	buffer_add_path(path, request->key);
}

static int sign(const struct s3_request *request, const char *host, const char *path,
                struct http_transfer *transfer)
{
	char date[SIGV4_DATE_SIZE];
	/* Content-MD5 is signed and covers the body, so a second digest would only cost time. */
	const char *hash = request->body && request->body->size ? SIGV4_UNSIGNED : EMPTY_HASH;
	struct header headers[SIGV4_HEADERS_MAX] = {
	        {"host", host}, {"x-amz-date", date}, {"x-amz-content-sha256", hash}};
	size_t count = 3;

	sigv4_date(request->signed_at, date);
	if (request->keys.token[0])
		headers[count++] = (struct header){"x-amz-security-token", request->keys.token};
	for (size_t i = 0; i < request->header_count; i++)
		headers[count++] = request->headers[i];
	const struct sigv4_request signing = {
	        .method = request->method,
	        .path = path,
	        .query = buffer_text(&request->query),
	        .headers = headers,
	        .header_count = count,
	        .payload_hash = hash,
	        .date = date,
	        .region = request->region,
	        .service = "s3",
	        .access_key = request->keys.access,
	        .secret_key = request->keys.secret,
	};

	return http_add_signed_headers(transfer, &signing);
}

int s3_prepare(struct s3_request *request, struct http_transfer *transfer)
{
	char host[ENDPOINT_HOST_SIZE + 8];
	struct buffer path = {0};
	struct endpoint server;
	bool bucket_in_name;

	*transfer = (struct http_transfer){
	        .method = request->method,
	        .body = request->body,
	        .expect_continue = request->expect_continue,
	        .content_max = policies[request->policy].content_max,
	        /* After a stall, wait longer, in case the server is merely slow. */
	        .stall_timeout =
	                policies[request->policy].stall_timeout * (request->stalls ? 3 : 1),
	        .answer_timeout = policies[request->policy].answer_timeout,
	        .meter = &request->s3->remote.meter,
	};
	s3_settings_address(&request->s3->settings, request->region, &server, &bucket_in_name);
	text_format(host, sizeof(host), "%s%s", server.name, server.port);
	add_path(request, &server, bucket_in_name, &path);
	buffer_format(&transfer->url, "%s%s%s%s%s", endpoint_scheme(&server), host,
	              buffer_text(&path), request->query.length ? "?" : "",
	              buffer_text(&request->query));
	int err = path.failed || request->query.failed ? -ENOMEM
	                                               : sign(request, host, path.data, transfer);

	buffer_free(&path);
	return err;
}

void s3_count(const struct s3_request *request, const struct http_transfer *transfer, int err)
{
	struct remote_meter *meter = &request->s3->remote.meter;
	bool answered = err == -ENOENT || err == -ESTALE || err == -EFBIG;

	for (unsigned i = 1; i < transfer->sends; i++) {
		meter_count(meter, request->kind, true, 0, 0);
		meter_count_retry(meter);
	}
	meter_count(meter, request->kind, err && !answered, transfer->sent, transfer->received);
}

/* Whether the server may be working on a copy of the request that nobody is waiting for. */
static bool went_unanswered(const struct http_transfer *transfer)
{
	int status = transfer->head.status;
	bool from_gateway = status == 502 || status == 504;

	return transfer->complete && (transfer->err || from_gateway || transfer->sends > 1);
}

static int attempt_once(struct s3_request *request)
{
	struct http_transfer transfer;
	int err = s3_prepare(request, &transfer);

	if (!err) {
		http_run(request->s3->pool, &transfer, request->call->cancel);
		err = s3_interpret(request, &transfer);
		s3_count(request, &transfer, err);
	}
	request->unanswered |= went_unanswered(&transfer);
	if (request->policy == S3_WRITE && went_unanswered(&transfer)) {
		request->call->in_doubt = true;
		if (transfer.stalled)
			request->stalls = STALLS_MAX;
	}
	/* A server that refuses a body may hang up before its reasons can be read. */
	if (transfer.err && transfer.sends && !transfer.complete)
		request->expect_continue = true;
	http_release(&transfer);
	return err;
}

static int attempt(struct s3_request *request)
{
	struct s3 *s3 = request->s3;
	int err = credentials_get(&s3->credentials, request->call->cancel, &request->keys,
	                          &request->call->problem);

	request->status = 0;
	request->error = (struct reply_error){0};
	if (err)
		return err;
	pthread_mutex_lock(&s3->lock);
	text_copy(request->region, sizeof(request->region), s3->region);
	request->signed_at = clock_wall() + s3->signing_offset;
	pthread_mutex_unlock(&s3->lock);
	return request->attempt ? request->attempt(request) : attempt_once(request);
}

static bool move_to_named_region(const struct s3_request *request)
{
	struct s3 *s3 = request->s3;
	const char *named = request->error.region;

	/* Servers name their region in any error, whatever it is about. */
	if (!named[0] || strcmp(named, request->region) == 0 ||
	    (request->status != 400 && request->status / 100 != 3))
		return false;
	pthread_mutex_lock(&s3->lock);
	bool changed = strcmp(s3->region, named) != 0;

	text_copy(s3->region, sizeof(s3->region), named);
	pthread_mutex_unlock(&s3->lock);
	if (changed)
		log_at(s3->settings.region_chosen ? LOG_LEVEL_WARN : LOG_LEVEL_INFO,
		       "bucket %s is in %s, not %s; --region %s would save asking",
		       s3->settings.bucket, named, request->region, named);
	return true;
}

static bool adopt_server_time(const struct s3_request *request)
{
	struct s3 *s3 = request->s3;
	int64_t server_time = request->error.server_time, offset = server_time - clock_wall();

	if (!server_time || llabs(server_time - request->signed_at) < MIN_CLOCK_SKEW)
		return false;
	pthread_mutex_lock(&s3->lock);
	s3->signing_offset = offset;
	pthread_mutex_unlock(&s3->lock);
	log_warn("this machine's clock is %lld s %s the remote's; signing by the remote's time",
	         llabs(offset) / SECOND, offset > 0 ? "behind" : "ahead of");
	return true;
}

/* Each fix is tried at most once for a request. */
struct fixes {
	bool region, clock, keys;
};

/* Tries to fix the cause of a refusal. Returns whether to retry at once. */
static bool try_fix(struct s3_request *request, int err, struct fixes *tried)
{
	if (request->status < 300 || (err != -EACCES && err != -EINVAL))
		return false;
	if (!tried->region && move_to_named_region(request))
		return tried->region = true;
	if (!tried->clock && adopt_server_time(request))
		return tried->clock = true;
	/* The reply to a HEAD cannot say that it is the token which has expired. */
	bool keys_in_question = err == -EACCES || !request->error.code[0];

	if (tried->keys || !keys_in_question)
		return false;
	tried->keys = true;
	return credentials_replace(&request->s3->credentials, request->call->cancel,
	                           request->keys.generation);
}

static int pause_before_retry(const struct s3_request *request, unsigned failures)
{
	bool throttled = request->status == 503 || request->status == 429;
	int64_t longest = (throttled ? THROTTLED_BACKOFF : INITIAL_BACKOFF) << (failures - 1);
	/* The clock's last digits are random enough to keep callers out of step. */
	int64_t until = clock_now() + longest / 2 + clock_now() % 1021 * longest / 2048;

	for (int64_t left; (left = until - clock_now()) > 0;) {
		int err = remote_cancelled(request->call->cancel, NULL);

		if (err)
			return err; /* the problem still says why the last attempt failed */
		poll(NULL, 0, (int)((left < CANCEL_POLL ? left : CANCEL_POLL) / MILLISECOND) + 1);
	}
	return 0;
}

static int attempt_with_retries(struct s3_request *request)
{
	struct fixes tried = {0};

	for (unsigned failures = 0;; meter_count_retry(&request->s3->remote.meter)) {
		int err = attempt(request);

		request->may_have_landed |=
		        err && (request->status == 500 || request->status / 100 == 2);
		if (try_fix(request, err, &tried))
			continue;
		if (err == -EAGAIN && ++failures < ATTEMPTS_MAX && request->stalls < STALLS_MAX) {
			int cancelled = pause_before_retry(request, failures);

			if (!cancelled)
				continue;
			err = cancelled;
		}
		/* S3 may do the work and still report an internal error. */
		if (err && request->may_have_landed && request->policy == S3_WRITE)
			request->call->in_doubt = true;
		return err;
	}
}

int s3_perform(struct s3 *s3, struct remote_call *call, struct s3_request *request)
{
	request->s3 = s3;
	request->call = call;
	int err = attempt_with_retries(request);

	if (!err || err == -ESTALE || (err == -ENOENT && request->error.code[0])) {
		pthread_mutex_lock(&s3->lock);
		s3->bucket_seen_at = clock_now();
		s3->gives_request_ids |= request->has_request_id;
		pthread_mutex_unlock(&s3->lock);
		meter_good_reply(&s3->remote.meter);
	}
	call->locked_out = err == -EACCES && !s3_denies_only_request(request);
	buffer_free(&request->query);
	explicit_bzero(request->keys.secret, sizeof(request->keys.secret));
	return err;
}
