/* Maps a reply to an errno, and to a message that names the cause and the fix. */
#include "backends/s3/request.h"
#include "util/text.h"

#include <string.h>

static const struct {
	const char *code;
	int err;
} codes[] = {
        {"NoSuchKey", -ENOENT},
        {"NoSuchUpload", -ENOENT},
        {"NoSuchBucket", -ENXIO},
        {"InvalidBucketName", -ENXIO},
        {"PreconditionFailed", -ESTALE},
        {"InvalidRange", -ESTALE},
        {"AccessDenied", -EACCES},
        {"AuthorizationHeaderMalformed", -EACCES},
        {"ExpiredToken", -EACCES},
        {"InvalidAccessKeyId", -EACCES},
        {"InvalidToken", -EACCES},
        {"InvalidTokenId", -EACCES},
        {"SignatureDoesNotMatch", -EACCES},
        {"TokenRefreshRequired", -EACCES},
        {"InvalidObjectState", -EINVAL}, /* archived */
        {"NotImplemented", -EOPNOTSUPP},
        {"BadDigest", -EAGAIN},
        {"IncompleteBody", -EAGAIN},
        {"InternalError", -EAGAIN},
        {"InvalidDigest", -EAGAIN},
        {"RequestLimitExceeded", -EAGAIN},
        {"RequestTimeout", -EAGAIN},
        {"SlowDown", -EAGAIN},
        {"Throttling", -EAGAIN},
        {"ThrottlingException", -EAGAIN},
};

int s3_errno_for(const char *code, int status)
{
	if (status >= 500 && status != 501)
		return -EAGAIN;
	for (size_t i = 0; i < COUNT_OF(codes); i++)
		if (strcmp(code, codes[i].code) == 0)
			return codes[i].err;
	switch (status) {
	case 401:
	case 403:
		return -EACCES;
	case 405:
	case 501:
		return -EOPNOTSUPP;
	case 412:
	case 416:
		return -ESTALE;
	case 404: /* without S3's code it may be a proxy's, and proves nothing */
	case 408:
	case 409:
	case 429:
		return -EAGAIN;
	default:
		return status >= 300 ? -EINVAL : -EAGAIN;
	}
}

struct server_text {
	char text[ENDPOINT_HOST_SIZE + 128];
};

static struct server_text describe_server(const struct s3_request *request)
{
	const struct s3 *s3 = request->s3;
	const char *proxy = s3->remote.proxy_variable;
	struct server_text server_text;
	struct endpoint server;
	bool bucket_in_name;

	s3_settings_address(&s3->settings, request->region, &server, &bucket_in_name);
	text_format(server_text.text, sizeof(server_text.text), "%s%s%s%s%s",
	            endpoint_scheme(&server), server.name, server.port,
	            proxy ? " through the proxy in " : "", proxy ? proxy : "");
	return server_text;
}

static int explain_transport(const struct s3_request *request, const struct http_transfer *transfer)
{
	struct problem *problem = &request->call->problem;
	struct server_text server = describe_server(request);

	if (transfer->err == -ETIMEDOUT)
		return problem_set(problem, -ETIMEDOUT, "%s did not answer in time", server.text);
	if (transfer->local_err)
		return problem_set(problem, transfer->err, "the request to %s was given up: %s",
		                   server.text, strerror(-transfer->err));
	if (transfer->result == CURLE_PEER_FAILED_VERIFICATION)
		return problem_set(problem, -EACCES,
		                   "the certificate of %s is not trusted (%s); "
		                   "check the host name, "
		                   "or set AWS_CA_BUNDLE to the PEM file of its authority",
		                   server.text, transfer->reason);
	if (transfer->result == CURLE_SSL_CACERT_BADFILE)
		return problem_set(problem, -EACCES,
		                   "the trusted certificates cannot be loaded (%s); "
		                   "set AWS_CA_BUNDLE to a file of PEM certificates",
		                   transfer->reason);
	if (transfer->result == CURLE_SSL_CONNECT_ERROR &&
	    strstr(transfer->reason, "wrong version number"))
		return problem_set(problem, -EINVAL,
		                   "%s does not speak TLS; start --endpoint with http://",
		                   server.text);
	if (transfer->head.status >= 200)
		return problem_set(problem, transfer->err, "the reply from %s broke off: %s",
		                   server.text, transfer->reason);
	return problem_set(problem, transfer->err, "cannot reach %s: %s", server.text,
	                   transfer->reason);
}

static bool has_code(const struct s3_request *request, const char *code)
{
	return strcmp(request->error.code, code) == 0;
}

bool s3_denies_only_request(const struct s3_request *request)
{
	/* The reply to a HEAD has no code. If its credentials are bad, other requests will say so.
	 */
	return request->status == 403 &&
	       (!request->error.code[0] || strstr(request->error.code, "AccessDenied"));
}

static const char *keys_advice(const struct keys *keys)
{
	if (strcmp(keys->source, "environment") == 0)
		return keys->token[0] ? "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
		                        "AWS_SESSION_TOKEN"
		                      : "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
	return "check those credentials, or choose others with --profile";
}

static const char *needed_permission(const struct s3_request *request)
{
	if (request->permission)
		return request->permission;
	if (request->kind == REMOTE_KIND_copy)
		return "s3:GetObject, s3:PutObject, s3:GetObjectTagging and s3:PutObjectTagging";
	if (request->kind == REMOTE_KIND_list)
		return "s3:ListBucket";
	if (request->kind == REMOTE_KIND_delete)
		return request->policy == S3_STEP ? "s3:AbortMultipartUpload" : "s3:DeleteObject";
	return request->policy == S3_READ ? "s3:GetObject" : "s3:PutObject";
}

static void explain_denial(const struct s3_request *request, const char *answer)
{
	struct problem *problem = &request->call->problem;
	const struct keys *keys = &request->keys;
	const char *url = request->s3->remote.url, *cause = NULL;

	if (has_code(request, "InvalidAccessKeyId"))
		cause = "the access key is unknown";
	else if (has_code(request, "SignatureDoesNotMatch"))
		cause = "the secret key is wrong";
	else if (strstr(request->error.code, "Token"))
		cause = "the session token is wrong or has expired";

	if (has_code(request, "RequestTimeTooSkewed"))
		problem_set(problem, 0, "%s refuses this machine's time (%s); set the clock", url,
		            answer);
	else if (!keys->access[0])
		problem_set(problem, 0,
		            "%s does not allow this without credentials (%s); drop --anonymous",
		            url, answer);
	else if (cause)
		problem_set(problem, 0, "%s refuses the credentials (%s): %s (%s); %s", url,
		            keys->source, cause, request->error.code, keys_advice(keys));
	else
		problem_set(problem, 0,
		            "access to %s%s%s is denied with these credentials (%s): %s; "
		            "%s, and that they are allowed %s%s",
		            url, request->key ? "/" : "", request->key ? request->key : "",
		            keys->source, answer, keys_advice(keys), needed_permission(request),
		            request->stores && !request->s3->settings.sse[0] ? ", and need no --sse"
		                                                             : "");
}

static bool quotes_secret(const char *text, const struct keys *keys)
{
	char token_start[24];

	text_copy(token_start, sizeof(token_start), keys->token);
	return (keys->secret[0] && strstr(text, keys->secret)) ||
	       (token_start[0] && strstr(text, token_start));
}

static void explain_reply(const struct s3_request *request, const struct http_transfer *transfer,
                          int err)
{
	const struct reply_error *error = &request->error;
	struct problem *problem = &request->call->problem;
	const char *bucket = request->s3->settings.bucket;
	const char *subject = request->key ? request->key : request->s3->remote.url;
	bool tell = error->message[0] && !quotes_secret(error->message, &request->keys);
	struct server_text server = describe_server(request);
	char answer[sizeof(error->code) + sizeof(error->message) + 16];

	text_format(answer, sizeof(answer), "HTTP %d%s%s%s%s", request->status,
	            error->code[0] ? " " : "", error->code, tell ? ", " : "",
	            tell ? error->message : "");
	if (err == -ENXIO)
		problem_set(problem, 0,
		            "there is no bucket '%s' at %s; "
		            "create it, or check --remote and --endpoint",
		            bucket, server.text);
	else if (request->status / 100 == 3 || has_code(request, "AuthorizationHeaderMalformed"))
		problem_set(problem, 0,
		            "%s does not serve bucket '%s' in region %s (%s); "
		            "check --region and --endpoint",
		            server.text, bucket, request->region, answer);
	else if (err == -EACCES)
		explain_denial(request, answer);
	else if (err == -ENOENT)
		problem_set(problem, 0, "%s is not in the remote (%s)", subject, answer);
	else if (err == -ESTALE)
		remote_stale(request->call, subject);
	else if (request->status == 400 && strstr(buffer_text(&transfer->content), "HTTPS"))
		problem_set(problem, 0, "%s wants TLS; start --endpoint with https://",
		            server.text);
	else
		problem_set(problem, 0, "%s answered %s to a %s of %s%s", server.text, answer,
		            request->method, subject,
		            !request->key && request->status < 429 ? "; check --endpoint" : "");
}

/* Returns whether the reply holds an error document, as even a 200 may. */
static bool read_error(struct s3_request *request, const struct http_transfer *transfer)
{
	struct reply_error *error = &request->error;
	bool found = reply_error(transfer->content.data, transfer->content.length, error);

	request->status = transfer->head.status;
	request->has_request_id = transfer->head.has_request_id;
	request->is_xml = transfer->head.is_xml;
	if (!error->code[0])
		text_copy(error->code, sizeof(error->code), transfer->head.error_code);
	if (transfer->head.region[0])
		text_copy(error->region, sizeof(error->region), transfer->head.region);
	if (!error->server_time)
		error->server_time = transfer->head.date;
	return found;
}

int s3_interpret(struct s3_request *request, const struct http_transfer *transfer)
{
	int err = transfer->err;

	request->stalls += transfer->stalled || transfer->result == CURLE_OPERATION_TIMEDOUT;
	if (err && err != -EBADMSG)
		return explain_transport(request, transfer);
	if (!err && (read_error(request, transfer) || request->status / 100 != 2)) {
		err = s3_errno_for(request->error.code, request->status);
		if (request->status == 404 && !request->error.code[0] &&
		    request->kind == REMOTE_KIND_head)
			err = -ENOENT;
		/* S3 has no code for this. Those of MinIO and of Ceph end alike. */
		if (request->status == 507 || text_ends_with(request->error.code, "QuotaExceeded"))
			request->call->full = true;
		explain_reply(request, transfer, err);
		return err;
	}
	if (!err && request->accept)
		err = request->accept(request, transfer);
	if (err != -EBADMSG)
		return err;
	return problem_set(&request->call->problem, -EAGAIN,
	                   "%s answered a %s of %s with something that is not S3's reply to it",
	                   describe_server(request).text, request->method,
	                   request->key ? request->key : request->s3->remote.url);
}
