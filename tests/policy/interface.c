/* What each call promises. In these tests a file's ino is its name. */
#include "cache/policy/policy.h"

#include <criterion/criterion.h>
#include <errno.h>

#define BLOCK (32 * KIB)

static struct policy *policy;

static void create(void)
{
	cr_assert_eq(policy_create(1 << 20, &policy), 0);
}

static void destroy(void)
{
	policy_destroy(policy);
}

TestSuite(policy, .init = create, .fini = destroy);

static void use(uint64_t name, uint64_t size, uint32_t thread, bool write)
{
	policy_use(policy, &(struct policy_use){name, name, size, thread, write});
}

static void read_block(uint64_t name)
{
	use(name, BLOCK, 1, false);
}

static void stat_and_write(uint64_t name, uint32_t thread)
{
	policy_miss(policy, thread);
	use(name, BLOCK, thread, true);
}

static void read_bystanders(void)
{
	for (uint64_t name = 1000; name < 1100; name++)
		read_block(name);
}

/* Adds other, much-used files, so that the chains under test are a small part of the tier. */
static void add_bystanders(void)
{
	for (int round = 0; round < 9; round++)
		read_bystanders();
}

static void expect_victims(const uint64_t *victims, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		uint64_t victim = policy_evict(policy);

		cr_assert_eq(victim, victims[i], "victim %zu is %lu, not %lu", i, victim,
		             victims[i]);
	}
}

#define EXPECT_VICTIMS(...) \
	expect_victims((uint64_t[]){__VA_ARGS__}, COUNT_OF(((uint64_t[]){__VA_ARGS__})))

Test(policy, needs_room_for_an_entry)
{
	struct policy *none;

	cr_assert_eq(policy_create(0, &none), -EINVAL);
}

Test(policy, without_evidence_the_oldest_goes_first)
{
	for (uint64_t name = 1; name <= 4; name++)
		read_block(name);
	read_block(1);
	EXPECT_VICTIMS(2, 3, 4, 1, 0);
	cr_assert_not(policy_holds(policy, 1));
}

Test(policy, a_chain_goes_tail_first_although_each_write_follows_a_stat)
{
	add_bystanders();
	for (uint64_t name = 1; name <= 4; name++)
		stat_and_write(name, 1);
	read_bystanders();
	EXPECT_VICTIMS(4, 3, 2, 1);
}

Test(policy, an_extra_failed_lookup_starts_a_new_chain)
{
	add_bystanders();
	for (uint64_t name = 1; name <= 6; name++) {
		if (name == 4)
			policy_miss(policy, 1);
		stat_and_write(name, 1);
	}
	read_bystanders();
	/* A chain's last block is the least likely to be used again. */
	EXPECT_VICTIMS(3, 6, 2, 1, 5, 4);
}

Test(policy, a_close_that_is_reported_after_the_next_stat_does_not_break_a_chain)
{
	add_bystanders();
	policy_miss(policy, 1);
	for (uint64_t name = 1; name <= 6; name++) {
		bool late = name == 3;

		policy_note_create(policy, 1);
		if (late)
			policy_miss(policy, 1);
		use(name, BLOCK, 1, true);
		if (!late)
			policy_miss(policy, 1);
	}
	read_bystanders();
	EXPECT_VICTIMS(6, 5, 4, 3, 2, 1);
}

Test(policy, each_thread_has_its_own_chain)
{
	add_bystanders();
	for (uint64_t name = 1; name <= 3; name++) {
		stat_and_write(name, 7);
		stat_and_write(name + 10, 8);
	}
	read_bystanders();
	EXPECT_VICTIMS(3, 13, 2, 1, 12, 11);
}

Test(policy, a_thread_that_only_writes_still_loses_its_old_files_first)
{
	for (uint64_t name = 1; name <= 5000; name++) {
		stat_and_write(name, 1);
		if (name > 400)
			cr_assert_lt(policy_evict(policy), name - 200);
	}
}

Test(policy, the_blocks_of_a_running_request_are_spared)
{
	add_bystanders();
	for (uint64_t name = 1; name <= 4; name++)
		stat_and_write(name, 1);
	cr_assert_geq(policy_evict(policy), 1000);
}

Test(policy, a_cold_admission_is_the_next_victim)
{
	read_block(1);
	policy_admit(policy, 2, 2, BLOCK, true);
	policy_admit(policy, 1, 1, BLOCK, true);
	EXPECT_VICTIMS(2, 1, 0);
}

Test(policy, a_victim_that_is_put_back_is_not_chosen_again_at_once)
{
	add_bystanders();
	read_block(1);
	read_bystanders();
	EXPECT_VICTIMS(1);
	policy_admit(policy, 1, 1, BLOCK, false);
	cr_assert_neq(policy_evict(policy), 1);
}

Test(policy, prefetched_files_that_nobody_reads_do_not_flush_the_hot_ones)
{
	unsigned short seed[3] = {1, 2, 3};
	unsigned held = 0, misses = 0;

	for (uint64_t round = 1; round <= 5000; round++) {
		uint64_t hot = 1 + nrand48(seed) % 100;
		bool missed = !policy_holds(policy, hot);

		misses += missed;
		read_block(hot);
		for (uint64_t i = 0; i < 3; i++)
			policy_admit(policy, round * 1000 + i, round * 1000 + i, BLOCK, false);
		for (held += missed + 3; held > 200; held--)
			policy_evict(policy);
	}
	cr_assert_lt(misses, 500, "%u of 5,000 reads missed", misses);
}

Test(policy, a_temporary_name_joins_the_history_of_the_final_one)
{
	read_block(1);
	read_block(1);
	EXPECT_VICTIMS(1);
	use(99, BLOCK, 1, true);
	policy_rename(policy, 99, 1);
	cr_assert(policy_holds(policy, 1));
	cr_assert_not(policy_holds(policy, 99));
	read_block(2);
	add_bystanders();
	EXPECT_VICTIMS(2, 99);
}

Test(policy, removing_an_earlier_file_of_that_name_changes_nothing)
{
	read_block(1);
	policy_remove(policy, 1, 77);
	cr_assert(policy_holds(policy, 1));
	policy_remove(policy, 1, 1);
	EXPECT_VICTIMS(0);
}

Test(policy, one_pass_over_a_large_file_leaves_the_blocks)
{
	for (uint64_t name = 1; name <= 5000; name++)
		read_block(name % 50 + 1);
	use(777, GIB, 1, false);
	EXPECT_VICTIMS(777);
	use(777, GIB, 1, false);
	EXPECT_VICTIMS(777);
}

Test(policy, a_full_table_gives_up_ghosts_before_residents)
{
	destroy();
	cr_assert_eq(policy_create(3, &policy), 0);
	for (uint64_t name = 1; name <= 3; name++)
		read_block(name);
	EXPECT_VICTIMS(1);
	read_block(4);
	cr_assert_not(policy_overflowed(policy));
	read_block(5);
	cr_assert(policy_overflowed(policy));
	cr_assert_not(policy_overflowed(policy));
	EXPECT_VICTIMS(3, 4, 5, 0);
}

enum { MODEL_NAMES = 3000 };

/* For each name, the model holds the ino of its resident file, or 0. */
static void evict_from_model(uint64_t *model)
{
	uint64_t victim = policy_evict(policy);
	size_t name = 0;

	while (victim && name < MODEL_NAMES && model[name] != victim)
		name++;
	cr_assert_lt(name, MODEL_NAMES, "%lu was not resident", victim);
	if (victim)
		model[name] = 0;
}

Test(policy, random_calls_agree_with_a_model)
{
	static uint64_t model[MODEL_NAMES];
	unsigned short seed[3] = {1, 2, 3};

	for (uint64_t ino = 1; ino < 60000; ino++) {
		uint64_t name = nrand48(seed) % MODEL_NAMES, other = nrand48(seed) % MODEL_NAMES;
		uint64_t size = (uint64_t)1 << nrand48(seed) % 64;
		long action = nrand48(seed) % 10;

		if (action < 5) {
			policy_use(policy,
			           &(struct policy_use){name, ino, size, ino % 3, action < 3});
			model[name] = ino;
		} else if (action == 5) {
			policy_admit(policy, name, ino, size, other % 2);
			model[name] = ino;
		} else if (action == 6) {
			policy_remove(policy, name, model[name]);
			model[name] = 0;
		} else if (action == 7 && model[name] && name != other) {
			policy_rename(policy, name, other);
			model[other] = model[name];
			model[name] = 0;
		} else {
			evict_from_model(model);
		}
		cr_assert_eq(policy_holds(policy, other), model[other] != 0);
	}
	for (size_t i = 0; i < MODEL_NAMES; i++)
		evict_from_model(model);
	for (size_t name = 0; name < MODEL_NAMES; name++)
		cr_assert_eq(model[name], 0);
}
