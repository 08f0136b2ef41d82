#include "fs/metrics/http.h"

#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_CONNECTIONS 64U
#define MAX_PER_ADDRESS 16U
#define IDLE_TIMEOUT_SECONDS 10U
#define LOOPBACK "127.0.0.1"

struct http_server {
	struct MHD_Daemon *server;
	int socket; /* the server owns it */
	char address[NI_MAXHOST + NI_MAXSERV + 3];
	http_page_fn *print_page;
	void *context;
	atomic_bool ready;
};

static enum MHD_Result reply(struct MHD_Connection *connection, unsigned code, const char *body)
{
	struct MHD_Response *response =
	        MHD_create_response_from_buffer(strlen(body), (char *)body, MHD_RESPMEM_MUST_COPY);

	if (!response)
		return MHD_NO;

	enum MHD_Result result = MHD_add_response_header(
	        response, MHD_HTTP_HEADER_CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");

	if (result == MHD_YES)
		result = MHD_queue_response(connection, code, response);
	MHD_destroy_response(response);
	return result;
}

static enum MHD_Result reply_with_page(struct MHD_Connection *connection,
                                       const struct http_server *http)
{
	char *page = NULL;
	size_t length;
	FILE *stream = open_memstream(&page, &length);

	if (!stream)
		return MHD_NO;
	http->print_page(http->context, stream);

	bool failed = ferror(stream);
	enum MHD_Result result =
	        fclose(stream) || failed ? MHD_NO : reply(connection, MHD_HTTP_OK, page);

	free(page);
	return result;
}

static enum MHD_Result handle_request(void *context, struct MHD_Connection *connection,
                                      const char *url, const char *method, const char *version,
                                      const char *body, size_t *body_size, void **state)
{
	struct http_server *http = context;

	(void)version, (void)body, (void)body_size, (void)state;
	if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
		return reply(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "only GET and HEAD\n");
	if (strcmp(url, "/metrics") != 0 && strcmp(url, "/ready") != 0)
		return reply(connection, MHD_HTTP_NOT_FOUND, "try /metrics or /ready\n");
	if (!http->ready)
		return reply(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "not mounted\n");
	if (strcmp(url, "/ready") == 0)
		return reply(connection, MHD_HTTP_OK, "ready\n");
	return reply_with_page(connection, http);
}

static int find_address(const char *text, struct addrinfo **out, struct problem *problem)
{
	const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
	const char *colon = strrchr(text, ':'), *port = colon ? colon + 1 : text;
	int length = colon ? (int)(colon - text) : 0;
	bool bracketed = length >= 2 && text[0] == '[' && colon[-1] == ']';
	char host[NI_MAXHOST];

	text_format(host, sizeof(host), "%.*s", bracketed ? length - 2 : length,
	            bracketed ? text + 1 : text);
	if (!port[0] || port[strspn(port, "0123456789")] || strtoul(port, NULL, 10) > UINT16_MAX ||
	    (!bracketed && strchr(host, ':')))
		return problem_set(problem, -EINVAL,
		                   "--metrics: '%.100s' is not an address; "
		                   "write it like 9567, 0.0.0.0:9567 or [::1]:9567",
		                   text);

	bool loopback = !host[0] || strcmp(host, "localhost") == 0;
	int code = getaddrinfo(loopback ? LOOPBACK : host, port, &hints, out);

	if (code)
		return problem_set(
		        problem, -EINVAL,
		        "--metrics: cannot find %s: %s; give one of this machine's addresses", host,
		        gai_strerror(code));
	return 0;
}

static int format_bound_address(int fd, char *out, size_t size)
{
	struct sockaddr_storage bound = {0};
	socklen_t length = sizeof(bound);
	char host[NI_MAXHOST], port[NI_MAXSERV];

	if (getsockname(fd, (struct sockaddr *)&bound, &length))
		return -errno;
	if (getnameinfo((struct sockaddr *)&bound, length, host, sizeof(host), port, sizeof(port),
	                NI_NUMERICHOST | NI_NUMERICSERV))
		return -EINVAL;
	text_format(out, size, bound.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
	return 0;
}

static bool is_bound_to(int fd, const struct addrinfo *address)
{
	struct sockaddr_storage bound = {0};
	socklen_t length = sizeof(bound);

	return !getsockname(fd, (struct sockaddr *)&bound, &length) &&
	       length == address->ai_addrlen && !memcmp(&bound, address->ai_addr, length);
}

static int start_server(struct http_server *http, const struct addrinfo *address, int inherited)
{
	int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), on = 1;
	int err = 0;

	if (fd < 0)
		return -errno;
	if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(fd, address->ai_addr, address->ai_addrlen) || listen(fd, MAX_CONNECTIONS))
		err = -errno;
	if (err == -EADDRINUSE && inherited >= 0 && is_bound_to(inherited, address))
		err = dup3(inherited, fd, O_CLOEXEC) < 0 ? -errno : 0;
	if (!err)
		err = format_bound_address(fd, http->address, sizeof(http->address));
	if (err) {
		close(fd);
		return err;
	}
	http->socket = fd;
	http->server = MHD_start_daemon(
	        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, handle_request, http,
	        MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
	        MHD_OPTION_PER_IP_CONNECTION_LIMIT, MAX_PER_ADDRESS, MHD_OPTION_CONNECTION_TIMEOUT,
	        IDLE_TIMEOUT_SECONDS, MHD_OPTION_END);
	return http->server ? 0 : -ENOMEM;
}

int http_open(const char *address, int inherited, http_page_fn *print_page, void *context,
              struct http_server **out, struct problem *problem)
{
	struct addrinfo *found = NULL;
	int err = find_address(address, &found, problem);

	if (!found)
		return err;

	struct http_server *http = malloc(sizeof(*http));

	if (http)
		*http = (struct http_server){.print_page = print_page, .context = context};
	err = http ? start_server(http, found, inherited) : -ENOMEM;
	freeaddrinfo(found);
	if (err) {
		free(http);
		return problem_set(problem, err,
		                   "cannot listen on %s: %s; choose another --metrics", address,
		                   strerror(-err));
	}
	*out = http;
	return 0;
}

void http_set_ready(struct http_server *http)
{
	http->ready = true;
}

void http_close(struct http_server *http)
{
	MHD_stop_daemon(http->server);
	free(http);
}

const char *http_address(const struct http_server *http)
{
	return http->address;
}

int http_socket(const struct http_server *http)
{
	return http->socket;
}
