#include "backends/disk/probe.h"

#include "util/blocking.h"
#include "util/io.h"

#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <unistd.h>

static int unless_scarcity(int err)
{
	return err == -ENOSPC || err == -EDQUOT || err == -EFBIG || err == -EMFILE ||
	                       err == -ENFILE || err == -ENOMEM
	               ? 0
	               : err;
}

static int open_probe(const struct disk *disk, int flags)
{
	return openat(disk_lock(disk), DISK_PROBE_FILE,
	              flags | O_CLOEXEC | (disk_facts(disk)->direct_io ? O_DIRECT : 0), 0600);
}

int disk_probe_read(const struct disk *disk)
{
	alignas(DISK_BLOCK) char block[DISK_BLOCK];

	assert_may_block();
	int fd = open_probe(disk, O_RDONLY);

	/* The first write makes the file. */
	if (fd < 0)
		return errno == ENOENT ? 0 : unless_scarcity(-errno);
	int err = pread(fd, block, sizeof(block), 0) < 0 ? -errno : 0;

	close(fd);
	return unless_scarcity(err);
}

int disk_probe_write(const struct disk *disk)
{
	static alignas(DISK_BLOCK) const char zeros[DISK_BLOCK];

	assert_may_block();
	int fd = open_probe(disk, O_WRONLY | O_CREAT);

	if (fd < 0)
		return unless_scarcity(-errno);
	int err = io_write_at(fd, zeros, sizeof(zeros), 0);

	/* A direct write reaches the drive without a sync, which would wait for other files. */
	if (!err && !disk_facts(disk)->direct_io && fdatasync(fd))
		err = -errno;
	close(fd);
	return unless_scarcity(err);
}
