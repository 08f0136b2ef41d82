#include "backends/cluster/connection.h"

#include "backends/curl/curl.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define MAX_REPLY_BYTES (8 * MIB)
#define POLL_MS ((int)(CANCEL_POLL / MILLISECOND))

struct connection {
	CURLM *multi;
	CURL *easy;
	curl_socket_t socket;
	union address local;
	redisReader *reader;
	size_t unanswered_bytes; /* received since the last whole reply */
	char error[CURL_ERROR_SIZE];
};

static bool configure(struct connection *connection, const struct login *login,
                      const struct endpoint *endpoint)
{
	CURL *easy = connection->easy;
	char url[sizeof(struct endpoint_text) + 16];

	text_format(url, sizeof(url), "%s://%s", login->url.tls ? "https" : "http",
	            endpoint_text(endpoint).text);
	return libcurl_go_direct(easy) && !curl_easy_setopt(easy, CURLOPT_URL, url) &&
	       !curl_easy_setopt(easy, CURLOPT_CONNECT_ONLY, 1L) &&
	       !curl_easy_setopt(easy, CURLOPT_SSL_ENABLE_ALPN, 0L) &&
	       !curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, connection->error) &&
	       (!login->ca_file || !curl_easy_setopt(easy, CURLOPT_CAINFO, login->ca_file)) &&
	       !curl_multi_add_handle(connection->multi, easy);
}

static int explain(const struct connection *connection, CURLcode result, struct problem *problem)
{
	const char *why = connection->error[0] ? connection->error : curl_easy_strerror(result);

	switch (result) {
	case CURLE_PEER_FAILED_VERIFICATION:
	case CURLE_SSL_CACERT_BADFILE:
		return problem_set(problem, -EACCES,
		                   "%s; name the host as its certificate does, and give the "
		                   "certificate's authority with --cluster-ca",
		                   why);
	case CURLE_SSL_CONNECT_ERROR:
		return problem_set(problem, -EAGAIN, "%s; if it has no TLS, write redis://", why);
	default:
		return problem_set(problem, -EAGAIN, "%s", why);
	}
}

static int connect_socket(struct connection *connection, const struct login *login,
                          const struct cancel *cancel, struct problem *problem)
{
	for (;;) {
		int running, left, err = cancel_check(cancel);

		if (err)
			return problem_set(problem, err, "no connection in time%s",
			                   login->url.tls ? "; if it has no TLS, write redis://"
			                                  : "");
		if (curl_multi_perform(connection->multi, &running))
			break;

		const CURLMsg *done = curl_multi_info_read(connection->multi, &left);

		if (done && done->data.result)
			return explain(connection, done->data.result, problem);
		if (done &&
		    !curl_easy_getinfo(connection->easy, CURLINFO_ACTIVESOCKET,
		                       &connection->socket) &&
		    !address_of_socket(connection->socket, &connection->local))
			return 0;
		if (done || curl_multi_poll(connection->multi, NULL, 0, POLL_MS, NULL))
			break;
	}
	return problem_set(problem, -ENOMEM, "out of memory");
}

int valkey_send(struct connection *connection, const char *data, size_t length, size_t *sent,
                struct problem *problem)
{
	CURLcode result = curl_easy_send(connection->easy, data, length, sent);

	if (result)
		*sent = 0;
	return result && result != CURLE_AGAIN
	               ? problem_set(problem, -EAGAIN, "%s", curl_easy_strerror(result))
	               : 0;
}

int valkey_receive(struct connection *connection, redisReply **out, struct problem *problem)
{
	char bytes[16 * KIB];
	void *reply = NULL;
	size_t got;

	*out = NULL;
	while (connection->unanswered_bytes <= MAX_REPLY_BYTES &&
	       redisReaderGetReply(connection->reader, &reply) == REDIS_OK) {
		if (reply) {
			connection->unanswered_bytes = 0;
			*out = reply;
			return 0;
		}

		CURLcode result = curl_easy_recv(connection->easy, bytes, sizeof(bytes), &got);

		if (result == CURLE_AGAIN)
			return 0;
		if (result || !got)
			return problem_set(problem, -ECONNRESET, "it closed the connection");
		if (redisReaderFeed(connection->reader, bytes, got) != REDIS_OK)
			return problem_set(problem, -ENOMEM, "out of memory");
		connection->unanswered_bytes += got;
	}
	return problem_set(problem, -EPROTO,
	                   "what answers is not Valkey or Redis; check the port, and whether it "
	                   "needs rediss://");
}

int problem_from_reply(struct problem *problem, int err, const redisReply *reply)
{
	if (!reply_is(reply, REDIS_REPLY_ERROR))
		return problem_set(problem, err, "its answer makes no sense");

	const char *quoted = strstr(reply->str, ", with args");

	return problem_set(problem, err, "the server says: %.*s",
	                   (int)min_u64(quoted ? (size_t)(quoted - reply->str) : reply->len, 200),
	                   reply->str);
}

/* Sends one command, and waits for its reply. */
static int converse(struct connection *connection, const char **words, int count,
                    const struct cancel *cancel, redisReply **reply, struct problem *problem)
{
	char *text = NULL;
	long long length = redisFormatCommandArgv(&text, count, words, NULL);
	int err = length < 0 ? problem_set(problem, -ENOMEM, "out of memory") : 0;

	*reply = NULL;
	for (size_t done = 0, sent = 0; !err && !*reply; done += sent) {
		struct pollfd ready = {connection->socket, POLLIN, 0};

		sent = 0;
		if (done < (size_t)length)
			err = valkey_send(connection, text + done, (size_t)length - done, &sent,
			                  problem);
		if (!err && poll(&ready, 1, POLL_MS) > 0)
			err = valkey_receive(connection, reply, problem);
		if (!err && !*reply && (err = cancel_check(cancel)))
			problem_set(problem, err, "it does not answer");
	}
	redisFreeCommand(text);
	return err;
}

static int read_password(const struct login *login, char out[CREDENTIAL_SIZE],
                         struct problem *problem)
{
	char text[CREDENTIAL_SIZE];

	if (!login->password_file) {
		text_copy(out, CREDENTIAL_SIZE, login->url.password);
		return 0;
	}

	int err = io_read_text(AT_FDCWD, login->password_file, text, sizeof(text));

	text_copy_trimmed(out, CREDENTIAL_SIZE, text);
	if (err || !out[0])
		return problem_set(
		        problem, -EACCES,
		        "cannot read a password from %s: %s; mend --cluster-password-file",
		        login->password_file, err ? strerror(-err) : "it is empty");
	return 0;
}

/* Whether an error is of a server that is starting, busy or full, and so may pass. */
static bool is_passing(const redisReply *reply)
{
	return reply_is_error(reply, "LOADING") || reply_is_error(reply, "BUSY") ||
	       reply_is_error(reply, "MASTERDOWN") || reply_is_error(reply, "CLUSTERDOWN") ||
	       reply_is_error(reply, "ERR max number of clients");
}

/* `refusal` replaces the server's own words, which could repeat a password. */
static int require(struct connection *connection, const char **words, int count,
                   const char *refusal, const struct cancel *cancel, struct problem *problem)
{
	redisReply *reply;
	int err = converse(connection, words, count, cancel, &reply, problem);

	if (err)
		return err;
	if (is_passing(reply))
		err = problem_from_reply(problem, -EAGAIN, reply);
	else if (reply_is_error(reply, "NOAUTH"))
		err = problem_set(problem, -EACCES,
		                  "it needs a password; give one with --cluster-password-file");
	else if (reply_is_error(reply, "DENIED"))
		err = problem_set(problem, -EACCES,
		                  "it is in protected mode; give it a password with requirepass");
	else if (reply_is(reply, REDIS_REPLY_ERROR))
		err = problem_set(problem, -EACCES, "%s", refusal);
	freeReplyObject(reply);
	return err;
}

static int log_in(struct connection *connection, const struct login *login, const char *password,
                  const struct cancel *cancel, struct problem *problem)
{
	const char *user = login->url.user;
	char database[16];
	int err = 0;

	text_format(database, sizeof(database), "%u", login->url.database);
	if (password[0])
		err = require(connection,
		              (const char *[]){"AUTH", user[0] ? user : password, password},
		              user[0] ? 3 : 2,
		              "it refuses the user or the password; correct them, or leave them "
		              "out if it has none",
		              cancel, problem);
	if (!err && login->url.database)
		err = require(connection, (const char *[]){"SELECT", database}, 2,
		              "it has no such database; leave the number out of the URL", cancel,
		              problem);
	return err ? err
	           : require(connection, (const char *[]){"EVAL", "return 1", "0"}, 3,
	                     "it does not run scripts for this user; allow EVAL", cancel, problem);
}

int valkey_connect(const struct login *login, const struct endpoint *endpoint,
                   const struct cancel *cancel, struct connection **out, struct problem *problem)
{
	char password[CREDENTIAL_SIZE];
	int err = read_password(login, password, problem);

	if (err)
		return err;

	struct connection *connection = libcurl_start() ? NULL : calloc(1, sizeof(*connection));

	if (!connection)
		return problem_set(problem, -ENOMEM, "out of memory");
	connection->multi = curl_multi_init();
	connection->easy = curl_easy_init();
	connection->reader = reply_reader_create();
	if (connection->multi && connection->easy && connection->reader &&
	    configure(connection, login, endpoint))
		err = connect_socket(connection, login, cancel, problem);
	else
		err = problem_set(problem, -ENOMEM, "out of memory");
	if (!err && (err = log_in(connection, login, password, cancel, problem)) == -ECONNRESET)
		err = problem_set(
		        problem, -EAGAIN, "it closed the connection%s",
		        login->url.tls
		                ? "; if it asks for clients' certificates, set tls-auth-clients no"
		                : "; if it has TLS, write rediss://");
	if (err)
		valkey_disconnect(connection);
	else
		*out = connection;
	return err;
}

void valkey_disconnect(struct connection *connection)
{
	if (connection->multi && connection->easy)
		curl_multi_remove_handle(connection->multi, connection->easy);
	curl_easy_cleanup(connection->easy);
	curl_multi_cleanup(connection->multi);
	if (connection->reader)
		redisReaderFree(connection->reader);
	free(connection);
}

int valkey_socket(const struct connection *connection)
{
	return connection->socket;
}

const union address *valkey_local_address(const struct connection *connection)
{
	return &connection->local;
}
