/* How much memory this process may have. */
#pragma once

#include <stdint.h>

/* RAM, or the tightest limit of our cgroup and those above it. */
uint64_t memory_limit(void);
/* The cgroups' part, or UINT64_MAX. The kernel's files are /proc/self/cgroup and /sys/fs/cgroup. */
uint64_t memory_limit_of_cgroup(const char *membership_file, const char *cgroup_root);
