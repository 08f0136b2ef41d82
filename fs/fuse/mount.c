/* Mounting and unmounting, and finding out which fast paths the kernel allows. */
#include "fs/fuse/invalidator.h"
#include "fs/fuse/private.h"
#include "fs/fuse/workers.h"

#include "cache/admin.h"
#include "util/log.h"
#include "util/mounts.h"
#include "util/text.h"

#include <assert.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static_assert(sizeof(struct connection) == 272 + 4 + 4 * MAX_BACKING_IDS + 4 &&
                      offsetof(struct file_entry, handle) == 32 &&
                      sizeof(struct stream) == 56 + STREAM_PARTS * 8 + 60 * KIB,
              "the layout of the shared memory has changed");
static_assert(sizeof(struct connection) <= CONNECTION_SIZE &&
                      sizeof(struct file_entry) <= FILE_ENTRY_SIZE &&
                      sizeof(struct stream) <= STREAM_SIZE,
              "each must fit in an element of its array");

/* libfuse reports why a mount failed only through its log, on the calling thread. */
static _Thread_local char libfuse_message[256];

__attribute__((format(printf, 2, 0))) static void
capture_libfuse_log(enum fuse_log_level level, const char *format, va_list arguments)
{
	if (vsnprintf(libfuse_message, sizeof(libfuse_message), format, arguments) < 0)
		libfuse_message[0] = '\0';
	libfuse_message[strcspn(libfuse_message, "\n")] = '\0';
	log_debug("%s (level %d)", libfuse_message, (int)level);
}

static void op_init(void *context, struct fuse_conn_info *connection)
{
	const unsigned wanted = FUSE_CAP_ASYNC_READ | FUSE_CAP_ATOMIC_O_TRUNC | FUSE_CAP_ASYNC_DIO |
	                        FUSE_CAP_AUTO_INVAL_DATA;

	(void)context;
	connection->want = connection->capable & wanted;
	connection->max_background = 256;
	connection->congestion_threshold = 192;
	connection->time_gran = 1;
}

static int new_session(struct mount *mount)
{
	const struct mount_config *config = &mount->config;
	struct fuse_lowlevel_ops ops = {.init = op_init};
	struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
	char source[1024], *options = NULL;

	ops_add_names(&ops);
	ops_add_files(&ops);
	ops_add_dirs(&ops);
	text_format(source, sizeof(source), "fsname=%s", config->source);
	bool failed =
	        fuse_opt_add_opt(&options, "subtype=tierfs,default_permissions") ||
	        fuse_opt_add_opt_escaped(&options, source) ||
	        (!geteuid() && fuse_opt_add_opt(&options, "allow_other")) ||
	        (config->fuse_options[0] && fuse_opt_add_opt(&options, config->fuse_options)) ||
	        fuse_opt_add_arg(&arguments, "tierfs") || fuse_opt_add_arg(&arguments, "-o") ||
	        fuse_opt_add_arg(&arguments, options);

	if (!failed)
		mount->session = fuse_session_new(&arguments, &ops, sizeof(ops), mount);
	fuse_opt_free_args(&arguments);
	free(options);
	return mount->session ? 0 : -EINVAL;
}

/*
 * The kernel agrees to passthrough for anyone, and checks the privilege only when a backing file is
 * registered. So this registers one as a test.
 */
static int probe_passthrough(struct mount *mount)
{
	int id = 0, fd = memfd_create("tierfs-probe", MFD_CLOEXEC);
	int err = fd < 0 ? -errno : backing_open(&mount->backing, fd, &id);

	if (!err)
		backing_close(&mount->backing, id);
	if (fd >= 0)
		close(fd);
	return err;
}

static int choose_fast_paths(struct mount *mount, struct problem *problem)
{
	struct mount_status *status = &mount->status;
	struct kernel_features agreed = mount->connection->init.agreed;
	struct engine_status engine;
	const char *why = NULL;

	engine_status(mount->engine, &engine);
	if (mount->config.passthrough == PASSTHROUGH_OFF)
		why = "--passthrough is off";
	else if (mount->config.page_cache)
		why = "--page-cache turns it off";
	else if (!agreed.passthrough)
		why = "the kernel lacks it; it needs Linux 6.9 with CONFIG_FUSE_PASSTHROUGH";
	else if (probe_passthrough(mount))
		why = "it needs CAP_SYS_ADMIN outside any user namespace; run as root";
	else if (!engine.leases)
		why = "it needs file leases; set fs.leases-enable=1";
	status->passthrough = !why;
	status->page_cache = !agreed.direct_mmap;
	status->direct_writes = mount->config.direct_writes && !why && engine.memory_bounded;
	text_copy(status->passthrough_why, sizeof(status->passthrough_why), why ? why : "");
	mount->passthrough.direct_writes = status->direct_writes;
	/* The kernel refuses any other way of opening a file that has passthrough handles. */
	if (why && mount->connection->backing_ids.latest)
		return problem_set(problem, -EOPNOTSUPP, "the mount uses passthrough, but %s", why);
	if (why && mount->config.passthrough == PASSTHROUGH_ON)
		return problem_set(problem, -EOPNOTSUPP,
		                   "no passthrough: %s, or use --passthrough auto", why);
	if (mount->config.direct_writes && !status->direct_writes)
		return problem_set(problem, -EOPNOTSUPP, "--direct-writes needs %s%s; leave it out",
		                   why ? "passthrough: "
		                       : "tierfs's own tmpfs, so root and no --memory-dir",
		                   why ? why : "");
	return 0;
}

static int start_workers(struct mount *mount)
{
	const struct workers_config config = {mount->session, &mount->requests,
	                                      mount->config.on_end, mount->config.context};
	struct list waiting;

	list_init(&waiting);
	resume_requests(mount, &waiting);
	return workers_start(&config, &waiting, &mount->workers);
}

static int serve(struct mount *mount, struct problem *problem)
{
	const struct mount_config *config = &mount->config;
	const struct kernel_features wanted = {
	        .passthrough = config->passthrough != PASSTHROUGH_OFF,
	        .direct_mmap = !config->page_cache,
	};
	int err = kernel_handshake(mount->session, wanted, mount->status.max_io,
	                           &mount->connection->init);

	if (err)
		return problem_set(
		        problem, err,
		        "the kernel's FUSE is not usable: %s; it needs Linux 4.20 or later",
		        strerror(-err));
	if (mount->resumption.files && resume_handles(mount))
		return problem_set(problem, -ENOMEM, "out of memory");
	err = choose_fast_paths(mount, problem);
	if (err)
		return err;
	err = invalidator_start(mount, &mount->invalidator);
	if (!err)
		err = start_workers(mount);
	/*
	 * The mount is not tested with a request: a daemon killed while it waits for its own reply
	 * could never exit.
	 */
	return err ? problem_set(problem, err, "the mount does not answer: %s", strerror(-err)) : 0;
}

static void free_mount(struct mount *mount)
{
	handle_table_close(&mount->dirs);
	handle_table_close(&mount->files);
	requests_close(&mount->requests);
	shared_array_close(&mount->shared);
	free(mount->resumption.files);
	free(mount);
}

int mount_open(const struct descriptors *inherited, size_t max_io, struct mount **out)
{
	struct mount *mount = calloc(1, sizeof(*mount));
	int device = descriptors_find(inherited, "fuse");

	if (!mount)
		return -ENOMEM;
	mount->status.max_io = max_io ? max_io : kernel_max_io();
	int err = shared_array_open(&mount->shared, "tierfs-connection",
	                            descriptors_find(inherited, "connection"), CONNECTION_SIZE);

	if (!err)
		err = requests_open(&mount->requests, descriptors_find(inherited, "requests"),
		                    mount->status.max_io);
	if (!err)
		err = handle_table_open(&mount->files, "tierfs-files",
		                        descriptors_find(inherited, "files"), FILE_ENTRY_SIZE);
	if (!err)
		err = handle_table_open(&mount->dirs, "tierfs-dirs",
		                        descriptors_find(inherited, "dirs"), STREAM_SIZE);
	mount->device = err || device < 0 ? -1 : fcntl(device, F_DUPFD_CLOEXEC, 0);
	if (!err && device >= 0 && mount->device < 0)
		err = -errno;
	if (err) {
		free_mount(mount);
		return err;
	}
	mount->connection = shared_array_at(&mount->shared, 0);
	mount->backing = (struct backing){mount->device, &mount->connection->backing_ids};
	mount->passthrough =
	        (struct passthrough){backing_open, backing_close, &mount->backing, false};
	*out = mount;
	return 0;
}

void mount_keep(const struct mount *mount, struct descriptors *kept)
{
	descriptors_add(kept, "fuse", mount->device);
	descriptors_add(kept, "connection", mount->shared.fd);
	descriptors_add(kept, "requests", mount->requests.array.fd);
	descriptors_add(kept, "files", mount->files.array.fd);
	descriptors_add(kept, "dirs", mount->dirs.array.fd);
}

static uint64_t own_pid_namespace(void)
{
	struct stat namespace;

	return stat("/proc/self/ns/pid", &namespace) ? 0 : namespace.st_ino;
}

static int mount_afresh(struct mount *mount, struct problem *problem)
{
	const char *point = mount->config.mountpoint;
	struct mount_entry entry;

	if (fuse_session_mount(mount->session, point))
		return problem_set(problem, -EPERM,
		                   "cannot mount on %s (%s); use a folder of your own, install "
		                   "fuse3, and give a container CAP_SYS_ADMIN",
		                   point,
		                   libfuse_message[0] ? libfuse_message : "fusermount3 failed");
	mount->backing.device = mount->device = fuse_session_fd(mount->session);
	mount->connection->pid_namespace = own_pid_namespace();
	int err = mounts_find(point, &entry);

	if (err)
		return problem_set(problem, err, "cannot read the mount table: %s", strerror(-err));
	mount->config.device = entry.device;
	return 0;
}

/* libfuse takes this form of a mountpoint to mean a connection that is mounted already. */
static int attach(struct mount *mount, struct problem *problem)
{
	char path[32];

	text_format(path, sizeof(path), "/dev/fd/%d", mount->device);
	if (fuse_session_mount(mount->session, path))
		return problem_set(problem, -EBADF, "cannot take the mount up: %s",
		                   libfuse_message);
	return 0;
}

int mount_start(struct mount *mount, const struct mount_config *config, struct engine *engine,
                struct problem *problem)
{
	mount->config = *config;
	mount->engine = engine;
	fuse_set_log_func(capture_libfuse_log);
	int err = new_session(mount);

	if (err)
		return problem_set(problem, err,
		                   "the mount options are refused (%s); see -o in tierfs(1)",
		                   libfuse_message);
	err = mount->resumption.files ? attach(mount, problem) : mount_afresh(mount, problem);
	mount->sees_callers = mount->connection->pid_namespace == own_pid_namespace();
	return err ? err : serve(mount, problem);
}

dev_t mount_device(const struct mount *mount)
{
	return mount->config.device;
}

void mount_pause(struct mount *mount)
{
	workers_pause(mount->workers);
}

/* Once the connection has ended, its device number and its mountpoint may be another mount's. */
static bool is_still_mounted(const struct mount *mount)
{
	struct pollfd connection = {.fd = mount->device};
	struct mount_entry entry;

	return !mounts_find(mount->config.mountpoint, &entry) &&
	       entry.device == mount->config.device && !poll(&connection, 1, 0);
}

static void unmount(struct mount *mount)
{
	/* libfuse unmounts only what it has mounted in this process. */
	bool left_to_us = mount->resumption.files && is_still_mounted(mount);
	struct problem problem;

	fuse_session_unmount(mount->session);
	fuse_session_destroy(mount->session);
	if (left_to_us && mounts_unmount(mount->config.mountpoint, true, &problem))
		log_warn("%s", problem.text);
}

void mount_stop(struct mount *mount)
{
	mount->stopping = true;
	if (mount->engine)
		engine_await_releases(mount->engine);
	if (mount->invalidator)
		invalidator_stop(mount->invalidator);
	if (mount->workers)
		workers_stop(mount->workers);
	/* The kernel will send no RELEASE for the files that are still open. */
	if (mount->engine)
		engine_close_routed(mount->engine);
	if (mount->session)
		unmount(mount);
	free_mount(mount);
}

void mount_status(const struct mount *mount, struct mount_status *out)
{
	*out = mount->status;
	out->foreign_callers = mount->foreign_callers;
}

void mount_flush_invalidations(struct mount *mount)
{
	invalidator_flush(mount->invalidator);
}
