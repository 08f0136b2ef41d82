#include "backends/disk/disk.h"

#include "backends/disk/transfer.h"
#include "util/blocking.h"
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
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#define SET_ASIDE "damaged-"
#define BALLAST "ballast"
#define BALLAST_SIZE (4 * MIB)
#define SUBFOLDERS 256
#define ZFS_MAGIC 0x2fc12fc1

struct disk {
	struct disk_facts facts;
	char *path;
	int folder; /* holds the lock */
	int open_flags;
};

struct relative_path {
	char text[64];
};

/* Files made together share a subfolder, which makes syncing their names cheap. */
static struct relative_path subfolder_of(struct disk_name name)
{
	struct relative_path path;

	text_format(path.text, sizeof(path.text), "data/%02x",
	            (unsigned)(name.ino >> 11) % SUBFOLDERS);
	return path;
}

static struct relative_path path_of(struct disk_name name)
{
	struct relative_path path;

	text_format(path.text, sizeof(path.text), "%s/%" PRIx64 "-%" PRIx64,
	            subfolder_of(name).text, name.ino, name.id);
	return path;
}

static struct relative_path staged_path_of(struct disk_name name)
{
	struct relative_path path;

	text_format(path.text, sizeof(path.text), "staging/%" PRIx64 ".tmp", name.id);
	return path;
}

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
		                   "stop that one, or choose another --disk-dir",
		                   disk->path);
	return problem_set(problem, err,
	                   "cannot use the disk folder %s: %s; choose another with --disk-dir",
	                   disk->path, strerror(-err));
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
		                   "give --disk-dir a local one, and use that as --remote file://",
		                   disk->path);
	err = io_lock(disk->folder);
	return err ? unusable(disk, err, problem) : 0;
}

int disk_open(const char *path, int lock, struct disk **out, struct problem *problem)
{
	struct disk *disk = calloc(1, sizeof(*disk));

	if (!disk)
		return problem_set(problem, -ENOMEM, "out of memory");
	disk->folder = -1;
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

static int sync_path(struct disk *disk, const char *path)
{
	int fd = openat(disk->folder, path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return errno == ENOENT ? -EIO : -errno;
	int err = fsync(fd) ? -errno : 0;

	close(fd);
	return err;
}

static int make_subfolder(struct disk *disk, const char *path, const char *parent)
{
	if (mkdirat(disk->folder, path, 0700))
		return errno == EEXIST ? 0 : -errno;
	int err = sync_path(disk, parent);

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

int disk_prepare(struct disk *disk, struct problem *problem)
{
	int err = make_subfolder(disk, "data", ".");

	if (!err)
		err = make_subfolder(disk, "staging", ".");
	if (!err) {
		probe_direct_io(disk);
		disk->facts.reliable_syncfs = syncfs_reports_errors(disk->folder);
		err = io_each_entry(disk->folder, "staging", remove_staged, NULL);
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
	int err = make_subfolder(disk, folder, ".");

	/*
	 * Move the data first: a new catalog that found it after a crash would delete it as
	 * orphaned.
	 */
	if (!err)
		err = move_into(disk, "data", folder);
	for (; !err && *names; names++)
		err = move_into(disk, *names, folder);
	return err ? err : sync_path(disk, ".");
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

static int open_to_read(struct disk *disk, const char *path, int *fd)
{
	*fd = openat(disk->folder, path, O_RDONLY | disk->open_flags);
	if (*fd >= 0)
		return 0;
	return errno == ENOENT ? -EIO : -errno;
}

int disk_read(struct disk *disk, struct disk_ring *ring, struct disk_name name, void *buffer,
              size_t length, uint64_t offset)
{
	assert_may_block();
	int fd, err = open_to_read(disk, path_of(name).text, &fd);

	if (err)
		return err;
	err = disk_transfer(ring, fd, false, buffer, round_up(length, DISK_BLOCK), offset);
	close(fd);
	return err;
}

bool disk_error_is_damage(int err)
{
	/*
	 * The filesystem reports a bad checksum as EBADMSG, and bad metadata as EUCLEAN. ENODATA is
	 * a medium error.
	 */
	return err == -EIO || err == -EBADMSG || err == -EUCLEAN || err == -ENODATA;
}

int disk_write(struct disk *disk, struct disk_ring *ring, struct disk_name name, void *buffer,
               size_t length, uint64_t offset)
{
	assert_may_block();
	size_t padded = round_up(length, DISK_BLOCK);
	int flags = O_WRONLY | O_CREAT | disk->open_flags;
	int err = 0, fd = openat(disk->folder, path_of(name).text, flags, 0600);

	if (fd < 0 && errno == ENOENT) {
		err = make_subfolder(disk, subfolder_of(name).text, "data");
		if (err)
			return err;
		fd = openat(disk->folder, path_of(name).text, flags, 0600);
	}
	if (fd < 0)
		return -errno;
	memset((char *)buffer + length, 0, padded - length);
	/*
	 * Allocate first, because direct writes that allocate hold the file's lock one after
	 * another.
	 */
	if (padded >= MIB && fallocate(fd, 0, (off_t)offset, (off_t)padded) && errno != EOPNOTSUPP)
		err = -errno;
	if (!err)
		err = disk_transfer(ring, fd, true, buffer, padded, offset);
	if (close(fd) && !err)
		err = -errno;
	return err == -EDQUOT ? -ENOSPC : err;
}

int disk_punch(struct disk *disk, struct disk_name name, uint64_t offset, uint64_t length)
{
	assert_may_block();
	int fd = openat(disk->folder, path_of(name).text, O_WRONLY | O_CLOEXEC), err = 0;

	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
		err = -errno;
	close(fd);
	return err;
}

int disk_remove(struct disk *disk, struct disk_name name)
{
	assert_may_block();
	return unlinkat(disk->folder, path_of(name).text, 0) && errno != ENOENT ? -errno : 0;
}

int disk_sync(struct disk *disk, struct disk_name name)
{
	assert_may_block();
	int err = sync_path(disk, path_of(name).text);

	return err ? err : sync_path(disk, subfolder_of(name).text);
}

int disk_sync_all(struct disk *disk)
{
	assert_may_block();
	return syncfs(disk->folder) ? -errno : 0;
}

int disk_stage(struct disk *disk, struct disk_name name, int *fd)
{
	/* If no link can be made, as on a full disk, the descriptor alone keeps the file alive. */
	bool linked = !linkat(disk->folder, path_of(name).text, disk->folder,
	                      staged_path_of(name).text, 0);
	int err = open_to_read(disk, linked ? staged_path_of(name).text : path_of(name).text, fd);

	if (err)
		disk_unstage(disk, name, -1);
	return err;
}

int disk_read_staged(int fd, void *buffer, size_t length, uint64_t offset)
{
	assert_may_block();
	return disk_transfer(NULL, fd, false, buffer, round_up(length, DISK_BLOCK), offset);
}

void disk_unstage(struct disk *disk, struct disk_name name, int fd)
{
	if (fd >= 0)
		close(fd);
	if (unlinkat(disk->folder, staged_path_of(name).text, 0) && errno != ENOENT)
		log_warn("cannot remove %s: %s", staged_path_of(name).text, strerror(errno));
}

struct each {
	int (*visit)(void *context, struct disk_name name, uint64_t length);
	void *context;
};

static int each_file(void *context, int folder, const char *text)
{
	const struct each *each = context;
	struct disk_name name;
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
	int err = strlen(name) == 2 ? io_each_entry(folder, name, each_file, context) : 0;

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
