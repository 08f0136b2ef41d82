/* The shadow LRU cache, and the policy's debt to it. */
#include "cache/policy/shadow.h"

#include <math.h>

/* The most entries that one addition drops (E3). */
#define MAX_DROPS 8
/* A miss costs more than is seen, as the client does not ask for the blocks behind it. */
#define LOSS_WEIGHT 1.25
/* For each use. So the policy can go on losing a tenth of a point, and no more. */
#define FORGIVEN 0.001
/* In hits for each file of the tier: the debt at which the policy is LRU, and its most credit. */
#define DEBT_LIMIT 0.125
#define CREDIT_LIMIT 0.25

void shadow_remove(struct shadow *shadow, struct policy_store *store, uint32_t index)
{
	struct policy_entry *entry = &store->entries[index];

	if (!entry->in_shadow)
		return;
	*(entry->older ? &store->entries[entry->older].newer : &shadow->oldest) = entry->newer;
	*(entry->newer ? &store->entries[entry->newer].older : &shadow->newest) = entry->older;
	shadow->bytes -= class_bytes(entry->size_class);
	entry->in_shadow = false;
}

void shadow_add(struct shadow *shadow, struct policy_store *store, uint32_t index, double capacity)
{
	struct policy_entry *entry = &store->entries[index];

	shadow_remove(shadow, store, index);
	entry->older = shadow->newest;
	entry->newer = 0;
	*(entry->older ? &store->entries[entry->older].newer : &shadow->oldest) = index;
	shadow->newest = index;
	shadow->bytes += class_bytes(entry->size_class);
	entry->in_shadow = true;
	for (int i = 0; i < MAX_DROPS && shadow->bytes > capacity; i++)
		shadow_remove(shadow, store, shadow->oldest);
}

void shadow_score(struct shadow *shadow, bool policy_hit, bool lru_hit, uint32_t files)
{
	if (policy_hit != lru_hit)
		shadow->debt += lru_hit ? LOSS_WEIGHT : -1;
	if (shadow->debt > 0)
		shadow->debt -= FORGIVEN;
	shadow->debt = fmax(-CREDIT_LIMIT * files, fmin(shadow->debt, DEBT_LIMIT * files));
}

double shadow_spared_share(const struct shadow *shadow, uint32_t files)
{
	return shadow->debt > 0 ? fmin(shadow->debt / (DEBT_LIMIT * (files + 1)), 1) : 0;
}
