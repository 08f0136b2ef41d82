/* Makes the process a daemon: forking, descriptors, signals, and notifying systemd. */
#pragma once

#include "util/problem.h"

/*
 * Sets up descriptors and the heap, and blocks the signals that process_wait() takes. Call it
 * before any thread starts.
 */
MUST_CHECK int process_prepare(struct problem *problem);

/* Returns only in the child. The parent waits for process_detach(), or fails if the child exits. */
MUST_CHECK int process_fork(struct problem *problem);
/* Detaches from the terminal, and tells the waiting parent to exit with status 0. */
void process_detach(void);

enum process_event { PROCESS_STOP, PROCESS_REOPEN_LOGS };

enum process_event process_wait(void);
/* Stops the daemon as SIGTERM does. Any thread may call it, and it never blocks. */
void process_request_stop(void);
bool process_stop_requested(void);

/* Sends a state such as READY=1 to systemd, if it is listening. See sd_notify(3). */
void process_notify(const char *state);
