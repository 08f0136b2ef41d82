/*
 * An array in shared memory, which outlives its process for as long as another holds the
 * descriptor. It grows by doubling, its elements never move, and a new one is all zeros. Only the
 * pages that have been touched take memory.
 */
#pragma once

#include "util/base.h"

#include <stdatomic.h>

#define SHARED_ARRAY_CHUNKS 32
/* The largest page size in use. A chunk is a multiple of it, so that it can be mapped. */
#define SHARED_ARRAY_ALIGNMENT (64 * KIB)

struct shared_array {
	int fd;
	size_t element_size;
	size_t first_count;   /* how many elements the first chunk has */
	_Atomic size_t count; /* 0 unless the array is open */
	char *chunks[SHARED_ARRAY_CHUNKS];
};

/*
 * Maps the array that `fd` holds, or makes a new one if `fd` is negative. The array has its own
 * copy of the descriptor. `element_size` divides SHARED_ARRAY_ALIGNMENT, or is a multiple of it.
 */
MUST_CHECK int shared_array_open(struct shared_array *array, const char *name, int fd,
                                 size_t element_size);
/* Does nothing to a zeroed struct. */
void shared_array_close(struct shared_array *array);
/* One thread at a time may grow the array, while others use it. */
MUST_CHECK int shared_array_grow(struct shared_array *array);
void *shared_array_at(const struct shared_array *array, size_t index);
/* Frees the memory of an unused element of at least SHARED_ARRAY_ALIGNMENT bytes. */
void shared_array_discard(const struct shared_array *array, size_t index);

/*
 * A process can be killed between any two instructions. Whoever reads its memory afterwards finds
 * every store before this call, if it finds any store after it.
 */
static inline void order_stores(void)
{
	atomic_signal_fence(memory_order_seq_cst);
}
