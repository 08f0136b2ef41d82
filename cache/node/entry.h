/*
 * The layout of the journal's entries, in the machine's own byte order. The next release reads
 * what this one wrote, so a change needs a new version of the server's state (fs/state.h).
 *
 * An entry is its header, its pages, its texts and its extended attributes, padded to 8 bytes.
 */
#pragma once

#include "cache/node/node.h"
#include "util/shared_log.h"

enum entry_flag {
	ENTRY_VANISHED = 1 << 0,
	ENTRY_WRITTEN = 1 << 1,
	ENTRY_RESIZING = 1 << 2, /* its memory file may be longer or shorter than it is */
	ENTRY_MAPPED_WRITABLE = 1 << 3,
	ENTRY_WRITTEN_DIRECTLY = 1 << 4,
	ENTRY_DIRECT_WRITER = 1 << 5,
	ENTRY_REALLOCATING = 1 << 6,
	ENTRY_SETTLED = 1 << 7,  /* see J5 */
	ENTRY_UNSTABLE = 1 << 8, /* as its row is in the catalog, if it is settled */
};

/* The sizes of the texts count their NULs, and are 0 for none. */
struct entry {
	/* These are all that is read of most entries, so they come first. */
	uint32_t size;  /* of the whole entry */
	uint16_t flags; /* enum entry_flag */
	uint16_t class;
	uint64_t ino;
	uint32_t first, end; /* the range of indexes */
	uint64_t memory_id;  /* 0 if the node has no resident file */
	uint64_t memory_bytes;

	uint64_t next_id, longest_path; /* the facts that cannot be worked out again */
	uint64_t origin_limit, store_drives;
	uint64_t lent, preallocated;
	uint32_t page_count, slot_count;
	int32_t write_error;
	uint32_t xattrs_size;
#define X(column) uint32_t column##_size;
	ROW_TEXTS(X)
#undef X
	struct {
#define X(type, column) type column;
		ROW_NUMBERS(X)
#undef X
	} row;
};

#define ENTRY_PAGE_FLAGS (PAGE_RESIDENT | PAGE_DIRTY | PAGE_LOADING | PAGE_DROPPING | PAGE_HASHED)

struct entry_page {
	uint32_t index, flags;
	uint32_t length, charge, reserved;
	uint32_t slot, saved, slot_length;
	uint64_t slot_hash, hash;
	struct slot_place place;
};

static_assert(sizeof(struct entry) == 256 && sizeof(struct entry_page) == 64 &&
                      ENTRY_PAGE_FLAGS == 0x28b,
              "the journal's layout has changed");

/* One of the entries that make up an image. */
struct image_part {
	const struct entry *entry;
	struct image_part *next;
};

struct image {
	struct table_link by_ino;
	struct image_part *base, *latest;
	uint64_t memory_id, memory_bytes; /* these three are the latest entry's */
	uint16_t flags;
	bool restored;
};

struct images {
	struct shared_log_reader reader; /* which the entries point into */
	const struct entry *last;        /* of all; NULL if there is none */
	struct table by_ino;
	struct image *all;
	struct image_part *parts;
	size_t count, part_count;
};

/* An image's pages, sorted by index. */
struct image_pages {
	struct entry_page *pages;
	uint32_t count, room;
};

/* journal.c */

void entry_describe(const struct engine *engine, const struct node *node, struct entry *out);
/* Returns false for a page that has nothing to tell it from one with no struct. */
bool entry_describe_page(const struct page *page, struct entry_page *out);
/* Whether the node has anything that its row, as the catalog has it, does not say. */
bool is_journaled(const struct engine *engine, const struct node *node);

/* images.c */

/* -EUCLEAN if the log is malformed. */
MUST_CHECK int images_read(const struct shared_log *log, struct images **out);
void images_free(struct images *images);
/* NULL if there is none, or if `images` is NULL. */
struct image *images_find(const struct images *images, uint64_t ino);
/* The caller frees out->pages, also after a failure. */
MUST_CHECK int image_pages(const struct image *image, struct image_pages *out);
/* Gives the entry's row, whose texts point into the entry. */
struct row entry_row(const struct entry *entry);
