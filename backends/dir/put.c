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
/* So that no one fsync is long enough to look like an outage, or to outlast a cancellation. */
#define SYNC_EVERY (64 * MIB)

struct draft {
	struct dir *dir;
	struct remote_call *call;
	const char *key;
	struct remote_object object; /* size and tags at first */
	/* Writes one chunk, with a buffer for it. Fails as remote.h says. */
	int (*fill)(struct draft *draft, uint64_t offset, void *buffer, size_t length);
	const void *origin;

	char tmp_name[sizeof(DIR_TMP_PREFIX) + 32];
	const char *leaf;
	int parent_fd, fd;
	uint64_t written;
};

static int fail(const struct draft *draft, int err)
{
	return err ? dir_fail(draft->dir, draft->call, err, "write", draft->key) : 0;
}

static void name_tmp_file(struct draft *draft)
{
	uint64_t noise;

	if (getrandom(&noise, sizeof(noise), GRND_NONBLOCK) != sizeof(noise))
		noise = (uint64_t)gettid();
	text_format(draft->tmp_name, sizeof(draft->tmp_name), DIR_TMP_PREFIX "%" PRIx64 "%" PRIx64,
	            (uint64_t)clock_wall(), noise);
}

/* The file gets no permission that its directory lacks. */
static int create_once(struct draft *draft)
{
	struct stat parent;
	int err = dir_open_parent(draft->dir, draft->key, true, &draft->parent_fd, &draft->leaf);

	if (err)
		return err;
	if (fstat(draft->parent_fd, &parent) == 0)
		draft->fd = openat(draft->parent_fd, draft->tmp_name,
		                   O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
		                   parent.st_mode & DEFFILEMODE);
	if (draft->fd >= 0)
		return 0;
	err = -errno;
	close(draft->parent_fd);
	return err;
}

static int create(struct draft *draft)
{
	int err = -ENOENT;

	draft->fd = -1;
	for (int i = 0; i < CREATE_ATTEMPTS && (err == -ENOENT || err == -ESTALE); i++)
		err = create_once(draft);
	return fail(draft, err);
}

static int fill(struct draft *draft)
{
	uint64_t size = draft->object.size;
	void *buffer = remote_chunk_new(size);
	int err = buffer ? 0 : -ENOMEM;

	while (!err && draft->written < size) {
		size_t length = min_u64(REMOTE_CHUNK, size - draft->written);

		err = remote_cancelled(draft->call->cancel, &draft->call->problem);
		if (!err)
			err = draft->fill(draft, draft->written, buffer, length);
		if (err)
			break;
		draft->written += length;
		meter_progress(&draft->dir->remote.meter);
		if (draft->written % SYNC_EVERY == 0 && fdatasync(draft->fd))
			err = fail(draft, -errno);
	}
	remote_chunk_free(buffer, size);
	return err;
}

/*
 * Inode numbers are reused and file times move in ticks, so two versions could share an etag.
 * Hence the time gets true nanoseconds. It stays the file server's where our clock disagrees.
 */
static int stamp(struct draft *draft)
{
	struct remote_tags tags = draft->object.tags;
	struct stat status;

	if (fstat(draft->fd, &status))
		return -errno;
	dir_describe(&status, &draft->object);
	int64_t theirs = draft->object.mtime, ours = clock_wall();
	int64_t time =
	        llabs(theirs - ours) < 2 * SECOND ? ours : theirs + ours % (10 * MILLISECOND);
	const struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {time / SECOND, time % SECOND}};

	meter_saw_clock(&draft->dir->remote.meter, theirs);
	(void)futimens(draft->fd, times); /* a share that squashes owners may refuse */
	if (fstat(draft->fd, &status))
		return -errno;
	dir_describe(&status, &draft->object);
	draft->object.tags = tags;
	dir_store_tags(draft->fd, &draft->object);
	return 0;
}

static int move_into_place(const struct draft *draft)
{
	const char *name = dir_file_name(draft->leaf);
	int fd = draft->parent_fd;

	if (renameat(fd, draft->tmp_name, fd, name) == 0)
		return 0;
	/* Only an empty directory gives way. */
	if (errno != EISDIR || unlinkat(fd, name, AT_REMOVEDIR))
		return -errno;
	return renameat(fd, draft->tmp_name, fd, name) ? -errno : 0;
}

/* Closes the tmp file, whatever the result. */
static int publish(struct draft *draft)
{
	int err = stamp(draft);

	if (!err && fsync(draft->fd))
		err = -errno;
	/* Some network filesystems report a lost write or an exceeded quota only here. */
	if (close(draft->fd) && !err)
		err = -errno;
	if (err)
		return fail(draft, err);
	err = remote_cancelled(draft->call->cancel, &draft->call->problem);
	if (err)
		return err;
	err = move_into_place(draft);
	if (!err)
		err = dir_sync(draft->parent_fd);
	err = fail(draft, err);
	/* NFS can report a failure of a rename that was carried out. */
	draft->call->in_doubt = err == -EAGAIN;
	return err;
}

/* Sets `clean` unless a tmp file is left behind. */
static int write_draft(struct draft *draft, bool *clean)
{
	int err = create(draft);

	*clean = true;
	if (err)
		return err;
	err = fill(draft);
	if (err)
		close(draft->fd);
	else
		err = publish(draft);
	if (err)
		*clean = unlinkat(draft->parent_fd, draft->tmp_name, 0) == 0 || errno == ENOENT;
	close(draft->parent_fd);
	if (err)
		(void)dir_prune(draft->dir, draft->key); /* the first error is the one to report */
	return err;
}

static int store(struct draft *draft, const struct remote_journal *journal,
                 struct remote_object *out)
{
	const char *slash = strrchr(draft->key, '/');
	bool clean;

	if (dir_name_is_reserved(slash ? slash + 1 : draft->key))
		return problem_set(
		        &draft->call->problem, -EINVAL,
		        "%s has a name that a file:// remote keeps for itself; rename it",
		        draft->key);
	name_tmp_file(draft);
	int err = journal ? journal->began(journal->context, draft->key, draft->tmp_name) : 0;

	if (err)
		return err;
	err = write_draft(draft, &clean);
	if (journal && clean)
		journal->ended(journal->context, draft->tmp_name);
	if (!err)
		*out = draft->object;
	return err;
}

static int fill_from_source(struct draft *draft, uint64_t offset, void *buffer, size_t length)
{
	const struct remote_source *source = draft->origin;
	struct remote_meter *meter = &draft->dir->remote.meter;

	meter_wait_end(meter);
	int err = source->read(source->context, offset, buffer, length);

	meter_wait_begin(meter);
	return err ? err : fail(draft, io_write_at(draft->fd, buffer, length, offset));
}

int dir_put(struct remote *remote, struct remote_call *call, const char *key,
            const struct remote_source *source, const struct remote_journal *journal,
            struct remote_object *out)
{
	struct draft draft = {.dir = dir_of(remote),
	                      .call = call,
	                      .key = key,
	                      .object = {.size = source->size, .tags = source->tags},
	                      .fill = fill_from_source,
	                      .origin = source};

	dir_begin(draft.dir);
	int err = store(&draft, journal, out);

	return dir_end(draft.dir, REMOTE_KIND_put, err, draft.written);
}

struct original {
	const char *key;
	int fd;
	struct remote_object object;
};

/* Lets the file server copy where it can, and carries whatever it leaves. */
static int fill_from_file(struct draft *draft, uint64_t offset, void *buffer, size_t length)
{
	const struct original *original = draft->origin;
	off_t from = (off_t)offset, to = from;
	ssize_t copied = copy_file_range(original->fd, &from, draft->fd, &to, length, 0);

	/* These may stand for earlier writes that were lost, which no later call would report. */
	if (copied < 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT))
		return fail(draft, -errno);
	size_t done = copied > 0 ? (size_t)copied : 0, got = 0;
	int err = io_read_at(original->fd, buffer, length - done, offset + done, &got);

	if (!err && done + got < length)
		return remote_stale(draft->call, original->key);
	if (!err)
		err = io_write_at(draft->fd, buffer, got, offset + done);
	if (err)
		return fail(draft, err);
	return dir_check_unchanged(draft->dir, draft->call, original->key, original->fd,
	                           &original->object);
}

int dir_copy(struct remote *remote, struct remote_call *call, const char *from,
             const struct remote_object *version, const char *to,
             const struct remote_journal *journal, struct remote_object *out)
{
	struct original original = {.key = from};
	struct draft draft = {.dir = dir_of(remote),
	                      .call = call,
	                      .key = to,
	                      .object = *version,
	                      .fill = fill_from_file,
	                      .origin = &original};

	dir_begin(draft.dir);
	int err = dir_open_object(draft.dir, call, from, version->etag, &original.fd,
	                          &original.object);

	if (!err)
		err = store(&draft, journal, out);
	if (original.fd >= 0)
		close(original.fd);
	return dir_end(draft.dir, REMOTE_KIND_copy, err, 0);
}
