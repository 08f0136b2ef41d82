#include "backends/s3/http.h"

#include "backends/curl/curl.h"
#include "util/io.h"
#include "util/text.h"

#include <assert.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define IDLE_SESSIONS_MAX 64
#define CONNECTIONS_PER_SESSION 2L
#define SOCKET_BUFFER (256L * 1024)
#define CONNECT_TIMEOUT_MS 5000L
/* S3 drops a connection that has been idle for about 20 s. */
#define IDLE_CONNECTION_SECONDS 15L
/* A transfer that moves less than this within its stall timeout counts as stalled. */
#define PROGRESS_STEP KIB

struct http_pool {
	char *ca_bundle;
	bool lazy_certificates;
	pthread_mutex_t lock;           /* guards idle and idle_count */
	CURLM *idle[IDLE_SESSIONS_MAX]; /* a stack, so that the warmest connections are reused */
	size_t idle_count;
};

static int is_hash_link(void *context, int folder_fd, const char *name)
{
	(void)context;
	(void)folder_fd;
	return text_ends_with(name, ".0");
}

/*
 * Every connection parses the system's bundle for itself, which costs tens of milliseconds and a
 * megabyte. A folder of the same certificates by hash lets OpenSSL load only the one it needs.
 */
static bool has_hashed_certificates(void)
{
	const curl_version_info_data *info = curl_version_info(CURLVERSION_NOW);

	/* Before libcurl 7.70 the structure ends before `capath`. */
	return info->age >= CURLVERSION_SEVENTH && info->ssl_version &&
	       text_starts_with(info->ssl_version, "OpenSSL") && info->capath &&
	       io_each_entry(AT_FDCWD, info->capath, is_hash_link, NULL) == 1;
}

int http_pool_new(const char *ca_bundle, struct http_pool **out)
{
	struct http_pool *pool = libcurl_start() ? NULL : calloc(1, sizeof(*pool));

	if (!pool)
		return -ENOMEM;
	pool->ca_bundle = strdup(ca_bundle ? ca_bundle : "");
	if (!pool->ca_bundle) {
		free(pool);
		return -ENOMEM;
	}
	pool->lazy_certificates = has_hashed_certificates();
	pthread_mutex_init(&pool->lock, NULL);
	*out = pool;
	return 0;
}

void http_pool_free(struct http_pool *pool)
{
	if (!pool)
		return;
	while (pool->idle_count)
		curl_multi_cleanup(pool->idle[--pool->idle_count]);
	pthread_mutex_destroy(&pool->lock);
	free(pool->ca_bundle);
	free(pool);
}

CURLM *http_session_get(struct http_pool *pool)
{
	pthread_mutex_lock(&pool->lock);
	CURLM *session = pool->idle_count ? pool->idle[--pool->idle_count] : NULL;

	pthread_mutex_unlock(&pool->lock);
	if (session)
		return session;
	session = curl_multi_init();
	if (session)
		curl_multi_setopt(session, CURLMOPT_MAXCONNECTS, CONNECTIONS_PER_SESSION);
	return session;
}

void http_session_put(struct http_pool *pool, CURLM *session)
{
	pthread_mutex_lock(&pool->lock);
	bool kept = pool->idle_count < IDLE_SESSIONS_MAX;

	if (kept)
		pool->idle[pool->idle_count++] = session;
	pthread_mutex_unlock(&pool->lock);
	if (!kept)
		curl_multi_cleanup(session);
}

static void add_line(struct http_transfer *transfer, const char *line)
{
	struct curl_slist *headers = curl_slist_append(transfer->headers, line);

	if (headers)
		transfer->headers = headers;
	else
		transfer->broken = true;
}

void http_add_header(struct http_transfer *transfer, const char *name, const char *value)
{
	struct buffer line = {0};

	if (strpbrk(value, "\r\n")) {
		transfer->err = -EINVAL;
		/* Quote only the name, because the value may be a secret. */
		text_format(transfer->reason, sizeof(transfer->reason),
		            "the request's %s header has a line break in it", name);
		return;
	}
	buffer_format(&line, "%s: %s", name, value);
	if (line.failed)
		transfer->broken = true;
	else
		add_line(transfer, line.data);
	buffer_free(&line);
}

int http_add_signed_headers(struct http_transfer *transfer, const struct sigv4_request *request)
{
	struct buffer authorization = {0};

	for (size_t i = 0; i < request->header_count; i++)
		http_add_header(transfer, request->headers[i].name, request->headers[i].value);
	if (!request->access_key[0])
		return 0;
	int err = sigv4_authorization(request, &authorization);

	if (!err)
		http_add_header(transfer, "authorization", authorization.data);
	buffer_free(&authorization);
	return err;
}

static bool request_is_out(const struct http_transfer *transfer)
{
	return transfer->sends && (!transfer->body || transfer->body_at == transfer->body->size);
}

static void note_progress(struct http_transfer *transfer, size_t bytes)
{
	transfer->unmarked += bytes;
	if (transfer->unmarked >= PROGRESS_STEP || transfer->answer_timeout) {
		transfer->unmarked = 0;
		transfer->marked_at = clock_now();
	}
	if (transfer->meter)
		meter_progress(transfer->meter);
}

/* Time inside the caller's callbacks is not the remote's silence. */
static void set_waiting(const struct http_transfer *transfer, bool waiting)
{
	if (transfer->meter)
		(waiting ? meter_wait_begin : meter_wait_end)(transfer->meter);
}

static bool failed_here(struct http_transfer *transfer, int err)
{
	if (err && !transfer->err) {
		transfer->err = err;
		transfer->local_err = true;
	}
	return err != 0;
}

static bool is_streamed(const struct http_transfer *transfer)
{
	return transfer->begin && transfer->head.status / 100 == 2;
}

/*
 * The server wrote its Date at some moment of the transfer, which gives a range for its time now.
 * Our estimate moves only as far as needed to lie in that range.
 */
static void note_date(const struct http_transfer *transfer)
{
	int64_t earliest = transfer->head.date + SECOND / 2;
	int64_t latest = earliest + clock_now() - transfer->started_at;
	int64_t believed = meter_clock(transfer->meter);

	meter_saw_clock(transfer->meter, believed < earliest ? earliest
	                                 : believed > latest ? latest
	                                                     : believed);
}

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
	struct http_transfer *transfer = context;
	size_t length = size * count;
	bool last = length && (line[0] == '\r' || line[0] == '\n');

	reply_head_line(&transfer->head, line, length);
	if (!last)
		return length;
	note_progress(transfer, transfer->head.status >= 200 ? PROGRESS_STEP : 0);
	if (transfer->meter && transfer->head.date)
		note_date(transfer);
	return is_streamed(transfer) && failed_here(transfer, transfer->begin(transfer)) ? 0
	                                                                                 : length;
}

static size_t on_content(char *data, size_t size, size_t count, void *context)
{
	struct http_transfer *transfer = context;
	size_t length = size * count;
	int err = 0;

	transfer->received += length;
	if (length && !transfer->burst)
		set_waiting(transfer, false);
	transfer->burst += length;
	if (is_streamed(transfer)) {
		err = transfer->receive(transfer, data, length);
	} else if (transfer->content.length + length > transfer->content_max) {
		transfer->err = -EAGAIN;
		return 0;
	} else {
		buffer_add(&transfer->content, data, length);
		err = transfer->content.failed ? -ENOMEM : 0;
	}
	return failed_here(transfer, err) ? 0 : length;
}

/*
 * libcurl delivers what it has read in pieces of 16 KiB. Reading the clock and updating the shared
 * meter for each would cost nearly as much as copying it, so that is done once for them all.
 */
static void end_burst(struct http_transfer *transfer)
{
	if (!transfer->burst)
		return;
	set_waiting(transfer, true);
	note_progress(transfer, transfer->burst);
	transfer->burst = 0;
}

static size_t on_body_wanted(char *buffer, size_t size, size_t count, void *context)
{
	struct http_transfer *transfer = context;
	const struct http_body *body = transfer->body;
	size_t length = body ? min_u64(size * count, body->size - transfer->body_at) : 0;

	if (!length)
		return 0;
	set_waiting(transfer, false);
	ssize_t got = body->read(body->context, transfer->body_at, buffer, length);

	set_waiting(transfer, true);
	if (failed_here(transfer, got < 0 ? (int)got : 0))
		return CURL_READFUNC_ABORT;
	/* The first piece only fills the socket's buffer, which says nothing about the remote. */
	if (transfer->body_at)
		note_progress(transfer, (size_t)got);
	else
		transfer->marked_at = clock_now();
	transfer->body_at += (uint64_t)got;
	transfer->sent += (uint64_t)got;
	transfer->complete += transfer->body_at == body->size;
	return (size_t)got;
}

static int on_rewind(void *context, curl_off_t offset, int origin)
{
	struct http_transfer *transfer = context;

	if (offset != 0 || origin != SEEK_SET)
		return CURL_SEEKFUNC_FAIL;
	transfer->body_at = 0;
	return CURL_SEEKFUNC_OK;
}

/* The trace is the only place where every version of libcurl shows each time it sends a request. */
static int on_trace(CURL *easy, curl_infotype type, char *data, size_t length, void *context)
{
	struct http_transfer *transfer = context;

	(void)easy;
	if (type != CURLINFO_HEADER_OUT)
		return 0;
	size_t word = strlen(transfer->method);

	if (length > word && memcmp(data, transfer->method, word) == 0 && data[word] == ' ') {
		transfer->sends++;
		transfer->complete += !transfer->body || !transfer->body->size;
	}
	return 0;
}

static int on_socket(void *context, curl_socket_t fd, curlsocktype purpose)
{
	(void)context;
	(void)purpose;
	return fcntl(fd, F_SETFD, FD_CLOEXEC) ? CURL_SOCKOPT_ERROR : CURL_SOCKOPT_OK;
}

/* Returns whether an option was set, and otherwise ends the transfer with the reason. */
static bool took_option(struct http_transfer *transfer, const char *name, CURLcode result)
{
	if (result == CURLE_OUT_OF_MEMORY) {
		failed_here(transfer, -ENOMEM);
	} else if (result) {
		transfer->err = -EINVAL;
		text_format(transfer->reason, sizeof(transfer->reason),
		            "libcurl %s refuses %s (%s); install a newer or fuller build of it",
		            curl_version_info(CURLVERSION_NOW)->version, name,
		            curl_easy_strerror(result));
	}
	return !result;
}

static CURLcode unless_unknown(CURLcode result)
{
	return result == CURLE_UNKNOWN_OPTION || result == CURLE_NOT_BUILT_IN ? CURLE_OK : result;
}

/*
 * The libcurl that runs may be older than the one that tierfs was built with. An option that only
 * tunes a transfer is therefore left out where it is unknown.
 */
#define REQUIRE(option, value) took_option(transfer, #option, curl_easy_setopt(easy, option, value))
#define PREFER(option, value) \
	took_option(transfer, #option, unless_unknown(curl_easy_setopt(easy, option, value)))

static bool set_callbacks(CURL *easy, struct http_transfer *transfer)
{
	return REQUIRE(CURLOPT_PRIVATE, transfer) &&
	       REQUIRE(CURLOPT_ERRORBUFFER, transfer->reason) &&
	       REQUIRE(CURLOPT_HEADERFUNCTION, on_header) &&
	       REQUIRE(CURLOPT_HEADERDATA, transfer) &&
	       REQUIRE(CURLOPT_WRITEFUNCTION, on_content) && REQUIRE(CURLOPT_WRITEDATA, transfer) &&
	       REQUIRE(CURLOPT_READFUNCTION, on_body_wanted) &&
	       REQUIRE(CURLOPT_READDATA, transfer) && REQUIRE(CURLOPT_SEEKFUNCTION, on_rewind) &&
	       REQUIRE(CURLOPT_SEEKDATA, transfer) && REQUIRE(CURLOPT_SOCKOPTFUNCTION, on_socket) &&
	       REQUIRE(CURLOPT_DEBUGFUNCTION, on_trace) && REQUIRE(CURLOPT_DEBUGDATA, transfer) &&
	       REQUIRE(CURLOPT_VERBOSE, 1L);
}

static bool set_connection(CURL *easy, const struct http_pool *pool, struct http_transfer *transfer)
{
	/* A libcurl that knows no proxies always goes direct. */
	if (transfer->direct && !PREFER(CURLOPT_PROXY, ""))
		return false;
	if (pool->ca_bundle[0] ? !REQUIRE(CURLOPT_CAINFO, pool->ca_bundle)
	                       : pool->lazy_certificates && !PREFER(CURLOPT_CAINFO, (char *)NULL))
		return false;
	/*
	 * Use HTTP/1.1, because S3's throughput comes from a connection for each parallel request.
	 */
	return REQUIRE(CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
	       REQUIRE(CURLOPT_NOSIGNAL, 1L) &&
	       REQUIRE(CURLOPT_CONNECTTIMEOUT_MS, CONNECT_TIMEOUT_MS) &&
	       PREFER(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L) && PREFER(CURLOPT_TCP_KEEPALIVE, 1L) &&
	       PREFER(CURLOPT_MAXAGE_CONN, IDLE_CONNECTION_SECONDS) &&
	       PREFER(OPTION_QUICK_EXIT, 1L);
}

static bool set_request(CURL *easy, struct http_transfer *transfer)
{
	bool reads = strcmp(transfer->method, "GET") == 0;
	bool sends = strcmp(transfer->method, "PUT") == 0 || strcmp(transfer->method, "POST") == 0;
	curl_off_t size = transfer->body ? (curl_off_t)transfer->body->size : 0;

	if (reads && !PREFER(CURLOPT_BUFFERSIZE, SOCKET_BUFFER))
		return false;
	if (sends && !(REQUIRE(CURLOPT_UPLOAD, 1L) && REQUIRE(CURLOPT_INFILESIZE_LARGE, size) &&
	               PREFER(CURLOPT_UPLOAD_BUFFERSIZE, SOCKET_BUFFER)))
		return false;
	if (strcmp(transfer->method, "HEAD") == 0 && !REQUIRE(CURLOPT_NOBODY, 1L))
		return false;
	return REQUIRE(CURLOPT_URL, transfer->url.data) && REQUIRE(CURLOPT_PATH_AS_IS, 1L) &&
	       REQUIRE(CURLOPT_CUSTOMREQUEST, transfer->method) &&
	       REQUIRE(CURLOPT_USERAGENT, "tierfs") &&
	       REQUIRE(CURLOPT_HTTPHEADER, transfer->headers);
}

void http_start(struct http_pool *pool, CURLM *session, struct http_transfer *transfer)
{
	if (transfer->err) {
		transfer->done = true;
		return;
	}
	add_line(transfer, transfer->expect_continue ? "Expect: 100-continue" : "Expect:");
	CURL *easy = transfer->broken || transfer->url.failed ? NULL : curl_easy_init();

	if (!easy || !set_callbacks(easy, transfer) || !set_connection(easy, pool, transfer) ||
	    !set_request(easy, transfer) || curl_multi_add_handle(session, easy)) {
		curl_easy_cleanup(easy);
		failed_here(transfer, -ENOMEM);
		transfer->done = true;
		return;
	}
	transfer->easy = easy;
	transfer->started_at = transfer->marked_at = clock_now();
	set_waiting(transfer, true);
}

static void end(CURLM *session, struct http_transfer *transfer)
{
	curl_multi_remove_handle(session, transfer->easy);
	curl_easy_cleanup(transfer->easy);
	transfer->easy = NULL;
	transfer->done = true;
	set_waiting(transfer, false);
}

void http_stop(CURLM *session, struct http_transfer *transfer, int err)
{
	if (!transfer->easy)
		return;
	failed_here(transfer, err);
	end(session, transfer);
}

static void end_with(CURLM *session, struct http_transfer *transfer, CURLcode result)
{
	end(session, transfer);
	transfer->result = result;
	if (transfer->err && !transfer->local_err)
		text_copy(transfer->reason, sizeof(transfer->reason), "the reply is far too long");
	if (transfer->err || (!result && transfer->head.status >= 200))
		return;
	transfer->err = result == CURLE_OUT_OF_MEMORY ? -ENOMEM : -EAGAIN;
	/* libcurl may quote a proxy's URL, password and all. */
	if (!transfer->reason[0] || strchr(transfer->reason, '@'))
		text_copy(transfer->reason, sizeof(transfer->reason),
		          result ? curl_easy_strerror(result) : "the reply is not HTTP");
}

static bool end_finished(CURLM *session)
{
	const CURLMsg *message;
	bool any = false;
	int left;

	while ((message = curl_multi_info_read(session, &left))) {
		char *transfer = NULL;

		if (message->msg != CURLMSG_DONE ||
		    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &transfer))
			continue;
		end_with(session, (struct http_transfer *)(void *)transfer, message->data.result);
		any = true;
	}
	return any;
}

static bool end_if_stalled(CURLM *session, struct http_transfer *transfer)
{
	int64_t limit = transfer->answer_timeout && request_is_out(transfer)
	                        ? transfer->answer_timeout
	                        : transfer->stall_timeout;

	if (!transfer->easy || clock_now() - transfer->marked_at < limit)
		return false;
	end(session, transfer);
	transfer->err = -EAGAIN;
	transfer->stalled = true;
	text_format(transfer->reason, sizeof(transfer->reason), "no answer for %d s",
	            (int)(limit / SECOND));
	return true;
}

void http_step(CURLM *session, struct http_transfer *const *transfers, size_t count)
{
	int running;
	bool failed = curl_multi_perform(session, &running) != CURLM_OK;

	for (size_t i = 0; i < count; i++)
		end_burst(transfers[i]);
	bool ended = end_finished(session);

	for (size_t i = 0; i < count; i++)
		ended |= end_if_stalled(session, transfers[i]);
	if (!failed && !ended)
		failed = curl_multi_poll(session, NULL, 0, (int)(CANCEL_POLL / MILLISECOND), NULL);
	for (size_t i = 0; failed && i < count; i++)
		http_stop(session, transfers[i], -ENOMEM);
}

int http_run(struct http_pool *pool, struct http_transfer *transfer, const struct cancel *cancel)
{
	CURLM *session = http_session_get(pool);

	if (!session) {
		failed_here(transfer, -ENOMEM);
		return -ENOMEM;
	}
	http_start(pool, session, transfer);
	while (!transfer->done) {
		int err = cancel_check(cancel);

		if (err)
			http_stop(session, transfer, err);
		else
			http_step(session, &transfer, 1);
	}
	http_session_put(pool, session);
	return transfer->err;
}

void http_release(struct http_transfer *transfer)
{
	assert(!transfer->easy);
	curl_slist_free_all(transfer->headers);
	transfer->headers = NULL;
	buffer_free(&transfer->url);
	buffer_free(&transfer->content);
}

static ssize_t read_text(void *context, uint64_t offset, void *buffer, size_t length)
{
	memcpy(buffer, (const char *)context + offset, length);
	return (ssize_t)length;
}

struct http_body http_text_body(const struct buffer *text)
{
	return (struct http_body){text->length, read_text, text->data};
}
