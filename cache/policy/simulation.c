/* Running the policy on a sample of the names, in a cache that is scaled down to match. */
#include "cache/policy/simulation.h"

#include "cache/policy/policy.h"

#include <assert.h>
#include <math.h>

/* The threshold is halved above the first count of residents, and doubled under the second. */
#define MAX_FILES 2048
#define MIN_FILES 256
/* Ghosts give way when the entries run out, so the policy never has to forget a resident. */
#define MAX_ENTRIES (5 * (MAX_FILES + 2))
/* A file takes at least this much of either tier. */
#define MIN_CHARGE (4 * KIB)

/* In place of an inode number, the policy keeps a file's charge, which is even, and this bit. */
#define UNREAD_UPLOAD 1ULL

static void note_gone(void *context, uint64_t resident)
{
	struct simulation *simulation = context;

	assert(simulation->files && resident);
	simulation->files--;
	simulation->bytes -= resident & ~UNREAD_UPLOAD;
}

static void set_threshold(struct simulation *simulation, uint64_t threshold)
{
	simulation->threshold = threshold;
	policy_sample(simulation->policy, threshold, note_gone, simulation);
}

int simulation_open(struct simulation *simulation, uint64_t size)
{
	*simulation = (struct simulation){.size = size};
	int err = policy_create(MAX_ENTRIES, &simulation->policy);

	if (!err)
		set_threshold(simulation, SIMULATION_MAX_THRESHOLD);
	return err;
}

void simulation_close(struct simulation *simulation)
{
	policy_destroy(simulation->policy);
}

/* How many names each sampled one stands for. */
static double weight_of(const struct simulation *simulation)
{
	return 0x1p64 / (double)simulation->threshold;
}

static uint64_t scaled_size(const struct simulation *simulation)
{
	return (uint64_t)((double)simulation->size / weight_of(simulation));
}

static void make_room(struct simulation *simulation)
{
	while (simulation->bytes > scaled_size(simulation)) {
		note_gone(simulation, policy_evict(simulation->policy));
		simulation->full = true;
	}
	while (simulation->files > MAX_FILES)
		set_threshold(simulation, simulation->threshold / 2);
	/* Large files have taken the place of small ones, so the sample has become too thin. */
	if (simulation->full && simulation->files < MIN_FILES &&
	    simulation->threshold < SIMULATION_MAX_THRESHOLD) {
		set_threshold(simulation, simulation->threshold * 2);
		simulation->full = false;
	}
}

static void count(struct simulation *simulation, const struct sample *sample, uint64_t resident)
{
	double weight = weight_of(simulation);

	if (sample->kind == SAMPLE_FILL) {
		simulation->all.fills += weight;
		simulation->missed.fills += resident ? 0 : weight;
		simulation->uploads += sample->uploaded ? weight : 0;
	} else {
		/* The simulation starts empty, and the real cache may not have. */
		bool was_there = !simulation->full && sample->found_within &&
		                 sample->found_within <= simulation->size;

		simulation->all.reads += weight;
		simulation->missed.reads += resident || was_there ? 0 : weight;
		simulation->reused += resident & UNREAD_UPLOAD ? weight : 0;
	}
	simulation->samples++;
}

void simulation_add(struct simulation *simulation, const struct sample *sample)
{
	if (sample->name >= simulation->threshold || sample->kind == SAMPLE_NONE)
		return;

	uint64_t resident = policy_resident(simulation->policy, sample->name);
	uint64_t charge = round_up(max_u64(sample->size, 1), MIN_CHARGE);

	if (sample->kind == SAMPLE_READ || sample->kind == SAMPLE_FILL)
		count(simulation, sample, resident);
	if (resident)
		note_gone(simulation, resident);
	if (sample->kind == SAMPLE_DELETE || charge > scaled_size(simulation)) {
		policy_remove(simulation->policy, sample->name, resident);
		return;
	}
	/* The client would have read the file if this cache had it, and written it otherwise. */
	policy_use(simulation->policy,
	           &(struct policy_use){.name = sample->name,
	                                .ino = charge | (sample->uploaded ? UNREAD_UPLOAD : 0),
	                                .size = sample->size,
	                                .thread = sample->chain,
	                                .write = !resident || sample->kind == SAMPLE_WRITE});
	simulation->files++;
	simulation->bytes += charge;
	make_room(simulation);
}

void simulation_decay(struct simulation *simulation)
{
	double *counts[] = {&simulation->all.reads,    &simulation->all.fills,
	                    &simulation->missed.reads, &simulation->missed.fills,
	                    &simulation->samples,      &simulation->uploads,
	                    &simulation->reused};

	for (size_t i = 0; i < COUNT_OF(counts); i++)
		*counts[i] /= 2;
}

/*
 * Fills are spread over many names, so the share that is missed in the sample holds for them all.
 * Reads are not: a system prompt's block may have a twentieth of them, and be sampled or not. It
 * is hardly ever missed, though, so the missed reads are scaled up as a count.
 */
double simulation_hit_ratio(const struct simulation *simulation, const struct lookups_seen *real)
{
	const struct lookups_seen *all = &simulation->all, *missed = &simulation->missed;
	double fills = all->fills > 0 ? real->fills * missed->fills / all->fills : real->fills;
	double reads = fmin(missed->reads, real->reads);

	return 1 - (fills + reads) / (real->reads + real->fills);
}
