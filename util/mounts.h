/* The kernel's table of mounts. Nothing here sends a request to a FUSE daemon unless it says so. */
#pragma once

#include "util/problem.h"

#include <limits.h>
#include <sys/types.h>

#define MOUNTS_TIERFS "fuse.tierfs"

struct mount_entry {
	char point[PATH_MAX];
	char type[64];
	char source[64];   /* cut to fit */
	char options[256]; /* the filesystem's own, cut to fit */
	dev_t device;
};

/* Calls visit for each mount, oldest first, until it returns nonzero, which is passed on. */
MUST_CHECK int mounts_each(int (*visit)(void *context, const struct mount_entry *entry),
                           void *context);
/* Finds the mount that holds a resolved path. */
MUST_CHECK int mounts_find(const char *path, struct mount_entry *out);

/* Like realpath(), but also works on the root of a dead mount and on a path that does not exist. */
MUST_CHECK int mounts_resolve(const char *path, char out[PATH_MAX]);
/* Whether a resolved path is the resolved folder, or under it. */
bool mounts_path_within(const char *path, const char *folder);

/* Whether this user can open /dev/fuse. */
MUST_CHECK int mounts_check_device(struct problem *problem);

/*
 * Sends the mount's daemon a request. Returns 0, -ENOTCONN if dead, or -ETIMEDOUT if it hangs for
 * longer than its keeper would take to replace the server.
 */
MUST_CHECK int mounts_ping(const char *point);
/* Unmounts, through fusermount3 if unprivileged. -EBUSY if it is in use and `lazy` is false. */
MUST_CHECK int mounts_unmount(const char *point, bool lazy, struct problem *problem);
