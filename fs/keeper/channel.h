/*
 * What a keeper and a server say to each other: one JSON object a packet, with descriptors beside
 * it. A keeper may be older than its server, so fields are only ever added.
 *
 *   keeper                                    server
 *   start {settings, or arguments; state} -->
 *                                         <-- prepared    it has changed nothing so far
 *   go {descriptors, last_end, why}       -->             the last server is dead
 *                                         <-- ready {descriptors, state, settings, changes}
 *
 *   ping                                  --> <-- pong
 *   retire                                -->             it ends as soon as it can
 *                                         <-- restart {arguments, folder; tierctl's connection}
 *                                         <-- stopping    its exit will be the keeper's too
 *                                         <-- failed {errno, error}, at any step of its start
 *
 * A keeper that takes a mount over speaks to the running keeper as a server would.
 *
 * A long object, as with thousands of settings, goes in a memfd. That is the last descriptor, and
 * the packet is just "@".
 */
#pragma once

#include "util/descriptors.h"
#include "util/message.h"

#include <string.h>

struct packet {
	json_t *body;
	struct descriptors descriptors;
};

/* Releases `fields`. NULL, as from a json_pack() that failed, gives -ENOMEM. */
MUST_CHECK int channel_send(int channel, const char *type, json_t *fields,
                            const struct descriptors *descriptors);
/* For a packet with nothing but its type. If that fails, the other side has gone or soon will. */
void channel_signal(int channel, const char *type);
/* -ECONNRESET at the end, and -EAGAIN if there is no packet and `wait` is false. */
MUST_CHECK int channel_receive(int channel, bool wait, struct packet *out);
/* Also closes the descriptors that are still in it. */
void packet_free(struct packet *packet);

static inline bool packet_is(const struct packet *packet, const char *type)
{
	return !strcmp(message_get_text(packet->body, "type"), type);
}

/* Encodes a list that ends in NULL, or is NULL. */
json_t *words_encode(const char *const *words);
/* Gives such a list again, in one block that the caller frees. NULL if it cannot. */
char **words_decode(const json_t *array);
