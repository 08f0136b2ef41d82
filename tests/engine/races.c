/*
 * Everything at once on a few shared files: loans, passthrough, truncation, renames and eviction.
 * Every write puts the same byte at a given offset, so a read must give that byte or a zero.
 */
#include "tests/engine/rig.h"

#include <stdatomic.h>
#include <stdlib.h>

#define THREADS 8
#define FILES 4
#define MAX_FILE_SIZE (5 * MIB)
#define MAX_IO_SIZE MIB

static const unsigned char *expected;
static uint64_t first_seed;
static atomic_uint next_thread;
static int64_t ends_at;

static int attach(void *context, int fd, int *id)
{
	(void)context;
	*id = fd;
	return 0;
}

static void detach(void *context, int id)
{
	(void)context, (void)id;
}

static int check_bytes(const unsigned char *data, uint64_t offset, size_t length)
{
	/* Checking only some of the bytes keeps this quick under a sanitizer. */
	for (size_t i = 0; i < length; i += 509)
		if (data[i] && data[i] != expected[offset + i])
			return -EILSEQ;
	return 0;
}

static int read_some(struct handle *file, uint64_t offset, size_t length, bool by_loan)
{
	unsigned char *data = malloc(length);
	size_t got = 0;
	int fd, err = data ? 0 : -ENOMEM;

	if (!err && by_loan && !engine_lend(file, 0, &fd)) {
		ssize_t count = pread(fd, data, length, (off_t)offset);

		got = count < 0 ? 0 : (size_t)count;
		err = close(fd) || count < 0 ? -EIO : 0;
	} else if (!err) {
		err = rig_read(file, offset, data, length, &got);
	}
	if (!err)
		err = check_bytes(data, offset, got);
	free(data);
	return err;
}

static int use(struct rig *rig, struct handle *file, bool writable, uint64_t *random)
{
	uint64_t offset = random_below(random, MAX_FILE_SIZE - MAX_IO_SIZE);
	size_t length = 1 + random_below(random, MAX_IO_SIZE);
	struct stat values = {.st_size = (off_t)offset};
	struct attributes attributes;
	struct handle_facts facts;

	engine_handle_facts(file, &facts);
	switch (random_below(random, writable ? 10 : 2)) {
	case 0:
		return read_some(file, offset, length, false);
	case 1:
		return read_some(file, offset, length, true);
	case 2:
		return engine_setattr(rig->engine, &as_root, facts.ino, &values, CHANGE_SIZE,
		                      &attributes);
	case 3:
		return engine_fallocate(file, &as_root, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
		                        offset, length);
	case 4:
		return engine_fsync(rig->engine, &as_root, facts.ino);
	default:
		return engine_write(file, &as_root, offset, expected + offset, length);
	}
}

static int open_and_use(struct rig *rig, const char *path, uint64_t *random)
{
	static const struct passthrough passthrough = {attach, detach, NULL, false};
	static const int modes[] = {O_RDONLY, O_RDONLY, O_RDONLY, O_RDWR | O_CREAT,
	                            O_RDWR | O_CREAT | O_TRUNC};
	int flags = modes[random_below(random, COUNT_OF(modes))], id;
	struct handle *file;
	enum route route;
	int err = rig_open(rig, path, flags, &file);

	if (err)
		return err;
	err = engine_route(file, &passthrough, &route, &id);
	for (uint64_t left = random_below(random, 6); !err && left; left--)
		err = use(rig, file, flags != O_RDONLY, random);
	int closed = rig_close(file);

	return err ? err : closed;
}

static int evict(struct rig *rig, const char *path)
{
	struct stat status;
	int err = rig_stat(rig, path, &status);

	return err ? err
	           : engine_evict(rig->engine, within(20 * MILLISECOND), status.st_ino, TIER_DISK,
	                          &(struct report){0});
}

static int step(struct rig *rig, uint64_t *random)
{
	static const char *const paths[2][FILES] = {{"a", "b", "c", "d"},
	                                            {"kv/a", "kv/b", "kv/c", "kv/d"}};
	const char *const *folder = paths[random_below(random, 2)];
	const char *path = folder[random_below(random, FILES)];

	switch (random_below(random, 24)) {
	case 0:
		return rig_unlink(rig, path);
	case 1:
		return rig_rename(rig, path, folder[random_below(random, FILES)], 0);
	case 2:
		/* Evicting a file that is in use fails, which is expected here. */
		return evict(rig, path) == -EUCLEAN ? -EUCLEAN : 0;
	case 3:
		return engine_check_invariants(rig->engine, &(struct problem){0});
	default:
		return open_and_use(rig, path, random);
	}
}

static int race(struct rig *rig)
{
	uint64_t random = first_seed + next_thread++;

	while (clock_now() < ends_at) {
		int err = step(rig, &random);

		if (err && err != -ENOENT && err != -ESTALE && err != -EEXIST)
			return err;
	}
	return 0;
}

EngineTest(races, on_shared_files_give_no_error_and_no_wrong_byte)
{
	struct rig *rig = start_engine(.memory = 16 * MIB, .sets = WORDS("kv class=cache"));
	struct background *threads[THREADS];

	expected = sample_bytes(1, MAX_FILE_SIZE);
	first_seed = test_seed();
	ends_at = clock_now() + (soaking() ? 15 * SECOND : SECOND);
	for (size_t i = 0; i < THREADS; i++)
		threads[i] = background_start(race, rig);
	for (size_t i = 0; i < THREADS; i++)
		assert_ok(background_result(threads[i]));
}
