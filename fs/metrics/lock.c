/* The profile of the engine's lock, as a part of the status. */
#include "cache/lock_profile.h"
#include "fs/metrics/private.h"
#include "util/message.h"

#include <stdlib.h>

/* The status has to fit in one message. */
#define MAX_PLACES_SHOWN 64

static double in_seconds(double nanoseconds)
{
	return nanoseconds / (double)SECOND;
}

static int by_longest_cpu(const void *a, const void *b)
{
	const struct lock_place *first = a, *second = b;

	return (first->longest_cpu < second->longest_cpu) -
	       (first->longest_cpu > second->longest_cpu);
}

static json_t *places_json(struct lock_place *places)
{
	json_t *array = json_array();

	qsort(places, LOCK_PLACES, sizeof(*places), by_longest_cpu);
	for (const struct lock_place *at = places; at < places + MAX_PLACES_SHOWN && at->holds;
	     at++) {
		json_t *place =
		        json_pack("{so ss ss so sf sf sf}", "thread", message_text(at->thread),
		                  "from", at->from, "to", at->to, "holds", message_count(at->holds),
		                  "held_cpu_seconds", in_seconds((double)at->cpu),
		                  "longest_seconds", in_seconds((double)at->longest),
		                  "longest_cpu_seconds", in_seconds((double)at->longest_cpu));

		if (json_array_append_new(array, place)) {
			json_decref(array);
			return NULL;
		}
	}
	return array;
}

json_t *lock_profile_json(struct engine *engine)
{
	struct lock_profile *profile = engine_lock_profile(engine);

	if (!profile)
		return json_null();
	const struct durations *holds = &profile->holds;
	json_t *object = json_pack(
	        "{sf so sf sf sf sf sf sf so so so}", "seconds",
	        in_seconds((double)profile->elapsed), "holds", message_count(holds->total),
	        "held_seconds", in_seconds((double)profile->held), "held_cpu_seconds",
	        in_seconds((double)profile->held_cpu), "p50_seconds",
	        in_seconds(durations_percentile(holds, 50)), "p99_seconds",
	        in_seconds(durations_percentile(holds, 99)), "p9999_seconds",
	        in_seconds(durations_percentile(holds, 99.99)), "longest_seconds",
	        in_seconds(durations_percentile(holds, 100)), "over_1ms",
	        message_count(profile->long_holds), "over_1ms_cpu",
	        message_count(profile->long_holds_cpu), "places", places_json(profile->places));

	free(profile);
	return object;
}
