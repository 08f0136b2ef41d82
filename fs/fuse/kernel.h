/*
 * The parts of the kernel's FUSE protocol that are newer than the libfuse of most distributions:
 * passthrough, shared mappings of direct files, parallel directory operations, and requests over
 * 1 MiB. They are a few bits of a stable ABI, so one way of setting them serves every libfuse from
 * 3.10 on.
 */
#pragma once

#include "cache/engine.h"

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>

/* The kernel refuses to deliver requests to a buffer too small for the largest write request. */
#define KERNEL_BUFFER(max_io) ((max_io) + 64 * KIB)
/* The size of the headers that come before a write's data. */
#define KERNEL_WRITE_HEADER 80

struct kernel_features {
	bool passthrough, direct_mmap;
};

/* The kernel sends INIT once, so this keeps it for the later servers. */
struct kernel_init {
	uint32_t length; /* 0 until the kernel has been answered */
	struct kernel_features agreed;
	_Alignas(uint64_t) char request[256];
};

/* The most bytes that this machine and the engine allow in one read or write of a new mount. */
size_t kernel_max_io(void);
/*
 * Answers the kernel's INIT request, or if that has been done, tells only libfuse of it. Call it
 * before any worker runs.
 */
MUST_CHECK int kernel_handshake(struct fuse_session *session, struct kernel_features wanted,
                                size_t max_io, struct kernel_init *init);

/* These register and unregister a backing file. */
MUST_CHECK int kernel_backing_open(int device, int fd, int *id);
void kernel_backing_close(int device, int id);

struct open_reply {
	uint64_t handle;
	int backing_id; /* 0 for no passthrough */
	bool direct, keep_cache, no_flush;
};

/*
 * Answers an open, or a create if `entry` is set. -ENOENT means that the caller has gone, so the
 * kernel will never release the handle.
 */
MUST_CHECK int kernel_reply_open(fuse_req_t request, const struct fuse_entry_param *entry,
                                 const struct open_reply *open_reply);

/* These take the bytes of a request. */

enum kernel_request_kind { KERNEL_OTHER, KERNEL_OPENDIR, KERNEL_RELEASE };

enum kernel_request_kind kernel_request_kind(const void *request);
uint64_t kernel_request_ino(const void *request);
/* The handle that a release is for. */
uint64_t kernel_request_handle(const void *request);
/* Returns the id of the thread that waits for the request, or 0 if none does. */
uint32_t kernel_requester(const void *request);
/* Whether the request needs a reply, and has not had one. */
bool kernel_awaits_reply(int device, const void *request);
void kernel_reply_error(int device, const void *request, int err);
