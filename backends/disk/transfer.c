#include "backends/disk/transfer.h"

#include "util/io.h"

#include <assert.h>
#include <errno.h>
#include <liburing.h>
#include <stdlib.h>

/* A page goes to the device as several requests at once, which is what fills an SSD's queues. */
#define MIN_REQUEST_SIZE (512 * KIB)
#define QUEUE_DEPTH 4

struct disk_ring {
	struct io_uring ring;
	bool broken; /* it may hold requests that were never submitted */
};

int disk_ring_open(struct disk_ring **out)
{
	struct disk_ring *ring = calloc(1, sizeof(*ring));
	int err = ring ? io_uring_queue_init(QUEUE_DEPTH, &ring->ring, 0) : -ENOMEM;

	if (err) {
		free(ring);
		return err;
	}
	/*
	 * The probe arrived in the same kernel as the read and write operations, so it tests for
	 * them.
	 */
	struct io_uring_probe *probe = io_uring_get_probe_ring(&ring->ring);

	if (!probe) {
		disk_ring_close(ring);
		return -EOPNOTSUPP;
	}
	io_uring_free_probe(probe);
	*out = ring;
	return 0;
}

void disk_ring_close(struct disk_ring *ring)
{
	if (ring)
		io_uring_queue_exit(&ring->ring);
	free(ring);
}

static int transfer_by_syscall(int fd, bool write, char *buffer, size_t length, uint64_t offset)
{
	size_t got = length;
	int err = write ? io_write_at(fd, buffer, length, offset)
	                : io_read_at(fd, buffer, length, offset, &got);

	return !err && got < length ? -EIO : err;
}

/* Returns whether every piece was moved in full. The kernel is done with the buffer on return. */
static bool transfer_by_ring(struct disk_ring *ring, int fd, bool write, char *buffer,
                             size_t length, uint64_t offset)
{
	size_t piece = max_u64(MIN_REQUEST_SIZE, round_up(length / QUEUE_DEPTH, DISK_BLOCK)),
	       moved = 0;
	int queued = 0;

	for (size_t at = 0; at < length; at += piece, queued++) {
		struct io_uring_sqe *request = io_uring_get_sqe(&ring->ring);
		unsigned size = (unsigned)min_u64(piece, length - at);

		if (write)
			io_uring_prep_write(request, fd, buffer + at, size, offset + at);
		else
			io_uring_prep_read(request, fd, buffer + at, size, offset + at);
	}
	int submitted = io_uring_submit_and_wait(&ring->ring, (unsigned)queued);

	ring->broken = submitted != queued;
	while (submitted > 0) {
		struct io_uring_cqe *result;

		if (io_uring_wait_cqe(&ring->ring, &result))
			continue;
		moved += result->res > 0 ? (size_t)result->res : 0;
		io_uring_cqe_seen(&ring->ring, result);
		submitted--;
	}
	return moved == length;
}

int disk_transfer(struct disk_ring *ring, int fd, bool write, char *buffer, size_t length,
                  uint64_t offset)
{
	assert(length % DISK_BLOCK == 0 && offset % DISK_BLOCK == 0);
	if (ring && !ring->broken && transfer_by_ring(ring, fd, write, buffer, length, offset))
		return 0;
	/* Plain system calls also redo a short transfer, and report the error of a failed one. */
	return transfer_by_syscall(fd, write, buffer, length, offset);
}
