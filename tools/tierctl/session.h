/* One request to the daemon of a mount, with its progress and its findings. */
#pragma once

#include "tools/tierctl/tierctl.h"
#include "util/locate.h"
#include "util/message.h"

/* The daemon may report a finding for every file, so those beyond this number are only counted. */
#define SESSION_MAX_FINDINGS 10000

struct session {
	/* The caller sets these. */
	const char *path;
	const char *label; /* optional: the label of a progress bar */
	int64_t deadline;  /* optional */
	bool once;         /* optional: the command must not be sent again */

	/* session_run() sets the rest. */
	json_t *result;   /* may be set after a failure too */
	json_t *findings; /* [{"path", "what"}], with paths as this process sees them */
	json_t *rows;     /* of a table that may be too long for one message */
	uint64_t finding_count;
	struct problem problem;
	bool reached;  /* the daemon was found; `problem` then does not name the path */
	bool answered; /* the outcome is the daemon's own, not a failure to talk to it */
	int64_t elapsed;

	char root[PATH_MAX]; /* the mount's root, or empty if it is not visible from here */
	struct message_reader reader;
};

/*
 * Sends the command and waits for its result. It releases `fields`, the command's arguments.
 * A connection ends with its server, so a command that gets no result goes to the next server.
 */
MUST_CHECK int session_run(struct session *session, const char *command, json_t *fields);
/* After `follow`, whether the server has spoken or hung up. It does not wait. */
bool session_has_news(const struct session *session);
/* After `follow`, waits a few seconds for the daemon to say that it has begun to stop. */
MUST_CHECK int session_await_stopping(struct session *session);
/* After session_await_stopping(), waits without a limit and returns how the daemon's stop went. */
MUST_CHECK int session_await_stopped(struct session *session);
/* Call it after session_run(), whatever that returned. */
void session_close(struct session *session);

/* Prints up to `max` findings, on stderr if `as_errors` is set. */
void session_print_findings(const struct session *session, size_t max, bool as_errors);
/* Reports any failure, prints the outcome if --json asks, and gives the exit status. */
int session_report(struct session *session, const struct arguments *arguments, int err);
