#include "util/mounts.h"

#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libmount.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <sys/wait.h>
#include <unistd.h>

/* A keeper replaces a server that has been silent for 10 s. */
#define PING_MILLISECONDS 15000

/* Returns false for a mount whose path or type does not fit. */
static bool describe(struct libmnt_fs *mount, struct mount_entry *out)
{
	const char *options = mnt_fs_get_fs_options(mount);
	const char *source = mnt_fs_get_source(mount);

	out->device = mnt_fs_get_devno(mount);
	text_copy(out->source, sizeof(out->source), source ? source : "");
	text_copy(out->options, sizeof(out->options), options ? options : "");
	return text_copy(out->point, sizeof(out->point), mnt_fs_get_target(mount)) &&
	       text_copy(out->type, sizeof(out->type), mnt_fs_get_fstype(mount));
}

int mounts_each(int (*visit)(void *context, const struct mount_entry *entry), void *context)
{
	struct libmnt_table *table = mnt_new_table();
	struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
	int err = table && iterator ? mnt_table_parse_file(table, "/proc/self/mountinfo") : -ENOMEM;
	struct libmnt_fs *mount;
	struct mount_entry entry;

	while (!err && mnt_table_next_fs(table, iterator, &mount) == 0)
		if (describe(mount, &entry))
			err = visit(context, &entry);
	mnt_free_iter(iterator);
	mnt_unref_table(table);
	return err;
}

bool mounts_path_within(const char *path, const char *folder)
{
	size_t length = strlen(folder);

	return text_starts_with(path, folder) &&
	       (length == 1 || !path[length] || path[length] == '/');
}

struct search {
	const char *path;
	struct mount_entry *found;
};

/* Of two mounts on one folder, the later one is on top. */
static int keep_deepest(void *context, const struct mount_entry *entry)
{
	struct search *search = context;

	if (mounts_path_within(search->path, entry->point) &&
	    strlen(entry->point) >= strlen(search->found->point))
		*search->found = *entry;
	return 0;
}

/* libmount's own search calls stat() on the path, which would block on a hung daemon. */
int mounts_find(const char *path, struct mount_entry *out)
{
	struct search search = {path, out};

	out->point[0] = '\0';

	int err = mounts_each(keep_deepest, &search);

	return err || out->point[0] ? err : -ENOENT;
}

/* Opening with O_PATH sends no request for a mount's root, so this works on a dead mount. */
static int resolve_existing(const char *path, char out[PATH_MAX])
{
	int fd = open(path, O_PATH | O_CLOEXEC);
	char link[32];

	if (fd < 0)
		return -errno;
	text_format(link, sizeof(link), "/proc/self/fd/%d", fd);

	ssize_t length = readlink(link, out, PATH_MAX - 1);

	close(fd);
	if (length < 0)
		return realpath(path, out) ? 0 : -errno;
	out[length] = '\0';
	return 0;
}

int mounts_resolve(const char *path, char out[PATH_MAX])
{
	char head[PATH_MAX];

	if (!path[0])
		return -ENOENT;
	if (!text_format(head, sizeof(head), "%s%s", path[0] == '/' ? "" : "./", path))
		return -ENAMETOOLONG;

	char whole[PATH_MAX];
	const char *tail = "";
	int err;

	text_copy(whole, sizeof(whole), head);
	while ((err = resolve_existing(head[0] ? head : "/", out)) == -ENOENT) {
		char *slash = strrchr(head, '/');

		if (!slash)
			break;
		*slash = '\0';
		tail = whole + (slash - head);
	}
	if (err)
		return err;

	size_t length = tail[0] && !out[1] ? 0 : strlen(out);

	return text_copy(out + length, PATH_MAX - length, tail) ? 0 : -ENAMETOOLONG;
}

int mounts_check_device(struct problem *problem)
{
	int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);

	if (fd < 0)
		return problem_set(problem, -errno,
		                   "cannot open /dev/fuse: %s; "
		                   "%s, or start the container with --device /dev/fuse",
		                   strerror(errno),
		                   errno == EACCES ? "give it mode 0666" : "run modprobe fuse");
	close(fd);
	return 0;
}

static int wait_for_child(pid_t child)
{
	int status;

	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		return -errno;
	return WIFEXITED(status) ? WEXITSTATUS(status) : -EINTR;
}

/* The kernel never caches statfs(). A child calls it, because it blocks on a hung daemon. */
int mounts_ping(const char *point)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		return -errno;

	pid_t child = fork();
	int err = child < 0 ? -errno : 0;

	if (child == 0) {
		struct statfs facts;

		close(STDOUT_FILENO);
		close(STDERR_FILENO);
		_exit(statfs(point, &facts) && (errno == ENOTCONN || errno == ECONNABORTED));
	}
	close(ends[1]);

	struct pollfd done = {.fd = ends[0]};

	if (!err && TEMP_FAILURE_RETRY(poll(&done, 1, PING_MILLISECONDS)) <= 0) {
		kill(child, SIGKILL);
		err = -ETIMEDOUT;
	}
	close(ends[0]);
	if (!err)
		err = wait_for_child(child);
	return err > 0 ? -ENOTCONN : err;
}

static int spawn_fusermount(const char *point, bool lazy, int error_fd, pid_t *child)
{
	const char *words[] = {"fusermount3", lazy ? "-uz" : "-u", "--", point, NULL};
	const char *no_locale[] = {"LC_ALL=C", NULL};
	posix_spawn_file_actions_t actions;
	int err = posix_spawn_file_actions_init(&actions);

	if (err)
		return -err;
	err = posix_spawn_file_actions_adddup2(&actions, error_fd, STDERR_FILENO);
	if (!err)
		err = posix_spawnp(child, words[0], &actions, NULL, (char **)words,
		                   (char **)no_locale);
	posix_spawn_file_actions_destroy(&actions);
	return -err;
}

static int run_fusermount(const char *point, bool lazy, struct problem *problem)
{
	char said[PATH_MAX + 256] = "";
	pid_t child = 0;
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		return problem_set(problem, -errno, "cannot make a pipe: %s", strerror(errno));

	int err = spawn_fusermount(point, lazy, ends[1], &child);
	int status = err ? 0 : wait_for_child(child);

	close(ends[1]);
	if (status && read(ends[0], said, sizeof(said) - 1) > 0 && text_ends_with(said, "\n"))
		said[strlen(said) - 1] = '\0';
	close(ends[0]);
	if (err)
		return problem_set(problem, err,
		                   "cannot run fusermount3: %s; install fuse3, or unmount as root",
		                   strerror(-err));
	if (status && text_ends_with(said, "resource busy"))
		return problem_set(problem, -EBUSY, "%s is in use", point);
	if (status)
		return problem_set(
		        problem, -EPERM,
		        "cannot unmount %s (%s); only root or the user who mounted it can", point,
		        said);
	return 0;
}

int mounts_unmount(const char *point, bool lazy, struct problem *problem)
{
	if (umount2(point, UMOUNT_NOFOLLOW | (lazy ? MNT_DETACH : 0)) == 0)
		return 0;
	if (errno == EPERM)
		return run_fusermount(point, lazy, problem);
	if (errno == EBUSY)
		return problem_set(problem, -EBUSY, "%s is in use", point);
	return problem_set(problem, -errno, "cannot unmount %s: %s", point, strerror(errno));
}
