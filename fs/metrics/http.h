/* The HTTP server of --metrics. It serves one page at /metrics and a readiness check at /ready. */
#pragma once

#include "util/problem.h"

#include <stdio.h>

struct http_server;

/* Writes the /metrics page. It runs on the server's thread. */
typedef void http_page_fn(void *context, FILE *out);

/*
 * Listens on [ADDRESS:]PORT. Both URLs answer 503 until http_set_ready(). `inherited` is negative,
 * or the http_socket() of the last server, which is used if it is what holds that address.
 */
MUST_CHECK int http_open(const char *address, int inherited, http_page_fn *print_page,
                         void *context, struct http_server **out, struct problem *problem);
void http_set_ready(struct http_server *http);
void http_close(struct http_server *http);

/* Returns the address as bound, with the real port if port 0 was asked for. */
const char *http_address(const struct http_server *http);

int http_socket(const struct http_server *http);
