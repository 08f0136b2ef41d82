/*
 * The memory tier: a folder on a tmpfs, with one sparse file for each cached file. The files
 * outlive a crashed daemon and can be handed to the kernel and to clients. Every call is
 * thread-safe.
 */
#pragma once

#include "util/problem.h"

#include <limits.h>

struct memory;
struct memory_file;

struct memory_config {
	const char *disk_dir;   /* the private tmpfs is mounted inside it */
	const char *memory_dir; /* optional: a tmpfs folder to use instead */
	const char *previous;   /* optional: where the last run kept its files */
	uint64_t owner;         /* tells this daemon's folder from others' */
	bool new_owner;         /* the catalog is new, so any files in the folder are stale */
	uint64_t size;
};

struct memory_facts {
	char path[PATH_MAX];
	uint32_t page_size; /* the unit in which the tmpfs allocates */
	bool survived;      /* the last run's files are here, so there was no reboot */
	bool bounded;       /* the kernel enforces the size */
	bool leases;        /* memory_is_shared() works */
	bool huge_pages;
	char huge_pages_why[160];
};

/*
 * Whether a crashed run has left files for this owner. A folder outside the disk folder does not
 * count if it is in use, or with `is_copy`, since it then belongs to the original.
 */
bool memory_survives(const struct memory_config *config, bool is_copy);
MUST_CHECK int memory_open(const struct memory_config *config, struct memory **out,
                           struct problem *problem);
/* With `discard`, removes the files and the folder too. Every memory_file is freed by then. */
void memory_close(struct memory *memory, bool discard);
const struct memory_facts *memory_facts(const struct memory *memory);
/* Records that the folder and the catalog agree, so that the next start may trust the folder. */
MUST_CHECK int memory_mark_valid(struct memory *memory);
/* The tier keeps a number that grows with each commit, to show a catalog that has lost some. */
void memory_set_mark(struct memory *memory, uint64_t mark);
uint64_t memory_mark(const struct memory *memory);
/* It also keeps a list of the files whose rows the next start must not believe. */
MUST_CHECK int memory_withdraw(struct memory *memory, uint64_t ino);
MUST_CHECK int memory_each_withdrawn(struct memory *memory,
                                     int (*visit)(void *context, uint64_t ino), void *context);
MUST_CHECK int memory_forget_withdrawn(struct memory *memory);
/* Removes each file for which `wanted` returns 0, and stops at one for which it gives an error. */
MUST_CHECK int memory_sweep(struct memory *memory, int (*wanted)(void *context, uint64_t id),
                            void *context);

/* Gives the free bytes of the tmpfs, counting recycled pages as free. */
MUST_CHECK int memory_available(struct memory *memory, uint64_t *bytes);
/* Frees what no budget counts: recycled pages, and whatever clients have added to capped files. */
void memory_trim(struct memory *memory);
/*
 * Returns a counter that grows if the tmpfs has been full at any moment since an earlier call. If
 * it has grown, a write that bypassed the daemon may have failed.
 */
uint64_t memory_times_full(struct memory *memory);
/*
 * Whether someone has removed files, or the whole folder, since the last call with `acknowledge`.
 * The tier recreates the folder by itself. This makes no system call.
 */
bool memory_noticed_removals(struct memory *memory, bool acknowledge);

/*
 * Returns NULL without memory. It makes no system call: the file is created at its first use,
 * `size` bytes long.
 */
struct memory_file *memory_file_new(struct memory *memory, uint64_t id, uint64_t size);
/* Takes over a file that the last run left, without a system call. NULL without memory. */
struct memory_file *memory_file_existing(struct memory *memory, uint64_t id);
/* The same, after making sure of it. -ENOENT if it is gone. */
MUST_CHECK int memory_file_adopt(struct memory *memory, uint64_t id, struct memory_file **out);
/*
 * Frees the struct. With `remove` it unlinks the file, which is safe for those who hold or map it.
 */
void memory_file_free(struct memory_file *file, bool remove);
/*
 * Removes a file that takes `bytes`, but may keep its pages briefly for reuse (see recycler.h).
 * They need no budget, as long as each allocation is announced with memory_expect().
 */
void memory_file_recycle(struct memory_file *file, uint64_t bytes);
/*
 * Announces an allocation, without a system call. The next use of any file first frees that many
 * recycled bytes.
 */
void memory_expect(struct memory *memory, uint64_t bytes);
/* Frees the recycled pages that were not needed in time. Returns when to call again, or 0. */
int64_t memory_expire(struct memory *memory);
uint64_t memory_file_id(const struct memory_file *file);
/*
 * Whether someone else has unlinked the file, which then lasts only while it is open. This makes no
 * system call.
 */
bool memory_file_was_removed(const struct memory_file *file);
/* Whether the file is both unlinked and closed, so that reading or writing it gives -EIO. */
bool memory_file_is_lost(struct memory_file *file);

/* Gives the file's descriptor, which is valid until memory_release(). */
MUST_CHECK int memory_acquire(struct memory_file *file, int *fd);
void memory_release(struct memory_file *file);
/* Opens a separate descriptor, to be handed to the kernel or a client. */
MUST_CHECK int memory_reopen(struct memory_file *file, int flags, int *fd);
/* Whether anyone else holds or maps the file. If that cannot be found out, the answer is true. */
bool memory_is_shared(struct memory_file *file);

/*
 * Caps the size of a file that a client may write to. Nothing stops the client from growing it, so
 * it is truncated to `size` whenever a write or an allocation here finds the tmpfs full.
 */
void memory_cap_size(struct memory_file *file, uint64_t size);
/*
 * Removes the cap, unless the client still holds the file (-EBUSY). Returns -EINVAL in either case
 * if the client has changed the file's size.
 */
MUST_CHECK int memory_remove_cap(struct memory_file *file);

/* What lies past the end reads as zeros. A full tmpfs, or an exhausted quota, gives -ENOSPC. */
MUST_CHECK int memory_read(struct memory_file *file, void *data, size_t length, uint64_t offset);
MUST_CHECK int memory_write(struct memory_file *file, const void *data, size_t length,
                            uint64_t offset);
/*
 * Allocates pages without changing the size. They stay charged to this process's cgroup, whoever
 * fills them.
 */
MUST_CHECK int memory_allocate(struct memory_file *file, uint64_t offset, uint64_t length);
MUST_CHECK int memory_punch(struct memory_file *file, uint64_t offset, uint64_t length);
MUST_CHECK int memory_resize(struct memory_file *file, uint64_t size);
MUST_CHECK int memory_size(struct memory_file *file, uint64_t *size);
/* Gives the bytes that the file takes from the tmpfs. */
MUST_CHECK int memory_allocated(struct memory_file *file, uint64_t *bytes);
/* Gives the first allocated offset from `offset` on, or UINT64_MAX. */
MUST_CHECK int memory_next_data(struct memory_file *file, uint64_t offset, uint64_t *data);
