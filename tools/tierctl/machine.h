/* What `tierctl doctor` asks of this machine. Each function appends to a list of checks. */
#pragma once

#include <jansson.h>
#include <sys/utsname.h>

void machine_check_fuse(json_t *checks);
/* As far as can be told without a mount: passthrough, huge pages and io_uring. */
void machine_check_fast_paths(json_t *checks);
/* Permissions, kind of filesystem and free space. The folder need not exist yet. */
void machine_check_folder(json_t *checks, const char *folder);

struct kernel_version {
	long major, minor, patch;
};

/* The running kernel. Its `release` is empty if it is not known. */
struct utsname machine_kernel(void);
/* The numbers at the start of a release such as 6.8.0-31-generic. Those that it lacks are 0. */
struct kernel_version machine_parse_release(const char *release);
