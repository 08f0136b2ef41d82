/*
 * A drive's queue, through which every request for its data files goes. Reads and writes go to one
 * io_uring, which one thread fills and empties. All else blocks one of the drive's own workers:
 * opening and allocating a file, a sync, a punch, a removal, and without io_uring, reads and
 * writes.
 *
 * DQ1  Drives share no thread and no lock, so one that is frozen holds up only its own requests.
 * DQ2  A request uses only its batch's memory, so its owner can abandon it and go on.
 * DQ3  The requests of a batch run in any order, and side by side.
 *
 * Every call is thread-safe, and none waits for the drive.
 */
#pragma once

#include "backends/disk/disk.h"

#define DISK_BUFFER_SIZE (2 * MIB)

enum disk_op {
	DISK_READ,  /* a missing or short file gives -EIO */
	DISK_WRITE, /* creates the file */
	DISK_PUNCH,
	DISK_REMOVE,
	/*
	 * After a sync has failed, what was written since the last one must be written again: the
	 * kernel has given up on it, and the next sync would succeed.
	 */
	DISK_SYNC,      /* the file's data and its name */
	DISK_SYNC_DATA, /* only its data */
	DISK_SYNC_ALL,  /* the whole filesystem */
	DISK_STAGE,     /* links the file into staging/ */
};

struct disk_request {
	enum disk_op op;
	struct disk_name name;
	uint64_t offset, length; /* the offset is a multiple of DISK_BLOCK */
};

struct disk_batch;

/* Whether the kernel gives this process an io_uring that can read and write. */
MUST_CHECK int disk_probe_io_uring(void);
/* Starts the queue, once disk_prepare() has succeeded. It keeps up to `open_files` open. */
MUST_CHECK int disk_start(struct disk *disk, bool io_uring, unsigned open_files);
/* When the oldest batch that has not ended was submitted, by clock_now(). 0 if there is none. */
int64_t disk_oldest_request(struct disk *disk);

/*
 * Makes a batch with room for `count` requests, whose reads and writes come to `bytes`, with each
 * rounded up to DISK_BLOCK. That is at most DISK_BUFFER_SIZE. NULL without memory.
 */
struct disk_batch *disk_batch_new(struct disk *disk, size_t count, size_t bytes);
/* Neighbours in a file that are added one after the other go to the drive as one request. */
void disk_batch_add(struct disk_batch *batch, struct disk_request request);
/* Where the bytes of that read or write are. */
void *disk_batch_data(const struct disk_batch *batch, size_t index);
size_t disk_batch_count(const struct disk_batch *batch);
enum disk_op disk_batch_op(const struct disk_batch *batch, size_t index);
/* One of the drive's threads calls `ended` once every request has a result. */
void disk_batch_submit(struct disk_batch *batch, void (*ended)(void *context), void *context);
/* Returns true if `ended` will now never be called. What has not begun may be left out. */
bool disk_batch_abandon(struct disk_batch *batch);
/* -ENODEV for a batch that was abandoned, or never submitted. */
MUST_CHECK int disk_batch_result(const struct disk_batch *batch, size_t index);
/* The batch has ended, has been abandoned, or was never submitted. It may be NULL. */
void disk_batch_free(struct disk_batch *batch);

/*
 * Whether a read's error means that the stored bytes are bad, rather than a lack of resources or
 * permissions.
 */
bool disk_error_is_damage(int err);
