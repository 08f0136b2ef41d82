/* With --direct-writes, the kernel writes to the memory file and the engine sees none of it. */
#include "tests/engine/rig.h"
#include "tests/engine/syscalls.h"

#include <sys/statfs.h>

/* A descriptor of its own stands in for the kernel's use of the backing file. */
static int attach(void *context, int fd, int *id)
{
	*(int *)context = assert_sys(open(strf("/proc/self/fd/%d", fd), O_RDWR | O_CLOEXEC));
	*id = 1;
	return 0;
}

static void detach(void *context, int id)
{
	(void)context, (void)id;
}

struct writer {
	struct handle *handle;
	int fd;
};

static struct writer open_direct(struct rig *rig, const char *path)
{
	struct writer writer = {.handle = rig_opened(rig, path, O_WRONLY | O_CREAT)};
	enum route route;
	int id;

	assert_ok(engine_route(writer.handle,
	                       &(struct passthrough){attach, detach, &writer.fd, true}, &route,
	                       &id));
	assert_equal(route, ROUTE_DIRECT);
	return writer;
}

static void close_direct(struct writer writer)
{
	assert_sys(close(writer.fd));
	engine_close(writer.handle);
}

static uint64_t allocated(int fd)
{
	struct stat file;

	assert_sys(fstat(fd, &file));
	return (uint64_t)file.st_blocks * 512;
}

/* The daemon must allocate the pages, because a page is charged to the cgroup that does. */
EngineTest(direct_writes, pages_are_allocated_for_a_file_like_the_last_and_the_rest_given_back)
{
	require_root();
	struct rig *rig = start_engine(.class = "cache");
	const uint64_t sizes[] = {4 * MIB, 4 * MIB, 5 * MIB + 1, MIB};

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct writer writer = open_direct(rig, strf("f%zu", i));

		assert_that(!i || allocated(writer.fd) >= sizes[i - 1]);
		assert_ok(sample_write_at(writer.fd, i, 0, sizes[i]));
		close_direct(writer);
	}
	wait_until(folder_bytes(rig->memory_dir) <= gauge_of(rig, memory_used_bytes));
	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		assert_ok(rig_verify(rig, strf("f%zu", i), i, sizes[i]));
}

static int stat_small_file(struct rig *rig)
{
	struct stat found;

	return rig_stat(rig, "small", &found);
}

/* The kernel sends a release some time after close() has returned. */
EngineTest(direct_writes, spare_pages_are_given_back_though_a_stat_overtakes_the_release)
{
	require_root();
	struct rig *rig = start_engine(.class = "cache");
	struct writer writer = open_direct(rig, "large");

	assert_ok(sample_write_at(writer.fd, 1, 0, 4 * MIB));
	close_direct(writer);
	writer = open_direct(rig, "small");
	assert_ok(sample_write_at(writer.fd, 2, 0, MIB));
	fail_syscall(SYSCALL_SEEK, .path = "*", .freeze = true, .times = 1);
	struct background *reader = background_start(stat_small_file, rig);

	wait_until(syscall_fault_hits() > 0);
	close_direct(writer);
	syscall_fault_clear();
	assert_ok(background_result(reader));
	wait_until(folder_bytes(rig->memory_dir) <= gauge_of(rig, memory_used_bytes));
	assert_ok(rig_verify(rig, "small", 2, MIB));
}

EngineTest(direct_writes, a_block_that_met_a_full_tmpfs_is_dropped)
{
	require_root();
	struct rig *rig = start_engine(.class = "cache", .memory = 16 * MIB);

	assert_ok(rig_put(rig, "old", 1, 6 * MIB));
	struct writer writer = open_direct(rig, "block");

	assert_error(sample_write_at(writer.fd, 2, 0, 64 * MIB), ENOSPC);
	/* The tmpfs has room again by the time that the release arrives. */
	assert_ok(rig_unlink(rig, "old"));
	wait_until(gauge_of(rig, memory_used_bytes) <= 2 * MIB);
	close_direct(writer);
	assert_that(!rig_has(rig, "block"));
	wait_until(gauge_of(rig, memory_limit_bytes) == 16 * MIB &&
	           !gauge_of(rig, memory_used_bytes));
	writer = open_direct(rig, "next");
	assert_ok(sample_write_at(writer.fd, 3, 0, MIB));
	close_direct(writer);
	assert_ok(rig_verify(rig, "next", 3, MIB));
}

static int grow_before_attach;

/* Leaves the tmpfs 8 MiB, after the budget was checked and before the pages are allocated. */
static int grow_and_attach(void *context, int fd, int *id)
{
	struct statfs tmpfs;

	assert_sys(fstatfs(fd, &tmpfs));
	assert_ok(sample_write_at(grow_before_attach, 2, 0,
	                          allocated(grow_before_attach) + tmpfs.f_bavail * tmpfs.f_bsize -
	                                  8 * MIB));
	return attach(context, fd, id);
}

/* An allocation that does not fit fills the tmpfs for a moment, and is then undone. */
EngineTest(direct_writes, a_block_that_was_open_while_an_allocation_failed_is_dropped)
{
	require_root();
	struct rig *rig = start_engine(.class = "cache", .memory = 64 * MIB);
	struct writer first = open_direct(rig, "first");

	assert_ok(sample_write_at(first.fd, 1, 0, 16 * MIB));
	close_direct(first);
	struct writer writer = open_direct(rig, "block");
	struct handle *second = rig_opened(rig, "second", O_WRONLY | O_CREAT);
	int fd = -1, id;
	enum route route;

	grow_before_attach = writer.fd;
	assert_ok(engine_route(second, &(struct passthrough){grow_and_attach, detach, &fd, true},
	                       &route, &id));
	close_direct(writer);
	assert_that(!rig_has(rig, "block"));
	close_direct((struct writer){second, fd});
}
