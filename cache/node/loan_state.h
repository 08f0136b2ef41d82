/* The state of a resident file's loan. Only cache/loan/ writes it, and loan.h has its rules. */
#pragma once

#include "util/list.h"

#include <stdbool.h>
#include <stdint.h>

struct loan {
	struct list link; /* in loans.resting or loans.lingering, while it has no users */
	uint64_t lent;    /* bytes, 0 without a loan */
	uint64_t charge;  /* what it counts in loans.lent */
	int64_t lingering_since, test_due;
	uint32_t users;          /* routed handles, and descriptors being opened */
	uint32_t routed, direct; /* passthrough handles, and of those, direct writers */
	uint32_t serial;
	int backing_id;       /* the kernel's, which is kept until the loan is tested */
	bool mapped_writable; /* may be written through a mapping, unseen */
	bool resting, testing;

	/* For direct writes. */
	bool written_directly;
	uint64_t preallocated; /* pages past this offset are charged to the writer's cgroup */
	uint64_t times_full;   /* memory_times_full() when they began */
};
