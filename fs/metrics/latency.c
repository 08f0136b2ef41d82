#include "fs/metrics/latency.h"

#include <stdatomic.h>
#include <stdlib.h>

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

struct op_latency {
	_Atomic uint64_t nanoseconds, failures, buckets[LATENCY_BOUNDS + 1];
};

struct latency {
	struct op_latency ops[MOUNT_OP_COUNT];
};

int latency_create(struct latency **out)
{
	*out = calloc(1, sizeof(**out));
	return *out ? 0 : -ENOMEM;
}

void latency_record(struct latency *latency, const struct mount_event *event)
{
	struct op_latency *counts = &latency->ops[event->op];
	size_t bucket = 0;

	while (bucket < LATENCY_BOUNDS && event->duration > latency_bounds[bucket])
		bucket++;
	counts->buckets[bucket]++;
	counts->nanoseconds += (uint64_t)event->duration;
	if (event->result == -EIO || event->result == -ENOSPC || event->result == -ENOMEM)
		counts->failures++;
}

void latency_read(struct latency *latency, enum mount_op op, struct histogram *out)
{
	struct op_latency *counts = &latency->ops[op];

	*out = (struct histogram){.nanoseconds = counts->nanoseconds, .failures = counts->failures};
	for (size_t i = 0; i <= LATENCY_BOUNDS; i++) {
		out->buckets[i] = counts->buckets[i];
		out->count += out->buckets[i];
	}
}

const char *latency_op_name(enum mount_op op)
{
#define X(name) #name,
	static const char *const names[] = {MOUNT_OPS(X)};
#undef X
	return names[op];
}
