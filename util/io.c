#include "util/io.h"

#include "util/clock.h"
#include "util/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

int io_write_at(int fd, const void *data, size_t length, uint64_t offset)
{
	for (size_t done = 0; done < length;) {
		ssize_t put = pwrite(fd, (const char *)data + done, length - done,
		                     (off_t)(offset + done));

		if (put < 0 && errno == EINTR)
			continue;
		if (put <= 0)
			return put ? -errno : -EIO;
		done += (size_t)put;
	}
	return 0;
}

int io_read_at(int fd, void *data, size_t length, uint64_t offset, size_t *got)
{
	for (*got = 0; *got < length;) {
		ssize_t part =
		        pread(fd, (char *)data + *got, length - *got, (off_t)(offset + *got));

		if (part < 0 && errno == EINTR)
			continue;
		if (part <= 0)
			return part ? -errno : 0;
		*got += (size_t)part;
	}
	return 0;
}

int io_read_text(int folder_fd, const char *path, char *out, size_t size)
{
	int fd = openat(folder_fd, path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
	size_t got = 0;
	int err = fd < 0 ? -errno : io_read_at(fd, out, size, 0, &got);

	if (fd >= 0)
		close(fd);
	if (!err && got == size)
		err = -EFBIG;
	out[err ? 0 : got] = '\0';
	return err;
}

int io_make_folders(const char *path, mode_t mode)
{
	char partial[PATH_MAX];

	if (!path[0])
		return -ENOENT;
	if (!text_copy(partial, sizeof(partial), path))
		return -ENAMETOOLONG;
	for (char *slash = strchr(partial + 1, '/'); slash && slash[1];
	     slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		if (mkdir(partial, 0755) && errno != EEXIST)
			return -errno;
		*slash = '/';
	}
	return mkdir(partial, mode) && errno != EEXIST ? -errno : 0;
}

int io_lock(int fd)
{
	const struct timespec pause = {.tv_nsec = 20 * MILLISECOND};

	for (int attempt = 0; flock(fd, LOCK_EX | LOCK_NB); attempt++) {
		if (errno != EWOULDBLOCK || attempt == 25)
			return -errno;
		nanosleep(&pause, NULL);
	}
	return 0;
}

int io_each_entry(int parent_fd, const char *folder,
                  int (*visit)(void *context, int folder_fd, const char *name), void *context)
{
	int fd = openat(parent_fd, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *stream = fd < 0 ? NULL : fdopendir(fd);
	int err = stream ? 0 : -errno;

	if (!stream) {
		if (fd >= 0)
			close(fd);
		return err;
	}
	while (!err) {
		errno = 0;
		const struct dirent *entry = readdir(stream);

		if (!entry) {
			err = -errno;
			break;
		}
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			err = visit(context, fd, entry->d_name);
	}
	closedir(stream);
	return err;
}

bool io_folder_is_read_only(int fd)
{
	struct statvfs filesystem;
	int flags = 0;

	return (!ioctl(fd, FS_IOC_GETFLAGS, &flags) && flags & FS_IMMUTABLE_FL) ||
	       (!fstatvfs(fd, &filesystem) && filesystem.f_flag & ST_RDONLY);
}
