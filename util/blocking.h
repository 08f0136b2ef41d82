/*
 * Checks the rule that a thread never waits for file data or the network while it holds a lock that
 * every request needs. Such a lock's owner brackets it with blocking_forbid() and blocking_allow(),
 * and each function that may wait begins with assert_may_block().
 */
#pragma once

#include <assert.h>
#include <stdbool.h>

/* These set and clear a flag of the calling thread. They do not nest. */
void blocking_forbid(void);
void blocking_allow(void);
bool blocking_is_allowed(void);

/* This is a macro so that a failure names the function that would have blocked. */
#define assert_may_block() assert(blocking_is_allowed())
