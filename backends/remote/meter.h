/* A remote's counters, its breaker, and what is known of its clock. Any thread. */
#pragma once

#include "backends/remote/remote.h"

#include <stdatomic.h>

struct remote_meter {
	pthread_mutex_t lock; /* guards stats */
	struct remote_stats stats;
	/* The breaker is on the path of every byte and takes no lock: a race costs a wrong hint. */
	atomic_uint strikes; /* failed calls in a row */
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
/* Bytes came or went. */
void meter_progress(struct remote_meter *meter);
/* The remote answered as a working one does, if only to say that a key is absent. */
void meter_good_reply(struct remote_meter *meter);
void meter_failed_call(struct remote_meter *meter, const char *why);
bool meter_failing(struct remote_meter *meter);

/* The remote has just said what time it is, to about a second. */
void meter_saw_clock(struct remote_meter *meter, int64_t remote_time);
int64_t meter_clock(struct remote_meter *meter);

/* Whether an error says that the remote as a whole is of no use, rather than one request. */
static inline bool is_outage(int err)
{
	return err == -EAGAIN || err == -EACCES || err == -ENXIO;
}
