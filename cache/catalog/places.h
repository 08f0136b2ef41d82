/*
 * What the rows take of each drive and of each slab, so that a start need not read them to know.
 * These tables are what format 2 adds. catalog_write() works them out from the versions that it
 * stores and those that it replaces, in the same transaction, so they match the rows after any
 * crash (K3). All of this is for the owner of the writing side.
 */
#pragma once

#include "cache/catalog/layout.h"

#define SLAB_BITMAP_SIZE (SLAB_CELLS / 8)

struct catalog;

struct stored_slab {
	uint64_t id;
	uint32_t drive, cell_size;
	/* Bit n % 8 of byte n / 8 says that a row points to cell n. Those after the last are 0. */
	const uint8_t *cells;
	size_t size;
};

/* Makes a format 1 catalog one of format 2, in one transaction that changes no row. */
MUST_CHECK int catalog_upgrade(struct catalog *catalog);
MUST_CHECK int catalog_drive_bytes(struct catalog *catalog, uint64_t bytes[MAX_DRIVES]);
/* Visits each slab that some row points into, until `visit` returns nonzero. */
MUST_CHECK int catalog_each_slab(struct catalog *catalog,
                                 int (*visit)(void *context, const struct stored_slab *slab),
                                 void *context);

/* The rest is for write_side.c. */

/* What a transaction changes. Zeroed, it is nothing. */
struct place_changes {
	int64_t bytes[MAX_DRIVES];
	struct cell_change *cells;
	size_t count, room;
};

/* Whether a format 1 catalog cannot hold the record. */
bool record_is_placed(const struct record *record);
/* Notes that a row's versions are being stored, or else are being replaced or deleted. */
MUST_CHECK int places_count(struct place_changes *changes, struct blob durable,
                            struct blob committed, bool stored);
MUST_CHECK int places_write(struct catalog *catalog, struct place_changes *changes);
