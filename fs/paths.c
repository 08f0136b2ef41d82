#include "fs/paths.h"

#include "backends/remote/remote.h"
#include "util/log.h"
#include "util/mounts.h"
#include "util/state.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

static bool holds_tierfs(const char *mountpoint)
{
	struct mount_entry entry;

	return mounts_find(mountpoint, &entry) == 0 && strcmp(entry.point, mountpoint) == 0 &&
	       strcmp(entry.type, MOUNTS_TIERFS) == 0;
}

static int clear_dead_mounts(const char *mountpoint, struct problem *problem)
{
	while (holds_tierfs(mountpoint)) {
		int err = mounts_ping(mountpoint);

		if (err == -ETIMEDOUT)
			return problem_set(problem, -EBUSY,
			                   "%s has a tierfs that does not answer; "
			                   "kill that daemon, and run this again",
			                   mountpoint);
		if (err != -ENOTCONN)
			return problem_set(problem, -EBUSY,
			                   "%s is already a tierfs mount; tierctl unmount ends it, "
			                   "and tierctl restart changes it",
			                   mountpoint);
		err = mounts_unmount(mountpoint, true, problem);
		if (err)
			return err;
		log_info("cleared the dead mount that a killed daemon left on %s", mountpoint);
	}
	return 0;
}

static int refuse_mountpoint(const char *path, int err, struct problem *problem)
{
	const char *fix = err == -ENOENT     ? "create it with mkdir -p"
	                  : err == -ENOTCONN ? "clear that dead mount with umount -l"
	                  : err == -EACCES   ? "choose a folder that you own, or run as root"
	                                     : "choose a folder";

	return problem_set(problem, err, "cannot mount on %s: %s; %s", path, strerror(-err), fix);
}

/*
 * Takes a shared lock on the folder under the mount, which lasts until the last server exits, and
 * returns whether another daemon holds one. The lock is only a hint: it tells a previous daemon
 * that is still draining from a daemon that serves another mountpoint.
 */
static bool lock_mountpoint(const char *mountpoint, int *fd)
{
	*fd = open(mountpoint, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (*fd < 0)
		return false;

	bool held = flock(*fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;

	if (flock(*fd, LOCK_SH | LOCK_NB))
		log_debug("cannot lock %s: %s", mountpoint, strerror(errno));
	return held;
}

static int prepare_mountpoint(const char *typed, struct paths *out, struct problem *problem)
{
	int err = clear_dead_mounts(out->mountpoint, problem);

	if (err)
		return err;
	if (stat(out->mountpoint, &out->root))
		return refuse_mountpoint(typed, -errno, problem);
	if (!S_ISDIR(out->root.st_mode))
		return refuse_mountpoint(typed, -ENOTDIR, problem);
	if (geteuid() != 0 && access(out->mountpoint, W_OK)) /* fusermount3 requires it */
		return refuse_mountpoint(typed, -errno, problem);
	out->has_predecessor = lock_mountpoint(out->mountpoint, &out->covered);
	return 0;
}

/*
 * /mnt/kv gives mnt-kv-HASH. The rule must never change, as a mount finds its files by this name.
 */
static bool default_disk_dir(const char *mountpoint, char out[PATH_MAX])
{
	char state[PATH_MAX], readable[64];

	text_copy(readable, sizeof(readable), mountpoint + 1);
	for (char *at = readable; *at; at++)
		if (!isalnum((unsigned char)*at))
			*at = '-';
	return state_folder(state) &&
	       text_format(out, PATH_MAX, "%s/%s-%012llx", state, readable,
	                   (unsigned long long)XXH64(mountpoint, strlen(mountpoint), 0) >> 16);
}

/* Refuses a path inside the mount, because a daemon that used its own mount would deadlock. */
static int check_outside(const char *option, const char *path, const char *mountpoint,
                         struct problem *problem)
{
	char resolved[PATH_MAX];

	if (!path || mounts_resolve(path, resolved) || !mounts_path_within(resolved, mountpoint))
		return 0;
	return problem_set(problem, -EINVAL,
	                   "%s would be hidden by the mount on %s; give %s a place outside it",
	                   path, mountpoint, option);
}

static int check_overlaps(const struct options *options, const struct paths *paths,
                          struct problem *problem)
{
	const char *remote = options->remote ? remote_folder(options->remote) : NULL;
	const struct {
		const char *option, *path;
	} used[] = {
	        {"--disk-dir", paths->disk_dir},       {"--memory-dir", options->memory_dir},
	        {"--socket", options->socket},         {"--log-file", options->log_file},
	        {"--access-log", options->access_log}, {"--remote", remote},
	};
	char resolved[PATH_MAX];
	int err = 0;

	for (size_t i = 0; !err && i < COUNT_OF(used); i++)
		err = check_outside(used[i].option, used[i].path, paths->mountpoint, problem);
	if (err || !remote || mounts_resolve(remote, resolved))
		return err;
	if (mounts_path_within(paths->mountpoint, resolved) ||
	    mounts_path_within(paths->disk_dir, resolved))
		return problem_set(problem, -EINVAL,
		                   "%s holds the mountpoint or --disk-dir; "
		                   "give --remote a folder of its own",
		                   remote);
	return 0;
}

static bool is_same_folder(const char *a, const char *b)
{
	struct stat first, second;

	return !strcmp(a, b) || (!stat(a, &first) && !stat(b, &second) &&
	                         first.st_dev == second.st_dev && first.st_ino == second.st_ino);
}

/* `resolved` is where the drive's `dir` leads. A path that cannot be resolved overlaps nothing. */
static int check_apart(const char *dir, const char *resolved, const char *option, const char *other,
                       struct problem *problem)
{
	char there[PATH_MAX];

	if (!other || mounts_resolve(other, there))
		return 0;
	if (is_same_folder(resolved, there))
		return problem_set(problem, -EINVAL,
		                   "--extra-disk %s is the same folder as %s %s; remove one", dir,
		                   option, other);
	if (mounts_path_within(resolved, there) || mounts_path_within(there, resolved))
		return problem_set(problem, -EINVAL,
		                   "--extra-disk %s and %s %s lie one inside the other; "
		                   "give each a folder of its own",
		                   dir, option, other);
	return 0;
}

/* A drive whose path cannot be resolved may have failed, which is for the engine to say. */
static int check_extra_disk(const struct options *options, const struct paths *paths, size_t index,
                            struct problem *problem)
{
	const char *dir = options->extra_disks[index].dir;
	char resolved[PATH_MAX];
	int err = check_outside("--extra-disk", dir, paths->mountpoint, problem);

	if (err || mounts_resolve(dir, resolved))
		return err;
	err = check_apart(dir, resolved, "--disk-dir", paths->disk_dir, problem);
	if (!err && options->remote)
		err = check_apart(dir, resolved, "--remote", remote_folder(options->remote),
		                  problem);
	for (size_t i = 0; !err && i < index; i++)
		err = check_apart(dir, resolved, "--extra-disk", options->extra_disks[i].dir,
		                  problem);
	return err;
}

static int choose_disk_dir(const char *given, struct paths *out, struct problem *problem)
{
	char chosen[PATH_MAX];

	if (!given && !default_disk_dir(out->mountpoint, chosen))
		return problem_set(problem, -ENOENT,
		                   "this user has no home for the disk tier; give --disk-dir");

	const char *path = given ? given : chosen;
	int err = mounts_resolve(path, out->disk_dir);

	if (err)
		return problem_set(problem, err, "cannot use %s: %s; choose another --disk-dir",
		                   path, strerror(-err));
	return 0;
}

int paths_resolve(const struct options *options, struct paths *out, struct problem *problem)
{
	int err = mounts_resolve(options->mountpoint, out->mountpoint);

	if (err)
		return refuse_mountpoint(options->mountpoint, err, problem);
	err = choose_disk_dir(options->disk_dir, out, problem);
	for (size_t i = 0; !err && i < options->extra_disk_count; i++)
		err = check_extra_disk(options, out, i, problem);
	return err ? err : check_overlaps(options, out, problem);
}

int paths_prepare(const struct options *options, struct paths *out, struct problem *problem)
{
	int err = paths_resolve(options, out, problem);

	if (!err)
		err = prepare_mountpoint(options->mountpoint, out, problem);
	return err ? err : mounts_check_device(problem);
}
