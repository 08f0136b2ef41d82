/* Makes a keeper or a server a daemon: forking, descriptors, signals, its log, and systemd. */
#pragma once

#include "fs/options/options.h"

/*
 * Sets up descriptors and the heap, and blocks the signals that process_wait() takes. Call it
 * before any thread starts.
 */
MUST_CHECK int process_prepare(struct problem *problem);

/* Returns only in the child. The parent waits for process_detach(), or fails if the child exits. */
MUST_CHECK int process_fork(struct problem *problem);
/* Starts a session of its own, in /, with /dev/null as its input and output. */
void process_leave_terminal(void);
/* Does that, and tells the waiting parent to exit with status 0. */
void process_detach(void);

enum process_event { PROCESS_STOP, PROCESS_REOPEN_LOGS };

enum process_event process_wait(void);
/* Gives a signalfd that does not block, for the signals of process_wait() and for SIGCHLD. */
MUST_CHECK int process_open_signals(int *fd, struct problem *problem);
/* Stops the server as SIGTERM does. Any thread may call it, and it never blocks. */
void process_request_stop(void);
bool process_stop_requested(void);

/* Sends a state such as READY=1 to systemd, if it is listening. See sd_notify(3). */
void process_notify(const char *state);

/* Does nothing without --log-file. */
MUST_CHECK int process_open_log_file(const struct options *options, struct problem *problem);
/* Sends the log where it goes once the mount is up. A file is opened again, for logrotate. */
void process_choose_log(const struct options *options);
/* Tells whoever ran the command why it has failed. */
void process_print_failure(const struct problem *problem);
