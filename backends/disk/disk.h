/*
 * The folder of one drive of the disk tier:
 *
 *   data/XX/INO-ID   a disk file, with those saved pages of one file that are on this drive
 *   data/slabs/0-ID  a slab, with the saved bytes of many small files
 *   staging/ID.tmp   a link to a disk file, while it is being uploaded
 *   drive            its identity, once the tier has had more than one drive
 *   generation       on an extra drive, a number that the catalog has too
 *   used-by          on an extra drive, the disk folder that had it last
 *   new-drive        made by an operator, to have a blank folder take a missing drive's place
 *   probe            see probe.h
 *
 * queue.h reads and writes the data, directly where the filesystem allows. Every call is
 * thread-safe.
 */
#pragma once

#include "util/problem.h"

#define DISK_BLOCK 4096
#define MAX_DRIVES 64
#define DISK_IDENTITY_FILE "drive"
#define DISK_GENERATION_FILE "generation"
#define DISK_PROBE_FILE "probe"
#define DISK_USER_FILE "used-by"
#define DISK_NEW_DRIVE "new-drive"

struct disk;

struct disk_name {
	uint64_t ino, id; /* a slab has no inode number */
	bool staged;      /* its link in staging/ is meant */
};

struct disk_identity {
	uint64_t owner; /* the same for all drives of one tier */
	uint64_t drive; /* 0 for the one with the catalog */
};

struct disk_facts {
	bool direct_io;
	char direct_io_why[160];
	bool reliable_syncfs; /* DISK_SYNC_ALL reports a failure */
	uint64_t device;
};

/*
 * Creates and locks the folder, and touches nothing in it. `lock` is negative, or the disk_lock()
 * of an earlier process, which is then shared. Messages name the `option`, which must last.
 */
MUST_CHECK int disk_open(const char *path, const char *option, int lock, struct disk **out,
                         struct problem *problem);
/* The folder is locked for as long as any process holds a copy of this descriptor. */
int disk_lock(const struct disk *disk);
/* Makes the subfolders, empties staging/, and probes. Works on a full disk. */
MUST_CHECK int disk_prepare(struct disk *disk, struct problem *problem);
/* Every batch must have ended or been abandoned. It does not wait for the latter. */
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

/* -ENOENT if the folder, which need not be open, has none. */
MUST_CHECK int disk_read_identity(const char *path, struct disk_identity *out);
/* Replaces the identity in one step, durably, and leaves the drive with no generation. */
MUST_CHECK int disk_write_identity(struct disk *disk, const struct disk_identity *identity);
/* Gives 0 if the folder, which need not be open, has none. */
MUST_CHECK int disk_read_generation(const char *path, uint64_t *out);
/* Replaces the generation in one step, durably. */
MUST_CHECK int disk_write_generation(struct disk *disk, uint64_t generation);

/* Gives the identity to a folder that has DISK_NEW_DRIVE, and neither data nor an identity. */
MUST_CHECK int disk_adopt_blank(const char *path, const struct disk_identity *identity);
/* Removes all that tierfs has put in a closed drive's folder, if that has this identity. */
MUST_CHECK int disk_erase(const char *path, uint64_t drive);
/* Removes the links that uploads have left in staging/. */
MUST_CHECK int disk_clear_staging(struct disk *disk);

/* Visits every disk file and slab with its length, until `visit` returns nonzero. */
MUST_CHECK int disk_each(struct disk *disk,
                         int (*visit)(void *context, struct disk_name name, uint64_t length),
                         void *context);

/* Gives the free bytes of the filesystem, or 0 if it is nearly out of inodes. */
MUST_CHECK int disk_available(struct disk *disk, uint64_t *bytes);
/* Allocates a file of a few MiB, whose space the catalog can use when something fills the disk. */
void disk_take_ballast(struct disk *disk);
/* Frees half of the ballast. Returns whether there was any. */
bool disk_drop_ballast(struct disk *disk);
