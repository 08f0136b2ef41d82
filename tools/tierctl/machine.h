/* The checks of this machine for `tierctl doctor`. Each function appends to a list of checks. */
#pragma once

#include <jansson.h>
#include <sys/utsname.h>

void machine_check_fuse(json_t *checks);
/* Checks passthrough, huge pages and io_uring, as far as that is possible without a mount. */
void machine_check_fast_paths(json_t *checks);

/* What a folder is for: the name of its check, and the option that gives it. */
struct folder_role {
	const char *check, *option;
};

extern const struct folder_role as_disk_dir, as_extra_disk;

/* Checks permissions, filesystem type and free space. The folder need not exist yet. */
void machine_check_folder(json_t *checks, const struct folder_role *role, const char *folder);

struct kernel_version {
	long major, minor, patch;
};

/* Returns the running kernel's names. `release` is empty if it is not known. */
struct utsname machine_kernel(void);
/* Parses the numbers at the start of a release such as 6.8.0-31-generic. Missing ones are 0. */
struct kernel_version machine_parse_release(const char *release);
