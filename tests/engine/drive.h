/*
 * The drive under a disk folder, with a write cache that a power loss empties. Every change goes to
 * the real files at once, and is remembered until a sync covers it, so that it can be undone:
 *
 *   a write, hole punch or truncation   until its file is synced
 *   a creation or removal of a file     until its folder is synced
 *
 * syncfs() covers both. A sync that fails drops the file's writes, as Linux does: they can still be
 * read, no later sync covers them, and a power loss discards them. A new folder is durable at
 * once, a rename counts as a syncfs(), and staging/ is left out because each start empties it.
 *
 * A sync of a simulated drive does not reach the real one. Any thread may call these functions.
 */
#pragma once

#include "util/base.h"

struct drive;

/* Simulates the drive under this folder, for as long as the test lasts. */
struct drive *drive_create(const char *folder);
/* While a drive is offline, every change and every sync fails with EIO. */
void drive_set_offline(struct drive *drive, bool offline);
/* Keeps, loses or tears each unsynced change, as the seed decides. No file may be in use. */
void drive_lose_power(struct drive *drive, uint64_t seed);

/* The rest is for syscalls.c, which reports each call. */

/* The drive that has this absolute path, which need not exist, or NULL. */
struct drive *drive_of(const char *path);
bool drive_is_offline(const struct drive *drive);

enum drive_change_kind { DRIVE_WRITE, DRIVE_PUNCH, DRIVE_TRUNCATE, DRIVE_CREATE, DRIVE_REMOVE };

struct drive_change;

/* Call before changing a range of a file, or truncating it to `offset`. May return NULL. */
struct drive_change *drive_begin_change(struct drive *drive, const char *path,
                                        enum drive_change_kind kind, uint64_t offset,
                                        uint64_t length);
/* Call afterwards, even if the call failed. Both functions leave errno alone. */
void drive_end_change(struct drive *drive, struct drive_change *change);
/* These two make the change themselves, and return 0 or -errno. */
int drive_create_file(struct drive *drive, const char *path, unsigned mode);
int drive_remove_file(struct drive *drive, const char *path);
/* The path is a file, a folder, or NULL for the whole filesystem. */
void drive_sync(struct drive *drive, const char *path, bool failed);
