/* Where a mount goes and where it keeps its state, checked before anything is touched. */
#pragma once

#include "fs/options/options.h"

#include <limits.h>
#include <sys/stat.h>

struct paths {
	char mountpoint[PATH_MAX], disk_dir[PATH_MAX]; /* resolved */
	struct stat root;                              /* of the folder under the mount */
	bool has_predecessor; /* a daemon that served this mountpoint has not ended yet */
};

/* Also clears a dead tierfs mount from the mountpoint. Call it before any thread starts. */
MUST_CHECK int paths_prepare(const struct options *options, struct paths *out,
                             struct problem *problem);
