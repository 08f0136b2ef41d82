#include "fs/fuse/backing.h"

#include "fs/fuse/kernel.h"

#include <stdlib.h>

/* The kernel counts ids upwards, and a server may have died with this many not yet recorded. */
#define MAX_UNRECORDED 1024

/* Replaces the first `from` at or after the id's own place. Returns whether there was one. */
static bool replace(struct backing_ids *shared, int id, int from, int to)
{
	for (unsigned i = 0; i < MAX_BACKING_IDS; i++) {
		int expected = from;

		if (atomic_compare_exchange_strong(
		            &shared->ids[((unsigned)id + i) % MAX_BACKING_IDS], &expected, to))
			return true;
	}
	return false;
}

int backing_open(void *context, int fd, int *id)
{
	const struct backing *backing = context;
	int fresh = 0, err = kernel_backing_open(backing->device, fd, &fresh);

	if (err)
		return err;
	if (!replace(backing->shared, fresh, 0, fresh)) {
		kernel_backing_close(backing->device, fresh);
		return -ENFILE;
	}
	backing->shared->latest = *id = fresh;
	return 0;
}

void backing_close(void *context, int id)
{
	const struct backing *backing = context;

	kernel_backing_close(backing->device, id);
	replace(backing->shared, id, id, 0);
}

static int compare_ids(const void *a, const void *b)
{
	int first = *(const int *)a, second = *(const int *)b;

	return (first > second) - (first < second);
}

static bool close_if_unused(const struct backing *backing, int id, const int *used, size_t count)
{
	bool unused = id > 0 && !bsearch(&id, used, count, sizeof(id), compare_ids);

	if (unused)
		kernel_backing_close(backing->device, id);
	return unused;
}

void backing_close_unused(struct backing *backing, int *used, size_t count)
{
	struct backing_ids *shared = backing->shared;

	qsort(used, count, sizeof(*used), compare_ids);
	for (size_t i = 0; i < MAX_BACKING_IDS; i++)
		if (close_if_unused(backing, shared->ids[i], used, count))
			shared->ids[i] = 0;
	for (int64_t id = (int64_t)shared->latest - MAX_UNRECORDED;
	     shared->latest && id <= (int64_t)shared->latest + MAX_UNRECORDED && id <= INT_MAX;
	     id++)
		close_if_unused(backing, (int)id, used, count);
}
