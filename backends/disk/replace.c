/* Taking a blank folder for a drive, and leaving one blank again. */
#include "backends/disk/private.h"

#include "util/io.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

int disk_adopt_blank(const char *path, const struct disk_identity *identity)
{
	char marker[PATH_MAX];
	struct problem problem;
	struct disk *disk;
	bool has_data = false;

	if (!text_format(marker, sizeof(marker), "%s/" DISK_NEW_DRIVE, path) ||
	    access(marker, F_OK))
		return -ENOENT;
	int err = disk_open(path, "--extra-disk", -1, &disk, &problem);

	if (err)
		return err;
	err = disk_has_data(disk, &has_data);
	if (!err)
		err = has_data ? -EEXIST : disk_write_identity(disk, identity);
	if (!err && unlink(marker))
		err = -errno;
	disk_close(disk);
	return err;
}

/* NOLINTNEXTLINE(misc-no-recursion): data/ is two levels deep */
static int remove_entry(void *context, int folder, const char *name)
{
	if (!unlinkat(folder, name, 0) || errno == ENOENT)
		return 0;
	int err = errno == EISDIR ? io_each_entry(folder, name, remove_entry, context) : -errno;

	return err || !unlinkat(folder, name, AT_REMOVEDIR) ? err : -errno;
}

int disk_erase(const char *path, uint64_t drive)
{
	/* The identity goes last, so that what a crash leaves is still known to be this tier's. */
	static const char *const names[] = {"data",
	                                    "staging",
	                                    DISK_PROBE_FILE,
	                                    DISK_USER_FILE,
	                                    DISK_GENERATION_FILE,
	                                    DISK_IDENTITY_FILE};
	struct disk_identity identity;
	int err = disk_read_identity(path, &identity);

	if (err || identity.drive != drive)
		return err == -ENOENT ? 0 : err;
	int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	if (folder < 0)
		return -errno;
	for (size_t i = 0; !err && i < COUNT_OF(names); i++)
		err = remove_entry(NULL, folder, names[i]);
	if (!err && syncfs(folder))
		err = -errno;
	close(folder);
	return err;
}
