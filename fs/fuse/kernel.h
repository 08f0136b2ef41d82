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
/* The kernel refuses a read into less than the largest write and its headers. */
#define KERNEL_BUFFER (KERNEL_MAX_IO + 64 * KIB)
/* What comes before a write's bytes. */
#define KERNEL_WRITE_HEADER 80

struct kernel_features {
	bool passthrough, direct_mmap;
};

/* Answers the first request, before any worker runs. */
MUST_CHECK int kernel_handshake(struct fuse_session *session, struct kernel_features wanted,
                                struct kernel_features *agreed);

/* For struct passthrough. The context is the session. */
MUST_CHECK int kernel_attach(void *context, int fd, int *id);
void kernel_detach(void *context, int id);

struct opening {
	uint64_t handle;
	int backing_id; /* 0 for no passthrough */
	bool direct, no_flush;
};

/* With an entry, answers a create. -ENOENT means that the caller is gone and has no handle. */
MUST_CHECK int kernel_reply_open(fuse_req_t request, const struct fuse_entry_param *entry,
                                 const struct opening *opening);

/* The thread that waits for a request, or 0 if none does. */
uint32_t kernel_requester(const void *request);
