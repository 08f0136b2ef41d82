/* The unmount command. It drains uploads with a progress bar, unmounts, and awaits the daemon. */
#include "tools/tierctl/holders.h"
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/clock.h"
#include "util/mounts.h"
#include "util/text.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define MAX_FINDINGS_SHOWN 10

struct unmount_job {
	const struct arguments *arguments;
	const char *path; /* as typed */
	char resolved[PATH_MAX];
	int resolve_err;
	struct mount_entry mount;
	int64_t deadline; /* of the drain */
	bool drained;
	bool stopped; /* the daemon has ended */
	json_t *holders;
	struct problem problem;
};

static int find_mount(struct unmount_job *job)
{
	const char *path = job->path;
	int err = job->resolve_err ? job->resolve_err : mounts_find(job->resolved, &job->mount);

	if (err)
		return problem_set(&job->problem, err, "%s: %s", path, strerror(-err));
	if (strcmp(job->mount.type, MOUNTS_TIERFS) != 0)
		return problem_set(&job->problem, -EINVAL,
		                   "%s is not a tierfs mount; findmnt -t fuse.tierfs lists them",
		                   path);
	if (strcmp(job->mount.point, job->resolved) != 0)
		return problem_set(&job->problem, -EINVAL, "%s is not the mountpoint; name %s",
		                   path, job->mount.point);
	return 0;
}

/* Returns the deadline from --timeout, or else from the daemon's own --drain-timeout. */
static int64_t drain_deadline(const struct unmount_job *job)
{
	struct session session = {.path = job->mount.point};
	double seconds = 0;

	if (job->arguments->deadline)
		return job->arguments->deadline;
	if (session_run(&session, "status", json_object()) == 0)
		seconds = json_number_value(json_object_get(
		        json_object_get(session.result, "limits"), "drain_timeout_seconds"));
	session_close(&session);
	return clock_now() + (int64_t)(seconds * (double)SECOND);
}

/*
 * Waits for the uploads. A timeout does not prevent the unmount, because the remaining files stay
 * on the disk. Returns true if the daemon ended the drain because something else, such as SIGTERM,
 * is stopping it.
 */
static bool drain(struct unmount_job *job, struct session *follower)
{
	struct session session = {
	        .path = job->mount.point, .label = "draining", .deadline = job->deadline};
	int err = session_run(&session, "sync", json_object());
	bool stopping = err && !session.result && session_await_stopping(follower) == 0;

	job->drained = !err;
	if (stopping) {
		screen_warn("%s: the daemon is already stopping, and finishes the drain by itself",
		            job->mount.point);
	} else if (err) {
		session_print_findings(&session, MAX_FINDINGS_SHOWN, true);
		screen_warn("%s: %s; uploads go on for as long as it is mounted, now or later",
		            job->mount.point, session.problem.text);
	}
	session_close(&session);
	return stopping;
}

static int detach(struct unmount_job *job)
{
	const char *point = job->mount.point;
	char resolved[PATH_MAX];

	/* tierctl's own working directory must not be what keeps the mount busy. */
	if (mounts_resolve(".", resolved) == 0 && mounts_path_within(resolved, point) && chdir("/"))
		return problem_set(&job->problem, -errno, "cannot leave %s: %s", point,
		                   strerror(errno));

	int err = mounts_unmount(point, has_flag(job->arguments, FLAG_LAZY), &job->problem);

	if (err != -EBUSY)
		return err;
	job->holders = holders_find(job->mount.device);
	return problem_set(&job->problem, err, "%s is in use%s; or add --lazy", point,
	                   json_array_size(job->holders)
	                           ? ": end those processes"
	                           : " by another user's process or a mount inside it: end that");
}

static int await_daemon(struct unmount_job *job, struct session *follower, bool stopping)
{
	int err = stopping ? 0 : session_await_stopping(follower);

	job->stopped = err != -ETIMEDOUT;
	if (!job->stopped) {
		screen_warn("%s is unmounted here; "
		            "its daemon runs on until the last process or container lets go",
		            job->mount.point);
		return 0;
	}
	if (!err)
		err = session_await_stopped(follower);
	return err ? problem_set(&job->problem, err, "%s: %s", job->mount.point,
	                         follower->problem.text)
	           : 0;
}

/* Asks the server to report its stop. The caller closes the session, whatever this returns. */
static int follow(struct unmount_job *job, struct session *follower)
{
	*follower = (struct session){.path = job->mount.point, .deadline = job->deadline};

	int err = session_run(follower, "follow", json_object());

	if (err)
		problem_set(&job->problem, err, "%s%s%s", follower->reached ? follower->path : "",
		            follower->reached ? ": " : "", follower->problem.text);
	return err;
}

/* If the server has no successor, the old session stays, to report how it ended. */
static void follow_next_server(struct unmount_job *job, struct session *follower)
{
	struct session next;

	if (follow(job, &next)) {
		session_close(&next);
		return;
	}
	session_close(follower);
	*follower = next;
}

static int unmount_live(struct unmount_job *job)
{
	struct session follower;

	job->deadline = drain_deadline(job);

	int err = follow(job, &follower);
	bool stopping = !err && drain(job, &follower);

	if (!err && !stopping && session_has_news(&follower))
		follow_next_server(job, &follower);
	if (!err && !stopping)
		err = detach(job);
	if (!err)
		err = await_daemon(job, &follower, stopping);
	session_close(&follower);
	return err;
}

static int unmount_dead(struct unmount_job *job)
{
	job->stopped = true;
	screen_warn("the daemon of %s had died; mount it again to recover its files and memory",
	            job->mount.point);
	return mounts_unmount(job->mount.point, true, &job->problem);
}

static int report(const struct unmount_job *job, int err)
{
	if (has_flag(job->arguments, FLAG_JSON) &&
	    !screen_json(json_pack("{so sb so* sb sb sO*}", "path", message_text(job->path), "ok",
	                           !err, "error", err ? message_text(job->problem.text) : NULL,
	                           "drained", job->drained, "stopped", job->stopped, "holders",
	                           job->holders)))
		return EXIT_FAILURE;
	for (size_t i = 0; i < json_array_size(job->holders); i++) {
		const json_t *holder = json_array_get(job->holders, i);

		screen_warn("%s (pid %lld) %s", message_get_text(holder, "name"),
		            (long long)message_get_count(holder, "pid"),
		            message_get_text(holder, "how"));
	}
	return err ? screen_fail(EXIT_FAILURE, "%s", job->problem.text) : EXIT_SUCCESS;
}

static int unmount(struct unmount_job *job)
{
	int err = find_mount(job);
	int health = err ? 0 : mounts_ping(job->mount.point);

	if (health == -ETIMEDOUT)
		err = problem_set(&job->problem, health,
		                  "%s does not answer, and no keeper has replaced its server; "
		                  "kill -9 its tierfs processes, and try again",
		                  job->path);
	else if (!err)
		err = health == -ENOTCONN ? unmount_dead(job) : unmount_live(job);

	int status = report(job, err);

	json_decref(job->holders);
	return status;
}

int command_unmount(const struct arguments *arguments)
{
	struct unmount_job *jobs = calloc(arguments->operand_count, sizeof(*jobs));
	int status = EXIT_SUCCESS;

	if (!jobs)
		return screen_fail(EXIT_FAILURE, "out of memory");
	/* All paths are resolved first, because detach() may change the working directory. */
	for (size_t i = 0; i < arguments->operand_count; i++) {
		jobs[i].arguments = arguments;
		jobs[i].path = arguments->operands[i];
		jobs[i].resolve_err = mounts_resolve(jobs[i].path, jobs[i].resolved);
	}
	for (size_t i = 0; i < arguments->operand_count; i++)
		if (unmount(&jobs[i]) != EXIT_SUCCESS)
			status = EXIT_FAILURE;
	free(jobs);
	return status;
}
