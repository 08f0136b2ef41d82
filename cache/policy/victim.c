/*
 * Ranking the residents, and choosing the victim.
 *
 * The victim is the end of a list that promises the fewest hits for its size, among those that are
 * as old as the debt to LRU demands (shadow.h). Mostly that is a cold end. But where uses come
 * after a delay, a file is worth more as it nears that age, and the hot end goes instead.
 *
 * A block is worthless once its parent is gone. So a parent whose turn comes first goes behind its
 * child instead.
 */
#include "cache/policy/private.h"

#include <math.h>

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

/* Whether the file probably belongs to a request that is still running. */
static bool is_in_use(const struct policy *policy, const struct policy_entry *entry)
{
	return age_of(policy, entry) < IN_USE_AGE / policy->weight;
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
 * Whether a hot end's rank applies to its chain's tail, which is evicted in its place. It does not
 * if the request has yet to read the tail, or is adding it to a prefix that it has read. So a block
 * in use is evicted only from a long request of a kind that has had few hits.
 */
static bool rank_applies_to_tail(const struct policy *policy, uint32_t index)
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
	if (value < least->value && rank_applies_to_tail(policy, index))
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

		policy_move_behind(policy, index, dependent_of(policy, index));
		if (parent != list->coldest || dependent_of(policy, parent) != index)
			break;
		index = parent;
	}
}

uint32_t policy_choose_victim(struct policy *policy)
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
