/* kill -9 at random moments under concurrent load. Whatever had returned must be there after. */
#include "tests/mount/helpers.h"

#include <stdatomic.h>

#define WRITERS 4
#define NAMES 5

/* A file is the sample of that seed and size, or absent if the seed is 0. */
struct version {
	uint64_t seed, size;
};

struct ledger {
	const char *key, *path, *temporary;
	struct version done, begun; /* equal unless a call was cut short */
	bool in_place;              /* so that it may be left anywhere between the two */
};

struct writer {
	struct ledger files[NAMES];
	uint64_t random;
	pthread_t thread;
	int error; /* one that came before the kill */
};

static atomic_bool killed;

static int replace(const struct ledger *file)
{
	int err = sample_write(file->temporary, file->begun.seed, file->begun.size);

	return err || rename(file->temporary, file->path) == 0 ? err : -errno;
}

static int extend(const struct ledger *file)
{
	int fd = open(file->path, O_WRONLY | O_CLOEXEC);

	if (fd < 0)
		return -errno;
	int err = sample_write_at(fd, file->done.seed, file->done.size,
	                          file->begun.size - file->done.size);

	return close(fd) && !err ? -errno : err;
}

static int change(struct writer *writer, struct ledger *file)
{
	uint64_t kind = file->done.seed ? random_below(&writer->random, 8) : 0;
	uint64_t size = 1 + random_below(&writer->random, kind % 2 ? 3 * MIB : 100 * KIB);

	file->in_place = kind == 5 || kind == 6;
	if (kind == 7)
		return sample_verify(file->path, file->done.seed, file->done.size);
	if (kind == 4) {
		file->begun = (struct version){0};
		return unlink(file->path) ? -errno : 0;
	}
	if (kind == 6) {
		file->begun.size += size;
		return extend(file);
	}
	file->begun = (struct version){random_next(&writer->random) | 1, size};
	return kind == 5 ? sample_write(file->path, file->begun.seed, size) : replace(file);
}

static void *write_until_killed(void *context)
{
	struct writer *writer = context;

	for (;;) {
		struct ledger *file = &writer->files[random_below(&writer->random, NAMES)];
		int err = change(writer, file);

		if (err) {
			writer->error = killed && err != -EILSEQ ? 0 : err;
			return NULL;
		}
		file->done = file->begun;
	}
}

static bool holds(const char *path, struct version version)
{
	return sample_verify(path, version.seed, version.size) == (version.seed ? 0 : -ENOENT);
}

static void settle(struct ledger *file)
{
	bool cut_short = memcmp(&file->done, &file->begun, sizeof(file->done)) != 0;

	if (holds(file->path, file->done)) {
		file->begun = file->done;
		return;
	}
	assert_that(cut_short, "%s was closed with %zu bytes: %s", file->key,
	            (size_t)file->done.size,
	            strerror(-sample_verify(file->path, file->done.seed, file->done.size)));
	if (file->in_place) {
		file->begun.size = stat_of(file->path).st_size;
		assert_that(file->begun.seed != file->done.seed ||
		                    file->begun.size >= file->done.size,
		            "appending to %s made it shorter", file->key);
	}
	assert_that(holds(file->path, file->begun), "%s is neither the old nor the new", file->key);
	file->done = file->begun;
}

static bool bucket_agrees(struct test_bucket *bucket, const struct writer *writers)
{
	for (size_t i = 0; i < WRITERS * NAMES; i++) {
		const struct ledger *file = &writers[i / NAMES].files[i % NAMES];

		if (file->done.seed ? !test_bucket_has_sample(bucket, file->key, file->done.seed,
		                                              file->done.size)
		                    : test_bucket_has(bucket, file->key))
			return false;
	}
	return true;
}

static void kill_under_load(struct test_mount *mount, struct writer *writers, int64_t after)
{
	killed = false;
	for (size_t i = 0; i < WRITERS; i++)
		assert_ok(
		        -pthread_create(&writers[i].thread, NULL, write_until_killed, &writers[i]));
	let_pass(after);
	killed = true;
	test_mount_kill(mount);
	for (size_t i = 0; i < WRITERS; i++)
		assert_ok(-pthread_join(writers[i].thread, NULL));
	for (size_t i = 0; i < WRITERS; i++)
		assert_ok(writers[i].error);
	wait_until(proxy_in_flight(mount->config.proxy) == 0);
}

Test(kills, lose_nothing_that_was_closed)
{
	struct test_mount *mount = mount_bucket(.memory = "16M", .disk_size = "64M");
	struct writer *writers = test_alloc(WRITERS * sizeof(*writers));
	uint64_t random = test_seed();
	unsigned rounds = soaking() ? 1000 : 8, idle = 0;

	for (size_t i = 0; i < WRITERS * NAMES; i++) {
		writers[i / NAMES].random = random_next(&random);
		writers[i / NAMES].files[i % NAMES] =
		        (struct ledger){.key = strf("f%zu", i),
		                        .path = in_mount(mount, "f%zu", i),
		                        .temporary = in_mount(mount, "f%zu.tmp", i)};
	}
	for (unsigned round = 0; round < rounds;) {
		watchdog_set(4 * WAIT_MAX);
		/* Some rounds last until uploads and checkpoints are under way. */
		kill_under_load(mount, writers,
		                (int64_t)random_below(&random, round % 8 == 7 ? 2500 : 250) *
		                        MILLISECOND);
		if (bucket_agrees(mount->config.bucket, writers))
			assert_that(++idle < rounds, "too many rounds had nothing pending");
		else
			round++;
		test_mount_start(mount);
		for (size_t i = 0; i < WRITERS * NAMES; i++)
			settle(&writers[i / NAMES].files[i % NAMES]);
	}
	test_mount_sync(mount);
	assert_that(bucket_agrees(mount->config.bucket, writers));
	tierctl("check", mount->path);
	test_mount_stop(mount);
}
