/*
 * Which file a tier gives up next. It knows that KV blocks come in chains, and learns how likely a
 * block of a given age and use count is to be used again. Not thread-safe; no call does I/O.
 *
 * A file is known by two numbers: `name`, a hash that stays the same when the file is dropped and
 * written again, and `ino`, which the policy only hands back.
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

/* The file was opened for reading, or written and closed. It is resident from now on. */
void policy_use(struct policy *policy, const struct policy_use *use);
/* A thread looked for a name that does not exist. Engines do that before every write. */
void policy_miss(struct policy *policy, uint32_t thread);
/*
 * The file is resident without having been used: prefetched, or evictable again. `cold` makes it
 * the next victim; otherwise it gets a fresh file's time to be used. A resident stays as it is.
 */
void policy_admit(struct policy *policy, uint64_t name, uint64_t ino, uint64_t size, bool cold);
/* Engines write under a temporary name: the file joins the history of its final one. */
void policy_rename(struct policy *policy, uint64_t from, uint64_t to);
/* The file has left for a reason of its own. Does nothing unless it is resident with that ino. */
void policy_remove(struct policy *policy, uint64_t name, uint64_t ino);
/* Turns the least valuable resident into a ghost and returns its ino, or 0 if there is none. */
uint64_t policy_evict(struct policy *policy);

bool policy_holds(const struct policy *policy, uint64_t name);
/* Whether residents were forgotten, for want of entries or memory, since the last call. */
bool policy_overflowed(struct policy *policy);
