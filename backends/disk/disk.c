/* A drive's folder: claiming it, setting it aside, listing it, and its room. */
#include "backends/disk/private.h"

#include "util/clock.h"
#include "util/io.h"
#include "util/log.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#define SET_ASIDE "damaged-"
#define BALLAST "ballast"
#define BALLAST_SIZE (4 * MIB)
#define ZFS_MAGIC 0x2fc12fc1

static bool is_network_filesystem(int folder)
{
	static const uint32_t kinds[] = {
	        0x6969,     /* NFS */
	        0xff534d42, /* CIFS */
	        0xfe534d42, /* SMB2 */
	        0x0bd00bd0, /* Lustre */
	        0x00c36400, /* Ceph */
	        0x47504653, /* GPFS */
	        0x19830326, /* BeeGFS */
	};
	struct statfs filesystem;

	if (fstatfs(folder, &filesystem))
		return false;
	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		if ((uint32_t)filesystem.f_type == kinds[i])
			return true;
	return false;
}

static int unusable(const struct disk *disk, int err, struct problem *problem)
{
	if (err == -EWOULDBLOCK)
		return problem_set(problem, -EBUSY,
		                   "the disk folder %s is in use by another tierfs; "
		                   "stop that one, or choose another %s",
		                   disk->path, disk->option);
	return problem_set(problem, err,
	                   "cannot use the disk folder %s: %s; choose another with %s", disk->path,
	                   strerror(-err), disk->option);
}

static int claim_folder(struct disk *disk, int lock, struct problem *problem)
{
	int err = io_make_folders(disk->path, 0700);

	if (err)
		return unusable(disk, err, problem);
	disk->folder = lock < 0 ? open(disk->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
	                        : fcntl(lock, F_DUPFD_CLOEXEC, 0);
	if (disk->folder < 0 || faccessat(disk->folder, ".", W_OK, AT_EACCESS))
		return unusable(disk, -errno, problem);
	if (is_network_filesystem(disk->folder))
		return problem_set(problem, -EINVAL,
		                   "the disk folder %s is on a network filesystem; "
		                   "give %s a local one, and use that as --remote file://",
		                   disk->path, disk->option);
	err = io_lock(disk->folder);
	return err ? unusable(disk, err, problem) : 0;
}

int disk_open(const char *path, const char *option, int lock, struct disk **out,
              struct problem *problem)
{
	struct disk *disk = calloc(1, sizeof(*disk));

	if (!disk)
		return problem_set(problem, -ENOMEM, "out of memory");
	disk->folder = -1;
	disk->option = option;
	disk->path = strdup(path);
	int err = disk->path ? claim_folder(disk, lock, problem)
	                     : problem_set(problem, -ENOMEM, "out of memory");

	if (err)
		disk_close(disk);
	else
		*out = disk;
	return err;
}

int disk_lock(const struct disk *disk)
{
	return disk->folder;
}

void disk_close(struct disk *disk)
{
	if (!disk_stop(disk)) {
		/* The folder stays open for the stuck thread, and must not stay locked. */
		flock(disk->folder, LOCK_UN);
		return;
	}
	open_files_free(disk->files);
	if (disk->folder >= 0)
		close(disk->folder);
	free(disk->path);
	free(disk);
}

const char *disk_path(const struct disk *disk)
{
	return disk->path;
}

const struct disk_facts *disk_facts(const struct disk *disk)
{
	return &disk->facts;
}

int disk_sync_path(struct disk *disk, const char *path, int (*sync)(int fd))
{
	int fd = openat(disk->folder, path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return errno == ENOENT ? -EIO : -errno;
	int err = sync(fd) ? -errno : 0;

	close(fd);
	return err;
}

int disk_make_subfolder(struct disk *disk, const char *path, const char *parent)
{
	if (mkdirat(disk->folder, path, 0700))
		return errno == EEXIST ? 0 : -errno;
	int err = disk_sync_path(disk, parent, fsync);

	/* A folder that exists is taken to be durable, so the next attempt must make it again. */
	if (err && unlinkat(disk->folder, path, AT_REMOVEDIR))
		log_warn("cannot remove %s/%s: %s", disk->path, path, strerror(errno));
	return err;
}

static int remove_staged(void *context, int folder, const char *name)
{
	(void)context;
	return text_ends_with(name, ".tmp") && unlinkat(folder, name, 0) ? -errno : 0;
}

static void probe_direct_io(struct disk *disk)
{
	int fd = openat(disk->folder, "staging/probe.tmp", O_RDWR | O_CREAT | O_DIRECT | O_CLOEXEC,
	                0600);

	disk->facts.direct_io = fd >= 0 || errno != EINVAL;
	disk->open_flags = O_CLOEXEC | (disk->facts.direct_io ? O_DIRECT : 0);
	if (!disk->facts.direct_io)
		text_copy(disk->facts.direct_io_why, sizeof(disk->facts.direct_io_why),
		          "the disk folder's filesystem has no O_DIRECT; "
		          "put --disk-dir on ext4 or XFS");
	if (fd >= 0)
		close(fd);
}

/* syncfs() hides errors before Linux 5.8, and on a suspended ZFS pool. */
static bool syncfs_reports_errors(int folder)
{
	struct statfs filesystem;
	struct utsname kernel;

	return !uname(&kernel) && strverscmp(kernel.release, "5.8") >= 0 &&
	       !fstatfs(folder, &filesystem) && filesystem.f_type != ZFS_MAGIC;
}

int disk_clear_staging(struct disk *disk)
{
	return io_each_entry(disk->folder, "staging", remove_staged, NULL);
}

int disk_prepare(struct disk *disk, struct problem *problem)
{
	struct stat folder;
	int err = fstat(disk->folder, &folder) ? -errno : disk_make_subfolder(disk, "data", ".");

	if (!err)
		err = disk_make_subfolder(disk, "staging", ".");
	if (!err) {
		probe_direct_io(disk);
		disk->facts.device = folder.st_dev;
		disk->facts.reliable_syncfs = syncfs_reports_errors(disk->folder);
		err = disk_clear_staging(disk);
	}
	return err ? unusable(disk, err, problem) : 0;
}

static int stop_at_first(void *context, struct disk_name name, uint64_t length)
{
	(void)context, (void)name, (void)length;
	return 1;
}

int disk_has_data(struct disk *disk, bool *has_data)
{
	int result = disk_each(disk, stop_at_first, NULL);

	*has_data = result == 1;
	return result == 1 || result == -ENOENT ? 0 : result;
}

static int move_into(struct disk *disk, const char *name, const char *folder)
{
	char target[128];

	text_format(target, sizeof(target), "%s/%s", folder, name);
	return renameat(disk->folder, name, disk->folder, target) && errno != ENOENT ? -errno : 0;
}

int disk_set_aside(struct disk *disk, const char *const *names, char *folder, size_t size)
{
	text_format(folder, size, SET_ASIDE "%" PRId64, clock_wall() / MILLISECOND);
	int err = disk_make_subfolder(disk, folder, ".");

	/*
	 * Move the data first: a new catalog that found it after a crash would delete it as
	 * orphaned.
	 */
	if (!err)
		err = move_into(disk, "data", folder);
	for (; !err && *names; names++)
		err = move_into(disk, *names, folder);
	return err ? err : disk_sync_path(disk, ".", fsync);
}

struct search {
	char *name;
	size_t size;
};

static int match_set_aside(void *context, int folder, const char *name)
{
	const struct search *search = context;
	char data[NAME_MAX + sizeof("/data")];

	text_format(data, sizeof(data), "%s/data", name);
	return text_starts_with(name, SET_ASIDE) && !faccessat(folder, data, F_OK, 0) &&
	       text_copy(search->name, search->size, name);
}

bool disk_find_set_aside(struct disk *disk, char *folder, size_t size)
{
	return io_each_entry(disk->folder, ".", match_set_aside, &(struct search){folder, size}) ==
	       1;
}

struct each {
	int (*visit)(void *context, struct disk_name name, uint64_t length);
	void *context;
};

static int each_file(void *context, int folder, const char *text)
{
	const struct each *each = context;
	struct disk_name name = {0};
	struct stat file;
	char *end;

	name.ino = strtoull(text, &end, 16);
	if (*end != '-')
		return 0;
	name.id = strtoull(end + 1, &end, 16);
	if (*end)
		return 0;
	if (fstatat(folder, text, &file, AT_SYMLINK_NOFOLLOW))
		return errno == ENOENT ? 0 : -errno;
	return each->visit(each->context, name, (uint64_t)file.st_size);
}

static int each_subfolder(void *context, int folder, const char *name)
{
	int err = strlen(name) == 2 || !strcmp(name, SLAB_FOLDER)
	                  ? io_each_entry(folder, name, each_file, context)
	                  : 0;

	return err == -ENOENT || err == -ENOTDIR ? 0 : err;
}

int disk_each(struct disk *disk,
              int (*visit)(void *context, struct disk_name name, uint64_t length), void *context)
{
	struct each each = {visit, context};

	return io_each_entry(disk->folder, "data", each_subfolder, &each);
}

int disk_available(struct disk *disk, uint64_t *bytes)
{
	struct statfs filesystem;

	if (fstatfs(disk->folder, &filesystem))
		return -errno;
	*bytes = filesystem.f_files && filesystem.f_ffree < 16
	                 ? 0
	                 : filesystem.f_bavail * (uint64_t)filesystem.f_bsize;
	return 0;
}

void disk_take_ballast(struct disk *disk)
{
	uint64_t available = 0;
	struct stat file;

	if (!fstatat(disk->folder, BALLAST, &file, 0) &&
	    (uint64_t)file.st_blocks >= BALLAST_SIZE / 512)
		return;
	if (disk_available(disk, &available) || available < 2 * BALLAST_SIZE)
		return;
	int fd = openat(disk->folder, BALLAST, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	if (fd < 0 || fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, BALLAST_SIZE))
		log_debug("no space is set aside for the catalog: %s", strerror(errno));
	if (fd >= 0)
		close(fd);
}

bool disk_drop_ballast(struct disk *disk)
{
	int fd = openat(disk->folder, BALLAST, O_WRONLY | O_CLOEXEC);
	struct stat file;

	if (fd < 0)
		return false;
	bool dropped = !fstat(fd, &file) && file.st_blocks && !ftruncate(fd, 0);
	off_t half = dropped ? file.st_blocks * 512 / 2 : 0;

	/* Whoever filled the disk may take what is freed, so half is kept for the next time. */
	if (half >= (off_t)(64 * KIB) && fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, half))
		log_debug("no space is set aside for the catalog: %s", strerror(errno));
	close(fd);
	return dropped;
}
