/*
 * The policy's entries: their states, their lists, and what each use teaches. victim.c chooses
 * among them.
 *
 * Residents are on one list for each group and size class, in the order of their last use, from the
 * cold end to the hot end. A chain is linked tail first: each block on the cold side of its parent.
 */
#include "cache/policy/private.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#define GHOSTS_PER_RESIDENT 5
/* The least time between two refreshes of the ranks. */
#define MIN_REFRESH_PERIOD 1024
/* The most entries that one tick visits (E3). */
#define MAX_SWEEP_STEP 64
/* The sweep caps ages at this, so that the clock can wrap. */
#define MAX_AGE (1U << 30)

static bool is_resident(const struct policy_entry *entry)
{
	return entry->state == STATE_RANKED || entry->state == STATE_EVICT_FIRST;
}

/* The nearest size class, so that a round size and the same with a header share a list. */
static uint8_t size_class_of(uint64_t size)
{
	uint8_t size_class = 0;

	while (size_class < SIZE_CLASSES - 1 && size > (MIN_CLASS_BYTES << size_class) / 5 * 7)
		size_class++;
	return size_class;
}

static unsigned group_of(const struct policy_entry *entry)
{
	return entry->admitted ? GROUP_ADMITTED : group_for(entry->uses, entry->request);
}

/* Adds the entry to the policy's totals, or with a `change` of -1 takes it out. */
static void count_entry(struct policy *policy, const struct policy_entry *entry, int change)
{
	if (!is_resident(entry)) {
		policy->ghost_count += change;
		return;
	}
	policy->resident_count += change;
	if (entry->state == STATE_RANKED)
		policy->ranked_at[entry->list_size_class] += change;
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

/* Puts the entry on the cold side of `hotter` if that is on its list, and else at the hot end. */
static void attach(struct policy *policy, uint32_t index, enum state state, uint32_t hotter)
{
	struct policy_entry *entry = entry_at(policy, index);
	const struct policy_entry *neighbour = entry_at(policy, hotter);

	assert_rule(E2, entry->state == STATE_FREE);
	entry->state = state;
	entry->list_size_class = entry->size_class;
	entry->list_group = group_of(entry);

	struct policy_list *list = list_of(policy, entry);
	bool beside =
	        hotter != index && neighbour->state == state && list_of(policy, neighbour) == list;

	policy_store_link(&policy->store, list, index, beside ? hotter : 0);
	count_entry(policy, entry, 1);
}

void policy_move_behind(struct policy *policy, uint32_t index, uint32_t colder)
{
	struct policy_entry *entry = entry_at(policy, index);
	const struct policy_entry *neighbour = entry_at(policy, colder);

	assert_rule(E2, index != colder && neighbour->state == STATE_RANKED);
	detach(policy, index);
	entry->state = STATE_RANKED;
	entry->list_size_class = neighbour->list_size_class;
	entry->list_group = neighbour->list_group;
	policy_store_link(&policy->store, list_of(policy, entry), index, neighbour->hotter);
	count_entry(policy, entry, 1);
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
		hazard_observe(&policy->hazard, event, group_for(entry->uses, entry->request),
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
	shadow_remove(&policy->shadow, &policy->store, index);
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
		hazard_refresh(&policy->hazard, policy->resident_count, group_priors);
		policy->refreshed_at = policy->now;
		policy->swept = 0;
	}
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
		forget(policy, policy_choose_victim(policy), HAZARD_FORGOTTEN);
		policy->overflowed = true;
	}
	return policy_store_add(&policy->store, name);
}

/* Takes the entry off its list and out of the shadow, and has it stand for this file. */
static void set_file(struct policy *policy, uint32_t index, uint64_t ino, uint64_t size)
{
	detach(policy, index);
	shadow_remove(&policy->shadow, &policy->store, index);
	entry_at(policy, index)->ino = ino;
	entry_at(policy, index)->size_class = size_class_of(size);
}

/* A client has wanted the entry's name. */
static void score(struct policy *policy, const struct policy_entry *entry)
{
	shadow_score(&policy->shadow, is_resident(entry), entry->in_shadow, policy->resident_count);
}

/* Moves the run's blocks, from this one back, to the groups for a request of that kind. */
static void regroup_run(struct policy *policy, const struct run *run, uint32_t index,
                        enum request_kind request)
{
	for (unsigned step = 0; step < MAX_CHAIN_STEPS; step++) {
		struct policy_entry *entry = entry_at(policy, index);

		if (entry->state != STATE_RANKED || entry->uses == MANY_USES ||
		    age_of(policy, entry) > policy->now - run->began_at)
			break;
		detach(policy, index);
		entry->request = request;
		attach(policy, index, STATE_RANKED, 0);
		index = entry->parent;
	}
}

/*
 * Adds the parent to what is known of the run's request, and returns the kind of that request.
 * Only now is it sure whether the parent is new, as it may have been renamed after its write.
 */
static enum request_kind extend_run(struct policy *policy, struct run *run, uint32_t index)
{
	struct policy_entry *parent = entry_at(policy, index);

	if (!index) {
		run->began_at = policy->now;
		run->added = 0;
		run->extends = false;
		return request_kind_of(0, false);
	}
	run->extends |= parent->uses > 1 && parent->uses < MANY_USES;

	enum request_kind before = request_kind_of(run->added, run->extends);

	if (parent->uses == 1)
		run->added += policy->weight;

	enum request_kind request = request_kind_of(run->added, run->extends);

	if (request != before) {
		regroup_run(policy, run, index, request);
	} else if (parent->request == REQUEST_ENDS_HERE && parent->state == STATE_RANKED) {
		detach(policy, index);
		parent->request = request;
		attach(policy, index, STATE_RANKED, parent->needs_parent ? parent->parent : 0);
	}
	return request;
}

/*
 * The files that chains are measured against. A long one can hide old files behind its
 * young tail, so chains are cut shorter as the debt to LRU nears its limit.
 */
static uint32_t chain_room(const struct policy *policy)
{
	double share = shadow_spared_share(&policy->shadow, policy->resident_count);

	return (uint32_t)(policy->resident_count * (1 - 0.8 * share * share));
}

/* A block that was put beside a parent used long ago would be evicted before its time. */
static bool stays_linked(const struct policy *policy, const struct link *link)
{
	return link->parent && !link->cut &&
	       age_of(policy, entry_at(policy, link->parent)) <=
	               recent_period(policy) + IN_USE_AGE / policy->weight;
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
	policy->weight = 1;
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
	struct link link = chains_note_use(&policy->chains, &policy->store, index, use, policy->now,
	                                   chain_room(policy));
	bool trusted = chains_trust_threads(&policy->chains);

	score(policy, entry);
	observe(policy, entry, HAZARD_USED);
	set_file(policy, index, use->ino, use->size);
	entry->uses = min_u64(entry->uses + 1, MANY_USES);
	entry->used_at = policy->now;
	entry->admitted = false;
	entry->request = trusted ? extend_run(policy, link.run, link.parent) : REQUEST_UNKNOWN;
	if (trusted && link.parent && entry->uses == 1)
		entry->request = REQUEST_ENDS_HERE;

	entry->needs_parent = stays_linked(policy, &link);
	if (link.parent)
		entry_at(policy, link.parent)->child = index;
	attach(policy, index, STATE_RANKED, entry->needs_parent ? link.parent : 0);
	shadow_add(&policy->shadow, &policy->store, index, policy->resident_bytes);
	return link.follows;
}

void policy_miss(struct policy *policy, uint32_t thread)
{
	chains_note_miss(&policy->chains, thread);
}

void policy_note_create(struct policy *policy, uint32_t thread)
{
	chains_note_create(&policy->chains, thread);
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

	set_file(policy, index, ino, size);
	if (cold) {
		attach(policy, index, STATE_EVICT_FIRST, 0);
		return;
	}
	if (left_recently) {
		attach_again(policy, index);
	} else {
		entry->admitted = true;
		entry->admitted_at = policy->now;
		attach(policy, index, STATE_RANKED, 0);
		tick(policy);
	}
	shadow_add(&policy->shadow, &policy->store, index, policy->resident_bytes);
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

		score(policy, entry_at(policy, replaced));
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

	if (!is_resident(entry) || entry->ino != ino)
		return;
	shadow_remove(&policy->shadow, &policy->store, index);
	make_ghost(policy, index, STATE_REMOVED);
}

uint64_t policy_evict(struct policy *policy)
{
	uint32_t index = policy_choose_victim(policy);

	if (!index)
		return 0;

	uint64_t ino = entry_at(policy, index)->ino;

	make_ghost(policy, index, STATE_EVICTED);
	return ino;
}

void policy_sample(struct policy *policy, uint64_t threshold,
                   void (*forgotten)(void *context, uint64_t ino), void *context)
{
	policy->weight = (uint32_t)fmin(0x1p64 / (double)threshold, IN_USE_AGE);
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
