/*
 * The Unix socket through which tierctl and libtierfs reach the daemon. Each connection gets a
 * thread, which runs commands.c for tierctl or fs/service/ for libtierfs. This is the only header
 * of the folder that the daemon includes. Call its functions in this order:
 *
 *    control_open()    the sockets exist, but refuse clients
 *    control_listen()  clients can connect and will wait, so the mount may now appear
 *    control_start()   clients are served
 *    control_stop()    clients are disconnected, and none is inside the engine any more
 *    control_close()   each waiting `tierctl unmount` is told how the stop went
 */
#pragma once

#include "fs/keeper/link.h"
#include "fs/metrics/metrics.h"

#define CONTROL_MAX_CONNECTIONS 1024
/* These two limit users other than root and the mount's owner, who can thus always connect. */
#define CONTROL_MAX_PER_USER 512
#define CONTROL_MAX_UNPRIVILEGED 768

struct control;

/* The parts that clients act on. They must stay valid until control_stop() returns. */
struct control_targets {
	const struct options *options;
	struct remote *remote;     /* optional */
	const struct fleet *fleet; /* optional */
	struct engine *engine;
	struct mount *mount;
	const struct metrics *metrics;
	struct link *keeper;
};

/*
 * `path` is --socket, or NULL. With `last`, the sockets are those of the last server instead. It
 * changes the umask briefly, so call it before any thread makes files.
 */
MUST_CHECK int control_open(const char *path, const struct location *last,
                            struct descriptors *inherited, struct control **out,
                            struct problem *problem);
/* Adds the descriptors that the next server needs. They stay this one's own. */
void control_keep(const struct control *control, struct descriptors *kept);
/* Call it once the engine has locked the disk folder, where the ticket of --socket is saved. */
MUST_CHECK int control_listen(struct control *control, const char *mountpoint, const char *disk_dir,
                              struct problem *problem);
const struct location *control_location(const struct control *control);

MUST_CHECK int control_start(struct control *control, const struct control_targets *targets,
                             struct problem *problem);
/* Returns the latest drain deadline of any `tierctl unmount` that is still connected, or 0. */
int64_t control_stop(struct control *control);
void control_close(struct control *control, int err, const struct problem *problem);
