#include "tests/engine/syscalls.h"

#include "tests/engine/drive.h"
#include "tests/support/check.h"
#include "util/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <liburing.h>
#include <limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#define MAX_RING_REQUESTS 256

/* The library's own function, or a sanitizer's, which the ones below hide. */
#define NEXT(name)                                       \
	__extension__({                                  \
		static void *_Atomic next_;              \
                                                         \
		if (!next_)                              \
			next_ = dlsym(RTLD_NEXT, #name); \
		(__typeof__(name) *)(void *)next_;       \
	})

static atomic_bool armed;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the three below */
static struct syscall_fault current;
static unsigned hits;
static uint64_t generation; /* of the fault */
static pthread_cond_t fault_changed = PTHREAD_COND_INITIALIZER;

static atomic_long tmpfs_page_size, filesystem_type;
static const char *_Atomic kernel_release;

static void replace_fault(const struct syscall_fault *fault)
{
	pthread_mutex_lock(&lock);
	if (fault) {
		current = *fault;
		hits = 0;
	}
	armed = fault != NULL;
	generation++;
	pthread_cond_broadcast(&fault_changed);
	pthread_mutex_unlock(&lock);
}

void syscall_fault_set(const struct syscall_fault *fault)
{
	replace_fault(fault);
}

void syscall_fault_clear(void)
{
	replace_fault(NULL);
}

unsigned syscall_fault_hits(void)
{
	pthread_mutex_lock(&lock);
	unsigned count = hits;

	pthread_mutex_unlock(&lock);
	return count;
}

/* Returns the fault that applies to a call, or a zeroed one. Blocks while the call is frozen. */
static struct syscall_fault meet_fault(enum syscall_kind kind, const char *path)
{
	struct syscall_fault met = {0};

	if (!armed)
		return met;
	pthread_mutex_lock(&lock);
	bool matches = armed && current.kind & kind && !fnmatch(current.path, path, 0) &&
	               (!current.times || hits < current.times);

	if (matches && current.skip) {
		current.skip--;
	} else if (matches) {
		met = current;
		hits++;
	}
	for (uint64_t frozen_in = generation; met.freeze && generation == frozen_in;)
		pthread_cond_wait(&fault_changed, &lock);
	pthread_mutex_unlock(&lock);
	return met;
}

/* The file that a call is about. */
struct target {
	char path[PATH_MAX];
	struct drive *drive; /* NULL unless it is simulated */
};

/* Finds `name` relative to the descriptor, or with a NULL name the descriptor's own file. */
static void find_target(int fd, const char *name, struct target *out)
{
	int saved_errno = errno;
	char link[32];
	size_t length = 0;

	if (!name || name[0] != '/') {
		text_format(link, sizeof(link),
		            fd == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", fd);
		ssize_t got = readlink(link, out->path, sizeof(out->path) - 1);

		length = got < 0 ? 0 : (size_t)got;
	}
	text_format(out->path + length, sizeof(out->path) - length, "%s%s",
	            length && name ? "/" : "", name ? name : "");
	out->drive = drive_of(out->path);
	errno = saved_errno;
}

static bool is_offline(const struct target *target)
{
	return target->drive && drive_is_offline(target->drive);
}

static int fail_with(int error)
{
	errno = error;
	return -1;
}

static struct drive_change *begin_change(const struct target *target, enum drive_change_kind kind,
                                         off64_t offset, uint64_t length)
{
	return target->drive ? drive_begin_change(target->drive, target->path, kind,
	                                          (uint64_t)offset, length)
	                     : NULL;
}

static int sync_with(int (*real)(int fd), enum syscall_kind kind, int fd)
{
	struct target target;

	find_target(fd, NULL, &target);
	int error = meet_fault(kind, target.path).error;

	if (is_offline(&target))
		return fail_with(EIO);
	if (target.drive)
		drive_sync(target.drive, kind == SYSCALL_SYNCFS ? NULL : target.path, error != 0);
	if (error)
		return fail_with(error);
	return target.drive ? 0 : real(fd);
}

static int open_file(int folder, const char *path, int flags, va_list rest)
{
	mode_t mode =
	        flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
	struct target target = {.drive = NULL};

	if (flags & O_CREAT)
		find_target(folder, path, &target);
	if (is_offline(&target))
		return fail_with(EIO);
	if (target.drive) {
		int err = drive_create_file(target.drive, target.path, mode);

		if (err && (err != -EEXIST || flags & O_EXCL))
			return fail_with(-err);
		flags &= ~O_EXCL;
	}
	return NEXT(openat64)(folder, path, flags, mode);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved */

int fsync(int fd)
{
	return sync_with(NEXT(fsync), SYSCALL_SYNC, fd);
}

int fdatasync(int fd)
{
	return sync_with(NEXT(fdatasync), SYSCALL_SYNC, fd);
}

int syncfs(int fd)
{
	return sync_with(NEXT(syncfs), SYSCALL_SYNCFS, fd);
}

ssize_t pread64(int fd, void *data, size_t length, off64_t offset)
{
	struct target target;

	if (armed) {
		find_target(fd, NULL, &target);
		int error = meet_fault(SYSCALL_READ, target.path).error;

		if (error)
			return fail_with(error);
	}
	return NEXT(pread64)(fd, data, length, offset);
}

off64_t lseek64(int fd, off64_t offset, int whence)
{
	struct target target;

	if (armed) {
		find_target(fd, NULL, &target);
		int error = meet_fault(SYSCALL_SEEK, target.path).error;

		if (error)
			return fail_with(error);
	}
	return NEXT(lseek64)(fd, offset, whence);
}

ssize_t pwrite64(int fd, const void *data, size_t length, off64_t offset)
{
	struct target target;

	find_target(fd, NULL, &target);
	struct syscall_fault met = meet_fault(SYSCALL_WRITE, target.path);

	if (is_offline(&target))
		return fail_with(EIO);
	if (met.error && !met.partial)
		return fail_with(met.error);
	if (met.partial)
		length = min_u64(length, met.partial);
	struct drive_change *change = begin_change(&target, DRIVE_WRITE, offset, length);
	ssize_t written = NEXT(pwrite64)(fd, data, length, offset);

	drive_end_change(target.drive, change);
	return met.error ? fail_with(met.error) : written;
}

/* How many of the ring's results are of reads and writes, which have tags. */
static unsigned count_tagged(struct io_uring *ring)
{
	struct io_uring_cqe *results[2 * MAX_RING_REQUESTS];
	unsigned count = 0;

	for (unsigned left = io_uring_peek_batch_cqe(ring, results, COUNT_OF(results)); left--;)
		count += io_uring_cqe_get_data(results[left]) != NULL;
	return count;
}

/*
 * While a fault is set or the drive is offline, each read and write becomes a no-op. The disk tier
 * takes that for a short transfer, and repeats it with pread() or pwrite(), where it meets the
 * fault. The call lasts until they have all ended, since only then are they reported to the drive.
 */
int io_uring_submit_and_wait(struct io_uring *ring, unsigned wait_for)
{
	struct drive_change *changes[MAX_RING_REQUESTS] = {0};
	struct drive *drives[MAX_RING_REQUESTS] = {0};
	unsigned count = ring->sq.sqe_tail - ring->sq.sqe_head, transfers = 0;

	if (count > MAX_RING_REQUESTS)
		abort();
	for (unsigned i = 0; i < count; i++) {
		struct io_uring_sqe *request =
		        &ring->sq.sqes[(ring->sq.sqe_head + i) & *ring->sq.kring_mask];
		uint64_t tag = request->user_data;
		struct target target;

		if (!tag)
			continue;
		transfers++;
		find_target(request->fd, NULL, &target);
		drives[i] = target.drive;
		if (armed || is_offline(&target))
			io_uring_prep_nop(request);
		else if (request->opcode == IORING_OP_WRITE)
			changes[i] = begin_change(&target, DRIVE_WRITE, (off64_t)request->off,
			                          request->len);
		request->user_data = tag;
	}
	threads_awaiting_io += transfers > 0;
	int submitted =
	        NEXT(io_uring_submit_and_wait)(ring, (unsigned)max_u64(wait_for, transfers));

	for (unsigned ready;
	     ready = io_uring_cq_ready(ring), submitted >= 0 && count_tagged(ring) < transfers;)
		NEXT(io_uring_submit_and_wait)(ring, ready + 1);
	threads_awaiting_io -= transfers > 0;
	for (unsigned i = 0; i < count; i++)
		drive_end_change(drives[i], changes[i]);
	return submitted;
}

int fallocate64(int fd, int mode, off64_t offset, off64_t length)
{
	struct target target;

	find_target(fd, NULL, &target);
	if (is_offline(&target))
		return fail_with(EIO);
	struct drive_change *change =
	        mode & FALLOC_FL_PUNCH_HOLE
	                ? begin_change(&target, DRIVE_PUNCH, offset, (uint64_t)length)
	                : NULL;
	int result = NEXT(fallocate64)(fd, mode, offset, length);

	drive_end_change(target.drive, change);
	return result;
}

int ftruncate64(int fd, off64_t size)
{
	struct target target;

	find_target(fd, NULL, &target);
	if (is_offline(&target))
		return fail_with(EIO);
	struct drive_change *change = begin_change(&target, DRIVE_TRUNCATE, size, 0);
	int result = NEXT(ftruncate64)(fd, size);

	drive_end_change(target.drive, change);
	return result;
}

int openat64(int folder, const char *path, int flags, ...)
{
	int error = meet_fault(SYSCALL_OPEN, path).error;
	va_list rest;

	va_start(rest, flags);
	int fd = error ? fail_with(error) : open_file(folder, path, flags, rest);

	va_end(rest);
	return fd;
}

int open64(const char *path, int flags, ...)
{
	va_list rest;

	va_start(rest, flags);
	int fd = open_file(AT_FDCWD, path, flags, rest);

	va_end(rest);
	return fd;
}

/* Some builds of SQLite call these by their other names. */
__typeof__(pread64) plain_pread __asm__("pread") __attribute__((alias("pread64")));
__typeof__(pwrite64) plain_pwrite __asm__("pwrite") __attribute__((alias("pwrite64")));

int unlinkat(int folder, const char *path, int flags)
{
	struct target target;

	find_target(folder, path, &target);
	if (!target.drive || flags & AT_REMOVEDIR)
		return NEXT(unlinkat)(folder, path, flags);
	int err = is_offline(&target) ? -EIO : drive_remove_file(target.drive, target.path);

	return err ? fail_with(-err) : 0;
}

int unlink(const char *path)
{
	return unlinkat(AT_FDCWD, path, 0);
}

int renameat(int folder, const char *path, int new_folder, const char *new_path)
{
	struct target target;

	find_target(folder, path, &target);
	if (is_offline(&target))
		return fail_with(EIO);
	if (target.drive)
		drive_sync(target.drive, NULL, false);
	return NEXT(renameat)(folder, path, new_folder, new_path);
}

int fstatfs64(int fd, struct statfs64 *out)
{
	int result = NEXT(fstatfs64)(fd, out);

	if (!result && out->f_type == TMPFS_MAGIC && tmpfs_page_size > out->f_bsize) {
		uint64_t ratio = (uint64_t)(tmpfs_page_size / out->f_bsize);

		out->f_blocks /= ratio;
		out->f_bfree /= ratio;
		out->f_bavail /= ratio;
		out->f_bsize = out->f_frsize = tmpfs_page_size;
	} else if (!result && out->f_type != TMPFS_MAGIC && filesystem_type) {
		out->f_type = filesystem_type;
	}
	return result;
}

int uname(struct utsname *out)
{
	int result = NEXT(uname)(out);

	if (!result && kernel_release)
		text_copy(out->release, sizeof(out->release), kernel_release);
	return result;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

void pretend_tmpfs_page_size(long size)
{
	tmpfs_page_size = size;
}

void pretend_filesystem_type(long type)
{
	filesystem_type = type;
}

void pretend_kernel_release(const char *release)
{
	kernel_release = release;
}
