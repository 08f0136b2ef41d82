/* One request to the daemon of a mount, with its progress and its findings. */
#pragma once

#include "tools/tierctl/tierctl.h"
#include "util/locate.h"
#include "util/message.h"

/* The daemon may find fault with every file. The rest are only counted. */
#define SESSION_FINDINGS_KEPT 10000

struct session {
	/* In. */
	const char *path;
	const char *label; /* optional: what a progress bar says is going on */
	int64_t deadline;  /* optional */

	/* Out. */
	json_t *result;   /* may be there after a failure too */
	json_t *findings; /* [{"path", "what"}], with paths as this process sees them */
	uint64_t finding_count;
	struct problem problem;
	bool reached; /* the daemon was found, so a problem does not name the path yet */
	int64_t elapsed;

	char root[PATH_MAX]; /* of the mount, if it can be seen from here; else empty */
	struct message_reader reader;
};

/* Sends the command and waits for its end. Releases `fields`, which has its arguments. */
MUST_CHECK int session_run(struct session *session, const char *command, json_t *fields);
/* After `follow`: waits a few seconds for the daemon to say that it has begun to stop. */
MUST_CHECK int session_await_stopping(struct session *session);
/* After that: waits for as long as the daemon needs, and returns how its stop went. */
MUST_CHECK int session_await_stopped(struct session *session);
/* After session_run(), whatever it returned. */
void session_close(struct session *session);

/* Prints up to `most` findings, on stderr if they explain a failure. */
void session_print_findings(const struct session *session, size_t most, bool as_errors);
/* Reports any failure, prints the outcome if --json asks, and gives the exit status. */
int session_conclude(struct session *session, const struct arguments *arguments, int err);

/* Runs a command on each operand, or on the default mount, and returns the worst exit status. */
int session_each_path(const struct arguments *arguments,
                      int (*run)(const struct arguments *arguments, const char *path));
