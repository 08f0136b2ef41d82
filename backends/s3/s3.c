/* Opening an S3 remote, and the calls that only ask: probe, head and list. */
#include "backends/s3/request.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_WORKERS 8
#define DEFAULT_PART_SIZE (8 * MIB)
#define DEFAULT_THRESHOLD (100 * MIB)
/*
 * For this long after a good reply, a 404 without a body is taken to be about the key, and not
 * about the bucket.
 */
#define BUCKET_TRUST (10 * SECOND)

static void warn_of_proxy(struct s3 *s3)
{
	struct endpoint server;
	bool bucket_in_name;

	s3_settings_address(&s3->settings, s3->region, &server, &bucket_in_name);
	s3->remote.proxy_variable = endpoint_proxy_variable(&server);
	if (s3->remote.proxy_variable)
		log_warn("%s sends all traffic for %s through a proxy; "
		         "if that is not intended, add the host to no_proxy",
		         s3->remote.proxy_variable, server.name);
}

static int s3_open(struct remote *remote, const char *location, const struct remote_config *config,
                   struct problem *problem)
{
	struct s3 *s3 = s3_of(remote);
	const struct s3_settings *settings = &s3->settings;
	unsigned workers = config->upload_workers ? config->upload_workers : DEFAULT_WORKERS;

	s3->part_size = config->part_size ? config->part_size : DEFAULT_PART_SIZE;
	s3->multipart_threshold =
	        config->multipart_threshold ? config->multipart_threshold : DEFAULT_THRESHOLD;
	s3->part_workers = workers > 1 ? workers - 1 : 1;
	if (s3->part_size < S3_PART_MIN || s3->part_size > 5 * GIB)
		return problem_set(problem, -EINVAL, "S3 needs a --part-size from 5 MiB to 5 GiB");
	int err = s3_settings_load(location, config, &s3->settings, problem);

	if (err)
		return err;
	if (http_pool_new(settings->ca_bundle, &s3->pool))
		return problem_set(problem, -ENOMEM, "cannot start libcurl");
	pthread_mutex_init(&s3->lock, NULL);
	semaphore_init(&s3->uploads, workers);
	semaphore_init(&s3->parts, s3->part_workers);
	credentials_init(&s3->credentials, settings, s3->pool, &remote->meter);
	text_copy(s3->region, sizeof(s3->region), settings->region);
	text_format(remote->url, sizeof(remote->url), "s3://%s/%s", settings->bucket,
	            settings->prefix);
	remote->url[strlen(remote->url) - 1] = '\0';
	remote->key_room = REMOTE_KEY_MAX - strlen(settings->prefix);
	warn_of_proxy(s3);
	return 0;
}

static void s3_close(struct remote *remote)
{
	struct s3 *s3 = s3_of(remote);

	if (!s3->pool)
		return;
	credentials_destroy(&s3->credentials);
	semaphore_destroy(&s3->parts);
	semaphore_destroy(&s3->uploads);
	pthread_mutex_destroy(&s3->lock);
	http_pool_free(s3->pool);
}

static const char *s3_credentials_source(struct remote *remote)
{
	return credentials_source(&s3_of(remote)->credentials);
}

static int s3_address(struct remote *remote, struct remote_call *call,
                      char out[REMOTE_ADDRESS_SIZE])
{
	const struct s3_settings *settings = &s3_of(remote)->settings;
	const struct endpoint *server = &settings->endpoint;

	(void)call;
	/* On AWS a bucket's name is unique, whichever region is asked first. */
	if (settings->custom)
		text_format(out, REMOTE_ADDRESS_SIZE, "%s%s%s%s", endpoint_scheme(server),
		            server->name, server->port, server->path);
	else
		text_copy(out, REMOTE_ADDRESS_SIZE, "AWS");
	return 0;
}

struct paging {
	const struct remote_listing *listing;
	char prefix[2 * REMOTE_KEY_MAX]; /* with the remote's own */
	struct reply_page page;
};

static int accept_page(struct s3_request *request, const struct http_transfer *reply)
{
	struct paging *paging = request->context;
	struct reply_page *page = &paging->page;
	const char *token = paging->listing->token;

	reply_page_free(page);
	int err = reply_page(reply->content.data, reply->content.length, page);

	if (!err && token && page->token && strcmp(token, page->token) == 0)
		return -EBADMSG; /* the listing would never end */
	for (size_t i = 0; !err && i < reply_page_count(page); i++) {
		const char *key = reply_page_key(page, i);

		if (*key && !text_starts_with(key, paging->prefix))
			err = -EBADMSG;
	}
	return err;
}

/* Free the page whatever the result. */
static int fetch_page(struct s3 *s3, struct remote_call *call, enum s3_policy policy,
                      struct paging *paging, int *status)
{
	const struct remote_listing *listing = paging->listing;
	struct s3_request request = {.kind = REMOTE_KIND_list,
	                             .policy = policy,
	                             .method = "GET",
	                             .accept = accept_page,
	                             .context = paging};
	struct buffer *query = &request.query;
	char after[2 * REMOTE_KEY_MAX];

	text_format(paging->prefix, sizeof(paging->prefix), "%s%s", s3->settings.prefix,
	            listing->prefix);
	if (listing->token)
		buffer_add_parameter(query, "continuation-token", listing->token);
	if (listing->shallow)
		buffer_add_parameter(query, "delimiter", "/");
	buffer_add_parameter(query, "encoding-type", "url");
	buffer_add_parameter(query, "list-type", "2");
	if (listing->max_keys)
		buffer_format(query, "&max-keys=%u", (unsigned)min_u64(listing->max_keys, 1000));
	buffer_add_parameter(query, "prefix", paging->prefix);
	if (listing->start_after && *listing->start_after && !listing->token &&
	    text_format(after, sizeof(after), "%s%s", s3->settings.prefix, listing->start_after))
		buffer_add_parameter(query, "start-after", after);
	int err = s3_perform(s3, call, &request);

	*status = request.status;
	/*
	 * Some gateways answer 404 for an empty prefix, but that does not prove that it is empty.
	 */
	return err == -ENOENT || err == -ESTALE ? -EAGAIN : refused_if_unsupported(err);
}

static int s3_list(struct remote *remote, struct remote_call *call, struct remote_listing *listing)
{
	struct s3 *s3 = s3_of(remote);
	struct paging paging = {.listing = listing};
	size_t skipped = strlen(s3->settings.prefix);
	int status, err = fetch_page(s3, call, S3_LIST, &paging, &status);

	for (size_t i = 0; !err && i < reply_page_count(&paging.page); i++) {
		const struct reply_entry *entry = reply_page_entry(&paging.page, i);
		const char *key = reply_page_key(&paging.page, i);

		if (strlen(key) > skipped) /* the prefix's own marker is no key of ours */
			err = listing->visit(listing->context, key + skipped,
			                     entry->is_prefix ? NULL : &entry->object);
	}
	if (!err) {
		free(listing->token);
		listing->token = paging.page.token;
		paging.page.token = NULL;
	}
	reply_page_free(&paging.page);
	return err;
}

/*
 * Probes with a listing rather than HeadBucket, because a listing's errors have a body, and a
 * policy may allow only the prefix.
 */
static int s3_probe(struct remote *remote, struct remote_call *call)
{
	const struct remote_listing listing = {.prefix = "", .shallow = true, .max_keys = 1};
	struct paging paging = {.listing = &listing};
	int status, err = fetch_page(s3_of(remote), call, S3_READ, &paging, &status);

	reply_page_free(&paging.page);
	return err == -EAGAIN && status == 404 ? -ENXIO : err;
}

static int accept_head(struct s3_request *request, const struct http_transfer *reply)
{
	struct remote_object unused;

	*(struct reply_head *)request->context = reply->head;
	return reply_object(&reply->head, &unused);
}

/* Whether a 404 with no body looks like the server's own, and the bucket was there a moment ago. */
static bool is_about_key(struct s3 *s3, const struct s3_request *request)
{
	pthread_mutex_lock(&s3->lock);
	bool seen = s3->bucket_seen_at && clock_now() - s3->bucket_seen_at < BUCKET_TRUST;
	bool genuine = s3->gives_request_ids ? request->has_request_id : request->is_xml;

	pthread_mutex_unlock(&s3->lock);
	return seen && genuine;
}

static int head_once(struct s3 *s3, struct remote_call *call, const char *key,
                     struct reply_head *head, bool *unexplained)
{
	struct s3_request request = {.kind = REMOTE_KIND_head,
	                             .policy = S3_READ,
	                             .method = "HEAD",
	                             .key = key,
	                             .accept = accept_head,
	                             .context = head};
	int err = s3_perform(s3, call, &request);

	*unexplained = request.status / 100 == 4 && !request.error.code[0] &&
	               !(err == -ENOENT && is_about_key(s3, &request));
	return refused_if_unsupported(err);
}

/*
 * Returns -ENOENT if a listing agrees that the key is absent. One entry is enough, because a key
 * sorts first among those that start with it.
 */
static int confirm_absence(struct s3 *s3, struct remote_call *call, const char *key)
{
	const struct remote_listing listing = {.prefix = key, .max_keys = 1};
	struct remote_call own = {.cancel = call->cancel};
	struct paging paging = {.listing = &listing};
	int status, err = fetch_page(s3, &own, S3_READ, &paging, &status);
	bool listed = !err && reply_page_count(&paging.page) &&
	              strcmp(reply_page_key(&paging.page, 0), paging.prefix) == 0;

	reply_page_free(&paging.page);
	if (err)
		return problem_set(&call->problem, err == -EAGAIN && status == 404 ? -ENXIO : err,
		                   "%s", own.problem.text);
	return listed ? problem_set(&call->problem, -EAGAIN,
	                            "a HEAD of %s got a 404, but the bucket lists it; "
	                            "look for a proxy that answers in its place",
	                            key)
	              : -ENOENT;
}

int s3_head(struct s3 *s3, struct remote_call *call, const char *key, struct remote_object *out)
{
	struct reply_head head = {0};
	bool unexplained;
	int err = head_once(s3, call, key, &head, &unexplained);

	/* The reply to a HEAD has no body, so a wrong region looks like a bad key. */
	if (unexplained && err == -EINVAL) {
		struct remote_call probe = {.cancel = call->cancel};
		int cause = s3_probe(&s3->remote, &probe);

		if (cause)
			return problem_set(&call->problem, cause, "%s", probe.problem.text);
		err = head_once(s3, call, key, &head, &unexplained);
	}
	/* For the same reason, a missing bucket or a proxy's 404 looks like a missing key. */
	if (unexplained && err == -ENOENT)
		err = confirm_absence(s3, call, key);
	if (err == -ENOENT)
		meter_good_reply(&s3->remote.meter);
	return err ? err : reply_object(&head, out);
}

int s3_foreign_headers(struct s3 *s3, struct remote_call *call, const char *key,
                       struct foreign_headers *out)
{
	struct reply_head head = {0};
	bool unexplained;
	int err = head_once(s3, call, key, &head, &unexplained);

	*out = head.foreign;
	/* The next attempt begins with s3_head(), which can tell what such an error means. */
	return err && unexplained ? -EAGAIN : err;
}

static int head_op(struct remote *remote, struct remote_call *call, const char *key,
                   struct remote_object *out)
{
	return s3_head(s3_of(remote), call, key, out);
}

const struct remote_ops s3_ops = {
        .scheme = "s3://",
        .size = sizeof(struct s3),
        .check_ttl = SECOND,
        .open = s3_open,
        .close = s3_close,
        .credentials_source = s3_credentials_source,
        .address = s3_address,
        .probe = s3_probe,
        .head = head_op,
        .get = s3_get,
        .put = s3_put,
        .copy = s3_copy,
        .remove = s3_remove,
        .list = s3_list,
        .abort = s3_abort,
        .abort_strays = s3_abort_strays,
};
