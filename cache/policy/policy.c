/*
 * Ranking the residents, and choosing the victim.
 *
 * Residents are on one list for each group and size class, in the order of their last use, from the
 * cold end to the hot end. The victim is the end that promises the fewest hits for its size, among
 * those that are as old as the debt to LRU demands (shadow.h). Mostly that is a cold end. But where
 * uses come after a delay, a file is worth more as it nears that age, and the hot end goes instead.
 *
 * A block is worthless once its parent is gone. So a chain is linked tail first: each block on the
 * cold side of its parent. A parent whose turn still comes first goes behind its child instead.
 */
#include "cache/policy/policy.h"

#include "cache/core/core.h"
#include "cache/policy/chains.h"
#include "cache/policy/groups.h"
#include "cache/policy/shadow.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#define GHOSTS_PER_RESIDENT 5
/* The least time between two refreshes of the ranks. */
#define MIN_REFRESH_PERIOD 1024
/* The most entries that one tick visits (E3). */
#define MAX_SWEEP_STEP 64
/* A request is taken to run for this many ticks after it has used a file. */
#define IN_USE_AGE 64
/* How far one walk along a chain goes (E3). */
#define MAX_CHAIN_STEPS 256
/* How many files one eviction may put behind their children (E3). */
#define MAX_DEFERRALS 4
/* A file waits for a child that has at most this many times its value. */
#define DEFERRAL_MARGIN 4
/*
 * Ranks are estimates, so a hot end goes only if each cold end is worth this many times as much.
 * Files that were used again come in long chains, whose ranks rest on fewer requests.
 */
#define HOT_END_MARGIN 1.1
#define REUSED_HOT_END_MARGIN 1.5
/* No rank is above 2, so a file with this value goes only after all that are ranked. */
#define SPARED_VALUE 3
/* The sweep caps ages at this, so that the clock can wrap. */
#define MAX_AGE (1U << 30)

enum state {
	STATE_FREE,
	STATE_RANKED,      /* a resident */
	STATE_EVICT_FIRST, /* a resident that goes before all others */
	STATE_EVICTED,     /* a ghost */
	STATE_REMOVED,     /* a ghost that was not the policy's choice */
};

struct policy {
	struct policy_store store;
	struct policy_list ranked[SIZE_CLASSES][HAZARD_GROUPS], evict_first, ghosts;
	uint32_t ranked_at[SIZE_CLASSES];
	uint32_t resident_count, ghost_count;
	double resident_bytes; /* by size class, so within a factor of 1.5 */
	bool overflowed;
	uint32_t weight; /* how many names each stands for: 1, unless the policy sees a sample */

	uint32_t now;                 /* the clock (E4) */
	uint32_t refreshed_at, swept; /* entries up to `swept` are counted for the next refresh */
	struct hazard hazard;
	struct chains chains;
	struct shadow shadow;
};

static struct policy_entry *entry_at(const struct policy *policy, uint32_t index)
{
	return &policy->store.entries[index];
}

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

/* Whether the file probably belongs to a request that is still running. */
static bool is_in_use(const struct policy *policy, const struct policy_entry *entry)
{
	return age_of(policy, entry) < IN_USE_AGE / policy->weight;
}

static struct policy_list *list_of(struct policy *policy, const struct policy_entry *entry)
{
	if (entry->state == STATE_RANKED)
		return &policy->ranked[entry->list_size_class][entry->list_group];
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

/* Moves a ranked entry to the hot side of another, so that it is evicted next after that one. */
static void move_behind(struct policy *policy, uint32_t index, uint32_t colder)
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

static double rank_of(const struct policy *policy, const struct policy_entry *entry)
{
	return hazard_rank(&policy->hazard, entry->list_group, age_of(policy, entry));
}

/* What keeping a ranked file is worth. The lowest value is evicted first. */
static double value_of(const struct policy *policy, const struct policy_entry *entry,
                       double spared_age)
{
	uint32_t age = age_of(policy, entry);
	double bytes = class_bytes(entry->list_size_class);

	if (entry->admitted && age < recent_period(policy))
		return INFINITY;
	/* One pass over a file that outweighs all the others must not flush them. */
	if (!entry->admitted && entry->uses == 1 && bytes > policy->resident_bytes / 2)
		return 0;
	/* The file's request may still be running, or the policy has fallen back. */
	if ((is_in_use(policy, entry) && (age + 1) * bytes < policy->resident_bytes / 2) ||
	    (age < spared_age && bytes < policy->resident_bytes / 2))
		return SPARED_VALUE + 1 / (age + 1.0);

	/* Recency weighted by use decides until ranks are learnt. Later it is too small to matter.
	 */
	double guess =
	        1e-6 * group_priors[entry->list_group] / ((double)age + policy->resident_count);

	double value = rank_of(policy, entry) + guess;

	/*
	 * A miss mostly costs its transfer, so size counts only mildly against a file. Where chains
	 * are not known it does not count, or they would lose their larger blocks and be useless.
	 */
	return chains_trust_threads(&policy->chains) ? value / sqrt(sqrt(bytes)) : value;
}

/* The ranked block that is useless without this one, or 0. One used more has readers of its own. */
static uint32_t dependent_of(const struct policy *policy, uint32_t index)
{
	const struct policy_entry *entry = entry_at(policy, index);
	const struct policy_entry *child = entry_at(policy, entry->child);
	bool depends = child->state == STATE_RANKED && child->parent == index &&
	               child->needs_parent && !child->admitted && child->uses <= entry->uses;

	return depends && entry->state == STATE_RANKED ? entry->child : 0;
}

/* The last block that depends on this one, or else itself. */
static uint32_t tail_of(const struct policy *policy, uint32_t index)
{
	for (unsigned step = 0; step < MAX_CHAIN_STEPS && dependent_of(policy, index); step++)
		index = dependent_of(policy, index);
	return index;
}

/*
 * The hottest file on the list that is not in use, if it ranks under the cold end, and otherwise 0.
 * Only the files of the last IN_USE_AGE ticks are passed (E3). In debt there is none, as for LRU.
 */
static uint32_t weaker_hot_end(const struct policy *policy, const struct policy_list *list)
{
	uint32_t index = policy->shadow.debt > 0 ? 0 : list->hottest;

	while (index && is_in_use(policy, entry_at(policy, index)))
		index = entry_at(policy, index)->colder;

	double cold_rank = rank_of(policy, entry_at(policy, list->coldest));

	return index && rank_of(policy, entry_at(policy, index)) < cold_rank ? index : 0;
}

/*
 * Whether a hot end's rank holds for its tail, which goes in its place. It does not if the request
 * has yet to come to the tail, or is adding it to a prefix that it has read. So the only blocks in
 * use that go are those of a long request whose like has not been worth keeping.
 */
static bool speaks_for_tail(const struct policy *policy, uint32_t index)
{
	const struct policy_entry *head = entry_at(policy, index);
	const struct policy_entry *tail = entry_at(policy, tail_of(policy, index));

	return age_of(policy, tail) <= age_of(policy, head) &&
	       (!is_in_use(policy, tail) || tail->uses == head->uses);
}

struct candidate {
	uint32_t index;
	double value;
};

static void weigh_ends(const struct policy *policy, const struct policy_list *list,
                       double spared_age, struct candidate *least)
{
	if (!list->coldest)
		return;
	double value = value_of(policy, entry_at(policy, list->coldest), spared_age);

	if (!least->index || value < least->value)
		*least = (struct candidate){list->coldest, value};

	uint32_t index = weaker_hot_end(policy, list);
	const struct policy_entry *hot = entry_at(policy, index);

	if (!index)
		return;
	value = value_of(policy, hot, spared_age) *
	        (hot->uses > 1 ? REUSED_HOT_END_MARGIN : HOT_END_MARGIN);
	if (value < least->value && speaks_for_tail(policy, index))
		*least = (struct candidate){index, value};
}

/* The end of a list that has the lowest value, or 0 if no file is ranked. */
static uint32_t least_valuable(const struct policy *policy)
{
	double spared_age = shadow_spared_share(&policy->shadow, policy->resident_count) *
	                    age_of(policy, entry_at(policy, policy->shadow.oldest));
	struct candidate least = {0};

	for (unsigned size_class = 0; size_class < SIZE_CLASSES; size_class++)
		for (unsigned group = 0; policy->ranked_at[size_class] && group < HAZARD_GROUPS;
		     group++)
			weigh_ends(policy, &policy->ranked[size_class][group], spared_age, &least);
	return least.index;
}

/*
 * Whether a block should stay as long as its dependent does. The dependent is never used without
 * it, though. So if the block is worth far less, that holds for both, and the tail goes at once.
 */
static bool should_defer(const struct policy *policy, uint32_t index)
{
	uint32_t dependent = dependent_of(policy, index);

	if (!dependent)
		return false;

	double value = value_of(policy, entry_at(policy, dependent), 0);

	return value >= SPARED_VALUE || policy->shadow.debt > 0 ||
	       value <= DEFERRAL_MARGIN * value_of(policy, entry_at(policy, index), 0);
}

/* Puts a block behind its dependent, and likewise those before it that are next on its list. */
static void defer(struct policy *policy, uint32_t index)
{
	const struct policy_list *list = list_of(policy, entry_at(policy, index));

	for (unsigned step = 0; step < MAX_CHAIN_STEPS; step++) {
		uint32_t parent = entry_at(policy, index)->parent;

		move_behind(policy, index, dependent_of(policy, index));
		if (parent != list->coldest || dependent_of(policy, parent) != index)
			break;
		index = parent;
	}
}

/* The resident to evict next, or 0 if there is none. */
static uint32_t choose_victim(struct policy *policy)
{
	if (policy->evict_first.hottest)
		return policy->evict_first.hottest;

	uint32_t index = least_valuable(policy);

	for (int i = 0; i < MAX_DEFERRALS && should_defer(policy, index); i++) {
		defer(policy, index);
		index = least_valuable(policy);
	}
	return tail_of(policy, index);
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
