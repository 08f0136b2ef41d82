#include "backends/memory/window.h"

#include "util/blocking.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

/*
 * Mappings are widened to whole huge pages, since only then does one fault map a huge page. The
 * extra addresses are never touched, and cost nothing.
 */
#define HUGE_PAGE (2 * MIB)

static size_t mapped_length(const struct memory_window *window)
{
	return round_up(window->end, HUGE_PAGE) - window->start;
}

static bool has_holes(int fd)
{
	struct stat found;

	return fstat(fd, &found) || found.st_blocks * 512 < found.st_size;
}

/* Reading a hole through a mapping allocates a page, and raises SIGBUS if the tmpfs is full. */
static int fill_holes(const struct memory_window *window, uint64_t offset)
{
	uint64_t from = offset - offset % (uint64_t)getpagesize(), length = window->end - from;
	/*
	 * Before Linux 5.14 this gives EINVAL. The holes are then left, because fallocate() would
	 * make all readers wait for the file's lock.
	 */
	bool no_room =
	        madvise(window->mapping + (from - window->start), length, MADV_POPULATE_READ) &&
	        errno != EINVAL;

	return no_room ? memory_allocate(window->file, from, length) : 0;
}

/*
 * Takes the page faults in advance. If the kernel meets one while it copies a reply from a process
 * that is being killed, it fails that request with EIO. MADV_POPULATE_READ would be slower.
 */
static void touch_pages(const struct memory_window *window, uint64_t offset)
{
	const volatile char *bytes = window->mapping;
	uint64_t page = (uint64_t)getpagesize();

	for (uint64_t at = offset - offset % page; at < window->end; at += page)
		(void)bytes[at - window->start];
}

int memory_window_open(struct memory_window *window, struct memory_file *file, uint64_t offset,
                       size_t length, bool writable)
{
	assert_may_block();
	int fd, err = memory_acquire(file, &fd);

	if (err)
		return err;
	*window = (struct memory_window){.file = file,
	                                 .start = offset / HUGE_PAGE * HUGE_PAGE,
	                                 .end = offset + length,
	                                 .allocated = offset};
	window->mapping = mmap(NULL, mapped_length(window), PROT_READ | (writable ? PROT_WRITE : 0),
	                       MAP_SHARED, fd, (off_t)window->start);
	err = window->mapping == MAP_FAILED ? -errno : 0;
	bool fill = !err && !writable && has_holes(fd);

	memory_release(file);
	if (fill && (err = fill_holes(window, offset)))
		memory_window_close(window);
	if (!err && !writable)
		touch_pages(window, offset);
	return err;
}

void memory_window_close(struct memory_window *window)
{
	munmap(window->mapping, mapped_length(window));
}

const void *memory_window_at(const struct memory_window *window, uint64_t offset)
{
	assert(offset >= window->start && offset <= window->end);
	return window->mapping + (offset - window->start);
}

/*
 * Allocates the next huge page, because a store that finds the tmpfs full raises SIGBUS. It takes
 * one at a time, so that the zeroed page is still in the CPU's cache when it is filled.
 */
static int allocate_next(struct memory_window *window)
{
	uint64_t from = window->allocated, to = min_u64(round_up(from + 1, HUGE_PAGE), window->end);
	/* Populating fails before Linux 5.14, and if the tmpfs is full. */
	bool populated =
	        !madvise(window->mapping + (from - window->start), to - from, MADV_POPULATE_WRITE);
	int err = populated ? 0 : memory_allocate(window->file, from, to - from);

	if (!err)
		window->allocated = to;
	return err;
}

int memory_window_write(struct memory_window *window, const void *data, size_t length,
                        uint64_t offset)
{
	assert_may_block();
	int err = offset < window->start || offset + length > window->end ? -ERANGE : 0;

	while (!err && window->allocated < offset + length)
		err = allocate_next(window);
	if (!err)
		memcpy(window->mapping + (offset - window->start), data, length);
	return err;
}
