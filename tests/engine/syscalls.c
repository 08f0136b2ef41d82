#include "tests/engine/syscalls.h"

#include "util/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

/* The C library's own function, or a sanitizer's, which the ones below hide. */
#define NEXT(name)                                       \
	__extension__({                                  \
		static void *_Atomic next_;              \
                                                         \
		if (!next_)                              \
			next_ = dlsym(RTLD_NEXT, #name); \
		(__typeof__(name) *)(void *)next_;       \
	})

static atomic_bool armed;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards fault and hits */
static struct syscall_fault fault;
static unsigned hits;

static atomic_long tmpfs_page_size, filesystem_type;
static const char *_Atomic kernel_release;

void syscall_fault_set(const struct syscall_fault *given)
{
	pthread_mutex_lock(&lock);
	fault = *given;
	hits = 0;
	armed = true;
	pthread_mutex_unlock(&lock);
}

void syscall_fault_clear(void)
{
	armed = false;
}

unsigned syscall_fault_hits(void)
{
	pthread_mutex_lock(&lock);
	unsigned count = hits;

	pthread_mutex_unlock(&lock);
	return count;
}

/* Sets errno if the call is to fail. */
static bool path_fails(enum syscall_kind kind, const char *path)
{
	if (!armed)
		return false;
	pthread_mutex_lock(&lock);
	bool fails = fault.kind == kind && !fnmatch(fault.path, path, 0) &&
	             (!fault.times || hits < fault.times);

	if (fails && fault.skip) {
		fault.skip--;
		fails = false;
	}
	hits += fails;
	if (fails)
		errno = fault.error;
	pthread_mutex_unlock(&lock);
	return fails;
}

static bool descriptor_fails(enum syscall_kind kind, int fd)
{
	char link[32], path[PATH_MAX];

	if (!armed)
		return false;
	text_format(link, sizeof(link), "/proc/self/fd/%d", fd);
	ssize_t length = readlink(link, path, sizeof(path) - 1);

	path[length < 0 ? 0 : length] = '\0';
	return path_fails(kind, path);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved */

int fsync(int fd)
{
	return descriptor_fails(SYSCALL_SYNC, fd) ? -1 : NEXT(fsync)(fd);
}

int fdatasync(int fd)
{
	return descriptor_fails(SYSCALL_SYNC, fd) ? -1 : NEXT(fdatasync)(fd);
}

int syncfs(int fd)
{
	return descriptor_fails(SYSCALL_SYNCFS, fd) ? -1 : NEXT(syncfs)(fd);
}

ssize_t pread64(int fd, void *data, size_t length, off64_t offset)
{
	return descriptor_fails(SYSCALL_READ, fd) ? -1 : NEXT(pread64)(fd, data, length, offset);
}

ssize_t pwrite64(int fd, const void *data, size_t length, off64_t offset)
{
	return descriptor_fails(SYSCALL_WRITE, fd) ? -1 : NEXT(pwrite64)(fd, data, length, offset);
}

/* Some builds of SQLite call those two by their other names. */
__typeof__(pread64) plain_pread __asm__("pread") __attribute__((alias("pread64")));
__typeof__(pwrite64) plain_pwrite __asm__("pwrite") __attribute__((alias("pwrite64")));

int openat64(int folder, const char *path, int flags, ...)
{
	va_list rest;

	va_start(rest, flags);
	mode_t mode =
	        flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;

	va_end(rest);
	return path_fails(SYSCALL_OPEN, path) ? -1 : NEXT(openat64)(folder, path, flags, mode);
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
