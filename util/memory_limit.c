#include "util/memory_limit.h"

#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/*
 * The margin has three parts, which docs/operations.md repeats. The fixed part covers the engine's
 * tables, the catalog's cache, the disk threads' buffers and eight library connections. The share
 * of the tier covers the tmpfs's headroom, and the heap, slab and page tables of its files.
 */
#define FIXED_MARGIN (256 * MIB)
#define TIER_SHARE 8
#define TRANSFER_BUFFER (2 * MIB)

/* Returns UINT64_MAX if the file is missing or says "max". */
static uint64_t read_limit(const char *folder, const char *name)
{
	char path[PATH_MAX], text[32];

	text_format(path, sizeof(path), "%s/%s", folder, name);
	if (io_read_text(AT_FDCWD, path, text, sizeof(text)))
		return UINT64_MAX;

	uint64_t limit = strtoull(text, NULL, 10);

	return limit ? limit : UINT64_MAX;
}

/*
 * Returns the lowest limit from the group up to the root. The root is included because a container
 * may have its own group mounted there.
 */
static uint64_t tightest_limit(const char *root, const char *controller, const char *group)
{
	static const char *const names[] = {"memory.max", "memory.high", "memory.limit_in_bytes"};
	size_t top = strlen(root) + strlen(controller);
	uint64_t limit = UINT64_MAX;
	char folder[PATH_MAX];

	if (!text_format(folder, sizeof(folder), "%s%s%s", root, controller, group))
		return limit;
	for (char *end = folder + strlen(folder); end; end = strrchr(folder + top, '/')) {
		*end = '\0';
		for (size_t i = 0; i < COUNT_OF(names); i++)
			limit = min_u64(limit, read_limit(folder, names[i]));
	}
	return limit;
}

uint64_t memory_limit_of_cgroup(const char *membership_file, const char *cgroup_root)
{
	FILE *groups = fopen(membership_file, "re");
	uint64_t limit = UINT64_MAX;
	char line[PATH_MAX];

	if (!groups)
		return limit;
	while (fgets(line, sizeof(line), groups)) { /* id:controllers:/group */
		char *group = line;

		line[strcspn(line, "\n")] = '\0';
		strsep(&group, ":");

		const char *controllers = strsep(&group, ":");

		if (group && (!controllers[0] || strstr(controllers, "memory")))
			limit = min_u64(limit,
			                tightest_limit(cgroup_root, controllers[0] ? "/memory" : "",
			                               group));
	}
	(void)fclose(groups);
	return limit;
}

uint64_t memory_limit(void)
{
	uint64_t ram = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);

	return min_u64(ram, memory_limit_of_cgroup("/proc/self/cgroup", "/sys/fs/cgroup"));
}

uint64_t memory_margin(uint64_t tier, unsigned transfers)
{
	return FIXED_MARGIN + tier / TIER_SHARE + transfers * TRANSFER_BUFFER;
}

uint64_t memory_largest_tier(uint64_t limit, unsigned transfers)
{
	uint64_t room = excess(limit, memory_margin(0, transfers));

	return room / (TIER_SHARE + 1) * TIER_SHARE / MIB * MIB;
}
