/*
 * The FUSE mount. It takes requests from the kernel, passes each to the engine, and replies.
 *
 * This is the only header of the folder that other folders include. Inside it, mount.c mounts and
 * unmounts, workers.c reads requests, ops_*.c carry them out with the help of call.c, and
 * invalidator.c keeps the kernel's caches fresh.
 *
 * The mount outlives this process. All that the kernel has been told, or has asked and not been
 * answered, is in shared memory: requests.c, handles.c and backing.c keep it there, and resume.c
 * takes it up in the next server.
 */
#pragma once

#include "cache/resume.h"
#include "util/descriptors.h"
#include "util/locate.h"

struct mount;

enum passthrough_mode { PASSTHROUGH_AUTO, PASSTHROUGH_ON, PASSTHROUGH_OFF };

/* The kernel's requests, and then the steps of libtierfs, which fs/service/ reports. */
/* clang-format off */
#define MOUNT_OPS(X) \
	X(lookup) X(getattr) X(setattr) X(create) X(open) X(read) X(write) X(flush) \
	X(fsync) X(mkdir) X(unlink) X(rename) X(readdir) X(other) \
	X(lib_exists) X(lib_get) X(lib_read) X(lib_put) X(lib_write) X(lib_remove) X(lib_other)
/* clang-format on */

enum mount_op {
#define X(name) MOUNT_OP_##name,
	MOUNT_OPS(X)
#undef X
	        MOUNT_OP_COUNT
};

/* A request that has been answered. */
struct mount_event {
	enum mount_op op;
	int result; /* 0 or -errno */
	int64_t duration;
	uint64_t ino;     /* the file, or the directory that holds `name` */
	const char *name; /* optional */
	uint64_t offset, length;
	enum tier served_by; /* of an open for reading, or a get */
	uid_t uid;
	uint32_t thread;
};

struct mount_config {
	const char *mountpoint;   /* absolute */
	dev_t device;             /* of a mount that an earlier server made */
	const char *source;       /* as the mount table shows it */
	const char *fuse_options; /* empty, or with commas: ro, nosuid, allow_other and the like */
	enum passthrough_mode passthrough;
	bool direct_writes, page_cache;
	struct location location; /* what the locate xattr reports; its path is not used */
	/* Called after each reply, from many threads at once, with no lock held. */
	void (*on_request)(void *context, const struct mount_event *event);
	/* Called on any thread when requests end, with 0 after umount. It must not block. */
	void (*on_end)(void *context, int err);
	void *context;
};

struct mount_status {
	bool passthrough, direct_writes;
	char passthrough_why[160]; /* why passthrough is off, and how to turn it on */
	bool page_cache;           /* reads go through the kernel's page cache */
	size_t max_io;             /* the most bytes in one read or write from the kernel */
	bool foreign_callers;      /* a file was opened from outside our PID namespace */
};

/* How the last server of a mount ended. */
enum server_end { SERVER_RETIRED, SERVER_DIED, SERVER_HUNG };

/* A start calls these in this order. The second is only for a server that has a predecessor. */

/*
 * Takes up what mount_keep() listed in the last server, whose status had this `max_io`. The first
 * has an empty set, and 0.
 */
MUST_CHECK int mount_open(const struct descriptors *inherited, size_t max_io, struct mount **out);
/* Lists the open files for engine_start(), in a struct that lasts as long as the mount. */
MUST_CHECK int mount_prepare_resumption(struct mount *mount, const struct shared_log *journal,
                                        enum server_end end, struct resumption **out);
/* Mounts, unless an earlier server has, and returns once the mount answers. */
MUST_CHECK int mount_start(struct mount *mount, const struct mount_config *config,
                           struct engine *engine, struct problem *problem);
/* Adds the descriptors that the next server needs. They stay the mount's own. */
void mount_keep(const struct mount *mount, struct descriptors *kept);
/* The number that the mount table shows for it. */
dev_t mount_device(const struct mount *mount);

/* Takes no more requests, so that the process can end with few in hand. Nothing undoes it. */
void mount_pause(struct mount *mount);
/* Unmounts, even if busy, and returns once no request is in the engine. Frees the mount. */
void mount_stop(struct mount *mount);

void mount_status(const struct mount *mount, struct mount_status *out);
/*
 * Makes the kernel drop the cached attributes that changes made outside the mount have outdated,
 * and returns when it has.
 */
void mount_flush_invalidations(struct mount *mount);
