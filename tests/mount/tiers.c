/* Data through all three tiers, and the classes and settings that steer it. */
#include "tests/mount/helpers.h"

#include <sys/mman.h>
#include <sys/statvfs.h>

Test(tiers, cp_and_dd_of_more_than_memory_and_a_remount)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M");
	const char *source = scratch_path("source");

	assert_ok(sample_write(source, 1, 25 * MIB + 13));
	succeeds(run_program("cp", "-p", source, in_mount(mount, "a")));
	succeeds(run_program("dd", strf("if=%s", source), strf("of=%s", in_mount(mount, "b")),
	                     "bs=4M", "oflag=direct"));
	assert_that(folder_bytes(mount->memory_dir) <= 9 * MIB);
	test_mount_stop(mount);
	test_mount_start(mount);
	assert_ok(sample_verify(in_mount(mount, "a"), 1, 25 * MIB + 13));
	assert_ok(sample_verify(in_mount(mount, "b"), 1, 25 * MIB + 13));
	assert_equal(stat_of(in_mount(mount, "a")).st_mtim.tv_nsec,
	             stat_of(source).st_mtim.tv_nsec);
	test_mount_stop(mount);
}

Test(tiers, more_than_memory_and_disk_comes_back_on_any_node)
{
	struct test_mount *mount = mount_bucket(.memory = "8M", .disk_size = "16M");

	for (int batch = 0; batch < 5; batch++) {
		write_many(mount, strf("b%d-", batch), 8, MIB + 1);
		assert_that(folder_bytes(strf("%s/data", mount->disk_dir)) <= 17 * MIB);
	}
	test_mount_sync(mount);
	assert_that(test_bucket_has_sample(mount->config.bucket, "b3-5", 5, MIB + 1));
	struct test_mount *cold = mount_bucket(.bucket = mount->config.bucket);

	for (int batch = 0; batch < 5; batch++) {
		verify_many(mount, strf("b%d-", batch), 8, MIB + 1);
		verify_many(cold, strf("b%d-", batch), 8, MIB + 1);
	}
	test_mount_stop(mount);
	test_mount_stop(cold);
}

Test(tiers, a_large_file_goes_up_in_parts_and_comes_down_by_ranges)
{
	struct test_mount *mount =
	        mount_bucket(.memory = "16M", .options = WORDS("--multipart-threshold", "16M"));
	const char *path = in_mount(mount, "weights");
	struct proxy *proxy = mount->config.proxy;

	assert_ok(sample_write(path, 1, 70 * MIB + 1));
	test_mount_sync(mount);
	tierctl("evict", "--to", "remote", path);
	assert_that(proxy_count(proxy, "PUT", "partNumber") > 1);
	int fd = opened(path, O_RDONLY);

	assert_ok(sample_verify_at(fd, 1, 40 * MIB, 4096));
	assert_sys(close(fd));
	assert_that(proxy_reply_bytes(proxy, "GET", KEY("weights")) <= 20 * MIB);
	assert_ok(sample_verify(path, 1, 70 * MIB + 1));
	test_mount_stop(mount);
}

Test(tiers, a_mapping_outlives_close_and_eviction)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");

	write_many(mount, "mapped", 1, 4 * MIB);
	wait_until(test_mount_counter(mount, "open_files") == 0);
	int fd = opened(in_mount(mount, "mapped0"), O_RDONLY);
	void *view = mmap(NULL, 4 * MIB, PROT_READ, MAP_SHARED, fd, 0);

	assert_that(view != MAP_FAILED);
	assert_sys(close(fd));
	assert_equal(test_mount_counter(mount, "passthrough_opens"),
	             test_mount_counter(mount, "passthrough.on"));
	write_many(mount, "flood", 12, 3 * MIB);
	assert_that(sample_matches(0, 0, view, 4 * MIB));
	assert_sys(munmap(view, 4 * MIB));
	wait_until(test_mount_counter(mount, "memory_lent_bytes") == 0);
	test_mount_stop(mount);
}

Test(tiers, many_open_readers_leave_room_for_a_writer)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M");
	int readers[12];

	write_many(mount, "f", COUNT_OF(readers), 2 * MIB);
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		readers[i] = opened(in_mount(mount, "f%zu", i), O_RDONLY);
	write_many(mount, "more", 3, 5 * MIB);
	for (size_t i = 0; i < COUNT_OF(readers); i++) {
		assert_ok(sample_verify_at(readers[i], i, 0, 2 * MIB));
		assert_sys(close(readers[i]));
	}
	test_mount_stop(mount);
}

Test(tiers, a_writer_beside_a_passthrough_reader_can_outgrow_memory)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M");
	const char *path = in_mount(mount, "log");

	assert_ok(sample_write(path, 1, MIB));
	wait_until(test_mount_counter(mount, "open_files") == 0);
	int reader = opened(path, O_RDONLY), writer = opened(path, O_WRONLY);
	int err = sample_write_at(writer, 1, MIB, 19 * MIB);

	/* The reader's file must stay whole in memory, so a refusal is in order. A hang is not. */
	assert_that(!err || err == -ENOSPC, "%s", strerror(-err));
	assert_ok(sample_verify_at(reader, 1, 0, stat_of(path).st_size));
	assert_sys(close(reader) || close(writer) ? -1 : 0);
	test_mount_stop(mount);
}

Test(tiers, a_close_in_a_child_is_not_the_last)
{
	struct test_mount *mount = mount_bucket(0);
	int fd = opened(in_mount(mount, "f"), O_WRONLY | O_CREAT);

	assert_equal(write(fd, "A", 1), 1);
	succeeds(run_program("true"));
	assert_sys(close(dup(fd)));
	write_text(in_mount(mount, "later"), "x");
	wait_until(test_bucket_has(mount->config.bucket, "later"));
	assert_text(test_bucket_files(mount->config.bucket), "later");
	assert_equal(write(fd, "B", 1), 1);
	assert_sys(close(fd));
	test_mount_sync(mount);
	assert_text(test_bucket_get(mount->config.bucket, "f", NULL), "AB");
	test_mount_stop(mount);
}

Test(tiers, sync_covers_a_file_whose_release_is_still_on_its_way)
{
	const char *folder = scratch_folder("remote");
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--remote", strf("file://%s", folder)));

	for (uint64_t i = 0; i < 20; i++) {
		assert_ok(sample_write(in_mount(mount, "f"), i, 1000));
		test_mount_sync(mount);
		assert_ok(sample_verify(strf("%s/f", folder), i, 1000));
	}
	test_mount_stop(mount);
}

Test(classes, cache_never_fills_and_mv_crosses_classes)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "8M", .disk_size = "24M",
	                     .options = WORDS("--class", "cache", "--set", "ckpt class=keep"));
	struct statvfs space;

	write_many(mount, "saved", 1, MIB);
	assert_errno(rename(in_mount(mount, "saved0"), in_mount(mount, "ckpt/saved0")), EXDEV);
	succeeds(run_program("mv", in_mount(mount, "saved0"), in_mount(mount, "ckpt")));
	write_many(mount, "f", 80, MIB);
	verify_many(mount, "ckpt/saved", 1, MIB);
	/* A copy counts as droppable once the catalog has it. */
	wait_until(statvfs(mount->path, &space) == 0 && space.f_bavail > space.f_blocks / 2);

	/* The kernel still has entries for the files that were dropped. */
	for (unsigned i = 0; i < 80; i++) {
		int err = sample_verify(in_mount(mount, "f%u", i), i, MIB);

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
	}
	write_many(mount, "f", 80, MIB);
	assert_that(test_mount_counter(mount, "dropped_files") >= 100);
	test_mount_stop(mount);
}

Test(classes, ttl_reuse_and_remote_fsync)
{
	struct test_mount *mount =
	        mount_bucket(.options = WORDS("--set", "brief class=cache ttl=1s upload=never",
	                                      "--set", "kv class=cache upload=reused", "--set",
	                                      "ckpt fsync=remote"));

	write_many(mount, "brief/f", 2, 100);
	write_many(mount, "kv/f", 2, 100);
	write_and_fsync(in_mount(mount, "ckpt/shard"), 1, MIB);
	assert_text(test_bucket_files(mount->config.bucket), "ckpt/shard");
	verify_many(mount, "kv/f", 1, 100);
	test_mount_sync(mount);
	assert_text(test_bucket_files(mount->config.bucket), "ckpt/shard kv/f0");
	wait_until(!folder_names(in_mount(mount, "brief"))[0]);
	wait_until(!path_exists(in_mount(mount, "brief/f0")));
	test_mount_stop(mount);
}

/* A download that takes 2 s, as on a busy machine, is rightly a miss until it has ended. */
static void verify_block(const char *path, uint64_t seed, uint64_t size)
{
	int err;

	wait_until((err = sample_verify(path, seed, size)) != -ENOENT);
	assert_ok(err);
}

Test(classes, a_serial_reader_finds_its_blocks_prefetched)
{
	struct test_mount *mount = mount_bucket(.options = WORDS("--class", "cache"));
	const unsigned count = 100;

	/* Written here, so the kernel has entries for them, which must not hide the stats. */
	write_many(mount, "b", count, 32 * KIB);
	write_many(mount, "unwanted", 10, 32 * KIB);
	test_mount_sync(mount);
	tierctl("evict", "--to", "remote", mount->path);
	proxy_inject(mount->config.proxy, .kind = FAULT_DELAY, .delay = 30 * MILLISECOND);
	for (unsigned i = 0; i < count; i++)
		assert_that(path_exists(in_mount(mount, "b%u", i)));
	for (unsigned i = 0; i < count; i++)
		verify_block(in_mount(mount, "b%u", i), i, 32 * KIB);
	assert_that(test_mount_counter(mount, "prefetch_used_bytes") >= count * 24 * KIB);
	test_mount_stop(mount);
}

Test(classes, a_pinned_model_stays_in_memory_across_a_crash)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	const char *model = in_mount(mount, "model");

	assert_sys(mkdir(model, 0755));
	write_many(mount, "model/shard", 3, 3 * MIB);
	tierctl("warm", "--pin", model);
	test_mount_sync(mount);
	test_mount_lose_memory(mount);
	test_mount_start(mount);
	wait_until(test_mount_stat(mount, model, "memory_bytes") == 9 * MIB);
	write_many(mount, "flood", 20, MIB);
	assert_equal(test_mount_stat(mount, model, "memory_bytes"), 9 * MIB);
	fails(run_tierctl("warm", "--pin", mount->path));
	verify_many(mount, "model/shard", 3, 3 * MIB);
	test_mount_stop(mount);
}

Test(classes, gc_takes_files_from_the_bucket_and_from_the_mount)
{
	struct test_mount *mount = mount_bucket(.options = WORDS("--set", "kv class=cache"));

	write_many(mount, "kv/f", 3, 100);
	write_many(mount, "kept", 1, 100);
	test_mount_sync(mount);
	tierctl("evict", "--to", "remote", mount->path);
	fails(run_tierctl("gc", mount->path, "--max-size", "0"));
	tierctl("gc", in_mount(mount, "kv"), "--max-size", "0");
	assert_text(test_bucket_files(mount->config.bucket), "kept0");
	assert_text(folder_names(in_mount(mount, "kv")), "");
	test_mount_stop(mount);
}
