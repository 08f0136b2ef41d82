/* Writing to a folder: tmp file, fsync, rename, fsync. Readers see a whole version or none. */
#include "backends/dir/private.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* Another node may prune the directory between its creation and its first entry. */
#define CREATE_ATTEMPTS 16
/* Sync this often, so that no single fsync looks like an outage or delays a cancellation. */
#define SYNC_EVERY (64 * MIB)

/* An object that is being copied from. */
struct original {
	const char *key;
	int fd;
	struct remote_object object;
};

struct tmp_file {
	struct dir *dir;
	struct remote_call *call;
	const char *key;
	struct remote_object object; /* only the size and tags until the file is written */
	/* Writes one chunk, with a buffer for it. Fails as remote.h says. */
	int (*fill)(struct tmp_file *file, uint64_t offset, void *buffer, size_t length);
	const struct remote_source *source; /* unless all is copied */
	const struct original *original;    /* unless nothing is */
	const struct remote_journal *journal;

	char tmp_name[sizeof(DIR_TMP_PREFIX) + 32];
	const char *leaf;
	int parent_fd, fd;
	uint64_t written, copied; /* the first includes the second */
};

static int fail(const struct tmp_file *file, int err)
{
	return err ? dir_fail(file->dir, file->call, err, "write", file->key) : 0;
}

static void name_tmp_file(struct tmp_file *file)
{
	uint64_t noise;

	if (getrandom(&noise, sizeof(noise), GRND_NONBLOCK) != sizeof(noise))
		noise = (uint64_t)gettid();
	text_format(file->tmp_name, sizeof(file->tmp_name), DIR_TMP_PREFIX "%" PRIx64 "%" PRIx64,
	            (uint64_t)clock_wall(), noise);
}

/* The file gets no permission that its directory lacks. */
static int create_once(struct tmp_file *file)
{
	struct stat parent;
	int err = dir_open_parent(file->dir, file->key, true, &file->parent_fd, &file->leaf);

	if (err)
		return err;
	if (fstat(file->parent_fd, &parent) == 0)
		file->fd = openat(file->parent_fd, file->tmp_name,
		                  O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
		                  parent.st_mode & DEFFILEMODE);
	if (file->fd >= 0)
		return 0;
	err = -errno;
	close(file->parent_fd);
	return err;
}

static int create(struct tmp_file *file)
{
	int err = -ENOENT;

	file->fd = -1;
	for (int i = 0; i < CREATE_ATTEMPTS && (err == -ENOENT || err == -ESTALE); i++)
		err = create_once(file);
	return fail(file, err);
}

static int fill(struct tmp_file *file)
{
	uint64_t size = file->object.size;
	void *buffer = remote_chunk_new(size);
	int err = buffer ? 0 : -ENOMEM;

	while (!err && file->written < size) {
		size_t length = min_u64(REMOTE_CHUNK, size - file->written);

		err = remote_cancelled(file->call->cancel, &file->call->problem);
		if (!err)
			err = file->fill(file, file->written, buffer, length);
		if (err)
			break;
		file->written += length;
		meter_progress(&file->dir->remote.meter);
		if (file->written % SYNC_EVERY == 0 && fdatasync(file->fd))
			err = fail(file, -errno);
	}
	remote_chunk_free(buffer, size);
	return err;
}

/*
 * Gives the file an mtime with real nanoseconds. Inode numbers are reused and the kernel's file
 * times move in ticks, so two versions could otherwise share an etag. If our clock disagrees with
 * the file server's, the time stays close to the server's.
 */
static int stamp(struct tmp_file *file)
{
	struct remote_tags tags = file->object.tags;
	struct stat status;

	if (fstat(file->fd, &status))
		return -errno;
	dir_describe(&status, &file->object);
	int64_t theirs = file->object.mtime, ours = clock_wall();
	int64_t time =
	        llabs(theirs - ours) < 2 * SECOND ? ours : theirs + ours % (10 * MILLISECOND);
	const struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {time / SECOND, time % SECOND}};

	meter_saw_clock(&file->dir->remote.meter, theirs);
	(void)futimens(file->fd, times); /* a share that squashes owners may refuse */
	if (fstat(file->fd, &status))
		return -errno;
	dir_describe(&status, &file->object);
	file->object.tags = tags;
	dir_store_tags(file->fd, &file->object);
	return dir_store_attributes(file->fd, &file->object);
}

static int move_into_place(const struct tmp_file *file)
{
	const char *name = dir_file_name(file->leaf);
	int fd = file->parent_fd;

	if (renameat(fd, file->tmp_name, fd, name) == 0)
		return 0;
	/* A directory in the way is replaced only if it is empty. */
	if (errno != EISDIR || unlinkat(fd, name, AT_REMOVEDIR))
		return -errno;
	return renameat(fd, file->tmp_name, fd, name) ? -errno : 0;
}

/* Closes the tmp file, whatever the result. */
static int publish(struct tmp_file *file)
{
	int err = stamp(file);

	if (!err && fsync(file->fd))
		err = -errno;
	/* Some network filesystems report a lost write or an exceeded quota only here. */
	if (close(file->fd) && !err)
		err = -errno;
	if (err)
		return fail(file, err);
	if (file->source && file->original && file->journal && file->journal->completing)
		err = file->journal->completing(file->journal->context, file->object.mark);
	if (!err)
		err = remote_cancelled(file->call->cancel, &file->call->problem);
	if (err)
		return err;
	err = move_into_place(file);
	if (!err)
		err = dir_sync(file->parent_fd);
	err = fail(file, err);
	/* NFS can report a failure of a rename that was carried out. */
	file->call->in_doubt = err == -EAGAIN;
	return err;
}

/* Sets `clean` unless a tmp file is left behind. */
static int write_tmp_file(struct tmp_file *file, bool *clean)
{
	int err = create(file);

	*clean = true;
	if (err)
		return err;
	err = fill(file);
	if (err)
		close(file->fd);
	else
		err = publish(file);
	if (err)
		*clean = unlinkat(file->parent_fd, file->tmp_name, 0) == 0 || errno == ENOENT;
	close(file->parent_fd);
	if (err)
		(void)dir_prune(file->dir, file->key); /* the first error is the one to report */
	return err;
}

static int store(struct tmp_file *file, const struct remote_journal *journal,
                 struct remote_object *out)
{
	const char *slash = strrchr(file->key, '/');
	bool clean;

	if (dir_name_is_reserved(slash ? slash + 1 : file->key))
		return problem_set(
		        &file->call->problem, -EINVAL,
		        "%s has a name that a file:// remote keeps for itself; rename it",
		        file->key);
	name_tmp_file(file);
	file->journal = journal;
	int err = journal ? journal->began(journal->context, file->key, file->tmp_name) : 0;

	if (err)
		return err;
	err = write_tmp_file(file, &clean);
	if (journal && clean)
		journal->ended(journal->context, file->tmp_name);
	if (!err)
		*out = file->object;
	return err;
}

/* Lets the file server copy what it can, and copies the rest through the buffer. */
static int fill_from_file(struct tmp_file *file, uint64_t offset, void *buffer, size_t length)
{
	const struct original *original = file->original;
	off_t from = (off_t)offset, to = from;
	ssize_t copied = copy_file_range(original->fd, &from, file->fd, &to, length, 0);

	/*
	 * These errors may report earlier writes that were lost, and no later call would repeat
	 * them.
	 */
	if (copied < 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT))
		return fail(file, -errno);
	size_t done = copied > 0 ? (size_t)copied : 0, got = 0;
	int err = io_read_at(original->fd, buffer, length - done, offset + done, &got);

	if (!err && done + got < length)
		return remote_stale(file->call, original->key);
	if (!err)
		err = io_write_at(file->fd, buffer, got, offset + done);
	if (err)
		return fail(file, err);
	return dir_check_unchanged(file->dir, file->call, original->key, original->fd,
	                           &original->object);
}

static int fill_from_source(struct tmp_file *file, uint64_t offset, void *buffer, size_t length)
{
	const struct remote_source *source = file->source;
	struct remote_meter *meter = &file->dir->remote.meter;

	if (source->base && source->base->shared[offset / REMOTE_CHUNK]) {
		source->base->copied(source->context, length);
		file->copied += length;
		return fill_from_file(file, offset, buffer, length);
	}
	meter_wait_end(meter);
	int err = source->read(source->context, offset, buffer, length);

	meter_wait_begin(meter);
	return err ? err : fail(file, io_write_at(file->fd, buffer, length, offset));
}

int dir_put(struct remote *remote, struct remote_call *call, const char *key,
            const struct remote_source *source, const struct remote_journal *journal,
            struct remote_object *out)
{
	struct tmp_file file = {.dir = dir_of(remote),
	                        .call = call,
	                        .key = key,
	                        .object = {.size = source->size, .tags = source->tags},
	                        .fill = fill_from_source,
	                        .source = source};
	struct original original = {.fd = -1};
	int err = 0;

	dir_begin(file.dir);
	if (source->base) {
		original.key = source->base->key;
		file.original = &original;
		err = dir_open_object(file.dir, call, original.key, source->base->etag,
		                      &original.fd, &original.object);
	}
	if (!err)
		err = store(&file, journal, out);
	if (original.fd >= 0)
		close(original.fd);
	return dir_end(file.dir, REMOTE_KIND_put, err, excess(file.written, file.copied));
}

/* Returns a plain -errno. */
static int retag_in_place(int fd, const struct remote_object *version, struct remote_object *out)
{
	int err = dir_store_attributes(fd, version);

	*out = *version;
	return !err && fsync(fd) ? -errno : err;
}

int dir_copy(struct remote *remote, struct remote_call *call, const char *from,
             const struct remote_object *version, bool retagged, const char *to,
             const struct remote_journal *journal, struct remote_object *out)
{
	struct original original = {.key = from};
	struct tmp_file file = {.dir = dir_of(remote),
	                        .call = call,
	                        .key = to,
	                        .object = *version,
	                        .fill = fill_from_file,
	                        .original = &original};

	dir_begin(file.dir);
	int err = dir_open_object(file.dir, call, from, version->etag, &original.fd,
	                          &original.object);

	bool in_place = !err && retagged && strcmp(from, to) == 0;

	if (in_place)
		err = fail(&file, retag_in_place(original.fd, version, out));
	/* Another user's file may be replaceable although it is not writable. */
	if (in_place ? err == -EACCES : !err)
		err = store(&file, journal, out);
	if (original.fd >= 0)
		close(original.fd);
	return dir_end(file.dir, REMOTE_KIND_copy, err, 0);
}
