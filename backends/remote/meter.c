#include "backends/remote/meter.h"

#include "util/log.h"

#include <stdlib.h>

#define FAILURES_TO_TRIP 3
#define SILENCE_TO_TRIP (3 * SECOND)
#define SILENCE_MESSAGE "nothing has come or gone for 3 s"
#define CLOCK_NOISE (2 * SECOND)

void meter_init(struct remote_meter *meter)
{
	*meter = (struct remote_meter){0};
	pthread_mutex_init(&meter->lock, NULL);
}

void meter_destroy(struct remote_meter *meter)
{
	pthread_mutex_destroy(&meter->lock);
}

void meter_count(struct remote_meter *meter, enum remote_kind kind, bool failed, uint64_t sent,
                 uint64_t received)
{
	pthread_mutex_lock(&meter->lock);
	meter->stats.kinds[kind].requests++;
	meter->stats.kinds[kind].failures += failed;
	meter->stats.kinds[kind].bytes_sent += sent;
	meter->stats.kinds[kind].bytes_received += received;
	pthread_mutex_unlock(&meter->lock);
}

void meter_count_retry(struct remote_meter *meter)
{
	pthread_mutex_lock(&meter->lock);
	meter->stats.retries++;
	pthread_mutex_unlock(&meter->lock);
}

void meter_count_hedge(struct remote_meter *meter)
{
	pthread_mutex_lock(&meter->lock);
	meter->stats.hedges++;
	pthread_mutex_unlock(&meter->lock);
}

void meter_read(struct remote_meter *meter, struct remote_stats *out)
{
	pthread_mutex_lock(&meter->lock);
	*out = meter->stats;
	pthread_mutex_unlock(&meter->lock);
}

static void trip(struct remote_meter *meter, const char *why)
{
	if (!atomic_exchange(&meter->tripped, true))
		log_warn("the remote is failing: %s; tierctl doctor tests it", why);
}

static bool silent_too_long(struct remote_meter *meter)
{
	return meter->waiting && clock_now() - meter->silent_since >= SILENCE_TO_TRIP;
}

void meter_wait_begin(struct remote_meter *meter)
{
	/*
	 * Set the start before raising the count, or a reader could pair this wait with an old
	 * start.
	 */
	if (!meter->waiting)
		meter->silent_since = clock_now() - meter->silence;
	meter->waiting++;
}

void meter_wait_end(struct remote_meter *meter)
{
	int64_t silence = clock_now() - meter->silent_since;

	if (silence >= SILENCE_TO_TRIP)
		trip(meter, SILENCE_MESSAGE);
	meter->silence = silence;
	meter->waiting--;
}

static void break_silence(struct remote_meter *meter)
{
	meter->silence = 0;
	meter->silent_since = clock_now();
}

void meter_progress(struct remote_meter *meter)
{
	if (silent_too_long(meter))
		trip(meter, SILENCE_MESSAGE);
	break_silence(meter);
}

void meter_good_reply(struct remote_meter *meter)
{
	break_silence(meter);
	meter->failures = 0;
	if (atomic_exchange(&meter->tripped, false))
		log_info("the remote works again");
}

void meter_failed_call(struct remote_meter *meter, const char *why)
{
	if (++meter->failures >= FAILURES_TO_TRIP)
		trip(meter, why);
}

bool meter_failing(struct remote_meter *meter)
{
	return meter->tripped || silent_too_long(meter);
}

void meter_saw_clock(struct remote_meter *meter, int64_t remote_time)
{
	int64_t offset = remote_time - clock_wall();

	/* A reply gives whole seconds, so a small offset is noise and counts as none. */
	if (llabs(offset) < CLOCK_NOISE / 2)
		meter->clock_offset = 0;
	else if (llabs(offset - meter->clock_offset) > CLOCK_NOISE)
		meter->clock_offset = offset;
}

int64_t meter_clock(struct remote_meter *meter)
{
	return clock_wall() + meter->clock_offset;
}
