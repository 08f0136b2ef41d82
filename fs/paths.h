/* Resolves and checks the mountpoint and the disk folder, before anything is written to them. */
#pragma once

#include "fs/options/options.h"

#include <limits.h>
#include <sys/stat.h>

struct paths {
	char mountpoint[PATH_MAX], disk_dir[PATH_MAX]; /* absolute, without symlinks */
	struct stat root;                              /* of the folder that the mount covers */
	int covered;          /* that folder, locked; -1 if it could not be opened */
	bool has_predecessor; /* the previous daemon of this mountpoint is still running */
};

/* Fills in the two paths, and checks that the options name nothing inside the mount. */
MUST_CHECK int paths_resolve(const struct options *options, struct paths *out,
                             struct problem *problem);
/* For the first server: also fills in the rest, and unmounts a dead tierfs. It may fork. */
MUST_CHECK int paths_prepare(const struct options *options, struct paths *out,
                             struct problem *problem);
