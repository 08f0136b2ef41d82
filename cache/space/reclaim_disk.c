/* Making room on disk, on demand and ahead of need. */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/node/offline.h"
#include "cache/node/slabs.h"
#include "cache/node/walk.h"
#include "cache/policy/policy.h"

/* The most files that are dropped without releasing the lock. */
#define MAX_VICTIMS 1024
/* How often the timer looks whether a commit is due, while there are changes. */
#define COMMIT_POLL (200 * MILLISECOND)

bool node_may_drop(const struct node *node)
{
	const struct content *content = &node->content;

	if (!node_is_droppable(node) || node->writers ||
	    node->state & (NODE_SENDING | NODE_WRITING_BACK | NODE_FROZEN | NODE_WARMING))
		return false;
	/* A large file is read from the bucket as needed, so it may be open. A small one may not.
	 */
	if (is_synced(node) && node->row.size > ENGINE_WHOLE_FILE)
		return true;
	return !node->handles && !content->busy;
}

/* Keeps the hash of the page's slot, so that downloading one page can verify the whole file. */
static void keep_hash(struct page *page)
{
	const struct node *node = page->node;
	const struct slot *slot = page->slot ? &node->content.slots[page->slot - 1] : NULL;

	if (slot && !(page->flags & (PAGE_DIRTY | PAGE_HASHED)) && page->saved == slot->length &&
	    slot->length == page_span(page->index, node->row.size)) {
		page->hash = slot->hash;
		page->flags |= PAGE_HASHED;
	}
}

/* A page that is being loaded or saved keeps its slot or its save. */
void node_rely_on_object(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;

	assert_rule(S6, is_synced(node) && !node->row.pin);
	content->origin_limit = node->row.size;
	for (uint32_t i = 0; i < content->page_count; i++) {
		struct page *page = content->pages[i];

		if (!(page->flags & PAGE_LOADING)) {
			keep_hash(page);
			page_set_slot(engine, page, 0, 0);
		}
		if (!(page->flags & PAGE_SAVING)) {
			page->flags &= ~PAGE_DIRTY;
			page_set_reserved(engine, page, 0);
			journal_note_page(engine, page);
		}
	}
	node_changed(engine, node, CHANGED_PAGES | CHANGED_LEFT_DISK);
	policy_remove(engine->space->disk_policy, node->by_name.hash, node->row.ino);
}

static void drop_disk_copy(struct engine *engine, struct node *node)
{
	engine->counters.disk_evictions++;
	node_rely_on_object(engine, node);
}

void node_drop(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	assert_rule(S6, node_is_droppable(node));
	if (is_synced(node)) {
		drop_disk_copy(engine, node);
		return;
	}
	engine->counters.disk_evictions++;
	engine->counters.dropped_files += !is_peer_copy(node);
	node_remove(engine, node, true);
}

static void start_untracked_scan(struct space *space, int64_t end)
{
	space->untracked_cursor = (struct position){0};
	space->untracked_end = end;
}

/*
 * The policy knows only the files that were used in this run, as many as it has room for. The
 * others are untracked. They are older, and so go first, least recently used first. NULL does not
 * mean that the scan is over. Waits.
 */
static struct node *next_untracked(struct engine *engine)
{
	struct space *space = engine->space;
	struct position *cursor = &space->untracked_cursor;

	if (policy_overflowed(space->disk_policy) && !space->untracked_end)
		start_untracked_scan(space, engine_time(engine));
	for (int tries = 0; space->untracked_end && tries < 64; tries++) {
		struct node *node;
		size_t count = 1;
		struct position found;
		int err = rows_scan(engine, SCAN_DROPPABLE, QUEUE_NONE, *cursor, &found, &count);

		if (!err && count)
			*cursor = found;
		if (err || !count || cursor->time > space->untracked_end)
			space->untracked_end = 0;
		else if (!node_get(engine, cursor->ino, &node) && is_linked(node) &&
		         !policy_holds(space->disk_policy, node->by_name.hash))
			return node;
	}
	return NULL;
}

/* Whether the file has slots or reservations. */
static bool takes_disk(const struct content *content)
{
	bool takes = content->live_slots;

	for (uint32_t i = 0; !takes && i < content->page_count; i++)
		takes = content->pages[i]->reserved;
	return takes;
}

/*
 * A `cache` file that is only in memory frees no disk, but it would be saved in place of a better
 * one. That counts only while such files are the lesser part, or memory would be emptied in vain.
 */
static bool is_worth_dropping(const struct engine *engine, const struct node *node)
{
	return takes_disk(&node->content) ||
	       (!is_synced(node) &&
	        stored_totals(engine)->droppable_bytes > engine->memory_budget.used);
}

/* The next file to drop, or NULL if there is none. Waits. */
static struct node *next_victim(struct engine *engine)
{
	for (;;) {
		struct node *node = next_untracked(engine);
		uint64_t ino = node ? 0 : policy_evict(engine->space->disk_policy);

		if (!node && !ino && !engine->space->untracked_end)
			return NULL;
		if (!node && (!ino || node_get(engine, ino, &node)))
			continue;
		/* A directory above may have changed its class a moment ago. */
		node_refresh(engine, node);
		/* A file that cannot go now is offered again when its users leave. */
		if (node_may_drop(node) && is_worth_dropping(engine, node) &&
		    !fresh_spare(engine, node, TIER_DISK))
			return node;
		/* A file that only a spill kept busy is offered again as the next victim. */
		node->chosen_on_disk = node->content.busy && !node->handles &&
		                       node_is_droppable(node) &&
		                       !(node->state & (NODE_PREFETCHED | NODE_WARMING));
	}
}

/* Returns whether anything was dropped. Waits. */
static bool drop_victims(struct engine *engine, uint64_t bytes)
{
	uint64_t freed = 0;
	size_t count = 0;

	fresh_expire(engine);
	engine->space->choosing_victims = true;
	for (struct node *node;
	     freed < bytes && count < MAX_VICTIMS && (node = next_victim(engine)); count++) {
		freed += content_disk_bytes(node);
		node_drop(engine, node);
	}
	engine->space->choosing_victims = false;
	pthread_cond_broadcast(&engine->space_changed);
	return count > 0;
}

/* Idle cells count as room if they may `stay`, and otherwise go before any file does. Waits. */
static int make_room(struct engine *engine, uint64_t bytes, bool stay)
{
	const struct budget *budget = &engine->disk_budget;
	bool rescanned = false;

	assert_locked(engine);
	while (!disk_has_room(engine, excess(bytes, stay ? slabs_idle_bytes(engine) : 0))) {
		uint64_t slack = min_u64(budget->limit / 64, 64 * MIB),
		         idle = slabs_idle_bytes(engine);
		uint64_t lacking = budget->used + bytes + slack - budget->limit;

		/* Dropping files from drives that take nothing new would make no room. */
		if (!drive_choose(engine, 0, UINT64_MAX))
			return -ENOSPC;

		if (idle && !engine->abandoned && (!stay || !budget_fits(budget, 0))) {
			slabs_trim(engine, lacking);
			continue;
		}
		/* Two threads that chose at once would each drop all that is missing. */
		if (engine->space->choosing_victims) {
			engine_wait(engine, &engine->space_changed, NULL);
			continue;
		}
		/* Garbage is collected first, so that no more files are dropped than needed. */
		if (!disk_has_garbage(engine) && !drop_victims(engine, excess(lacking, idle)) &&
		    !disk_has_garbage(engine)) {
			if (rescanned || !stored_totals(engine)->droppable_bytes)
				return disk_has_room(engine, bytes) ? 0 : -ENOSPC;
			rescanned = true;
			/* The catalog still has droppable files, which may have been busy before.
			 */
			start_untracked_scan(engine->space, INT64_MAX);
			continue;
		}
		if (slots_collect(engine) || engine->abandoned)
			return -ENOSPC;
	}
	return 0;
}

int disk_make_room(struct engine *engine, uint64_t bytes)
{
	return make_room(engine, bytes, false);
}

bool node_may_give_way(const struct node *node)
{
	if (!node->content.live_slots || !node->row.etag || node->row.pin ||
	    is_mapped_writable(node) ||
	    node->state & (NODE_SENDING | NODE_WRITING_BACK | NODE_FROZEN))
		return false;
	/* Once a changed or removed file can do without its object, that may go at any time (U2).
	 */
	return (is_linked(node) && is_synced(node)) || content_needs_object(node);
}

/* Drops the slots of the pages that a changed file still shares with its object. */
static void drop_unchanged_slots(struct engine *engine, struct node *node)
{
	const uint16_t in_use = PAGE_DIRTY | PAGE_LOADING | PAGE_SAVING;

	for (uint32_t i = 0; i < page_seek(node, pages_in(node->content.origin_limit)); i++) {
		struct page *page = node->content.pages[i];

		if (!page->slot || (page->flags & (PAGE_IN_OBJECT | in_use)) != PAGE_IN_OBJECT)
			continue;
		page_set_slot(engine, page, 0, 0);
		/* The durable version holds the slot until the next write-back. */
		node_mark_unsaved(engine, node);
		node_changed(engine, node, CHANGED_PAGES);
	}
}

bool drop_copies_in_use(struct engine *engine, uint64_t bytes, bool synced_too)
{
	uint64_t freed = 0;

	list_each (link, &node_lists(engine)->all) {
		struct node *node = CONTAINER_OF(link, struct node, link);

		if (freed >= bytes)
			break;
		uint64_t before = node_may_give_way(node) ? content_disk_bytes(node) : 0;

		if (!before)
			continue;
		if (!is_synced(node))
			drop_unchanged_slots(engine, node);
		else if (synced_too)
			drop_disk_copy(engine, node);
		freed += before - content_disk_bytes(node);
	}
	return freed > 0;
}

int disk_force_room(struct engine *engine, uint64_t bytes)
{
	const struct budget *budget = &engine->disk_budget;
	int err = disk_make_room(engine, bytes);

	while (err && !engine->abandoned && !commit_status(engine)->error &&
	       !catalog_is_offline(engine) &&
	       (drop_copies_in_use(engine, excess(budget->used + bytes, budget->limit), true) ||
	        fresh_release_for(engine, TIER_DISK))) {
		/* The versions hold the slots until the next commit. */
		err = disk_collect(engine) ? -ENOSPC : disk_make_room(engine, bytes);
	}
	return err;
}

/* Besides keeping some of the disk free, this timer makes the commits that nobody waits for. */
int64_t reclaim_disk(struct engine *engine)
{
	uint64_t headroom = disk_headroom(engine);
	int err = commit_is_due(engine) ? commit_unless_offline(engine)
	                                : commit_status(engine)->error;

	slots_free_dead(engine);
	nodes_trim(engine);
	if (catalog_is_offline(engine))
		return clock_now() + COMMIT_RETRY;
	if (err)
		return clock_later(commit_status(engine)->committed_at + COMMIT_RETRY,
		                   clock_now() + COMMIT_POLL);
	bool still_short =
	        stored_totals(engine)->droppable_bytes && make_room(engine, headroom, true);

	/* Half the headroom may stay idle, so that a full cache reuses cells and punches none. */
	slabs_trim(engine,
	           excess(engine->disk_budget.used + headroom / 2, engine->disk_budget.limit));

	/* Asking for room woke this thread again, which would find nothing new. */
	if (still_short)
		timer_cancel(engine, TIMER_RECLAIM_DISK);
	if (slots_are_dead(engine))
		return clock_now();
	int64_t trim_at = slabs_trim_due(engine);

	if (!commit_status(engine)->dirty_count)
		return trim_at;
	return clock_earlier(clock_now() + COMMIT_POLL, trim_at ? trim_at : INT64_MAX);
}
