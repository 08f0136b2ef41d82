/*
 * The parts of the kernel's FUSE protocol that are newer than the libfuse of most distributions:
 * passthrough, shared mappings of direct files, and parallel directory operations. They are a few
 * bits of a stable ABI, so one way of setting them serves every libfuse from 3.10 on.
 */
#pragma once

#include "cache/engine.h"

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>

#define KERNEL_MAX_IO MIB
/* The kernel refuses to deliver requests to a buffer too small for the largest write request. */
#define KERNEL_BUFFER (KERNEL_MAX_IO + 64 * KIB)
/* The size of the headers that come before a write's data. */
#define KERNEL_WRITE_HEADER 80

struct kernel_features {
	bool passthrough, direct_mmap;
};

/* Answers the kernel's INIT request. Call it before any worker runs. */
MUST_CHECK int kernel_handshake(struct fuse_session *session, struct kernel_features wanted,
                                struct kernel_features *agreed);

/*
 * These register and unregister a backing file, for struct passthrough. `context` is the session.
 */
MUST_CHECK int kernel_backing_open(void *context, int fd, int *id);
void kernel_backing_close(void *context, int id);

struct open_reply {
	uint64_t handle;
	int backing_id; /* 0 for no passthrough */
	bool direct, no_flush;
};

/*
 * Answers an open, or a create if `entry` is set. -ENOENT means that the caller has gone, so the
 * kernel will never release the handle.
 */
MUST_CHECK int kernel_reply_open(fuse_req_t request, const struct fuse_entry_param *entry,
                                 const struct open_reply *open_reply);

/* Returns the id of the thread that waits for a raw request, or 0 if none does. */
uint32_t kernel_requester(const void *request);
