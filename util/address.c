#include "util/address.h"

#include "util/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LOOPBACK "127.0.0.1"

static bool split(const char *text, char host[NI_MAXHOST], uint16_t *port)
{
	const char *colon = strrchr(text, ':'), *digits = colon ? colon + 1 : text;
	int length = colon ? (int)(colon - text) : 0;
	bool bracketed = length >= 2 && text[0] == '[' && colon[-1] == ']';
	unsigned long number = strtoul(digits, NULL, 10);

	text_format(host, NI_MAXHOST, "%.*s", bracketed ? length - 2 : length,
	            bracketed ? text + 1 : text);
	*port = (uint16_t)number;
	return digits[0] && !digits[strspn(digits, "0123456789")] && number <= UINT16_MAX &&
	       (bracketed || !strchr(host, ':'));
}

int address_resolve(const char *option, const char *text, union address *out,
                    struct problem *problem)
{
	const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
	struct addrinfo *found;
	char host[NI_MAXHOST];
	uint16_t port;

	if (!split(text, host, &port))
		return problem_set(problem, -EINVAL,
		                   "%s: '%.100s' is not an address; "
		                   "write it like 9567, 0.0.0.0:9567 or [::1]:9567",
		                   option, text);

	bool loopback = !host[0] || strcmp(host, "localhost") == 0;
	int code = getaddrinfo(loopback ? LOOPBACK : host, NULL, &hints, &found);

	if (code)
		return problem_set(problem, -EINVAL,
		                   "%s: cannot find %s: %s; give one of this machine's addresses",
		                   option, host, gai_strerror(code));
	*out = (union address){.v6 = {0}};
	memcpy(out, found->ai_addr, min_u64(found->ai_addrlen, sizeof(*out)));
	freeaddrinfo(found);
	address_set_port(out, port);
	return 0;
}

bool address_parse(const char *text, union address *out)
{
	char host[NI_MAXHOST], again[ADDRESS_TEXT_SIZE];
	bool v6 = text[0] == '[';
	uint16_t port;

	*out = (union address){.v6 = {.sin6_family = v6 ? AF_INET6 : AF_INET}};
	if (!split(text, host, &port) ||
	    inet_pton(out->any.sa_family, host,
	              v6 ? (void *)&out->v6.sin6_addr : (void *)&out->v4.sin_addr) != 1)
		return false;
	address_set_port(out, port);
	return strcmp(address_text(out, again), text) == 0;
}

int address_of_socket(int fd, union address *out)
{
	socklen_t length = sizeof(*out);

	*out = (union address){.v6 = {0}};
	return getsockname(fd, &out->any, &length) ? -errno : 0;
}

static bool is_v6(const union address *address)
{
	return address->any.sa_family == AF_INET6;
}

char *address_text(const union address *address, char out[ADDRESS_TEXT_SIZE])
{
	const void *bytes = is_v6(address) ? (const void *)&address->v6.sin6_addr
	                                   : (const void *)&address->v4.sin_addr;
	char host[INET6_ADDRSTRLEN] = "";

	inet_ntop(address->any.sa_family, bytes, host, sizeof(host));
	text_format(out, ADDRESS_TEXT_SIZE, is_v6(address) ? "[%s]:%u" : "%s:%u", host,
	            address_port(address));
	return out;
}

uint16_t address_port(const union address *address)
{
	return ntohs(is_v6(address) ? address->v6.sin6_port : address->v4.sin_port);
}

void address_set_port(union address *address, uint16_t port)
{
	if (is_v6(address))
		address->v6.sin6_port = htons(port);
	else
		address->v4.sin_port = htons(port);
}

bool address_is_wildcard(const union address *address)
{
	return is_v6(address) ? IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr)
	                      : !address->v4.sin_addr.s_addr;
}

bool address_is_loopback(const union address *address)
{
	return is_v6(address) ? IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr)
	                      : ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

bool address_is_of_a_host(const union address *address)
{
	const struct in6_addr *v6 = &address->v6.sin6_addr;

	if (is_v6(address))
		return !IN6_IS_ADDR_UNSPECIFIED(v6) && !IN6_IS_ADDR_MULTICAST(v6) &&
		       !IN6_IS_ADDR_LINKLOCAL(v6) && !IN6_IS_ADDR_V4MAPPED(v6);

	uint32_t v4 = ntohl(address->v4.sin_addr.s_addr);

	return v4 >> 24 && v4 >> 16 != (169 << 8 | 254) && !IN_MULTICAST(v4) &&
	       v4 != INADDR_BROADCAST;
}

int address_listen(const union address *address, int inherited)
{
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	socklen_t length = is_v6(address) ? sizeof(address->v6) : sizeof(address->v4);
	union address held;
	int on = 1;

	if (fd < 0)
		return -errno;
	if (!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) &&
	    !bind(fd, &address->any, length) && !listen(fd, SOMAXCONN))
		return fd;

	int err = -errno;

	close(fd);
	if (err != -EADDRINUSE || inherited < 0 || address_of_socket(inherited, &held) ||
	    memcmp(&held, address, length) != 0)
		return err;
	fd = fcntl(inherited, F_DUPFD_CLOEXEC, 0);
	return fd < 0 ? -errno : fd;
}
