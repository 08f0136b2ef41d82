/*
 * Ranking the residents, and choosing the victim.
 *
 * Residents are on one list for each group (how often used) and size class, in the order of their
 * last use, from the cold end to the hot end. The victim is the cold end that promises the fewest
 * hits for its size.
 *
 * A block is worthless once its predecessor is gone. So the blocks that a thread uses in a row, its
 * run, are linked tail first: each on the cold side of the one before.
 */
#include "cache/policy/policy.h"

#include "cache/core/core.h"
#include "cache/policy/hazard.h"
#include "cache/policy/store.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

/* Groups 0 to 4 hold files used 1, 2, 3-4, 5-8 and more times. The last holds admitted ones. */
#define GROUP_ADMITTED (HAZARD_GROUPS - 1)
#define MANY_USES 9

#define MIN_CLASS_BYTES (4 * KIB)
#define SIZE_CLASSES 28 /* powers of two */

#define GHOSTS_PER_RESIDENT 4
/* How many client threads' runs are followed at once. */
#define RUN_SLOTS 1024
/* The least time between two refreshes of the ranks. */
#define MIN_REFRESH_PERIOD 1024
/* The most entries that one tick visits (E3). */
#define MAX_SWEEP_STEP 64
/* A file younger than this probably belongs to a request that is still running. */
#define IN_USE_AGE 64
/* How far down a chain the search for its tail goes (E3). */
#define MAX_TAIL_STEPS 256
/* A later block goes in the victim's place if it has at most this many times the value. */
#define TAIL_MARGIN 4
/* The sweep caps ages at this, so that the clock can wrap. */
#define MAX_AGE (1U << 30)

enum state {
	STATE_FREE,
	STATE_RANKED,      /* a resident */
	STATE_EVICT_FIRST, /* a resident that goes before all others */
	STATE_EVICTED,     /* a ghost */
	STATE_REMOVED,     /* a ghost that was not the policy's choice */
};

/* What a client thread did last. */
struct run {
	uint32_t thread;
	uint32_t previous;            /* the entry that it used last */
	uint32_t began_at;            /* when it last put a file at a hot end */
	uint32_t misses, last_misses; /* since the previous use, and just before it */
	bool wrote;                   /* the previous use was a write */
};

struct policy {
	struct policy_store store;
	struct policy_list ranked[SIZE_CLASSES][HAZARD_GROUPS], evict_first, ghosts;
	uint32_t residents_at[SIZE_CLASSES];
	uint32_t resident_count, ghost_count;
	double resident_bytes; /* by size class, so within a factor of 1.5 */
	bool overflowed;
	uint32_t in_use_age; /* IN_USE_AGE, or less if the policy sees only a sample */

	uint32_t now;                 /* the clock (E4) */
	uint32_t refreshed_at, swept; /* entries up to `swept` are counted for the next refresh */
	struct hazard hazard;
	struct run runs[RUN_SLOTS];
};

static struct policy_entry *entry_at(const struct policy *policy, uint32_t index)
{
	return &policy->store.entries[index];
}

static bool is_resident(const struct policy_entry *entry)
{
	return entry->state == STATE_RANKED || entry->state == STATE_EVICT_FIRST;
}

static double class_bytes(unsigned size_class)
{
	return (double)(MIN_CLASS_BYTES << size_class);
}

/* The nearest size class, so that a round size and the same with a header share a list. */
static uint8_t size_class_of(uint64_t size)
{
	uint8_t size_class = 0;

	while (size_class < SIZE_CLASSES - 1 && size > (MIN_CLASS_BYTES << size_class) / 5 * 7)
		size_class++;
	return size_class;
}

static unsigned group_by_uses(const struct policy_entry *entry)
{
	return entry->uses <= 1 ? 0 : 32 - (unsigned)__builtin_clz(entry->uses - 1U);
}

static unsigned group_of(const struct policy_entry *entry)
{
	return entry->admitted ? GROUP_ADMITTED : group_by_uses(entry);
}

static uint32_t age_of(const struct policy *policy, const struct policy_entry *entry)
{
	return policy->now - (entry->admitted ? entry->admitted_at : entry->used_at);
}

/*
 * The age up to which a file counts as recent. It bounds how far the order on a list may differ
 * from that of last use, and how long an admitted file is spared.
 */
static uint32_t recent_period(const struct policy *policy)
{
	return policy->resident_count / 4 + 1;
}

static struct policy_list *list_of(struct policy *policy, const struct policy_entry *entry)
{
	if (entry->state == STATE_RANKED)
		return &policy->ranked[entry->size_class][group_of(entry)];
	return entry->state == STATE_EVICT_FIRST ? &policy->evict_first : &policy->ghosts;
}

/* Adds the entry to the policy's totals, or with a `change` of -1 takes it out. */
static void count_entry(struct policy *policy, const struct policy_entry *entry, int change)
{
	if (!is_resident(entry)) {
		policy->ghost_count += change;
		return;
	}
	policy->resident_count += change;
	policy->residents_at[entry->size_class] += change;
	policy->resident_bytes += change * class_bytes(entry->size_class);
}

/* Takes the entry off its list, if it is on one (E2). */
static void detach(struct policy *policy, uint32_t index)
{
	struct policy_entry *entry = entry_at(policy, index);

	if (entry->state == STATE_FREE)
		return;
	policy_store_unlink(&policy->store, list_of(policy, entry), index);
	count_entry(policy, entry, -1);
	entry->state = STATE_FREE;
}

/*
 * Puts the entry on the cold side of `hotter` and returns true, if that is on the same list.
 * Otherwise it puts the entry at the hot end.
 */
static bool attach(struct policy *policy, uint32_t index, enum state state, uint32_t hotter)
{
	struct policy_entry *entry = entry_at(policy, index);
	const struct policy_entry *neighbour = entry_at(policy, hotter);

	assert_rule(E2, entry->state == STATE_FREE);
	entry->state = state;

	struct policy_list *list = list_of(policy, entry);
	bool beside =
	        hotter != index && neighbour->state == state && list_of(policy, neighbour) == list;

	policy_store_link(&policy->store, list, index, beside ? hotter : 0);
	count_entry(policy, entry, 1);
	return beside;
}

/* Puts a recently used file back among the residents, behind its parent if that is recent too. */
static void attach_again(struct policy *policy, uint32_t index)
{
	uint32_t parent = entry_at(policy, index)->parent;
	bool recent = age_of(policy, entry_at(policy, parent)) < recent_period(policy);

	attach(policy, index, STATE_RANKED, recent ? parent : 0);
}

/*
 * Reports an event at the entry's age. An admitted file that was used before has two ages, since
 * its last use and since its admission, and counts in both groups.
 */
static void observe(struct policy *policy, const struct policy_entry *entry,
                    enum hazard_event event)
{
	if (entry->uses)
		hazard_observe(&policy->hazard, event, group_by_uses(entry),
		               policy->now - entry->used_at);
	if (entry->admitted)
		hazard_observe(&policy->hazard, event, GROUP_ADMITTED,
		               policy->now - entry->admitted_at);
}

/* Frees the entry. */
static void forget(struct policy *policy, uint32_t index, enum hazard_event why)
{
	observe(policy, entry_at(policy, index), why);
	detach(policy, index);
	policy_store_drop(&policy->store, index);
}

static void make_ghost(struct policy *policy, uint32_t index, enum state state)
{
	detach(policy, index);
	attach(policy, index, state, 0);
	/* Up to two ghosts go for the one added, so that a surplus shrinks gradually (E3). */
	for (int i = 0; i < 2; i++)
		if (policy->ghost_count >
		    ((uint64_t)policy->resident_count + 1) * GHOSTS_PER_RESIDENT)
			forget(policy, policy->ghosts.coldest, HAZARD_FORGOTTEN);
}

static void cap_age(const struct policy *policy, uint32_t *time)
{
	if (policy->now - *time > MAX_AGE)
		*time = policy->now - MAX_AGE;
}

/* Advances the clock. A refresh needs every entry's age, so each tick sweeps a few entries. */
static void tick(struct policy *policy)
{
	uint32_t period = max_u64(policy->resident_count / 2, MIN_REFRESH_PERIOD);
	uint32_t steps = min_u64(policy->store.reached / period + 2, MAX_SWEEP_STEP);

	policy->now++;
	for (; steps && policy->swept < policy->store.reached; steps--) {
		struct policy_entry *entry = entry_at(policy, ++policy->swept);

		cap_age(policy, &entry->used_at);
		cap_age(policy, &entry->admitted_at);
		observe(policy, entry, HAZARD_WAITING);
	}
	if (policy->swept == policy->store.reached &&
	    policy->now - policy->refreshed_at >= period) {
		hazard_refresh(&policy->hazard, policy->resident_count);
		policy->refreshed_at = policy->now;
		policy->swept = 0;
	}
}

/* What keeping the file is worth. The lowest value is evicted first. */
static double value_of(const struct policy *policy, const struct policy_entry *entry)
{
	uint32_t age = age_of(policy, entry);
	unsigned group = group_of(entry);
	double bytes = class_bytes(entry->size_class);

	if (entry->admitted && age < recent_period(policy))
		return INFINITY;
	/* One pass over a file that outweighs all the others must not flush them. */
	if (group == 0 && bytes > policy->resident_bytes / 2)
		return 0;
	/* A request that is still running may need the file. This beats any rank, as none is
	 * above 2. */
	if (age < policy->in_use_age && (age + 1) * bytes < policy->resident_bytes / 2)
		return 100.0 * (policy->in_use_age - age);

	/* Until ranks are learnt, recency weighted by use decides. Later it is too small to matter.
	 */
	double guess =
	        1e-6 * (entry->admitted ? 1 : 1 + group) / ((double)age + policy->resident_count);

	/* A miss mostly costs its transfer, so size counts only mildly against a file. */
	return (hazard_rank(&policy->hazard, group, age) + guess) / sqrt(sqrt(bytes));
}

/*
 * Follows a chain, which may span several lists, from the victim to the block that should go in its
 * place. It stops before a block that is used more, much more recently, or has a higher value than
 * `max_value`, since that one has readers of its own.
 */
static uint32_t tail_of(const struct policy *policy, uint32_t index, double max_value)
{
	uint32_t age = age_of(policy, entry_at(policy, index));

	for (unsigned step = 0; step < MAX_TAIL_STEPS; step++) {
		const struct policy_entry *entry = entry_at(policy, index);
		const struct policy_entry *child = entry_at(policy, entry->child);

		if (child->state != STATE_RANKED || child->parent != index || child->admitted ||
		    child->uses > entry->uses ||
		    age_of(policy, child) + recent_period(policy) < age ||
		    value_of(policy, child) > max_value)
			break;
		index = entry->child;
	}
	return index;
}

/* The resident to evict next, or 0 if there is none. */
static uint32_t choose_victim(const struct policy *policy)
{
	uint32_t victim = 0;
	double lowest = 0;

	if (policy->evict_first.hottest)
		return policy->evict_first.hottest;
	for (unsigned size_class = 0; size_class < SIZE_CLASSES; size_class++) {
		for (unsigned group = 0; policy->residents_at[size_class] && group < HAZARD_GROUPS;
		     group++) {
			uint32_t index = policy->ranked[size_class][group].coldest;

			if (!index)
				continue;

			double value = value_of(policy, entry_at(policy, index));

			if (!victim || value < lowest) {
				victim = index;
				lowest = value;
			}
		}
	}
	return tail_of(policy, victim, lowest * TAIL_MARGIN);
}

/* If the store is full, the oldest ghost makes room, or else the next victim (E1). */
static uint32_t find_or_add(struct policy *policy, uint64_t name)
{
	uint32_t index = policy_store_find(&policy->store, name);

	if (!index)
		index = policy_store_add(&policy->store, name);
	if (index)
		return index;
	if (policy->ghost_count) {
		forget(policy, policy->ghosts.coldest, HAZARD_FORGOTTEN);
	} else {
		forget(policy, choose_victim(policy), HAZARD_FORGOTTEN);
		policy->overflowed = true;
	}
	return policy_store_add(&policy->store, name);
}

/* Threads that share a slot only break each other's runs. */
static struct run *run_of(struct policy *policy, uint32_t thread)
{
	struct run *run = &policy->runs[thread % RUN_SLOTS];

	if (run->thread != thread)
		*run = (struct run){.thread = thread};
	return run;
}

/*
 * Whether this use continues the thread's chain. A read does if it follows the order in which the
 * blocks were written. Clients make the same few failed lookups before each write, so more of them
 * than last time means that the client was searching for a new chain.
 */
static bool continues(const struct run *run, const struct policy_entry *entry, bool write)
{
	if (write)
		return !run->wrote || run->misses <= run->last_misses;
	return !run->wrote && entry->parent == run->previous;
}

int policy_create(uint32_t max_entries, struct policy **out)
{
	if (!max_entries)
		return -EINVAL;

	struct policy *policy = calloc(1, sizeof(*policy));

	if (!policy)
		return -ENOMEM;

	int err = policy_store_open(&policy->store, max_entries);

	if (err) {
		free(policy);
		return err;
	}
	policy->in_use_age = IN_USE_AGE;
	*out = policy;
	return 0;
}

void policy_destroy(struct policy *policy)
{
	if (!policy)
		return;
	policy_store_close(&policy->store);
	free(policy);
}

bool policy_use(struct policy *policy, const struct policy_use *use)
{
	tick(policy);

	uint32_t index = find_or_add(policy, use->name);
	struct policy_entry *entry = entry_at(policy, index);
	struct run *run = run_of(policy, use->thread);
	uint32_t before = continues(run, entry, use->write) ? run->previous : 0;
	bool follows = before != 0;

	observe(policy, entry, HAZARD_USED);
	detach(policy, index);
	entry->ino = use->ino;
	entry->size_class = size_class_of(use->size);
	entry->uses = min_u64(entry->uses + 1, MANY_USES);
	entry->used_at = policy->now;
	entry->admitted = false;
	if (use->write)
		entry->parent = before;
	if (before)
		entry_at(policy, before)->child = index;

	/* A run that never ended would have each new file evicted before all the older ones. */
	if (policy->now - run->began_at > recent_period(policy))
		before = 0;
	if (!attach(policy, index, STATE_RANKED, before))
		run->began_at = policy->now;
	run->previous = index;
	run->wrote = use->write;
	run->last_misses = run->misses;
	run->misses = 0;
	return follows;
}

void policy_miss(struct policy *policy, uint32_t thread)
{
	run_of(policy, thread)->misses++;
}

void policy_admit(struct policy *policy, uint64_t name, uint64_t ino, uint64_t size, bool cold)
{
	uint32_t index = find_or_add(policy, name);
	struct policy_entry *entry = entry_at(policy, index);

	if (is_resident(entry)) {
		entry->ino = ino;
		return;
	}

	bool left_recently = entry->state == STATE_REMOVED && entry->ino == ino &&
	                     age_of(policy, entry) < recent_period(policy);

	detach(policy, index);
	entry->ino = ino;
	entry->size_class = size_class_of(size);
	if (cold) {
		attach(policy, index, STATE_EVICT_FIRST, 0);
	} else if (left_recently) {
		attach_again(policy, index);
	} else {
		entry->admitted = true;
		entry->admitted_at = policy->now;
		attach(policy, index, STATE_RANKED, 0);
		tick(policy);
	}
}

void policy_rename(struct policy *policy, uint64_t from, uint64_t to)
{
	uint32_t index = policy_store_find(&policy->store, from);
	uint32_t replaced = policy_store_find(&policy->store, to);

	if (!index || index == replaced)
		return;
	if (replaced) {
		struct policy_entry *entry = entry_at(policy, index);
		uint8_t uses = min_u64(entry->uses + entry_at(policy, replaced)->uses, MANY_USES);
		bool ranked = entry->state == STATE_RANKED;

		forget(policy, replaced, HAZARD_USED);
		if (ranked)
			detach(policy, index);
		entry->uses = uses;
		if (ranked)
			attach_again(policy, index);
	}
	policy_store_rename(&policy->store, index, to);
}

void policy_remove(struct policy *policy, uint64_t name, uint64_t ino)
{
	uint32_t index = policy_store_find(&policy->store, name);
	const struct policy_entry *entry = entry_at(policy, index);

	if (is_resident(entry) && entry->ino == ino)
		make_ghost(policy, index, STATE_REMOVED);
}

uint64_t policy_evict(struct policy *policy)
{
	uint32_t index = choose_victim(policy);

	if (!index)
		return 0;

	uint64_t ino = entry_at(policy, index)->ino;

	make_ghost(policy, index, STATE_EVICTED);
	return ino;
}

void policy_sample(struct policy *policy, uint64_t threshold,
                   void (*forgotten)(void *context, uint64_t ino), void *context)
{
	policy->in_use_age = max_u64(threshold / (UINT64_MAX / IN_USE_AGE), 1);
	for (uint32_t index = 1; index <= policy->store.reached; index++) {
		const struct policy_entry *entry = entry_at(policy, index);

		if (entry->state == STATE_FREE || entry->name < threshold)
			continue;
		if (is_resident(entry))
			forgotten(context, entry->ino);
		forget(policy, index, HAZARD_FORGOTTEN);
	}
}

uint64_t policy_resident(const struct policy *policy, uint64_t name)
{
	const struct policy_entry *entry =
	        entry_at(policy, policy_store_find(&policy->store, name));

	return is_resident(entry) ? entry->ino : 0;
}

bool policy_holds(const struct policy *policy, uint64_t name)
{
	return is_resident(entry_at(policy, policy_store_find(&policy->store, name)));
}

bool policy_was_reused(const struct policy *policy, uint64_t name)
{
	uint32_t index = policy_store_find(&policy->store, name);

	return index && entry_at(policy, index)->uses > 1;
}

bool policy_overflowed(struct policy *policy)
{
	bool overflowed = policy->overflowed;

	policy->overflowed = false;
	return overflowed;
}
