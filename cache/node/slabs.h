/*
 * Slabs: large sparse files whose cells are the slots of small files, which so cost no inode, no
 * open and no compaction. A cell has just the blocks that its slot needs, so each multiple of
 * DISK_BLOCK has slabs of its own, and only the cells in use take space.
 *
 *             cell_take()          cell_put()
 *     FREE -----------------> LIVE ------------> IDLE    still has its blocks, and still counts
 *      ^                        ^-- cell_take() --|      against the disk budget
 *      '--------------- slabs_trim() -------------'      punches it out, or removes the slab
 *
 * Z1  A cell is live exactly while it is a slot with references, so V2 covers its reuse. What it
 *     held before cannot pass for the new bytes, since each slot has its hash.
 * Z2  At a start, the live cells are those that a row or the journal points to. The catalog has a
 *     bitmap of the former (catalog/places.h), so no row is read.
 * Z3  After a crash, a free cell may have blocks, a write of the dead process may yet land in it,
 *     and a power loss may bring back a row that points to it. So the slab takes nothing new until
 *     slabs_sweep(), which follows a sync of the catalog, has punched those cells out.
 */
#pragma once

#include "cache/catalog/layout.h"
#include "cache/core/drives.h"

/* A file up to this size is saved to a cell. */
#define MAX_CELL (512 * KIB)

/* Takes a cell of `size` bytes on the drive, and charges it unless it was idle. */
MUST_CHECK int cell_take(struct engine *engine, unsigned drive, uint32_t size,
                         struct slot_place *out);
void cell_put(struct engine *engine, struct slot_place place);
/* Makes a cell that the journal points to live, unless it is (Z2). It charges nothing. */
MUST_CHECK int cell_claim(struct engine *engine, struct slot_place place, uint32_t size);
bool cell_is_live(const struct engine *engine, struct slot_place place, uint32_t size);

/* The sync that makes the writes to a live cell durable, and how that has ended. */
struct drive_request slab_sync_request(const struct engine *engine, struct slot_place place);
void slab_note_synced(struct engine *engine, struct slot_place place, int err);

/* The part of disk_budget.used that idle cells take. */
uint64_t slabs_idle_bytes(const struct engine *engine);
/* Gives back at least `bytes` of that, or all, and what has been idle for long. Waits. */
void slabs_trim(struct engine *engine, uint64_t bytes);
/* When something will have been idle for long, or 0. */
int64_t slabs_trim_due(const struct engine *engine);
/* Whether the file of this name on the drive is a slab in use. */
bool slab_exists(const struct engine *engine, unsigned drive, uint64_t id);
/* Makes the drive's slabs take cells again (Z3). Waits. */
MUST_CHECK int slabs_sweep(struct engine *engine, unsigned drive);

MUST_CHECK int slabs_create(struct engine *engine);
/* Reads the catalog's bitmaps. Call it before any node is loaded. */
MUST_CHECK int slabs_load(struct engine *engine, bool crashed);
void slabs_destroy(struct engine *engine);
