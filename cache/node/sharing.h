/* What cache/fleet/ notes about a file while its node is in memory. fleet.h explains the terms. */
#pragma once

#include "util/list.h"

#define SHARING_HOLDERS 4

/* It stays zeroed without a cluster. Times are by clock_now(). */
struct sharing {
	struct announcement *queued; /* which holds the node */
	uint64_t announced;          /* sums up its record; 0 if that is not known */
	uint64_t checksum;           /* of the content, as of checksum_revision */
	uint64_t checksum_revision, stamped_revision;

	uint64_t holders[SHARING_HOLDERS]; /* other members that have this version, then zeros */
	int64_t asked_at;                  /* when the cluster last named them */
	uint64_t supplier; /* the member that last sent pages, for as long as it has those */

	struct list recent_link, kept_link; /* of a peer's copy; each holds the node */
	int64_t recent_until;
	uint64_t kept_bytes;

	bool renamed;     /* it needs a new timestamp */
	bool served;      /* some peer has read it */
	bool loaded;      /* it is in memory only because a peer has asked for it */
	bool distrusts;   /* a peer's bytes have failed its checksum */
	bool unread;      /* a peer has sent pages, and the next open is that peer's hit */
	bool hit_awaited; /* it is large, and was opened before anybody had sent pages */
};
