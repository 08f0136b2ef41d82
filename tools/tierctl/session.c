#include "tools/tierctl/session.h"

#include "tools/tierctl/screen.h"
#include "util/clock.h"
#include "util/mounts.h"
#include "util/text.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

/* How long after the command's deadline the daemon may take to report what is left to do. */
#define REPLY_TIMEOUT (10 * SECOND)
/* How long after an unmount the daemon may take to notice. */
#define NOTICE_TIMEOUT (5 * SECOND)
/* The bound keeps a command that crashes its server from doing so for ever. */
#define MAX_REPEATS 2

/*
 * Finds the mount's root by removing `inside` from the end of the path. If only a subfolder is
 * bind-mounted here, there is no root to find.
 */
static void find_root(struct session *session, const char *inside)
{
	char *root = session->root;

	if (mounts_resolve(session->path, root) || !text_ends_with(root, inside))
		root[0] = '\0';
	else if (inside[0] && strlen(root) > strlen(inside))
		root[strlen(root) - strlen(inside) - 1] = '\0';
}

static int add_finding(struct session *session, const json_t *finding)
{
	const char *inside = message_get_text(finding, "path");
	char path[2 * PATH_MAX];

	if (session->finding_count++ >= SESSION_MAX_FINDINGS)
		return 0;
	inside += strspn(inside, "/");
	text_format(path, sizeof(path), "%s%s%s", session->root,
	            session->root[0] && inside[0] ? "/" : "", inside);
	if (json_array_append_new(session->findings,
	                          json_pack("{so ss}", "path", message_text(path), "what",
	                                    message_get_text(finding, "what"))))
		return problem_set(&session->problem, -ENOMEM, "out of memory");
	return 0;
}

static int take_outcome(struct session *session, const json_t *done)
{
	int err = -(int)min_u64(message_get_count(done, "errno"), INT_MAX);

	session->answered = true;
	json_decref(session->result);
	session->result = json_incref(json_object_get(done, "result"));
	return problem_set(&session->problem, err, "%s", message_get_text(done, "error"));
}

static int explain_no_reply(struct session *session, int err)
{
	if (err == -ECONNRESET || err == -EPIPE)
		return problem_set(&session->problem, -ECONNRESET,
		                   "the daemon hung up: "
		                   "it has stopped, or refused this connection; see its log");
	return problem_set(&session->problem, err, "no answer from the daemon: %s", strerror(-err));
}

static int await_outcome(struct session *session, int64_t deadline)
{
	int64_t began = clock_now();
	bool over = false;
	int err = 0;

	while (!err && !over) {
		json_t *message;

		err = message_receive(&session->reader, deadline, &message);
		if (err)
			return explain_no_reply(session, err);

		const json_t *progress = json_object_get(message, "progress");
		const json_t *finding = json_object_get(message, "finding");
		json_t *row = json_object_get(message, "row");
		const json_t *done = json_object_get(message, "done");

		session->elapsed = clock_now() - began;
		if (progress && session->label)
			screen_progress(session->label, progress, session->elapsed);
		if (finding)
			err = add_finding(session, finding);
		if (row && json_array_append(session->rows, row))
			err = problem_set(&session->problem, -ENOMEM, "out of memory");
		if (done)
			err = take_outcome(session, done);
		over = done != NULL;
		json_decref(message);
	}
	return err;
}

static json_t *make_request(const struct session *session, const char *command, const char *inside,
                            json_t *fields)
{
	int64_t left = session->deadline - clock_now();
	json_t *request = json_pack("{si ss so so*}", "version", MESSAGE_VERSION, "command",
	                            command, "path", message_bytes(inside), "timeout",
	                            session->deadline ? json_integer(left > 0 ? left : 0) : NULL);

	if (json_object_update(request, fields) == 0)
		return request;
	json_decref(request);
	return NULL;
}

static int send_request(struct session *session, const char *command, json_t *fields)
{
	struct location location;
	int err = locate_path(session->path, &location, &session->problem);

	if (err)
		return err;
	session->reached = true;
	find_root(session, location.path);
	err = locate_connect(&location, PROTOCOL_CONTROL, &session->reader.fd, &session->problem);
	if (err)
		return err;
	err = message_send(session->reader.fd,
	                   make_request(session, command, location.path, fields));
	return err ? explain_no_reply(session, err) : 0;
}

static int attempt(struct session *session, const char *command, json_t *fields)
{
	session->reader.fd = -1;
	session->reader.used = 0;
	session->findings = json_array();
	session->rows = json_array();
	session->finding_count = 0;

	int err = send_request(session, command, fields);
	int64_t latest = (int64_t)max_u64((uint64_t)session->deadline, (uint64_t)clock_now()) +
	                 REPLY_TIMEOUT;

	return err ? err : await_outcome(session, session->deadline ? latest : 0);
}

int session_run(struct session *session, const char *command, json_t *fields)
{
	int err = attempt(session, command, fields);

	for (int left = session->once ? 0 : MAX_REPEATS; left && err == -ECONNRESET; left--) {
		const struct problem hung_up = session->problem;

		if (session->answered)
			break;
		session_close(session);
		err = attempt(session, command, fields);
		/* If no server follows, the hang-up says more than the failure to find one. */
		if (err && session->reader.fd < 0) {
			err = problem_set(&session->problem, -ECONNRESET, "%s", hung_up.text);
			break;
		}
	}
	json_decref(fields);
	screen_end_progress();
	return err;
}

bool session_has_news(const struct session *session)
{
	struct pollfd socket = {.fd = session->reader.fd, .events = POLLIN};

	return session->reader.used || poll(&socket, 1, 0) > 0;
}

int session_await_stopping(struct session *session)
{
	json_t *notice;
	int err = message_receive(&session->reader, clock_now() + NOTICE_TIMEOUT, &notice);

	if (err)
		return explain_no_reply(session, err);
	json_decref(notice);
	return 0;
}

int session_await_stopped(struct session *session)
{
	json_t *notice;
	int outcome = await_outcome(session, 0);

	/* This read waits for the daemon to exit, which closes the socket. */
	if (message_receive(&session->reader, clock_now() + NOTICE_TIMEOUT, &notice) == 0)
		json_decref(notice);
	return outcome;
}

void session_close(struct session *session)
{
	if (session->reader.fd >= 0)
		close(session->reader.fd);
	json_decref(session->result);
	json_decref(session->findings);
	json_decref(session->rows);
}

void session_print_findings(const struct session *session, size_t max, bool as_errors)
{
	size_t shown = min_u64(json_array_size(session->findings), max);
	char line[2 * PATH_MAX];

	for (size_t i = 0; i < shown + (shown < session->finding_count ? 1 : 0); i++) {
		const json_t *finding = json_array_get(session->findings, i);

		if (i < shown)
			text_format(line, sizeof(line), "%s: %s", message_get_text(finding, "path"),
			            message_get_text(finding, "what"));
		else
			text_format(line, sizeof(line), "and %s more",
			            screen_count(session->finding_count - shown).text);
		if (as_errors)
			screen_warn("%s", line);
		else
			screen_print("%s", line);
	}
}

static json_t *outcome_json(const struct session *session, int err)
{
	uint64_t omitted = session->finding_count - json_array_size(session->findings);
	json_t *object = json_pack("{so sb so* sO* so*}", "path", message_text(session->path), "ok",
	                           !err, "error", err ? message_text(session->problem.text) : NULL,
	                           "findings", session->finding_count ? session->findings : NULL,
	                           "findings_omitted", omitted ? message_count(omitted) : NULL);

	if (!session->result || json_object_update(object, session->result) == 0)
		return object;
	json_decref(object);
	return NULL;
}

int session_report(struct session *session, const struct arguments *arguments, int err)
{
	if (has_flag(arguments, FLAG_JSON) && !screen_json(outcome_json(session, err)))
		return EXIT_FAILURE;
	if (!err)
		return EXIT_SUCCESS;
	return screen_fail(err == -ETIMEDOUT ? EXIT_TIMEOUT : EXIT_FAILURE, "%s%s%s",
	                   session->reached ? session->path : "", session->reached ? ": " : "",
	                   session->problem.text);
}
