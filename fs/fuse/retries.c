#include "fs/fuse/retries.h"

#include <stdatomic.h>

#define THREADS 1024
#define PHASE_MASK 3

/* How far a thread's system call has got since its first ESTALE. */
enum phase { NOT_RETRYING, REFUSED, LOOKED_UP, STATTED };

/* Each has a thread, the low bits of an inode number and a phase. A collision loses one. */
static _Atomic uint64_t states[THREADS];

static uint64_t state_of(uint32_t thread, uint64_t ino, enum phase phase)
{
	return phase == NOT_RETRYING ? 0 : (uint64_t)thread << 32 | (uint32_t)(ino << 2) | phase;
}

/* Ends the thread's state, and returns it. */
static uint64_t take(uint32_t thread)
{
	uint64_t state = atomic_load_explicit(&states[thread % THREADS], memory_order_relaxed);

	if (!state || state >> 32 != thread)
		return 0;
	states[thread % THREADS] = 0;
	return state;
}

static void put(uint32_t thread, uint64_t ino, enum phase phase)
{
	states[thread % THREADS] = state_of(thread, ino, phase);
}

int retry_after_lookup(uint32_t thread, const struct attributes *found, int err)
{
	/* The retry looks the directories up first. A file from another node is always cold. */
	if (!err && S_ISDIR(found->stat.st_mode))
		return 0;
	enum phase phase = take(thread) & PHASE_MASK;

	/* It asks for the file's name twice: to check the old entry, and to make a new one. */
	if (!err && (phase == LOOKED_UP || (phase == REFUSED && found->cold)))
		put(thread, found->stat.st_ino, LOOKED_UP);
	return err;
}

static int refuse(uint32_t thread, bool is_retry)
{
	if (!is_retry)
		put(thread, 0, REFUSED);
	return is_retry ? -ENOENT : -ESTALE;
}

int retry_after_getattr(uint32_t thread, uint64_t ino, int err)
{
	uint64_t state = err == -EINPROGRESS ? 0 : take(thread);
	bool is_retry = state == state_of(thread, ino, LOOKED_UP);

	if (!err && is_retry)
		put(thread, ino, STATTED);
	/* The retry may also ask about the directories on its way. */
	else if (!err && state == state_of(thread, 0, REFUSED))
		put(thread, 0, REFUSED);
	return err == -ESTALE ? refuse(thread, is_retry) : err;
}

int retry_after_open(uint32_t thread, uint64_t ino, int err)
{
	uint64_t state = err == -EINPROGRESS ? 0 : take(thread);
	bool is_retry = state == state_of(thread, ino, LOOKED_UP) ||
	                state == state_of(thread, ino, STATTED);

	return err == -ESTALE ? refuse(thread, is_retry) : err;
}
