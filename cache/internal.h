/*
 * What the engine's files ask of each other. Everything is called with the engine locked. "Waits"
 * means that the lock is let go meanwhile: a node must be held across that, and may have changed.
 */
#pragma once

#include "cache/state.h"
#include "util/log.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* The engine whose lock this thread holds, if any. */
extern _Thread_local const struct engine *locked_engine;

#define assert_locked(engine) assert(locked_engine == (engine))

static inline void engine_lock(struct engine *engine)
{
	assert(!locked_engine);
	pthread_mutex_lock(&engine->lock);
	locked_engine = engine;
}

bool engine_try_lock(struct engine *engine);

static inline void engine_unlock(struct engine *engine)
{
	assert_locked(engine);
	assert(!engine->waits_forbidden);
	if (engine->changes_pending)
		engine->hooks->apply_changes(engine);
	locked_engine = NULL;
	pthread_mutex_unlock(&engine->lock);
}

/* Between these two, releasing the lock is a bug, as it is while a list is being walked. */
static inline void forbid_waits(struct engine *engine)
{
	assert_locked(engine);
	engine->waits_forbidden++;
}

static inline void allow_waits(struct engine *engine)
{
	engine->waits_forbidden--;
}

/* Unlocks and passes a result on. */
static inline int unlock_and_return(struct engine *engine, int result)
{
	engine_unlock(engine);
	return result;
}

/* The date, by a clock that does not jump while the engine runs. */
static inline int64_t engine_time(const struct engine *engine)
{
	return clock_now() + engine->wall_offset;
}

static inline bool is_file(const struct node *node)
{
	return S_ISREG(node->row.mode);
}

static inline bool is_dir(const struct node *node)
{
	return S_ISDIR(node->row.mode);
}

static inline bool is_linked(const struct node *node)
{
	return !(node->state & NODE_UNLINKED);
}

static inline bool is_synced(const struct node *node)
{
	return node->row.flags & ROW_SYNCED;
}

static inline uint32_t pages_in(uint64_t size)
{
	return (uint32_t)((size + ENGINE_PAGE - 1) / ENGINE_PAGE);
}

static inline uint64_t page_offset(uint32_t index)
{
	return (uint64_t)index * ENGINE_PAGE;
}

/* How much of a page lies below `size`. */
static inline uint32_t page_span(uint32_t index, uint64_t size)
{
	return (uint32_t)min_u64(ENGINE_PAGE, excess(size, page_offset(index)));
}

/* What a length takes on disk. */
static inline uint32_t footprint(uint32_t length)
{
	return (uint32_t)round_up(length, DISK_BLOCK);
}

/* What a length takes in the memory tier. */
static inline uint64_t memory_footprint(const struct engine *engine, uint64_t length)
{
	return round_up(length, memory_facts(engine->memory)->page_size);
}

/* What the disk budget has yet to give before the page can be saved. */
static inline uint32_t page_unreserved(const struct page *page)
{
	return (uint32_t)excess(footprint(page->length), page->reserved);
}

static inline struct disk_name disk_name_of(const struct node *node)
{
	return (struct disk_name){node->row.ino, node->row.store};
}

/* threads.c */

/* Waits for a signal, or with a caller, a moment at most. Returns why the caller gave up, if so. */
int engine_wait(struct engine *engine, pthread_cond_t *condition, const struct caller *caller);
int node_wait(struct engine *engine, const struct node *node, const struct caller *caller);
void node_signal(struct engine *engine, const struct node *node);
/* Lets others in, in the middle of a long job. */
void engine_yield(struct engine *engine);
/* To be called before blocking by other means than engine_wait(). */
void caller_blocks(const struct caller *caller);
struct caller caller_until(const struct caller *caller, int64_t deadline);
MUST_CHECK int pool_start(struct engine *engine, struct pool *pool, const char *name,
                          unsigned limit, bool moves_pages);
void pool_add(struct engine *engine, struct pool *pool, struct job *job, bool urgent);
/* Runs what is queued, and ends the threads. Waits. */
void pool_stop(struct engine *engine, struct pool *pool);
MUST_CHECK int timer_start(struct engine *engine, struct timer *timer, const char *name,
                           int64_t (*run)(struct engine *engine));
/* Makes it run within `delay`. */
void timer_wake(struct timer *timer, int64_t delay);
/* After `halting` is set. Waits. */
void timer_stop(struct engine *engine, struct timer *timer);

/* node.c: the nodes in memory. One that is not held lasts until the lock is let go. */

/* NULL if it would have to be read from the catalog. */
struct node *node_in_memory(struct engine *engine, uint64_t ino);
/* Any node, unlinked or not. -ESTALE if there is none, and -EUCLEAN if its row is damaged. */
MUST_CHECK int node_get(struct engine *engine, uint64_t ino, struct node **out);
/* One that a client may still use. */
MUST_CHECK int node_get_live(struct engine *engine, uint64_t ino, struct node **out);
MUST_CHECK int node_child(struct engine *engine, struct node *dir, const char *name,
                          struct node **out);
MUST_CHECK int node_with_key(struct engine *engine, const char *key, struct node **out);
/* It has no name yet. */
MUST_CHECK int node_new(struct engine *engine, mode_t mode, struct node **out);
struct node *node_hold(struct node *node);
void node_release(struct node *node);
/* Takes over `name`, which is on the heap. */
void node_link(struct engine *engine, struct node *node, struct node *dir, char *name);
void node_unlink(struct engine *engine, struct node *node);
/* Takes over `key` and `etag`, which may be NULL, and forgets the rest about the old object. */
void node_set_key(struct engine *engine, struct node *node, char *key, char *etag);
void node_swap_keys(struct engine *engine, struct node *a, struct node *b);
uint64_t name_hash(uint64_t parent, const char *name);
uint64_t key_hash(const char *key);
/* Notes what the node's key now holds. */
MUST_CHECK int node_set_object(struct engine *engine, struct node *node,
                               const struct remote_object *object);
MUST_CHECK int node_path(const struct node *node, char *out, size_t size);
size_t node_path_length(const struct node *node);
bool node_is_under(const struct node *node, const struct node *top);
/* For messages. */
struct display_path {
	char text[512];
};
struct display_path node_display_path(const struct node *node);
/* Frees idle nodes while there are too many. */
void nodes_trim(struct engine *engine);
void nodes_free_all(struct engine *engine);

/* review.c: what follows from a node's state. */

void node_settings(const struct node *node, struct settings *out);
/* After a directory's text or path has changed. */
MUST_CHECK int dir_load_settings(struct engine *engine, struct node *dir);
/* Its object is not what it should be, and it has no need of it. */
void node_upload_again(struct engine *engine, struct node *node);
/* Whether the node belongs in the bucket; and whether, beyond that, it has yet to be sent. */
bool node_is_uploaded(const struct engine *engine, const struct node *node);
bool node_is_unsent(const struct engine *engine, const struct node *node);
bool node_is_droppable(const struct node *node);
/* Unlinks it for good. `unseen`: the kernel did not ask for that, and must be told. */
void node_remove(struct engine *engine, struct node *node, bool unseen);
void node_invalidate(struct engine *engine, const struct node *node);
/* Tells the watcher that the name no longer leads where it did. */
void name_invalidate(struct engine *engine, uint64_t parent, const char *name);
/* Puts its upload off. */
void node_delay_upload(struct node *node, int64_t delay);
/* The node's descendants have a new path or new settings. */
void dir_needs_walk(struct engine *engine, struct node *dir);
/* Reviews the descendants of every such directory. Waits. */
MUST_CHECK int walk_changed_dirs(struct engine *engine, const struct caller *caller);

/* keys.c: the bucket's layout. */

#define RESERVED_NAME ".tierfs"
#define SETTINGS_PREFIX RESERVED_NAME "/settings/"
#define KEY_SIZE (REMOTE_KEY_MAX + 1)

enum key_kind { KEY_FILE, KEY_SYMLINK, KEY_MARKER, KEY_SETTINGS };

/* Where the node belongs in the bucket. */
MUST_CHECK int key_of(const struct engine *engine, const struct node *node, char key[KEY_SIZE]);
MUST_CHECK int key_for(const char *path, enum key_kind kind, char key[KEY_SIZE]);
/* -EINVAL for a key that cannot be a path. */
MUST_CHECK int key_parse(const char *key, char path[KEY_SIZE], enum key_kind *kind);
/* What is at the key's path, or as far along it as there is anything. NULL if it has no path. */
struct node *key_nearest_node(struct engine *engine, const char *key);
/* Whether a node of this type may have the name. `below` is the longest path under it. */
MUST_CHECK int key_check_name(const struct engine *engine, const struct node *dir, const char *name,
                              mode_t mode, size_t below);
/* Sets or clears ROW_MOVED. */
void key_check_place(struct engine *engine, struct node *node);

/* commit.c: keeping the catalog in step. */

/* Both cover every change made before the call. They wait. */
MUST_CHECK int commit(struct engine *engine);
MUST_CHECK int commit_durably(struct engine *engine);
/* For a caller that has promised nothing: a failure is left to the janitor. Waits. */
void commit_if_possible(struct engine *engine);
/* Waits. */
MUST_CHECK int commit_note(struct engine *engine, const char *kind, const char *name,
                           const char *value);
void commit_maintain_log(struct engine *engine);
/* Replaces node->content.stable or .recorded, taking over the reference. */
void node_set_durable(struct engine *engine, struct node *node, struct version *version);
void node_set_committed(struct engine *engine, struct node *node, struct version *version);
/* Releases the versions that the catalog has let go of, or with `all`, every one. */
void deferred_frees_release(struct engine *engine, bool all);

/* pages.c: a file's pages and its memory. */

struct page *page_find(const struct node *node, uint32_t index);
/* The position in content.pages of the first page from `index` on. */
uint32_t page_seek(const struct node *node, uint32_t index);
MUST_CHECK int page_make(struct node *node, uint32_t index, struct page **out);
/* Where the bytes of a page, which may be NULL, would come from. TIER_NONE for a hole. */
enum tier page_source(const struct node *node, const struct page *page, uint32_t index);
/* The slowest tier that a read of the whole file needs. */
enum tier content_source(const struct node *node);
/* Whether some page is nowhere but in the object, or would be once evicted. */
bool content_needs_object(const struct node *node);
uint64_t content_disk_bytes(const struct node *node);
MUST_CHECK int resident_file_make(struct engine *engine, struct node *node);
MUST_CHECK int resident_file_attach(struct engine *engine, struct node *node,
                                    struct memory_file *file);
/* No page has a charge any more. The `bytes` that it still holds count until it is gone. */
void resident_file_detach(struct engine *engine, struct node *node, uint64_t bytes);
/* These three change the budgets without asking whether there is room. */
void page_set_charge(struct engine *engine, struct page *page, uint32_t charge);
void page_set_reserved(struct engine *engine, struct page *page, uint32_t bytes);
void page_set_slot(struct engine *engine, struct page *page, uint32_t slot, uint32_t saved);
void page_set_evicting(struct engine *engine, struct page *page, bool evicting);
void page_make_dirty(struct engine *engine, struct page *page);
/* The memory file has no bytes for it any more. */
void page_left_memory(struct engine *engine, struct page *page);
void page_pin(struct engine *engine, struct page *page);
void page_unpin(struct engine *engine, struct page *page);
/* Ends what content.busy++ began. */
void content_release(struct engine *engine, struct node *node);
/* Forgets the pages from `index` on, none of which is busy. */
void content_cut(struct engine *engine, struct node *node, uint32_t index);
void node_mark_unsaved(struct engine *engine, struct node *node);
void node_mark_saved(struct engine *engine, struct node *node);

/* version.c: slots and versions. */

/* The new slot has one reference. The caller moves its bytes from a reservation. */
MUST_CHECK int slot_take(struct engine *engine, struct node *node, uint32_t length, uint32_t *slot);
void slot_put(struct engine *engine, struct node *node, uint32_t slot);
/* After a crash, the disk file may hold slots that no version knows. */
MUST_CHECK int slots_free_orphans(struct engine *engine, struct node *node, uint64_t file_length);
/* Gives dead slots back to the filesystem and the budget. Waits. */
void slots_free_dead(struct engine *engine);
/* With `memory`, dirty pages are named as such; otherwise their last saved state stands in. */
MUST_CHECK int version_take(struct node *node, uint64_t size, bool memory, struct version **out);
struct version *version_hold(struct version *version);
void version_put(struct engine *engine, struct node *node, struct version *version);
bool versions_match(const struct version *a, const struct version *b);
bool version_has_slots(const struct version *version);
const struct extent *version_find(const struct version *version, uint32_t index);
uint64_t versions_disk_bytes(const struct node *node);
MUST_CHECK int version_encode(const struct node *node, const struct version *version,
                              struct blob *out);
MUST_CHECK int version_decode(struct node *node, struct blob blob, struct version **out);
/* Gives a file with no pages those of a version. */
MUST_CHECK int content_restore(struct engine *engine, struct node *node,
                               const struct version *version);

/* space.c: the budgets. */

bool budget_fits(const struct budget *budget, uint64_t bytes);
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
MUST_CHECK int disk_await_room_in_write_back(struct engine *engine, const struct caller *caller,
                                             const struct node *node, uint64_t bytes);

/* reclaim_memory.c */

int64_t reclaim_memory(struct engine *engine);
/* Removes the memory files that are given up. Waits. */
void memory_collect(struct engine *engine);
uint64_t memory_headroom(const struct engine *engine);
/* Starts evicting up to about `bytes` of a file, and returns how much. Waits. */
uint64_t node_evict_pages(struct engine *engine, struct node *node, uint64_t bytes);

/* leftovers.c: the last run's memory files that other processes still hold. */

MUST_CHECK int leftovers_create(struct engine *engine);
/* Leaves the files where they are. */
void leftovers_free(struct engine *engine);
/* Takes over the file, even if it fails. */
MUST_CHECK int leftovers_add(struct engine *engine, struct memory_file *file);
/* No file is removed before the changes made so far are committed. */
void leftovers_await_commit(struct engine *engine);
uint64_t leftovers_bytes(const struct engine *engine);
/* Removes those that nobody holds any more. For one thread. Waits. */
void leftovers_collect(struct engine *engine);

/* reclaim_disk.c */

/* Evicts until `bytes` fit, but never waits for the remote. Waits for the disk. */
MUST_CHECK int disk_make_room(struct engine *engine, uint64_t bytes);
/* Whether its disk copy could be dropped this moment. */
bool node_may_drop(const struct node *node);
/* Drops its disk copy, or the whole file if the bucket does not have it. */
void node_drop(struct engine *engine, struct node *node);
/* Returns everything that is already given up to the budget. Waits. */
MUST_CHECK int disk_collect(struct engine *engine);
int64_t reclaim_disk(struct engine *engine);

/* mover.c and download.c: a page's trips. */

/* The page has its charge. */
void page_start_disk_load(struct engine *engine, struct page *page, bool urgent);
/* The page has its reservation. */
void page_start_save(struct engine *engine, struct page *page, bool urgent);
void page_end_load(struct engine *engine, struct page *page, uint32_t length, int err);
/* Deals with a slot that cannot be read. Returns whether the page can be had all the same. */
bool page_heal(struct engine *engine, struct page *page);
uint64_t page_hash(const void *data, size_t length);
/* Downloads `count` pages from this one on, which have their charges. */
void page_start_download(struct engine *engine, struct page *page, uint32_t count, bool urgent);
uint64_t checksum_add_up(const uint64_t *hashes, size_t count);

/* load.c: getting pages into memory. */

/* Starts loading what there is room for in a range, and returns the index that it reached. */
uint32_t pages_start_loads(struct engine *engine, struct node *node, uint32_t first, uint32_t end,
                           bool urgent);
/* Returns with every page of a range, two at most, resident or a hole. Waits. */
MUST_CHECK int pages_load(struct engine *engine, const struct caller *caller, struct node *node,
                          uint32_t first, uint32_t end);
uint32_t read_ahead_limit(const struct engine *engine, enum tier source);
/* The end of a window, moved back so that the next one starts with a whole request. */
uint32_t read_ahead_end(const struct engine *engine, const struct node *node, uint32_t first,
                        uint32_t window);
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

/* checkpoint.c */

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

/* write.c */

/* Lets a write that has been answered land. Fails only if the caller gives up. Waits. */
int content_await_append(struct engine *engine, const struct caller *caller, struct node *node);
/* Fails the file's writers from now on, and drops a `cache` file: part of a block is wrong. */
void content_fail_writers(struct engine *engine, struct node *node, int err);
/* Before a change of the bytes. Waits. */
MUST_CHECK int content_prepare_change(struct engine *engine, struct node *node);
void content_changed(struct engine *engine, struct node *node);
/* Waits. */
MUST_CHECK int content_truncate(struct engine *engine, const struct caller *caller,
                                struct node *node, uint64_t size);

/* file.c */

MUST_CHECK int handle_new(struct engine *engine, const struct caller *caller, struct node *node,
                          bool writable, struct handle **out);
/* Waits. */
void handle_close(struct handle *handle);
void node_writer_left(struct engine *engine, struct node *node);
/* Tells the policies and the prefetcher. */
void node_used(struct engine *engine, struct node *node, uint32_t thread, bool write);

/* loan.c and route.c */

/* Whether it is wholly in memory, and nothing is changing it. */
bool node_is_lendable(const struct node *node);
bool loan_fits(const struct engine *engine, const struct node *node, uint64_t bytes);
/* Waits, if loans that have ended are in the way. */
bool loan_can_be_had(struct engine *engine, const struct node *node, uint64_t bytes);
/* Each call adds a user, until loan_user_left(). */
void loan_begin(struct engine *engine, struct node *node, uint64_t bytes);
void loan_user_left(struct engine *engine, struct resident_file *resident);
/* The file will not be opened again, so its loan is to be tested soon. */
void loan_end_rest(struct engine *engine, struct resident_file *resident);
/* Ends the node's loan, if it has one that nobody uses any more. Waits. */
void loan_test(struct engine *engine, struct node *node);
/* The same for all that are due. Returns when to look again, or 0. Waits. */
int64_t loans_test_due(struct engine *engine, bool eager);
/* loan_test() for each file under `top` that a mapping may have changed, due or not. Waits. */
MUST_CHECK int loans_test_writable(struct engine *engine, const struct node *top);
/* Ends a blank's loan. Waits. */
MUST_CHECK int blank_take_back(struct handle *handle);
/* Waits. */
void handle_unroute(struct handle *handle);

/* direct.c: --direct-writes. */

/* Whether the handle's writes may bypass the daemon. If so, memory is set aside. Waits. */
bool direct_writes_begin(struct handle *handle);
/* Once the handle has its route. Waits. */
void direct_writes_preallocate(struct handle *handle);
/* Gives that memory back, if there is any. */
void direct_writes_cancel(struct handle *handle);
/* Takes in what was written. Waits. */
void direct_writes_end(struct handle *handle);
/* Once nobody else holds the file, leaves it with just its own pages, all the daemon's. Waits. */
void direct_writes_take_over(struct engine *engine, struct node *node);

/* absorb.c */

/* The page's bytes are in the memory file already, or will be put there unseen. */
MUST_CHECK int page_adopt(struct engine *engine, struct node *node, uint32_t index);
/* Takes in what was written to the memory file unseen. Waits. */
MUST_CHECK int content_import_writes(struct engine *engine, struct node *node);
/* Whether the kernel or a client may be changing the memory file. */
static inline bool is_mapped_writable(const struct node *node)
{
	return node->content.resident && node->content.resident->mapped_writable;
}
/* Whether its bytes may be in a state that nobody has closed, or asked to have sent. */
static inline bool is_half_written(const struct node *node)
{
	return node->writers && !node->remote_fsyncs &&
	       (node->state & NODE_WRITTEN || is_mapped_writable(node));
}
/* Then only content_import_writes() knows the file's size. */
static inline bool has_direct_writer(const struct node *node)
{
	return is_mapped_writable(node) && node->content.resident->direct;
}

/* names.c, rename.c and attributes.c */

void node_attributes(const struct node *node, struct attributes *out);
/* -EROFS, or why the catalog takes no changes. Waits. */
MUST_CHECK int check_changeable(struct engine *engine, const struct node *node);
/*
 * Commits a change to the node or its entries, which has been made in memory. -EIO if that fails:
 * the change then holds, but may not outlast the daemon. The kernel takes an error to mean that
 * nothing has changed, so the caller announces the names that are gone. Waits.
 */
MUST_CHECK int commit_change(struct engine *engine, uint64_t ino);
/* A `cache` file that is only in a remote that is failing. */
bool node_is_hidden(const struct engine *engine, const struct node *node);
MUST_CHECK int dir_get(struct engine *engine, uint64_t ino, struct node **out);
/* A link that is known only from a listing has its target in the bucket. Waits. */
MUST_CHECK int symlink_fetch(struct engine *engine, const struct caller *caller, struct node *node);
/* An entry was added or removed by a client. */
void dir_changed(struct engine *engine, struct node *dir);
/* Makes a node under a name that is free, with the directory's owner and modes. */
MUST_CHECK int node_make_default(struct engine *engine, struct node *dir, const char *name,
                                 mode_t type, struct node **out);
/* What a new name would replace, or NULL. */
MUST_CHECK int node_child_if_any(struct engine *engine, struct node *dir, const char *name,
                                 struct node **out);
/* Removes a node at a client's request, and returns whether that must be committed. */
bool node_delete(struct engine *engine, const struct caller *caller, struct node *node);

/* grace.c: removed files that the kernel may be about to open. */

/* The library has given the file its name, and may have replaced another. */
void grace_note_put(struct node *node, bool replaces);
/* The kernel has looked the file up. Returns whether it must not cache the name. */
bool grace_note_lookup(struct node *node);
/* Before a client removes the node. */
void grace_begin(struct engine *engine, struct node *node, const struct caller *remover);
/* Ends the periods that are over by `now`. Returns when the next one is, or 0. */
int64_t grace_expire(struct engine *engine, int64_t now);

/* tree.c */

#define TREE_SKIP 1 /* from a visit: do not go into this directory */

/* Visits `top` and all under it, each held, parents first. The visit may wait. Waits. */
MUST_CHECK int tree_walk(struct engine *engine, const struct caller *caller, struct node *top,
                         int (*visit)(void *context, struct node *node), void *context);
/* The same for the rows of a scan from *position on, which follows along. */
MUST_CHECK int scan_walk(struct engine *engine, const struct caller *caller, enum scan scan,
                         enum queue queue, struct position *position,
                         int (*visit)(void *context, struct node *node), void *context);

/* prefetch.c */

MUST_CHECK int prefetcher_create(struct engine *engine);
void prefetch_on_stat(struct engine *engine, struct node *node, uint32_t thread);
void prefetch_on_use(struct engine *engine, struct node *node, uint32_t thread, bool write);
/* Before a file is opened for reading. */
void prefetch_successors(struct engine *engine, struct node *node);
/* It was opened, or it left memory. */
void prefetch_outcome(struct engine *engine, struct node *node, bool used);

/* dispatch.c, reconcile.c and upload.c: bringing the bucket in line. */

MUST_CHECK int uploads_create(struct engine *engine);
int64_t dispatch_run(struct engine *engine);
/* Uploads that were put off until `before` become due. */
void uploads_expedite(struct engine *engine, int64_t before);
/* Grows while uploads get anywhere. */
uint64_t uploads_progress(const struct engine *engine);
void uploads_advance(struct engine *engine, uint64_t amount);
/* Why its upload is not done. */
const char *upload_obstacle(const struct engine *engine, const struct node *node);
/* The next three wait. -EBUSY means that another key comes first. */
MUST_CHECK int reconcile(struct engine *engine, struct node *node, struct problem *problem);
void reconcile_deletions(struct engine *engine, struct node **nodes, size_t count, int *results,
                         struct problem *problem);
MUST_CHECK int reconcile_doubt(struct engine *engine, struct node *node, struct problem *problem);
/* The node that will overwrite this unlinked node's key, which makes deleting it needless. */
struct node *deletion_successor(struct engine *engine, const struct node *node);
/* Sends a frozen version, or copies the node's object. They wait. */
MUST_CHECK int upload_version(struct engine *engine, struct node *node,
                              const struct version *version, const char *key,
                              struct remote_call *call, struct remote_object *out);
MUST_CHECK int upload_copy(struct engine *engine, const struct node *node, const char *key,
                           struct remote_call *call, struct remote_object *out);
/* Takes up the multipart uploads that the last run left unfinished. */
MUST_CHECK int uploads_load_orphans(struct engine *engine);
void uploads_free_orphans(struct engine *engine);
/* Aborts the multipart uploads that were left unfinished. Waits. */
MUST_CHECK int uploads_abort_orphans(struct engine *engine);

/* observe.c, listing.c and hearsay.c: taking in what the bucket holds. */

MUST_CHECK int index_create(struct engine *engine);
void index_free(struct engine *engine);
/* What was seen of this key before now may be out of date. */
void index_mark_changed(struct engine *engine, const char *key);
/* The directories above this key may have shown markers while it was being deleted. */
void index_note_deletion(struct engine *engine, const char *key);
/* Whether the key is such a marker, or a prefix, of a directory that was removed or moved here. */
bool index_is_stale_marker(struct engine *engine, const char *key, int64_t seen_at);
/* The key had this object, or none, at some time after `seen_at`. Waits. */
MUST_CHECK int index_apply(struct engine *engine, const struct caller *caller, const char *key,
                           const struct remote_object *object, int64_t seen_at);
/* Asks the remote about a key. Waits. */
MUST_CHECK int index_fetch(struct engine *engine, const struct caller *caller, const char *key);
/* The node's object turned out to be gone, or another version. Waits. */
void index_object_lost(struct engine *engine, struct node *node, int err);
MUST_CHECK int index_start_feed(struct engine *engine);
int64_t index_run(struct engine *engine);
bool index_is_complete(const struct engine *engine);
/* Gives the stored directory settings a moment to arrive. Waits. */
void index_await_settings(struct engine *engine);
/* Before a directory's stored settings are added to. Waits. */
MUST_CHECK int index_ensure_settings(struct engine *engine, const struct caller *caller,
                                     struct node *dir);
/* Before a name is called absent, and before a directory's names are relied on. They wait. */
MUST_CHECK int index_ensure_name(struct engine *engine, const struct caller *caller,
                                 struct node *dir, const char *name);
MUST_CHECK int index_ensure_listed(struct engine *engine, const struct caller *caller,
                                   struct node *dir, bool deep);
MUST_CHECK int index_refresh(struct engine *engine, const struct caller *caller, struct node *node,
                             struct problem *problem);

/* sync.c */

struct report;
/* Waits. */
MUST_CHECK int sync_tree(struct engine *engine, const struct caller *caller, struct node *top,
                         struct report *report);
/* Gives the releases of files that are already closed a moment to arrive. Waits. */
MUST_CHECK int await_releases(struct engine *engine, const struct caller *caller,
                              const struct node *top);

/* startup.c, recover.c, overrides.c and chores.c */

/* Opens the tiers and the catalog, and takes up what the last run left. */
MUST_CHECK int open_tiers(struct engine *engine, const struct engine_config *config,
                          struct problem *problem);
/* Restores each file that was not stable, and clears the memory tier of all else. It fills in
 * the problem only where the error alone would not explain it. */
MUST_CHECK int recover_files(struct engine *engine, struct problem *problem);
int64_t maintenance_run(struct engine *engine);
/* Some directory has this ttl, or 0 for none. The shortest sets the pace of expiry. */
void expiry_note_ttl(struct engine *engine, int64_t ttl);
/* Reads --class and --set, before the root is loaded; and creates their directories, after. */
MUST_CHECK int overrides_parse(struct engine *engine, const struct engine_config *config,
                               struct problem *problem);
MUST_CHECK int overrides_apply(struct engine *engine, struct problem *problem);

/* warm.c */

/* Loads the pinned files if that is due, and what was asked for without waiting. Waits. */
void warm_in_background(struct engine *engine);
void warm_requests_free(struct engine *engine);

/* Waits for a signal or the deadline; 0 means no deadline. It may also return early. */
void engine_wait_until(struct engine *engine, pthread_cond_t *condition, int64_t deadline);
/* Says what has happened to the node, as a mask of enum change. */
void node_changed(struct engine *engine, struct node *node, unsigned changes);
/*
 * Applies the node's changes now, for a caller that is about to read its class or its queue. It
 * also catches up with settings that have changed in a directory above.
 */
void node_refresh(struct engine *engine, struct node *node);
/* Applies every pending change. */
void nodes_apply_changes(struct engine *engine);
/* The node's row is to be written by the next commit. */
void node_mark_dirty(struct engine *engine, struct node *node);
/* The upload queue that the node's state calls for. */
enum queue node_queue(const struct engine *engine, const struct node *node);
/* The stored facts are to be written by the next commit. */
void facts_changed(struct engine *engine);
/* Whether enough has changed, or enough time has passed, for a commit that nobody waits for. */
bool commit_is_due(const struct engine *engine);
/* Whether disk_collect() has anything to give back. */
bool disk_has_garbage(const struct engine *engine);
/* Gives the content at least `count` slots, the new ones free. */
MUST_CHECK int slots_extend(struct content *content, uint32_t count);
/* walk_changed_dirs(), if any directory has changed since the last call. Waits. */
MUST_CHECK int walk_changed_dirs_if_due(struct engine *engine);
/* These tell the eviction policies of a use, a lookup that missed, and a new name. */
void space_note_use(struct engine *engine, const struct node *node, uint32_t thread, bool write);
void space_note_miss(struct engine *engine, uint32_t thread);
void space_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash);
/* Takes the node out of both policies. */
void space_forget(struct engine *engine, const struct node *node);
void space_node_changed(struct engine *engine, struct node *node, unsigned changes);
void prefetch_node_changed(struct engine *engine, struct node *node, unsigned changes);
void uploads_node_changed(struct engine *engine, struct node *node, unsigned changes);
/* Returns once the kernel has no backing file left. Waits. */
void loans_detach_all(struct engine *engine);
/* Closes every handle. `cache` files that were being written are dropped. Waits. */
void handles_close_all(struct engine *engine);
/* Waits. */
void index_stop_feed(struct engine *engine);
/* Tells other nodes that the key now has this object, or none. */
void index_publish(struct engine *engine, const char *key, const struct remote_object *object);
/* Sends what has been published, if that can be done quickly. Waits. */
void index_flush_feed(struct engine *engine, const struct caller *caller);
/* Has the pinned files loaded within `delay`. */
void warm_pinned_soon(struct engine *engine, int64_t delay);
