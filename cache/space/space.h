/*
 * Room in the two local tiers. This module says whether bytes fit a budget, makes callers wait
 * until they do, evicts ahead of need, and moves pages between memory and disk.
 *
 *   charge       what a page counts against the memory budget
 *   reservation  what a page holds of the disk budget, so that its next save cannot lack room
 *   save         a disk worker's copy of one page to a new slot; it is not synced
 *   write-back   saving all of a file's dirty pages, syncing them, and making the result its
 *                durable version
 *   drop         freeing a page's memory, or a file's slots
 *   claim        disk room for downloading the part of a file that only its object has
 *   fresh        said of a `cache` file that has just been written, and may be about to be renamed
 *   leftover     a memory file of the last run that another process still holds
 *
 * How a page leaves memory (reclaim_memory.c, and then drop_pages.c):
 *
 *               evict_page(), if the disk lacks it
 *     RESIDENT ------------------------------------> EVICTING | SAVING
 *      ^    |                                            |
 *      |    | evict_page(), otherwise                    | end_save()
 *      |    v                                            |
 *      +- EVICTING <-------------------------------------+
 *      ^    |
 *      |    | drop_batch(), which commits if the catalog places the page in memory
 *      |    v
 *      |  DROPPING --- drop_run() ----> a hole in the memory file
 *      |
 *      page_pin(), page_make_dirty() or a loan cancels the eviction, until DROPPING is set.
 *
 * S1  Bytes are charged or reserved before the engine writes them. Room that a caller has found is
 *     its own only if it takes it before the lock is next released.
 * S2  A page is dropped from memory only while it is clean and not pinned, and only after the
 *     committed version has stopped placing it there (V2).
 * S3  A page has one job, so at most one load or save of it is queued or running.
 * S4  A file has at most one write-back at a time, which owns NODE_WRITING_BACK.
 * S5  A version becomes durable only after its slots are synced. Small `cache` files skip the sync:
 *     opening one checks every page against its hash, so a lost slot makes a miss.
 * S6  A file is dropped from disk only if it is unpinned, and either synced or of class `cache`.
 *     Any other that still needs its object may lose the slots of its unchanged pages.
 * S7  A download whose bytes cannot be dropped starts only with a claim for them all. Claims leave
 *     writers an eighth of the room, up to 1 GiB, and those of removed files leave them half.
 * S8  The only copy of a fresh file is dropped only when no older file can go, and a caller waits.
 *
 * Start with reclaim_memory.c and write_back.c.
 */
#pragma once

#include "cache/node/tree.h"

/* The most threads that free memory at once. */
#define MAX_DROPPERS 8

/* Finding room (S1). */

/* Brings the memory budget's limit up to date, unless that was done a moment ago. Waits. */
void memory_measure(struct engine *engine);
/* Whether the bytes fit, and the node's memory file too if it has none yet. */
bool memory_has_room(const struct engine *engine, const struct node *node, uint64_t bytes);
/* Whether the bytes fit. It also brings the limit up to date, and starts eviction near it. */
bool disk_has_room(struct engine *engine, uint64_t bytes);
/* Returns once there is room. Gives -ENOSPC, and logs why, if there will be none. Waits. */
MUST_CHECK int memory_await_room(struct engine *engine, const struct caller *caller,
                                 const struct node *node, uint64_t bytes);
/* The same for the disk, where it also waits for uploads that will free some. Waits. */
MUST_CHECK int disk_await_room(struct engine *engine, const struct caller *caller,
                               const struct node *node, uint64_t bytes);
/*
 * For a caller whom the tmpfs has refused `bytes` that the budget had room for. Lowers the budget,
 * and returns once eviction has made that much room. *since is 0 before the first of a series of
 * attempts, and limits how long the series lasts. Waits.
 */
MUST_CHECK int memory_await_eviction(struct engine *engine, const struct caller *caller,
                                     const struct node *node, uint64_t bytes, int64_t *since);
/* Drops files until `bytes` fit, or gives -ENOSPC. Waits, but never for the remote. */
MUST_CHECK int disk_make_room(struct engine *engine, uint64_t bytes);
/*
 * The same for bytes that have nowhere else to go. As a last resort, it drops what the bucket has
 * too from files that are in use or changed, and then fresh files. Waits.
 */
MUST_CHECK int disk_force_room(struct engine *engine, uint64_t bytes);

/* Room for what only a file's object has (S7). */

/*
 * Returns once there is room to upload the file after a change that keeps its first `end` bytes and
 * adds `added`. Gives -ENOSPC, and logs why, if there will be none. Waits, unless there is room.
 */
MUST_CHECK int disk_await_room_to_change(struct engine *engine, const struct caller *caller,
                                         struct node *node, uint64_t end, uint64_t added);
/* Gives -ENOSPC, and logs why, if the whole file would not fit once others had made way. Waits. */
MUST_CHECK int disk_check_copy(struct engine *engine, const struct node *node);
/*
 * Makes the claim, which lasts while the node is NODE_SENDING, or for a removed file while it is
 * open. -EBUSY if other uploads' claims are in the way, and otherwise -ENOSPC. Waits.
 */
MUST_CHECK int disk_claim(struct engine *engine, struct node *node);
/* A client is about to remove the file. If it is open, its disk copy gets a claim, or is dropped.
 */
void space_note_delete(struct engine *engine, struct node *node);

/* Evicting a given file. */

/* Starts evicting about `bytes` of the file from memory, and returns how much. Waits. */
uint64_t node_evict_pages(struct engine *engine, struct node *node, uint64_t bytes);
/* Whether node_drop() may be called now: S6 allows it, and no user of the file would suffer. */
bool node_may_drop(const struct node *node);
/* Drops the file's disk copy, or removes the whole file if the bucket does not have it. */
void node_drop(struct engine *engine, struct node *node);
/* Has an unpinned, synced file do without slots and saves, since its object has every byte. */
void node_rely_on_object(struct engine *engine, struct node *node);

/* Moving pages between memory and disk. The node is signalled when a load or a save ends. */

/* Queues the load of a page from its slot. The caller has charged the page. */
void page_start_disk_load(struct engine *engine, struct page *page, bool urgent);
/* Ends a load, from disk or from the bucket, with `length` bytes. Waits, after an error. */
void page_end_load(struct engine *engine, struct page *page, uint32_t length, int err);
/* Queues a save. The caller has found room for page_unreserved(), which this call reserves. */
void page_start_save(struct engine *engine, struct page *page, bool urgent);
/* How many saves are queued or running. */
unsigned space_saves_in_flight(const struct engine *engine);
/*
 * Gives up a page's damaged slot, and returns true, if memory or the bucket has the bytes too.
 * Otherwise it logs the loss, and removes the file if it is of class `cache`.
 */
bool page_heal(struct engine *engine, struct page *page);
/* The same for a slot on a drive that has failed, except that the only copy is left as it is. */
bool page_rescue(struct engine *engine, struct page *page);
/* This module's part of the drive_changed hook. */
void space_drive_changed(struct engine *engine);

/* --disk-writes. */

/* Whether the file is to be uploaded from memory, so that its upload costs no drive a write. */
bool allowance_spares_upload(const struct engine *engine, const struct node *node);
/* Reads what the drives have spent, once they are open. */
MUST_CHECK int allowance_start(struct engine *engine, const struct engine_config *config);
/* The body of TIMER_ALLOWANCE, which records that. Returns when to run next, or 0. Waits. */
int64_t allowance_run(struct engine *engine);
/* Records it exactly, for a stop. Waits. */
void allowance_stop(struct engine *engine);

/* Write-back. */

/* Makes the held nodes' content, as of now, their durable version. The caller commits. Waits. */
MUST_CHECK int write_back(struct engine *engine, const struct caller *caller, struct node **nodes,
                          size_t count);
/* Whether a write-back would have nothing to do. */
bool node_is_durable(const struct node *node);
/* write_back() for each file under `top` that has had unsaved changes since `before`. Waits. */
MUST_CHECK int write_back_unsaved(struct engine *engine, const struct caller *caller,
                                  const struct node *top, int64_t before);
/* write_back() for the `cache` files under `top`, as far as the disk has room. Waits. */
MUST_CHECK int write_back_cached(struct engine *engine, const struct caller *caller,
                                 const struct node *top);
/* Makes every `keep` and `local` file durable and syncs the catalog, for a stop. Waits. */
MUST_CHECK int write_back_all(struct engine *engine);
/* About how many files a power loss would set back. It is 0 only if there is none. */
uint64_t write_back_pending_files(const struct engine *engine);

/* What the eviction policies are told. `thread` is the client's. */

/* The file was opened for reading, or written and closed. Returns whether it continues a chain. */
bool space_note_use(struct engine *engine, const struct node *node, uint32_t thread, bool write);
/* A lookup in the directory found nothing. */
void space_note_miss(struct engine *engine, const struct node *dir, uint32_t thread);
/* The thread has created a file in the directory, and has it open. */
void space_note_create(struct engine *engine, const struct node *dir, uint32_t thread);
/* The node has a new name. `old_hash` was its by_name.hash. */
void space_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash);
/* Takes the node out of both policies. */
void space_forget(struct engine *engine, const struct node *node);
/* This module's part of the node_changed hook. */
void space_node_changed(struct engine *engine, struct node *node, unsigned changes);

/* Leftovers. */

/* Takes over the file, even on failure. It is only for recovery, before the threads start. */
MUST_CHECK int leftovers_add(struct engine *engine, struct memory_file *file);
/* The same in two steps, for the sweep that follows a start. The first is called unlocked. */
uint64_t leftover_measure(struct memory_file *file);
MUST_CHECK int leftovers_add_measured(struct engine *engine, struct memory_file *file,
                                      uint64_t bytes);
/* Keeps every leftover until the changes made so far are committed (V2). It does not wait. */
void leftovers_await_commit(struct engine *engine);
/* What the leftovers take of the tmpfs. It is 0 only if there is none. */
uint64_t leftovers_bytes(const struct engine *engine);

/* The module's three timers. Each returns when to run next, or 0. Waits. */

int64_t reclaim_memory(struct engine *engine);
int64_t reclaim_disk(struct engine *engine);
int64_t write_back_run(struct engine *engine);

/* Starting and stopping. */

MUST_CHECK int space_create(struct engine *engine);
/* Sizes the disk budget, once the drives are open. */
void disk_budget_start(struct engine *engine);
void space_destroy(struct engine *engine);
