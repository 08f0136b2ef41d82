/* The sources of credentials that are servers: STS, a container's agent, and the instance's. */
#include "backends/remote/ops.h"
#include "backends/s3/environment.h"
#include "backends/s3/providers.h"
#include "backends/s3/sigv4.h"
#include "backends/s3/xml.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <string.h>

#define SERVICE_TIMEOUT (10 * SECOND)
/* The timeout is short, because outside EC2 nothing answers and a mount should fail promptly. */
#define INSTANCE_TIMEOUT SECOND
#define INSTANCE_SOURCE "instance metadata"
#define INSTANCE_ROLES "/latest/meta-data/iam/security-credentials/"
#define FORM_TYPE "application/x-www-form-urlencoded; charset=utf-8"

static bool is_transient(int status)
{
	return status == 429 || status >= 500;
}

/* Fails unless the reply is a 200. */
static int ask(const struct key_search *search, const char *whom, struct http_transfer *transfer)
{
	struct reply_error error;

	transfer->content_max = PROVIDER_REPLY_MAX;
	int err = http_run(search->pool, transfer, search->cancel), status = transfer->head.status;

	if (err == -EINTR || err == -ETIMEDOUT)
		return problem_set(search->problem, err, "gave up waiting for %s", whom);
	if (err && transfer->result == CURLE_PEER_FAILED_VERIFICATION)
		err = -EACCES;
	if (err)
		return problem_set(search->problem, err, "cannot get credentials from %s: %s", whom,
		                   transfer->reason);
	if (status == 200)
		return 0;
	/* Report only the error's code, because its message may quote the token. */
	reply_error(transfer->content.data, transfer->content.length, &error);
	if (is_transient(status) || strcmp(error.code, "Throttling") == 0 ||
	    strcmp(error.code, "IDPCommunicationError") == 0)
		return problem_set(search->problem, -EAGAIN,
		                   "%s cannot give credentials just now (HTTP %d)", whom, status);
	return problem_set(search->problem, -EACCES,
	                   "%s refused to give credentials (HTTP %d%s%s); "
	                   "check the role and who may assume it",
	                   whom, status, error.code[0] ? " " : "", error.code);
}

static int read_token(const struct key_search *search, const char *path, char out[KEYS_TOKEN_SIZE])
{
	char full[PATH_MAX], text[KEYS_TOKEN_SIZE];
	int err = profile_paths_resolve(&search->settings->paths, path, full)
	                  ? io_read_text(AT_FDCWD, full, text, sizeof(text))
	                  : -ENAMETOOLONG;

	if (err)
		return problem_set(
		        search->problem, -EACCES,
		        "cannot read the token file %s: %s; check its path and permissions", full,
		        strerror(-err));
	text_copy_trimmed(out, KEYS_TOKEN_SIZE, text);
	return 0;
}

static int sign_form(const struct key_search *search, const struct endpoint *server,
                     const struct buffer *form, const struct keys *caller,
                     struct http_transfer *transfer)
{
	char host[ENDPOINT_HOST_SIZE + 8], path[sizeof(server->path) + 1];
	char date[SIGV4_DATE_SIZE], hash[SIGV4_HASH_SIZE];
	const struct header headers[] = {
	        {"host", host}, {"x-amz-date", date}, {"x-amz-security-token", caller->token}};
	const struct sigv4_request request = {
	        .method = "POST",
	        .path = path,
	        .query = "",
	        .headers = headers,
	        .header_count = COUNT_OF(headers) - !caller->token[0],
	        .payload_hash = hash,
	        .date = date,
	        .region = search->settings->region,
	        .service = "sts",
	        .access_key = caller->access,
	        .secret_key = caller->secret,
	};

	text_format(host, sizeof(host), "%s%s", server->name, server->port);
	text_format(path, sizeof(path), "%s/", server->path);
	sigv4_date(search->now, date);
	int err = sigv4_hash(form->data, form->length, hash);

	return err ? err : http_add_signed_headers(transfer, &request);
}

static int keys_from_xml(const struct key_search *search, const char *source,
                         const struct buffer *xml, struct keys *out)
{
	struct keys given;
	char expiry[64];
	const struct xml_field fields[] = {
	        {"AccessKeyId", given.access, sizeof(given.access)},
	        {"SecretAccessKey", given.secret, sizeof(given.secret)},
	        {"SessionToken", given.token, sizeof(given.token)},
	        {"Expiration", expiry, sizeof(expiry)},
	        {0},
	};
	const struct key_texts texts = {given.access, given.secret, given.token, expiry};

	if (xml_read_fields(xml->data, xml->length, NULL, fields) || !given.access[0])
		return problem_set(search->problem, -EAGAIN,
		                   "STS answered, but with no credentials");
	int err = keys_fill(search, source, &texts, out);

	explicit_bzero(&given, sizeof(given));
	return err;
}

/* Completes the form, and sends it signed by `caller`, or unsigned if that is NULL. */
static int ask_sts(const struct key_search *search, const struct role *role, struct buffer *form,
                   const struct keys *caller, struct keys *out)
{
	struct endpoint server;
	struct http_transfer transfer = {.method = "POST", .stall_timeout = SERVICE_TIMEOUT};

	if (!role->endpoint.value)
		endpoint_of_sts(search->settings->region, search->settings->sts_variant, &server);
	else if (endpoint_parse(role->endpoint.value, role->endpoint.origin, &server,
	                        search->problem))
		return -EACCES;
	buffer_add_parameter(form, "Version", "2011-06-15");
	buffer_add_parameter(form, "RoleArn", role->arn);
	buffer_add_parameter(form, "RoleSessionName",
	                     role->session_name ? role->session_name : "tierfs");
	if (role->duration)
		buffer_add_parameter(form, "DurationSeconds", role->duration);
	if (form->failed)
		return -ENOMEM;
	const struct http_body body = http_text_body(form);

	transfer.body = &body;
	buffer_format(&transfer.url, "%s%s%s%s/", endpoint_scheme(&server), server.name,
	              server.port, server.path);
	http_add_header(&transfer, "content-type", FORM_TYPE);
	int err = caller ? sign_form(search, &server, form, caller, &transfer) : 0;

	if (!err)
		err = ask(search, "STS", &transfer);
	if (!err)
		err = keys_from_xml(search, caller ? "assumed role" : "web identity",
		                    &transfer.content, out);
	http_release(&transfer);
	return err;
}

int keys_from_role(const struct key_search *search, const struct role *role,
                   const struct keys *caller, struct keys *out)
{
	struct buffer form = {0};

	buffer_add_parameter(&form, "Action", "AssumeRole");
	if (role->external_id)
		buffer_add_parameter(&form, "ExternalId", role->external_id);
	int err = ask_sts(search, role, &form, caller, out);

	buffer_free(&form);
	return err;
}

int keys_from_web_identity(const struct key_search *search, const struct role *role,
                           const char *token_file, struct keys *out)
{
	char token[KEYS_TOKEN_SIZE];
	struct buffer form = {0};
	int err = read_token(search, token_file, token);

	if (err)
		return err;
	buffer_add_parameter(&form, "Action", "AssumeRoleWithWebIdentity");
	buffer_add_parameter(&form, "WebIdentityToken", token);
	err = ask_sts(search, role, &form, NULL, out);
	buffer_free(&form);
	return err;
}

/* The token goes to this server, so without TLS it has to be the container's own agent. */
static int check_container_url(const struct key_search *search, const char *url)
{
	static const char *const agents[] = {"169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"};
	const char *origin = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
	char without_query[1024];
	struct endpoint server;

	text_copy_part(without_query, sizeof(without_query), url, strcspn(url, "?"));
	if (endpoint_parse(without_query, origin, &server, search->problem))
		return -EACCES;
	bool trusted = server.secure || endpoint_is_loopback(&server);

	for (size_t i = 0; i < COUNT_OF(agents); i++)
		trusted |= strcmp(server.name, agents[i]) == 0;
	if (trusted)
		return 0;
	return problem_set(search->problem, -EACCES,
	                   "%s names %s over plain HTTP; use https://, or a loopback address",
	                   origin, server.name);
}

static int add_container_token(const struct key_search *search, struct http_transfer *transfer)
{
	const char *file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
	const char *text = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN");
	char token[KEYS_TOKEN_SIZE] = "";
	int err = file ? read_token(search, file, token) : 0;

	if (!file && text)
		text_copy_trimmed(token, sizeof(token), text);
	if (strpbrk(token, "\r\n"))
		return problem_set(
		        search->problem, -EACCES,
		        "the container's authorization token has a line break in it; remove that");
	if (token[0])
		http_add_header(transfer, "authorization", token);
	return err;
}

int keys_from_container(const struct key_search *search, struct keys *out)
{
	const char *relative = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
	const char *full = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
	struct http_transfer transfer = {
	        .method = "GET", .direct = true, .stall_timeout = SERVICE_TIMEOUT};
	int err = 0;

	if (relative) {
		buffer_format(&transfer.url, "http://169.254.170.2/%s",
		              relative + (*relative == '/'));
	} else if (full) {
		buffer_add_text(&transfer.url, full);
		err = check_container_url(search, full);
	} else {
		return -ENOENT;
	}
	if (!err)
		err = add_container_token(search, &transfer);
	if (!err)
		err = ask(search, "the container's agent", &transfer);
	if (!err)
		err = keys_from_json(search, "container", &transfer.content, out);
	http_release(&transfer);
	return err;
}

/* Requests `path`, or a session token if `token` is NULL. The reply replaces `answer`. */
static int ask_instance(const struct key_search *search, const struct endpoint *server,
                        const char *token, const char *path, struct buffer *answer)
{
	struct http_transfer transfer = {
	        .method = token ? "GET" : "PUT", .direct = true, .stall_timeout = INSTANCE_TIMEOUT};

	buffer_format(&transfer.url, "%s%s%s%s", endpoint_scheme(server), server->name,
	              server->port, server->path);
	buffer_add_path(&transfer.url, path);
	if (token)
		http_add_header(&transfer, "x-aws-ec2-metadata-token", token);
	else
		http_add_header(&transfer, "x-aws-ec2-metadata-token-ttl-seconds", "60");
	int err = ask(search, "the instance metadata service", &transfer);

	buffer_free(answer);
	*answer = transfer.content;
	transfer.content = (struct buffer){0};
	http_release(&transfer);
	return err;
}

static void take_first_line(char *out, size_t size, const struct buffer *answer)
{
	const char *text = buffer_text(answer);

	text_copy_part(out, size, text, strcspn(text, "\r\n"));
}

static int keys_of_instance_role(const struct key_search *search, const struct endpoint *server,
                                 struct keys *out)
{
	char token[1024], role[256], path[sizeof(INSTANCE_ROLES) + sizeof(role)];
	struct buffer answer = {0};
	int err = ask_instance(search, server, NULL, "/latest/api/token", &answer);

	take_first_line(token, sizeof(token), &answer);
	if (!err)
		err = ask_instance(search, server, token, INSTANCE_ROLES, &answer);
	take_first_line(role, sizeof(role), &answer);
	text_format(path, sizeof(path), INSTANCE_ROLES "%s", role);
	if (!err)
		err = ask_instance(search, server, token, path, &answer);
	if (!err)
		err = keys_from_json(search, INSTANCE_SOURCE, &answer, out);
	buffer_free(&answer);
	return err;
}

int keys_from_instance(const struct key_search *search, struct keys *out)
{
	const char *origin = "AWS_EC2_METADATA_SERVICE_ENDPOINT", *url = variable(origin);
	struct endpoint server;

	/* An instance's role is for AWS, and its token should not go to anybody else's server. */
	if ((search->settings->custom && !endpoint_is_aws_s3(&search->settings->endpoint)) ||
	    is_true(variable("AWS_EC2_METADATA_DISABLED")))
		return -ENOENT;
	if (endpoint_parse(url ? url : "http://169.254.169.254", origin, &server, search->problem))
		return -EACCES;
	int err = keys_of_instance_role(search, &server, out);
	bool worked_before =
	        search->last_source && strcmp(search->last_source, INSTANCE_SOURCE) == 0;

	return is_outage(err) && !worked_before ? -ENOENT : err;
}
