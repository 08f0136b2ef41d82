/*
 * A call is one batch in progress. Its plan turns items into steps, and results into statuses.
 * call_run() drives the plan, and keeps a request in flight for each bounce buffer.
 *
 * Only the calling thread and its copying threads touch the caller's buffers; the daemon never
 * does. So nothing touches them after the call has returned.
 */
#pragma once

#include "client/buffers.h"
#include "client/connection.h"
#include "util/problem.h"

/* The status of an item that has no answer yet. Callers never see it. */
#define ITEM_PENDING (-EINPROGRESS)
/* One request makes the client copy at most this much, unless a single item is larger. */
#define CALL_SLICE_BYTES (32 * MIB)
#define CALL_MAX_TRANSFERS (WIRE_BOUNCE_BUFFERS * WIRE_MAX_FDS)

/* A file that the daemon holds in a slot. */
struct transfer {
	size_t item;
	uint16_t slot;
	uint64_t done, length; /* these count only bytes that use the bounce buffers */
};

/* A plan's position in the batch. It is reset for each connection, and skips completed items. */
struct progress {
	size_t next;  /* the first item that has not been sent */
	size_t ahead; /* the first item that has not been hinted, or had its file created */
	size_t open_count;
	uint64_t open_bytes; /* the size of the files created ahead of `next` */
	struct transfer transfers[CALL_MAX_TRANSFERS]; /* a ring, oldest first */
	size_t first_transfer, transfer_count;
	struct cursor cursor;
};

/* One step's result, with the item, data and descriptor that belong to it. */
struct answer {
	size_t index;
	struct tierfs_item *item;
	const struct wire_step *step;
	const struct wire_result *result;
	const char *bytes; /* in the bounce buffer, or NULL */
	int fd;            /* -1 unless one came; it is closed after the copies */
};

struct call;

struct plan {
	/* Adds as many steps as it can. The call ends when none is added and none is in flight. */
	void (*fill)(struct call *call, struct frame *frame);
	void (*on_result)(struct call *call, const struct answer *answer);
	/*
	 * Optional. It is called for each call_copy() when that is done and its descriptor is
	 * closed.
	 */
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
	int64_t began, heard_at; /* the latter is when the daemon last answered, or the run began */
	size_t answered;         /* how many items have their status */
	/* Items before `sent` have gone out, and those before `in_doubt` on a connection that
	 * broke. */
	size_t sent, in_doubt;
	uint64_t generation; /* identifies the connection in use */
	struct progress progress;
	struct copy copies[WIRE_MAX_FDS];
	size_t copy_count;
	struct problem problem;
	size_t problem_index; /* the item that the problem is about */
};

/* These are defined in plan_read.c, plan_write.c and plan_simple.c respectively. */
extern const struct plan plan_get, plan_read, plan_view;
extern const struct plan plan_put, plan_write, plan_reserve, plan_commit, plan_discard;
extern const struct plan plan_limits, plan_revision, plan_exists, plan_locate, plan_remove,
        plan_allocate, plan_flush, plan_warm, plan_pin, plan_unpin, plan_evict, plan_sync;

/* Returns NULL for an unknown operation. */
const struct plan *plan_for(enum tierfs_op op);

/* Returns a clock_now() value, or 0 (no deadline) for a negative timeout. */
int64_t call_deadline(int64_t timeout_ms);
void call_init(struct call *call, struct tierfs *client, const struct plan *plan,
               struct tierfs_item *items, size_t count, int64_t timeout_ms);
/* Fails the invalid items, and makes the others pending. */
void call_validate(struct call *call);
/* Runs the pending items, on a new connection whenever one breaks. Some may stay pending. */
MUST_CHECK int call_run(struct call *call);
/* Gives `err` to the items that are still pending, and the problem to tierfs_error(). */
int call_finish(struct call *call, int err);
/* Sets tierfs_error() and returns err. */
int call_report(int err, const char *text);

/* The functions below are for plans to call. */

/* Gives a pending item its status. `why` is optional. */
void call_complete_item(struct call *call, size_t index, int status, const char *why);
/* Advances *index to the first pending item from there on. Returns false if there is none. */
bool call_seek(const struct call *call, size_t *index);
/* Adds a step with the item's key, if there is room. */
bool call_add_keyed(struct call *call, struct frame *frame, size_t index, struct wire_step step);
/* Hints at items past `upto`, so that the daemon loads them while it serves those before. */
void call_hint(struct call *call, struct frame *frame, size_t upto);
void call_copy(struct call *call, const struct answer *answer, uint64_t offset, uint64_t length);
void call_push_transfer(struct call *call, const struct answer *answer, uint64_t length);
/* Returns the oldest transfer, or NULL. */
struct transfer *call_transfer(struct call *call);
/* Returns the transfer of an item, which must have one. */
struct transfer *call_transfer_of(struct call *call, size_t index);
/* Ends the oldest transfer with WIRE_CLOSE or WIRE_PUBLISH. Returns false if the frame is full. */
bool call_end_transfer(struct call *call, struct frame *frame, enum wire_op op);
