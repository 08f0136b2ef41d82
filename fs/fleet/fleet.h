/*
 * A server's part in a fleet: it opens the cluster and the peers as the options say, and reports on
 * them. The engine decides what goes through them. Without --cluster there is no fleet, and every
 * function here takes the NULL that stands for it.
 *
 *   fleet_open()    checks the URL and the password. It changes nothing
 *   fleet_listen()  takes the peers' port, after which the engine may start
 *   fleet_start()   heartbeats tell of the engine's tiers
 *   fleet_stop()    they no longer do, so the engine may stop
 *   fleet_close()   leaves the cluster
 */
#pragma once

#include "backends/peer/peer.h"
#include "cache/counters.h"
#include "cache/engine.h"
#include "fs/options/options.h"
#include "util/descriptors.h"

#include <jansson.h>

struct fleet {
	const struct options *options;
	struct cluster *cluster;
	struct peers *peers;
};

/* With `probe`, it connects. A Valkey that is down then only warns, as it may come back. */
MUST_CHECK int fleet_open(const struct options *options, const char *mountpoint,
                          const struct cancel *probe, struct fleet **out, struct problem *problem);
MUST_CHECK int fleet_listen(struct fleet *fleet, const struct descriptors *inherited,
                            struct problem *problem);
/* Adds the descriptors that the next server needs. They stay this one's own. */
void fleet_keep(const struct fleet *fleet, struct descriptors *kept);
void fleet_start(struct fleet *fleet, struct engine *engine);
void fleet_stop(struct fleet *fleet);
void fleet_close(struct fleet *fleet);

/* Reports. Those in JSON return NULL if memory runs out. */

/* X(name, help). Without a fleet they are all 0. */
#define FLEET_GAUGES(X)                                                       \
	X(cluster_shards, "Shards of the cluster; 0 without --cluster")       \
	X(cluster_shards_down, "Shards of the cluster that are out of reach") \
	X(cluster_joined, "1 while this mount is a member of its cluster")    \
	X(peers_failing, "Peers that this mount has stopped reading from for now")

#define FLEET_COUNTERS(X)                                                            \
	X(cluster_round_trips, "Batches of commands sent to a shard of the cluster") \
	X(cluster_commands, "Commands sent to the cluster")                          \
	X(cluster_failures, "Calls to the cluster that got no answer in time, or an error")

struct fleet_figures {
	FLEET_GAUGES(ENGINE_FIELD)
	FLEET_COUNTERS(ENGINE_FIELD)
	struct peer_stats peers;
	struct problem problem;
};

void fleet_measure(const struct fleet *fleet, struct fleet_figures *out);
/* The status's `cluster`. */
json_t *fleet_status_json(const struct fleet *fleet);
/*
 * For `tierctl peers`: as many members as fit a message, in the order of their numbers from after
 * `after` on, each with the outcome of a ping.
 */
MUST_CHECK int fleet_list(const struct fleet *fleet, uint64_t after, const struct cancel *cancel,
                          json_t **out, struct problem *problem);
/* Adds the checks of `tierctl doctor`. */
void fleet_examine(const struct fleet *fleet, json_t *checks, const struct cancel *cancel);
