/* The FUSE operations: each turns a request into one call of the engine, and decides nothing. */
#pragma once

#include "fs/fuse/kernel.h"
#include "fs/fuse/mount.h"
#include "util/list.h"

#include <stdatomic.h>

struct mount {
	struct mount_config config;
	struct mount_status status;
	struct engine *engine;
	struct fuse_session *session;
	struct workers *workers;
	struct invalidator *invalidator;
	struct kernel_features kernel;
	struct passthrough passthrough;
	atomic_bool stopping;
	atomic_bool foreign_callers; /* see struct mount_status */
	/* Handles pass between workers through the kernel. This gives that order to C as well. */
	atomic_uint handovers;

	pthread_mutex_t lock; /* guards open_dirs */
	struct list open_dirs;
};

/* One request, from its arrival to its reply. */
struct call {
	fuse_req_t request;
	struct mount *mount;
	struct engine *engine;
	struct caller caller;
	struct mount_event event;
	int64_t began;
	/* These follow the caller's signals. Any thread that works for the request may set them. */
	_Atomic int64_t checked_at, interrupted_at;
	atomic_bool killed;
};

void call_begin(struct call *call, fuse_req_t request, enum mount_op op, uint64_t ino,
                const char *name);
/* Before a reply after which another worker may use what this one has written. */
void call_hand_over(struct call *call);
/* After a reply, with what sending it returned. */
void call_replied(struct call *call, int sent);
/* Replies with the bare result. */
void call_end(struct call *call, int err);
struct fuse_entry_param entry_of(const struct attributes *attributes);

void ops_add_names(struct fuse_lowlevel_ops *ops);
void ops_add_files(struct fuse_lowlevel_ops *ops);
void ops_add_dirs(struct fuse_lowlevel_ops *ops);
/* Frees what the kernel never released. */
void ops_close_dirs(struct mount *mount);
