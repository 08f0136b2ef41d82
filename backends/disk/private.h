/* What this folder's files share. */
#pragma once

#include "backends/disk/queue.h"
#include "util/list.h"
#include "util/table.h"

#include <pthread.h>
#include <stdatomic.h>

#define SLAB_FOLDER "slabs"

struct disk {
	struct disk_facts facts;
	char *path;
	const char *option;
	int folder; /* holds the lock */
	int open_flags;
	struct open_files *files; /* both are NULL until disk_start() */
	struct disk_queue *queue;
};

/* disk.c */

/* A file that is missing gives -EIO. */
MUST_CHECK int disk_sync_path(struct disk *disk, const char *path, int (*sync)(int fd));
/* Makes a folder, unless it exists, and its name durable. */
MUST_CHECK int disk_make_subfolder(struct disk *disk, const char *path, const char *parent);

/* files.c: the system calls on data files, and the descriptors that stay open between them. */

struct open_file;

/* NULL without memory. */
struct open_files *open_files_new(unsigned limit);
void open_files_free(struct open_files *files);
/* The file of a read or a write, if that can begin with no other system call. Otherwise NULL. */
struct open_file *open_file_if_ready(struct disk *disk, const struct disk_request *request);
/* Opens the file of a read or a write, and makes room in it for a write. */
MUST_CHECK int open_file_prepare(struct disk *disk, const struct disk_request *request,
                                 struct open_file **out);
int open_file_descriptor(const struct open_file *file);
/* After a failure the file is opened anew, since its name may be another's by now. */
void open_file_release(struct disk *disk, struct open_file *file, bool failed);
/* Makes a read or a write whose length is a multiple of DISK_BLOCK. */
MUST_CHECK int open_file_transfer(const struct open_file *file, const struct disk_request *request,
                                  void *data);
/* Makes any other request. */
MUST_CHECK int disk_perform(struct disk *disk, const struct disk_request *request);

/* ring.c: an io_uring that one thread uses, and any thread can wake. */

#define RING_DEPTH 256

struct ring;

MUST_CHECK int ring_open(struct ring **out);
void ring_close(struct ring *ring);
/* Fewer than RING_DEPTH requests may be in flight. `tag` is not NULL. */
void ring_add(struct ring *ring, int fd, const struct disk_request *request, void *data, void *tag);
/* Submits what was added, and returns once some request has ended or ring_wake() was called. */
void ring_wait(struct ring *ring);
/* The tag of a request that has ended, or NULL. Its result is the bytes moved, or -errno. */
void *ring_take_ended(struct ring *ring, int *result);
void ring_wake(struct ring *ring);

/* queue.c */

/* Ends the queue's threads. False if one is stuck in an abandoned request: the disk must stay. */
MUST_CHECK bool disk_stop(struct disk *disk);
