/*
 * The engine's data. One mutex guards all of it, and is never held across file data I/O, copying,
 * hashing or the network: hold what you need, unlock, work, lock, and look again.
 *
 * A file has three descriptions, which share its memory file and its disk slots:
 *
 *   live      node->content, which reads and writes see
 *   recorded  what the catalog says for after kill -9; may point into the memory tier
 *   stable    what the catalog says for after a power loss; all on disk or in the bucket
 *
 * V1  A slot's bytes never change: a changed page goes to a new one.
 * V2  Nothing that the catalog points to is freed or changed in size before the catalog has stopped
 *     pointing to it: a commit for `recorded`, a sync for `stable`.
 * P1  A page that is not resident is a hole in the memory file. Its bytes are in its slot; without
 *     one, in the object if it starts below origin_limit; and otherwise they are zeros.
 * U1  Every key has at most one node that answers for it, and at most one write in flight. The key
 *     has such a node in the catalog before the write is sent.
 * U2  An object is not replaced or deleted while some content has pages only there.
 * N1  A node in memory overrides its row, and stays in memory until the row has caught up.
 */
#pragma once

#include "cache/catalog/catalog.h"
#include "cache/core/threads.h"
#include "cache/node/loan_state.h"

#define WHOLE_FILE_PAGES (ENGINE_WHOLE_FILE / ENGINE_PAGE)

enum page_flag {
	PAGE_RESIDENT = 1 << 0,
	PAGE_DIRTY = 1 << 1,     /* memory has bytes that nothing else has */
	PAGE_REWRITTEN = 1 << 2, /* since its save took a copy */
	PAGE_LOADING = 1 << 3,
	PAGE_SAVING = 1 << 4,
	PAGE_COPYING = 1 << 5,    /* its save is taking that copy, and writers wait */
	PAGE_EVICTING = 1 << 6,   /* chosen for eviction; a use reprieves it */
	PAGE_DROPPING = 1 << 7,   /* past reprieve */
	PAGE_READ_AHEAD = 1 << 8, /* loaded in advance, and not read yet */
	PAGE_HASHED = 1 << 9,     /* `hash` is of the bytes that were downloaded */
};

struct page {
	struct job job; /* its load or save; or its place in engine->droppable */
	struct node *node;
	uint64_t hash;
	uint32_t index;
	uint32_t slot;     /* 0 for none */
	uint32_t saved;    /* bytes of the slot that count; the rest are zeros */
	uint32_t length;   /* the same for memory */
	uint32_t charge;   /* to the memory budget */
	uint32_t reserved; /* from the disk budget, for its next save */
	uint16_t flags;
	uint16_t run;           /* pages in the download that this one leads */
	uint16_t pins, writers; /* requests using it, and of those, copying into it */
	int16_t error;          /* of its last load */
};

/* One page's place in the disk file. Free if it has no length, and dead if it has no references. */
struct slot {
	uint64_t hash;
	uint32_t length, references;
};

struct extent {
	uint32_t index;
	uint32_t slot; /* 0: in the memory tier only */
	uint32_t length;
};

/* A frozen description of a file, which holds references to its slots. */
struct version {
	uint64_t size, origin_limit;
	uint64_t memory_id; /* 0 unless an extent is in the memory tier */
	uint64_t revision;  /* of the content, if this is exactly that; otherwise 0 */
	uint32_t references, count;
	bool mirrors_object;
	struct extent extents[];
};

/* A file of the memory tier. It outlives its node's use of it until V2 and its loan allow. */
struct resident_file {
	struct memory_file *file;
	struct node *node; /* NULL once dead */
	struct list link;  /* in engine->resident, or engine->dead */
	struct list large_link;
	uint64_t bytes;
	uint32_t pages;  /* that have a charge */
	uint32_t cursor; /* where eviction goes on */
	uint64_t batch;  /* dead: the commit that must come first */
	struct loan loan;
};

struct content {
	struct page **pages; /* by index */
	uint32_t page_count, page_room;
	uint64_t origin_limit;
	uint64_t revision; /* grows with every change of the bytes */
	struct resident_file *resident;
	struct version *committed, *durable;

	struct slot *slots; /* slot n is slots[n - 1], at (n - 1) * ENGINE_PAGE */
	uint32_t slot_count, slot_room, first_free_slot;
	uint32_t live_slots, dead_slots;

	uint32_t busy; /* pins, loads, saves and drops: whatever works on it unlocked */
	uint32_t truncations, save_failures;
	int save_error;
	bool quick_remote;   /* one of its downloads was over so soon that longer ones pay */
	bool append_pending; /* an append has been answered, and is still being copied */
	int write_error; /* of such a copy, or of any write to a `cache` file, while it has writers
	                  */
	bool sync_in_doubt; /* slots outside the stable version may have missed the drive */
	bool withdrawing;   /* it has no versions, but that is not committed yet */
};

/* What the memory tier holds. Other modules only read this. */
struct memory_usage {
	struct list resident;       /* every resident file that has a node */
	struct list large;          /* those of them that are over a quarter of the budget */
	struct list droppable;      /* pages that are being evicted, and need no save first */
	uint64_t files, dead_files; /* all resident files, and of those, the ones with no node */
	uint64_t evicting, evicting_pages; /* the bytes and the pages that are being evicted */
	uint64_t large_bytes;
};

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

/* pages.c */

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

/* resident.c */

MUST_CHECK int resident_file_make(struct engine *engine, struct node *node);
MUST_CHECK int resident_file_attach(struct engine *engine, struct node *node,
                                    struct memory_file *file);
/* No page has a charge any more. The `bytes` that it still holds count until it is gone. */
void resident_file_detach(struct engine *engine, struct node *node, uint64_t bytes);
/* Removes the memory files that are given up. Waits. */
void memory_collect(struct engine *engine);
const struct memory_usage *memory_usage(const struct engine *engine);
/* Goes round the resident files, or only the large ones. NULL if there are none. */
struct resident_file *resident_file_next(struct engine *engine, bool large);
/* Takes the oldest page that is being evicted and has been saved. NULL if there is none. */
struct page *page_take_droppable(struct engine *engine);

/* slots.c */

/* The new slot has one reference. The caller moves its bytes from a reservation. */
MUST_CHECK int slot_take(struct engine *engine, struct node *node, uint32_t length, uint32_t *slot);
void slot_put(struct engine *engine, struct node *node, uint32_t slot);
/* After a crash, the disk file may hold slots that no version knows. */
MUST_CHECK int slots_free_orphans(struct engine *engine, struct node *node, uint64_t file_length);
/* Gives dead slots back to the filesystem and the budget. Waits. */
void slots_free_dead(struct engine *engine);
/* Returns everything that is already given up to the budget. Waits. */
MUST_CHECK int disk_collect(struct engine *engine);
/* Whether disk_collect() has anything to give back. */
bool disk_has_garbage(const struct engine *engine);
bool slots_are_dead(const struct engine *engine);

/* version.c */

/* With `memory`, dirty pages are named as such; otherwise their last saved state stands in. */
MUST_CHECK int version_take(struct node *node, uint64_t size, bool memory, struct version **out);
struct version *version_hold(struct version *version);
void version_put(struct engine *engine, struct node *node, struct version *version);
bool version_has_slots(const struct version *version);
const struct extent *version_find(const struct version *version, uint32_t index);
/* Gives a file with no pages those of a version. */
MUST_CHECK int content_restore(struct engine *engine, struct node *node,
                               const struct version *version);

/* writers.c */

void content_changed(struct engine *engine, struct node *node);
void node_writer_left(struct engine *engine, struct node *node);

/* external_writes.c */

/* The page's bytes are in the memory file already, or will be put there unseen. */
MUST_CHECK int page_adopt(struct engine *engine, struct node *node, uint32_t index);
/* Takes in what was written to the memory file unseen. Waits. */
MUST_CHECK int content_import_writes(struct engine *engine, struct node *node);
