/* Turning what clients do into samples for the simulations, on the clients' own threads (Y3). */
#include "cache/traffic/private.h"

#include "cache/core/threads.h"
#include "cache/node/settings.h"

/* With QUEUE_SAMPLES, this bounds the simulations' work to about 130,000 lookups a second. */
#define SIMULATION_DELAY (250 * MILLISECOND)
/* How far back in the queue a rename looks for the write under the temporary name. */
#define RENAME_REACH 32

static bool is_sampled(const struct engine *engine, uint64_t name)
{
	const struct curve *curve = &engine->traffic->curve;

	return name < curve->threshold && curve->filling->count < QUEUE_SAMPLES;
}

static void enqueue(struct engine *engine, struct sample sample)
{
	struct sample_queue *queue = engine->traffic->curve.filling;

	if (!queue->count)
		timer_wake(engine, TIMER_SIMULATE, SIMULATION_DELAY);
	queue->samples[queue->count++] = sample;
}

static uint32_t *chain_of(const struct engine *engine, uint32_t thread)
{
	return &engine->traffic->curve.chains[thread % CHAIN_SLOTS];
}

static bool is_always_uploaded(const struct engine *engine, const struct node *node)
{
	struct settings settings;

	node_settings(node, &settings);
	return engine->remote && !engine->read_only && settings.upload == UPLOAD_ALWAYS;
}

void tier_capacities(const struct engine *engine, struct forecast *forecast)
{
	uint64_t memory = forecast->memory_size - memory_headroom_of(forecast->memory_size);

	forecast->memory.size = memory;
	/* A file goes to the bucket from the disk, so with a remote the disk has a copy of each. */
	forecast->local.size = engine->remote ? max_u64(forecast->disk_size, memory)
	                                      : forecast->disk_size + memory;
}

/* The size of the smallest real cache that had the file, or 0. */
static uint64_t capacity_down_to(const struct engine *engine, enum tier tier)
{
	struct forecast now = {.memory_size = engine->memory_budget.size,
	                       .disk_size = engine->disk_budget.size};

	tier_capacities(engine, &now);
	return tier == TIER_MEMORY ? now.memory.size : tier == TIER_DISK ? now.local.size : 0;
}

static void sample_use(struct engine *engine, const struct node *node, enum sample_kind kind,
                       uint32_t thread, enum tier served_by)
{
	if (is_sampled(engine, node->by_name.hash))
		enqueue(engine,
		        (struct sample){
		                .name = node->by_name.hash,
		                .size = node->row.size,
		                .found_within = capacity_down_to(engine, served_by),
		                .chain = *chain_of(engine, thread),
		                .kind = kind,
		                .uploaded = kind == SAMPLE_FILL && is_always_uploaded(engine, node),
		        });
}

static enum sample_kind kind_of_write(const struct node *node)
{
	return node->class == CLASS_CACHE ? SAMPLE_FILL : SAMPLE_WRITE;
}

void traffic_note_use(struct engine *engine, struct node *node, const struct file_use *use)
{
	struct curve *curve = &engine->traffic->curve;
	struct sample_queue *queue = curve->filling;
	enum sample_kind kind = use->served_by ? SAMPLE_READ : kind_of_write(node);

	assert_locked(engine);
	node->just_written = kind != SAMPLE_READ;
	if (kind == SAMPLE_READ)
		directories_count_hit(engine, node);
	if (!use->follows)
		*chain_of(engine, use->thread) = ++curve->last_chain;
	/* The totals must cover the same time as the samples do. */
	if (queue->count == QUEUE_SAMPLES) {
		queue->skipped += kind != SAMPLE_WRITE;
		return;
	}
	queue->reads += kind == SAMPLE_READ;
	queue->fills += kind == SAMPLE_FILL;
	queue->memory_hits += use->served_by == TIER_MEMORY;
	queue->local_hits += use->served_by == TIER_MEMORY || use->served_by == TIER_DISK;
	sample_use(engine, node, kind, use->thread, use->served_by);
}

static void sample_deletion(struct engine *engine, uint64_t name)
{
	if (is_sampled(engine, name))
		enqueue(engine, (struct sample){.name = name, .kind = SAMPLE_DELETE});
}

void traffic_note_discard(struct engine *engine, const struct node *node)
{
	assert_locked(engine);
	if (is_file(node) && is_linked(node))
		sample_deletion(engine, node->by_name.hash);
}

/* Takes the latest write of the name out of the queue, if it is still there. */
static bool withdraw_write(struct sample_queue *queue, uint64_t name)
{
	for (size_t i = queue->count; i-- > excess(queue->count, RENAME_REACH);) {
		if (queue->samples[i].name == name) {
			queue->samples[i].kind = SAMPLE_NONE;
			return true;
		}
	}
	return false;
}

/* A block is sampled by the name that it will be asked for under, not by its temporary one. */
void traffic_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash,
                         uint32_t thread)
{
	const struct curve *curve = &engine->traffic->curve;

	assert_locked(engine);
	if (!is_file(node))
		return;
	if (old_hash < curve->threshold &&
	    !(node->just_written && withdraw_write(curve->filling, old_hash)))
		sample_deletion(engine, old_hash);
	/* A file that is still being written is sampled when it is closed. */
	if (node->just_written || !node->writers)
		sample_use(engine, node, node->just_written ? kind_of_write(node) : SAMPLE_WRITE,
		           thread, TIER_NONE);
}
