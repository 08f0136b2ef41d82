/* Several mounts on one bucket. */
#include "tests/mount/helpers.h"

#include <limits.h>
#include <stdatomic.h>

#define NODES 8
#define NAMES 12
/* Well under the time for which the kernel would keep attributes by itself. */
#define INVALIDATED_WITHIN (6 * SECOND)

/* Returns once `b` has taken in a change since its count of them was `known`. */
static void pass_on(const struct test_mount *a, const struct test_mount *b, uint64_t known)
{
	test_mount_sync(a);
	wait_until(test_mount_counter(b, "remote_changes") > known);
}

Test(fleet, a_second_node_sees_each_change_despite_the_kernels_caches)
{
	struct test_mount *a = mount_bucket(0), *b = mount_bucket(.bucket = a->config.bucket);
	const char *here = in_mount(a, "f"), *there = in_mount(b, "f");

	assert_that(!path_exists(there));
	for (uint64_t version = 1; version <= 2; version++) {
		assert_ok(sample_write(here, version, 1000));
		pass_on(a, b, version - 1);
		wait_within(INVALIDATED_WITHIN, sample_verify(there, version, 1000) == 0);
	}
	assert_sys(unlink(here));
	pass_on(a, b, 2);
	wait_within(INVALIDATED_WITHIN, !path_exists(there));
	test_mount_stop(a);
	test_mount_stop(b);
}

Test(fleet, names_links_empty_directories_and_settings_travel)
{
	static const char *const names[] = {"a b", "a+b", "100%", "x&y=z", "q?#",
	                                    "é中", "<t>", "a\nb", "a\\b"};
	struct test_mount *a = mount_bucket(0);
	char target[PATH_MAX] = "";

	if (strcmp(a->config.bucket->server, "moto") == 0)
		test_skip("moto refuses a key with a newline");
	assert_sys(mkdir(in_mount(a, "kv"), 0755));
	tierctl("set", in_mount(a, "kv"), "class=cache", "ttl=7d");
	assert_sys(mkdir(in_mount(a, "empty"), 0755));
	assert_sys(symlink("a b", in_mount(a, "link")));
	for (size_t i = 0; i < COUNT_OF(names); i++)
		write_text(in_mount(a, "%s", names[i]), names[i]);
	test_mount_sync(a);
	struct test_mount *b = mount_tierfs(.bucket = a->config.bucket);

	assert_sys(readlink(in_mount(b, "link"), target, sizeof(target) - 1));
	assert_text(target, "a b");
	test_mount_await_listing(b);
	assert_text(folder_names(b->path), folder_names(a->path));
	for (size_t i = 0; i < COUNT_OF(names); i++)
		assert_text(read_text(in_mount(b, "%s", names[i])), names[i]);
	assert_contains(tierctl("set", in_mount(b, "kv")), "cache");
	tierctl("set", in_mount(b, "empty"), "class=local");
	test_mount_sync(b);
	wait_until(strstr(tierctl("set", in_mount(a, "empty")), "local"));
	test_mount_stop(a);
	test_mount_stop(b);
}

Test(fleet, a_read_only_node_reads_and_changes_nothing)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "model/f", 1, MIB);
	struct test_mount *mount = mount_bucket(.bucket = bucket, .options = WORDS("--read-only"));

	assert_ok(sample_verify(in_mount(mount, "model/f"), 1, MIB));
	assert_errno(unlink(in_mount(mount, "model/f")), EROFS);
	assert_error(sample_write(in_mount(mount, "new"), 1, 1), EROFS);
	test_bucket_put_text(bucket, "model/later", "x");
	tierctl("refresh", in_mount(mount, "model"));
	assert_text(read_text(in_mount(mount, "model/later")), "x");
	test_mount_stop(mount);
	assert_equal(proxy_count(mount->config.proxy, WRITE_METHODS, NULL), 0);
}

Test(fleet, a_cold_directory_is_renamed_without_a_download)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < 3; i++)
		test_bucket_put_sample(bucket, strf("step.tmp/f%u", i), i, MIB);
	struct test_mount *mount = mount_bucket(.bucket = bucket);

	assert_sys(rename(in_mount(mount, "step.tmp"), in_mount(mount, "step")));
	test_mount_sync(mount);
	assert_text(test_bucket_files(bucket), "step/f0 step/f1 step/f2");
	assert_equal(proxy_count(mount->config.proxy, "GET", KEY("step")), 0);
	verify_many(mount, "step/f", 3, MIB);
	test_mount_stop(mount);
}

struct member {
	struct test_mount *mount;
	const char *own; /* a directory that no other node writes to */
	uint64_t random;
	pthread_t thread;
	_Atomic unsigned steps;
};

static atomic_bool finished;

/* A file's size is its seed, so any reader can tell whether it has one whole version. */
static int read_one_version(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	struct stat status;

	if (fd < 0)
		return -errno;
	int err = fstat(fd, &status) ? -errno
	                             : sample_verify_at(fd, status.st_size, 0, status.st_size);

	close(fd);
	return err;
}

/* Any call may fail, since others delete the files and the node may be cut off or dead. */
static int act(struct member *member)
{
	const char *path =
	        in_mount(member->mount, "f%d", (int)random_below(&member->random, NAMES));
	const char *other =
	        in_mount(member->mount, "f%d", (int)random_below(&member->random, NAMES));
	const char *temporary = strf("%s/new", member->own);
	uint64_t kind = random_below(&member->random, 20);
	uint64_t size = 1 + random_below(&member->random, 200 * KIB);

	if (kind < 4)
		return sample_write(temporary, size, size) ? -1 : rename(temporary, path);
	if (kind == 4)
		return unlink(path);
	if (kind == 5)
		return rename(path, other);
	assert_that(read_one_version(path) != -EILSEQ, "%s mixes versions", path);
	return 0;
}

static void *act_until_finished(void *context)
{
	struct member *member = context;

	while (!finished) {
		act(member);
		member->steps++;
		let_pass(30 * MILLISECOND);
	}
	return NULL;
}

static void let_them_work(struct member *members)
{
	unsigned goal = members[0].steps + (soaking() ? 700 : 50);

	wait_within(4 * WAIT_MAX, members[0].steps >= goal);
}

static bool agrees_with_bucket(const struct test_mount *mount)
{
	for (int i = 0; i < NAMES; i++) {
		size_t size;
		const char *object = test_bucket_get(mount->config.bucket, strf("f%d", i), &size);

		assert_that(!object || sample_matches(size, 0, object, size));
		if (object ? sample_verify(in_mount(mount, "f%d", i), size, size) != 0
		           : path_exists(in_mount(mount, "f%d", i)))
			return false;
	}
	return true;
}

Test(fleet, eight_nodes_agree_after_one_is_killed_and_one_cut_off)
{
	struct member *members = test_alloc(NODES * sizeof(*members));
	struct test_bucket *bucket = test_bucket_create();
	uint64_t random = test_seed();

	watchdog_set(10 * WAIT_MAX);
	for (size_t i = 0; i < NODES; i++) {
		members[i].mount = mount_bucket(.bucket = bucket, .memory = "8M",
		                                .options = WORDS("--refresh", "3s"));
		members[i].random = random_next(&random);
		members[i].own = in_mount(members[i].mount, "node%zu", i);
		assert_sys(mkdir(members[i].own, 0755));
	}
	for (size_t i = 0; i < NODES; i++)
		assert_ok(
		        -pthread_create(&members[i].thread, NULL, act_until_finished, &members[i]));
	let_them_work(members);
	proxy_inject(members[1].mount->config.proxy, .kind = FAULT_DROP);
	test_mount_kill(members[2].mount);
	let_them_work(members);
	proxy_heal(members[1].mount->config.proxy);
	let_them_work(members);
	finished = true;
	for (size_t i = 0; i < NODES; i++)
		assert_ok(-pthread_join(members[i].thread, NULL));
	test_mount_start(members[2].mount);
	for (size_t i = 0; i < NODES; i++)
		test_mount_sync(members[i].mount);
	for (size_t i = 0; i < NODES; i++)
		wait_until(agrees_with_bucket(members[i].mount));
	for (size_t i = 0; i < NODES; i++)
		test_mount_stop(members[i].mount);
}
