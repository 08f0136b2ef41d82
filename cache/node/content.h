/*
 * A regular file's bytes. They are a sparse array of pages, of ENGINE_PAGE bytes each. A page's
 * bytes may be in the file's memory file, at their own offset; in a slot; or in its object. A slot
 * is on one of the drives: a page's worth of the file's disk file there, or for a small file, a
 * cell of a slab (slabs.h). This module does the bookkeeping, and cache/space/ and cache/data/ move
 * the bytes.
 *
 * The states of a page:
 *
 *              page_start_disk_load(),
 *              page_start_download()                page_end_load()
 *   ABSENT ------------------------------> LOADING ----------------> CLEAN <-----------+
 *    ^  | ^-- page_end_load(), failed ------'                        |  |              |
 *    |  |                                          page_make_dirty() |  |              | the save
 *    |  '-- page_make_dirty(), of a hole ----> DIRTY <---------------'  |              | ends
 *    |                                          | ^                     |              |
 *    |                        page_start_save() | | the save fails, or  |              |
 *    |                                          v | page_make_dirty()   |              |
 *    |                                         SAVING ------------------|--------------+
 *    |                                                                  | page_set_evicting()
 *    |   page_left_memory()            after page_take_droppable()      v
 *    '---------------------- DROPPING <---------------------------- EVICTING
 *
 * A clean page that came from the object is saved too, to give it a slot. A page may be marked as
 * evicting while it is being saved, and is then droppable once the save has left it clean. Until it
 * is DROPPING, page_pin() or page_make_dirty() cancels the eviction.
 *
 * P1  A page that is not resident is a hole in the memory file. Its bytes are in its slot; without
 *     one, in the object if it starts below origin_limit; and otherwise they are zeros.
 * P2  Only a resident page is dirty, being saved or being evicted.
 * P3  Whoever works on a page or on the memory file without the lock counts in content.busy, unless
 *     a loan keeps the file for them. A page that is pinned, or being loaded, saved or dropped, is
 *     not freed.
 * P4  A page that is resident or loading is charged to the memory budget, and a file keeps its
 *     resident file while any page has a charge.
 *
 * A file has three descriptions, which share its memory file and its slots. The live one is
 * `struct content`, which reads and writes see. The other two are versions, which are snapshots:
 *
 *                       commit(), after CHANGED_PAGES
 *           LIVE ---------------------------------------> COMMITTED   survives kill -9; may
 *            | ^------- content_restore(), after kill -9 ---' |       point into the memory file
 *            | |                                              |
 *            | '------- content_restore(), after a power      | commit(), if it has no page only in
 *            |          loss or when the node is loaded --.   | memory, and its slots need no sync
 *            |                                            |   v
 *            '--------- write_back() -------------------> DURABLE     survives a power loss; all
 *                                                                     on disk or in the bucket
 *
 * node_set_committed() and node_set_durable() replace a version, and the old one goes this way:
 *
 *   DEFERRED --commit() or commit_durably()--> RELEASED --slots_free_dead()--> its slots are free
 *
 * V1  A slot's bytes never change: a changed page goes to a new slot.
 * V2  Nothing that the catalog points to is freed or resized before the catalog has stopped
 *     pointing to it. That takes a commit for the committed version, and a sync for the durable.
 * V3  A durable version never points into the memory tier.
 * V4  Each page and each version that points to a slot holds a reference to it. A slot with none is
 *     dead, and counts against the disk budget until slots_free_dead() has punched it out.
 *     One that was a cell is free at once, and leaves that to its slab.
 */
#pragma once

#include "cache/catalog/catalog.h"
#include "cache/catalog/layout.h"
#include "cache/core/drives.h"
#include "cache/core/threads.h"
#include "cache/node/loan_state.h"

#define WHOLE_FILE_PAGES (ENGINE_WHOLE_FILE / ENGINE_PAGE)

enum page_flag {
	PAGE_RESIDENT = 1 << 0,
	PAGE_DIRTY = 1 << 1,     /* memory has bytes that nothing else has */
	PAGE_REWRITTEN = 1 << 2, /* written since its save took a copy, so it stays dirty */
	PAGE_LOADING = 1 << 3,
	PAGE_SAVING = 1 << 4,
	PAGE_COPYING = 1 << 5,    /* its save is taking that copy, and writers wait */
	PAGE_EVICTING = 1 << 6,   /* chosen for eviction, which a use cancels */
	PAGE_DROPPING = 1 << 7,   /* its eviction can no longer be cancelled */
	PAGE_READ_AHEAD = 1 << 8, /* loaded in advance, and not read yet */
	PAGE_HASHED = 1 << 9,     /* `hash` is of the bytes that were downloaded */
	PAGE_IN_OBJECT =
	        1 << 10, /* if it starts below origin_limit, the object has its bytes too */
};

/* A page that has no struct is absent, and has no slot. */
struct page {
	struct job job; /* its load or save; or its place in memory_usage.droppable */
	struct node *node;
	uint64_t hash;
	struct download *download; /* that is queued or running for it */
	int64_t tried_at;          /* when its downloads began, until one succeeds; or 0 */
	uint32_t index;
	uint32_t slot;     /* 0 for none */
	uint32_t saved;    /* bytes of the slot that count; the rest are zeros */
	uint32_t length;   /* the same for memory */
	uint32_t charge;   /* bytes taken from the memory budget */
	uint32_t reserved; /* bytes taken from the disk budget, for its next save */
	uint32_t counted;  /* its part of content.local_bytes */
	uint16_t flags;
	uint16_t pins, writers; /* requests using it, and of those, copying into it */
	int16_t error;          /* of its last load */
};

/* A slot is free if it has no length, and dead if it has a length but no references. */
struct slot {
	uint64_t hash;
	struct slot_place place;
	uint32_t length, references;
	uint32_t sync_failures; /* that its drive had had when it was written */
	bool stray; /* it is dead after a crash, and may be on any of the file's drives */
};

/* Where a version has one page. */
struct extent {
	uint32_t index;
	uint32_t slot; /* 0 if the page is only in the memory file */
	uint32_t length;
};

/* A snapshot of where a file's pages are. One with no extent is in the object, or zeros (P1). */
struct version {
	uint64_t size, origin_limit;
	uint64_t memory_id; /* the memory file, if an extent is in it; otherwise 0 */
	uint64_t revision;  /* content.revision, if this has exactly those bytes; otherwise 0 */
	uint32_t references, count;
	bool mirrors_object;     /* the object at the node's key has the same bytes */
	bool slots_synced;       /* false from a download into the slots until a sync */
	struct extent extents[]; /* sorted by index */
};

/* A node's memory file. Once detached it is dead, and is removed when V2 and its loan allow. */
struct resident_file {
	struct memory_file *file;
	struct node *node;      /* NULL once dead */
	struct list link;       /* in memory_usage.resident, or nodes.dead */
	struct list large_link; /* in memory_usage.large */
	uint64_t bytes;         /* taken from the memory budget */
	uint32_t pages;         /* that have a charge */
	uint32_t cursor;        /* the page that eviction looks at next */
	uint64_t batch;         /* once dead, the commit that must come before its removal */
	bool recorded; /* a row may point into it; once dead, one that has to be believed (C6) */
	struct loan loan;
	struct kernel_copy copy;
};

/*
 * A `keep` file's complete version is what it held when it was last closed or fsynced. For as long
 * as writers only append, that is still the start of the file, and can be uploaded meanwhile.
 */
struct complete {
	uint64_t size, revision;
	uint64_t closed_revision, fsynced_revision; /* content.revision at the latest of each */
	uint32_t rewrites; /* counts the changes that were not appends to a complete version */
};

struct content {
	struct page **pages; /* sorted by index */
	uint32_t page_count, page_room;
	uint64_t origin_limit; /* below this offset, the object supplies what is not local (P1) */
	uint64_t revision;     /* grows with every change of the bytes */
	uint64_t local_bytes;  /* in memory or on disk, with each page counted once */
	struct complete complete;
	struct resident_file *resident;
	struct version *committed, *durable; /* either may be NULL, and they may be the same */

	struct slot *slots; /* slot n is slots[n - 1]; in a disk file, at (n - 1) * ENGINE_PAGE */
	uint64_t store_drives; /* a bit for each drive that may have its disk file */
	uint32_t slot_count, slot_room;
	uint32_t first_free_slot; /* no element of `slots` before this one is free */
	uint32_t live_slots, dead_slots;

	uint32_t busy;                       /* pins, loads, saves, drops and the like (P3) */
	uint32_t truncations, save_failures; /* counts, to compare before and after a wait */
	int save_error;                      /* of the latest save that failed */
	uint8_t mismatches;  /* downloads in a row that failed the object's checksum */
	bool quick_remote;   /* one of its downloads was so fast that longer requests pay */
	bool append_pending; /* an append has been answered, and is still being copied */
	/* Why that copy, or any write to a `cache` file, failed. The last writer clears it. */
	int write_error;
	bool sync_in_doubt; /* slots outside the durable version may have missed the drive */
	uint64_t claim;     /* disk room that cache/space/ has granted to a download of the rest */
	bool claimed_for_readers; /* of a removed file; otherwise it is for an upload */
	bool withdrawing; /* its versions have been removed, but that is not committed yet */
};

/* What the memory tier holds. Other modules only read this. */
struct memory_usage {
	struct list resident;       /* every resident file that has a node */
	struct list large;          /* those of them that are over a quarter of the budget */
	struct list droppable;      /* pages that are being evicted, and need no save first */
	uint64_t files, dead_files; /* all resident files, and of those, the ones with no node */
	uint64_t evicting, evicting_pages; /* the bytes and the pages that are being evicted */
	uint64_t large_bytes;              /* the charges of the large files */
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

/* The space that so many bytes take on disk. */
static inline uint32_t footprint(uint32_t length)
{
	return (uint32_t)round_up(length, DISK_BLOCK);
}

/* The space that they take in the memory tier. */
static inline uint64_t memory_footprint(const struct engine *engine, uint64_t length)
{
	return round_up(length, memory_facts(engine->memory)->page_size);
}

/* What the disk budget has yet to give before the page can be saved. */
static inline uint32_t page_unreserved(const struct page *page)
{
	return (uint32_t)excess(footprint(page->length), page->reserved);
}

/* Finding pages, and where their bytes are. */

/* The drive of the page's slot, which it must have. */
struct disk_drive *page_drive(const struct engine *engine, const struct page *page);
bool page_is_on_failed_drive(const struct engine *engine, const struct page *page);
/* Whether some page is on no tier here but a drive that cannot be read. */
bool content_is_stranded(const struct engine *engine, const struct node *node);

/* NULL if the page has no struct. */
struct page *page_find(const struct node *node, uint32_t index);
/* The position in content.pages of the first page from `index` on. */
uint32_t page_seek(const struct node *node, uint32_t index);
/* Finds the page, or makes it as an absent one. */
MUST_CHECK int page_make(struct node *node, uint32_t index, struct page **out);
/* Where the bytes of a page, which may be NULL, would come from. TIER_NONE for zeros. */
enum tier page_source(const struct node *node, const struct page *page, uint32_t index);
/* The slowest tier that a read of the whole file needs. */
enum tier content_source(const struct node *node);
/* Whether some page is nowhere but in the object, or would be once evicted. */
bool content_needs_object(const struct node *node);
/* How many of the live bytes are in slots. */
uint64_t content_disk_bytes(const struct node *node);

/* Changing a page's state. The budgets follow, and nothing here asks whether there is room. */

/* The node must have a resident file (P4). */
void page_set_charge(struct engine *engine, struct page *page, uint32_t charge);
void page_set_reserved(struct engine *engine, struct page *page, uint32_t bytes);
/* Takes over a reference to `slot`, which may be 0, and releases the page's old one. */
void page_set_slot(struct engine *engine, struct page *page, uint32_t slot, uint32_t saved);
void page_set_evicting(struct engine *engine, struct page *page, bool evicting);
/* Takes the oldest page that is being evicted and needs no save. NULL if there is none. */
struct page *page_take_droppable(struct engine *engine);
/* Marks such a page as about to be punched out, or cancels its eviction after all. */
void page_set_dropping(struct engine *engine, struct page *page, bool dropping);
void page_make_dirty(struct engine *engine, struct page *page);
/* Charges, reserves and dirties a page whose bytes someone else puts in the memory file. */
MUST_CHECK int page_adopt(struct engine *engine, struct node *node, uint32_t index);
/* Makes the page absent, once the memory file has no bytes for it (P1). */
void page_left_memory(struct engine *engine, struct page *page);
/* A pinned page is not chosen for eviction, and keeps its content busy. */
void page_pin(struct engine *engine, struct page *page);
void page_unpin(struct engine *engine, struct page *page);

/* Changing a whole file. */

/* Ends what content.busy++ began. */
void content_release(struct engine *engine, struct node *node);
/* Frees the pages from `index` on, none of which may be in use (P3). */
void content_cut(struct engine *engine, struct node *node, uint32_t index);
/* Forgets every local copy of a synced file that is not busy. */
void content_forget_local(struct engine *engine, struct node *node);
/* Notes that the file's bytes have changed, so that it needs a write-back and an upload. */
void content_changed(struct engine *engine, struct node *node);
/* The same, when the bytes before `offset` are as they were. */
void content_changed_from(struct engine *engine, struct node *node, uint64_t offset);
/* Notes that its pages are going to other slots, so that it needs a write-back and no upload. */
void content_moved(struct engine *engine, struct node *node);
/* Makes the present content the complete version. */
void content_note_complete(struct engine *engine, struct node *node);
/* Finds, and makes dirty, the pages that were written while it was mapped writable. Waits. */
MUST_CHECK int content_import_writes(struct engine *engine, struct node *node);
/* Ends what node->writers++ began. When the last writer leaves, the changes are reported. */
void node_writer_left(struct engine *engine, struct node *node);
/* Adds the file to node_lists.unsaved, unless it is unlinked or `cache`. */
void node_mark_unsaved(struct engine *engine, struct node *node);
void node_mark_saved(struct engine *engine, struct node *node);
/* Whether the file's class, pin and upload allow its local copies to be thrown away. */
bool node_is_droppable(const struct node *node);

/* Resident files. */

/* Gives the node a new one, unless it has one. Makes no system call. */
MUST_CHECK int resident_file_make(struct engine *engine, struct node *node);
/* Gives the node one for a memory file that exists. Takes over `file`, even if it fails. */
MUST_CHECK int resident_file_attach(struct engine *engine, struct node *node,
                                    struct memory_file *file);
/* Takes it from the node (P4). The `bytes` that it still holds are charged until it is removed. */
void resident_file_detach(struct engine *engine, struct node *node, uint64_t bytes);
/* Gives the next resident file in turn, or the next large one. NULL if there are none. */
struct resident_file *resident_file_next(struct engine *engine, bool large);
/* Removes the dead ones that are not lent, with a commit first if V2 needs it. Waits. */
void memory_collect(struct engine *engine);
const struct memory_usage *memory_usage(const struct engine *engine);

/* Slots. */

/* Takes a free slot on the drive for the page's bytes, with one reference, and charges for it. */
MUST_CHECK int slot_take(struct engine *engine, const struct page *page, struct disk_drive *drive,
                         uint32_t *slot);
/* The request that reads or writes the whole slot. */
struct drive_request slot_request(const struct node *node, uint32_t slot, enum disk_op op);
/*
 * Reads a slot to which the caller has a reference, perhaps through the link in staging/. -EBADMSG
 * if it is damaged; any other error says nothing about it. Waits.
 */
MUST_CHECK int slot_read(struct engine *engine, const struct node *node, uint32_t slot, bool staged,
                         void *buffer);
/* Fills in a request for the node's disk file on each of the `drives`. Returns how many. */
size_t store_requests(const struct node *node, uint64_t drives, enum disk_op op,
                      struct drive_request *out);
void slot_put(struct engine *engine, struct node *node, uint32_t slot);
/* Makes every free slot dead, since after a crash it may hold bytes that no version points to. */
MUST_CHECK int slots_free_orphans(struct engine *engine, struct node *node, uint64_t drives,
                                  uint64_t file_length);
/* Whether any node has dead slots. */
bool slots_are_dead(const struct engine *engine);
/* Gives dead slots back to the filesystem and the budget. Waits. */
void slots_free_dead(struct engine *engine);
/* The same, after the commit and the sync that release the deferred versions. Waits. */
MUST_CHECK int slots_collect(struct engine *engine);
/* The same, and then idle cells go too. Waits. */
MUST_CHECK int disk_collect(struct engine *engine);
/* Whether slots_collect() has anything to give back. */
bool disk_has_garbage(const struct engine *engine);
/* Whether something could not be given back, and so needs the sweep of a later start. */
bool disk_has_leaks(const struct engine *engine);

/* Versions. */

/*
 * Takes a snapshot of the first `size` bytes. With `memory`, it points into the memory file for
 * the dirty pages. Without, it has them as they were last saved.
 */
MUST_CHECK int version_take(struct node *node, uint64_t size, bool memory, struct version **out);
struct version *version_hold(struct version *version);
/* The first `size` bytes of a durable version, which the caller is to put. NULL without memory. */
struct version *version_prefix(struct node *node, struct version *version, uint64_t size);
/* Releases a version, which may be NULL. */
void version_put(struct engine *engine, struct node *node, struct version *version);
bool version_has_slots(const struct version *version);
/* NULL if the version is NULL, or has no extent for the page. */
const struct extent *version_find(const struct version *version, uint32_t index);
/* Each takes over a reference to `version`, which may be NULL, and makes the node dirty. */
void node_set_committed(struct engine *engine, struct node *node, struct version *version);
void node_set_durable(struct engine *engine, struct node *node, struct version *version);
/* Gives a file with no pages those of a version. One that points into memory needs its file. */
MUST_CHECK int content_restore(struct engine *engine, struct node *node,
                               const struct version *version);
