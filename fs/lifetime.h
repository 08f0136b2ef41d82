/* The daemon as a process: its descriptors, its signals, and whoever started it. */
#pragma once

#include "util/problem.h"

/* Sets up descriptors and the heap, and holds signals for lifetime_wait(). Call before threads. */
MUST_CHECK int lifetime_prepare(struct problem *problem);

/* Returns in a child. The parent waits for lifetime_detach(), and fails if the child exits. */
MUST_CHECK int lifetime_fork(struct problem *problem);
/* Lets go of the terminal and of the parent, which then exits 0. */
void lifetime_detach(void);

enum lifetime_event { LIFETIME_STOP, LIFETIME_REOPEN_LOGS };

enum lifetime_event lifetime_wait(void);
/* As SIGTERM would. Any thread; never blocks. */
void lifetime_request_stop(void);
bool lifetime_stop_requested(void);

/* Tells systemd, if it listens: READY=1 and the like, as in sd_notify(3). */
void lifetime_notify(const char *state);
