/*
 * The control socket, for tierctl and libtierfs: a thread a connection.
 *
 *   control_open()   the sockets exist, and refuse clients
 *   control_listen() clients can connect, and wait; so the mount may appear
 *   control_start()  they are served
 *   control_stop()   they are cut off; none is in the engine any more
 *   control_close()  those who follow the stop learn how it went
 */
#pragma once

#include "fs/metrics/metrics.h"

#define CONTROL_CONNECTIONS 1024
/* For users other than root and the one who mounted, who therefore cannot be crowded out. */
#define CONTROL_CONNECTIONS_PER_USER 256
#define CONTROL_CONNECTIONS_OF_OTHERS 768

struct control;

/* The parts that clients act on. They must stay valid until control_stop() returns. */
struct control_targets {
	const struct options *options;
	struct remote *remote; /* optional */
	struct engine *engine;
	struct mount *mount;
	const struct metrics *metrics;
};

/* `path` is optional: --socket. Changes the umask for a moment, so call it early. */
MUST_CHECK int control_open(const char *path, struct control **out, struct problem *problem);
/* Call it once the engine holds the disk folder, where the ticket of --socket is kept. */
MUST_CHECK int control_listen(struct control *control, const char *mountpoint, const char *disk_dir,
                              struct problem *problem);
const struct location *control_location(const struct control *control);

MUST_CHECK int control_start(struct control *control, const struct control_targets *targets,
                             struct problem *problem);
/* Returns the latest drain deadline of any `tierctl unmount` that is still connected, or 0. */
int64_t control_stop(struct control *control);
void control_close(struct control *control, int err, const struct problem *problem);
