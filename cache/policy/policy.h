/*
 * The eviction policy: which file a tier gives up next. It knows that KV blocks come in chains, and
 * learns how likely a block of a given age and group is to be used again. It falls back towards LRU
 * while that does better. Each local tier has one policy. It is not thread-safe, does no I/O, and
 * knows nothing else of the engine.
 *
 *   name      a hash that identifies a file, and stays the same if it is dropped and written again
 *   ino       the file's inode number, which the policy only compares and hands back
 *   resident  a file that is in the tier, and may be chosen
 *   ghost     a file that has left, and is remembered so that its next use is still learnt from
 *   chain     the blocks of a request, in order; each is useless without those before it
 *
 * The states of a name:
 *
 *                policy_use(), policy_admit()               policy_evict(), policy_remove()
 *     UNKNOWN --------------------------------> RESIDENT -----------------------------------> GHOST
 *       ^ ^                                      |    ^                                       | |
 *       | +--- forget(), if no entry is free ----+    +---- policy_use(), policy_admit() -----+ |
 *       +------------------------------ forget(), oldest first ---------------------------------+
 *
 * E1  The policy only advises. It may choose a file that cannot go, which the caller admits again
 *     later, and it may forget a resident, which policy_overflowed() reports.
 * E2  Each entry is on exactly one list, and the fields that choose the list change only while the
 *     entry is detached.
 * E3  No call takes longer as the number of files grows, since callers hold the engine's lock.
 * E4  Time is counted in uses and admissions, so the clients' speed changes no choice.
 * E5  What the policy loses to LRU is counted as a debt, and the debt takes away its freedom.
 *
 * chains.h finds the chains, groups.h sorts the files, hazard.h ranks them, and shadow.h keeps E5.
 * Start with policy_choose_victim() in victim.c.
 */
#pragma once

#include "util/base.h"

struct policy;

struct policy_use {
	uint64_t name, ino;
	uint64_t size;
	uint32_t thread; /* the client thread, whose consecutive uses form a chain */
	bool write;
};

/* Memory grows with the entries in use, residents and ghosts together, up to max_entries. */
MUST_CHECK int policy_create(uint32_t max_entries, struct policy **out);
void policy_destroy(struct policy *policy);

/*
 * The file was opened for reading, or written and closed. It is resident from now on. Returns
 * whether it follows the thread's previous file in a chain.
 */
bool policy_use(struct policy *policy, const struct policy_use *use);
/* A thread looked for a name that does not exist. Inference engines do that before every write. */
void policy_miss(struct policy *policy, uint32_t thread);
/*
 * A thread has created a file, whose use follows at its close. The kernel reports that in the
 * background, so the misses before the next file may overtake it.
 */
void policy_note_create(struct policy *policy, uint32_t thread);
/*
 * The file is resident without having been used: it was prefetched, or can be evicted again. `cold`
 * makes it the next victim, and otherwise it is spared for a while, to give it time to be used. A
 * file that is resident already keeps its place.
 */
void policy_admit(struct policy *policy, uint64_t name, uint64_t ino, uint64_t size, bool cold);
/* The file keeps its history, and adds that of `to`: clients write under a temporary name. */
void policy_rename(struct policy *policy, uint64_t from, uint64_t to);
/* The file has left without being chosen. Does nothing unless it is resident with that ino. */
void policy_remove(struct policy *policy, uint64_t name, uint64_t ino);
/* Turns the least valuable resident into a ghost and returns its ino, or 0 if there is none. */
uint64_t policy_evict(struct policy *policy);
/*
 * For a simulation: from now on the policy sees only the names under the threshold. It forgets the
 * others, and reports the residents among them. Unlike the other calls (E3), it visits every entry.
 */
void policy_sample(struct policy *policy, uint64_t threshold,
                   void (*forgotten)(void *context, uint64_t ino), void *context);

/* The ino of the resident with this name, or 0. */
uint64_t policy_resident(const struct policy *policy, uint64_t name);
/* Whether the name is resident. */
bool policy_holds(const struct policy *policy, uint64_t name);
/* Whether the name has been used more than once, as far as that is remembered. */
bool policy_was_reused(const struct policy *policy, uint64_t name);
/* Whether residents were forgotten, for want of entries, since the last call. */
bool policy_overflowed(struct policy *policy);
