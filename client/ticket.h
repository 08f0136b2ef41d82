/* An item's ticket says what has become of its reservation. */
#pragma once

#include <stdint.h>

enum {
	TICKET_NONE,
	TICKET_PRIVATE, /* the bytes are in private memory, and a commit puts them */
	TICKET_SPENT,   /* the bytes have been detached, so a commit must never put them */
};

/* Any other ticket names a slot. Once its connection is gone, it counts as TICKET_PRIVATE. */
static inline uint64_t ticket_for(uint64_t generation, uint16_t slot)
{
	return generation << 16 | slot;
}

static inline uint64_t ticket_generation(uint64_t ticket)
{
	return ticket >> 16;
}

static inline uint16_t ticket_slot(uint64_t ticket)
{
	return (uint16_t)ticket;
}
