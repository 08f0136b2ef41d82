/* One socket to the daemon, with its window. One call at a time uses it. */
#pragma once

#include "util/cancel.h"
#include "util/list.h"
#include "util/problem.h"
#include "util/wire.h"

/* A request, from its first step until its reply has been dealt with. */
struct frame {
	struct wire_request request;
	struct wire_step steps[WIRE_MAX_STEPS];
	size_t items[WIRE_MAX_STEPS]; /* that each step is for */
	char keys[WIRE_MAX_KEY_BYTES];
	char *lane;
	size_t lane_used;
};

struct connection {
	struct list link;
	bool busy;           /* guarded by the client's lock, like the link */
	uint64_t generation; /* no other connection of this client has the same */
	int socket;
	char *window;
	struct frame frames[WIRE_LANES];
	struct wire_result results[WIRE_MAX_STEPS];
	char outgoing[sizeof(struct wire_request) + WIRE_MAX_STEPS * sizeof(struct wire_step) +
	              WIRE_MAX_KEY_BYTES];
};

/* These fail with -ETIMEDOUT when cancelled, and with -ECONNRESET when the daemon has gone. */

/* Exchanges hellos on a fresh socket. Cuts `base` down to a directory. */
MUST_CHECK int connection_greet(struct connection *connection, char *base, mode_t umask,
                                const struct cancel *cancel, struct problem *problem);
MUST_CHECK int connection_send(struct connection *connection, const struct frame *frame,
                               const struct cancel *cancel);
/* Waits until a reply has begun to arrive. */
MUST_CHECK int connection_await(struct connection *connection, const struct cancel *cancel);
/* Fills in the results. The caller closes the descriptors, even after a failure. */
MUST_CHECK int connection_receive(struct connection *connection, const struct frame *frame,
                                  struct wire_fds *fds, const struct cancel *cancel);
/* Whether the daemon has hung up on a connection that has nothing in flight. */
bool connection_is_dead(const struct connection *connection);
void connection_free(struct connection *connection);

/* Empties the frame of that lane. */
struct frame *connection_frame(struct connection *connection, unsigned lane);
/* False if there is no room. */
bool frame_add(struct frame *frame, size_t item, const char *key, struct wire_step step);
/* How many bytes one more step could move through the lane. */
size_t frame_room(const struct frame *frame);
