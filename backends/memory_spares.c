#include "backends/memory_spares.h"

#include "util/clock.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define LIFE (2 * SECOND)
/* Freeing a larger file would hold a write up. */
#define LARGEST (64 * MIB)

struct spare {
	int fd;
	uint64_t bytes;
	int64_t expires;
};

struct spares {
	uint64_t most_bytes;
	size_t room;
	_Atomic int64_t owed; /* negative after freeing more than was needed */
	_Atomic uint64_t bytes;

	pthread_rwlock_t freeing; /* shared by those who have taken a spare and not yet closed it */
	pthread_mutex_t lock;     /* guards the ring, and the growth of bytes */
	size_t first, count;
	struct spare ring[];
};

struct spares *spares_create(uint64_t most_bytes, size_t most_files)
{
	struct spares *spares = calloc(1, sizeof(*spares) + most_files * sizeof(struct spare));

	if (spares) {
		spares->most_bytes = most_bytes;
		spares->room = most_files;
		pthread_rwlock_init(&spares->freeing, NULL);
		pthread_mutex_init(&spares->lock, NULL);
	}
	return spares;
}

/* Frees the oldest spare if it expires by then. Otherwise returns when it does, or 0 for none. */
static int64_t free_oldest(struct spares *spares, int64_t by, uint64_t *freed)
{
	pthread_rwlock_rdlock(&spares->freeing);
	pthread_mutex_lock(&spares->lock);
	struct spare oldest = spares->count ? spares->ring[spares->first] : (struct spare){0};

	*freed = oldest.expires <= by ? oldest.bytes : 0;
	if (*freed) {
		spares->first = (spares->first + 1) % spares->room;
		spares->count--;
	}
	pthread_mutex_unlock(&spares->lock);
	if (*freed)
		close(oldest.fd);
	spares->bytes -= *freed;
	pthread_rwlock_unlock(&spares->freeing);
	return oldest.expires;
}

void spares_free_all(struct spares *spares)
{
	for (uint64_t freed = 1; freed;)
		free_oldest(spares, INT64_MAX, &freed);
	pthread_rwlock_wrlock(&spares->freeing);
	pthread_rwlock_unlock(&spares->freeing);
}

void spares_destroy(struct spares *spares)
{
	spares_free_all(spares);
	pthread_rwlock_destroy(&spares->freeing);
	pthread_mutex_destroy(&spares->lock);
	free(spares);
}

void spares_add(struct spares *spares, int fd, uint64_t bytes)
{
	pthread_mutex_lock(&spares->lock);
	bool kept = bytes && bytes <= LARGEST && spares->count < spares->room &&
	            spares->bytes + bytes <= spares->most_bytes;

	if (kept) {
		spares->ring[(spares->first + spares->count++) % spares->room] =
		        (struct spare){fd, bytes, clock_now() + LIFE};
		spares->bytes += bytes;
	}
	pthread_mutex_unlock(&spares->lock);
	if (!kept)
		close(fd);
}

void spares_expect(struct spares *spares, uint64_t bytes)
{
	if (spares->bytes || spares->owed < 0)
		spares->owed += (int64_t)bytes;
}

uint64_t spares_bytes(const struct spares *spares)
{
	return spares->bytes;
}

bool spares_are_owed(const struct spares *spares)
{
	return spares->owed > 0;
}

void spares_pay(struct spares *spares)
{
	for (uint64_t freed; spares->owed > 0;) {
		free_oldest(spares, INT64_MAX, &freed);
		if (freed)
			spares->owed -= (int64_t)freed;
		else
			spares->owed = 0;
	}
}

int64_t spares_expire(struct spares *spares)
{
	int64_t next = 0;

	for (uint64_t freed = 1; freed;)
		next = free_oldest(spares, clock_now(), &freed);
	return next;
}
