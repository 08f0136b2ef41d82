/* Miniature simulations, against the policy at full size on the same seeded conversations. */
#include "cache/policy/simulation.h"

#include "cache/policy/policy.h"

#include <criterion/criterion.h>
#include <math.h>
#include <xxhash.h>

#define BLOCK (32 * KIB)
#define REQUESTS 12000
#define OPEN_CONVERSATIONS 600

static uint64_t name_of(uint64_t conversation, uint64_t block)
{
	/* Every conversation begins with the same system prompt. */
	return XXH3_64bits_withSeed(&block, sizeof(block), block ? conversation : 0);
}

struct cache {
	struct policy *policy;
	uint64_t files, capacity;
	uint32_t chain;
	struct lookups_seen seen;
	struct simulation *simulation; /* optional */
};

static void look_up(struct cache *cache, uint64_t name)
{
	bool hit = policy_holds(cache->policy, name);

	cache->chain +=
	        !policy_use(cache->policy, &(struct policy_use){name, name, BLOCK, 1, !hit});
	for (cache->files += !hit; cache->files > cache->capacity; cache->files--)
		cr_assert(policy_evict(cache->policy));
	*(hit ? &cache->seen.reads : &cache->seen.fills) += 1;
	if (cache->simulation)
		simulation_add(cache->simulation,
		               &(struct sample){.name = name,
		                                .size = BLOCK,
		                                .chain = cache->chain,
		                                .kind = hit ? SAMPLE_READ : SAMPLE_FILL});
}

/* Each request repeats a conversation's blocks and adds some, and a third begin a new one. */
static struct lookups_seen replay(uint64_t capacity, struct simulation *simulation)
{
	struct cache cache = {.capacity = capacity, .simulation = simulation};
	uint64_t ids[OPEN_CONVERSATIONS] = {0}, lengths[OPEN_CONVERSATIONS] = {0};
	unsigned short seed[3] = {1, 2, 3};

	cr_assert(policy_create(1 << 18, &cache.policy) == 0);
	for (uint64_t request = 1; request <= REQUESTS; request++) {
		size_t at = (size_t)(pow(erand48(seed), 2) * OPEN_CONVERSATIONS);

		if (!ids[at] || nrand48(seed) % 3 == 0) {
			ids[at] = request;
			lengths[at] = 0;
		}
		lengths[at] += 1 + (uint64_t)nrand48(seed) % 8;
		for (uint64_t block = 0; block < lengths[at]; block++)
			look_up(&cache, name_of(ids[at], block));
	}
	policy_destroy(cache.policy);
	return cache.seen;
}

Test(simulation, predicts_a_smaller_and_a_larger_cache_within_two_points)
{
	const uint64_t sizes[] = {1500, 4000, 24000};

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct simulation simulation;

		cr_assert(simulation_open(&simulation, sizes[i] * BLOCK) == 0);
		struct lookups_seen seen = replay(4000, &simulation), real = replay(sizes[i], NULL);
		double predicted = simulation_hit_ratio(&simulation, &seen);
		double measured = real.reads / (real.reads + real.fills);

		cr_assert(fabs(predicted - measured) < 0.02, "%.3f predicted, %.3f measured",
		          predicted, measured);
		simulation_close(&simulation);
	}
}

static void fill(struct simulation *simulation, uint64_t first, uint64_t count, uint64_t size)
{
	for (uint64_t block = first; block < first + count; block++)
		simulation_add(simulation, &(struct sample){.name = name_of(1, block),
		                                            .size = size,
		                                            .kind = SAMPLE_FILL});
}

Test(simulation, samples_less_of_many_files_and_more_again_of_few)
{
	struct simulation simulation;

	cr_assert(simulation_open(&simulation, GIB) == 0);
	fill(&simulation, 0, 400000, 4 * KIB);
	cr_assert(simulation.full && simulation.files > 900 && simulation.files <= 2048);
	cr_assert(simulation.threshold <= SIMULATION_MAX_THRESHOLD / 16);
	fill(&simulation, 400000, 400000, MIB);
	cr_assert(simulation.threshold == SIMULATION_MAX_THRESHOLD);
	cr_assert(simulation.bytes <= GIB / 8);
	simulation_close(&simulation);
}
