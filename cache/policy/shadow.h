/*
 * Noticing when the policy loses to LRU, and falling back.
 *
 * The shadow is the list of files that an LRU cache of the same size would hold. Each use of a file
 * that only one of the two holds changes the policy's debt. While there is debt, the policy spares
 * the youngest part of the shadow, and the more of it as the debt grows. At the limit it spares
 * all, and so is LRU. The debt is slowly forgiven, so that the learnt ranks get another chance.
 */
#pragma once

#include "cache/policy/store.h"

/* A zeroed one is empty. */
struct shadow {
	uint32_t oldest, newest;
	double bytes; /* by size class */
	double debt;  /* in hits; negative while the policy is ahead */
};

/* Makes the entry the newest, and drops the oldest ones that no longer fit in `capacity` bytes. */
void shadow_add(struct shadow *shadow, struct policy_store *store, uint32_t index, double capacity);
/* Takes the entry out, if it is in. Its size class may change only while it is out. */
void shadow_remove(struct shadow *shadow, struct policy_store *store, uint32_t index);
/* A file was wanted, which the policy and LRU each had or not. The tier holds that many files. */
void shadow_score(struct shadow *shadow, bool policy_hit, bool lru_hit, uint32_t files);
/* From 0 to 1: how long the policy has to keep a file, as a share of the time that LRU does. */
double shadow_spared_share(const struct shadow *shadow, uint32_t files);
