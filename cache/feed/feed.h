/*
 * The change feed: mounts of one bucket tell each other what they uploaded and deleted, through
 * small objects under FEED_PREFIX, so that a change shows within seconds rather than at the next
 * listing. The feed has its own threads and lock, and knows nothing of the engine; index/ uses it.
 *
 * Terms:
 *   node    here, one mount's disk folder, known by a 64-bit id; not a struct node
 *   change  a key, with the object that it now has or with none
 *   entry   one object of the feed, which holds a batch of one node's changes (see entry.h)
 *   tick    the time between two polls, and the unit of most other intervals
 *   gap     a loss of changes that a reader knows of
 *
 * The life of a change. Up to the entry it is in writer.c, and from there in each reader.c.
 *
 *   feed_note()          publish_batch()                  trim()
 *   ----------> queued ------------------> in an entry ------------> deleted
 *                                               | list_entries()
 *                                               v
 *          delivered <----------------------- known ----------------------> skipped, as a gap
 *                       deliver_fetched()              deliver_fetched():
 *                                                      it cannot be read
 *
 * Rules:
 *   F1  The feed is only a hint: changes may come late, twice, out of order or never.
 *   F2  Every attempt to publish has a new name, so an entry is never rewritten, and a reader needs
 *       to fetch a name only once.
 *   F3  An entry is delivered whole or not at all, and only after remote_confirm() has shown that
 *       it was listed by the right remote.
 *   F4  The writer's queue is bounded, and holds only whole lines. Changes that do not fit are
 *       replaced by one line that makes readers report a gap.
 *   F5  An entry stays for FEED_RETENTION_TICKS at least. A reader that was cut off for longer
 *       reports a gap.
 *   F6  Mounts may have a faster way, a relay, to tell each other of changes. An entry that has
 *       gone that way has an alias in its name. One of them reads the feed, and forwards the other
 *       entries; the rest read it only while they cannot rely on the relay.
 */
#pragma once

#include "backends/remote/remote.h"

#define FEED_PREFIX ".tierfs/feed/"

struct feed;
struct feed_entry;

struct feed_change {
	const char *key; /* when delivered: UTF-8, but like a listed key not always a valid path */
	const struct remote_object *object; /* NULL for a deletion */
};

/* How long a mount that has stopped forwarding entries may keep the others from taking over. */
#define FEED_RELAY_TERM (5 * SECOND)

enum feed_duty { FEED_READS_ALL, FEED_RELAYS, FEED_RESTS };

/* See F6. These run on the feed's threads, and may block for a moment. */
struct feed_relay {
	/* Called once a tick, unless the last poll has failed. */
	enum feed_duty (*duty)(void *context);
	/* The same number on all mounts that share the relay; 0 if it is not known. */
	uint64_t (*tag)(void *context);
	/* `own` says that the entry is about to be published here, and was not fetched. */
	int (*forward)(void *context, uint64_t node, int64_t date, const struct feed_entry *entry,
	               bool own);
	void *context;
};

struct feed_config {
	struct remote *remote;
	uint64_t node;  /* this node's own changes are not delivered to it */
	bool read_only; /* only listens */
	/* Receives other nodes' changes. It runs on the reader's thread, and may block. */
	void (*deliver)(void *context, const struct feed_change *changes, size_t count);
	/* Optional. Before an entry is delivered, names its writer and gives its date. */
	void (*heard)(void *context, uint64_t node, int64_t date);
	/* Reports a gap, which a listing of the bucket must fill. It runs on the same thread. */
	void (*gap)(void *context);
	void *context;
	const struct feed_relay *relay; /* optional; outlives the feed */
	int64_t tick; /* between polls, and the unit of the other intervals; 0 for a second */
};

/* Starts polling about once a second, for changes from a little before now. Never blocks. */
MUST_CHECK int feed_start(const struct feed_config *config, struct feed **out);
/* Returns promptly, whatever the remote does. Queued changes are dropped, so flush first. */
void feed_stop(struct feed *feed);

/* Queues a copy of the change for the next entry. Any thread; never waits for the remote. */
void feed_note(struct feed *feed, const struct feed_change *change);
/* Publishes what was noted before the call, and blocks meanwhile. A failure leaves it queued. */
MUST_CHECK int feed_flush(struct feed *feed, const struct cancel *cancel);
