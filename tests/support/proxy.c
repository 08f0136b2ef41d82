/*
 * A thread serves each client connection. It reads a whole request, sends it to the server on a
 * connection of its own and reads the whole reply, so that a fault can strike at any step.
 */
#include "tests/support/proxy.h"

#include "tests/support/check.h"
#include "util/text.h"
#include "util/thread.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_FAULTS 4096
#define MAX_HEAD (32 * KIB)

struct rule {
	struct fault fault;
	unsigned matches, hits;
	bool removed;
};

struct proxy {
	int listener, port, server_port;
	pthread_mutex_t lock; /* guards the rest, and the entries of the log */
	pthread_cond_t changed;
	struct rule rules[MAX_FAULTS];
	int rule_count;
	struct proxy_request **log;
	unsigned pieces;
	size_t log_count, log_room;
	unsigned in_flight;
};

struct message {
	char head[MAX_HEAD]; /* with its empty line */
	char *body;
	size_t body_size;
};

struct connection {
	struct proxy *proxy;
	int client;
	struct message request, reply;
	struct proxy_request *entry;
};

static bool send_all(int fd, const void *data, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t sent = send(fd, (const char *)data + done, size - done, MSG_NOSIGNAL);

		if (sent < 0 && errno != EINTR)
			return false;
		done += sent > 0 ? (size_t)sent : 0;
	}
	return true;
}

/* Stops short only at the end of the stream. */
static size_t receive(int fd, char *data, size_t size)
{
	size_t done = 0;

	while (done < size) {
		ssize_t got = recv(fd, data + done, size - done, MSG_WAITALL);

		if (got == 0 || (got < 0 && errno != EINTR))
			break;
		done += got > 0 ? (size_t)got : 0;
	}
	return done;
}

/* Peeks first, so as to take none of the body. */
static bool receive_head(int fd, char *head)
{
	for (size_t length = 0; length < MAX_HEAD - 1;) {
		ssize_t seen = recv(fd, head + length, MAX_HEAD - 1 - length, MSG_PEEK);

		if (seen < 0 && errno == EINTR)
			continue;
		if (seen <= 0)
			return false;
		const char *end = memmem(head, length + (size_t)seen, "\r\n\r\n", 4);

		length += receive(fd, head + length,
		                  end ? (size_t)(end + 4 - head) - length : (size_t)seen);
		head[length] = '\0';
		if (end)
			return true;
	}
	return false;
}

/* Takes out the header that `start` begins, as in "\r\nexpect:". */
static bool remove_header(char *head, const char *start)
{
	char *line = strcasestr(head, start);
	const char *next = line ? strstr(line + 2, "\r\n") : NULL;

	if (next)
		memmove(line, next, strlen(next) + 1);
	return next != NULL;
}

static size_t content_length(const char *head)
{
	static const char name[] = "\r\ncontent-length:";
	const char *line = strcasestr(head, name);

	return line ? strtoull(line + strlen(name), NULL, 10) : 0;
}

static void make_room(struct message *message, size_t size)
{
	char *body = realloc(message->body, size + 1);

	if (!body)
		abort();
	message->body = body;
}

static bool receive_request(struct connection *connection)
{
	static const char go_on[] = "HTTP/1.1 100 Continue\r\n\r\n";
	struct message *request = &connection->request;

	if (!receive_head(connection->client, request->head))
		return false;
	if (remove_header(request->head, "\r\nexpect:") &&
	    !send_all(connection->client, go_on, strlen(go_on)))
		return false;
	remove_header(request->head, "\r\nconnection:");
	request->body_size = content_length(request->head);
	make_room(request, request->body_size);
	return receive(connection->client, request->body, request->body_size) == request->body_size;
}

/* The chunks pass through as they are. */
static void receive_chunks(int server, struct message *reply)
{
	static const char last[] = "\r\n0\r\n\r\n";
	const size_t step = 64 * KIB, length = strlen(last);

	while (reply->body_size < length ||
	       memcmp(reply->body + reply->body_size - length, last, length) != 0) {
		make_room(reply, reply->body_size + step);
		ssize_t got = recv(server, reply->body + reply->body_size, step, 0);

		if (got == 0 || (got < 0 && errno != EINTR))
			return;
		reply->body_size += got > 0 ? (size_t)got : 0;
	}
}

/* Not every server closes when it is asked to, so the reply has to tell its own end. */
static bool receive_reply(int server, const struct message *request, struct message *reply)
{
	if (!receive_head(server, reply->head))
		return false;
	while (remove_header(reply->head, "\r\nconnection:"))
		continue;
	bool has_body = !text_starts_with(request->head, "HEAD ");
	size_t length = has_body ? content_length(reply->head) : 0;

	make_room(reply, length);
	reply->body_size = receive(server, reply->body, length);
	if (has_body && strcasestr(reply->head, "\r\ntransfer-encoding: chunked"))
		receive_chunks(server, reply);
	return reply->body_size >= length;
}

static struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){.sin_family = AF_INET,
	                            .sin_port = htons((uint16_t)port),
	                            .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static void send_promptly(int fd)
{
	(void)setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static bool ask_server(struct connection *connection)
{
	static const char last_lines[] = "Connection: close\r\n\r\n";
	const struct message *request = &connection->request;
	struct sockaddr_in address = loopback(connection->proxy->server_port);
	int server = address.sin_port ? socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;

	if (server < 0)
		return false;
	send_promptly(server);
	threads_awaiting_io++;
	bool answered = connect(server, (struct sockaddr *)&address, sizeof(address)) == 0;

	/* A server may refuse a request without reading all of it, and that answer counts. */
	if (answered && send_all(server, request->head, strlen(request->head) - 2) &&
	    send_all(server, last_lines, strlen(last_lines)))
		send_all(server, request->body, request->body_size);
	answered = answered && receive_reply(server, request, &connection->reply);
	threads_awaiting_io--;
	close(server);
	return answered;
}

static void make_up_reply(struct connection *connection, const struct fault *fault)
{
	struct message *reply = &connection->reply;
	const char *body = fault->body ? fault->body : "";

	text_format(reply->head, MAX_HEAD, "HTTP/1.1 %d Injected\r\nContent-Length: %zu\r\n%s\r\n",
	            fault->status, strlen(body), fault->headers ? fault->headers : "");
	reply->body_size = strcmp(connection->entry->method, "HEAD") == 0 ? 0 : strlen(body);
	make_room(reply, reply->body_size);
	memcpy(reply->body, body, reply->body_size);
}

static bool passes(const struct proxy_request *request, const char *methods, const char *target)
{
	return (!methods || strstr(methods, request->method)) &&
	       (!target || strstr(request->target, target));
}

static bool strikes(struct rule *rule, const struct proxy_request *request)
{
	const struct fault *fault = &rule->fault;

	if (rule->removed || !passes(request, fault->methods, fault->target) ||
	    (fault->except && strstr(request->target, fault->except)) ||
	    (fault->header && !strcasestr(request->headers, fault->header)) ||
	    rule->matches++ < fault->skip || (fault->times && rule->hits == fault->times))
		return false;
	rule->hits++;
	return true;
}

/* Called locked. A delay of 0 is no limit. */
static void await_removal(struct proxy *proxy, const struct rule *rule, int64_t delay)
{
	int64_t deadline = delay ? clock_now() + delay : 0;

	while (!rule->removed && (!deadline || clock_now() < deadline))
		clock_cond_wait(&proxy->changed, &proxy->lock, deadline);
}

static void sit_out(struct proxy *proxy, const struct rule *rule, int64_t delay)
{
	pthread_mutex_lock(&proxy->lock);
	await_removal(proxy, rule, delay);
	pthread_mutex_unlock(&proxy->lock);
}

static void log_arrival(struct connection *connection)
{
	struct proxy *proxy = connection->proxy;
	struct proxy_request *entry = test_alloc(sizeof(*entry));
	const char *head = connection->request.head;
	int method_length = (int)strcspn(head, " \r");
	const char *target = head + method_length + 1;

	entry->method = strf("%.*s", method_length, head);
	entry->target = strf("%.*s", (int)strcspn(target, " \r"), target);
	entry->headers = strf("%s", head + strcspn(head, "\n") + 1);
	entry->request_bytes = connection->request.body_size;
	if (proxy->log_count == proxy->log_room) {
		proxy->log_room = 2 * proxy->log_room + 64;
		proxy->log = reallocarray(proxy->log, proxy->log_room, sizeof(void *));
		if (!proxy->log)
			abort();
	}
	proxy->log[proxy->log_count++] = connection->entry = entry;
	proxy->in_flight++;
}

/* Logs the request and serves its delays and holds. Returns the rule that decides its fate. */
static const struct rule *admit(struct connection *connection)
{
	struct proxy *proxy = connection->proxy;
	const struct rule *decisive = NULL;

	pthread_mutex_lock(&proxy->lock);
	log_arrival(connection);
	for (int i = 0; i < proxy->rule_count; i++) {
		struct rule *rule = &proxy->rules[i];
		enum fault_kind kind = rule->fault.kind;

		if ((decisive && kind != FAULT_DELAY) || !strikes(rule, connection->entry))
			continue;
		if (kind == FAULT_HOLD || (kind == FAULT_DELAY && rule->fault.delay))
			await_removal(proxy, rule, kind == FAULT_DELAY ? rule->fault.delay : 0);
		else if (kind != FAULT_DELAY)
			decisive = rule;
	}
	pthread_mutex_unlock(&proxy->lock);
	return decisive;
}

static void flip(struct message *message)
{
	if (message->body_size)
		message->body[message->body_size / 2] ^= (char)0xff;
}

static bool is_kind(const struct rule *rule, enum fault_kind kind)
{
	return rule && rule->fault.kind == kind;
}

static bool trickle(struct connection *connection, const struct rule *rule)
{
	const struct message *reply = &connection->reply;
	bool sent = send_all(connection->client, reply->head, strlen(reply->head));

	for (size_t at = 0; sent && at < reply->body_size; at += rule->fault.piece) {
		pthread_mutex_lock(&connection->proxy->lock);
		connection->proxy->pieces++;
		await_removal(connection->proxy, rule, rule->fault.delay);
		pthread_mutex_unlock(&connection->proxy->lock);
		sent = send_all(connection->client, reply->body + at,
		                min_u64(rule->fault.piece, reply->body_size - at));
	}
	return sent;
}

static bool send_reply(struct connection *connection, const struct rule *rule)
{
	struct message *reply = &connection->reply;
	size_t half = reply->body_size / 2;

	pthread_mutex_lock(&connection->proxy->lock);
	connection->entry->status = (int)strtol(reply->head + strlen("HTTP/1.1"), NULL, 10);
	connection->entry->reply_bytes = reply->body_size;
	pthread_mutex_unlock(&connection->proxy->lock);
	if (is_kind(rule, FAULT_DROP_REPLY) || is_kind(rule, FAULT_LATE))
		return false;
	if (is_kind(rule, FAULT_TRICKLE))
		return trickle(connection, rule);
	if (is_kind(rule, FAULT_FLIP))
		flip(reply);
	if (!send_all(connection->client, reply->head, strlen(reply->head)) ||
	    !send_all(connection->client, reply->body, half) || is_kind(rule, FAULT_CUT))
		return false;
	if (is_kind(rule, FAULT_STALL))
		sit_out(connection->proxy, rule, 0);
	return send_all(connection->client, reply->body + half, reply->body_size - half);
}

/* False if the connection is to be closed. */
static bool answer(struct connection *connection, const struct rule *rule)
{
	if (is_kind(rule, FAULT_DROP))
		return false;
	if (is_kind(rule, FAULT_FLIP_REQUEST))
		flip(&connection->request);
	if (is_kind(rule, FAULT_LATE)) {
		shutdown(connection->client, SHUT_RDWR);
		sit_out(connection->proxy, rule, rule->fault.delay);
	}
	if (is_kind(rule, FAULT_REPLY))
		make_up_reply(connection, &rule->fault);
	else if (!ask_server(connection))
		return false;
	return send_reply(connection, rule);
}

static void *serve(void *context)
{
	struct connection *connection = context;
	struct proxy *proxy = connection->proxy;

	for (bool open = true; open && receive_request(connection);) {
		open = answer(connection, admit(connection));
		pthread_mutex_lock(&proxy->lock);
		proxy->in_flight--;
		pthread_mutex_unlock(&proxy->lock);
	}
	/* A forked child may hold a copy of the descriptor, so closing alone would not hang up. */
	shutdown(connection->client, SHUT_RDWR);
	close(connection->client);
	free(connection->request.body);
	free(connection->reply.body);
	free(connection);
	return NULL;
}

static void start_thread(void *(*run)(void *context), void *context)
{
	pthread_t thread;

	assert_ok(-pthread_create(&thread, NULL, run, context));
	assert_ok(-pthread_detach(thread));
}

static void *accept_clients(void *context)
{
	struct proxy *proxy = context;

	for (;;) {
		int client = accept4(proxy->listener, NULL, NULL, SOCK_CLOEXEC);

		if (client < 0) {
			assert_that(errno == EINTR || errno == ECONNABORTED, "%s", strerror(errno));
			continue;
		}
		struct connection *connection = calloc(1, sizeof(*connection));

		assert_that(connection);
		connection->proxy = proxy;
		connection->client = client;
		send_promptly(client);
		start_thread(serve, connection);
	}
	return NULL;
}

struct proxy *proxy_start(int server_port)
{
	struct proxy *proxy = test_alloc(sizeof(*proxy));
	struct sockaddr_in address = loopback(0);
	socklen_t size = sizeof(address);

	proxy->listener = assert_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
	assert_sys(bind(proxy->listener, (struct sockaddr *)&address, size));
	assert_sys(getsockname(proxy->listener, (struct sockaddr *)&address, &size));
	assert_sys(listen(proxy->listener, SOMAXCONN));
	proxy->port = ntohs(address.sin_port);
	proxy->server_port = server_port;
	assert_ok(-pthread_mutex_init(&proxy->lock, NULL));
	thread_cond_init(&proxy->changed);
	start_thread(accept_clients, proxy);
	return proxy;
}

int proxy_port(const struct proxy *proxy)
{
	return proxy->port;
}

const char *proxy_endpoint(const struct proxy *proxy)
{
	return strf("http://127.0.0.1:%d", proxy->port);
}

int proxy_add(struct proxy *proxy, const struct fault *fault)
{
	pthread_mutex_lock(&proxy->lock);
	int number = proxy->rule_count;

	if (number < MAX_FAULTS)
		proxy->rules[proxy->rule_count++].fault = *fault;
	pthread_mutex_unlock(&proxy->lock);
	assert_that(number < MAX_FAULTS);
	return number;
}

unsigned proxy_pieces(struct proxy *proxy)
{
	pthread_mutex_lock(&proxy->lock);
	unsigned pieces = proxy->pieces;

	pthread_mutex_unlock(&proxy->lock);
	return pieces;
}

unsigned proxy_hits(struct proxy *proxy, int fault)
{
	pthread_mutex_lock(&proxy->lock);
	unsigned hits = proxy->rules[fault].hits;

	pthread_mutex_unlock(&proxy->lock);
	return hits;
}

void proxy_remove(struct proxy *proxy, int fault)
{
	pthread_mutex_lock(&proxy->lock);
	proxy->rules[fault].removed = true;
	pthread_cond_broadcast(&proxy->changed);
	pthread_mutex_unlock(&proxy->lock);
}

void proxy_heal(struct proxy *proxy)
{
	pthread_mutex_lock(&proxy->lock);
	for (int i = 0; i < proxy->rule_count; i++)
		proxy->rules[i].removed = true;
	pthread_cond_broadcast(&proxy->changed);
	pthread_mutex_unlock(&proxy->lock);
}

unsigned proxy_in_flight(struct proxy *proxy)
{
	pthread_mutex_lock(&proxy->lock);
	unsigned count = proxy->in_flight;

	pthread_mutex_unlock(&proxy->lock);
	return count;
}

bool proxy_logged(struct proxy *proxy, size_t index, struct proxy_request *out)
{
	pthread_mutex_lock(&proxy->lock);
	bool found = index < proxy->log_count;

	if (found)
		*out = *proxy->log[index];
	pthread_mutex_unlock(&proxy->lock);
	return found;
}

size_t proxy_count(struct proxy *proxy, const char *methods, const char *target)
{
	struct proxy_request request;
	size_t count = 0;

	for (size_t i = 0; proxy_logged(proxy, i, &request); i++)
		count += passes(&request, methods, target);
	return count;
}

uint64_t proxy_reply_bytes(struct proxy *proxy, const char *methods, const char *target)
{
	struct proxy_request request;
	uint64_t bytes = 0;

	for (size_t i = 0; proxy_logged(proxy, i, &request); i++)
		bytes += passes(&request, methods, target) ? request.reply_bytes : 0;
	return bytes;
}

void proxy_clear_log(struct proxy *proxy)
{
	pthread_mutex_lock(&proxy->lock);
	proxy->log_count = 0;
	pthread_mutex_unlock(&proxy->lock);
}
