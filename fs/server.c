/*
 * Starts the server's parts in order, waits for a signal or an unmount, and stops them. Only this
 * file knows all the parts.
 *
 * A start has two halves. The first changes nothing, so the last server may still be running. A
 * server that follows another and fails in the second half exits without stopping anything, which
 * leaves the mount as a crash would, for the next one to take up.
 */
#include "fs/server.h"
#include "cache/lock_profile.h"

#include "backends/open.h"
#include "cache/admin.h"
#include "fs/fleet/fleet.h"
#include "fs/keeper/process.h"
#include "fs/orders.h"
#include "fs/socket/control.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/text.h"
#include "util/units.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define PROBE_TIMEOUT (4 * SECOND)
#define CLUSTER_PROBE_TIMEOUT (2 * SECOND)
/* How long a stopping server may take to save to disk, in addition to its --drain-timeout. */
#define SAVE_TIMEOUT (60 * SECOND)

/* A part that has not been started is NULL. */
struct server {
	struct link keeper;
	struct orders orders;
	struct packet go; /* its descriptors are those of the last server */
	int turn;         /* see take_turn() */
	struct shared_log *journal;
	struct resumption *resumption; /* stays NULL in the first server */
	struct control *control;
	struct metrics *metrics;
	struct remote *remote; /* stays NULL without --remote */
	struct fleet *fleet;   /* stays NULL without --cluster */
	struct engine *engine;
	struct mount *mount;

	/* A FUSE worker sets these two if the mount ends before the server stops it. */
	atomic_bool unmounted;
	atomic_int mount_error;
};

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
static int retry_while_in_use(struct server *server, int (*step)(struct server *, struct problem *),
                              struct problem *problem)
{
	const struct cancel cancel = {
	        .deadline = clock_now() + server->orders.options.drain_timeout + SAVE_TIMEOUT,
	        .gone = stop_requested,
	};
	int err = step(server, problem);

	if (!is_in_use(err) || !server->orders.paths.has_predecessor)
		return err;
	log_info("waiting for the last daemon of %s to finish", server->orders.paths.mountpoint);
	while (is_in_use(err) && !cancel_check(&cancel)) {
		nanosleep(&(struct timespec){.tv_nsec = CANCEL_POLL}, NULL);
		err = step(server, problem);
	}
	return err;
}

static int open_control(struct server *server, struct problem *problem)
{
	const struct orders *orders = &server->orders;

	return control_open(orders->options.socket,
	                    orders->follows ? &orders->state.location : NULL,
	                    &server->go.descriptors, &server->control, problem);
}

static int open_metrics(struct server *server, struct problem *problem)
{
	return metrics_open(&server->orders.options, &server->go.descriptors, server->orders.check,
	                    &server->metrics, problem);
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

static int open_remote(struct server *server, struct problem *problem)
{
	const struct options *options = &server->orders.options;
	const struct remote_config config = {
	        .url = options->remote,
	        .endpoint = options->endpoint,
	        .region = options->region,
	        .profile = options->profile,
	        .sse = options->sse,
	        .sse_kms_key = options->sse_kms_key,
	        .storage_class = options->storage_class,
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

	int err = remote_open(&config, &server->remote, problem);

	return err || !server->orders.check ? err : probe_remote(server->remote, problem);
}

static int open_fleet(struct server *server, struct problem *problem)
{
	const struct orders *orders = &server->orders;
	const struct cancel cancel = {.deadline = clock_now() + CLUSTER_PROBE_TIMEOUT,
	                              .gone = stop_requested};

	return fleet_open(&orders->options, orders->paths.mountpoint,
	                  orders->check ? &cancel : NULL, &server->fleet, problem);
}

/* A certificate that has gone missing is no reason to leave a mount without a server. */
static int listen_for_peers(struct server *server, struct problem *problem)
{
	int err = fleet_listen(server->fleet, &server->go.descriptors, problem);

	if (!err || server->orders.check)
		return err;
	log_warn("this mount has left its cluster until the next restart: %s", problem->text);
	fleet_close(server->fleet);
	server->fleet = NULL;
	return 0;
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

/*
 * Makes sure that no other server is using the shared memory, even one of another keeper. This kind
 * of lock belongs to the process, whoever holds the descriptor.
 */
static int take_turn(struct server *server, struct problem *problem)
{
	server->turn = server->orders.follows ? descriptors_take(&server->go.descriptors, "turn")
	                                      : memfd_create("tierfs-turn", MFD_CLOEXEC);
	if (server->turn < 0 || fcntl(server->turn, F_SETLK, &(struct flock){.l_type = F_WRLCK}))
		return problem_set(problem, -errno, "another server still has the mount: %s",
		                   strerror(errno));
	return 0;
}

static enum server_end last_end(const struct server *server)
{
	const char *end = message_get_text(server->go.body, "last_end");

	if (!strcmp(end, "retired"))
		return SERVER_RETIRED;
	return strcmp(end, "hung") ? SERVER_DIED : SERVER_HUNG;
}

static int open_shared_memory(struct server *server, struct problem *problem)
{
	const struct descriptors *inherited = &server->go.descriptors;
	int err = shared_log_open("tierfs-journal", descriptors_find(inherited, "journal"),
	                          &server->journal);

	if (!err)
		err = mount_open(inherited, server->orders.state.max_io, &server->mount);
	if (!err && server->orders.follows)
		err = mount_prepare_resumption(server->mount, server->journal, last_end(server),
		                               &server->resumption);
	if (err)
		return problem_set(
		        problem, err,
		        "cannot set up shared memory: %s; raise `ulimit -f` and `ulimit -v`",
		        strerror(-err));
	if (server->resumption) {
		server->resumption->disk_lock = descriptors_find(inherited, "disk-lock");
		server->resumption->new_settings = server->orders.check;
		server->resumption->remote_changed = server->orders.remote_changed;
	}
	return 0;
}

static int start_engine(struct server *server, struct problem *problem)
{
	const struct options *options = &server->orders.options;
	const struct stat *root = &server->orders.paths.root;
	const struct engine_config config = {
	        .disk_dir = server->orders.paths.disk_dir,
	        .memory_dir = options->memory_dir,
	        .memory = options->memory,
	        .disk_size = options->disk_size.bytes,
	        .disk_percent = options->disk_size.percent,
	        .extra_disks = options->extra_disks,
	        .extra_disk_count = options->extra_disk_count,
	        .bounds_disk_writes = options->disk_writes.given,
	        .disk_writes = options->disk_writes.bytes,
	        .disk_io = (enum disk_io)options->disk_io,
	        .remote = server->remote,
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
	        .defaults = {options->uid.given, options->gid.given, options->umask.given,
	                     options->uid.value, options->gid.value, options->umask.value},
	        .cluster = server->fleet ? server->fleet->cluster : NULL,
	        .peers = server->fleet ? server->fleet->peers : NULL,
	        .peer_timeout = options->peer_timeout,
	        .journal = server->journal,
	        .resumption = server->resumption,
	};

	int err = engine_start(&config, &server->engine, problem);

	if (!err && options->profile_lock && engine_profile_lock(server->engine))
		log_warn("no memory for --profile-lock");
	return err;
}

static void record_request(void *context, const struct mount_event *event)
{
	const struct server *server = context;

	metrics_record(server->metrics, server->engine, event);
}

static void mount_ended(void *context, int err)
{
	struct server *server = context;

	server->mount_error = err;
	server->unmounted = !err;
	process_request_stop();
}

static int start_mount(struct server *server, struct problem *problem)
{
	const struct options *options = &server->orders.options;
	char flags[1024] = "";
	const struct mount_config config = {
	        .mountpoint = server->orders.paths.mountpoint,
	        .device = server->orders.state.device,
	        .source = options->source  ? options->source
	                  : server->remote ? remote_url(server->remote)
	                                   : "tierfs",
	        .fuse_options = flags,
	        .passthrough = (enum passthrough_mode)options->passthrough,
	        .direct_writes = options->direct_writes,
	        .page_cache = options->page_cache,
	        .location = *control_location(server->control),
	        .on_request = record_request,
	        .on_end = mount_ended,
	        .context = server,
	};

	for (size_t i = 0; i < options->mount_flags.count; i++) {
		size_t used = strlen(flags);

		if (!text_format(flags + used, sizeof(flags) - used, "%s%s", used ? "," : "",
		                 options->mount_flags.items[i]))
			return problem_set(problem, -E2BIG, "-o: over %zu bytes of mount options",
			                   sizeof(flags) - 1);
	}
	return mount_start(server->mount, &config, server->engine, problem);
}

static void check_engine(void *context)
{
	engine_ping(((struct server *)context)->engine);
}

static void pause_mount(void *context)
{
	mount_pause(((struct server *)context)->mount);
}

static uint64_t restarts(const struct server *server)
{
	return message_get_count(server->go.body, "restarts");
}

static json_t *describe_state(struct server *server)
{
	const struct paths *paths = &server->orders.paths;
	struct state *state = &server->orders.state;
	struct engine_status engine;
	struct mount_status mount;
	struct stat memory;

	engine_status(server->engine, &engine);
	mount_status(server->mount, &mount);
	text_copy(state->mountpoint, sizeof(state->mountpoint), paths->mountpoint);
	text_copy(state->disk_dir, sizeof(state->disk_dir), paths->disk_dir);
	text_copy(state->memory_dir, sizeof(state->memory_dir), engine.memory_dir);
	if (!stat(engine.memory_dir, &memory))
		state->memory_device = memory.st_dev;
	state->device = mount_device(server->mount);
	state->max_io = mount.max_io;
	state->location = *control_location(server->control);
	return state_encode(state);
}

/* Gives the keeper all that the next server needs. */
static int report_ready(struct server *server, struct problem *problem)
{
	const struct orders *orders = &server->orders;
	const struct link_hooks hooks = {check_engine, pause_mount, server};
	struct descriptors kept = {0};

	descriptors_add(&kept, "turn", server->turn);
	descriptors_add(&kept, "journal", shared_log_fd(server->journal));
	descriptors_add(&kept, "disk-lock", engine_disk_lock(server->engine));
	descriptors_add(&kept, "covered", orders->paths.covered);
	mount_keep(server->mount, &kept);
	control_keep(server->control, &kept);
	metrics_keep(server->metrics, &kept);
	fleet_keep(server->fleet, &kept);
	int err = link_ready(
	        &server->keeper,
	        json_pack("{so so so so so}", "state", describe_state(server), "settings",
	                  words_encode(orders->options.words.items), "changes",
	                  orders->change_words ? words_encode(orders->options.changes.items)
	                                       : json_null(),
	                  "disk_dir", message_bytes(orders->paths.disk_dir), "restarts",
	                  message_count(restarts(server))),
	        &kept, &hooks);

	return err ? problem_set(problem, err, "cannot reach the keeper: %s", strerror(-err)) : 0;
}

static int start_serving(struct server *server, struct problem *problem)
{
	const struct orders *orders = &server->orders;
	const struct metrics_sources sources = {
	        .mountpoint = orders->paths.mountpoint,
	        .disk_dir = orders->paths.disk_dir,
	        .started = orders->state.started,
	        .restarts = restarts(server),
	        .covered = orders->paths.covered,
	        .remote = server->remote,
	        .fleet = server->fleet,
	        .engine = server->engine,
	        .mount = server->mount,
	};
	const struct control_targets targets = {
	        .options = &orders->options,
	        .remote = server->remote,
	        .fleet = server->fleet,
	        .engine = server->engine,
	        .mount = server->mount,
	        .metrics = server->metrics,
	        .keeper = &server->keeper,
	};

	engine_upgrade_format(server->engine);
	fleet_start(server->fleet, server->engine);
	metrics_start(server->metrics, &sources);
	process_choose_log(&orders->options);
	metrics_log_status(server->metrics);
	if (!orders->options.foreground)
		process_leave_terminal();
	int err = report_ready(server, problem);

	return err ? err : control_start(server->control, &targets, problem);
}

static int prepare(struct server *server, int channel, struct problem *problem)
{
	const struct options *options = &server->orders.options;
	struct packet start = {0};
	int err = process_prepare(problem);

	if (!err && (err = log_start_thread()))
		problem_set(problem, err, "cannot start a thread: %s", strerror(-err));
	if (!err && (err = link_open(&server->keeper, channel, &start)))
		problem_set(problem, err, "only a keeper can start a server");
	if (!err)
		err = orders_read(&server->orders, &start, problem);
	packet_free(&start);
	if (err)
		return err;
	log_set_level((enum log_level)options->log_level);
	/* A log that cannot be opened is no reason to leave a mount without a server. */
	if (server->orders.check)
		err = process_open_log_file(options, problem);
	else
		process_choose_log(options);
	if (!err)
		err = open_remote(server, problem);
	return err ? err : open_fleet(server, problem);
}

static int start(struct server *server, struct problem *problem)
{
	struct orders *orders = &server->orders;
	int err = link_await_go(&server->keeper, &server->go);

	if (err)
		return problem_set(problem, err, "cannot reach the keeper: %s", strerror(-err));
	if (message_get_text(server->go.body, "why")[0])
		log_error("%s", message_get_text(server->go.body, "why"));
	if (orders->follows)
		orders->paths.covered = descriptors_take(&server->go.descriptors, "covered");
	err = take_turn(server, problem);
	if (!err)
		err = retry_while_in_use(server, open_control, problem);
	if (!err)
		err = retry_while_in_use(server, open_metrics, problem);
	if (!err)
		err = retry_while_in_use(server, listen_for_peers, problem);
	if (!err)
		err = open_shared_memory(server, problem);
	if (!err) {
		warn_of_tight_memory(&orders->options);
		err = retry_while_in_use(server, start_engine, problem);
	}
	if ((!err || err == -EINTR) && !orders->follows && process_stop_requested())
		err = problem_set(problem, -EINTR, "stopped by a signal before mounting");
	if (!err)
		err = control_listen(server->control, orders->paths.mountpoint,
		                     orders->paths.disk_dir, problem);
	if (!err)
		err = start_mount(server, problem);
	descriptors_close(&server->go.descriptors);
	return err ? err : start_serving(server, problem);
}

static void wait_for_stop(struct server *server)
{
	while (process_wait() == PROCESS_REOPEN_LOGS) {
		process_choose_log(&server->orders.options);
		metrics_reopen_log(server->metrics);
	}
	link_stopping(&server->keeper);
	log_info("stopping");
}

/* Stops every part that was started, so it also cleans up after a failed start. */
static int stop(struct server *server, int64_t drain, struct problem *problem)
{
	bool unmounted = server->unmounted;
	int64_t deadline = server->control ? control_stop(server->control) : 0;
	int err = 0;

	/*
	 * tierctl unmount drains the uploads before it unmounts, so the engine gets only what is
	 * left of its timeout. A stop by signal may have cut that drain short, and so gets the
	 * whole --drain-timeout.
	 */
	if (unmounted && deadline)
		drain = (int64_t)min_u64((uint64_t)drain,
		                         excess((uint64_t)deadline, (uint64_t)clock_now()));
	if (server->metrics)
		metrics_stop(server->metrics);
	if (server->mount)
		mount_stop(server->mount);
	if (server->metrics)
		metrics_close(server->metrics);
	fleet_stop(server->fleet);
	if (server->engine)
		err = engine_stop(server->engine, drain);
	fleet_close(server->fleet);
	if (err)
		problem_set(problem, err,
		            "not everything could be saved to %s: %s; mend that "
		            "and mount again before a reboot, as the rest is still in memory",
		            server->orders.paths.disk_dir, strerror(-err));
	else if (server->mount_error)
		err = problem_set(problem, server->mount_error,
		                  "cannot read requests from the kernel: %s; the files are saved, "
		                  "so mount again",
		                  strerror(-server->mount_error));
	if (server->remote)
		remote_close(server->remote);
	if (server->control)
		control_close(server->control, err, problem);
	return err;
}

int server_run(int channel)
{
	struct server server = {.keeper.channel = channel};
	struct problem problem = {""}, stop_problem = {""};

	if (prctl(PR_SET_NAME, "tierfs-server"))
		log_debug("cannot name the process: %s", strerror(errno));
	int err = prepare(&server, channel, &problem);

	if (!err)
		err = start(&server, &problem);
	if (err)
		link_failed(&server.keeper, err, &problem);
	else
		wait_for_stop(&server);
	if (err && server.orders.follows) {
		log_error("cannot follow the last server: %s", problem.text);
		_exit(EXIT_FAILURE);
	}
	int stop_err = stop(&server, err ? 0 : server.orders.options.drain_timeout, &stop_problem);

	if (stop_err)
		log_error("%s", stop_problem.text);
	if (!err)
		log_info("stopped");
	link_close(&server.keeper);
	if (server.journal)
		shared_log_close(server.journal);
	packet_free(&server.go);
	orders_free(&server.orders);
	return err || stop_err ? EXIT_FAILURE : EXIT_SUCCESS;
}
