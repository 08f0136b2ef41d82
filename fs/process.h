/* The daemon as a process: its descriptors, its signals, and whoever started it. */
#pragma once

#include "util/problem.h"

/* Sets up descriptors and the heap, and holds signals for process_wait(). Call before threads. */
MUST_CHECK int process_prepare(struct problem *problem);

/* Returns in a child. The parent waits for process_detach(), and fails if the child exits. */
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
