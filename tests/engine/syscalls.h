/*
 * Faults that a real disk or kernel cannot be made to show on demand. This program defines a few
 * functions of the C library itself, so the engine and SQLite call these, which pass every other
 * call on. Any thread may call them.
 */
#pragma once

#include "util/base.h"

enum syscall_kind {
	SYSCALL_SYNC, /* fsync() and fdatasync() */
	SYSCALL_SYNCFS,
	SYSCALL_READ,  /* pread() */
	SYSCALL_WRITE, /* pwrite() */
	SYSCALL_OPEN,  /* openat(), by the path that it is given */
};

struct syscall_fault {
	enum syscall_kind kind;
	const char *path; /* an fnmatch() pattern for the file's path */
	int error;
	unsigned skip;  /* matching calls to let through first */
	unsigned times; /* 0: every time */
};

/* One fault is in force at a time: fail_syscall(SYSCALL_SYNC, .path = "*-wal", .error = EIO). */
#define fail_syscall(...) syscall_fault_set(&(struct syscall_fault){.kind = __VA_ARGS__})
void syscall_fault_set(const struct syscall_fault *fault);
void syscall_fault_clear(void);
/* How many calls the latest fault has failed. */
unsigned syscall_fault_hits(void);

/* What fstatfs() says from now on: a tmpfs's block size, and every other filesystem's type. */
void pretend_tmpfs_page_size(long size);
void pretend_filesystem_type(long type);
/* What uname() says from now on. */
void pretend_kernel_release(const char *release);
