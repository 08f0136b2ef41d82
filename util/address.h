/* TCP addresses as people write them, and sockets that listen on them. */
#pragma once

#include "util/problem.h"

#include <netinet/in.h>

#define ADDRESS_TEXT_SIZE 64

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* Looks up [HOST:]PORT, which is on loopback without a host. An error starts with `option`. */
MUST_CHECK int address_resolve(const char *option, const char *text, union address *out,
                               struct problem *problem);
/* Reads only what address_text() writes, and asks no name server. */
MUST_CHECK bool address_parse(const char *text, union address *out);
/* The address of this end of a socket. */
MUST_CHECK int address_of_socket(int fd, union address *out);
/* Writes it like 10.0.0.1:80 or [::1]:80. Returns out. */
char *address_text(const union address *address, char out[ADDRESS_TEXT_SIZE]);

uint16_t address_port(const union address *address);
void address_set_port(union address *address, uint16_t port);
bool address_is_wildcard(const union address *address);
bool address_is_loopback(const union address *address);
/* False for a wildcard, for multicast, and for link-local addresses, where clouds keep metadata. */
bool address_is_of_a_host(const union address *address);

/*
 * Returns a listening socket that does not block, or -errno. `inherited` is negative, or a socket
 * of the last server, which is copied if it is what holds that address.
 */
MUST_CHECK int address_listen(const union address *address, int inherited);
