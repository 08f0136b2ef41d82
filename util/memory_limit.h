/* How much memory this process may have, and how much of it the daemon needs for itself. */
#pragma once

#include <stdint.h>

/* Returns the size of RAM, or the lowest limit of our cgroup and its ancestors if that is less. */
uint64_t memory_limit(void);
/*
 * Returns the lowest cgroup limit, or UINT64_MAX. Outside tests, the arguments are
 * /proc/self/cgroup and /sys/fs/cgroup.
 */
uint64_t memory_limit_of_cgroup(const char *membership_file, const char *cgroup_root);

/*
 * Returns how much memory the daemon may use on top of a full memory tier of that size. `transfers`
 * is the number of its upload and download workers, or 0 without a remote.
 */
uint64_t memory_margin(uint64_t tier, unsigned transfers);
/* Returns the largest tier that fits in `limit` with its margin, in whole MiB. It may be 0. */
uint64_t memory_largest_tier(uint64_t limit, unsigned transfers);
