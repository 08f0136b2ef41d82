/*
 * The change feed: mounts of one bucket tell each other what they uploaded and deleted, through
 * small objects under FEED_PREFIX. It is a hint: changes may come late, twice, out of order or
 * never.
 */
#pragma once

#include "backends/remote/remote.h"

#define FEED_PREFIX ".tierfs/feed/"

struct feed;

struct feed_change {
	const char *key; /* when delivered: UTF-8, but like a listed key not always a valid path */
	const struct remote_object *object; /* NULL for a deletion */
};

struct feed_config {
	struct remote *remote;
	uint64_t node;  /* this node's own changes are not delivered to it */
	bool read_only; /* only listens */
	/* From the feed's threads, one call at a time; may block and use the remote. */
	void (*deliver)(void *context, const struct feed_change *changes, size_t count);
	/* Changes were certainly missed, so a listing is due. */
	void (*gap)(void *context);
	void *context;
	int64_t tick; /* between polls, and the unit of the other intervals; 0 for a second */
};

/* Starts polling about once a second, for changes from a little before now. Never blocks. */
MUST_CHECK int feed_start(const struct feed_config *config, struct feed **out);
/* Prompt, whatever the remote does. What is unpublished is dropped: flush first. */
void feed_stop(struct feed *feed);

/* Queues a change for the next batch. Never blocks; the queue is bounded. */
void feed_note(struct feed *feed, const struct feed_change *change);
/* Publishes what was noted before the call, now. After a failure it stays queued. */
MUST_CHECK int feed_flush(struct feed *feed, const struct cancel *cancel);
