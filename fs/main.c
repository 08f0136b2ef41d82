/*
 * The tierfs daemon: starts its parts in order, waits for a signal or an unmount, and stops them.
 * Only this file knows all the parts. Each folder under fs/ includes only the ones before it here:
 *
 *    options/  reads flags, -o, the environment and the configuration file
 *    fuse/     serves the kernel
 *    metrics/  reports on the running daemon
 *    service/  serves libtierfs
 *    socket/   accepts connections, and serves tierctl
 */
#include "backends/open.h"
#include "fs/paths.h"
#include "fs/process.h"
#include "fs/socket/control.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/text.h"
#include "util/units.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_USAGE 2
#define PROBE_TIMEOUT (4 * SECOND)
/* How long a stopping daemon may take to save to disk, in addition to its --drain-timeout. */
#define SAVE_TIMEOUT (60 * SECOND)

/* A part that has not been started is NULL. */
struct daemon {
	struct options options;
	struct paths paths;
	int64_t started; /* the clock_now() of the start */
	struct control *control;
	struct metrics *metrics;
	struct remote *remote; /* stays NULL without --remote */
	struct engine *engine;
	struct mount *mount;

	/* A FUSE worker sets these two if the mount ends before the daemon stops it. */
	atomic_bool unmounted;
	atomic_int mount_error;
};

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
	return process_stop_requested();
}

static bool is_in_use(int err)
{
	return err == -EBUSY || err == -EADDRINUSE;
}

/*
 * Retries a step while the previous daemon of this mountpoint still holds a socket, port or folder
 * that it needs. umount returns before that daemon exits, and `umount && mount` has to work.
 */
static int retry_while_in_use(struct daemon *daemon, int (*step)(struct daemon *, struct problem *),
                              struct problem *problem)
{
	const struct cancel cancel = {
	        .deadline = clock_now() + daemon->options.drain_timeout + SAVE_TIMEOUT,
	        .gone = stop_requested,
	};
	int err = step(daemon, problem);

	if (!is_in_use(err) || !daemon->paths.has_predecessor)
		return err;
	log_info("waiting for the last daemon of %s to finish", daemon->paths.mountpoint);
	while (is_in_use(err) && !cancel_check(&cancel)) {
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
	return metrics_open(&daemon->options, &daemon->metrics, problem);
}

/*
 * Opens the logs and sockets. This comes first because it fails quickly and leaves nothing behind.
 */
static int open_logs_and_sockets(struct daemon *daemon, struct problem *problem)
{
	int err = open_log_file(&daemon->options, problem);

	if (!err)
		err = retry_while_in_use(daemon, open_control, problem);
	if (!err)
		err = retry_while_in_use(daemon, open_metrics, problem);
	return err;
}

/* An unreachable remote only warns, as it may come back. A wrong bucket or key stops the start. */
static int probe_remote(struct remote *remote, struct problem *problem)
{
	const struct cancel cancel = {.deadline = clock_now() + PROBE_TIMEOUT,
	                              .gone = stop_requested};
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
	const struct stat *root = &daemon->paths.root;
	const struct engine_config config = {
	        .disk_dir = daemon->paths.disk_dir,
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

static void record_request(void *context, const struct mount_event *event)
{
	const struct daemon *daemon = context;

	metrics_record(daemon->metrics, daemon->engine, event);
}

static void mount_ended(void *context, int err)
{
	struct daemon *daemon = context;

	daemon->mount_error = err;
	daemon->unmounted = !err;
	process_request_stop();
}

static int start_mount(struct daemon *daemon, struct problem *problem)
{
	const struct options *options = &daemon->options;
	char flags[1024] = "";
	const struct mount_config config = {
	        .mountpoint = daemon->paths.mountpoint,
	        .source = options->source  ? options->source
	                  : daemon->remote ? remote_url(daemon->remote)
	                                   : "tierfs",
	        .fuse_options = flags,
	        .passthrough = (enum passthrough_mode)options->passthrough,
	        .direct_writes = options->direct_writes,
	        .page_cache = options->page_cache,
	        .location = *control_location(daemon->control),
	        .on_request = record_request,
	        .on_end = mount_ended,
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

static int start_serving(struct daemon *daemon, struct problem *problem)
{
	const struct metrics_sources sources = {
	        .mountpoint = daemon->paths.mountpoint,
	        .disk_dir = daemon->paths.disk_dir,
	        .started = daemon->started,
	        .remote = daemon->remote,
	        .engine = daemon->engine,
	        .mount = daemon->mount,
	};
	const struct control_targets targets = {
	        .options = &daemon->options,
	        .remote = daemon->remote,
	        .engine = daemon->engine,
	        .mount = daemon->mount,
	        .metrics = daemon->metrics,
	};

	metrics_start(daemon->metrics, &sources);
	return control_start(daemon->control, &targets, problem);
}

static int start(struct daemon *daemon, struct problem *problem)
{
	int err = paths_prepare(&daemon->options, &daemon->paths, problem);

	daemon->started = clock_now();
	if (!err)
		err = open_logs_and_sockets(daemon, problem);
	if (!err)
		err = open_remote(daemon, problem);
	if (!err) {
		warn_of_tight_memory(&daemon->options);
		err = retry_while_in_use(daemon, start_engine, problem);
	}
	if ((!err || err == -EINTR) && process_stop_requested())
		err = problem_set(problem, -EINTR, "stopped by a signal before mounting");
	if (!err)
		err = control_listen(daemon->control, daemon->paths.mountpoint,
		                     daemon->paths.disk_dir, problem);
	if (!err)
		err = start_mount(daemon, problem);
	return err ? err : start_serving(daemon, problem);
}

static void announce_ready(struct daemon *daemon)
{
	char state[64];

	if (!daemon->options.foreground && !daemon->options.log_file)
		log_to_syslog();
	metrics_log_status(daemon->metrics);
	text_format(state, sizeof(state), "READY=1\nMAINPID=%d", getpid());
	process_notify(state);
	if (!daemon->options.foreground)
		process_detach();
}

static void wait_for_stop(struct daemon *daemon)
{
	struct problem problem;

	while (process_wait() == PROCESS_REOPEN_LOGS) {
		if (open_log_file(&daemon->options, &problem))
			log_warn("%s", problem.text);
		metrics_reopen_log(daemon->metrics);
	}
	process_notify("STOPPING=1");
	log_info("stopping");
}

/* Stops every part that was started, so it also cleans up after a failed start. */
static int stop(struct daemon *daemon, int64_t drain, struct problem *problem)
{
	bool unmounted = daemon->unmounted;
	int64_t deadline = daemon->control ? control_stop(daemon->control) : 0;
	int err = 0;

	/*
	 * tierctl unmount drains the uploads before it unmounts, so the engine gets only what is
	 * left of its timeout. A stop by signal may have cut that drain short, and so gets the
	 * whole --drain-timeout.
	 */
	if (unmounted && deadline)
		drain = (int64_t)min_u64((uint64_t)drain,
		                         excess((uint64_t)deadline, (uint64_t)clock_now()));
	if (daemon->metrics)
		metrics_stop(daemon->metrics);
	if (daemon->mount)
		mount_stop(daemon->mount);
	if (daemon->metrics)
		metrics_close(daemon->metrics);
	if (daemon->engine)
		err = engine_stop(daemon->engine, drain);
	if (err)
		problem_set(problem, err,
		            "not everything could be saved to %s: %s; mend that "
		            "and mount again before a reboot, as the rest is still in memory",
		            daemon->paths.disk_dir, strerror(-err));
	else if (daemon->mount_error)
		err = problem_set(problem, daemon->mount_error,
		                  "cannot read requests from the kernel: %s; the files are saved, "
		                  "so mount again",
		                  strerror(-daemon->mount_error));
	if (daemon->remote)
		remote_close(daemon->remote);
	if (daemon->control)
		control_close(daemon->control, err, problem);
	return err;
}

static int run(struct daemon *daemon)
{
	const struct options *options = &daemon->options;
	struct problem problem = {""}, stop_problem = {""};
	int err = options->foreground ? 0 : process_fork(&problem);

	log_set_level((enum log_level)options->log_level);
	if (!err)
		err = process_prepare(&problem);
	if (!err && (err = log_start_thread()))
		problem_set(&problem, err, "cannot start a thread: %s", strerror(-err));
	if (!err)
		err = start(daemon, &problem);
	if (!err) {
		announce_ready(daemon);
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
