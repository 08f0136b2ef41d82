/* Running one simulation for each size of cache, and reading the hit-ratio curve from them. */
#include "cache/traffic/private.h"

#include <math.h>

/* Every figure is halved this often, so that the advice is about today's traffic. */
#define DECAY_PERIOD (12 * 3600 * SECOND)
/* A size that only shapes the curve is left out if it is within this factor of another. */
#define MIN_SPACING 1.3

int traffic_create(struct engine *engine)
{
	engine->traffic = calloc(1, sizeof(*engine->traffic));
	if (!engine->traffic)
		return -ENOMEM;

	struct curve *curve = &engine->traffic->curve;

	pthread_mutex_init(&curve->lock, NULL);
	curve->filling = curve->queues;
	curve->threshold = SIMULATION_MAX_THRESHOLD;
	curve->added_at = curve->decayed_at = clock_now();
	return 0;
}

static void close_simulations(struct curve *curve)
{
	while (curve->count)
		simulation_close(&curve->simulations[--curve->count]);
}

void traffic_destroy(struct engine *engine)
{
	if (!engine->traffic)
		return;
	close_simulations(&engine->traffic->curve);
	pthread_mutex_destroy(&engine->traffic->curve.lock);
	free(engine->traffic);
}

static void size_forecasts(const struct engine *engine, struct advice *advice)
{
	uint64_t memory = engine->memory_budget.size, disk = engine->disk_budget.size;

	advice->now = (struct forecast){.memory_size = memory, .disk_size = disk};
	advice->double_memory = (struct forecast){.memory_size = 2 * memory, .disk_size = disk};
	advice->double_disk = (struct forecast){.memory_size = memory, .disk_size = 2 * disk};
	tier_capacities(engine, &advice->now);
	tier_capacities(engine, &advice->double_memory);
	tier_capacities(engine, &advice->double_disk);
}

static bool has_size_near(const struct curve *curve, uint64_t size, double factor)
{
	for (size_t i = 0; i < curve->count; i++)
		if (fabs(log((double)curve->simulations[i].size / (double)size)) <= log(factor))
			return true;
	return false;
}

static int smaller_first(const void *left, const void *right)
{
	const struct simulation *a = left, *b = right;

	return (a->size > b->size) - (a->size < b->size);
}

/* Simulates the sizes that the forecasts are about, and others around both tiers. */
static int open_simulations(struct curve *curve)
{
	const struct advice *sizes = &curve->totals;
	uint64_t memory = sizes->now.memory.size, local = sizes->now.local.size;
	const uint64_t wanted[] = {memory,     sizes->double_memory.memory.size,
	                           local,      sizes->double_disk.local.size,
	                           local / 2,  local / 4,
	                           local / 8,  local / 16,
	                           local * 4,  local * 8,
	                           memory / 2, memory / 4,
	                           memory * 4, memory * 8};
	const size_t exact = 4;
	int err = 0;

	static_assert(COUNT_OF(wanted) <= CURVE_MAX_POINTS, "each size needs a point");
	for (size_t i = 0; !err && i < COUNT_OF(wanted); i++) {
		if (has_size_near(curve, wanted[i], i < exact ? 1 : MIN_SPACING))
			continue;
		err = simulation_open(&curve->simulations[curve->count], wanted[i]);
		curve->count += !err;
	}
	if (err)
		close_simulations(curve);
	qsort(curve->simulations, curve->count, sizeof(curve->simulations[0]), smaller_first);
	return err;
}

static void decay(struct curve *curve)
{
	struct advice *totals = &curve->totals;

	curve->real.reads /= 2;
	curve->real.fills /= 2;
	totals->seconds /= 2;
	totals->memory_hits /= 2;
	totals->local_hits /= 2;
	totals->disk_written_bytes /= 2;
	for (size_t i = 0; i < curve->count; i++)
		simulation_decay(&curve->simulations[i]);
}

/* Adds the time that has passed, and the disk's writes in it. */
static void add_time(struct curve *curve, uint64_t disk_written_bytes)
{
	int64_t now = clock_now();

	for (; now - curve->decayed_at >= DECAY_PERIOD; curve->decayed_at += DECAY_PERIOD) {
		int64_t end = curve->decayed_at + DECAY_PERIOD;

		curve->totals.seconds += (double)(end - curve->added_at) / (double)SECOND;
		curve->added_at = end;
		decay(curve);
	}
	curve->totals.seconds += (double)(now - curve->added_at) / (double)SECOND;
	curve->added_at = now;
	curve->totals.disk_written_bytes +=
	        (double)(disk_written_bytes - curve->disk_written_bytes);
	curve->disk_written_bytes = disk_written_bytes;
}

static void simulate(struct curve *curve, const struct sample_queue *queue)
{
	curve->real.reads += (double)queue->reads;
	curve->real.fills += (double)queue->fills;
	curve->totals.memory_hits += (double)queue->memory_hits;
	curve->totals.local_hits += (double)queue->local_hits;
	curve->totals.skipped += queue->skipped;
	for (size_t i = 0; i < curve->count; i++)
		for (size_t at = 0; at < queue->count; at++)
			simulation_add(&curve->simulations[i], &queue->samples[at]);
}

/* Gives the simulations all that is queued. Called with the curve's lock, and not the engine's. */
static int catch_up(struct engine *engine)
{
	struct curve *curve = &engine->traffic->curve;
	uint64_t threshold = curve->count ? 0 : SIMULATION_MAX_THRESHOLD;

	for (size_t i = 0; i < curve->count; i++)
		threshold = max_u64(threshold, curve->simulations[i].threshold);
	engine_lock(engine);
	struct sample_queue *queue = curve->filling;
	uint64_t disk_written_bytes = engine->counters.disk_written_bytes;

	curve->filling = &curve->queues[queue == curve->queues];
	memset(curve->filling, 0, offsetof(struct sample_queue, samples));
	curve->threshold = threshold;
	size_forecasts(engine, &curve->totals);
	engine_unlock(engine);

	int err = curve->count ? 0 : open_simulations(curve);

	add_time(curve, disk_written_bytes);
	if (!err)
		simulate(curve, queue);
	return err;
}

int64_t traffic_simulate(struct engine *engine)
{
	struct curve *curve = &engine->traffic->curve;

	if (!curve->filling->count)
		return 0;
	engine_unlock(engine);
	pthread_mutex_lock(&curve->lock);
	if (catch_up(engine))
		log_warn("no memory for the simulations of tierctl advise");
	pthread_mutex_unlock(&curve->lock);
	engine_lock(engine);
	return 0;
}

/* Fills in the point for its size, between the two nearest that are simulated. */
static void interpolate(const struct advice *advice, struct curve_point *point)
{
	const struct curve_point *above = advice->points;

	while (above->size < point->size && above < advice->points + advice->point_count - 1)
		above++;
	point->full = above->full;
	point->hit_ratio = above->hit_ratio;
	if (above == advice->points || above->size <= point->size)
		return;

	const struct curve_point *below = above - 1;
	double share = log((double)point->size / (double)below->size) /
	               log((double)above->size / (double)below->size);

	point->full = below->full;
	point->hit_ratio = below->hit_ratio + share * (above->hit_ratio - below->hit_ratio);
}

static void draw_curve(const struct curve *curve, struct advice *out)
{
	struct forecast *forecasts[] = {&out->now, &out->double_memory, &out->double_disk};
	double ratio = 0;

	/* Each simulation has its own sample, whose noise must not make a larger cache look worse.
	 */
	for (size_t i = 0; i < curve->count; i++) {
		const struct simulation *simulation = &curve->simulations[i];

		ratio = fmax(ratio, simulation_hit_ratio(simulation, &curve->real));
		out->points[out->point_count++] =
		        (struct curve_point){simulation->size, ratio, simulation->full};
	}
	for (size_t i = 0; i < COUNT_OF(forecasts); i++) {
		interpolate(out, &forecasts[i]->memory);
		interpolate(out, &forecasts[i]->local);
	}
}

/* Under upload=reused, a file goes up if it is read while the local tiers still have it. */
static void estimate_uploads(const struct curve *curve, struct advice *out)
{
	const struct simulation *local = curve->simulations;

	while (local->size < out->now.local.size && local < curve->simulations + curve->count - 1)
		local++;
	if (local->uploads <= 0)
		return;
	out->uploads = curve->real.fills * local->uploads / local->all.fills;
	out->unread_uploads = out->uploads * fmax(1 - local->reused / local->uploads, 0);
}

int engine_advise(struct engine *engine, struct advice *out)
{
	struct curve *curve = &engine->traffic->curve;

	pthread_mutex_lock(&curve->lock);
	int err = catch_up(engine);

	if (!err) {
		*out = curve->totals;
		out->lookups = curve->real.reads + curve->real.fills;
		/* The smallest cache has the largest sample. */
		out->samples = curve->simulations[0].samples;
		estimate_uploads(curve, out);
		if (out->samples >= CURVE_MIN_SAMPLES)
			draw_curve(curve, out);
	}
	pthread_mutex_unlock(&curve->lock);
	return err;
}
