/* The small files that say which drive a folder is, and of which time. */
#include "backends/disk/private.h"

#include "util/io.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define IDENTITY_PREFIX "tierfs "
#define TEXT_SIZE 64

static int read_file(const char *folder, const char *name, char text[TEXT_SIZE])
{
	char path[PATH_MAX];

	if (!text_format(path, sizeof(path), "%s/%s", folder, name))
		return -ENAMETOOLONG;
	return io_read_text(AT_FDCWD, path, text, TEXT_SIZE);
}

static int replace_file(struct disk *disk, const char *name, const char *text)
{
	char draft[NAME_MAX];

	text_format(draft, sizeof(draft), "%s.tmp", name);
	int fd = openat(disk->folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	if (fd < 0)
		return -errno;
	int err = io_write_at(fd, text, strlen(text), 0);

	if (!err && (fsync(fd) || renameat(disk->folder, draft, disk->folder, name)))
		err = -errno;
	close(fd);
	return err ? err : disk_sync_path(disk, ".", fsync);
}

int disk_read_identity(const char *path, struct disk_identity *out)
{
	char text[TEXT_SIZE], *end;
	int err = read_file(path, DISK_IDENTITY_FILE, text);

	if (err || !text_starts_with(text, IDENTITY_PREFIX))
		return err ? err : -EUCLEAN;
	out->owner = strtoull(text + strlen(IDENTITY_PREFIX), &end, 16);
	out->drive = strtoull(end, &end, 16);
	return *end == '\n' ? 0 : -EUCLEAN;
}

int disk_write_identity(struct disk *disk, const struct disk_identity *identity)
{
	char text[TEXT_SIZE];

	if (unlinkat(disk->folder, DISK_GENERATION_FILE, 0) && errno != ENOENT)
		return -errno;
	text_format(text, sizeof(text), IDENTITY_PREFIX "%016" PRIx64 " %016" PRIx64 "\n",
	            identity->owner, identity->drive);
	return replace_file(disk, DISK_IDENTITY_FILE, text);
}

int disk_read_generation(const char *path, uint64_t *out)
{
	char text[TEXT_SIZE];
	int err = read_file(path, DISK_GENERATION_FILE, text);

	*out = err ? 0 : strtoull(text, NULL, 16);
	return err == -ENOENT ? 0 : err;
}

int disk_write_generation(struct disk *disk, uint64_t generation)
{
	char text[TEXT_SIZE];

	text_format(text, sizeof(text), "%016" PRIx64 "\n", generation);
	return replace_file(disk, DISK_GENERATION_FILE, text);
}
