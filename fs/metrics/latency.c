#include "fs/metrics/latency.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Threads are spread over shards, so that they seldom fight for a cache line. */
#define SHARDS 16
#define CACHE_LINE 64

#define DECADE(unit) (unit), (unit)*5 / 2, (unit)*5

const int64_t latency_bounds[LATENCY_BOUNDS] = {
        DECADE(10 * MICROSECOND),
        DECADE(100 * MICROSECOND),
        DECADE(MILLISECOND),
        DECADE(10 * MILLISECOND),
        DECADE(100 * MILLISECOND),
        DECADE(SECOND),
        10 * SECOND,
};

struct cell {
	alignas(CACHE_LINE) _Atomic uint64_t nanoseconds;
	_Atomic uint64_t failures, buckets[LATENCY_BOUNDS + 1];
};

struct latency {
	struct cell cells[SHARDS][MOUNT_OP_COUNT];
};

int latency_create(struct latency **out)
{
	*out = aligned_alloc(alignof(struct latency), sizeof(**out));
	if (!*out)
		return -ENOMEM;
	memset(*out, 0, sizeof(**out));
	return 0;
}

static unsigned own_shard(void)
{
	static _Atomic unsigned threads_seen;
	static _Thread_local unsigned number;

	if (!number)
		number = atomic_fetch_add_explicit(&threads_seen, 1, memory_order_relaxed) + 1;
	return number % SHARDS;
}

void latency_record(struct latency *latency, const struct mount_event *event)
{
	struct cell *cell = &latency->cells[own_shard()][event->op];
	size_t bucket = 0;

	while (bucket < LATENCY_BOUNDS && event->duration > latency_bounds[bucket])
		bucket++;
	atomic_fetch_add_explicit(&cell->buckets[bucket], 1, memory_order_relaxed);
	atomic_fetch_add_explicit(&cell->nanoseconds, (uint64_t)event->duration,
	                          memory_order_relaxed);
	if (event->result == -EIO || event->result == -ENOSPC || event->result == -ENOMEM)
		atomic_fetch_add_explicit(&cell->failures, 1, memory_order_relaxed);
}

void latency_read(struct latency *latency, enum mount_op op, struct histogram *out)
{
	*out = (struct histogram){0};
	for (size_t shard = 0; shard < SHARDS; shard++) {
		struct cell *cell = &latency->cells[shard][op];

		out->nanoseconds += atomic_load_explicit(&cell->nanoseconds, memory_order_relaxed);
		out->failures += atomic_load_explicit(&cell->failures, memory_order_relaxed);
		for (size_t i = 0; i <= LATENCY_BOUNDS; i++) {
			uint64_t count =
			        atomic_load_explicit(&cell->buckets[i], memory_order_relaxed);

			out->buckets[i] += count;
			out->count += count;
		}
	}
}

const char *latency_op_name(enum mount_op op)
{
#define X(name) #name,
	static const char *const names[] = {MOUNT_OPS(X)};
#undef X
	return names[op];
}
