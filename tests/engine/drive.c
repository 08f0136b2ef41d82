#include "tests/engine/drive.h"

#include "tests/support/support.h"
#include "util/io.h"
#include "util/list.h"
#include "util/text.h"

#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SECTOR 512

/* A file that unsynced changes refer to. A hard link keeps it reachable once its name is gone. */
struct file {
	struct list link;
	ino_t ino;
	char *hard_link;
	uint64_t synced_size;
	struct list changes; /* to its bytes, oldest first */
	unsigned references; /* changes of any kind, those under way included */
};

enum fate {
	FATE_OPEN,    /* a power loss decides */
	FATE_DROPPED, /* by a failed sync */
	FATE_SYNCED,  /* but remembered, because it may cover part of a dropped write */
};

struct drive_change {
	struct list link;
	enum drive_change_kind kind;
	enum fate fate;
	struct file *file;
	uint64_t offset, length;
	char *before, *after; /* the bytes of the range; NULL for a hole */
	char *path;           /* of a creation or removal */
};

struct drive {
	struct drive *next;
	const char *folder, *links_folder;
	dev_t device;
	atomic_bool offline;

	pthread_mutex_t lock; /* guards the lists, and all that is on them */
	struct list files;
	struct list name_changes; /* oldest first */
};

static struct drive *_Atomic drives;
/* Set while this file makes system calls of its own, which must not be simulated in turn. */
static _Thread_local bool inside;

/* A forked child has none of the other threads, and one of those may have held a lock. */
static void forget_drives(void)
{
	drives = NULL;
}

struct drive *drive_create(const char *folder)
{
	struct drive *drive = test_alloc(sizeof(*drive));
	const char *name = strrchr(folder, '/');
	char parent[PATH_MAX];
	struct stat status;

	assert_that(realpath(strf("%.*s", (int)(name - folder), folder), parent));
	drive->folder = strf("%s%s", parent, name);
	drive->links_folder = strf("%s-unsynced", drive->folder);
	assert_sys(mkdir(drive->links_folder, 0700));
	assert_sys(stat(drive->links_folder, &status));
	drive->device = status.st_dev;
	pthread_mutex_init(&drive->lock, NULL);
	list_init(&drive->files);
	list_init(&drive->name_changes);
	if (!drives)
		assert_ok(-pthread_atfork(NULL, NULL, forget_drives));
	drive->next = drives;
	drives = drive;
	return drive;
}

void drive_set_offline(struct drive *drive, bool offline)
{
	drive->offline = offline;
}

bool drive_is_offline(const struct drive *drive)
{
	return drive->offline;
}

/* The memory tier may be a tmpfs that is mounted inside the disk folder. */
static bool is_on_device(const struct drive *drive, const char *path)
{
	const char *below = strchr(path + strlen(drive->folder) + 1, '/');
	char top[PATH_MAX];
	struct stat status;

	text_format(top, sizeof(top), "%.*s", (int)(below ? (size_t)(below - path) : strlen(path)),
	            path);
	return stat(top, &status) || status.st_dev == drive->device;
}

struct drive *drive_of(const char *path)
{
	for (struct drive *drive = inside ? NULL : drives; drive; drive = drive->next) {
		if (!text_starts_with(path, drive->folder))
			continue;
		const char *rest = path + strlen(drive->folder);

		if (!rest[0] || (rest[0] == '/' && !text_starts_with(rest, "/staging/") &&
		                 is_on_device(drive, path)))
			return drive;
	}
	return NULL;
}

static void enter(struct drive *drive)
{
	pthread_mutex_lock(&drive->lock);
	inside = true;
}

static void leave(struct drive *drive)
{
	inside = false;
	pthread_mutex_unlock(&drive->lock);
}

static uint64_t size_of(const struct file *file)
{
	struct stat status;

	assert_sys(stat(file->hard_link, &status));
	return (uint64_t)status.st_size;
}

static struct file *find_file(struct drive *drive, ino_t ino)
{
	list_each (link, &drive->files)
		if (CONTAINER_OF(link, struct file, link)->ino == ino)
			return CONTAINER_OF(link, struct file, link);
	return NULL;
}

/* Returns NULL unless the path is a regular file. */
static struct drive_change *change_new(struct drive *drive, const char *path,
                                       enum drive_change_kind kind)
{
	struct stat status;

	if (lstat(path, &status) || !S_ISREG(status.st_mode))
		return NULL;
	struct drive_change *change = calloc(1, sizeof(*change));
	struct file *file = find_file(drive, status.st_ino);

	if (!file) {
		file = calloc(1, sizeof(*file));
		assert_that(file);
		assert_sys(asprintf(&file->hard_link, "%s/%ju", drive->links_folder,
		                    (uintmax_t)status.st_ino));
		assert_sys(link(path, file->hard_link));
		file->ino = status.st_ino;
		file->synced_size = (uint64_t)status.st_size;
		list_init(&file->changes);
		list_prepend(&drive->files, &file->link);
	}
	assert_that(change);
	file->references++;
	*change = (struct drive_change){.kind = kind, .file = file};
	return change;
}

static void change_free(struct drive_change *change)
{
	change->file->references--;
	list_remove(&change->link);
	free(change->before);
	free(change->after);
	free(change->path);
	free(change);
}

static void changes_free(struct list *changes)
{
	for (struct list *link; (link = list_shift(changes));)
		change_free(CONTAINER_OF(link, struct drive_change, link));
}

static void free_unused_files(struct drive *drive)
{
	list_each (link, &drive->files) {
		struct file *file = CONTAINER_OF(link, struct file, link);

		if (file->references)
			continue;
		assert_sys(unlink(file->hard_link));
		list_remove(link);
		free(file->hard_link);
		free(file);
	}
}

/* Returns NULL if the range is a hole. Bytes past the end of the file read as zeros. */
static char *read_range(int fd, uint64_t offset, uint64_t length)
{
	off_t data = lseek(fd, (off_t)offset, SEEK_DATA);
	size_t got;

	if (data < 0 ? errno == ENXIO : (uint64_t)data >= offset + length)
		return NULL;
	char *bytes = calloc(1, length + 1);

	assert_that(bytes);
	/* The system call itself, so that a read fault that a test has set does not apply. */
	for (got = 0; got < length;) {
		long count = syscall(SYS_pread64, fd, bytes + got, length - got, offset + got);

		if (!assert_sys(count))
			break;
		got += (size_t)count;
	}
	return bytes;
}

struct drive_change *drive_begin_change(struct drive *drive, const char *path,
                                        enum drive_change_kind kind, uint64_t offset,
                                        uint64_t length)
{
	int saved_errno = errno;

	enter(drive);
	struct drive_change *change = change_new(drive, path, kind);

	leave(drive);
	if (change) {
		int fd = assert_sys(open(change->file->hard_link, O_RDONLY | O_CLOEXEC));
		uint64_t rest = excess(size_of(change->file), offset);

		change->offset = offset;
		/* A punch may reach gigabytes past the end, where it changes nothing. */
		change->length = kind == DRIVE_TRUNCATE ? rest
		                 : kind == DRIVE_PUNCH  ? min_u64(length, rest)
		                                        : length;
		change->before = read_range(fd, offset, change->length);
		assert_sys(close(fd));
	}
	errno = saved_errno;
	return change;
}

/* A change joins the list only now, because a sync does not cover what is still under way. */
void drive_end_change(struct drive *drive, struct drive_change *change)
{
	int saved_errno = errno;

	if (!change)
		return;
	enter(drive);
	list_append(&change->file->changes, &change->link);
	leave(drive);
	errno = saved_errno;
}

static void add_name_change(struct drive *drive, struct drive_change *change, const char *path)
{
	if (!change)
		return;
	change->path = strdup(path);
	assert_that(change->path);
	list_append(&drive->name_changes, &change->link);
}

int drive_create_file(struct drive *drive, const char *path, unsigned mode)
{
	enter(drive);
	int err = mknod(path, S_IFREG | mode, 0) ? -errno : 0;

	if (!err)
		add_name_change(drive, change_new(drive, path, DRIVE_CREATE), path);
	leave(drive);
	return err;
}

int drive_remove_file(struct drive *drive, const char *path)
{
	enter(drive);
	struct drive_change *change = change_new(drive, path, DRIVE_REMOVE);
	int err = unlink(path) ? -errno : 0;

	if (!err)
		add_name_change(drive, change, path);
	else if (change)
		change_free(change);
	leave(drive);
	return err;
}

static void sync_file(struct file *file, bool failed)
{
	bool after_dropped = false;

	list_each (link, &file->changes) {
		struct drive_change *change = CONTAINER_OF(link, struct drive_change, link);

		if (change->fate == FATE_OPEN && !failed)
			change->fate = FATE_SYNCED;
		else if (change->fate == FATE_OPEN && change->kind == DRIVE_WRITE)
			change->fate = FATE_DROPPED;
		after_dropped |= change->fate == FATE_DROPPED;
		if (change->fate == FATE_SYNCED && !after_dropped)
			change_free(change);
	}
	if (!failed)
		file->synced_size = size_of(file);
}

static bool is_in_folder(const char *path, const struct stat *folder)
{
	char parent[PATH_MAX];
	struct stat status;

	text_format(parent, sizeof(parent), "%.*s", (int)(strrchr(path, '/') - path), path);
	return !stat(parent, &status) && status.st_ino == folder->st_ino;
}

/* A NULL folder stands for all of them. */
static void sync_names(struct drive *drive, const struct stat *folder)
{
	list_each (link, &drive->name_changes) {
		struct drive_change *change = CONTAINER_OF(link, struct drive_change, link);

		if (folder && !is_in_folder(change->path, folder))
			continue;
		if (change->kind == DRIVE_REMOVE)
			changes_free(&change->file->changes);
		change_free(change);
	}
}

void drive_sync(struct drive *drive, const char *path, bool failed)
{
	struct stat status = {0};

	enter(drive);
	if (!path || !stat(path, &status)) {
		list_each (link, &drive->files) {
			struct file *file = CONTAINER_OF(link, struct file, link);

			if (!path || file->ino == status.st_ino)
				sync_file(file, failed);
		}
		if (!failed && (!path || S_ISDIR(status.st_mode)))
			sync_names(drive, path ? &status : NULL);
	}
	free_unused_files(drive);
	leave(drive);
}

struct power_loss {
	uint64_t random;
	unsigned percent_kept;
};

static bool survives(struct power_loss *loss, const struct drive_change *change)
{
	return change->fate == FATE_OPEN ? random_below(&loss->random, 100) < loss->percent_kept
	                                 : change->fate == FATE_SYNCED;
}

/* NULL bytes make a hole. */
static void put_range(int fd, const char *bytes, uint64_t offset, uint64_t length)
{
	if (length && bytes)
		assert_ok(io_write_at(fd, bytes, length, offset));
	else if (length)
		assert_sys(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
		                     (off_t)length));
}

/* A write that is torn reaches the drive only before, or only after, some sector boundary. */
static void redo(struct power_loss *loss, int fd, const struct drive_change *change)
{
	uint64_t from = change->offset, to = from + change->length;

	if (change->kind == DRIVE_TRUNCATE) {
		assert_sys(ftruncate(fd, (off_t)from));
		return;
	}
	if (change->fate == FATE_OPEN && random_below(&loss->random, 100) >= loss->percent_kept) {
		uint64_t tear = min_u64(
		        round_up(from + random_below(&loss->random, change->length + 1), SECTOR),
		        to);

		*(random_below(&loss->random, 2) ? &from : &to) = tear;
	}
	put_range(fd, change->after ? change->after + (from - change->offset) : NULL, from,
	          to - from);
}

/* Undoes every change, newest first, and then makes those again that survive. */
static void lose_bytes(struct power_loss *loss, struct file *file)
{
	int fd = assert_sys(open(file->hard_link, O_RDWR | O_CLOEXEC));
	uint64_t last_size = size_of(file);

	for (struct list *link = file->changes.prev; link != &file->changes; link = link->prev) {
		struct drive_change *change = CONTAINER_OF(link, struct drive_change, link);

		if (change->kind == DRIVE_WRITE)
			change->after = read_range(fd, change->offset, change->length);
		put_range(fd, change->before, change->offset, change->length);
	}
	assert_sys(ftruncate(fd, (off_t)file->synced_size));
	list_each (link, &file->changes)
		if (survives(loss, CONTAINER_OF(link, struct drive_change, link)))
			redo(loss, fd, CONTAINER_OF(link, struct drive_change, link));
	/* A file's new size can reach the drive without the bytes. */
	if (last_size > size_of(file) && random_below(&loss->random, 100) < loss->percent_kept)
		assert_sys(ftruncate(fd, (off_t)last_size));
	assert_sys(close(fd));
	changes_free(&file->changes);
}

static void set_name(const struct drive_change *change, bool exists)
{
	assert_that(!unlink(change->path) || errno == ENOENT, "%s", strerror(errno));
	if (exists)
		assert_sys(link(change->file->hard_link, change->path));
}

static void lose_names(struct power_loss *loss, struct list *changes)
{
	for (struct list *link = changes->prev; link != changes; link = link->prev) {
		const struct drive_change *change = CONTAINER_OF(link, struct drive_change, link);

		set_name(change, change->kind == DRIVE_REMOVE);
	}
	list_each (link, changes) {
		const struct drive_change *change = CONTAINER_OF(link, struct drive_change, link);

		if (survives(loss, change))
			set_name(change, change->kind == DRIVE_CREATE);
	}
	changes_free(changes);
}

void drive_lose_power(struct drive *drive, uint64_t seed)
{
	/* The catalog's log ends at its first lost write, so only high odds leave much of it. */
	static const unsigned odds[] = {0, 0, 50, 90, 100};
	struct power_loss loss = {.random = seed};

	enter(drive);
	list_each (link, &drive->files) {
		loss.percent_kept = odds[random_below(&loss.random, COUNT_OF(odds))];
		lose_bytes(&loss, CONTAINER_OF(link, struct file, link));
	}
	loss.percent_kept = odds[random_below(&loss.random, COUNT_OF(odds))];
	lose_names(&loss, &drive->name_changes);
	free_unused_files(drive);
	leave(drive);
}
