/*
 * How far the tier may be ahead of its catalog. The empty file `commit` has the mark of the latest
 * commit as its mtime, which takes no page. The file `withdrawn` has inode numbers, of 64 bits
 * each.
 */
#include "backends/memory/private.h"

#include "util/io.h"
#include "util/log.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MARK "commit"
#define WITHDRAWN "withdrawn"

void memory_set_mark(struct memory *memory, uint64_t mark)
{
	const struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {.tv_sec = (time_t)mark}};

	if (utimensat(memory->folder, MARK, times, 0) &&
	    (mknodat(memory->folder, MARK, S_IFREG | 0600, 0) ||
	     utimensat(memory->folder, MARK, times, 0)))
		log_debug("the memory tier does not know its latest commit: %s", strerror(errno));
}

uint64_t memory_mark(const struct memory *memory)
{
	struct stat file;

	/* A date with nanoseconds is that of the file's making, or of a copy of it. */
	return fstatat(memory->folder, MARK, &file, 0) || file.st_mtim.tv_nsec
	               ? 0
	               : (uint64_t)file.st_mtim.tv_sec;
}

int memory_withdraw(struct memory *memory, uint64_t ino)
{
	int fd = openat(memory->folder, WITHDRAWN, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);

	if (fd < 0)
		return -errno;
	int err = write(fd, &ino, sizeof(ino)) < 0 ? -errno : 0;

	close(fd);
	return err;
}

int memory_each_withdrawn(struct memory *memory, int (*visit)(void *context, uint64_t ino),
                          void *context)
{
	uint64_t inos[512];
	size_t got = sizeof(inos);
	int err = 0, fd = openat(memory->folder, WITHDRAWN, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	for (uint64_t at = 0; !err && got == sizeof(inos); at += got) {
		err = io_read_at(fd, inos, sizeof(inos), at, &got);
		for (size_t i = 0; !err && i < got / sizeof(*inos); i++)
			err = visit(context, inos[i]);
	}
	close(fd);
	return err;
}

int memory_forget_withdrawn(struct memory *memory)
{
	return memory_unlink(NULL, memory->folder, WITHDRAWN);
}
