/*
 * The drives of the disk tier: their room, which of them takes a new slot, and asking them for I/O.
 * Drive 0 is --disk-dir, which also has the catalog. lifecycle/drives.c gives the others their
 * numbers, by which the catalog and the journal know them.
 *
 * W1  disk_budget.used is what the drives hold, plus the pages' reservations.
 * W2  While the disk budget has room for a page, so has some one drive.
 * W3  Every request to a drive that has failed ends at once with -ENODEV, in flight or not. That is
 *     never taken for damage. Reads are the exception, for as long as the drive is `readable`.
 * W4  Such a request may still land, so a drive serves again only once they have all ended.
 *
 * health.h decides when a drive has failed, and when it is back.
 */
#pragma once

#include "backends/disk/queue.h"
#include "cache/core/core.h"

/* A drive that has so many batches of saves in hand is busy. */
#define MAX_WRITE_BATCHES 8

struct disk_drive {
	struct disk *disk;       /* NULL if it has not been found, and then it has failed */
	char *dir;               /* where it is, or was last; NULL if no drive has this number */
	uint64_t id;             /* as written on it; 0 for drive 0 */
	uint64_t generations[2]; /* it has one of these, or none; see lifecycle/generations.c */
	unsigned number;
	bool configured; /* the options name it */
	bool failed;
	bool closed;         /* it is being emptied, and takes no new slots */
	bool readable;       /* although it has failed */
	const char *failure; /* see drive_failure() */
	int64_t failed_at;
	/* Counts when it may have lost unsynced writes of any file: see space/sync_slots.c. */
	uint32_t sync_failures;
	char *former_dir; /* once it has been forgotten, for a status that is still being shown */
	unsigned users;   /* threads that may use `disk` without the lock, besides its saves */

	double percent; /* of what its filesystem can give, if that decides the size; or 0 */
	uint64_t written, available; /* what it held, and what was free, when last measured */
	uint64_t size;               /* as configured */
	uint64_t limit;   /* the size, or less while the filesystem cannot give that much */
	uint64_t used;    /* by slots, live or dead, and by idle cells */
	uint64_t writing; /* the part of that which is on its way */
	unsigned write_batches;
	double turn;      /* the drive with the lowest takes the next slot */
	struct list jobs; /* that have been submitted, and have not ended */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `drive` is a name */
#define each_drive(drive, engine)                                       \
	for (struct disk_drive *drive = (engine)->drives;               \
	     drive < (engine)->drives + (engine)->drive_count; drive++) \
		if (drive->dir)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Room. */

static inline bool drive_takes_slots(const struct disk_drive *drive)
{
	return !drive->failed && !drive->closed;
}

/* Works out each drive's limit from its latest measurement, and from them the disk budget's. */
void drives_measure(struct engine *engine);
/*
 * The drive for a slot of `length` bytes, or NULL if none in the mask takes slots. Drives take
 * turns, in proportion to their free space and against their load. It is busy only if all with room
 * are.
 */
struct disk_drive *drive_choose(struct engine *engine, uint64_t length, uint64_t mask);
/* Ends the drive's turn, for a slot of that many bytes. */
void drive_take_turn(struct engine *engine, struct disk_drive *drive, uint64_t bytes);
/* These count bytes against the drive and the disk budget, and give them back (W1). */
void drive_charge(struct engine *engine, unsigned number, uint64_t bytes);
void drive_refund(struct engine *engine, unsigned number, uint64_t bytes);

/* I/O. */

static inline bool drive_accepts(const struct disk_drive *drive, enum disk_op op)
{
	return !drive->failed || (drive->readable && op == DISK_READ);
}

/* A batch that is on its way. */
struct drive_job {
	struct list link;
	struct engine *engine;
	struct disk_drive *drive;
	struct disk_batch *batch;
	int64_t began;
	/* Called locked, perhaps within drive_submit(). Only on the drive's thread may it wait. */
	void (*ended)(struct drive_job *job, bool on_drive_thread);
};

/* The link and the time need not be filled in. The caller frees the batch once the job has ended.
 */
void drive_submit(struct drive_job *job);

struct drive_request {
	unsigned drive;
	struct disk_request request;
	void *data; /* of a read or a write, which is copied. It need not be aligned. */
	int err;
};

/*
 * Makes the requests side by side, gives each its result, and returns the first error. That is
 * -ENODEV if a probe shows that the drive has failed (W6). Waits.
 */
int drives_run(struct engine *engine, struct drive_request *requests, size_t count);
/* Syncs the filesystem of every drive that has not failed. Waits. */
MUST_CHECK int drives_sync(struct engine *engine);

/* Failing and returning. */

void drive_set_failed(struct engine *engine, struct disk_drive *drive, bool failed);
void drive_set_readable(struct engine *engine, struct disk_drive *drive, bool readable);
/* Whether a request from before its failure has yet to end (W4). */
bool drive_has_old_requests(const struct disk_drive *drive);
/* How long the oldest read or write that somebody waits for has taken so far. */
int64_t drive_transfer_age(const struct disk_drive *drive);
/* When the drive's oldest request was made, by clock_now(), abandoned or not. 0 if it has none. */
int64_t drive_oldest_request(const struct disk_drive *drive);
/* -ESTALE if the drive's folder is of another time than the catalog. Called unlocked. */
MUST_CHECK int drive_check_generation(const struct disk_drive *drive);
/*
 * Opens a drive that was not found, if its folder now has its identity or is marked as its
 * replacement, and -ENODEV otherwise. It checks the generation too. The drive stays failed. Called
 * unlocked, and by one thread at a time, which the drive may block.
 */
MUST_CHECK int drive_attach(struct engine *engine, struct disk_drive *drive,
                            struct problem *problem);

/* Starting and stopping. */

MUST_CHECK int drives_create(struct engine *engine);
/* Makes the subfolders of a drive that has been opened, and starts its queue. Needs no lock. */
MUST_CHECK int drive_prepare(const struct engine *engine, struct disk *disk,
                             struct problem *problem);
/* Closes every drive, once no job is left. */
void drives_destroy(struct engine *engine);
