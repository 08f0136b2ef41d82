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

struct aws_variant {
	bool fips, dualstack;
};

/* `origin` says in a problem where the URL came from. */
MUST_CHECK int endpoint_parse(const char *url, const char *origin, struct endpoint *out,
                              struct problem *problem);
/* These give AWS's own endpoints. */
void endpoint_of_s3(const char *region, struct aws_variant variant, struct endpoint *out);
void endpoint_of_sts(const char *region, struct aws_variant variant, struct endpoint *out);
/* Whether this is S3 itself, over TLS. Other hosts in AWS's domain may be anybody's. */
bool endpoint_is_aws_s3(const struct endpoint *endpoint);
const char *endpoint_scheme(const struct endpoint *endpoint);
bool endpoint_is_loopback(const struct endpoint *endpoint);
/* Returns the variable that makes libcurl use a proxy for this endpoint, or NULL. */
const char *endpoint_proxy_variable(const struct endpoint *endpoint);
