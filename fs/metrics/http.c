#include "fs/metrics/http.h"

#include "util/address.h"

#include <errno.h>
#include <microhttpd.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_CONNECTIONS 64U
#define MAX_PER_ADDRESS 16U
#define IDLE_TIMEOUT_SECONDS 10U

struct http_server {
	struct MHD_Daemon *server;
	int socket; /* the server owns it */
	char address[ADDRESS_TEXT_SIZE];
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

static int start_server(struct http_server *http, const union address *address, int inherited)
{
	int fd = address_listen(address, inherited);
	union address bound;

	if (fd < 0)
		return fd;

	int err = address_of_socket(fd, &bound);

	if (err) {
		close(fd);
		return err;
	}
	address_text(&bound, http->address);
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
	union address found;
	int err = address_resolve("--metrics", address, &found, problem);

	if (err)
		return err;

	struct http_server *http = malloc(sizeof(*http));

	if (http)
		*http = (struct http_server){.print_page = print_page, .context = context};
	err = http ? start_server(http, &found, inherited) : -ENOMEM;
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
