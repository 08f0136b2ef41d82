#include "fs/socket/traffic.h"

#include "util/message.h"

#include <math.h>

#define SECONDS_A_DAY 86400

static json_t *count_if(bool known, uint64_t count)
{
	return known ? message_count(count) : json_null();
}

static json_t *rounded(double count)
{
	return message_count((uint64_t)llround(count));
}

json_t *directory_use_json(const struct directory_use *use, bool with_placement)
{
	const struct placement *at = &use->placement;
	bool placed = with_placement && !use->refused;

	/* clang-format off */
	return json_pack("{so so so so so so so so so so sb}",
	        "name", message_text(use->name),
	        "files", count_if(placed, at->files),
	        "size", count_if(placed, at->size),
	        "memory_bytes", count_if(placed, at->memory_bytes),
	        "disk_bytes", count_if(placed, at->disk_bytes),
	        "remote_bytes", count_if(placed, at->remote_bytes),
	        "hits", count_if(!use->refused, use->traffic.hits),
	        "misses", count_if(!use->refused, use->traffic.misses),
	        "read_bytes", count_if(!use->refused, use->traffic.read_bytes),
	        "written_bytes", count_if(!use->refused, use->traffic.written_bytes),
	        "partial", use->partial);
	/* clang-format on */
}

static json_t *curve_json(const struct advice *advice)
{
	json_t *array = json_array();

	for (size_t i = 0; i < advice->point_count; i++) {
		const struct curve_point *point = &advice->points[i];

		if (json_array_append_new(
		            array, json_pack("{so sf sb}", "size", message_count(point->size),
		                             "hit_ratio", point->hit_ratio, "full", point->full))) {
			json_decref(array);
			return NULL;
		}
	}
	return array;
}

static json_t *tier_json(uint64_t option, const struct curve_point *point)
{
	return json_pack("{so so sf sb}", "limit_bytes", message_count(option), "size",
	                 message_count(point->size), "hit_ratio", point->hit_ratio, "full",
	                 point->full);
}

static json_t *forecast_json(const struct advice *advice, const struct forecast *forecast)
{
	if (!advice->point_count)
		return json_null();
	return json_pack("{so so}", "memory", tier_json(forecast->memory_size, &forecast->memory),
	                 "local", tier_json(forecast->disk_size, &forecast->local));
}

static json_t *measured_json(const struct advice *advice)
{
	if (advice->lookups < 1)
		return json_null();
	return json_pack("{sf sf}", "memory_hit_ratio", advice->memory_hits / advice->lookups,
	                 "local_hit_ratio", advice->local_hits / advice->lookups);
}

static json_t *uploads_json(const struct advice *advice)
{
	if (!advice->point_count)
		return json_null();
	return json_pack("{so so}", "count", rounded(advice->uploads), "saved_by_reused",
	                 rounded(advice->unread_uploads));
}

static json_t *drives_json(const struct advice *advice, const struct engine_status *status)
{
	double a_day = advice->disk_written_bytes * SECONDS_A_DAY / fmax(advice->seconds, 1);
	uint64_t count = 0;

	for (size_t i = 0; i < status->drive_count; i++)
		count += !status->drives[i].failure && !status->drives[i].draining;
	return json_pack("{so so so}", "count", message_count(count), "limit_bytes",
	                 message_count(advice->now.disk_size), "written_bytes_per_day",
	                 rounded(a_day));
}

json_t *advice_json(const struct advice *advice, const struct engine_status *status)
{
	/* clang-format off */
	return json_pack("{sb sf so so si so so so so so so so so}",
	        "enough", advice->point_count > 0,
	        "seconds", advice->seconds,
	        "lookups", rounded(advice->lookups),
	        "samples", rounded(advice->samples),
	        "samples_needed", CURVE_MIN_SAMPLES,
	        "skipped", message_count(advice->skipped),
	        "measured", measured_json(advice),
	        "curve", curve_json(advice),
	        "now", forecast_json(advice, &advice->now),
	        "double_memory", forecast_json(advice, &advice->double_memory),
	        "double_disk", forecast_json(advice, &advice->double_disk),
	        "uploads", uploads_json(advice),
	        "drives", drives_json(advice, status));
	/* clang-format on */
}
