/*
 * The memory tier's state, shared by the files of this folder only.
 *
 * Lock order: cap_lock, a file's `opening`, then `lock` or folder_lock.
 */
#pragma once

#include "backends/memory/memory.h"
#include "backends/memory/recycler.h"
#include "util/list.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

struct memory {
	struct memory_facts facts;
	uint64_t owner;
	size_t idle_limit;
	struct recycler *recycler;
	/* Counting costs a system call, so it starts only when memory_times_full() is first used.
	 */
	atomic_bool counts_times_full;
	_Atomic uint64_t times_full;

	pthread_mutex_t folder_lock; /* guards changes of these three */
	atomic_int folder;
	int removed_folder;     /* the previous `folder`, which threads may still use, or -1 */
	atomic_uint generation; /* how often the folder has been recreated */

	atomic_bool loss_noticed;

	pthread_mutex_t lock; /* guards idle, and each file's fd, users and link */
	struct list idle;     /* open files with no user, oldest first */
	size_t idle_count;

	pthread_mutex_t cap_lock; /* guards capped, and the cap of each file on it */
	struct list capped;
};

struct memory_file {
	struct memory *memory;
	uint64_t id;
	struct list link; /* in `idle` exactly while the file is open and has no user */
	int fd;           /* -1 while the file is not open */
	unsigned users;

	/* Guards `exists`, and keeps our own opens from breaking the lease of memory_is_shared().
	 */
	pthread_mutex_t opening;
	bool exists;
	atomic_bool lost;       /* an open found that someone had removed the file */
	atomic_uint generation; /* the folder's generation when the file was created */
	uint64_t initial_size;

	struct size_cap {
		struct list link;
		uint64_t size;
		bool violated; /* the file has been seen with another size */
	} cap;
};

struct memory_file_name {
	char text[20];
};

/* memory.c */

struct memory_file_name memory_file_name(uint64_t id);
/* A missing file is no error. The unused context lets this be a visitor for io_each_entry(). */
MUST_CHECK int memory_unlink(void *context, int folder, const char *name);
/* Recreates the folder if it has been removed. */
void memory_restore_folder(struct memory *memory);

/* space.c */

/* Advances memory_times_full() if the tmpfs has fewer than `wanted` bytes free. */
void memory_note_if_short(struct memory *memory, uint64_t wanted);
/*
 * Must be called before anything is freed. A private tmpfs that filled up stays full until we free
 * something, so checking at those moments misses nothing.
 */
void memory_note_if_full(struct memory *memory);
/* Frees as many recycled pages as memory_expect() has asked for. */
void memory_free_expected(struct memory *memory);

/* file.c */

/* Whether nobody else has the file open or mapped, which is when the kernel grants a write lease.
 */
bool memory_is_only_holder(int fd);

/* cap.c */

/* Enforces the file's cap, if it has one. Returns whether the cap has ever been violated. */
bool memory_check_cap(struct memory_file *file, bool then_remove);
void memory_enforce_caps(struct memory *memory);

static inline int quota_to_enospc(int err)
{
	return err == -EDQUOT ? -ENOSPC : err;
}
