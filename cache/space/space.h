/* Room in the two local tiers: eviction, write-back, and the disk workers. */
#pragma once

#include "cache/node/node.h"

/* budget.c */

/* Brings the memory budget's limit up to date, unless that was done a moment ago. */
void memory_measure(struct engine *engine);
/*
 * After the tmpfs has refused `bytes` that the budget had room for: lowers the budget, and waits
 * until eviction has made that much room. *since starts at 0, and bounds a run of attempts.
 */
MUST_CHECK int memory_await_eviction(struct engine *engine, const struct caller *caller,
                                     const struct node *node, uint64_t bytes, int64_t *since);
bool memory_has_room(const struct engine *engine, const struct node *node, uint64_t bytes);
bool disk_has_room(struct engine *engine, uint64_t bytes);
/* They wait until there is room, which the caller takes before unlocking. */
MUST_CHECK int memory_await_room(struct engine *engine, const struct caller *caller,
                                 const struct node *node, uint64_t bytes);
MUST_CHECK int disk_await_room(struct engine *engine, const struct caller *caller,
                               const struct node *node, uint64_t bytes);
/* Sizes the disk budget, once the catalog is open. */
MUST_CHECK int disk_budget_start(struct engine *engine, const struct engine_config *config);

/* reclaim_memory.c */

int64_t reclaim_memory(struct engine *engine);
/* Starts evicting up to about `bytes` of a file, and returns how much. Waits. */
uint64_t node_evict_pages(struct engine *engine, struct node *node, uint64_t bytes);

/* leftovers.c */

/* Takes over the file, even if it fails. */
MUST_CHECK int leftovers_add(struct engine *engine, struct memory_file *file);
/* No file is removed before the changes made so far are committed. */
void leftovers_await_commit(struct engine *engine);
uint64_t leftovers_bytes(const struct engine *engine);

/* reclaim_disk.c */

/* Evicts until `bytes` fit, but never waits for the remote. Waits for the disk. */
MUST_CHECK int disk_make_room(struct engine *engine, uint64_t bytes);
/* Whether its disk copy could be dropped this moment. */
bool node_may_drop(const struct node *node);
/* Drops its disk copy, or the whole file if the bucket does not have it. */
void node_drop(struct engine *engine, struct node *node);
int64_t reclaim_disk(struct engine *engine);

/* disk_worker.c */

/* The page has its charge. */
void page_start_disk_load(struct engine *engine, struct page *page, bool urgent);
/* The page has its reservation. */
void page_start_save(struct engine *engine, struct page *page, bool urgent);
void page_end_load(struct engine *engine, struct page *page, uint32_t length, int err);
/* Deals with a slot that cannot be read. Returns whether the page can be had all the same. */
bool page_heal(struct engine *engine, struct page *page);

/* write_back.c */

/* Makes the nodes' content, as of now, their stable version. The caller commits. Waits. */
MUST_CHECK int write_back(struct engine *engine, const struct caller *caller, struct node **nodes,
                          size_t count);
/* Whether a checkpoint would have nothing to do. */
bool node_is_durable(const struct node *node);
/* checkpoint() for each file under `top` that has had unsaved changes since `before`. */
MUST_CHECK int write_back_unsaved(struct engine *engine, const struct caller *caller,
                                  const struct node *top, int64_t before);
/* Writes the `cache` files under `top` to disk, as far as there is room. */
MUST_CHECK int write_back_cached(struct engine *engine, const struct caller *caller,
                                 const struct node *top);
int64_t write_back_run(struct engine *engine);
/* Makes every `keep` and `local` file durable, for a stop. Waits. */
MUST_CHECK int write_back_all(struct engine *engine);
/* How many files a power loss would still set back. */
uint64_t write_back_pending_files(const struct engine *engine);

/* ranking.c */

/* These tell the eviction policies of a use, a lookup that missed, and a new name. */
void space_note_use(struct engine *engine, const struct node *node, uint32_t thread, bool write);
void space_note_miss(struct engine *engine, uint32_t thread);
void space_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash);
/* Takes the node out of both policies. */
void space_forget(struct engine *engine, const struct node *node);
void space_node_changed(struct engine *engine, struct node *node, unsigned changes);

/* space.c */

MUST_CHECK int space_create(struct engine *engine);
void space_destroy(struct engine *engine);
/* How many pages are on their way to the disk. */
unsigned space_saves_in_flight(const struct engine *engine);
