/* tierfs: puts the daemon together, waits for the end, and takes it apart in reverse. */
#include "backends/remote.h"
#include "fs/access_log.h"
#include "fs/control.h"
#include "fs/latency.h"
#include "fs/lifetime.h"
#include "fs/metrics.h"
#include "fs/status.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/text.h"
#include "util/units.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_USAGE 2
#define PROBE_TIME (4 * SECOND)
/* What a stopping daemon may need for the disk, beside its drain. */
#define SAVING_TIME (60 * SECOND)

static int fail(int status, const struct problem *problem)
{
	char escaped[4 * sizeof(problem->text)];

	fprintf(stderr, "tierfs: %s\n", text_escape(escaped, sizeof(escaped), problem->text));
	return status;
}

static int open_log_file(const struct options *options, struct problem *problem)
{
	int err = options->log_file ? log_to_file(options->log_file) : 0;

	if (err)
		return problem_set(problem, err,
		                   "cannot write to %s: %s; choose another --log-file",
		                   options->log_file, strerror(-err));
	return 0;
}

static bool stop_requested(void *context)
{
	(void)context;
	return lifetime_stop_requested();
}

static bool is_taken(int err)
{
	return err == -EBUSY || err == -EADDRINUSE;
}

/*
 * Runs a step that needs something which the last daemon of this mountpoint may still hold.
 * umount returns before that daemon has ended, and `umount && mount` has to work.
 */
static int in_turn(struct daemon *daemon, int (*step)(struct daemon *, struct problem *),
                   struct problem *problem)
{
	const struct cancel patience = {
	        .deadline = clock_now() + daemon->options.drain_timeout + SAVING_TIME,
	        .gone = stop_requested,
	};
	int err = step(daemon, problem);

	if (!is_taken(err) || !daemon->places.has_predecessor)
		return err;
	log_info("waiting for the last daemon of %s to finish", daemon->places.mountpoint);
	while (is_taken(err) && !cancel_check(&patience)) {
		nanosleep(&(struct timespec){.tv_nsec = CANCEL_POLL}, NULL);
		err = step(daemon, problem);
	}
	return err;
}

static int open_control(struct daemon *daemon, struct problem *problem)
{
	return control_open(daemon->options.socket, &daemon->control, problem);
}

static int open_metrics(struct daemon *daemon, struct problem *problem)
{
	return metrics_open(daemon->options.metrics, &daemon->metrics, problem);
}

/* First, because these are quick to fail and leave nothing to undo. */
static int open_outlets(struct daemon *daemon, struct problem *problem)
{
	const struct options *options = &daemon->options;
	int err = open_log_file(options, problem);

	if (!err)
		err = in_turn(daemon, open_control, problem);
	if (!err && options->metrics)
		err = in_turn(daemon, open_metrics, problem);
	if (!err && options->access_log)
		err = access_log_open(options->access_log, ACCESS_LOG_ROTATE_AT,
		                      &daemon->access_log, problem);
	if (!err && latency_create(&daemon->latency))
		err = problem_set(problem, -ENOMEM, "out of memory");
	return err;
}

/* A remote that is down may come back. A wrong bucket or wrong keys will not mend themselves. */
static int probe_remote(struct remote *remote, struct problem *problem)
{
	const struct cancel cancel = {.deadline = clock_now() + PROBE_TIME, .gone = stop_requested};
	struct remote_call call = {.cancel = &cancel};
	int err = remote_probe(remote, &call);
	const char *why = call.problem.text[0] ? call.problem.text : strerror(-err);

	if (err == -EAGAIN || err == -ETIMEDOUT) {
		log_warn("the remote does not answer, so uploads will wait for it: %s", why);
		return 0;
	}
	return err ? problem_set(problem, err, "%s", why) : 0;
}

static int open_remote(struct daemon *daemon, struct problem *problem)
{
	const struct options *options = &daemon->options;
	const struct remote_config config = {
	        .url = options->remote,
	        .endpoint = options->endpoint,
	        .region = options->region,
	        .profile = options->profile,
	        .anonymous = options->anonymous,
	        .read_only = options->read_only,
	        .upload_workers = options->upload_workers,
	        .part_size = options->part_size,
	        .multipart_threshold = options->multipart_threshold,
	};

	if (!options->remote) {
		if (options->endpoint)
			log_warn("--endpoint does nothing without --remote: "
			         "files stay on this machine");
		return 0;
	}

	int err = remote_open(&config, &daemon->remote, problem);

	return err ? err : probe_remote(daemon->remote, problem);
}

static void warn_of_tight_memory(const struct options *options)
{
	uint64_t margin = memory_margin(options->memory, options_transfers(options));

	if (options->memory > excess(options->machine_memory, margin))
		log_warn("--memory is %s and the daemon may need %s more, but this machine or "
		         "cgroup has %s; lower --memory or raise the limit, or it may get killed",
		         units_size(options->memory).text, units_size(margin).text,
		         units_size(options->machine_memory).text);
}

static int start_engine(struct daemon *daemon, struct problem *problem)
{
	const struct options *options = &daemon->options;
	const struct stat *root = &daemon->places.root;
	const struct engine_config config = {
	        .disk_dir = daemon->places.disk_dir,
	        .memory_dir = options->memory_dir,
	        .memory = options->memory,
	        .disk_size = options->disk_size.bytes,
	        .disk_percent = options->disk_size.percent,
	        .disk_io = (enum disk_io)options->disk_io,
	        .remote = daemon->remote,
	        .read_only = options->read_only,
	        .upload_workers = options->upload_workers,
	        .download_workers = options->download_workers,
	        .refresh = options->refresh,
	        .root_class = options->root_class,
	        .sets = options->sets.items,
	        .set_count = options->sets.count,
	        .root_uid = root->st_uid,
	        .root_gid = root->st_gid,
	        .root_mode = root->st_mode & ALLPERMS,
	};

	return engine_start(&config, &daemon->engine, problem);
}

static void observe(void *context, const struct mount_event *event)
{
	const struct daemon *daemon = context;

	latency_record(daemon->latency, event);
	if (daemon->access_log) {
		char path[PATH_MAX];
		int err = engine_path(daemon->engine, event->ino, path, sizeof(path));

		access_log_add(daemon->access_log, event, err ? NULL : path);
	}
}

static void mount_ended(void *context, int err)
{
	struct daemon *daemon = context;

	daemon->mount_error = err;
	daemon->unmounted = !err;
	lifetime_request_stop();
}

static int start_mount(struct daemon *daemon, struct problem *problem)
{
	const struct options *options = &daemon->options;
	char flags[1024] = "";
	const struct mount_config config = {
	        .mountpoint = daemon->places.mountpoint,
	        .source = options->source  ? options->source
	                  : daemon->remote ? remote_url(daemon->remote)
	                                   : "tierfs",
	        .fuse_options = options->mount_flags.count ? flags : NULL,
	        .passthrough = (enum passthrough_mode)options->passthrough,
	        .direct_writes = options->direct_writes,
	        .page_cache = options->page_cache,
	        .location = *control_location(daemon->control),
	        .observe = observe,
	        .ended = mount_ended,
	        .context = daemon,
	};

	for (size_t i = 0; i < options->mount_flags.count; i++) {
		size_t used = strlen(flags);

		if (!text_format(flags + used, sizeof(flags) - used, "%s%s", used ? "," : "",
		                 options->mount_flags.items[i]))
			return problem_set(problem, -E2BIG, "-o: over %zu bytes of mount options",
			                   sizeof(flags) - 1);
	}
	return mount_start(&config, daemon->engine, &daemon->mount, problem);
}

static int start(struct daemon *daemon, struct problem *problem)
{
	int err = places_prepare(&daemon->options, &daemon->places, problem);

	daemon->started = clock_now();
	if (!err)
		err = open_outlets(daemon, problem);
	if (!err)
		err = open_remote(daemon, problem);
	if (!err) {
		warn_of_tight_memory(&daemon->options);
		err = in_turn(daemon, start_engine, problem);
	}
	if ((!err || err == -EINTR) && lifetime_stop_requested())
		err = problem_set(problem, -EINTR, "stopped by a signal before mounting");
	if (!err)
		err = control_listen(daemon->control, &daemon->places, problem);
	if (!err)
		err = start_mount(daemon, problem);
	return err ? err : control_start(daemon->control, daemon, problem);
}

static void announce(struct daemon *daemon)
{
	char state[64];

	if (daemon->metrics)
		metrics_serve(daemon->metrics, daemon);
	if (!daemon->options.foreground && !daemon->options.log_file)
		log_to_syslog();
	status_log(daemon);
	text_format(state, sizeof(state), "READY=1\nMAINPID=%d", getpid());
	lifetime_notify(state);
	if (!daemon->options.foreground)
		lifetime_detach();
}

static void wait_for_stop(struct daemon *daemon)
{
	struct problem problem;

	while (lifetime_wait() == LIFETIME_REOPEN_LOGS) {
		if (open_log_file(&daemon->options, &problem))
			log_warn("%s", problem.text);
		if (daemon->access_log)
			access_log_reopen(daemon->access_log);
	}
	lifetime_notify("STOPPING=1");
	log_info("stopping");
}

/* Takes apart as much as was started. */
static int stop(struct daemon *daemon, int64_t drain, struct problem *problem)
{
	bool unmounted = daemon->unmounted;
	int64_t deadline = daemon->control ? control_stop(daemon->control) : 0;
	int err = 0;

	/*
	 * tierctl unmount drains before it unmounts, so only the rest of its time is left to use.
	 * A signal may have cut that drain short, and always gets the whole --drain-timeout.
	 */
	if (unmounted && deadline)
		drain = (int64_t)min_u64((uint64_t)drain,
		                         excess((uint64_t)deadline, (uint64_t)clock_now()));
	if (daemon->metrics)
		metrics_close(daemon->metrics);
	if (daemon->mount)
		mount_stop(daemon->mount);
	if (daemon->access_log)
		access_log_close(daemon->access_log);
	if (daemon->engine)
		err = engine_stop(daemon->engine, drain);
	if (err)
		problem_set(problem, err,
		            "not everything could be saved to %s: %s; mend that "
		            "and mount again before a reboot, as the rest is still in memory",
		            daemon->places.disk_dir, strerror(-err));
	else if (daemon->mount_error)
		err = problem_set(problem, daemon->mount_error,
		                  "cannot read requests from the kernel: %s; the files are saved, "
		                  "so mount again",
		                  strerror(-daemon->mount_error));
	if (daemon->remote)
		remote_close(daemon->remote);
	if (daemon->control)
		control_close(daemon->control, err, problem);
	free(daemon->latency);
	return err;
}

static int run(struct daemon *daemon)
{
	const struct options *options = &daemon->options;
	struct problem problem = {""}, stop_problem = {""};
	int err = options->foreground ? 0 : lifetime_fork(&problem);

	log_set_level((enum log_level)options->log_level);
	if (!err)
		err = lifetime_prepare(&problem);
	if (!err)
		err = start(daemon, &problem);
	if (!err) {
		announce(daemon);
		wait_for_stop(daemon);
	}

	int stop_err = stop(daemon, err ? 0 : options->drain_timeout, &stop_problem);

	if (stop_err)
		log_error("%s", stop_problem.text);
	if (err)
		return fail(EXIT_FAILURE, &problem);
	log_info("stopped");
	return stop_err ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int print_information(const struct options *options)
{
	if (options->help)
		options_print_help(stdout);
	else
		puts("tierfs " TIERFS_VERSION);
	return fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
	struct daemon daemon = {0};
	struct options *options = &daemon.options;
	struct problem problem;
	int status;

	if (options_parse(options, argv + (argc ? 1 : 0), environ, memory_limit(), &problem))
		status = fail(EXIT_USAGE, &problem);
	else if (options->help || options->version)
		status = print_information(options);
	else
		status = run(&daemon);
	options_free(options);
	return status;
}
