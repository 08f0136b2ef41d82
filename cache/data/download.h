/* A download, as the hook that gets it from a peer sees it. */
#pragma once

#include "cache/node/node.h"

/* One run. Its pages point to it from when it is queued until they have arrived or it ends. */
struct download {
	struct job job;
	struct engine *engine;
	struct node *node;
	uint32_t index, count;
	enum pool_id pool;
	bool awaits_peer; /* so no peer may wait for it */
	int64_t queued_at;
	int64_t started_at, progress_at; /* 0 while it is queued */
};

/* Keeps those who wait for a running download from giving up (D7). */
void download_note_progress(struct download *download);
/* Leaves a running download its first `count` pages, and queues another for the rest. */
MUST_CHECK int download_split(struct download *download, uint32_t count);
/* engine_wait_for_remote() for the end of a download of the node, or of a page of one. Waits. */
int download_wait(struct engine *engine, const struct caller *caller, const struct node *node,
                  int64_t deadline);
