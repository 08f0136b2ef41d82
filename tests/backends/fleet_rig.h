/* Members of a real cluster, for the tests of the cluster and of the peers. */
#pragma once

#include "backends/peer/peer.h"
#include "tests/support/support.h"

#define LIFETIME (600 * SECOND)

/* Its lookups wait as long as a test does, unless the config has a timeout. */
struct cluster *open_cluster(struct cluster_config config);
/* Returns once it has joined. The test closes it. */
struct cluster *join_cluster(struct cluster_config config, const char *scope, uint64_t id);
#define join(valkey, id) join_cluster((struct cluster_config){.url = (valkey)->url}, "scope", id)

/* Makes NAME.crt, NAME.key and NAME.pem, which has both, for 127.0.0.1. Returns the path of NAME.
 */
const char *make_certificate(const char *name);
/* Returns a socket that is connected to a loopback port, and gives up a read after WAIT_MAX. */
int connect_to(int port);

/* A server on loopback that gives one client one fixed answer, whatever it asks. */
struct impostor {
	const char *address, *answer;
	int listener;
	pthread_t thread;
};

struct impostor *impostor_start(const char *answer);
/* Waits until it has answered. */
void impostor_finish(struct impostor *impostor);
