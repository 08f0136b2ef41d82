/*
 * The disk folder: data/XX/INO-ID holds the saved pages of one file, and staging/ a tmp link to it
 * for each upload. I/O is direct where the filesystem allows. Every call is thread-safe.
 */
#pragma once

#include "util/problem.h"

#define DISK_BLOCK 4096

struct disk;
/* One thread's io_uring. NULL is valid everywhere, and means plain system calls. */
struct disk_ring;

struct disk_name {
	uint64_t ino, id;
};

struct disk_facts {
	bool direct_io;
	char direct_io_why[160];
	bool reliable_syncfs; /* disk_sync_all() reports a failure */
};

/*
 * Creates and locks the folder, and touches nothing in it. `lock` is negative, or the disk_lock()
 * of an earlier process, which is then shared.
 */
MUST_CHECK int disk_open(const char *path, int lock, struct disk **out, struct problem *problem);
/* The folder is locked for as long as any process holds a copy of this descriptor. */
int disk_lock(const struct disk *disk);
/* Makes the subfolders, empties staging/, and probes. Works on a full disk. */
MUST_CHECK int disk_prepare(struct disk *disk, struct problem *problem);
void disk_close(struct disk *disk);
const char *disk_path(const struct disk *disk);
const struct disk_facts *disk_facts(const struct disk *disk);
/* Finds out whether data/ holds any file. */
MUST_CHECK int disk_has_data(struct disk *disk, bool *has_data);
/*
 * Moves data/ and the NULL-terminated `names` into a new subfolder, and gives that folder's name.
 * This keeps what a damaged catalog referred to.
 */
MUST_CHECK int disk_set_aside(struct disk *disk, const char *const *names, char *folder,
                              size_t size);
/* Finds a subfolder that disk_set_aside() made, and that still has a data/ in it. */
bool disk_find_set_aside(struct disk *disk, char *folder, size_t size);

MUST_CHECK int disk_ring_open(struct disk_ring **out);
void disk_ring_close(struct disk_ring *ring);

/*
 * Buffers and offsets are aligned to DISK_BLOCK, and buffers have room for the length rounded up
 * to it. A read of a missing or short file gives -EIO.
 */
MUST_CHECK int disk_read(struct disk *disk, struct disk_ring *ring, struct disk_name name,
                         void *buffer, size_t length, uint64_t offset);
/*
 * Whether a read's error means that the stored bytes are bad, rather than a lack of resources or
 * permissions.
 */
bool disk_error_is_damage(int err);
MUST_CHECK int disk_write(struct disk *disk, struct disk_ring *ring, struct disk_name name,
                          void *buffer, size_t length, uint64_t offset);
MUST_CHECK int disk_punch(struct disk *disk, struct disk_name name, uint64_t offset,
                          uint64_t length);
MUST_CHECK int disk_remove(struct disk *disk, struct disk_name name);
/*
 * Makes a file's data and its name durable. After a failure, what was written since the last sync
 * must be written again: the kernel has given up on it, and the next sync would succeed.
 */
MUST_CHECK int disk_sync(struct disk *disk, struct disk_name name);
MUST_CHECK int disk_sync_all(struct disk *disk);

/* Links the file into staging/ and opens it, for disk_read_staged(). */
MUST_CHECK int disk_stage(struct disk *disk, struct disk_name name, int *fd);
MUST_CHECK int disk_read_staged(int fd, void *buffer, size_t length, uint64_t offset);
void disk_unstage(struct disk *disk, struct disk_name name, int fd);

/* Visits every data file with its length, until `visit` returns nonzero. */
MUST_CHECK int disk_each(struct disk *disk,
                         int (*visit)(void *context, struct disk_name name, uint64_t length),
                         void *context);

/* Gives the free bytes of the filesystem, or 0 if it is nearly out of inodes. */
MUST_CHECK int disk_available(struct disk *disk, uint64_t *bytes);
/* Allocates a file of a few MiB, whose space the catalog can use when something fills the disk. */
void disk_take_ballast(struct disk *disk);
/* Frees half of the ballast. Returns whether there was any. */
bool disk_drop_ballast(struct disk *disk);
