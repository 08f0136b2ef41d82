/* On a first start, only /etc/fstab can tell a bare mountpoint from an empty share. */
#include "backends/dir/private.h"
#include "util/mounts.h"
#include "util/text.h"

#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/*
 * Finds the deepest mountpoint of a table that `path` is under, other than the root, or else "".
 * False if the table cannot be read.
 */
static bool deepest_mountpoint(const char *table, const char *path, char out[PATH_MAX])
{
	FILE *stream = setmntent(table, "re");
	char line[2 * PATH_MAX], point[PATH_MAX] = "/";
	struct mntent entry;

	out[0] = '\0';
	if (!stream)
		return false;
	while (getmntent_r(stream, &entry, line, sizeof(line)))
		if (entry.mnt_dir[0] == '/' &&
		    remote_tidy_path(point + 1, sizeof(point) - 1, entry.mnt_dir) && point[1] &&
		    mounts_path_within(path, point) && strlen(point) > strlen(out))
			text_copy(out, PATH_MAX, point);
	endmntent(stream);
	return true;
}

int dir_check_fstab(const struct dir *dir, struct remote_call *call)
{
	char real[PATH_MAX], mounted[PATH_MAX], listed[PATH_MAX], real_listed[PATH_MAX];

	/* fstab may be out of date. A folder that tierfs has used is left to the engine's check. */
	text_format(real, sizeof(real), "%s/.tierfs", dir->root);
	if (!access(real, F_OK))
		return 0;
	if (!realpath(dir->root, real) ||
	    !deepest_mountpoint("/proc/thread-self/mounts", real, mounted))
		return 0;
	/* Either the URL or fstab may go through a symlink. */
	const char *const spellings[] = {real, dir->root};

	for (size_t i = 0; i < COUNT_OF(spellings); i++)
		if (deepest_mountpoint("/etc/fstab", spellings[i], listed) &&
		    realpath(listed, real_listed) && real_listed[1] &&
		    mounts_path_within(real, real_listed) &&
		    !mounts_path_within(mounted, real_listed))
			return problem_set(
			        &call->problem, -ENXIO,
			        "%s is on a share that /etc/fstab lists, but that is not "
			        "mounted; run: mount %s, or to use the bare folder: mkdir "
			        "%s/.tierfs",
			        dir->root, listed, dir->root);
	return 0;
}
