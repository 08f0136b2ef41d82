#include "backends/memory/recycler.h"

#include "util/clock.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define HOLD_TIME (2 * SECOND)
/* A larger file takes so long to free that it would delay the write that frees it. */
#define MAX_FILE_SIZE (64 * MIB)

struct held_file {
	int fd;
	uint64_t bytes;
	int64_t expires;
};

struct recycler {
	uint64_t max_bytes;
	size_t capacity;
	/* The bytes still to free; negative after freeing more than was needed. */
	_Atomic int64_t demand;
	_Atomic uint64_t bytes;

	/*
	 * A thread holds this for reading from taking a file off the ring until it has closed the
	 * file.
	 */
	pthread_rwlock_t freeing;
	pthread_mutex_t lock; /* guards the ring, and the growth of bytes */
	size_t first, count;
	struct held_file ring[];
};

struct recycler *recycler_create(uint64_t max_bytes, size_t max_files)
{
	struct recycler *recycler =
	        calloc(1, sizeof(*recycler) + max_files * sizeof(struct held_file));

	if (recycler) {
		recycler->max_bytes = max_bytes;
		recycler->capacity = max_files;
		pthread_rwlock_init(&recycler->freeing, NULL);
		pthread_mutex_init(&recycler->lock, NULL);
	}
	return recycler;
}

/*
 * Frees the oldest file if it expires no later than `by`. Returns its expiry, or 0 if there is
 * none.
 */
static int64_t free_oldest(struct recycler *recycler, int64_t by, uint64_t *freed)
{
	pthread_rwlock_rdlock(&recycler->freeing);
	pthread_mutex_lock(&recycler->lock);
	struct held_file oldest =
	        recycler->count ? recycler->ring[recycler->first] : (struct held_file){0};

	*freed = oldest.expires <= by ? oldest.bytes : 0;
	if (*freed) {
		recycler->first = (recycler->first + 1) % recycler->capacity;
		recycler->count--;
	}
	pthread_mutex_unlock(&recycler->lock);
	if (*freed)
		close(oldest.fd);
	recycler->bytes -= *freed;
	pthread_rwlock_unlock(&recycler->freeing);
	return oldest.expires;
}

void recycler_free_all(struct recycler *recycler)
{
	for (uint64_t freed = 1; freed;)
		free_oldest(recycler, INT64_MAX, &freed);
	/* Wait for the files that other threads are closing. */
	pthread_rwlock_wrlock(&recycler->freeing);
	pthread_rwlock_unlock(&recycler->freeing);
}

void recycler_destroy(struct recycler *recycler)
{
	recycler_free_all(recycler);
	pthread_rwlock_destroy(&recycler->freeing);
	pthread_mutex_destroy(&recycler->lock);
	free(recycler);
}

void recycler_add(struct recycler *recycler, int fd, uint64_t bytes)
{
	pthread_mutex_lock(&recycler->lock);
	bool kept = bytes && bytes <= MAX_FILE_SIZE && recycler->count < recycler->capacity &&
	            recycler->bytes + bytes <= recycler->max_bytes;

	if (kept) {
		recycler->ring[(recycler->first + recycler->count++) % recycler->capacity] =
		        (struct held_file){fd, bytes, clock_now() + HOLD_TIME};
		recycler->bytes += bytes;
	}
	pthread_mutex_unlock(&recycler->lock);
	if (!kept)
		close(fd);
}

void recycler_expect(struct recycler *recycler, uint64_t bytes)
{
	if (recycler->bytes || recycler->demand < 0)
		recycler->demand += (int64_t)bytes;
}

uint64_t recycler_bytes(const struct recycler *recycler)
{
	return recycler->bytes;
}

bool recycler_has_demand(const struct recycler *recycler)
{
	return recycler->demand > 0;
}

void recycler_meet_demand(struct recycler *recycler)
{
	for (uint64_t freed; recycler->demand > 0;) {
		free_oldest(recycler, INT64_MAX, &freed);
		if (freed)
			recycler->demand -= (int64_t)freed;
		else
			recycler->demand = 0;
	}
}

int64_t recycler_expire(struct recycler *recycler)
{
	int64_t next = 0;

	for (uint64_t freed = 1; freed;)
		next = free_oldest(recycler, clock_now(), &freed);
	return next;
}
