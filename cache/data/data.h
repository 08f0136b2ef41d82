/* Reading and changing a file's bytes, and loading its pages. */
#pragma once

#include "cache/node/tree.h"

/* The most pages that one download asks for, and the same of a remote that is quick. */
#define RUN_PAGES 4
#define LONG_RUN_PAGES 16

struct handle {
	struct engine *engine;
	struct node *node;
	struct list link;
	uint64_t parent_ino; /* of an unnamed file */
	uint64_t allowance;  /* memory set aside for direct writes */
	uint32_t thread;
	uint32_t window, next_page; /* read-ahead: its size in pages, and the page expected */
	enum tier served_by;
	enum route route;
	bool writable, readable, routed, blank;
};

/* load.c */

/* Starts loading what there is room for in a range, and returns the index that it reached. */
uint32_t pages_start_loads(struct engine *engine, struct node *node, uint32_t first, uint32_t end,
                           bool urgent);
uint32_t read_ahead_limit(const struct engine *engine, enum tier source);
/* Passes a whole file through memory, and checks it if it is small. Waits. */
MUST_CHECK int content_fetch(struct engine *engine, const struct caller *caller, struct node *node);
/* Gives every page a slot, without promising to keep it. Waits. */
MUST_CHECK int content_copy_to_disk(struct engine *engine, const struct caller *caller,
                                    struct node *node);
/* Forgets every local copy of a synced file that nothing is working on. */
void content_forget_local(struct engine *engine, struct node *node);
/* Ends its need for the object: every page becomes dirty or has a slot. Waits. */
MUST_CHECK int content_materialize(struct engine *engine, const struct caller *caller,
                                   struct node *node);

/* write.c */

/* Lets a write that has been answered land. Fails only if the caller gives up. Waits. */
int content_await_append(struct engine *engine, const struct caller *caller, struct node *node);
/* Fails the file's writers from now on, and drops a `cache` file: part of a block is wrong. */
void content_fail_writers(struct engine *engine, struct node *node, int err);
/* Before a change of the bytes. Waits. */
MUST_CHECK int content_prepare_change(struct engine *engine, struct node *node);
/* Waits. */
MUST_CHECK int content_truncate(struct engine *engine, const struct caller *caller,
                                struct node *node, uint64_t size);

/* download.c */

/* A link that is known only from a listing has its target in the bucket. Waits. */
MUST_CHECK int symlink_fetch(struct engine *engine, const struct caller *caller, struct node *node);

/* prefetch.c */

MUST_CHECK int prefetcher_create(struct engine *engine);
void prefetch_on_stat(struct engine *engine, struct node *node, uint32_t thread);
void prefetch_on_use(struct engine *engine, struct node *node, uint32_t thread, bool write);
/* Before a file is opened for reading. */
void prefetch_successors(struct engine *engine, struct node *node);
/* It was opened, or it left memory. */
void prefetch_outcome(struct engine *engine, struct node *node, bool used);
void prefetch_node_changed(struct engine *engine, struct node *node, unsigned changes);
void prefetcher_destroy(struct engine *engine);
