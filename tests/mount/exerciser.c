/*
 * Two kinds of load. One does to a single file what fsx does, and compares it with a copy. The
 * other puts, gets, renames and appends, with calls that fail or give another result if they are
 * made twice: O_EXCL, RENAME_NOREPLACE, RENAME_EXCHANGE, XATTR_CREATE, mkdir, unlink and O_APPEND.
 * On a mount without passthrough, both also read files until the kernel keeps copies of them.
 */
#include "tests/mount/exerciser.h"

#include <dirent.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/xattr.h>

#define MAX_SIZE (5 * MIB)
#define MAX_LOG (12 * MIB)
#define NAMES 6
#define RUNNERS 4
/* One read makes a file hot, the next fills its copy, and the third finds that. */
#define READS_TO_HEAT 3

/* Ends the step with the line that went wrong. A thread may not use the test's assertions. */
#define EXPECT(condition)                  \
	do {                               \
		if (!(condition))          \
			return #condition; \
	} while (0)

struct block {
	const char *path;
	uint64_t seed, size; /* absent if the seed is 0 */
};

struct runner {
	struct load *load;
	const char *(*step)(struct runner *runner);
	const char *folder, *path, *temporary;
	uint64_t random, size;
	int fd;
	int reader; /* a second descriptor of the file, from when that was hot, or -1 */
	char *copy, *buffer;
	struct block blocks[NAMES];
	pthread_t thread;
	_Atomic uint64_t steps;
	_Atomic(const char *) failure;
};

struct load {
	struct runner runners[RUNNERS];
	atomic_bool stopping;
	bool heats_files;
};

static uint64_t pick(struct runner *runner, uint64_t bound)
{
	return random_below(&runner->random, bound);
}

static size_t pick_length(struct runner *runner, size_t max)
{
	return 1 + pick(runner, min_u64(max, pick(runner, 4) ? 64 * KIB : 3 * MIB));
}

/* The open of a `cache` file that has waited for the disk this long may be a miss, by design. */
static bool may_have_timed_out(int64_t began)
{
	return errno == ENOENT && clock_now() - began > 1800 * MILLISECOND;
}

static int open_patiently(const char *path, int flags)
{
	int64_t began;
	int fd;

	do {
		began = clock_now();
		fd = open(path, flags | O_CLOEXEC);
	} while (fd < 0 && strstr(path, "/cache/") && may_have_timed_out(began));
	return fd;
}

/* One file. */

static const char *resize(struct runner *runner, uint64_t size)
{
	EXPECT(!ftruncate(runner->fd, (off_t)size));
	memset(runner->copy + size, 0, excess(runner->size, size));
	runner->size = size;
	return NULL;
}

static const char *write_range(struct runner *runner, uint64_t offset)
{
	size_t length = pick_length(runner, MAX_SIZE - offset);

	sample_fill(random_next(&runner->random), 0, runner->copy + offset, length);
	EXPECT(pwrite(runner->fd, runner->copy + offset, length, (off_t)offset) == (ssize_t)length);
	runner->size = max_u64(runner->size, offset + length);
	return NULL;
}

static const char *compare_range(struct runner *runner, uint64_t offset, size_t length)
{
	size_t expected = min_u64(length, excess(runner->size, offset));
	int fd = runner->reader < 0 ? runner->fd : runner->reader;

	EXPECT(pread(fd, runner->buffer, length, (off_t)offset) == (ssize_t)expected);
	EXPECT(!memcmp(runner->buffer, runner->copy + offset, expected));
	return NULL;
}

static const char *use_mapping(struct runner *runner, uint64_t offset, bool write)
{
	size_t length = pick_length(runner, runner->size - offset);
	char *mapping = mmap(NULL, runner->size, PROT_READ | PROT_WRITE, MAP_SHARED, runner->fd, 0);

	EXPECT(mapping != MAP_FAILED);
	if (write) {
		sample_fill(random_next(&runner->random), 0, runner->copy + offset, length);
		memcpy(mapping + offset, runner->copy + offset, length);
		EXPECT(!msync(mapping, runner->size, MS_SYNC));
	}
	EXPECT(!memcmp(mapping + offset, runner->copy + offset, length));
	EXPECT(!munmap(mapping, runner->size));
	return NULL;
}

static const char *punch(struct runner *runner, uint64_t offset)
{
	size_t length = pick_length(runner, MAX_SIZE - offset);

	EXPECT(!fallocate(runner->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
	                  (off_t)length));
	memset(runner->copy + offset, 0, length);
	return NULL;
}

static const char *close_reader(struct runner *runner)
{
	EXPECT(runner->reader < 0 || !close(runner->reader));
	runner->reader = -1;
	return NULL;
}

/* Reads the file while it has no writer. The last reader may stay, to meet the next changes. */
static const char *heat(struct runner *runner)
{
	for (int i = 0; i < READS_TO_HEAT; i++) {
		EXPECT(!close_reader(runner));
		EXPECT((runner->reader = open_patiently(runner->path, O_RDONLY)) >= 0);
		const char *failure = compare_range(runner, 0, MAX_SIZE);

		if (failure)
			return failure;
	}
	return pick(runner, 2) ? close_reader(runner) : NULL;
}

static const char *reopen(struct runner *runner)
{
	bool truncating = !pick(runner, 8);

	EXPECT(!close(runner->fd));
	const char *failure = runner->load->heats_files ? heat(runner) : NULL;

	if (failure)
		return failure;
	EXPECT((runner->fd = open_patiently(runner->path, O_RDWR | (truncating ? O_TRUNC : 0))) >=
	       0);
	if (truncating) {
		memset(runner->copy, 0, runner->size);
		runner->size = 0;
	}
	return NULL;
}

static const char *step_one_file(struct runner *runner)
{
	uint64_t kind = pick(runner, 32), offset = pick(runner, MAX_SIZE);
	struct stat file;

	EXPECT(!fstat(runner->fd, &file) && (uint64_t)file.st_size == runner->size);
	if (kind < 10)
		return write_range(runner, kind < 3 ? min_u64(runner->size, MAX_SIZE - 1) : offset);
	if (kind < 20 || (kind < 26 && !runner->size))
		return compare_range(runner, offset, pick_length(runner, MAX_SIZE - offset));
	if (kind < 26)
		return use_mapping(runner, offset % runner->size, kind < 23);
	if (kind < 28)
		return resize(runner, offset);
	if (kind < 29)
		return punch(runner, offset);
	if (kind < 31)
		return reopen(runner);
	EXPECT(!fsync(runner->fd));
	return NULL;
}

/* Many files. */

static const char *put(struct runner *runner, struct block *block)
{
	uint64_t seed = random_next(&runner->random) | 1, size = pick_length(runner, MAX_SIZE);
	int fd = open(runner->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

	EXPECT(fd >= 0);
	EXPECT(!sample_write_at(fd, seed, 0, size));
	EXPECT(!fsetxattr(fd, "user.once", "", 0, XATTR_CREATE));
	EXPECT(!close(fd));
	EXPECT(!renameat2(AT_FDCWD, runner->temporary, AT_FDCWD, block->path,
	                  block->seed ? 0 : RENAME_NOREPLACE));
	*block = (struct block){block->path, seed, size};
	return NULL;
}

static const char *get(const struct block *block)
{
	int fd = open_patiently(block->path, O_RDONLY);

	if (!block->seed) {
		EXPECT(fd < 0 && errno == ENOENT);
		return NULL;
	}
	EXPECT(fd >= 0);
	EXPECT(lseek(fd, 0, SEEK_END) == (off_t)block->size);
	EXPECT(!sample_verify_at(fd, block->seed, 0, block->size));
	EXPECT(!close(fd));
	return NULL;
}

static const char *get_repeatedly(struct runner *runner, const struct block *block)
{
	uint64_t count = runner->load->heats_files ? 1 + pick(runner, READS_TO_HEAT) : 1;
	const char *failure = NULL;

	while (count-- && !failure)
		failure = get(block);
	return failure;
}

static const char *unlink_and_read(struct block *block)
{
	int fd = open_patiently(block->path, O_RDONLY);

	EXPECT(fd >= 0 && !unlink(block->path));
	EXPECT(!sample_verify_at(fd, block->seed, 0, block->size));
	EXPECT(!close(fd));
	block->seed = 0;
	return NULL;
}

static const char *exchange(struct block *a, struct block *b)
{
	struct block first = *a;

	EXPECT(!renameat2(AT_FDCWD, a->path, AT_FDCWD, b->path, RENAME_EXCHANGE));
	*a = (struct block){a->path, b->seed, b->size};
	*b = (struct block){b->path, first.seed, first.size};
	return NULL;
}

static const char *append(struct runner *runner)
{
	size_t length = pick_length(runner, MIB);

	if (runner->size + length > MAX_LOG) {
		EXPECT(!sample_verify_at(runner->fd, 1, 0, runner->size));
		EXPECT(!ftruncate(runner->fd, 0));
		runner->size = 0;
	}
	sample_fill(1, runner->size, runner->buffer, length);
	EXPECT(write(runner->fd, runner->buffer, length) == (ssize_t)length);
	runner->size += length;
	EXPECT(lseek(runner->fd, 0, SEEK_END) == (off_t)runner->size);
	return NULL;
}

/* The folder must hold the log and each block that exists, once, and nothing else. */
static const char *list(const struct runner *runner)
{
	DIR *dir = opendir(runner->folder);
	unsigned seen[NAMES] = {0}, others = 0;

	EXPECT(dir);
	errno = 0;
	for (const struct dirent *entry; (entry = readdir(dir));) {
		size_t index = (size_t)(entry->d_name[0] - '0');

		if (index < NAMES)
			seen[index]++;
		else if (entry->d_name[0] == '.' || !strcmp(entry->d_name, "file"))
			others++;
		else
			return strf("%s is listed", entry->d_name);
	}
	EXPECT(!errno && !closedir(dir));
	EXPECT(others == 3);
	for (size_t i = 0; i < NAMES; i++)
		if (seen[i] != (runner->blocks[i].seed != 0))
			return strf("%zu is listed %u times", i, seen[i]);
	return NULL;
}

static const char *step_many_files(struct runner *runner)
{
	struct block *block = &runner->blocks[pick(runner, NAMES)];
	struct block *other = &runner->blocks[pick(runner, NAMES)];
	uint64_t kind = pick(runner, 16);

	if (kind < 4)
		return put(runner, block);
	if (kind < 7)
		return append(runner);
	if (kind < 9 && block->seed)
		return unlink_and_read(block);
	if (kind < 11 && block->seed && other->seed)
		return exchange(block, other);
	if (kind < 14)
		return get_repeatedly(runner, block);
	if (kind < 15)
		return list(runner);
	EXPECT(!mkdir(runner->temporary, 0755) && !rmdir(runner->temporary));
	return NULL;
}

static void *run_steps(void *argument)
{
	struct runner *runner = argument;

	while (!runner->load->stopping && !runner->failure) {
		const char *failure = runner->step(runner);

		if (failure)
			runner->failure = strf("%s: %s (errno: %s)", runner->folder, failure,
			                       strerror(errno));
		runner->steps++;
	}
	return NULL;
}

struct load *load_start(const struct test_mount *mount, uint64_t seed)
{
	struct load *load = test_alloc(sizeof(*load));

	load->heats_files = !test_mount_counter(mount, "passthrough.on");
	for (size_t i = 0; i < RUNNERS; i++) {
		struct runner *runner = &load->runners[i];
		bool one_file = i % 2;

		runner->load = load;
		runner->reader = -1;
		runner->step = one_file ? step_one_file : step_many_files;
		runner->random = random_next(&seed);
		runner->folder = in_mount(mount, "%s/%zu", i < RUNNERS / 2 ? "keep" : "cache", i);
		runner->path = strf("%s/file", runner->folder);
		runner->temporary = strf("%s/tmp", runner->folder);
		runner->copy = test_alloc(MAX_SIZE);
		runner->buffer = test_alloc(MAX_SIZE);
		for (size_t name = 0; name < NAMES; name++)
			runner->blocks[name].path = strf("%s/%zu", runner->folder, name);
		assert_sys(mkdir(runner->folder, 0755));
		runner->fd = opened(runner->path, O_RDWR | O_CREAT | (one_file ? 0 : O_APPEND));
		assert_ok(-pthread_create(&runner->thread, NULL, run_steps, runner));
	}
	return load;
}

void load_await_progress(struct load *load)
{
	uint64_t before[RUNNERS];

	for (size_t i = 0; i < RUNNERS; i++)
		before[i] = load->runners[i].steps;
	for (size_t i = 0; i < RUNNERS; i++) {
		const struct runner *runner = &load->runners[i];

		wait_until(runner->steps > before[i] || runner->failure);
		assert_that(!runner->failure, "%s", runner->failure);
	}
}

uint64_t load_finish(struct load *load)
{
	uint64_t steps = 0;

	load->stopping = true;
	for (size_t i = 0; i < RUNNERS; i++) {
		struct runner *runner = &load->runners[i];

		assert_ok(-pthread_join(runner->thread, NULL));
		assert_that(!runner->failure, "%s", runner->failure);
		if (runner->step == step_one_file)
			assert_that(!compare_range(runner, 0, MAX_SIZE), "%s", runner->path);
		else
			assert_ok(sample_verify(runner->path, 1, runner->size));
		for (size_t name = 0; name < NAMES; name++)
			assert_that(!get(&runner->blocks[name]), "%s", runner->blocks[name].path);
		assert_that(!close_reader(runner));
		assert_sys(close(runner->fd));
		steps += runner->steps;
	}
	return steps;
}
