/* One socket to the daemon, with its window. One call at a time uses it. */
#pragma once

#include "util/cancel.h"
#include "util/list.h"
#include "util/problem.h"
#include "util/wire.h"

/* A waiting job checks this often whether it has been stopped. */
#define STOP_POLL (10 * MILLISECOND)

/* A frame holds a request from its first step until its reply has been handled. */
struct frame {
	struct wire_request request;
	struct wire_step steps[WIRE_MAX_STEPS];
	size_t items[WIRE_MAX_STEPS]; /* the index of each step's item */
	char keys[WIRE_MAX_KEY_BYTES];
	char *bounce;
	size_t bounce_used;
};

struct connection {
	struct list link;
	bool busy;           /* guarded by the client's lock, like the link */
	uint64_t generation; /* unique among this client's connections */
	int socket;
	char *window;
	struct frame frames[WIRE_BOUNCE_BUFFERS];
	struct wire_result results[WIRE_MAX_STEPS];
	char outgoing[sizeof(struct wire_request) + WIRE_MAX_STEPS * sizeof(struct wire_step) +
	              WIRE_MAX_KEY_BYTES];
};

/* These fail with -ETIMEDOUT when cancelled, and with -ECONNRESET when the daemon has gone. */

MUST_CHECK int connection_send_hello(int socket, const char *base, mode_t umask, int32_t others,
                                     const struct cancel *cancel);
/*
 * Exchanges hellos on a new socket. If `base` names a file, it is cut to its directory. -EUSERS if
 * the client is to make do with the `others` that it has.
 */
MUST_CHECK int connection_handshake(struct connection *connection, char *base, mode_t umask,
                                    int32_t others, const struct cancel *cancel,
                                    struct problem *problem);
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

/* Empties and returns the frame that uses that bounce buffer. */
struct frame *connection_frame(struct connection *connection, unsigned bounce);
/* Adds a step. Returns false if the frame is full. */
bool frame_add(struct frame *frame, size_t item, const char *key, struct wire_step step);
/* Returns the free bytes in the frame's bounce buffer. */
size_t frame_room(const struct frame *frame);
