/* How much memory this process may have, and how much of it the daemon needs for itself. */
#pragma once

#include <stdint.h>

/* RAM, or the tightest limit of our cgroup and those above it. */
uint64_t memory_limit(void);
/* The cgroups' part, or UINT64_MAX. The kernel's files are /proc/self/cgroup and /sys/fs/cgroup. */
uint64_t memory_limit_of_cgroup(const char *membership_file, const char *cgroup_root);

/*
 * What a daemon may be charged beyond a full memory tier of that size. `transfers` is the number of
 * its upload and download workers, or 0 without a remote.
 */
uint64_t memory_margin(uint64_t tier, unsigned transfers);
/* The largest memory tier that fits in `limit` along with its margin, in whole MiB. May be 0. */
uint64_t memory_largest_tier(uint64_t limit, unsigned transfers);
