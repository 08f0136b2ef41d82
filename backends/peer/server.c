/*
 * The server of this member's copies. Each connection has a thread, since the handler may wait for
 * a disk or a download. A connection that has shown no signature gets little time and no memory.
 */
#include "backends/peer/private.h"

#include "util/log.h"

#include <assert.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_CONNECTIONS 512U
#define MAX_PER_ADDRESS 256U
/* Beyond this many, connections are not kept, so that a large fleet's idle ones fill nothing. */
#define MAX_KEPT 192U
#define MAX_IN_HAND 128U
#define CONNECTION_MEMORY ((size_t)(32 * KIB))
#define IDLE_SECONDS 30U
#define TLS_READ_SIZE ((size_t)(256 * KIB))

struct peer_server {
	struct peers *peers;
	struct MHD_Daemon *daemon;
	int socket; /* the daemon owns it */
	unsigned stall_seconds;
	atomic_uint connections;
	atomic_bool serving; /* set under the lock */

	pthread_mutex_t lock;
	pthread_cond_t released;
	struct peer_handler handler;
	struct list in_hand;
	unsigned in_hand_count;
};

/* A request that is signed and well formed. */
struct exchange {
	struct peer_request request;
	struct peer_reply reply;
	bool opened;

	/* The server's lock guards these. */
	struct list link; /* on in_hand from before open() until after release() */
	int socket;
	int64_t send_by; /* 0 until the answer is ready */
};

static void set_timeout(struct MHD_Connection *connection, unsigned seconds)
{
	if (MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, seconds) !=
	    MHD_YES)
		log_debug("cannot set the timeout of a peer's connection");
}

/* Sends and releases the response, which may be NULL. */
static enum MHD_Result respond(struct peer_server *server, struct MHD_Connection *connection,
                               unsigned status, struct MHD_Response *response, const char *hashes)
{
	bool ready = response &&
	             (!hashes[0] || MHD_add_response_header(response, HASHES_HEADER, hashes)) &&
	             (server->connections <= MAX_KEPT ||
	              MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close"));
	enum MHD_Result result = ready ? MHD_queue_response(connection, status, response) : MHD_NO;

	if (response)
		MHD_destroy_response(response);
	return result;
}

static struct MHD_Response *borrowing(const void *data, size_t length)
{
	return MHD_create_response_from_buffer(length, (void *)data, MHD_RESPMEM_PERSISTENT);
}

static const char *header(struct MHD_Connection *connection, const char *name)
{
	return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

/* Returns 0 if the request is to be served, or else the status that refuses it (PE1). */
static unsigned vet(struct peers *peers, struct MHD_Connection *connection, const char *method,
                    const char *path, struct peer_request *out)
{
	const char *authorization = header(connection, MHD_HTTP_HEADER_AUTHORIZATION);
	unsigned char secrets[2][CLUSTER_SECRET_SIZE];
	size_t count = cluster_secrets(peers->cluster, secrets);
	bool is_signed = false;

	if (!authorization)
		return MHD_HTTP_UNAUTHORIZED;
	if (!count)
		return MHD_HTTP_SERVICE_UNAVAILABLE;
	for (size_t i = 0; i < count && !is_signed; i++)
		is_signed = peer_request_is_signed(path, authorization, secrets[i]);
	if (!is_signed)
		return MHD_HTTP_UNAUTHORIZED;
	if (strcmp(method, MHD_HTTP_METHOD_GET) != 0)
		return MHD_HTTP_METHOD_NOT_ALLOWED;
	if (header(connection, MHD_HTTP_HEADER_CONTENT_LENGTH) ||
	    header(connection, MHD_HTTP_HEADER_TRANSFER_ENCODING) || !peer_request_parse(path, out))
		return MHD_HTTP_BAD_REQUEST;
	if (!peer_request_is_current(out, clock_wall()))
		return MHD_HTTP_FORBIDDEN;
	return out->member == cluster_self(peers->cluster) ? 0 : MHD_HTTP_MISDIRECTED_REQUEST;
}

/* Returns false if there is no handler, or it has its fill (PE4). */
static bool take_in_hand(struct peer_server *server, struct exchange *exchange)
{
	pthread_mutex_lock(&server->lock);
	bool taken = server->serving && server->in_hand_count < MAX_IN_HAND;

	if (taken) {
		list_append(&server->in_hand, &exchange->link);
		server->in_hand_count++;
	}
	pthread_mutex_unlock(&server->lock);
	return taken;
}

static bool has_stopped_serving(void *context)
{
	return !((struct peer_server *)context)->serving;
}

static ssize_t read_reply(void *context, uint64_t position, char *out, size_t length)
{
	const struct peer_reply *reply = context;
	ssize_t got = pread(reply->fd, out, length, (off_t)(reply->offset + position));

	return got > 0 ? got : MHD_CONTENT_READER_END_WITH_ERROR;
}

static struct MHD_Response *response_with_range(const struct peers *peers, struct peer_reply *reply,
                                                uint64_t length)
{
	if (reply->data || !length)
		return borrowing(reply->data, length);
	/* TLS rules out sendfile(), and libmicrohttpd would then read 4 KiB at a time. */
	if (peers->certificate)
		return MHD_create_response_from_callback(length, TLS_READ_SIZE, read_reply, reply,
		                                         NULL);

	/* A response closes its descriptor. */
	int copy = fcntl(reply->fd, F_DUPFD_CLOEXEC, 0);
	struct MHD_Response *response =
	        copy < 0 ? NULL
	                 : MHD_create_response_from_fd_at_offset64(length, copy, reply->offset);

	if (!response && copy >= 0)
		close(copy);
	return response;
}

static enum MHD_Result serve(struct peer_server *server, struct MHD_Connection *connection,
                             struct exchange *exchange)
{
	const struct peer_range *range = &exchange->request.range;
	const int64_t timeout = server->peers->timeout;
	const struct cancel cancel = {clock_now() + range->wait + timeout, has_stopped_serving,
	                              server};
	char hashes[HASHES_TEXT_SIZE];

	if (!range->key[0])
		return respond(server, connection, MHD_HTTP_OK, borrowing("", 0), "");
	/* Setting a timeout where there was none starts it afresh, so the handler's time is free.
	 */
	set_timeout(connection, 0);

	int err = take_in_hand(server, exchange)
	                  ? server->handler.open(server->handler.context, range, &cancel,
	                                         &exchange->reply)
	                  : -EBUSY;

	set_timeout(connection, server->stall_seconds);
	if (err)
		return respond(server, connection,
		               err == -ENOENT || err == -ESTALE ? MHD_HTTP_NOT_FOUND
		                                                : MHD_HTTP_SERVICE_UNAVAILABLE,
		               borrowing("", 0), "");
	exchange->opened = true;
	pthread_mutex_lock(&server->lock);
	exchange->send_by = clock_now() + (int64_t)(3 + range->length / PROGRESS_STEP) * timeout;
	pthread_mutex_unlock(&server->lock);
	peer_hashes_format(exchange->reply.hashes, exchange->reply.hash_count, hashes);
	return respond(server, connection, MHD_HTTP_OK,
	               response_with_range(server->peers, &exchange->reply, range->length), hashes);
}

/* It is called once the head has come, and again at the end. An early answer ends the connection.
 */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *body, size_t *body_size, void **state)
{
	struct peer_server *server = context;

	(void)version, (void)body, (void)body_size;
	if (*state)
		return serve(server, connection, *state);

	const union MHD_ConnectionInfo *info =
	        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
	struct exchange *exchange = info ? calloc(1, sizeof(*exchange)) : NULL;

	if (!exchange)
		return MHD_NO;
	exchange->socket = info->connect_fd;

	unsigned refusal = vet(server->peers, connection, method, path, &exchange->request);

	if (!refusal) {
		*state = exchange;
		return MHD_YES;
	}
	free(exchange);
	server->peers->refused += refusal != MHD_HTTP_SERVICE_UNAVAILABLE;
	return respond(server, connection, refusal, borrowing("", 0), "");
}

static void on_completion(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_RequestTerminationCode how)
{
	struct peer_server *server = context;
	struct exchange *exchange = *state;

	if (!exchange)
		return;
	if (how == MHD_REQUEST_TERMINATED_COMPLETED_OK) {
		set_timeout(connection, IDLE_SECONDS);
		server->peers->served += exchange->opened;
		server->peers->sent_bytes += exchange->opened ? exchange->request.range.length : 0;
	}
	if (exchange->opened)
		server->handler.release(server->handler.context, &exchange->reply);
	pthread_mutex_lock(&server->lock);
	if (list_linked(&exchange->link)) {
		list_remove(&exchange->link);
		server->in_hand_count--;
		pthread_cond_broadcast(&server->released);
	}
	pthread_mutex_unlock(&server->lock);
	free(exchange);
	*state = NULL;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode what)
{
	struct peer_server *server = context;

	(void)connection, (void)state;
	if (what == MHD_CONNECTION_NOTIFY_STARTED)
		server->connections++;
	else
		server->connections--;
}

static void free_server(struct peer_server *server)
{
	pthread_cond_destroy(&server->released);
	pthread_mutex_destroy(&server->lock);
	free(server);
}

int peer_server_start(struct peers *peers, int socket, struct problem *problem)
{
	struct MHD_OptionItem tls[] = {{MHD_OPTION_HTTPS_MEM_CERT, 0, peers->certificate},
	                               {MHD_OPTION_HTTPS_MEM_KEY, 0, peers->certificate},
	                               {MHD_OPTION_END, 0, NULL}};
	unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC;
	struct peer_server *server = calloc(1, sizeof(*server));

	if (!server) {
		close(socket);
		return problem_set(problem, -ENOMEM, "out of memory");
	}
	server->peers = peers;
	server->socket = socket;
	server->stall_seconds = (unsigned)((2 * peers->timeout + SECOND - 1) / SECOND);
	pthread_mutex_init(&server->lock, NULL);
	thread_cond_init(&server->released);
	list_init(&server->in_hand);
	/* clang-format off */
	server->daemon = MHD_start_daemon(
	        flags | (peers->certificate ? MHD_USE_TLS : 0), 0, NULL, NULL, on_request, server,
	        MHD_OPTION_LISTEN_SOCKET, socket,
	        MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
	        MHD_OPTION_PER_IP_CONNECTION_LIMIT, MAX_PER_ADDRESS,
	        MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_MEMORY,
	        MHD_OPTION_CONNECTION_TIMEOUT, 2 * server->stall_seconds,
	        MHD_OPTION_NOTIFY_COMPLETED, on_completion, server,
	        MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
	        MHD_OPTION_ARRAY, peers->certificate ? tls : tls + 2,
	        MHD_OPTION_END);
	/* clang-format on */
	if (!server->daemon) {
		free_server(server);
		return problem_set(
		        problem, -EINVAL, "libmicrohttpd cannot start the peers' server; %s",
		        peers->certificate ? "it needs TLS built in, and an RSA or ECDSA key"
		                           : "raise the limits on threads and descriptors");
	}
	peers->server = server;
	return 0;
}

void peer_server_stop(struct peer_server *server)
{
	peer_serve(server->peers, NULL);
	MHD_stop_daemon(server->daemon);
	free_server(server);
}

/* The connection's thread then ends the exchange. The socket stays open until it has. */
static void cut_off(const struct exchange *exchange)
{
	if (shutdown(exchange->socket, SHUT_RDWR))
		log_debug("cannot cut off a peer: %s", strerror(errno));
}

void peer_server_drop_slow_readers(struct peer_server *server)
{
	pthread_mutex_lock(&server->lock);
	list_each (at, &server->in_hand) {
		const struct exchange *exchange = CONTAINER_OF(at, struct exchange, link);

		if (exchange->send_by && clock_now() > exchange->send_by)
			cut_off(exchange);
	}
	pthread_mutex_unlock(&server->lock);
}

void peer_serve(struct peers *peers, const struct peer_handler *handler)
{
	struct peer_server *server = peers->server;

	if (!server)
		return;
	pthread_mutex_lock(&server->lock);
	assert(!handler || !server->serving);
	if (handler)
		server->handler = *handler;
	server->serving = handler;
	list_each (at, &server->in_hand)
		cut_off(CONTAINER_OF(at, struct exchange, link));
	while (server->in_hand_count)
		clock_cond_wait(&server->released, &server->lock, 0);
	pthread_mutex_unlock(&server->lock);
}

int peer_socket(const struct peers *peers)
{
	return peers->server ? peers->server->socket : -1;
}
