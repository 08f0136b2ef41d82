/*
 * Sends each command to the server that has its key, follows redirections, and keeps the map of
 * slots. A single server is a cluster whose one shard has every slot.
 */
#pragma once

#include "backends/cluster/link.h"

#define MAX_SHARDS 256

struct router;

/* A command's word. TEXT() makes one of a string. */
struct word {
	const void *data;
	size_t length;
};

#define TEXT(string) ((struct word){(string), strlen(string)})
#define WORD_LIST(...) \
	(const struct word[]){__VA_ARGS__}, COUNT_OF(((const struct word[]){__VA_ARGS__}))

/* `key` chooses the shard. After a failure, router_run() reports -ENOMEM for the command. */
void command_format(struct command *command, const char *key, const struct word *words,
                    size_t count);
void commands_free(struct command *commands, size_t count);

MUST_CHECK int router_open(const struct cluster_config *config, struct router **out,
                           struct problem *problem);
void router_close(struct router *router);
const struct login *router_login(const struct router *router);

struct route {
	int64_t patience; /* how long a shard may be silent */
	bool blocking;    /* the command waits in the server, so it needs a link of its own */
	const struct cancel *cancel;
};

/* Runs the commands. -EAGAIN if any of them got no reply, or an error for one. */
MUST_CHECK int router_run(struct router *router, struct command *commands, size_t count,
                          const struct route *route);
/* Asks for the map of slots, if there is reason to doubt it. Only one thread may call it. */
void router_refresh(struct router *router, const struct route *route);
/* Numbers the shards from 0, and says which one has each of these slots. */
void router_shards(struct router *router, const uint16_t *slots, size_t count, uint16_t *out);

bool router_is_up(struct router *router);
/* Takes this machine's address from a connection that is not a link's. */
void router_note_connection(struct router *router, const struct connection *connection);
bool router_local_address(struct router *router, union address *out);
void router_stats(struct router *router, struct cluster_stats *out);
