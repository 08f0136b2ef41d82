#include "tests/mount/helpers.h"
#include "tests/mount/posix.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/statvfs.h>

static void assert_holds(const char *path, const void *expected, size_t size)
{
	char *actual = malloc(size + 1);
	int fd = opened(path, O_RDONLY);

	assert_that(actual);
	assert_equal(stat_of(path).st_size, size);
	assert_equal(read(fd, actual, size + 1), size);
	assert_that(memcmp(actual, expected, size) == 0, "%s has wrong bytes", path);
	assert_sys(close(fd));
	free(actual);
}

static char *mapped(int fd, size_t size, int protection, int flags)
{
	char *view = mmap(NULL, size, protection, flags, fd, 0);

	assert_that(view != MAP_FAILED, "%s", strerror(errno));
	return view;
}

static void random_writes(void)
{
	const size_t size = 5 * MIB + 3;
	char *expected = sample_bytes(1, size);
	uint64_t random = 1;

	assert_ok(sample_write("f", 1, size));
	int fd = opened("f", O_RDWR);

	for (uint64_t seed = 2; seed < 60; seed++) {
		uint64_t length = 1 + random_below(&random, 300000);
		uint64_t at = random_below(&random, size - length);

		sample_fill(seed, at, expected + at, length);
		assert_ok(sample_write_at(fd, seed, at, length));
		assert_ok(sample_verify_at(fd, seed, at, length));
	}
	assert_sys(close(fd));
	assert_holds("f", expected, size);
}

static void large_calls_are_not_cut_short(void)
{
	const size_t size = 11 * MIB + 1;
	const char *data = sample_bytes(1, size);
	int fd = opened("f", O_WRONLY | O_CREAT);

	assert_equal(write(fd, data, size), size);
	assert_sys(close(fd));
	assert_holds("f", data, size);
	assert_sys(unlink("f"));
}

static void append(void)
{
	write_text("f", "0");
	int first = opened("f", O_WRONLY | O_APPEND), second = opened("f", O_WRONLY | O_APPEND);

	assert_equal(write(first, "1", 1), 1);
	assert_equal(write(second, "22", 2), 2);
	assert_equal(write(first, "3", 1), 1);
	assert_sys(close(first));
	assert_sys(close(second));
	assert_holds("f", "01223", 5);
}

static void truncation(void)
{
	char *expected = memcpy(test_alloc(3 * MIB), sample_bytes(1, 100), 100);

	assert_ok(sample_write("f", 1, 3 * MIB));
	int reader = opened("f", O_RDONLY);

	assert_sys(truncate("f", 100));
	assert_equal(pread(reader, test_alloc(4096), 4096, 0), 100);
	assert_sys(truncate("f", 3 * MIB));
	assert_holds("f", expected, 3 * MIB);
	write_text("f", "new");
	assert_equal(pread(reader, test_alloc(4096), 4096, 0), 3);
	assert_sys(close(reader));
	assert_holds("f", "new", 3);
}

static void sparse_files(void)
{
	int fd = opened("f", O_RDWR | O_CREAT);
	char hole[4096] = "not zero";

	assert_sys(ftruncate(fd, 1024 * GIB));
	assert_ok(sample_write_at(fd, 1, 700 * GIB - 10, 20));
	assert_equal(pread(fd, hole, sizeof(hole), 5 * GIB), sizeof(hole));
	assert_that(memcmp(hole, test_alloc(sizeof(hole)), sizeof(hole)) == 0);
	assert_ok(sample_verify_at(fd, 1, 700 * GIB - 10, 20));
	assert_that(stat_of("f").st_blocks * 512 <= 8 * (off_t)MIB);
	assert_sys(unlink("f"));
	assert_sys(close(fd));
}

static void allocation(void)
{
	int fd = opened("f", O_RDWR | O_CREAT);
	char *expected = sample_bytes(1, 3 * MIB);

	assert_sys(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, MIB));
	assert_equal(stat_of("f").st_size, 0);
	assert_sys(fallocate(fd, 0, 0, 3 * MIB));
	assert_holds("f", test_alloc(3 * MIB), 3 * MIB);
	assert_ok(sample_write_at(fd, 1, 0, 3 * MIB));
	assert_sys(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 7, 2 * MIB));
	assert_sys(fallocate(fd, 0, 0, 3 * MIB));
	assert_sys(close(fd));
	memset(expected + 7, 0, 2 * MIB);
	assert_holds("f", expected, 3 * MIB);
}

static void direct_io_needs_no_alignment(void)
{
	int fd = opened("f", O_RDWR | O_CREAT | O_DIRECT);

	assert_ok(sample_write_at(fd, 1, 0, 13));
	assert_ok(sample_write_at(fd, 1, 13, MIB));
	assert_sys(close(fd));
	fd = opened("f", O_RDONLY | O_DIRECT);
	assert_ok(sample_verify_at(fd, 1, 5, MIB + 8));
	assert_sys(close(fd));
}

static void private_mappings(void)
{
	assert_ok(sample_write("f", 1, 3 * MIB));
	int fd = opened("f", O_RDONLY);
	char *view = mapped(fd, 3 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE);

	assert_sys(close(fd));
	assert_that(sample_matches(1, 0, view, 3 * MIB));
	memset(view, 0, 3 * MIB);
	assert_ok(sample_verify("f", 1, 3 * MIB));
	assert_sys(munmap(view, 3 * MIB));
}

static void write_through_a_mapping(uint64_t seed)
{
	int fd = opened("f", O_RDWR | O_CREAT);

	assert_sys(ftruncate(fd, 3 * MIB));
	char *view = mapped(fd, 3 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED);

	sample_fill(seed, 0, view, MIB);
	assert_sys(msync(view, MIB, MS_SYNC));
	assert_ok(sample_verify_at(fd, seed, 0, MIB));
	assert_sys(close(fd));
	sample_fill(seed, MIB, view + MIB, 2 * MIB);
	assert_sys(munmap(view, 3 * MIB));
}

static void shared_mappings(void)
{
	write_through_a_mapping(1);
	assert_ok(sample_verify("f", 1, 3 * MIB));
	wait_until(run_tierctl("evict", "--to", "disk", "f").status == 0);
	assert_ok(sample_verify("f", 1, 3 * MIB));

	/* Beside a passthrough reader, the daemon does not see these stores happen. */
	int reader = opened("f", O_RDONLY);

	write_through_a_mapping(2);
	assert_ok(sample_verify_at(reader, 2, 0, 3 * MIB));
	assert_sys(close(reader));
	wait_until(run_tierctl("evict", "--to", "disk", "f").status == 0);
	assert_ok(sample_verify("f", 2, 3 * MIB));
}

static void readers_see_a_writer(void)
{
	assert_ok(sample_write("f", 1, MIB));
	int reader = opened("f", O_RDONLY);
	const char *view = mapped(reader, MIB, PROT_READ, MAP_SHARED);

	assert_that(sample_matches(1, 0, view, MIB));
	int writer = opened("f", O_WRONLY), late = opened("f", O_RDONLY);

	assert_ok(sample_write_at(writer, 2, 0, 3 * MIB));
	assert_ok(sample_verify_at(reader, 2, 0, 3 * MIB));
	assert_ok(sample_verify_at(late, 2, 0, 3 * MIB));
	assert_that(sample_matches(2, 0, view, MIB));
	assert_sys(munmap((void *)view, MIB));
	assert_sys(close(reader) || close(writer) || close(late) ? -1 : 0);
}

static void copying_in_the_kernel(void)
{
	assert_ok(sample_write("f", 1, 3 * MIB + 5));
	succeeds(run_program("cp", "f", "copy"));
	assert_ok(sample_verify("copy", 1, 3 * MIB + 5));
	int from = opened("f", O_RDONLY), to = opened("sent", O_WRONLY | O_CREAT);

	while (assert_sys(sendfile(to, from, NULL, MIB)))
		continue;
	assert_sys(close(from) || close(to) ? -1 : 0);
	assert_ok(sample_verify("sent", 1, 3 * MIB + 5));
}

static void programs_can_run(void)
{
	succeeds(run_program("cp", find_program("echo"), "echo"));
	assert_text(succeeds(run_program("./echo", "hello")), "hello\n");
}

static void free_space(void)
{
	struct statvfs space;

	assert_sys(statvfs(".", &space));
	assert_equal(space.f_frsize, 4096);
	assert_equal(space.f_namemax, 255);
	assert_that(space.f_bavail > 0 && space.f_bavail <= space.f_blocks);
}

const struct posix_check posix_data_checks[] = {
        {"random", random_writes},
        {"large", large_calls_are_not_cut_short},
        {"append", append},
        {"truncate", truncation},
        {"sparse", sparse_files},
        {"fallocate", allocation},
        {"direct", direct_io_needs_no_alignment},
        {"private", private_mappings},
        {"shared", shared_mappings},
        {"readers", readers_see_a_writer},
        {"copy", copying_in_the_kernel},
        {"exec", programs_can_run},
        {"statfs", free_space},
        {NULL, NULL},
};
