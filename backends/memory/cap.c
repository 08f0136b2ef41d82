/*
 * Size caps. A client that has a writable descriptor can grow its file past what the budget
 * allowed. Nothing can prevent that, so the file is truncated again when the space is needed.
 */
#include "backends/memory/private.h"
#include "util/log.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/*
 * Truncates the file to its cap if it has grown. The caller holds cap_lock, or has taken the file
 * off the list.
 *
 * A client can also allocate blocks past the end without changing the size, and any truncation
 * frees those. Holes can hide them from st_blocks, so the `last` check always truncates.
 */
static void enforce_cap(struct memory_file *file, bool last)
{
	struct size_cap *cap = &file->cap;
	struct stat found;
	int fd;

	if (memory_acquire(file, &fd)) {
		cap->violated |= last;
		return;
	}
	cap->violated |= fstat(fd, &found) || (uint64_t)found.st_size != cap->size;
	if ((last || cap->violated ||
	     (uint64_t)found.st_blocks * 512 >
	             round_up(cap->size, file->memory->facts.page_size)) &&
	    ftruncate(fd, (off_t)cap->size))
		log_warn("cannot cut back a file that a client has grown: %s", strerror(errno));
	memory_release(file);
}

/* Every put into a lent file comes here, so its system calls are made without cap_lock. */
bool memory_check_cap(struct memory_file *file, bool then_remove)
{
	struct memory *memory = file->memory;

	pthread_mutex_lock(&memory->cap_lock);
	bool capped = list_linked(&file->cap.link);

	list_remove(&file->cap.link);
	pthread_mutex_unlock(&memory->cap_lock);
	if (capped)
		enforce_cap(file, then_remove);
	bool violated = file->cap.violated;

	if (capped && !then_remove)
		memory_cap_size(file, file->cap.size);
	return violated;
}

void memory_enforce_caps(struct memory *memory)
{
	pthread_mutex_lock(&memory->cap_lock);
	list_each (link, &memory->capped)
		enforce_cap(CONTAINER_OF(link, struct memory_file, cap.link), false);
	pthread_mutex_unlock(&memory->cap_lock);
}

void memory_cap_size(struct memory_file *file, uint64_t size)
{
	struct memory *memory = file->memory;

	pthread_mutex_lock(&memory->cap_lock);
	assert(!list_linked(&file->cap.link));
	file->cap.size = size;
	list_append(&memory->capped, &file->cap.link);
	pthread_mutex_unlock(&memory->cap_lock);
}

int memory_remove_cap(struct memory_file *file)
{
	bool shared = memory_is_shared(file);

	return memory_check_cap(file, !shared) ? -EINVAL : shared ? -EBUSY : 0;
}
