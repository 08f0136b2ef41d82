/* The system calls on a drive's data files, and the descriptors that stay open between them. */
#include "backends/disk/private.h"

#include "util/io.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUBFOLDERS 256
/* A slab is made longer in such steps, since a direct write past the end of a file is synchronous.
 */
#define SLAB_GROWTH (16 * MIB)

struct open_file {
	struct table_link by_id;
	struct list idle_link;
	struct disk_name name;
	int fd;
	unsigned users;
	bool for_writing, forgotten;
	_Atomic uint64_t size; /* of a slab that is open for writing: it has at least this */
};

struct open_files {
	pthread_mutex_t lock; /* guards all this, and each file's links, users and `forgotten` */
	struct table by_id;
	struct list idle; /* least recently used first */
	unsigned limit;
	pthread_mutex_t
	        growing; /* held while a slab is made longer, lest another call shorten it */
};

struct relative_path {
	char text[64];
};

/* Files made together share a subfolder, which makes syncing their names cheap. */
static struct relative_path subfolder_of(struct disk_name name)
{
	struct relative_path path = {"data/" SLAB_FOLDER};

	if (name.ino)
		text_format(path.text, sizeof(path.text), "data/%02x",
		            (unsigned)(name.ino >> 11) % SUBFOLDERS);
	return path;
}

static struct relative_path path_of(struct disk_name name)
{
	struct relative_path path;

	if (name.staged)
		text_format(path.text, sizeof(path.text), "staging/%" PRIx64 ".tmp", name.id);
	else
		text_format(path.text, sizeof(path.text), "%s/%" PRIx64 "-%" PRIx64,
		            subfolder_of(name).text, name.ino, name.id);
	return path;
}

struct open_files *open_files_new(unsigned limit)
{
	struct open_files *files = calloc(1, sizeof(*files));

	if (!files || table_init(&files->by_id)) {
		free(files);
		return NULL;
	}
	pthread_mutex_init(&files->lock, NULL);
	pthread_mutex_init(&files->growing, NULL);
	list_init(&files->idle);
	files->limit = limit;
	return files;
}

/* A direct write has reported its error already, and a buffered one leaves that to the sync. */
static void file_close(struct open_file *file)
{
	if (!file)
		return;
	close(file->fd);
	free(file);
}

void open_files_free(struct open_files *files)
{
	if (!files)
		return;
	for (struct list *link; (link = list_shift(&files->idle));)
		file_close(CONTAINER_OF(link, struct open_file, idle_link));
	table_free(&files->by_id);
	pthread_mutex_destroy(&files->lock);
	pthread_mutex_destroy(&files->growing);
	free(files);
}

/* Called locked. */
static struct open_file *find(struct open_files *files, struct disk_name name, bool for_writing)
{
	for (struct table_link *link = NULL;
	     (link = table_find(&files->by_id, table_hash_number(name.id), link));) {
		struct open_file *file = CONTAINER_OF(link, struct open_file, by_id);

		if (file->name.ino == name.ino && file->name.staged == name.staged &&
		    file->for_writing == for_writing)
			return file;
	}
	return NULL;
}

/* Called locked. */
static struct open_file *use(struct open_file *file)
{
	if (file) {
		file->users++;
		list_remove(&file->idle_link);
	}
	return file;
}

/* Called locked. Keeps the file from being found again, and returns it if it is to be closed. */
static struct open_file *forget(struct open_files *files, struct open_file *file)
{
	if (!file)
		return NULL;
	if (!file->forgotten)
		table_remove(&files->by_id, &file->by_id);
	file->forgotten = true;
	list_remove(&file->idle_link);
	return file->users ? NULL : file;
}

static void forget_name(struct open_files *files, struct disk_name name)
{
	pthread_mutex_lock(&files->lock);
	struct open_file *read = forget(files, find(files, name, false));
	struct open_file *written = forget(files, find(files, name, true));

	pthread_mutex_unlock(&files->lock);
	file_close(read);
	file_close(written);
}

void open_file_release(struct disk *disk, struct open_file *file, bool failed)
{
	struct open_files *files = disk->files;
	struct open_file *unused = NULL;

	pthread_mutex_lock(&files->lock);
	file->users--;
	if (failed || file->forgotten || files->by_id.count > files->limit)
		unused = file->users && !failed ? NULL : forget(files, file);
	else if (!file->users)
		list_append(&files->idle, &file->idle_link);
	pthread_mutex_unlock(&files->lock);
	file_close(unused);
}

int open_file_descriptor(const struct open_file *file)
{
	return file->fd;
}

/* Direct writes that allocate hold the file's lock one after another, so long ones do that first.
 */
static bool needs_room(const struct open_file *file, const struct disk_request *request)
{
	if (request->op != DISK_WRITE)
		return false;
	return request->name.ino ? request->length >= MIB
	                         : request->offset + request->length > file->size;
}

struct open_file *open_file_if_ready(struct disk *disk, const struct disk_request *request)
{
	pthread_mutex_lock(&disk->files->lock);
	struct open_file *file = find(disk->files, request->name, request->op == DISK_WRITE);

	file = use(file && !needs_room(file, request) ? file : NULL);
	pthread_mutex_unlock(&disk->files->lock);
	return file;
}

/* Returns a descriptor, or -errno. */
static int open_descriptor(struct disk *disk, struct disk_name name, bool for_writing)
{
	int flags = (for_writing ? O_WRONLY | O_CREAT : O_RDONLY) | disk->open_flags;
	int fd = openat(disk->folder, path_of(name).text, flags, 0600);

	if (fd >= 0 || errno != ENOENT)
		return fd < 0 ? -errno : fd;
	int err = for_writing ? disk_make_subfolder(disk, subfolder_of(name).text, "data") : -EIO;

	if (err) {
		forget_name(disk->files, name);
		return err;
	}
	fd = openat(disk->folder, path_of(name).text, flags, 0600);
	return fd < 0 ? -errno : fd;
}

static int open_anew(struct disk *disk, struct disk_name name, bool for_writing,
                     struct open_file **out)
{
	struct open_files *files = disk->files;
	struct open_file *file = malloc(sizeof(*file));
	int fd = file ? open_descriptor(disk, name, for_writing) : -ENOMEM;

	if (fd < 0) {
		free(file);
		return fd;
	}
	*file = (struct open_file){.name = name, .fd = fd, .for_writing = for_writing};
	pthread_mutex_lock(&files->lock);
	/* Another worker may have opened it meanwhile. */
	struct open_file *unused = file, *known = find(files, name, for_writing);

	if (!known) {
		table_add(&files->by_id, &file->by_id, table_hash_number(name.id));
		unused = files->by_id.count > files->limit && !list_empty(&files->idle)
		                 ? forget(files, CONTAINER_OF(files->idle.next, struct open_file,
		                                              idle_link))
		                 : NULL;
	}
	*out = use(known ? known : file);
	pthread_mutex_unlock(&files->lock);
	file_close(unused);
	return 0;
}

/* The smaller step is for a process whose files are limited in size. */
static int grow_slab(struct open_files *files, struct open_file *file, uint64_t end)
{
	struct stat status;

	pthread_mutex_lock(&files->growing);
	int err = fstat(file->fd, &status) ? -errno : 0;

	if (!err && (uint64_t)status.st_size >= end)
		file->size = (uint64_t)status.st_size;
	else if (!err && !ftruncate(file->fd, (off_t)round_up(end, SLAB_GROWTH)))
		file->size = round_up(end, SLAB_GROWTH);
	else if (!err && ftruncate(file->fd, (off_t)end))
		err = -errno;
	pthread_mutex_unlock(&files->growing);
	return err;
}

int open_file_prepare(struct disk *disk, const struct disk_request *request, struct open_file **out)
{
	bool for_writing = request->op == DISK_WRITE;

	pthread_mutex_lock(&disk->files->lock);
	*out = use(find(disk->files, request->name, for_writing));
	pthread_mutex_unlock(&disk->files->lock);
	int err = *out ? 0 : open_anew(disk, request->name, for_writing, out);

	if (err || !needs_room(*out, request))
		return err;
	if (!request->name.ino)
		return grow_slab(disk->files, *out, request->offset + request->length);
	return fallocate((*out)->fd, 0, (off_t)request->offset, (off_t)request->length) &&
	                       errno != EOPNOTSUPP
	               ? -errno
	               : 0;
}

int open_file_transfer(const struct open_file *file, const struct disk_request *request, void *data)
{
	size_t got = request->length;
	int err = request->op == DISK_WRITE
	                  ? io_write_at(file->fd, data, request->length, request->offset)
	                  : io_read_at(file->fd, data, request->length, request->offset, &got);

	return !err && got < request->length ? -EIO : err;
}

static int punch(struct disk *disk, const struct disk_request *request)
{
	int fd = openat(disk->folder, path_of(request->name).text, O_WRONLY | O_CLOEXEC), err = 0;

	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)request->offset,
	              (off_t)request->length))
		err = -errno;
	close(fd);
	return err;
}

/* The file is found by its name, so one that somebody has deleted does not pass for synced. */
static int sync_file(struct disk *disk, struct disk_name name, bool name_too)
{
	int err = disk_sync_path(disk, path_of(name).text, name_too ? fsync : fdatasync);

	if (err)
		forget_name(disk->files, name);
	return err || !name_too ? err : disk_sync_path(disk, subfolder_of(name).text, fsync);
}

int disk_perform(struct disk *disk, const struct disk_request *request)
{
	struct disk_name name = request->name, staged = {name.ino, name.id, true};

	switch (request->op) {
	case DISK_PUNCH:
		return punch(disk, request);
	case DISK_REMOVE:
		forget_name(disk->files, name);
		return unlinkat(disk->folder, path_of(name).text, 0) && errno != ENOENT ? -errno
		                                                                        : 0;
	case DISK_SYNC:
	case DISK_SYNC_DATA:
		return sync_file(disk, name, request->op == DISK_SYNC);
	case DISK_SYNC_ALL:
		return syncfs(disk->folder) ? -errno : 0;
	case DISK_STAGE:
		return linkat(disk->folder, path_of(name).text, disk->folder, path_of(staged).text,
		              0)
		               ? -errno
		               : 0;
	default:
		return -EINVAL;
	}
}

bool disk_error_is_damage(int err)
{
	/*
	 * The filesystem reports a bad checksum as EBADMSG, and bad metadata as EUCLEAN. ENODATA is
	 * a medium error.
	 */
	return err == -EIO || err == -EBADMSG || err == -EUCLEAN || err == -ENODATA;
}
