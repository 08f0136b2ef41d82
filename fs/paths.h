/* Resolves and checks the mountpoint and the disk folder, before anything is written to them. */
#pragma once

#include "fs/options/options.h"

#include <limits.h>
#include <sys/stat.h>

struct paths {
	char mountpoint[PATH_MAX], disk_dir[PATH_MAX]; /* absolute, without symlinks */
	struct stat root;                              /* of the folder that the mount covers */
	bool has_predecessor; /* the previous daemon of this mountpoint is still running */
};

/* Also unmounts a dead tierfs from the mountpoint. Call it before any thread starts. */
MUST_CHECK int paths_prepare(const struct options *options, struct paths *out,
                             struct problem *problem);
