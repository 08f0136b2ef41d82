/* Making requests to peers, side by side on the caller's thread. */
#include "backends/peer/private.h"

#include "util/blocking.h"
#include "util/text.h"

#include <string.h>

#define CONNECTIONS_PER_SESSION 16L
#define SOCKET_BUFFER (256L * 1024)
/* This is less than the server's limit, so a request seldom meets a connection that is closing. */
#define IDLE_CONNECTION_SECONDS 25L

/* The transfers of one call. They start in order. */
struct run {
	struct peers *peers;
	CURLM *session;
	struct transfer *transfers;
	size_t count, next, active;
};

static CURLM *take_session(struct peers *peers)
{
	pthread_mutex_lock(&peers->thread.lock);
	CURLM *session = peers->idle_count ? peers->idle[--peers->idle_count] : NULL;

	pthread_mutex_unlock(&peers->thread.lock);
	if (session)
		return session;
	session = curl_multi_init();
	if (session && !curl_multi_setopt(session, CURLMOPT_MAXCONNECTS, CONNECTIONS_PER_SESSION))
		return session;
	curl_multi_cleanup(session);
	return NULL;
}

static void return_session(struct peers *peers, CURLM *session)
{
	pthread_mutex_lock(&peers->thread.lock);
	bool kept = peers->idle_count < IDLE_SESSIONS_MAX;

	if (kept)
		peers->idle[peers->idle_count++] = session;
	pthread_mutex_unlock(&peers->thread.lock);
	if (!kept)
		curl_multi_cleanup(session);
}

void transfers_close_sessions(struct peers *peers)
{
	while (peers->idle_count)
		curl_multi_cleanup(peers->idle[--peers->idle_count]);
}

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
	struct peer_get *get = ((struct transfer *)context)->get;

	return peer_hashes_parse(line, size * count, get->hashes, &get->hash_count) ? size * count
	                                                                            : 0;
}

static size_t on_content(char *data, size_t size, size_t count, void *context)
{
	struct transfer *transfer = context;
	const struct peer_get *get = transfer->get;
	size_t length = size * count;

	if (!length || length > get->range.length - transfer->received)
		return 0;
	transfer->sink_error = get->sink.write(
	        get->sink.context, get->range.offset + transfer->received, data, length);
	transfer->received += length;
	return transfer->sink_error ? 0 : length;
}

/* The key is trusted because the cluster has named it. See tls.c. */
static bool pin_key(CURL *easy, const char *pin)
{
	char text[CLUSTER_PIN_SIZE + 16];

	text_format(text, sizeof(text), "sha256//%s", pin);
	return !curl_easy_setopt(easy, CURLOPT_PINNEDPUBLICKEY, text) &&
	       !curl_easy_setopt(easy, CURLOPT_SSL_VERIFYPEER, 0L) &&
	       !curl_easy_setopt(easy, CURLOPT_SSL_VERIFYHOST, 0L) &&
	       !curl_easy_setopt(easy, CURLOPT_CAINFO, (char *)NULL);
}

static bool configure(struct transfer *transfer, const char *path, const char *authorization)
{
	char url[REQUEST_PATH_SIZE + ADDRESS_TEXT_SIZE + 16], line[AUTHORIZATION_SIZE + 16];
	CURL *easy = transfer->easy = curl_easy_init();

	text_format(url, sizeof(url), "%s://%s%s", transfer->pin[0] ? "https" : "http",
	            transfer->address, path);
	text_format(line, sizeof(line), "Authorization: %s", authorization);
	transfer->headers = curl_slist_append(NULL, line);
	return easy && transfer->headers && libcurl_go_direct(easy) &&
	       (!transfer->pin[0] || pin_key(easy, transfer->pin)) &&
	       !curl_easy_setopt(easy, CURLOPT_URL, url) &&
	       !curl_easy_setopt(easy, CURLOPT_HTTPHEADER, transfer->headers) &&
	       !curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, SOCKET_BUFFER) &&
	       !curl_easy_setopt(easy, CURLOPT_MAXAGE_CONN, IDLE_CONNECTION_SECONDS) &&
	       !curl_easy_setopt(easy, CURLOPT_PRIVATE, transfer) &&
	       !curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header) &&
	       !curl_easy_setopt(easy, CURLOPT_HEADERDATA, transfer) &&
	       !curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_content) &&
	       !curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer);
}

static void free_handle(struct transfer *transfer)
{
	curl_easy_cleanup(transfer->easy);
	curl_slist_free_all(transfer->headers);
	transfer->easy = NULL;
	transfer->headers = NULL;
}

/* Returns -EINPROGRESS once it is under way. */
static int start(struct run *run, struct transfer *transfer)
{
	const struct peer_get *get = transfer->get;
	unsigned char secrets[2][CLUSTER_SECRET_SIZE];
	char path[REQUEST_PATH_SIZE], authorization[AUTHORIZATION_SIZE];

	if (!peer_request_format(get->member, &get->range, clock_wall() + REQUEST_LIFETIME, path))
		return -ENOENT;
	if (!cluster_secrets(run->peers->cluster, secrets))
		return -EAGAIN;
	if (run->peers->certificate && !transfer->pin[0]) {
		text_copy(transfer->why, sizeof(transfer->why),
		          "it has no TLS, which this node asks for; give it --peer-tls too");
		return -EAGAIN;
	}
	if (!peer_request_sign(path, secrets[0], authorization) ||
	    !configure(transfer, path, authorization) ||
	    curl_multi_add_handle(run->session, transfer->easy)) {
		free_handle(transfer);
		return -ENOMEM;
	}
	transfer->began = clock_now();
	transfer->due = transfer->began + get->range.wait + run->peers->timeout;
	run->active++;
	return -EINPROGRESS;
}

static void end(struct run *run, struct transfer *transfer, int err, const char *why)
{
	curl_multi_remove_handle(run->session, transfer->easy);
	free_handle(transfer);
	run->active--;
	transfer->elapsed = clock_now() - transfer->began;
	transfer->get->err = err;
	text_copy(transfer->why, sizeof(transfer->why), why);
	for (size_t i = run->next; why[0] && i < run->count; i++) {
		struct peer_get *later = run->transfers[i].get;

		if (later->member == transfer->get->member && later->err == -EINPROGRESS)
			later->err = -EAGAIN;
	}
}

static const char *explain(CURLcode result, long status)
{
	if (result == CURLE_COULDNT_CONNECT)
		return "no connection; check the firewall, and its --peer-listen or "
		       "--peer-advertise";
	if (result == CURLE_SSL_PINNEDPUBKEYNOTMATCH || status == 421)
		return "another server answers at its address; check its --peer-advertise";
	if (result && result != CURLE_WRITE_ERROR)
		return curl_easy_strerror(result);
	if (status == 401)
		return "it has another secret; check that both nodes reach the same cluster";
	if (status == 403)
		return "it takes the request for expired; set both nodes' clocks";
	return "its answer makes no sense; check that its address is that of a tierfs";
}

static void finish(struct run *run, const CURLMsg *message)
{
	CURLcode result = message->data.result;
	char *context = NULL;
	long status = 0;

	if (curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &context) ||
	    curl_easy_getinfo(message->easy_handle, CURLINFO_RESPONSE_CODE, &status))
		return;

	struct transfer *transfer = (struct transfer *)context;

	if (transfer->sink_error)
		end(run, transfer, transfer->sink_error, "");
	else if (!result && status == 200 && transfer->received == transfer->get->range.length)
		end(run, transfer, 0, "");
	else if (!result && (status == 404 || status == 503))
		end(run, transfer, status == 404 ? -ENOENT : -EBUSY, "");
	else if (result == CURLE_OUT_OF_MEMORY)
		end(run, transfer, -ENOMEM, "");
	else
		end(run, transfer, -EAGAIN, explain(result, status));
}

/* Ends the transfers that have stalled, or all of them after `err`. Returns when to look again. */
static int64_t check_progress(struct run *run, int64_t looked_at, int err)
{
	int64_t next = looked_at + CANCEL_POLL;

	for (size_t i = 0; i < run->next; i++) {
		struct transfer *transfer = &run->transfers[i];

		if (!transfer->easy)
			continue;
		if (transfer->received >= transfer->milestone + PROGRESS_STEP) {
			transfer->milestone = transfer->received;
			transfer->due = clock_now() + run->peers->timeout;
		}
		if (looked_at >= transfer->due)
			end(run, transfer, -EAGAIN,
			    "no answer in time; it is frozen, cut off, or slower than "
			    "--peer-timeout");
		else if (err)
			end(run, transfer, err, "");
		else
			next = clock_earlier(next, transfer->due);
	}
	return next;
}

static int advance(struct run *run, const struct cancel *cancel)
{
	/* The time is read first, so a pause of this process is not held against a peer. */
	int64_t looked_at = clock_now();
	size_t active = run->active;
	int running, left;
	int err = curl_multi_perform(run->session, &running) ? -ENOMEM : cancel_check(cancel);

	for (const CURLMsg *message; (message = curl_multi_info_read(run->session, &left));)
		finish(run, message);

	int64_t next = check_progress(run, looked_at, err);

	if (cancel && cancel->deadline)
		next = clock_earlier(next, cancel->deadline);
	if (run->active && run->active == active &&
	    curl_multi_poll(run->session, NULL, 0,
	                    (int)(clock_later(next - clock_now(), 0) / MILLISECOND) + 1, NULL))
		check_progress(run, looked_at, err = -ENOMEM);
	return err;
}

void transfers_run(struct peers *peers, struct transfer *transfers, size_t count, size_t at_once,
                   const struct cancel *cancel)
{
	struct run run = {peers, take_session(peers), transfers, count, 0, 0};
	int err = run.session ? 0 : -ENOMEM;

	assert_may_block();
	while (run.next < count || run.active) {
		for (; run.next < count && run.active < at_once; run.next++)
			if (transfers[run.next].get->err == -EINPROGRESS)
				transfers[run.next].get->err =
				        err ? err : start(&run, &transfers[run.next]);
		if (run.active)
			err = advance(&run, cancel);
	}
	if (run.session)
		return_session(peers, run.session);
}
