/*
 * One batch on its way. Its plan turns items into steps and results into statuses, and call_run()
 * keeps a request in flight for each lane in between.
 *
 * Only the calling thread and its copying threads touch the caller's buffers, and never the daemon,
 * so a call that has returned has let go of them for good.
 */
#pragma once

#include "client/buffers.h"
#include "client/connection.h"
#include "util/problem.h"

/* The status of an item that has no answer yet. Callers never see it. */
#define ITEM_PENDING (-EINPROGRESS)
/* How much one request has the client copy, unless a single item is larger. */
#define CALL_SLICE_BYTES (32 * MIB)
#define CALL_MAX_TRANSFERS (WIRE_LANES * WIRE_MAX_FDS)

/* A file that the daemon holds in a slot. */
struct transfer {
	size_t item;
	uint16_t slot;
	uint64_t done, length; /* of the bytes that go through the lanes */
};

/* A plan's place in the batch. It starts afresh on each connection, and skips what is settled. */
struct progress {
	size_t next;  /* the first item that has not had its turn */
	size_t ahead; /* the first that has not been hinted, or had its file created */
	size_t open_count;
	uint64_t open_bytes;                           /* of the items in between */
	struct transfer transfers[CALL_MAX_TRANSFERS]; /* a queue */
	size_t first_transfer, transfer_count;
	struct cursor cursor;
};

struct answer {
	size_t index;
	struct tierfs_item *item;
	const struct wire_step *step;
	const struct wire_result *result;
	const char *bytes; /* in the lane, or NULL */
	int fd;            /* -1 unless one came; it is closed after the copies */
};

struct call;

struct plan {
	/* Adds as many steps as it can. The call ends when none is added and none is in flight. */
	void (*fill)(struct call *call, struct frame *frame);
	void (*absorb)(struct call *call, const struct answer *answer);
	/* Optional. Told of each copy that absorb() asked for, once its descriptor is closed. */
	void (*copied)(struct call *call, const struct copy *copy);
	enum wire_op op;
	bool moves_bytes, writes;
	bool reserved; /* it runs on the connection that holds the reservations */
};

struct call {
	struct tierfs *client;
	const struct plan *plan;
	struct tierfs_item *items;
	size_t count;
	struct cancel cancel;
	uint64_t generation; /* of the connection in use */
	struct progress progress;
	struct copy copies[WIRE_MAX_FDS];
	size_t copy_count;
	struct wire_limits limits;
	struct problem problem;
	size_t problem_index; /* of the item that it is about */
};

/* Plans, by where they are defined. */
extern const struct plan plan_get, plan_read, plan_view;
extern const struct plan plan_put, plan_write, plan_reserve, plan_commit, plan_discard;
extern const struct plan plan_limits, plan_exists, plan_locate, plan_remove, plan_allocate,
        plan_flush, plan_warm, plan_pin, plan_unpin, plan_evict, plan_sync;

/* NULL for a number that is no operation. */
const struct plan *plan_for(enum tierfs_op op);

/* A clock_now() value, or 0 for a negative timeout. */
int64_t call_deadline(int64_t timeout_ms);
void call_init(struct call *call, struct tierfs *client, const struct plan *plan,
               struct tierfs_item *items, size_t count, int64_t timeout_ms);
/* Refuses the items that make no sense, and makes the others pending. */
void call_admit(struct call *call);
/* Runs the pending items, on a new connection if the first breaks. Some may stay pending. */
MUST_CHECK int call_run(struct call *call);
/* Gives `err` to the items that are still pending, and the problem to tierfs_error(). */
int call_finish(struct call *call, int err);
/* Sets tierfs_error() and returns err. */
int call_report(int err, const char *text);

/* For plans. */

/* Gives a pending item its status. `why` is optional. */
void call_settle(struct call *call, size_t index, int status, const char *why);
/* Moves *index to a pending item. False at the end. */
bool call_seek(const struct call *call, size_t *index);
/* Adds a step with the item's key, if there is room. */
bool call_add_keyed(struct call *call, struct frame *frame, size_t index, struct wire_step step);
/* Hints at items past `upto`, so that the daemon loads them while it serves those before. */
void call_hint(struct call *call, struct frame *frame, size_t upto);
void call_copy(struct call *call, const struct answer *answer, uint64_t offset, uint64_t length);
void call_push_transfer(struct call *call, const struct answer *answer, uint64_t length);
/* The oldest, or NULL. */
struct transfer *call_transfer(struct call *call);
/* That of an item which has one. */
struct transfer *call_transfer_of(struct call *call, size_t index);
/* Ends the oldest with WIRE_CLOSE or WIRE_PUBLISH, if there is room. */
bool call_end_transfer(struct call *call, struct frame *frame, enum wire_op op);
