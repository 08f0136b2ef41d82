#include "client/buffers.h"

#include "util/thread.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_VECTORS 256
/* A thread checks the deadline after each chunk. A chunk is one huge page. */
#define CHUNK (2 * MIB)
/* Starting a thread pays off only for this much data. */
#define BYTES_PER_THREAD (2 * MIB)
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

struct copy_batch {
	struct copy *copies;
	size_t count;
	bool to_files;
	const struct cancel *cancel;

	pthread_mutex_t lock; /* guards the two fields below, and each copy's status */
	size_t next;
	uint64_t taken; /* the bytes of copies[next] that threads have taken */
};

struct piece {
	struct copy *copy;
	uint64_t at, end;
};

/* Makes one system call. Returns the bytes moved, or -errno. */
static ssize_t copy_some(const struct copy_batch *batch, const struct piece *piece,
                         struct cursor *cursor)
{
	const struct copy *copy = piece->copy;
	size_t length = min_u64(piece->end - piece->at, CHUNK);
	off_t offset = (off_t)(copy->offset + piece->at);
	struct iovec vectors[MAX_VECTORS];
	int count = 0;

	for (size_t done = 0; done < length && count < MAX_VECTORS;
	     done += vectors[count++].iov_len)
		vectors[count] = part_at(cursor, copy->item, piece->at + done, length - done);

	ssize_t moved =
	        TEMP_FAILURE_RETRY(batch->to_files ? pwritev(copy->fd, vectors, count, offset)
	                                           : preadv(copy->fd, vectors, count, offset));

	if (moved < 0)
		return -errno;
	return moved ? moved : -ESTALE; /* the file was truncated meanwhile */
}

static int copy_piece(const struct copy_batch *batch, struct piece *piece, struct cursor *cursor)
{
	while (piece->at < piece->end) {
		ssize_t moved =
		        cancel_check(batch->cancel) ? -ETIMEDOUT : copy_some(batch, piece, cursor);

		if (moved < 0)
			return (int)moved;
		piece->at += (uint64_t)moved;
	}
	return 0;
}

/* Reads are split into chunks. Each write takes a whole file, which admits one writer at a time. */
static struct piece take_piece(struct copy_batch *batch)
{
	struct copy *copy = &batch->copies[batch->next];
	bool whole = batch->to_files || copy->status || copy->length - batch->taken <= CHUNK;
	struct piece piece = {copy, batch->taken, whole ? copy->length : batch->taken + CHUNK};

	batch->taken = whole ? 0 : piece.end;
	batch->next += whole;
	return piece;
}

static void *copy_worker(void *context)
{
	struct copy_batch *batch = context;
	struct cursor cursor = {0};

	pthread_mutex_lock(&batch->lock);
	while (batch->next < batch->count) {
		struct piece piece = take_piece(batch);

		pthread_mutex_unlock(&batch->lock);

		int err = copy_piece(batch, &piece, &cursor);

		pthread_mutex_lock(&batch->lock);
		if (err)
			piece.copy->status = err;
	}
	pthread_mutex_unlock(&batch->lock);
	return NULL;
}

static size_t useful_threads(const struct copy_batch *batch)
{
	uint64_t total = 0;

	for (size_t i = 0; i < batch->count; i++)
		total += batch->copies[i].length;
	if (total < batch->count * MIN_PARALLEL_COPY)
		return 1;
	return min_u64(total / BYTES_PER_THREAD, batch->to_files ? batch->count : SIZE_MAX);
}

void buffers_copy(struct copy *copies, size_t count, bool to_files, unsigned threads,
                  const struct cancel *cancel)
{
	struct copy_batch batch = {copies, count, to_files, cancel, PTHREAD_MUTEX_INITIALIZER,
	                           0,      0};
	size_t wanted = min_u64(min_u64(threads, MAX_THREADS), useful_threads(&batch));

	thread_run_parallel("tierfs-copy", wanted, copy_worker, &batch);
	pthread_mutex_destroy(&batch.lock);
}

/* mmap() refuses a length of 0, and an empty file needs an address too. */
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

int buffers_detach(const struct tierfs_item *item)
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
