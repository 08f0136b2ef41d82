/* The checksums of pages and of whole objects. */
#include "cache/core/core.h"

#include <endian.h>
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#define XXH_DISPATCH_DISABLE_REPLACE
#include <xxh_x86dispatch.h>
#pragma weak XXH3_64bits_dispatch
#define HAVE_DISPATCH 1
#endif

uint64_t page_hash(const void *data, size_t length)
{
#ifdef HAVE_DISPATCH
	/* This gives the same hash, with the widest vectors that the processor has. */
	if (XXH3_64bits_dispatch)
		return XXH3_64bits_dispatch(data, length);
#endif
	return XXH3_64bits(data, length);
}

uint64_t checksum_add_up(const uint64_t *hashes, size_t count)
{
	_Static_assert(BYTE_ORDER == LITTLE_ENDIAN, "the checksum is over little-endian words");
	return page_hash(hashes, count * sizeof(*hashes));
}
