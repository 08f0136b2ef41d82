/*
 * A file's lifetime and its descriptor. The file is created at its first use. There may be more
 * files than the process can have open, so descriptors without a user are kept in an LRU list.
 */
#include "backends/memory/private.h"
#include "util/blocking.h"
#include "util/log.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct memory_file *memory_file_new(struct memory *memory, uint64_t id, uint64_t size)
{
	struct memory_file *file = malloc(sizeof(*file));

	if (!file)
		return NULL;
	*file = (struct memory_file){.memory = memory,
	                             .id = id,
	                             .fd = -1,
	                             .initial_size = size,
	                             .generation = memory->generation};
	pthread_mutex_init(&file->opening, NULL);
	return file;
}

struct memory_file *memory_file_existing(struct memory *memory, uint64_t id)
{
	struct memory_file *file = memory_file_new(memory, id, 0);

	if (file)
		file->exists = true;
	return file;
}

int memory_file_adopt(struct memory *memory, uint64_t id, struct memory_file **out)
{
	if (faccessat(memory->folder, memory_file_name(id).text, F_OK, 0))
		return -errno;
	*out = memory_file_existing(memory, id);
	return *out ? 0 : -ENOMEM;
}

/* Takes the file off the idle list. Returns its descriptor, or -1 if it is not open. */
static int add_user(struct memory_file *file)
{
	struct memory *memory = file->memory;

	pthread_mutex_lock(&memory->lock);
	memory->idle_count -= list_linked(&file->link);
	list_remove(&file->link);
	file->users++;
	int fd = file->fd;

	pthread_mutex_unlock(&memory->lock);
	return fd;
}

static void free_file(struct memory_file *file, bool remove, uint64_t recycle_bytes)
{
	memory_note_if_full(file->memory);
	if (file->cap.size)
		memory_check_cap(file, true);
	int fd = add_user(file);
	int err = remove && file->exists ? memory_unlink(NULL, file->memory->folder,
	                                                 memory_file_name(file->id).text)
	                                 : 0;

	if (err)
		log_warn("cannot remove a file of the memory tier: %s", strerror(-err));
	if (fd >= 0)
		recycler_add(file->memory->recycler, fd, recycle_bytes);
	pthread_mutex_destroy(&file->opening);
	free(file);
}

void memory_file_free(struct memory_file *file, bool remove)
{
	free_file(file, remove, 0);
}

void memory_file_recycle(struct memory_file *file, uint64_t bytes)
{
	assert_may_block();
	free_file(file, true, bytes);
}

uint64_t memory_file_id(const struct memory_file *file)
{
	return file->id;
}

bool memory_file_was_removed(const struct memory_file *file)
{
	return file->lost || file->generation != file->memory->generation;
}

bool memory_file_is_lost(struct memory_file *file)
{
	int fd;

	if (!memory_acquire(file, &fd))
		memory_release(file);
	return file->lost;
}

/* Uses O_EXCL, because truncating an older file of this name would change it for its holders. */
static int create_file(struct memory_file *file, int *fd)
{
	const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
	struct memory *memory = file->memory;

	*fd = openat(memory->folder, memory_file_name(file->id).text, flags, 0600);
	if (*fd < 0 && errno == ENOENT) {
		memory_restore_folder(memory);
		*fd = openat(memory->folder, memory_file_name(file->id).text, flags, 0600);
	}
	if (*fd < 0)
		return errno == ENOENT || errno == EEXIST ? -EIO : quota_to_enospc(-errno);
	if (file->initial_size && ftruncate(*fd, (off_t)file->initial_size)) {
		int err = -errno;

		close(*fd);
		unlinkat(memory->folder, memory_file_name(file->id).text, 0);
		return err;
	}
	file->exists = true;
	file->generation = memory->generation;
	return 0;
}

/*
 * The caller holds `opening`. A file that went missing is an error: recreating it would serve zeros
 * in place of its data.
 */
static int open_file(struct memory_file *file, int flags, int *fd)
{
	if (!file->exists)
		return create_file(file, fd);
	*fd = openat(file->memory->folder, memory_file_name(file->id).text, flags | O_CLOEXEC);
	if (*fd >= 0 || errno != ENOENT)
		return *fd < 0 ? -errno : 0;
	memory_restore_folder(file->memory);
	return -ENOENT;
}

int memory_acquire(struct memory_file *file, int *fd)
{
	struct memory *memory = file->memory;
	int err = 0;

	memory_free_expected(memory);
	*fd = add_user(file);
	if (*fd >= 0)
		return 0;
	pthread_mutex_lock(&file->opening);
	/* With a user, fd changes only under both locks, so either lock suffices to read it. */
	*fd = file->fd;
	if (*fd < 0)
		err = open_file(file, O_RDWR, fd);
	pthread_mutex_lock(&memory->lock);
	if (err)
		file->users--;
	else
		file->fd = *fd;
	pthread_mutex_unlock(&memory->lock);
	pthread_mutex_unlock(&file->opening);
	if (err == -ENOENT && !atomic_exchange(&file->lost, true))
		memory->loss_noticed = true;
	return err == -ENOENT ? -EIO : err;
}

void memory_release(struct memory_file *file)
{
	struct memory *memory = file->memory;
	int to_close = -1;

	pthread_mutex_lock(&memory->lock);
	assert(file->users > 0);
	if (!--file->users) {
		list_append(&memory->idle, &file->link);
		memory->idle_count++;
	}
	if (memory->idle_count > memory->idle_limit) {
		struct memory_file *oldest =
		        CONTAINER_OF(list_shift(&memory->idle), struct memory_file, link);

		memory->idle_count--;
		to_close = oldest->fd;
		oldest->fd = -1;
	}
	pthread_mutex_unlock(&memory->lock);
	if (to_close >= 0)
		close(to_close);
}

int memory_reopen(struct memory_file *file, int flags, int *fd)
{
	memory_free_expected(file->memory);
	pthread_mutex_lock(&file->opening);
	int err = open_file(file, flags, fd);

	pthread_mutex_unlock(&file->opening);
	return err == -ENOENT ? -EIO : err;
}

bool memory_is_only_holder(int fd)
{
	/* An open during the lease signals us, so choose a signal that is ignored by default. */
	return !fcntl(fd, F_SETSIG, SIGURG) && !fcntl(fd, F_SETLEASE, F_WRLCK) &&
	       !fcntl(fd, F_SETLEASE, F_UNLCK);
}

bool memory_is_shared(struct memory_file *file)
{
	int fd;

	if (memory_acquire(file, &fd))
		return !file->lost;
	pthread_mutex_lock(&file->opening);
	bool shared = !memory_is_only_holder(fd);

	pthread_mutex_unlock(&file->opening);
	memory_release(file);
	return shared;
}
