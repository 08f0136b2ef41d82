/* The state and helpers that the files of this folder share. */
#pragma once

#include "backends/dir/dir.h"

#include <sys/stat.h>

/* For opening an object, which somebody may have swapped for a symlink or a special file. */
#define DIR_FILE_FLAGS (O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)

struct dir {
	struct remote remote;
	char root[PATH_MAX];
	atomic_uint abandoned; /* the threads that dir_run() has left behind */

	pthread_mutex_t lock; /* guards all below */
	dev_t device;         /* the root's device when last seen, or 0 before that */
	long filesystem_type;
	struct dir_cursor *cursors[DIR_CURSORS_MAX]; /* listings between two pages */
	uint64_t cursors_made;
};

static inline struct dir *dir_of(struct remote *remote)
{
	return CONTAINER_OF(remote, struct dir, remote);
}

/* These fail with a plain -errno, or with -ENXIO if the root is missing. */

/*
 * Opens the directory that the key is in, one name at a time and through no symlink. `leaf` gets
 * the rest of the key, after its last slash.
 */
MUST_CHECK int dir_open_parent(struct dir *dir, const char *key, bool create, int *fd,
                               const char **leaf);
MUST_CHECK int dir_open_child(int parent_fd, const char *name, int *fd);
/* Returns the name of the file for a key's leaf. An empty leaf means the marker. */
const char *dir_file_name(const char *leaf);
bool dir_name_is_reserved(const char *name);
MUST_CHECK int dir_sync(int fd);
/* Like dir_sync(), for a change that an earlier attempt may have made and failed to sync. */
MUST_CHECK int dir_sync_again(int fd);
/* dir_sync_again() of the deepest directory above the key that still exists. */
MUST_CHECK int dir_sync_nearest(struct dir *dir, const char *key);
/* Removes the directories above the key that have become empty. Fails if that cannot be synced. */
int dir_prune(struct dir *dir, const char *key);

/* Describes a file as an object, without its tags. */
void dir_describe(const struct stat *status, struct remote_object *out);
/* Describes an open directory's marker, or gives -ENOENT. An empty directory counts as one. */
MUST_CHECK int dir_describe_marker(int fd, struct remote_object *out);
/*
 * The checksum and the writer are stored as best they can be, and are valid only while the file's
 * size and mtime are unchanged. Attributes decide permissions, so their errors count.
 */
MUST_CHECK int dir_load_tags(int fd, struct remote_object *object);
int dir_load_tags_at(int parent_fd, const char *name, struct remote_object *object);
void dir_store_tags(int fd, const struct remote_object *object);
MUST_CHECK int dir_store_attributes(int fd, const struct remote_object *object);

/* Turns a plain -errno into one of remote.h, and sets the problem. */
int dir_fail(const struct dir *dir, struct remote_call *call, int err, const char *verb,
             const char *key);
/* These bracket every call, for the meter. dir_end() returns err. */
void dir_begin(struct dir *dir);
int dir_end(struct dir *dir, enum remote_kind kind, int err, uint64_t bytes);

/* The part of a call that makes system calls. Its state points to nothing of the caller's. */
struct dir_operation {
	size_t state_size;
	int (*run)(struct dir *dir, struct remote_call *call, void *state);
	/* Optional. Frees what the state holds, if run() has ended after its caller gave up. */
	void (*discard)(struct dir *dir, void *state);
};

bool dir_has_deadline(const struct remote_call *call);
/*
 * Runs an operation, but returns by the call's deadline even if the filesystem hangs. The operation
 * then goes on with a copy of the state, and the caller's is zeroed.
 */
MUST_CHECK int dir_run(struct dir *dir, struct remote_call *call,
                       const struct dir_operation *operation, void *state);

MUST_CHECK int dir_put(struct remote *remote, struct remote_call *call, const char *key,
                       const struct remote_source *source, const struct remote_journal *journal,
                       struct remote_object *out);
MUST_CHECK int dir_copy(struct remote *remote, struct remote_call *call, const char *from,
                        const struct remote_object *version, bool retagged, const char *to,
                        const struct remote_journal *journal, struct remote_object *out);
MUST_CHECK int dir_list(struct remote *remote, struct remote_call *call,
                        struct remote_listing *listing);
void dir_close_cursors(struct dir *dir);
/* Fails as remote.h says if the folder is on a share that /etc/fstab lists, and is not mounted. */
MUST_CHECK int dir_check_fstab(const struct dir *dir, struct remote_call *call);

/*
 * These two fail as remote.h says. `etag` is optional, and a marker gives an `fd` of -1.
 * dir_check_unchanged() fails if the file was rewritten in place since it was opened.
 */
MUST_CHECK int dir_open_object(struct dir *dir, struct remote_call *call, const char *key,
                               const char *etag, int *fd, struct remote_object *out);
MUST_CHECK int dir_check_unchanged(struct dir *dir, struct remote_call *call, const char *key,
                                   int fd, const struct remote_object *object);
