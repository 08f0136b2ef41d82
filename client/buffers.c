#include "client/buffers.h"

#include "util/thread.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define VECTORS 256
/* What a thread copies between two looks at the clock. It is one huge page. */
#define CHUNK (2 * MIB)
/* A thread is worth its start for this much, in copies that are not tiny. */
#define BYTES_PER_THREAD (2 * MIB)
#define SMALLEST_SHARED_COPY (256 * KIB)
#define MAX_THREADS 16

bool buffers_are_valid(const struct tierfs_item *item)
{
	uint64_t total = 0;

	if (!item->segment_count)
		return item->data || !item->length;
	if (!item->segments)
		return false;
	for (size_t i = 0; i < item->segment_count; i++) {
		const struct iovec *segment = &item->segments[i];

		if ((!segment->iov_base && segment->iov_len) ||
		    __builtin_add_overflow(total, segment->iov_len, &total))
			return false;
	}
	return true;
}

uint64_t buffers_length(const struct tierfs_item *item)
{
	uint64_t total = 0;

	if (!item->segment_count)
		return item->length;
	for (size_t i = 0; i < item->segment_count; i++)
		total += item->segments[i].iov_len;
	return total;
}

/* The longest contiguous part of the `length` bytes from `at`. */
static struct iovec part_at(struct cursor *cursor, const struct tierfs_item *item, uint64_t at,
                            size_t length)
{
	if (!item->segment_count)
		return (struct iovec){(char *)item->data + at, length};
	if (cursor->item != item || at < cursor->start)
		*cursor = (struct cursor){.item = item};
	while (at - cursor->start >= item->segments[cursor->segment].iov_len)
		cursor->start += item->segments[cursor->segment++].iov_len;

	const struct iovec *segment = &item->segments[cursor->segment];
	size_t skip = at - cursor->start;

	return (struct iovec){(char *)segment->iov_base + skip,
	                      min_u64(length, segment->iov_len - skip)};
}

void buffers_scatter(struct cursor *cursor, const struct tierfs_item *item, uint64_t at,
                     const char *from, size_t length)
{
	for (size_t done = 0; done < length;) {
		struct iovec part = part_at(cursor, item, at + done, length - done);

		memcpy(part.iov_base, from + done, part.iov_len);
		done += part.iov_len;
	}
}

void buffers_gather(struct cursor *cursor, const struct tierfs_item *item, uint64_t at, char *to,
                    size_t length)
{
	for (size_t done = 0; done < length;) {
		struct iovec part = part_at(cursor, item, at + done, length - done);

		memcpy(to + done, part.iov_base, part.iov_len);
		done += part.iov_len;
	}
}

struct crew {
	struct copy *copies;
	size_t count;
	bool to_files;
	const struct cancel *cancel;

	pthread_mutex_t lock; /* guards the place below, and each copy's status */
	size_t next;
	uint64_t taken; /* of the next copy */
};

struct share {
	struct copy *copy;
	uint64_t at, end;
};

/* One system call's worth. Returns the bytes moved, or -errno. */
static ssize_t move_some(const struct crew *crew, const struct share *share, struct cursor *cursor)
{
	const struct copy *copy = share->copy;
	size_t length = min_u64(share->end - share->at, CHUNK);
	off_t offset = (off_t)(copy->offset + share->at);
	struct iovec vectors[VECTORS];
	int count = 0;

	for (size_t done = 0; done < length && count < VECTORS; done += vectors[count++].iov_len)
		vectors[count] = part_at(cursor, copy->item, share->at + done, length - done);

	ssize_t moved =
	        TEMP_FAILURE_RETRY(crew->to_files ? pwritev(copy->fd, vectors, count, offset)
	                                          : preadv(copy->fd, vectors, count, offset));

	if (moved < 0)
		return -errno;
	return moved ? moved : -ESTALE; /* truncated meanwhile */
}

static int move_share(const struct crew *crew, struct share *share, struct cursor *cursor)
{
	while (share->at < share->end) {
		ssize_t moved =
		        cancel_check(crew->cancel) ? -ETIMEDOUT : move_some(crew, share, cursor);

		if (moved < 0)
			return (int)moved;
		share->at += (uint64_t)moved;
	}
	return 0;
}

/* Readers share a file by chunks. Writers take one each, as the kernel admits one at a time. */
static struct share take_share(struct crew *crew)
{
	struct copy *copy = &crew->copies[crew->next];
	bool whole = crew->to_files || copy->status || copy->length - crew->taken <= CHUNK;
	struct share share = {copy, crew->taken, whole ? copy->length : crew->taken + CHUNK};

	crew->taken = whole ? 0 : share.end;
	crew->next += whole;
	return share;
}

static void *work(void *context)
{
	struct crew *crew = context;
	struct cursor cursor = {0};

	pthread_mutex_lock(&crew->lock);
	while (crew->next < crew->count) {
		struct share share = take_share(crew);

		pthread_mutex_unlock(&crew->lock);

		int err = move_share(crew, &share, &cursor);

		pthread_mutex_lock(&crew->lock);
		if (err)
			share.copy->status = err;
	}
	pthread_mutex_unlock(&crew->lock);
	return NULL;
}

static size_t threads_worth_having(const struct crew *crew)
{
	uint64_t total = 0;

	for (size_t i = 0; i < crew->count; i++)
		total += crew->copies[i].length;
	if (total < crew->count * SMALLEST_SHARED_COPY)
		return 1;
	return min_u64(total / BYTES_PER_THREAD, crew->to_files ? crew->count : SIZE_MAX);
}

void buffers_copy(struct copy *copies, size_t count, bool to_files, unsigned threads,
                  const struct cancel *cancel)
{
	struct crew crew = {copies, count, to_files, cancel, PTHREAD_MUTEX_INITIALIZER, 0, 0};
	size_t wanted = min_u64(min_u64(threads, MAX_THREADS), threads_worth_having(&crew));

	thread_run_parallel("tierfs-copy", wanted, work, &crew);
	pthread_mutex_destroy(&crew.lock);
}

/* Even an empty file gets an address. */
static size_t mapped_length(uint64_t length)
{
	return max_u64(length, 1);
}

int buffers_map(struct tierfs_item *item, int fd, uint64_t length, bool writable)
{
	void *data = mmap(NULL, mapped_length(length), PROT_READ | (writable ? PROT_WRITE : 0),
	                  fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);

	if (data == MAP_FAILED)
		return -errno;
	item->data = data;
	item->length = length;
	return 0;
}

int buffers_blank(const struct tierfs_item *item)
{
	void *data = mmap(item->data, mapped_length(item->length), PROT_READ | PROT_WRITE,
	                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);

	return data == MAP_FAILED ? -errno : 0;
}

void buffers_unmap(struct tierfs_item *item)
{
	if (item->data)
		munmap(item->data, mapped_length(item->length));
	item->data = NULL;
}
