/*
 * The one seam for disk faults. This program defines the file calls of the C library itself, and
 * liburing's submission, so both local tiers and SQLite come here first. A call is failed, cut
 * short or frozen if a test has asked for that, is reported to its simulated drive (drive.h), and
 * is then passed on. Any thread may call these functions.
 */
#pragma once

#include "util/base.h"

enum syscall_kind {
	SYSCALL_SYNC = 1 << 0, /* fsync() and fdatasync() */
	SYSCALL_SYNCFS = 1 << 1,
	SYSCALL_READ = 1 << 2,  /* pread(), or a read through io_uring */
	SYSCALL_WRITE = 1 << 3, /* pwrite(), or a write through io_uring */
	SYSCALL_OPEN = 1 << 4,  /* openat(), by the path that it is given */
	SYSCALL_SEEK = 1 << 5,
};

/* Patterns for the files of a disk folder. */
#define DATA_FILES "*/data/*/*"
#define CATALOG_LOG "*/catalog.db-wal"

struct syscall_fault {
	unsigned kind;    /* one or more of enum syscall_kind */
	const char *path; /* an fnmatch() pattern for the file's path */
	int error;
	/*
	 * A write stores this many bytes first. With an error that is a torn write, and without one
	 * a short write. Direct I/O needs a multiple of DISK_BLOCK.
	 */
	size_t partial;
	bool freeze; /* the call blocks until the fault is cleared or replaced, and then goes on */
	unsigned skip;  /* matching calls to let through first */
	unsigned times; /* 0: every time */
};

/* One fault is in force at a time: fail_syscall(SYSCALL_SYNC, .path = "*-wal", .error = EIO). */
#define fail_syscall(...) syscall_fault_set(&(struct syscall_fault){.kind = __VA_ARGS__})
void syscall_fault_set(const struct syscall_fault *fault);
void syscall_fault_clear(void);
/* How many calls the latest fault has met. */
unsigned syscall_fault_hits(void);

/* What fstatfs() says from now on: a tmpfs's block size, and every other filesystem's type. */
void pretend_tmpfs_page_size(long size);
void pretend_filesystem_type(long type);
/* What uname() says from now on. */
void pretend_kernel_release(const char *release);
