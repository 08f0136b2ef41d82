/*
 * One connection to one server. libcurl finds the host, connects and speaks TLS, which Debian 12's
 * hiredis cannot, and hiredis reads the replies. One thread at a time may use a connection.
 */
#pragma once

#include "backends/cluster/formats.h"

/* How to reach and log in to any server of the cluster. */
struct login {
	struct valkey_url url;
	char *password_file, *ca_file; /* optional */
};

struct connection;

/*
 * Connects, logs in, and checks that the user may run scripts. -EAGAIN and -ETIMEDOUT may pass;
 * -EACCES and -EPROTO are about the settings.
 */
MUST_CHECK int valkey_connect(const struct login *login, const struct endpoint *endpoint,
                              const struct cancel *cancel, struct connection **out,
                              struct problem *problem);
void valkey_disconnect(struct connection *connection);
int valkey_socket(const struct connection *connection);
const union address *valkey_local_address(const struct connection *connection);

/* Sends what the socket takes now. TLS needs the rest offered again from the same address. */
MUST_CHECK int valkey_send(struct connection *connection, const char *data, size_t length,
                           size_t *sent, struct problem *problem);
/* Gives the next reply, or NULL if it has yet to arrive. The caller frees it. */
MUST_CHECK int valkey_receive(struct connection *connection, redisReply **out,
                              struct problem *problem);

/* Says what a server's error says, without the arguments that it may quote. Returns err. */
int problem_from_reply(struct problem *problem, int err, const redisReply *reply);
