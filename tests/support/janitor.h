/*
 * Cleaning up after a process that may crash or hang. A janitor is a detached process that waits
 * for its owner to end, kills what the owner started, and removes the owner's folders.
 */
#pragma once

#include "util/base.h"

#include <limits.h>
#include <stdatomic.h>
#include <sys/types.h>

#define JANITOR_PROCESSES 256
#define JANITOR_FOLDERS 32

/* In memory that the janitor shares. */
struct janitor {
	pid_t owner, pid;
	_Atomic int64_t deadline; /* when the owner counts as hung; 0 for never */
	_Atomic pid_t processes[JANITOR_PROCESSES];
	_Atomic unsigned folder_count;
	char folders[JANITOR_FOLDERS][PATH_MAX];
};

struct janitor *janitor_start(pid_t owner, const char *folder);
void janitor_add_folder(struct janitor *janitor, const char *folder);
void janitor_add_process(struct janitor *janitor, pid_t pid);
/* Must come before the process is reaped, after which its number may be someone else's. */
void janitor_drop_process(struct janitor *janitor, pid_t pid);
/* Does the janitor's work now, in the owner, and sends it away. */
void janitor_finish(struct janitor *janitor);

/* The janitor of the running test. */
struct janitor *test_janitor(void);
/* Detaches every mount whose path starts with `prefix`. */
void unmount_all(const char *prefix);
