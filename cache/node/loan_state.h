/* What cache/loan/ keeps in a resident file. Its headers have the rules. */
#pragma once

#include "util/list.h"

#include <stdbool.h>
#include <stdint.h>

struct loan {
	struct list link; /* in loans.cached or loans.draining, while it has no users (B3) */
	uint64_t lent;    /* how many bytes from the start of the file; 0 without a loan */
	uint64_t charge;  /* what it counts against the loans' share of memory (B4) */
	int64_t unused_since, test_due; /* valid while it has no users */
	uint32_t users;
	uint32_t routed,
	        direct;  /* the users that are passthrough handles; of those, direct writers */
	uint32_t serial; /* grows with each new user, so that a test can tell it is out of date */
	int backing_id;  /* 0 for none; it is kept until the loan is next tested */
	bool mapped_writable; /* it may be written through a mapping, unseen (B6) */
	bool cached, testing;

	/* For direct writes. */
	bool written_directly;
	bool reallocating;     /* its pages are being replaced, and may be holes for a moment */
	uint64_t preallocated; /* pages past this offset are charged to the writer's cgroup */
	uint64_t times_full;   /* memory_times_full() when the writes began */
};

/* The file's copy in the kernel's page cache. */
struct kernel_copy {
	struct list link;  /* in loans.copies, while it has a charge */
	uint64_t charge;   /* taken from the memory budget; 0 if there is no copy */
	uint64_t revision; /* content.revision when the copy began */
	int64_t used_at;

	/* Reads set these two. */
	bool emptied;          /* the kernel has dropped what it had from before that revision */
	int64_t read_whole_at; /* when a handle last had read as many bytes as the file has, or 0 */
};
