#include "util/shared_array.h"

#include "util/log.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each chunk after the first has as many elements as all those before it. */
static unsigned chunk_of(const struct shared_array *array, size_t index)
{
	unsigned long long firsts = index / array->first_count;

	return firsts ? 64 - (unsigned)__builtin_clzll(firsts) : 0;
}

static size_t chunk_start(const struct shared_array *array, unsigned chunk)
{
	return chunk ? array->first_count << (chunk - 1) : 0;
}

static size_t chunk_size(const struct shared_array *array, unsigned chunk)
{
	return (chunk_start(array, chunk + 1) - chunk_start(array, chunk)) * array->element_size;
}

static int map_next_chunk(struct shared_array *array, bool extend)
{
	unsigned chunk = chunk_of(array, array->count);
	size_t offset = array->count * array->element_size, size = chunk_size(array, chunk);

	if (chunk == SHARED_ARRAY_CHUNKS)
		return -ENOMEM;
	if (extend && ftruncate(array->fd, (off_t)(offset + size)))
		return -errno;
	void *mapping =
	        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, array->fd, (off_t)offset);

	if (mapping == MAP_FAILED)
		return -errno;
	/* A core dump would go through all that is untouched too, while callers wait. */
	if (madvise(mapping, size, MADV_DONTDUMP))
		log_debug("shared memory will be in core dumps: %s", strerror(errno));
	array->chunks[chunk] = mapping;
	array->count = chunk_start(array, chunk + 1);
	return 0;
}

int shared_array_grow(struct shared_array *array)
{
	return map_next_chunk(array, true);
}

static void unmap(struct shared_array *array)
{
	for (unsigned chunk = 0; chunk < SHARED_ARRAY_CHUNKS && array->chunks[chunk]; chunk++)
		munmap(array->chunks[chunk], chunk_size(array, chunk));
	close(array->fd);
	*array = (struct shared_array){0};
}

int shared_array_open(struct shared_array *array, const char *name, int fd, size_t element_size)
{
	struct stat file = {0};

	*array = (struct shared_array){
	        .fd = fd < 0 ? memfd_create(name, MFD_CLOEXEC) : fcntl(fd, F_DUPFD_CLOEXEC, 0),
	        .element_size = element_size,
	        .first_count = max_u64(SHARED_ARRAY_ALIGNMENT / element_size, 1),
	};
	assert(chunk_size(array, 0) % SHARED_ARRAY_ALIGNMENT == 0);
	if (array->fd < 0)
		return -errno;
	int err = fstat(array->fd, &file) ? -errno : map_next_chunk(array, !file.st_size);

	while (!err && array->count * element_size < (size_t)file.st_size)
		err = map_next_chunk(array, false);
	if (err)
		unmap(array);
	return err;
}

void shared_array_close(struct shared_array *array)
{
	if (array->count)
		unmap(array);
}

void *shared_array_at(const struct shared_array *array, size_t index)
{
	assert(index < array->count);
	unsigned chunk = chunk_of(array, index);

	return array->chunks[chunk] + (index - chunk_start(array, chunk)) * array->element_size;
}

void shared_array_discard(const struct shared_array *array, size_t index)
{
	assert(array->first_count == 1);
	if (madvise(shared_array_at(array, index), array->element_size, MADV_REMOVE))
		log_debug("cannot free shared memory: %s", strerror(errno));
}
