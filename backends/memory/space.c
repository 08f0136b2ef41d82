/* Free space on the tmpfs: measuring it, noticing when it runs out, and getting some back. */
#include "backends/memory/private.h"
#include "util/blocking.h"

#include <errno.h>
#include <sys/statfs.h>

/* A tmpfs with less room than this counts as full, since it may fill before the next check. */
#define NEARLY_FULL (2 * MIB)

static int free_bytes(struct memory *memory, uint64_t *bytes)
{
	struct statfs tmpfs;

	if (fstatfs(memory->folder, &tmpfs))
		return -errno;
	/* A tmpfs with no limit reports no blocks, or no inodes. */
	*bytes = tmpfs.f_files && !tmpfs.f_ffree ? 0
	         : tmpfs.f_blocks                ? tmpfs.f_bavail * (uint64_t)tmpfs.f_bsize
	                                         : INT64_MAX;
	return 0;
}

int memory_available(struct memory *memory, uint64_t *bytes)
{
	assert_may_block();
	/*
	 * Read in this order, a recycled file that is freed meanwhile counts twice rather than not
	 * at all.
	 */
	uint64_t recycled = recycler_bytes(memory->recycler);
	int err = free_bytes(memory, bytes);

	*bytes += err ? 0 : recycled;
	return err;
}

void memory_note_if_short(struct memory *memory, uint64_t wanted)
{
	uint64_t bytes = 0;

	if (memory->counts_times_full && (free_bytes(memory, &bytes) || bytes < wanted))
		memory->times_full++;
}

void memory_note_if_full(struct memory *memory)
{
	memory_note_if_short(memory, NEARLY_FULL);
}

uint64_t memory_times_full(struct memory *memory)
{
	assert_may_block();
	memory->counts_times_full = true;
	memory_note_if_full(memory);
	return memory->times_full;
}

void memory_expect(struct memory *memory, uint64_t bytes)
{
	recycler_expect(memory->recycler, bytes);
}

void memory_free_expected(struct memory *memory)
{
	assert_may_block();
	if (!recycler_has_demand(memory->recycler))
		return;
	memory_note_if_full(memory);
	recycler_meet_demand(memory->recycler);
}

int64_t memory_expire(struct memory *memory)
{
	assert_may_block();
	if (recycler_bytes(memory->recycler))
		memory_note_if_full(memory);
	return recycler_expire(memory->recycler);
}

void memory_trim(struct memory *memory)
{
	assert_may_block();
	memory_note_if_full(memory);
	recycler_free_all(memory->recycler);
	memory_enforce_caps(memory);
}
