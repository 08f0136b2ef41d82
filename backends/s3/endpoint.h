/* Servers' addresses, and the proxy variables that may come between. */
#pragma once

#include "util/problem.h"

#define ENDPOINT_HOST_SIZE 400

struct endpoint {
	bool secure;
	char name[ENDPOINT_HOST_SIZE]; /* an IPv6 address is in brackets */
	char port[8];                  /* with its colon; empty for the scheme's own */
	char path[256];                /* encoded, with no slash at the end */
};

/* `origin` says in a problem where the URL came from. */
MUST_CHECK int endpoint_parse(const char *url, const char *origin, struct endpoint *out,
                              struct problem *problem);
/* Gives AWS's own endpoint for a service, such as "s3". */
void endpoint_of_aws(const char *service, const char *region, struct endpoint *out);
const char *endpoint_scheme(const struct endpoint *endpoint);
bool endpoint_is_loopback(const struct endpoint *endpoint);
/* Returns the variable that makes libcurl use a proxy for this endpoint, or NULL. */
const char *endpoint_proxy_variable(const struct endpoint *endpoint);
