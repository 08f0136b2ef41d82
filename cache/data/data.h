/*
 * A file's bytes. This module reads, writes and truncates through a handle, and loads the pages
 * that those need, on demand and in advance. All bytes pass through the file's memory file.
 *
 *   run         consecutive pages that one request downloads
 *   read-ahead  loading the pages that follow those that a handle reads
 *   prefetch    loading other files, which are expected to be opened next
 *   small file  one of at most ENGINE_WHOLE_FILE, which is fetched and verified whole
 *
 * How a page comes into memory (space.h shows how it leaves):
 *
 *                    pages_start_loads()            page_end_load()
 *     on disk or in ---------------------> LOADING -----------------> RESIDENT
 *     the bucket    <---------------------                               |
 *                    page_end_load(), failed                             | begin_write()
 *                                                                        v
 *     a hole ----------------------------------------------------> RESIDENT | DIRTY
 *                              begin_write()
 *
 * D1  A read or a write covers at most two pages, and waits for the memory of both at once, so
 *     that requests cannot each hold half of what they need.
 * D2  A request copies to or from a page only while it has the page pinned, and never while the
 *     page is being loaded or dropped.
 * D3  No write enters a page while a save is copying it.
 * D4  A truncation has the file to itself: it sets NODE_FROZEN, which stops new work on the pages,
 *     and then waits until content.busy is 0.
 * D5  The catalog forgets a `cache` file's versions before its bytes change, so that a crash in
 *     the middle of a rewrite leaves a miss.
 * D6  At most one append to a file has been answered and not yet copied. Every other use of the
 *     bytes or the size begins with content_await_append().
 * D7  A wait for a download ends with -EIO after REMOTE_TIMEOUT, or for an open `cache` file after
 *     MISS_DEADLINE. Time does not count while the page's download makes progress, nor while it
 *     queues behind others that do.
 *
 * Start with read.c and load.c.
 */
#pragma once

#include "cache/node/tree.h"

/* The usual length of a run. */
#define RUN_PAGES 4
/* A `cache` file that cannot be had is promised to be a miss within 2 s. */
#define MISS_DEADLINE (1800 * MILLISECOND)

/* An open file. cache/namespace/ makes and closes it. */
struct handle {
	struct engine *engine;
	struct node *node;   /* held */
	struct list link;    /* in the list of open handles */
	uint64_t parent_ino; /* of an unnamed file */
	uint32_t thread;     /* the client's, which opened it */
	enum tier served_by; /* the slowest tier that held a part of the file then */
	bool writable, readable;
	bool any_close_counts; /* another thread has written through it, or its opener has closed it
	                        */

	uint32_t read_ahead_pages; /* the size of the window */
	uint32_t next_page;        /* the one that a sequential reader would read next */

	uint64_t bytes_read; /* starts again from 0 when it reaches the size of the file */

	int64_t failed_began, failed_at; /* of the latest read that gave -EIO */

	/* Only cache/loan/ writes these. */
	bool routed; /* it has been through engine_route(), so `route` is valid */
	enum route route;
	bool lent_writable;        /* the client has the file on loan, to fill it */
	uint64_t allowance;        /* memory set aside for direct writes */
	bool cached;               /* it uses the kernel's page cache */
	bool counted_whole;        /* the whole file was counted as read at its open */
	uint64_t emptied_revision; /* the revision at which its open emptied the page cache, or 0 */
};

/* Loading pages. */

/*
 * Starts loading the pages from `first` up to `end`, as far as there is room, and returns the index
 * that it reached. A load that is not urgent leaves room for the callers who wait for some.
 */
uint32_t pages_start_loads(struct engine *engine, struct node *node, uint32_t first, uint32_t end,
                           bool urgent);
/* The most pages of one file to load ahead from that tier. */
uint32_t read_ahead_limit(const struct engine *engine, enum tier source);
/* Downloads the target of a symlink that is known only from a listing. Waits. */
MUST_CHECK int symlink_fetch(struct engine *engine, const struct caller *caller, struct node *node);

/* Whole files. The caller holds the node. */

/*
 * Loads every page in turn, and verifies a small file against its object's checksum. One that keeps
 * failing that gives -EIO, and is removed if it is of class `cache`. Waits.
 */
MUST_CHECK int content_fetch(struct engine *engine, const struct caller *caller, struct node *node);
/* Loads the first page that only the bucket has, to learn whether it can be had. Waits. */
MUST_CHECK int content_probe(struct engine *engine, const struct caller *caller, struct node *node);
/* Gives every page a slot, which eviction may take away again. Waits. */
MUST_CHECK int content_copy_to_disk(struct engine *engine, const struct caller *caller,
                                    struct node *node);
/*
 * Makes the file independent of its object (U2): every page gets dirty or has a slot. It downloads
 * nothing if disk_claim() fails. Waits.
 */
MUST_CHECK int content_materialize(struct engine *engine, const struct caller *caller,
                                   struct node *node);

/* Changing the bytes. */

/* Sets NODE_FROZEN, once no other thread has it set. Fails only if the caller gives up. Waits. */
int node_freeze(struct engine *engine, const struct caller *caller, struct node *node);
void node_thaw(struct engine *engine, struct node *node);
/* Returns once no append is pending (D6). Fails only if the caller gives up. Waits. */
int content_await_append(struct engine *engine, const struct caller *caller, struct node *node);
/* Must come before any change of the bytes. It marks the node as written, and keeps D5. Waits. */
MUST_CHECK int content_prepare_change(struct engine *engine, struct node *node);
/* Makes the file `size` long. Waits. */
MUST_CHECK int content_truncate(struct engine *engine, const struct caller *caller,
                                struct node *node, uint64_t size);
/*
 * Fails the file's present writers from now on. A `cache` file that has changed is removed, as its
 * readers would take a part of it for the whole.
 */
void content_fail_writers(struct engine *engine, struct node *node, int err);

/* Prefetching. `thread` is the client's. None of these waits. */

/* Learns the order of a thread's stats, and starts loading the first few files of a series. */
void prefetch_on_stat(struct engine *engine, struct node *node, uint32_t thread);
/* Learns the order in which a thread reads and writes files. */
void prefetch_on_use(struct engine *engine, struct node *node, uint32_t thread, bool write);
/* Starts loading the files that have followed this one, which is being opened for reading. */
void prefetch_successors(struct engine *engine, struct node *node);
/* Counts the file's prefetch, if it had one, as used or as wasted. */
void prefetch_outcome(struct engine *engine, struct node *node, bool used);
/* This module's part of the node_changed hook. */
void prefetch_node_changed(struct engine *engine, struct node *node, unsigned changes);
MUST_CHECK int prefetcher_create(struct engine *engine);
void prefetcher_destroy(struct engine *engine);

/* Starts a save of each page on a drive that is being emptied. A write-back follows. Waits. */
MUST_CHECK int content_leave_closed_drives(struct engine *engine, struct node *node);
