/* A file that is replaced while others open it: they get one version or the other, never ESTALE. */
#include "client/tierfs.h"
#include "tests/mount/helpers.h"

#include <stdatomic.h>

#define READERS 4
#define SIZE (40 * KIB)

struct race {
	struct test_mount *mount;
	struct tierfs *client;
	const char *path, *temporary;
	atomic_bool over;
	atomic_uint newest; /* the seed of the last version whose replacement has returned */
	bool may_be_absent;
};

struct reader {
	struct race *race;
	pthread_t thread;
	int error;
};

static int read_once(const struct race *race)
{
	unsigned seed = race->newest;
	struct stat status;
	int err = -EILSEQ,
	    fd = stat(race->path, &status) ? -1 : open(race->path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return errno == ENOENT && race->may_be_absent ? 0 : -errno;
	/* Any version from the one before the open to the one being written now is right. */
	for (; err == -EILSEQ && seed <= race->newest + 1; seed++)
		err = sample_verify_at(fd, seed, 0, SIZE);
	close(fd);
	return err;
}

static void *read_until_over(void *context)
{
	struct reader *reader = context;

	while (!reader->error && !reader->race->over)
		reader->error = read_once(reader->race);
	return NULL;
}

static void run_race(struct race *race, void (*replace)(struct race *race, unsigned seed))
{
	struct reader readers[READERS] = {0};

	race->path = in_mount(race->mount, "latest");
	race->temporary = in_mount(race->mount, "new");
	assert_ok(sample_write(race->path, 0, SIZE));
	for (size_t i = 0; i < READERS; i++) {
		readers[i].race = race;
		assert_ok(-pthread_create(&readers[i].thread, NULL, read_until_over, &readers[i]));
	}
	for (int64_t end = clock_now() + (soaking() ? 30 : 2) * SECOND; clock_now() < end;) {
		replace(race, race->newest + 1);
		race->newest++;
	}
	race->over = true;
	for (size_t i = 0; i < READERS; i++)
		assert_ok(-pthread_join(readers[i].thread, NULL));
	for (size_t i = 0; i < READERS; i++)
		assert_ok(readers[i].error);
}

static void replace_by_rename(struct race *race, unsigned seed)
{
	assert_ok(sample_write(race->temporary, seed, SIZE));
	if (race->may_be_absent)
		assert_sys(unlink(race->path));
	assert_sys(rename(race->temporary, race->path));
}

static void race_with_renames(bool may_be_absent)
{
	struct race race = {.mount = mount_tierfs(.options = WORDS("--class", "cache")),
	                    .may_be_absent = may_be_absent};

	run_race(&race, replace_by_rename);
	assert_sys(unlink(race.path));
	wait_until(test_mount_counter(race.mount, "memory_used_bytes") == 0);
	test_mount_stop(race.mount);
}

Test(replacing, by_rename)
{
	race_with_renames(false);
}

Test(replacing, by_unlink_and_rename)
{
	race_with_renames(true);
}

static void replace_by_put(struct race *race, unsigned seed)
{
	static char bytes[SIZE];
	struct tierfs_item item = {.key = "latest", .data = bytes, .length = sizeof(bytes)};

	sample_fill(seed, 0, bytes, sizeof(bytes));
	assert_ok(tierfs_put(race->client, &item, 1));
	assert_ok(item.status);
}

Test(replacing, by_a_put_of_the_library)
{
	struct race race = {.mount = mount_tierfs(.options = WORDS("--class", "cache"))};

	assert_ok(tierfs_connect(race.mount->path, NULL, &race.client));
	run_race(&race, replace_by_put);
	tierfs_disconnect(race.client);
	wait_until(test_mount_counter(race.mount, "memory_used_bytes") < 2 * SIZE);
	test_mount_stop(race.mount);
}

/* The kernel says that it has forgotten a file only after unlink() has returned. */
Test(replacing, gives_the_old_room_to_the_next_writer)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M", .disk_size = "16M");

	for (uint64_t seed = 0; seed < 4; seed++) {
		write_and_fsync(in_mount(mount, "f"), seed, 14 * MIB);
		assert_sys(unlink(in_mount(mount, "f")));
	}
	test_mount_stop(mount);
}
