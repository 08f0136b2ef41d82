/* What the FUSE operations share. Each turns a request into an engine call, and decides nothing. */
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
	/*
	 * A handle passes from one worker to another through the kernel. That orders their
	 * accesses, but C's memory model cannot see it. A release in call_hand_over() and an
	 * acquire in call_begin() on this counter state the same order.
	 */
	atomic_uint handovers;

	pthread_mutex_t open_dirs_lock;
	struct list open_dirs; /* the directory streams that the kernel has not released */
};

/* One request, from its arrival to its reply. */
struct call {
	fuse_req_t request;
	struct mount *mount;
	struct engine *engine;
	struct caller caller;
	struct mount_event event;
	int64_t began;
	/* These track the caller's signals. Any thread that works for the request may set them. */
	_Atomic int64_t checked_at, interrupted_at;
	atomic_bool killed;
};

void call_begin(struct call *call, fuse_req_t request, enum mount_op op, uint64_t ino,
                const char *name);
/* Call it before a reply that lets another worker use memory which this one has written. */
void call_hand_over(struct call *call);
/* Call it after a reply. `sent` is what the fuse_reply_*() function returned. */
void call_replied(struct call *call, int sent);
/* Replies with only a status, 0 or -errno, and calls call_replied(). */
void call_end(struct call *call, int err);
struct fuse_entry_param entry_of(const struct attributes *attributes);

void ops_add_names(struct fuse_lowlevel_ops *ops);
void ops_add_files(struct fuse_lowlevel_ops *ops);
void ops_add_dirs(struct fuse_lowlevel_ops *ops);
/* Frees the directory streams that the kernel never released. */
void ops_close_dirs(struct mount *mount);
