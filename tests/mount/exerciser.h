/* Loads that check every result, for tests that disturb the mount while they run. */
#pragma once

#include "tests/mount/helpers.h"

struct load;

/* Starts them all, on threads of their own, in the folders `keep` and `cache` of the mount. */
struct load *load_start(const struct test_mount *mount, uint64_t seed);
/* Returns once each of them has made another call, and fails the test if one has gone wrong. */
void load_await_progress(struct load *load);
/* Stops them, compares every file with what it should hold, and returns how many steps they took.
 */
uint64_t load_finish(struct load *load);
