/* Opening a folder as a remote, and the calls that read and delete. */
#include "backends/dir/private.h"

#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/vfs.h>
#include <unistd.h>

/* A read this small is still in the processor's cache when the sink copies it. */
#define READ_STEP (256 * KIB)

static int dir_open(struct remote *remote, const char *location, const struct remote_config *config,
                    struct problem *problem)
{
	struct dir *dir = dir_of(remote);
	const char *path = remote_folder(config->url);

	pthread_mutex_init(&dir->lock, NULL);
	if (!path)
		return problem_set(
		        problem, -EINVAL,
		        "a folder's URL has three slashes and an absolute path: file:///%s",
		        *location ? location : "dir");
	dir->root[0] = '/';
	if (!remote_tidy_path(dir->root + 1, sizeof(dir->root) - 1, path))
		return problem_set(problem, -EINVAL, "the remote's path is over %d bytes",
		                   PATH_MAX);
	text_format(remote->url, sizeof(remote->url), "file://%s", dir->root);
	remote->key_room = REMOTE_KEY_MAX;
	/* Start from the time, so that no token of an earlier run matches a new cursor. */
	dir->cursors_made = (uint64_t)clock_wall();
	return 0;
}

static void dir_close(struct remote *remote)
{
	dir_close_cursors(dir_of(remote));
	pthread_mutex_destroy(&dir_of(remote)->lock);
}

int dir_fail(const struct dir *dir, struct remote_call *call, int err, const char *verb,
             const char *key)
{
	const char *advice = "";
	int meaning = -EAGAIN;

	if (err == -ENXIO)
		return problem_set(&call->problem, err,
		                   "there is no folder %s, or its share is not mounted; "
		                   "create or mount it, or check --remote",
		                   dir->root);
	if (err == -EACCES || err == -EPERM || err == -EROFS) {
		meaning = -EACCES;
		advice = "; check its permissions and how it is mounted";
	} else if (err == -ENOTDIR || err == -EISDIR || err == -ENOTEMPTY || err == -EEXIST) {
		meaning = -EINVAL;
		advice = "; something else in the folder is in the way";
	} else if (err == -ENAMETOOLONG || err == -EILSEQ || err == -EINVAL || err == -EFBIG) {
		meaning = -EINVAL;
	} else if (err == -ENOMEM) {
		meaning = err;
	} else if (err == -ENOSPC || err == -EDQUOT) {
		call->full = true;
	}
	return problem_set(&call->problem, meaning, "cannot %s %s/%s: %s%s", verb, dir->root, key,
	                   strerror(-err), advice);
}

void dir_begin(struct dir *dir)
{
	meter_wait_begin(&dir->remote.meter);
}

int dir_end(struct dir *dir, enum remote_kind kind, int err, uint64_t bytes)
{
	struct remote_meter *meter = &dir->remote.meter;
	bool good = !err || err == -ENOENT || err == -ESTALE || err == -EFBIG;

	meter_wait_end(meter);
	meter_count(meter, kind, !good, kind == REMOTE_KIND_put ? bytes : 0,
	            kind == REMOTE_KIND_get ? bytes : 0);
	if (good)
		meter_good_reply(meter);
	return err;
}

/* The address has no device number, because that of an NFS mount changes at each boot. */
static int read_address(struct dir *dir, struct remote_call *call, void *out)
{
	struct statfs filesystem;
	struct stat status;
	const char *leaf;
	int fd, err = dir_open_parent(dir, "", false, &fd, &leaf);

	if (err)
		return dir_fail(dir, call, err, "open", "");
	if (fstat(fd, &status) || fstatfs(fd, &filesystem))
		err = dir_fail(dir, call, -errno, "open", "");
	else
		text_format(out, REMOTE_ADDRESS_SIZE, "filesystem type %lx, inode %ju",
		            (unsigned long)filesystem.f_type, (uintmax_t)status.st_ino);
	close(fd);
	return err;
}

static int dir_address(struct remote *remote, struct remote_call *call,
                       char out[REMOTE_ADDRESS_SIZE])
{
	static const struct dir_operation address = {REMOTE_ADDRESS_SIZE, read_address, NULL};

	return dir_run(dir_of(remote), call, &address, out);
}

static int probe_root(struct dir *dir, struct remote_call *call, void *state)
{
	const char *leaf;
	int fd;

	(void)state;
	dir_begin(dir);
	int err = dir_open_parent(dir, "", false, &fd, &leaf);

	if (err)
		return dir_end(dir, REMOTE_KIND_list, dir_fail(dir, call, err, "open", ""), 0);
	close(fd);
	err = dir_check_fstab(dir, call);
	return dir_end(dir, REMOTE_KIND_list, err, 0);
}

static int dir_probe(struct remote *remote, struct remote_call *call)
{
	static const struct dir_operation probe = {0, probe_root, NULL};

	return dir_run(dir_of(remote), call, &probe, &(char){0});
}

/* Whether an error of a look-up means that there is no such object. */
static bool is_absence(int err)
{
	return err == -ENOENT || err == -ENOTDIR || err == -ENAMETOOLONG || err == -EILSEQ;
}

static int find_file(int parent_fd, const char *name)
{
	struct stat status;

	if (fstatat(parent_fd, name, &status, AT_SYMLINK_NOFOLLOW))
		return -errno;
	return S_ISREG(status.st_mode) ? 0 : -ENOENT;
}

static int open_file(int parent_fd, const char *name, int *fd, struct remote_object *out)
{
	struct stat status;
	/* Check the type first, because merely opening a device or a fifo has side effects. */
	int err = dir_name_is_reserved(name) ? -ENOENT : find_file(parent_fd, name);

	if (err)
		return err;
	*fd = openat(parent_fd, name, DIR_FILE_FLAGS);
	if (*fd < 0 || fstat(*fd, &status))
		return -errno;
	if (!S_ISREG(status.st_mode))
		return -ENOENT;
	dir_describe(&status, out);
	return dir_load_tags(*fd, out);
}

static int head_marker(int fd, struct remote_object *out)
{
	int err = dir_describe_marker(fd, out);

	if (err)
		return err;
	err = find_file(fd, DIR_MARKER);
	/* An empty directory counts as a marker that has no tags. */
	out->has_all_tags = err == -ENOENT;
	return err == -ENOENT ? 0 : err ? err : dir_load_tags_at(fd, DIR_MARKER, out);
}

int dir_open_object(struct dir *dir, struct remote_call *call, const char *key, const char *etag,
                    int *fd, struct remote_object *out)
{
	const char *leaf;
	int parent_fd, err = dir_open_parent(dir, key, false, &parent_fd, &leaf);

	*fd = -1;
	if (!err) {
		err = *leaf ? open_file(parent_fd, leaf, fd, out) : head_marker(parent_fd, out);
		close(parent_fd);
	}
	if (is_absence(err))
		err = problem_set(&call->problem, -ENOENT, "%s is not in %s", key, dir->root);
	else if (err)
		err = dir_fail(dir, call, err, "open", key);
	else if (etag && strcmp(etag, out->etag) != 0)
		err = remote_stale(call, key);
	if (err && *fd >= 0) {
		close(*fd);
		*fd = -1;
	}
	return err;
}

int dir_check_unchanged(struct dir *dir, struct remote_call *call, const char *key, int fd,
                        const struct remote_object *object)
{
	struct remote_object now;
	struct stat status;

	if (fstat(fd, &status))
		return errno == ESTALE ? remote_stale(call, key)
		                       : dir_fail(dir, call, -errno, "read", key);
	dir_describe(&status, &now);
	return strcmp(now.etag, object->etag) == 0 ? 0 : remote_stale(call, key);
}

/* The state of a head, or of a get of a whole object into memory. */
struct fetch {
	char key[REMOTE_KEY_MAX + 1];
	uint64_t limit;
	struct remote_object object;
	char *data;
};

static int head_object(struct dir *dir, struct remote_call *call, void *state)
{
	struct fetch *fetch = state;
	int fd;

	dir_begin(dir);
	int err = dir_open_object(dir, call, fetch->key, NULL, &fd, &fetch->object);

	if (fd >= 0)
		close(fd);
	return dir_end(dir, REMOTE_KIND_head, err, 0);
}

static int dir_head(struct remote *remote, struct remote_call *call, const char *key,
                    struct remote_object *out)
{
	static const struct dir_operation head = {sizeof(struct fetch), head_object, NULL};
	struct fetch fetch = {0};

	text_copy(fetch.key, sizeof(fetch.key), key);
	int err = dir_run(dir_of(remote), call, &head, &fetch);

	*out = fetch.object;
	return err;
}

struct reading {
	struct dir *dir;
	struct remote_call *call;
	const struct remote_range *range;
	const struct remote_object *object;
	int fd;
	uint64_t length, done;
};

/* Checks the version between the read and the sink, so the sink never sees another's bytes. */
static int deliver_step(struct reading *reading, void *buffer)
{
	const struct remote_range *range = reading->range;
	struct remote_meter *meter = &reading->dir->remote.meter;
	size_t wanted = min_u64(READ_STEP, reading->length - reading->done), got = 0;
	uint64_t offset = range->offset + reading->done;
	int err = io_read_at(reading->fd, buffer, wanted, offset, &got);

	if (err == -ESTALE || (!err && got < wanted))
		return remote_stale(reading->call, range->key);
	if (err)
		return dir_fail(reading->dir, reading->call, err, "read", range->key);
	err = dir_check_unchanged(reading->dir, reading->call, range->key, reading->fd,
	                          reading->object);
	if (err)
		return err;
	reading->done += got;
	meter_progress(meter);
	meter_wait_end(meter);
	err = range->sink->write(range->sink->context, offset, buffer, got);
	meter_wait_begin(meter);
	return err;
}

static int deliver(struct reading *reading)
{
	const struct remote_range *range = reading->range;
	struct remote_call *call = reading->call;
	uint64_t size = reading->object->size;

	if (!range->etag && size > range->length)
		return problem_set(&call->problem, -EFBIG, "%s is larger than expected",
		                   range->key);
	reading->length = range->etag ? range->length : size;
	if (range->offset + reading->length > size)
		return remote_stale(call, range->key);
	void *buffer = malloc(min_u64(READ_STEP, reading->length + 1));
	int err = buffer ? 0 : -ENOMEM;

	while (!err && reading->done < reading->length) {
		err = remote_cancelled(call->cancel, &call->problem);
		if (!err)
			err = deliver_step(reading, buffer);
	}
	free(buffer);
	return err == -ESTALE && !range->etag ? -EAGAIN : err;
}

static int get_range(struct dir *dir, struct remote_call *call, const struct remote_range *range,
                     struct remote_object *out)
{
	struct reading reading = {.dir = dir, .call = call, .range = range, .object = out};

	dir_begin(reading.dir);
	int err = dir_open_object(reading.dir, call, range->key, range->etag, &reading.fd, out);

	if (!err)
		err = deliver(&reading);
	if (reading.fd >= 0)
		close(reading.fd);
	return dir_end(reading.dir, REMOTE_KIND_get, err, reading.done);
}

static int keep_bytes(void *context, uint64_t offset, const void *data, size_t length)
{
	struct fetch *fetch = context;

	if (!fetch->data && !(fetch->data = malloc(fetch->object.size)))
		return -ENOMEM;
	memcpy(fetch->data + offset, data, length);
	return 0;
}

static int get_object(struct dir *dir, struct remote_call *call, void *state)
{
	struct fetch *fetch = state;
	struct remote_sink sink = {keep_bytes, fetch};
	struct remote_range range = {.key = fetch->key, .length = fetch->limit, .sink = &sink};

	return get_range(dir, call, &range, &fetch->object);
}

static void discard_fetch(struct dir *dir, void *state)
{
	(void)dir;
	free(((struct fetch *)state)->data);
}

/* Only a whole object, which is small, is got by a deadline. A range has a worker to itself. */
static int dir_get(struct remote *remote, struct remote_call *call,
                   const struct remote_range *range, struct remote_object *out)
{
	static const struct dir_operation get = {sizeof(struct fetch), get_object, discard_fetch};

	if (range->etag || !dir_has_deadline(call))
		return get_range(dir_of(remote), call, range, out);
	struct fetch fetch = {.limit = range->length};

	text_copy(fetch.key, sizeof(fetch.key), range->key);
	int err = dir_run(dir_of(remote), call, &get, &fetch);

	*out = fetch.object;
	if (!err && fetch.data)
		err = range->sink->write(range->sink->context, 0, fetch.data, out->size);
	free(fetch.data);
	return err;
}

static int unlink_file(int parent_fd, const char *name)
{
	int err = find_file(parent_fd, name);

	return !err && unlinkat(parent_fd, name, 0) ? -errno : err;
}

static int deletion_result(struct dir *dir, struct remote_call *call, const char *key, int err)
{
	return !err || is_absence(err) ? 0 : dir_fail(dir, call, err, "delete", key);
}

/* Removes keys of one directory. They share one fsync, and none succeeds without it. */
static void remove_siblings(struct dir *dir, struct remote_call *call, const char *const *keys,
                            size_t count, int *results)
{
	bool may_be_empty = false, already_gone = false;
	const char *first_leaf;
	int fd, shared_err = dir_open_parent(dir, keys[0], false, &fd, &first_leaf);

	for (size_t i = 0; i < count; i++) {
		const char *leaf = keys[i] + (first_leaf - keys[0]);

		results[i] = remote_cancelled(call->cancel, &call->problem);
		if (results[i] || shared_err || dir_name_is_reserved(leaf))
			continue;
		int err = unlink_file(fd, dir_file_name(leaf));

		may_be_empty |= !err || !*leaf;
		already_gone |= err == -ENOENT;
		results[i] = deletion_result(dir, call, keys[i], err);
		meter_progress(&dir->remote.meter);
	}
	if (!shared_err) {
		shared_err = already_gone ? dir_sync_again(fd) : dir_sync(fd);
		close(fd);
	} else if (shared_err == -ENOENT) {
		/* An earlier attempt may have removed the directory, and failed to sync that. */
		shared_err = dir_sync_nearest(dir, keys[0]);
	}
	int prune_err = may_be_empty ? dir_prune(dir, keys[0]) : 0;

	for (size_t i = 0; i < count; i++)
		if (!results[i])
			results[i] = deletion_result(dir, call, keys[i],
			                             shared_err ? shared_err : prune_err);
	meter_progress(&dir->remote.meter);
}

static bool are_siblings(const char *a, const char *b)
{
	const char *slash = strrchr(a, '/');
	size_t length = slash ? (size_t)(slash - a) + 1 : 0;

	return strncmp(a, b, length) == 0 && !strchr(b + length, '/');
}

static void dir_remove(struct remote *remote, struct remote_call *call, const char *const *keys,
                       const char *const *etags, size_t count, int *results)
{
	struct dir *dir = dir_of(remote);
	int first = 0;

	(void)etags;
	dir_begin(dir);
	for (size_t at = 0, end; at < count; at = end) {
		end = at + 1;
		if (results[at] != REMOVE_PENDING)
			continue;
		while (end < count && results[end] == REMOVE_PENDING &&
		       are_siblings(keys[at], keys[end]))
			end++;
		remove_siblings(dir, call, keys + at, end - at, results + at);
		for (size_t i = at; i < end && !first; i++)
			first = results[i];
	}
	dir_end(dir, REMOTE_KIND_delete, first, 0);
}

/* An upload's id is the name of its tmp file. */
static int dir_abort(struct remote *remote, struct remote_call *call, const char *key,
                     const char *upload_id)
{
	struct dir *dir = dir_of(remote);
	const char *leaf;
	int fd;

	if (!text_starts_with(upload_id, DIR_TMP_PREFIX) || strchr(upload_id, '/'))
		return 0;
	dir_begin(dir);
	int err = dir_open_parent(dir, key, false, &fd, &leaf);

	if (!err) {
		err = unlink_file(fd, upload_id);
		close(fd);
	}
	if (!err)
		err = dir_prune(dir, key);
	return dir_end(dir, REMOTE_KIND_delete, deletion_result(dir, call, key, err), 0);
}

const struct remote_ops dir_ops = {
        .scheme = REMOTE_FILE_SCHEME,
        .size = sizeof(struct dir),
        .open = dir_open,
        .close = dir_close,
        .address = dir_address,
        .probe = dir_probe,
        .head = dir_head,
        .get = dir_get,
        .put = dir_put,
        .copy = dir_copy,
        .remove = dir_remove,
        .list = dir_list,
        .abort = dir_abort,
};
