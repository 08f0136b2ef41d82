/* The daemon as a process: its limits, its signals, and whoever started it. */
#pragma once

#include "util/problem.h"

/* RAM, or the tightest limit of our cgroup and those above it. */
uint64_t process_memory_limit(void);
/* The same with the kernel's files elsewhere: /proc/self/cgroup and /sys/fs/cgroup. */
uint64_t process_cgroup_limit(const char *membership_file, const char *cgroup_root);

/* Raises the limit on descriptors, and holds signals for process_wait(). Call it before threads. */
MUST_CHECK int process_prepare(struct problem *problem);

/* Returns in a child. The parent stays until process_detach() or the child's exit, and exits alike.
 */
MUST_CHECK int process_fork(struct problem *problem);
/* Lets go of the terminal and of the parent, which then exits 0. */
void process_detach(void);

enum process_event { PROCESS_STOP, PROCESS_REOPEN_LOGS };

enum process_event process_wait(void);
/* As SIGTERM would. Any thread; never blocks. */
void process_request_stop(void);
bool process_stop_requested(void);

/* Tells systemd, if it listens: READY=1 and the like, as in sd_notify(3). */
void process_notify(const char *state);
