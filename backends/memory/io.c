/* Reading, writing, allocating and freeing a file's data. */
#include "util/io.h"
#include "backends/memory/private.h"
#include "util/blocking.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* One retry is not enough, because whoever filled the tmpfs may fill it again at once. */
#define MAX_ATTEMPTS 8

/*
 * Returns whether to retry after ENOSPC. The engine's budget had room, so the tmpfs must be full of
 * what the budget does not count, which memory_trim() frees.
 */
static bool trim_for_retry(struct memory *memory, int err, int attempt)
{
	if (err != -ENOSPC || attempt == MAX_ATTEMPTS)
		return false;
	memory_trim(memory);
	return true;
}

/* An allocation that fails fills the tmpfs until the kernel undoes it, so it counts as full. */
static int allocate(struct memory *memory, int fd, uint64_t offset, uint64_t length)
{
	memory_note_if_short(memory, length);
	int err =
	        TEMP_FAILURE_RETRY(fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
	                ? -errno
	                : 0;

	memory->times_full += err == -ENOSPC;
	return err;
}

int memory_allocate(struct memory_file *file, uint64_t offset, uint64_t length)
{
	assert_may_block();
	int fd, attempt = 0, err = memory_acquire(file, &fd);

	if (err)
		return err;
	do
		err = allocate(file->memory, fd, offset, length);
	while (trim_for_retry(file->memory, err, ++attempt));
	memory_release(file);
	return quota_to_enospc(err);
}

int memory_read(struct memory_file *file, void *data, size_t length, uint64_t offset)
{
	assert_may_block();
	size_t got;
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	err = io_read_at(fd, data, length, offset, &got);
	memory_release(file);
	memset((char *)data + got, 0, length - got);
	return err;
}

int memory_write(struct memory_file *file, const void *data, size_t length, uint64_t offset)
{
	assert_may_block();
	int fd, attempt = 0, err = memory_acquire(file, &fd);

	if (err)
		return err;
	do
		err = io_write_at(fd, data, length, offset);
	while (trim_for_retry(file->memory, err, ++attempt));
	memory_release(file);
	return quota_to_enospc(err);
}

int memory_punch(struct memory_file *file, uint64_t offset, uint64_t length)
{
	assert_may_block();
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return file->lost ? 0 : err;
	memory_note_if_full(file->memory);
	if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
		err = -errno;
	memory_release(file);
	return err;
}

int memory_resize(struct memory_file *file, uint64_t size)
{
	assert_may_block();
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	memory_note_if_full(file->memory);
	if (ftruncate(fd, (off_t)size))
		err = -errno;
	memory_release(file);
	return err;
}

static int seek(struct memory_file *file, uint64_t offset, int whence, uint64_t *found)
{
	assert_may_block();
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	off_t at = lseek(fd, (off_t)offset, whence);

	err = at < 0 && errno != ENXIO ? -errno : 0;
	*found = at < 0 ? UINT64_MAX : (uint64_t)at;
	memory_release(file);
	return err;
}

int memory_size(struct memory_file *file, uint64_t *size)
{
	return seek(file, 0, SEEK_END, size);
}

int memory_allocated(struct memory_file *file, uint64_t *bytes)
{
	struct stat found;
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	err = fstat(fd, &found) ? -errno : 0;
	*bytes = err ? 0 : (uint64_t)found.st_blocks * 512;
	memory_release(file);
	return err;
}

int memory_next_data(struct memory_file *file, uint64_t offset, uint64_t *data)
{
	return seek(file, offset, SEEK_DATA, data);
}
