/* Opening the peers' server, and the address under which the others know it. */
#include "backends/peer/private.h"

#include "util/log.h"
#include "util/text.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Replaces a wildcard with the address by which this machine reaches Valkey, if it can. */
static bool find_own_address(struct peers *peers, union address *out)
{
	*out = peers->advertised;
	if (!address_is_wildcard(out))
		return true;
	if (!cluster_local_address(peers->cluster, out))
		return false;
	if (peers->advertised.any.sa_family == AF_INET && address_is_loopback(out))
		out->v4 = (struct sockaddr_in){.sin_family = AF_INET,
		                               .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	address_set_port(out, address_port(&peers->advertised));
	return address_is_of_a_host(out) &&
	       (peers->advertised.any.sa_family == AF_INET6 || out->any.sa_family == AF_INET);
}

void peer_describe(struct peers *peers, struct cluster_member *self)
{
	union address own;

	if (peers->server && find_own_address(peers, &own)) {
		address_text(&own, self->address);
		text_copy(self->pin, sizeof(self->pin), peers->pin);
	}
	self->usage.sent_bytes = peers->sent_bytes;
	self->usage.received_bytes = peers->received_bytes;
}

static void describe(void *context, struct cluster_member *self)
{
	peer_describe(context, self);
}

/* While Valkey is down, only an address that nobody could ever reach is known to be wrong. */
static int check_listening_address(struct peers *peers, const char *text, struct problem *problem)
{
	const union address *bound = &peers->advertised;
	union address local, own;
	bool connected = cluster_local_address(peers->cluster, &local);

	if (address_is_wildcard(bound) ? connected && !find_own_address(peers, &own)
	                               : !address_is_of_a_host(bound))
		return problem_set(
		        problem, -EINVAL,
		        "--peer-listen %s: that gives the others no address to connect to; "
		        "name one of this machine's, or add --peer-advertise",
		        text);
	if (connected && address_is_loopback(bound) && !address_is_loopback(&local))
		return problem_set(
		        problem, -EINVAL,
		        "--peer-listen %s: other machines cannot reach a loopback address; "
		        "write 0.0.0.0:%u, or if all members are on this machine, repeat "
		        "the address in --peer-advertise",
		        text, address_port(bound));
	if (connected && address_is_wildcard(bound) && address_is_loopback(&local))
		log_warn("the cluster is on loopback, so peers are told to connect there; if some "
		         "are "
		         "on other machines, give this one's address with --peer-advertise");
	return 0;
}

static int choose_advertised(struct peers *peers, const struct peer_config *config, int socket,
                             struct problem *problem)
{
	union address *advertised = &peers->advertised;
	int err = address_of_socket(socket, advertised);

	if (err)
		return problem_set(problem, err, "--peer-listen: %s", strerror(-err));
	if (!config->advertise)
		return check_listening_address(peers, config->listen, problem);
	err = address_resolve("--peer-advertise", config->advertise, advertised, problem);
	if (!err && !(address_is_of_a_host(advertised) && address_port(advertised)))
		err = problem_set(
		        problem, -EINVAL,
		        "--peer-advertise %s: the others cannot connect to that; give the "
		        "address and the port at which they reach this machine",
		        config->advertise);
	return err;
}

static int listen_for_peers(struct peers *peers, const struct peer_config *config,
                            struct problem *problem)
{
	union address address, last;
	int err = address_resolve("--peer-listen", config->listen, &address, problem);

	if (err)
		return err;
	/* Port 0 asks for any port, and the one that the others know is the best. */
	if (!address_port(&address) && config->inherited >= 0 &&
	    !address_of_socket(config->inherited, &last))
		address_set_port(&address, address_port(&last));

	int socket = address_listen(&address, config->inherited);

	if (socket < 0)
		return problem_set(
		        problem, socket,
		        "cannot listen on %s: %s; give --peer-listen a free port on one of "
		        "this machine's addresses",
		        config->listen, strerror(-socket));
	err = choose_advertised(peers, config, socket, problem);
	if (err)
		close(socket);
	return err ? err : peer_server_start(peers, socket, problem);
}

static void free_peers(struct peers *peers)
{
	if (peers->server)
		peer_server_stop(peers->server);
	transfers_close_sessions(peers);
	free(peers->certificate);
	free(peers);
}

int peer_open(const struct peer_config *config, struct peers **out, struct problem *problem)
{
	struct peers *peers = libcurl_start() ? NULL : calloc(1, sizeof(*peers));

	if (!peers)
		return problem_set(problem, -ENOMEM, "out of memory");
	peers->cluster = config->cluster;
	peers->timeout = config->timeout ? config->timeout : PEER_PATIENCE;

	int err = config->tls_file ? peer_tls_load(peers, config->tls_file, problem) : 0;

	if (!err && config->listen)
		err = listen_for_peers(peers, config, problem);
	if (!err && (err = roster_start(peers)))
		problem_set(problem, err, "cannot start a thread: %s", strerror(-err));
	if (err) {
		free_peers(peers);
		return err;
	}
	cluster_set_describer(peers->cluster, CLUSTER_PART_PEERS, describe, peers);
	*out = peers;
	return 0;
}

void peer_close(struct peers *peers)
{
	if (!peers)
		return;
	cluster_set_describer(peers->cluster, CLUSTER_PART_PEERS, NULL, NULL);
	roster_stop(peers);
	free_peers(peers);
}

void peer_stats(struct peers *peers, struct peer_stats *out)
{
#define X(name, help) out->name = peers->name;
	PEER_STATS(X)
#undef X
	out->failing = roster_count_failing(peers);
}
