/* A drive's io_uring. Other threads wake the one that waits on it through an eventfd. */
#include "backends/disk/private.h"

#include <assert.h>
#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct ring {
	struct io_uring uring;
	int wakeups;
	bool polling; /* the ring has a request that ends when `wakeups` is written to */
};

/* The probe arrived in the same kernel as the read and write operations, so it tests for them. */
static int check(struct io_uring *uring)
{
	struct io_uring_probe *probe = io_uring_get_probe_ring(uring);
	struct io_uring_cqe *result;

	if (!probe)
		return -EOPNOTSUPP;
	io_uring_free_probe(probe);
	/* A seccomp profile may let a ring be made, and not be used. */
	io_uring_prep_nop(io_uring_get_sqe(uring));
	int err = io_uring_submit(uring);

	if (err >= 0 && !(err = io_uring_wait_cqe(uring, &result)))
		io_uring_cqe_seen(uring, result);
	return err;
}

int ring_open(struct ring **out)
{
	struct ring *ring = calloc(1, sizeof(*ring));
	int err = ring ? io_uring_queue_init(RING_DEPTH, &ring->uring, 0) : -ENOMEM;

	if (err) {
		free(ring);
		return err;
	}
	ring->wakeups = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	err = ring->wakeups < 0 ? -errno : check(&ring->uring);
	if (err)
		ring_close(ring);
	else
		*out = ring;
	return err;
}

void ring_close(struct ring *ring)
{
	if (!ring)
		return;
	io_uring_queue_exit(&ring->uring);
	if (ring->wakeups >= 0)
		close(ring->wakeups);
	free(ring);
}

int disk_probe_io_uring(void)
{
	struct ring *ring = NULL;
	int err = ring_open(&ring);

	ring_close(ring);
	return err;
}

void ring_add(struct ring *ring, int fd, const struct disk_request *request, void *data, void *tag)
{
	struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);

	assert(entry && tag);
	if (request->op == DISK_WRITE)
		io_uring_prep_write(entry, fd, data, (unsigned)request->length, request->offset);
	else
		io_uring_prep_read(entry, fd, data, (unsigned)request->length, request->offset);
	io_uring_sqe_set_data(entry, tag);
}

void ring_wait(struct ring *ring)
{
	if (!ring->polling) {
		struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);

		io_uring_prep_poll_add(entry, ring->wakeups, POLLIN);
		io_uring_sqe_set_data(entry, NULL);
		ring->polling = true;
	}
	int submitted = io_uring_submit_and_wait(&ring->uring, 1);

	/* The kernel is short of memory. The requests stay in the ring, for the next call. */
	if (submitted < 0 && submitted != -EINTR)
		usleep(1000);
}

void *ring_take_ended(struct ring *ring, int *result)
{
	for (struct io_uring_cqe *entry; !io_uring_peek_cqe(&ring->uring, &entry);) {
		void *tag = io_uring_cqe_get_data(entry);
		eventfd_t count;

		*result = entry->res;
		io_uring_cqe_seen(&ring->uring, entry);
		if (tag)
			return tag;
		/* This fails only if the count is 0 already. */
		eventfd_read(ring->wakeups, &count);
		ring->polling = false;
	}
	return NULL;
}

void ring_wake(struct ring *ring)
{
	/* This fails only if the count is so high that the ring is being woken anyway. */
	eventfd_write(ring->wakeups, 1);
}
