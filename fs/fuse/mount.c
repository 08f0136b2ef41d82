/* Mounting and unmounting, and finding out which fast paths the kernel allows. */
#include "fs/fuse/invalidator.h"
#include "fs/fuse/private.h"
#include "fs/fuse/workers.h"

#include "cache/admin.h"
#include "util/log.h"
#include "util/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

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
	connection->max_write = KERNEL_MAX_IO;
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
	int err = fd < 0 ? -errno : kernel_backing_open(mount->session, fd, &id);

	if (!err)
		kernel_backing_close(mount->session, id);
	if (fd >= 0)
		close(fd);
	return err;
}

static int choose_fast_paths(struct mount *mount, struct problem *problem)
{
	struct mount_status *status = &mount->status;
	struct engine_status engine;
	const char *why = NULL;

	engine_status(mount->engine, &engine);
	if (mount->config.passthrough == PASSTHROUGH_OFF)
		why = "--passthrough is off";
	else if (mount->config.page_cache)
		why = "--page-cache turns it off";
	else if (!mount->kernel.passthrough)
		why = "the kernel lacks it; it needs Linux 6.9 with CONFIG_FUSE_PASSTHROUGH";
	else if (probe_passthrough(mount))
		why = "it needs CAP_SYS_ADMIN outside any user namespace; run as root";
	else if (!engine.leases)
		why = "it needs file leases; set fs.leases-enable=1";
	status->passthrough = !why;
	status->page_cache = !mount->kernel.direct_mmap;
	status->direct_writes = mount->config.direct_writes && !why && engine.memory_bounded;
	text_copy(status->passthrough_why, sizeof(status->passthrough_why), why ? why : "");
	mount->passthrough = (struct passthrough){kernel_backing_open, kernel_backing_close,
	                                          mount->session, status->direct_writes};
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

static int serve(struct mount *mount, struct problem *problem)
{
	const struct mount_config *config = &mount->config;
	const struct kernel_features wanted = {
	        .passthrough = config->passthrough != PASSTHROUGH_OFF,
	        .direct_mmap = !config->page_cache,
	};
	int err = kernel_handshake(mount->session, wanted, &mount->kernel);

	if (err)
		return problem_set(
		        problem, err,
		        "the kernel's FUSE is not usable: %s; it needs Linux 4.20 or later",
		        strerror(-err));
	err = choose_fast_paths(mount, problem);
	if (err)
		return err;
	err = invalidator_start(mount->session, mount->engine, &mount->invalidator);
	if (!err)
		err = workers_start(mount->session, config->on_end, config->context,
		                    &mount->workers);
	/*
	 * The mount is not tested with a request: a daemon killed while it waits for its own reply
	 * could never exit.
	 */
	return err ? problem_set(problem, err, "the mount does not answer: %s", strerror(-err)) : 0;
}

int mount_start(const struct mount_config *config, struct engine *engine, struct mount **out,
                struct problem *problem)
{
	struct mount *mount = calloc(1, sizeof(*mount));

	if (!mount)
		return problem_set(problem, -ENOMEM, "out of memory");
	mount->config = *config;
	mount->engine = engine;
	pthread_mutex_init(&mount->open_dirs_lock, NULL);
	list_init(&mount->open_dirs);
	fuse_set_log_func(capture_libfuse_log);
	int err = new_session(mount);

	if (err)
		problem_set(problem, err, "the mount options are refused (%s); see -o in tierfs(1)",
		            libfuse_message);
	if (!err && fuse_session_mount(mount->session, config->mountpoint))
		err = problem_set(problem, -EPERM,
		                  "cannot mount on %s (%s); use a folder of your own, install "
		                  "fuse3, and give a container CAP_SYS_ADMIN",
		                  config->mountpoint,
		                  libfuse_message[0] ? libfuse_message : "fusermount3 failed");
	if (!err)
		err = serve(mount, problem);
	if (err)
		mount_stop(mount);
	else
		*out = mount;
	return err;
}

void mount_stop(struct mount *mount)
{
	mount->stopping = true;
	engine_await_releases(mount->engine);
	if (mount->invalidator)
		invalidator_stop(mount->invalidator);
	if (mount->workers)
		workers_stop(mount->workers);
	/* The kernel will send no RELEASE for the files that are still open. */
	engine_close_routed(mount->engine);
	if (mount->session) {
		fuse_session_unmount(mount->session);
		fuse_session_destroy(mount->session);
	}
	ops_close_dirs(mount);
	pthread_mutex_destroy(&mount->open_dirs_lock);
	free(mount);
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
