#include "tools/tierctl/guard.h"

#include "tools/tierctl/screen.h"
#include "tools/tierctl/tierctl.h"
#include "util/io.h"
#include "util/message.h"
#include "util/mounts.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

/* The source of a cover in the table of mounts. The package's postrm knows it too. */
#define COVER "tierfs-guard"

struct guard_job {
	const char *path; /* as typed */
	char resolved[PATH_MAX];
	bool mounted; /* a tierfs is on the folder, so no cover can be put or taken under it */
	int fd;       /* of the bare folder */
	struct problem problem;
};

static bool is_immutable(int fd)
{
	int flags = 0;

	return ioctl(fd, FS_IOC_GETFLAGS, &flags) == 0 && flags & FS_IMMUTABLE_FL;
}

static int stop_at_first(void *context, int folder_fd, const char *name)
{
	(void)context, (void)folder_fd, (void)name;
	return -ENOTEMPTY;
}

bool guard_finds_files(int folder_fd)
{
	return io_each_entry(folder_fd, ".", stop_at_first, NULL) == -ENOTEMPTY;
}

static int refuse(struct guard_job *job, int err)
{
	if (err == -EPERM)
		return problem_set(&job->problem, err,
		                   "%s: this needs root, and in a container --privileged; "
		                   "tierctl(1) has a way for other users",
		                   job->path);
	return problem_set(&job->problem, err, "%s: %s", job->path, strerror(-err));
}

/*
 * Unmounts the tierfs in a mount namespace that only this process has. The mounts there are made
 * private first, or the unmount would propagate to the real one.
 */
static int look_under_mount(const char *point)
{
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
		return -errno;
	return umount2(point, MNT_DETACH | UMOUNT_NOFOLLOW) ? -errno : 0;
}

static int open_bare_folder(struct guard_job *job)
{
	struct mount_entry entry;
	int err = mounts_resolve(job->path, job->resolved);

	if (!err)
		err = mounts_find(job->resolved, &entry);
	if (err)
		return refuse(job, err);
	job->mounted = strcmp(entry.type, MOUNTS_TIERFS) == 0;
	if (job->mounted && strcmp(entry.point, job->resolved) != 0)
		return problem_set(&job->problem, -EINVAL, "%s is not the mountpoint; name %s",
		                   job->path, entry.point);
	err = job->mounted ? look_under_mount(job->resolved) : 0;
	if (err)
		return refuse(job, err);
	job->fd = open(job->resolved, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	return job->fd < 0 ? refuse(job, -errno) : 0;
}

static int set_immutable(int fd, bool immutable)
{
	int flags = 0;

	if (ioctl(fd, FS_IOC_GETFLAGS, &flags))
		return -errno;
	flags = immutable ? flags | FS_IMMUTABLE_FL : flags & ~FS_IMMUTABLE_FL;
	return ioctl(fd, FS_IOC_SETFLAGS, &flags) ? -errno : 0;
}

/* The cover has the folder's owner and mode, because a new tierfs gives those to its root. */
static int put_cover(struct guard_job *job)
{
	struct stat folder;
	char options[96];

	if (job->mounted)
		return problem_set(&job->problem, -EBUSY,
		                   "the filesystem under %s has no immutable flag; "
		                   "run this again while no tierfs is mounted there",
		                   job->path);
	if (fstat(job->fd, &folder))
		return refuse(job, -errno);
	text_format(options, sizeof(options), "size=4k,mode=%o,uid=%u,gid=%u",
	            folder.st_mode & ALLPERMS, folder.st_uid, folder.st_gid);
	if (mount(COVER, job->resolved, "tmpfs", MS_RDONLY | MS_NOSUID | MS_NODEV, options))
		return refuse(job, -errno);
	screen_warn(
	        "%s cannot be made immutable, so a read-only tmpfs covers it until the next boot",
	        job->path);
	return 0;
}

static int put_guard(struct guard_job *job)
{
	if (io_folder_is_read_only(job->fd))
		return 0;
	/* A slip such as `tierctl guard /etc` must not freeze a folder that is in use. */
	if (guard_finds_files(job->fd))
		return problem_set(
		        &job->problem, -ENOTEMPTY,
		        "the bare folder %s holds files; move them away%s, and run this again",
		        job->path, job->mounted ? " while it is unmounted" : "");

	int err = set_immutable(job->fd, true);

	if (err == -ENOTTY || err == -EOPNOTSUPP || err == -EINVAL || err == -ENOSYS)
		return put_cover(job);
	return err ? refuse(job, err) : 0;
}

static int remove_guard(struct guard_job *job)
{
	struct mount_entry entry;
	int err = mounts_find(job->resolved, &entry);

	if (err)
		return refuse(job, err);
	if (strcmp(entry.source, COVER) != 0)
		err = is_immutable(job->fd) ? set_immutable(job->fd, false) : 0;
	else if (job->mounted)
		return problem_set(
		        &job->problem, -EBUSY,
		        "the guard of %s is a mount under its tierfs; unmount that first",
		        job->path);
	else if (umount2(job->resolved, MNT_DETACH | UMOUNT_NOFOLLOW))
		err = -errno;
	return err ? refuse(job, err) : 0;
}

/* It takes one folder, because look_under_mount() leaves the process in another namespace. */
int command_guard(const struct arguments *arguments)
{
	struct guard_job job = {.path = arguments->operands[0], .fd = -1};
	int err = open_bare_folder(&job);

	if (!err)
		err = has_flag(arguments, FLAG_REMOVE) ? remove_guard(&job) : put_guard(&job);
	if (job.fd >= 0)
		close(job.fd);
	if (has_flag(arguments, FLAG_JSON) &&
	    !screen_json(json_pack("{so sb so*}", "path", message_text(job.path), "ok", !err,
	                           "error", err ? message_text(job.problem.text) : NULL)))
		return EXIT_FAILURE;
	return err ? screen_fail(EXIT_FAILURE, "%s", job.problem.text) : EXIT_SUCCESS;
}
