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
	bool new_owner;         /* its catalog is new, so no file in the folder is its own */
	uint64_t size;
};

struct memory_facts {
	char path[PATH_MAX];
	uint32_t page_size; /* the unit in which the tmpfs allocates */
	bool survived;      /* the last run's files are here, so the machine has stayed up */
	bool bounded;       /* the kernel enforces the size */
	bool leases;        /* memory_is_shared() works */
	bool huge_pages;
	char huge_pages_why[160];
};

MUST_CHECK int memory_open(const struct memory_config *config, struct memory **out,
                           struct problem *problem);
/* With `discard`, removes the files and the folder too. Every memory_file is freed by then. */
void memory_close(struct memory *memory, bool discard);
const struct memory_facts *memory_facts(const struct memory *memory);
/* Says that the folder and the catalog agree, so that the next start may trust it. */
MUST_CHECK int memory_mark_valid(struct memory *memory);
/* Removes each file for which `wanted` returns 0, and stops at one for which it gives an error. */
MUST_CHECK int memory_sweep(struct memory *memory, int (*wanted)(void *context, uint64_t id),
                            void *context);

/* The bytes that the tmpfs can still give, counting recycled pages. */
MUST_CHECK int memory_available(struct memory *memory, uint64_t *bytes);
/* Frees what no budget counts: recycled pages, and whatever clients have added to fenced files. */
void memory_trim(struct memory *memory);
/*
 * A number that grows if the tmpfs has been full at any moment since an earlier call. It shows that
 * a write which the daemon did not see may have been refused.
 */
uint64_t memory_times_full(struct memory *memory);
/*
 * Whether files have been found removed, as with their folder, since the last call with
 * `acknowledge`. The folder is made again. Makes no system call.
 */
bool memory_noticed_removals(struct memory *memory, bool acknowledge);

/* Makes no system call: the first use creates the file, `size` bytes long. NULL without memory. */
struct memory_file *memory_file_new(struct memory *memory, uint64_t id, uint64_t size);
/* A file of the last run. -ENOENT if it is gone. */
MUST_CHECK int memory_file_adopt(struct memory *memory, uint64_t id, struct memory_file **out);
/* With `remove`, unlinks it, which is safe for those who still hold or map it. */
void memory_file_free(struct memory_file *file, bool remove);
/*
 * Removes a file of so many bytes, whose pages may stay for a moment, to be the next ones
 * allocated. They need no budget, as long as each allocation is announced with memory_expect().
 */
void memory_file_recycle(struct memory_file *file, uint64_t bytes);
/* Makes no system call: the next use of any file frees that much first. */
void memory_expect(struct memory *memory, uint64_t bytes);
/* Frees the recycled pages that nobody came for. Returns when to call again, or 0. */
int64_t memory_expire(struct memory *memory);
uint64_t memory_file_id(const struct memory_file *file);
/* Whether someone else has removed it, so that it lasts only while it is open. No system call. */
bool memory_file_was_removed(const struct memory_file *file);
/* Whether, beyond that, it is no longer open. Reading or writing it then gives -EIO. */
bool memory_file_is_lost(struct memory_file *file);

/* The file's descriptor, valid until memory_release(). A bounded number stay open in between. */
MUST_CHECK int memory_acquire(struct memory_file *file, int *fd);
void memory_release(struct memory_file *file);
/* A new descriptor, for someone else. */
MUST_CHECK int memory_reopen(struct memory_file *file, int flags, int *fd);
/* Whether anyone else holds or maps the file. In doubt, they do. */
bool memory_is_shared(struct memory_file *file);

/*
 * For a file that someone else may write to. Nothing stops their descriptor from growing it, so it
 * is cut back to `size` whenever a write or an allocation here finds the tmpfs full.
 */
void memory_fence(struct memory_file *file, uint64_t size);
/* Ends the fence. -EINVAL if they changed the file's size, and -EBUSY while they still hold it. */
MUST_CHECK int memory_take_back(struct memory_file *file);

/* What lies past the end reads as zeros. A full tmpfs, or an exhausted quota, gives -ENOSPC. */
MUST_CHECK int memory_read(struct memory_file *file, void *data, size_t length, uint64_t offset);
MUST_CHECK int memory_write(struct memory_file *file, const void *data, size_t length,
                            uint64_t offset);
/* Leaves the size as it is. The pages are charged to this process's cgroup, whoever fills them. */
MUST_CHECK int memory_allocate(struct memory_file *file, uint64_t offset, uint64_t length);
MUST_CHECK int memory_punch(struct memory_file *file, uint64_t offset, uint64_t length);
MUST_CHECK int memory_resize(struct memory_file *file, uint64_t size);
MUST_CHECK int memory_size(struct memory_file *file, uint64_t *size);
/* The bytes that it takes from the tmpfs. */
MUST_CHECK int memory_allocated(struct memory_file *file, uint64_t *bytes);
/* The first allocated offset from `offset` on, or UINT64_MAX. */
MUST_CHECK int memory_next_data(struct memory_file *file, uint64_t offset, uint64_t *data);
