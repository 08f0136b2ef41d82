#include "backends/memory.h"

#include "backends/memory_folder.h"
#include "backends/memory_spares.h"
#include "util/io.h"
#include "util/list.h"
#include "util/log.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#define MAX_IDLE_DESCRIPTORS 4096
/* A tmpfs with less room than this counts as full: it may fill before it is looked at again. */
#define NEARLY_FULL (2 * MIB)
/* Whoever filled the tmpfs may do so again at once. */
#define ROOM_ATTEMPTS 8

struct memory {
	struct memory_facts facts;
	uint64_t owner;
	size_t idle_limit;
	struct spares *spares;
	atomic_bool counts_times_full;
	_Atomic uint64_t times_full;

	pthread_mutex_t folder_lock; /* guards changes of these three. Taken last. */
	atomic_int folder;
	int removed_folder;     /* other threads may still be using it; -1 if there is none */
	atomic_uint generation; /* how often the folder has been made again */

	atomic_bool loss_noticed;

	pthread_mutex_t lock; /* guards idle, and each file's fd, users and link */
	struct list idle;     /* open files with no user, oldest first */
	size_t idle_count;

	pthread_mutex_t fence_lock; /* guards fenced, and each file's fence. Taken first. */
	struct list fenced;
};

struct memory_file {
	struct memory *memory;
	uint64_t id;
	struct list link;
	int fd;
	unsigned users;

	pthread_mutex_t opening; /* guards exists; no open may meet our own lease. Before `lock`. */
	bool exists;
	atomic_bool lost;
	atomic_uint generation; /* of the folder in which it was made */
	uint64_t first_size;

	struct fence {
		struct list link;
		uint64_t size;
		bool broken;
	} fence;
};

struct file_name {
	char text[20];
};

static struct file_name name_of(uint64_t id)
{
	struct file_name name;

	text_format(name.text, sizeof(name.text), "%" PRIx64, id);
	return name;
}

/* A write lease is granted only while nobody else has the file open or mapped. */
static bool is_only_holder(int fd)
{
	/* An open during the lease signals us: choose a signal that does nothing by default. */
	return !fcntl(fd, F_SETSIG, SIGURG) && !fcntl(fd, F_SETLEASE, F_WRLCK) &&
	       !fcntl(fd, F_SETLEASE, F_UNLCK);
}

static bool probe_leases(int folder)
{
	int fd = openat(folder, "probe", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	bool works = fd >= 0 && is_only_holder(fd);

	if (fd >= 0)
		close(fd);
	return !unlinkat(folder, "probe", 0) && works;
}

int memory_open(const struct memory_config *config, struct memory **out, struct problem *problem)
{
	struct memory *memory = calloc(1, sizeof(*memory));
	struct rlimit descriptors;

	if (!memory)
		return problem_set(problem, -ENOMEM, "out of memory");
	int folder, err = memory_folder_open(config, &memory->facts, &folder, problem);

	if (err) {
		free(memory);
		return err;
	}
	memory->owner = config->owner;
	memory->folder = folder;
	memory->removed_folder = -1;
	pthread_mutex_init(&memory->folder_lock, NULL);
	memory->facts.leases = probe_leases(memory->folder);
	memory->idle_limit = getrlimit(RLIMIT_NOFILE, &descriptors)
	                             ? 64
	                             : min_u64(descriptors.rlim_cur / 4, MAX_IDLE_DESCRIPTORS);
	pthread_mutex_init(&memory->lock, NULL);
	list_init(&memory->idle);
	pthread_mutex_init(&memory->fence_lock, NULL);
	list_init(&memory->fenced);
	memory->spares = spares_create(config->size / 4, memory->idle_limit);
	if (!memory->spares) {
		memory_close(memory, false);
		return problem_set(problem, -ENOMEM, "out of memory");
	}
	*out = memory;
	return 0;
}

static int remove_entry(void *context, int folder, const char *name)
{
	(void)context;
	return unlinkat(folder, name, 0) && errno != ENOENT ? -errno : 0;
}

void memory_close(struct memory *memory, bool discard)
{
	int err = discard ? io_each_entry(memory->folder, ".", remove_entry, NULL) : 0;

	if (err && err != -ENOENT)
		log_warn("cannot empty the memory tier %s: %s", memory->facts.path, strerror(-err));
	if (memory->spares)
		spares_destroy(memory->spares);
	close(memory->folder);
	if (memory->removed_folder >= 0)
		close(memory->removed_folder);
	if (discard)
		memory_folder_remove(&memory->facts);
	pthread_mutex_destroy(&memory->lock);
	pthread_mutex_destroy(&memory->fence_lock);
	pthread_mutex_destroy(&memory->folder_lock);
	free(memory);
}

const struct memory_facts *memory_facts(const struct memory *memory)
{
	return &memory->facts;
}

int memory_mark_valid(struct memory *memory)
{
	return memory_folder_mark_valid(memory->folder);
}

static int free_bytes(struct memory *memory, uint64_t *bytes)
{
	struct statfs tmpfs;

	if (fstatfs(memory->folder, &tmpfs))
		return -errno;
	/* A tmpfs with no limit reports no blocks, or no inodes. */
	*bytes = tmpfs.f_files && !tmpfs.f_ffree ? 0
	         : tmpfs.f_blocks                ? tmpfs.f_bavail * (uint64_t)tmpfs.f_bsize
	                                         : INT64_MAX;
	return 0;
}

int memory_available(struct memory *memory, uint64_t *bytes)
{
	/* In this order, a spare that is freed meanwhile counts twice rather than not at all. */
	uint64_t spare = spares_bytes(memory->spares);
	int err = free_bytes(memory, bytes);

	*bytes += err ? 0 : spare;
	return err;
}

static void note_if_short_of(struct memory *memory, uint64_t wanted)
{
	uint64_t bytes = 0;

	if (memory->counts_times_full && (free_bytes(memory, &bytes) || bytes < wanted))
		memory->times_full++;
}

/* Called before anything is freed: a private tmpfs that is full stays full until then. */
static void note_if_full(struct memory *memory)
{
	note_if_short_of(memory, NEARLY_FULL);
}

uint64_t memory_times_full(struct memory *memory)
{
	memory->counts_times_full = true;
	note_if_full(memory);
	return memory->times_full;
}

static void free_expected_spares(struct memory *memory)
{
	if (!spares_are_owed(memory->spares))
		return;
	note_if_full(memory);
	spares_pay(memory->spares);
}

/* Makes the folder again if it has been removed. */
static void restore_folder(struct memory *memory)
{
	struct stat old;
	int folder;

	pthread_mutex_lock(&memory->folder_lock);
	if (!fstat(memory->folder, &old) && !old.st_nlink &&
	    !memory_folder_remake(&memory->facts, memory->owner, &folder)) {
		if (memory->removed_folder >= 0)
			close(memory->removed_folder);
		memory->removed_folder = memory->folder;
		memory->folder = folder;
		memory->generation++;
		memory->loss_noticed = true;
	}
	pthread_mutex_unlock(&memory->folder_lock);
}

bool memory_noticed_removals(struct memory *memory, bool acknowledge)
{
	return acknowledge ? atomic_exchange(&memory->loss_noticed, false) : memory->loss_noticed;
}

struct sweep {
	int (*wanted)(void *context, uint64_t id);
	void *context;
};

static int sweep_entry(void *context, int folder, const char *name)
{
	const struct sweep *sweep = context;
	uint64_t id = strtoull(name, NULL, 16);
	int wanted = strcmp(name, name_of(id).text) ? 1 : sweep->wanted(sweep->context, id);

	if (wanted)
		return wanted < 0 ? wanted : 0;
	return remove_entry(NULL, folder, name);
}

int memory_sweep(struct memory *memory, int (*wanted)(void *context, uint64_t id), void *context)
{
	struct sweep sweep = {wanted, context};

	return io_each_entry(memory->folder, ".", sweep_entry, &sweep);
}

struct memory_file *memory_file_new(struct memory *memory, uint64_t id, uint64_t size)
{
	struct memory_file *file = malloc(sizeof(*file));

	if (!file)
		return NULL;
	*file = (struct memory_file){.memory = memory,
	                             .id = id,
	                             .fd = -1,
	                             .first_size = size,
	                             .generation = memory->generation};
	pthread_mutex_init(&file->opening, NULL);
	return file;
}

int memory_file_adopt(struct memory *memory, uint64_t id, struct memory_file **out)
{
	if (faccessat(memory->folder, name_of(id).text, F_OK, 0))
		return -errno;
	*out = memory_file_new(memory, id, 0);
	if (!*out)
		return -ENOMEM;
	(*out)->exists = true;
	return 0;
}

/* Returns the descriptor, which is -1 if the file is not open. */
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

/*
 * With fence_lock held. Blocks can lie past the end too, and any truncation frees them. Holes can
 * hide them from the count, so the `last` time it is made in any case.
 */
static void enforce_fence(struct memory_file *file, bool last)
{
	struct fence *fence = &file->fence;
	struct stat found;
	int fd;

	if (memory_acquire(file, &fd)) {
		fence->broken |= last;
		return;
	}
	fence->broken |= fstat(fd, &found) || (uint64_t)found.st_size != fence->size;
	if ((last || fence->broken ||
	     (uint64_t)found.st_blocks * 512 >
	             round_up(fence->size, file->memory->facts.page_size)) &&
	    ftruncate(fd, (off_t)fence->size))
		log_warn("cannot cut back a file that a client has grown: %s", strerror(errno));
	memory_release(file);
}

/* Returns whether the fence has ever been broken. */
static bool check_fence(struct memory_file *file, bool then_remove)
{
	struct memory *memory = file->memory;

	pthread_mutex_lock(&memory->fence_lock);
	if (list_linked(&file->fence.link))
		enforce_fence(file, then_remove);
	if (then_remove)
		list_remove(&file->fence.link);
	bool broken = file->fence.broken;

	pthread_mutex_unlock(&memory->fence_lock);
	return broken;
}

static void free_file(struct memory_file *file, bool remove, uint64_t spare_bytes)
{
	note_if_full(file->memory);
	if (file->fence.size)
		check_fence(file, true);
	int fd = add_user(file);
	int err = remove && file->exists
	                  ? remove_entry(NULL, file->memory->folder, name_of(file->id).text)
	                  : 0;

	if (err)
		log_warn("cannot remove a file of the memory tier: %s", strerror(-err));
	if (fd >= 0)
		spares_add(file->memory->spares, fd, spare_bytes);
	pthread_mutex_destroy(&file->opening);
	free(file);
}

void memory_file_free(struct memory_file *file, bool remove)
{
	free_file(file, remove, 0);
}

void memory_file_recycle(struct memory_file *file, uint64_t bytes)
{
	free_file(file, true, bytes);
}

void memory_expect(struct memory *memory, uint64_t bytes)
{
	spares_expect(memory->spares, bytes);
}

int64_t memory_expire(struct memory *memory)
{
	if (spares_bytes(memory->spares))
		note_if_full(memory);
	return spares_expire(memory->spares);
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

static int no_space_for_quota(int err)
{
	return err == -EDQUOT ? -ENOSPC : err;
}

/* O_EXCL, as truncating an older file of this name would change it under those who hold it. */
static int create_file(struct memory_file *file, int *fd)
{
	const int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
	struct memory *memory = file->memory;

	*fd = openat(memory->folder, name_of(file->id).text, flags, 0600);
	if (*fd < 0 && errno == ENOENT) {
		restore_folder(memory);
		*fd = openat(memory->folder, name_of(file->id).text, flags, 0600);
	}
	if (*fd < 0)
		return errno == ENOENT || errno == EEXIST ? -EIO : no_space_for_quota(-errno);
	if (file->first_size && ftruncate(*fd, (off_t)file->first_size)) {
		int err = -errno;

		close(*fd);
		unlinkat(memory->folder, name_of(file->id).text, 0);
		return err;
	}
	file->exists = true;
	file->generation = memory->generation;
	return 0;
}

/* With `opening` held. A file that went missing is an error, never a fresh file of zeros. */
static int open_file(struct memory_file *file, int flags, int *fd)
{
	if (!file->exists)
		return create_file(file, fd);
	*fd = openat(file->memory->folder, name_of(file->id).text, flags | O_CLOEXEC);
	if (*fd >= 0 || errno != ENOENT)
		return *fd < 0 ? -errno : 0;
	restore_folder(file->memory);
	return -ENOENT;
}

int memory_acquire(struct memory_file *file, int *fd)
{
	struct memory *memory = file->memory;
	int err = 0;

	free_expected_spares(memory);
	*fd = add_user(file);
	if (*fd >= 0)
		return 0;
	pthread_mutex_lock(&file->opening);
	/* While there is a user, fd changes only under both locks. */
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
	int spare = -1;

	pthread_mutex_lock(&memory->lock);
	if (!--file->users) {
		list_append(&memory->idle, &file->link);
		memory->idle_count++;
	}
	if (memory->idle_count > memory->idle_limit) {
		struct memory_file *oldest =
		        CONTAINER_OF(list_shift(&memory->idle), struct memory_file, link);

		memory->idle_count--;
		spare = oldest->fd;
		oldest->fd = -1;
	}
	pthread_mutex_unlock(&memory->lock);
	if (spare >= 0)
		close(spare);
}

int memory_reopen(struct memory_file *file, int flags, int *fd)
{
	free_expected_spares(file->memory);
	pthread_mutex_lock(&file->opening);
	int err = open_file(file, flags, fd);

	pthread_mutex_unlock(&file->opening);
	return err == -ENOENT ? -EIO : err;
}

bool memory_is_shared(struct memory_file *file)
{
	int fd;

	if (memory_acquire(file, &fd))
		return !file->lost;
	pthread_mutex_lock(&file->opening);
	bool shared = !is_only_holder(fd);

	pthread_mutex_unlock(&file->opening);
	memory_release(file);
	return shared;
}

void memory_trim(struct memory *memory)
{
	note_if_full(memory);
	spares_free_all(memory->spares);
	pthread_mutex_lock(&memory->fence_lock);
	list_each (link, &memory->fenced)
		enforce_fence(CONTAINER_OF(link, struct memory_file, fence.link), false);
	pthread_mutex_unlock(&memory->fence_lock);
}

/* The budget said that there is room, so a full tmpfs holds something that the budget does not. */
static bool made_room(struct memory *memory, int err, int attempt)
{
	if (err != -ENOSPC || attempt == ROOM_ATTEMPTS)
		return false;
	memory_trim(memory);
	return true;
}

/* One that does not fit fills the tmpfs for a moment, until the kernel undoes it. */
static int allocate(struct memory *memory, int fd, uint64_t offset, uint64_t length)
{
	note_if_short_of(memory, length);
	int err =
	        TEMP_FAILURE_RETRY(fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
	                ? -errno
	                : 0;

	memory->times_full += err == -ENOSPC;
	return err;
}

int memory_allocate(struct memory_file *file, uint64_t offset, uint64_t length)
{
	int fd, attempt = 0, err = memory_acquire(file, &fd);

	if (err)
		return err;
	do
		err = allocate(file->memory, fd, offset, length);
	while (made_room(file->memory, err, ++attempt));
	memory_release(file);
	return no_space_for_quota(err);
}

void memory_fence(struct memory_file *file, uint64_t size)
{
	struct memory *memory = file->memory;

	pthread_mutex_lock(&memory->fence_lock);
	file->fence.size = size;
	list_append(&memory->fenced, &file->fence.link);
	pthread_mutex_unlock(&memory->fence_lock);
}

int memory_take_back(struct memory_file *file)
{
	bool shared = memory_is_shared(file);

	return check_fence(file, !shared) ? -EINVAL : shared ? -EBUSY : 0;
}

int memory_read(struct memory_file *file, void *data, size_t length, uint64_t offset)
{
	size_t got;
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	err = io_read_at(fd, data, length, offset, &got);
	memory_release(file);
	memset((char *)data + got, 0, length - got);
	return err;
}

int memory_write(struct memory_file *file, const void *data, size_t length, uint64_t offset)
{
	int fd, attempt = 0, err = memory_acquire(file, &fd);

	if (err)
		return err;
	do
		err = io_write_at(fd, data, length, offset);
	while (made_room(file->memory, err, ++attempt));
	memory_release(file);
	return no_space_for_quota(err);
}

int memory_punch(struct memory_file *file, uint64_t offset, uint64_t length)
{
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return file->lost ? 0 : err;
	note_if_full(file->memory);
	if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)length))
		err = -errno;
	memory_release(file);
	return err;
}

int memory_resize(struct memory_file *file, uint64_t size)
{
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	note_if_full(file->memory);
	if (ftruncate(fd, (off_t)size))
		err = -errno;
	memory_release(file);
	return err;
}

static int seek(struct memory_file *file, uint64_t offset, int whence, uint64_t *found)
{
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	off_t at = lseek(fd, (off_t)offset, whence);

	err = at < 0 && errno != ENXIO ? -errno : 0;
	*found = at < 0 ? UINT64_MAX : (uint64_t)at;
	memory_release(file);
	return err;
}

int memory_size(struct memory_file *file, uint64_t *size)
{
	return seek(file, 0, SEEK_END, size);
}

int memory_allocated(struct memory_file *file, uint64_t *bytes)
{
	struct stat found;
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	err = fstat(fd, &found) ? -errno : 0;
	*bytes = err ? 0 : (uint64_t)found.st_blocks * 512;
	memory_release(file);
	return err;
}

int memory_next_data(struct memory_file *file, uint64_t offset, uint64_t *data)
{
	return seek(file, offset, SEEK_DATA, data);
}
