/* A remote's counters, its circuit breaker, and the offset of its clock. It is thread-safe. */
#pragma once

#include "backends/remote/remote.h"

#include <stdatomic.h>

struct remote_meter {
	pthread_mutex_t lock; /* guards stats */
	struct remote_stats stats;
	/*
	 * The breaker's fields take no lock, because every transfer updates them often. It is only
	 * a hint, so a race does no harm.
	 */
	atomic_uint failures; /* failed calls in a row */
	/* Time spent waiting since the last byte. It adds up over callers that give up early. */
	_Atomic int64_t silence;
	atomic_uint waiting;
	_Atomic int64_t silent_since; /* meaningful while anything is waiting */
	atomic_bool tripped;          /* each change is logged */
	_Atomic int64_t clock_offset;
};

void meter_init(struct remote_meter *meter);
void meter_destroy(struct remote_meter *meter);

void meter_count(struct remote_meter *meter, enum remote_kind kind, bool failed, uint64_t sent,
                 uint64_t received);
void meter_count_retry(struct remote_meter *meter);
void meter_count_hedge(struct remote_meter *meter);
void meter_read(struct remote_meter *meter, struct remote_stats *out);

/* Brackets time spent waiting for the remote, as opposed to a callback or a free slot. */
void meter_wait_begin(struct remote_meter *meter);
void meter_wait_end(struct remote_meter *meter);
/* Records that bytes were sent or received. */
void meter_progress(struct remote_meter *meter);
/* Records a proper reply, even one that says that a key is absent. This resets the breaker. */
void meter_good_reply(struct remote_meter *meter);
void meter_failed_call(struct remote_meter *meter, const char *why);
bool meter_failing(struct remote_meter *meter);

/* Records the time that the remote has just reported, which is accurate to about a second. */
void meter_saw_clock(struct remote_meter *meter, int64_t remote_time);
int64_t meter_clock(struct remote_meter *meter);

/*
 * Whether an error means that the whole remote is unusable, and not just that one request failed.
 */
static inline bool is_outage(int err)
{
	return err == -EAGAIN || err == -EACCES || err == -ENXIO;
}
