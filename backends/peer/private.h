/* What the files of this folder share. */
#pragma once

#include "backends/curl/curl.h"
#include "backends/peer/request.h"
#include "util/list.h"
#include "util/table.h"
#include "util/thread.h"

/* A transfer that moves less than this within the timeout counts as stalled. */
#define PROGRESS_STEP MIB
#define IDLE_SESSIONS_MAX 32

struct peer_server;

struct peers {
	struct cluster *cluster;
	int64_t timeout;
	struct peer_server *server; /* NULL if this member serves nobody */
	union address advertised;   /* a wildcard stands for this machine's address to Valkey */
	char *certificate;          /* with its key, in PEM; NULL without TLS */
	char pin[CLUSTER_PIN_SIZE];

#define X(name, help) _Atomic uint64_t name;
	PEER_STATS(X)
#undef X

	/* It asks failing peers whether they are back. Its lock guards the fields below it. */
	struct stoppable thread;
	struct table roster;
	struct list by_use;             /* the same entries, with the latest used last */
	CURLM *idle[IDLE_SESSIONS_MAX]; /* a stack, so that the warmest connections are reused */
	size_t idle_count;
};

/* tls.c */

MUST_CHECK int peer_tls_load(struct peers *peers, const char *path, struct problem *problem);

/* server.c */

/* Takes over the listening socket. */
MUST_CHECK int peer_server_start(struct peers *peers, int socket, struct problem *problem);
void peer_server_stop(struct peer_server *server);
/* Cuts off the peers that read an answer too slowly, since it holds pages in memory. */
void peer_server_drop_slow_readers(struct peer_server *server);

/* transfer.c */

/* A get, with the place that it goes to. Only those whose `err` is -EINPROGRESS are made. */
struct transfer {
	struct peer_get *get;
	char address[ADDRESS_TEXT_SIZE], pin[CLUSTER_PIN_SIZE];
	char why[PEER_WHY_SIZE]; /* out, if the peer is at fault */
	int64_t elapsed;         /* out */

	CURL *easy;
	struct curl_slist *headers;
	int sink_error;
	uint64_t received, milestone;
	int64_t began, due;
};

/* A get that fails through the peer's fault ends in -EAGAIN, and so do the later ones for it. */
void transfers_run(struct peers *peers, struct transfer *transfers, size_t count, size_t at_once,
                   const struct cancel *cancel);
void transfers_close_sessions(struct peers *peers);

/* roster.c: where the peers are, and which of them are failing. */

MUST_CHECK int roster_start(struct peers *peers);
void roster_stop(struct peers *peers);
/* Fills in the transfer's address and pin. It asks the cluster about a member that is new. */
MUST_CHECK int roster_locate(struct peers *peers, struct transfer *transfer,
                             const struct cancel *cancel);
void roster_note_failure(struct peers *peers, uint64_t member, const char *why);
unsigned roster_count_failing(struct peers *peers);
