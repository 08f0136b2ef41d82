/* Exists, get, put and remove. */
#include "tests/client/helpers.h"

#include <fcntl.h>
#include <sys/stat.h>

/* These sizes lie on both sides of each threshold at which the bytes take another path. */
static const size_t sizes[] = {0,   1,       16 * KIB,   16 * KIB + 1, 128 * KIB, 128 * KIB + 1,
                               MIB, MIB + 1, 5 * MIB + 7};

Test(batches, share_their_files_with_the_mount)
{
	struct test_mount *mount = mount_tierfs(.memory = "64M");
	struct tierfs *client = connect_to(mount->path);

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		put_samples(client, "deep/er/f", 2, sizes[i], i);
		assert_ok(sample_verify(in_mount(mount, "deep/er/f1"), i + 1, sizes[i]));
		assert_equal(get_samples(client, "deep/er/f", 2, sizes[i], i)->tier,
		             TIERFS_TIER_MEMORY);
		assert_ok(sample_write(in_mount(mount, "g0"), 50 + i, sizes[i]));
		get_samples(client, "g", 1, sizes[i], 50 + i);
	}
	assert_ok(run_one(client, TIERFS_REMOVE, .key = "g0"));
	assert_that(!path_exists(in_mount(mount, "g0")));
	assert_nothing_held(mount);
	test_mount_stop(mount);
}

Test(batches, take_ten_thousand_keys)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "128M", .options = WORDS("--class", "cache"));
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = blank_items("k", 10000, 0);
	size_t leading;

	put_samples(client, "k", 10000, 100, 1);
	get_samples(client, "k", 10000, 100, 1);
	assert_ok(run_one(client, TIERFS_REMOVE, .key = "k7000"));
	assert_ok(tierfs_exists(client, items, 10000, &leading));
	assert_equal(leading, 7000);
	assert_equal(items[7000].status, TIERFS_MISS);
	assert_statuses(items + 7001, 2999, 0);
	assert_equal(items[9999].size, 100);
	assert_text(tierfs_error(), "");

	assert_ok(tierfs_remove(client, items, 10000));
	assert_text(folder_names(mount->path), "");
}

Test(batches, give_each_item_its_own_result)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	char room[10];
	const struct {
		const char *key;
		int status;
	} cases[] = {
	        {"absent", TIERFS_MISS},
	        {"absent/below", TIERFS_MISS},
	        {"large0", -EMSGSIZE},
	        {"d/small0", 0},
	        {"./d//small0", 0},
	        {"d", -EISDIR},
	        {"", -EISDIR},
	        {"link", -ELOOP},
	        {"large0/below", -ENOTDIR},
	        {"/large0", -EINVAL},
	        {"d/../large0", -EINVAL},
	        {NULL, -EINVAL},
	        {strf("%0256d", 0), -ENAMETOOLONG},
	        {strf("%05000d", 0), -ENAMETOOLONG},
	};
	struct tierfs_item items[COUNT_OF(cases)];

	put_samples(client, "large", 1, 11, 1);
	put_samples(client, "d/small", 1, 3, 2);
	assert_sys(symlink("large0", in_mount(mount, "link")));
	for (size_t i = 0; i < COUNT_OF(cases); i++)
		items[i] = (struct tierfs_item){.key = cases[i].key, .data = room, .length = 10};
	assert_ok(tierfs_get(client, items, COUNT_OF(items)));
	for (size_t i = 0; i < COUNT_OF(cases); i++)
		assert_that(items[i].status == cases[i].status, "case %zu: %d", i, items[i].status);
	assert_equal(items[2].size, 11);
	assert_contains(tierfs_error(), "large0: the file is larger than the buffers");

	assert_error(run_one(client, TIERFS_PUT, .key = "d"), EISDIR);
	assert_error(run_one(client, TIERFS_PUT, .key = "new/"), EISDIR);
	assert_error(run_one(client, TIERFS_PUT, .key = "new/../x"), EINVAL);
	assert_error(run_one(client, TIERFS_PUT, .key = "x", .length = 1), EFAULT);
	assert_error(run_one(client, TIERFS_REMOVE, .key = "d"), EISDIR);
	assert_text(folder_names(mount->path), "d large0 link");
	assert_ok(tierfs_get(client, NULL, 0));
	assert_error(tierfs_run(client, (enum tierfs_op)99, items, 1, 0), EINVAL);
}

Test(batches, refuse_what_could_never_fit)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M", .disk_size = "32M");
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_limits limits;
	char byte;

	assert_ok(tierfs_get_limits(client, &limits, sizeof(limits)));
	assert_equal(limits.memory_size, 16 * MIB);
	assert_equal(limits.max_value_size, 32 * MIB);
	assert_error(
	        run_one(client, TIERFS_PUT, .key = "d/f", .data = &byte, .length = 32 * MIB + 1),
	        EFBIG);
	assert_contains(tierfs_error(), "--disk-size");
	assert_error(run_one(client, TIERFS_ALLOCATE, .key = "f", .length = SIZE_MAX), EFBIG);
	assert_text(folder_names(mount->path), "");
}

Test(batches, keep_the_old_file_when_space_runs_out)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M", .disk_size = "16M");
	struct tierfs *client = connect_to(mount->path);

	put_samples(client, "f", 1, 10 * MIB, 1);
	assert_error(run_item(client, TIERFS_PUT, sample_items("f", 1, 12 * MIB, 2)), ENOSPC);
	get_samples(client, "f", 1, 10 * MIB, 1);
	assert_nothing_held(mount);
}

Test(batches, move_more_than_memory_holds)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M");
	struct tierfs *client = connect_to(mount->path);

	put_samples(client, "huge", 2, 11 * MIB + 1, 1);
	put_samples(client, "many", 300, 70 * KIB, 9);
	assert_equal(get_samples(client, "huge", 2, 11 * MIB + 1, 1)->tier, TIERFS_TIER_DISK);
	get_samples(client, "many", 300, 70 * KIB, 9);
	assert_nothing_held(mount);
}

Test(batches, let_the_last_put_of_a_key_win)
{
	struct tierfs *client = connect_to(mount_tierfs()->path);
	struct tierfs_item items[] = {*sample_items("k", 1, MIB, 1), *sample_items("k", 1, 9, 2),
	                              *sample_items("k", 1, MIB, 3)};

	assert_ok(tierfs_put(client, items, 2));
	get_samples(client, "k", 1, 9, 2);
	assert_ok(tierfs_put(client, items, 3));
	get_samples(client, "k", 1, MIB, 3);
}

/* The daemon fills consecutive files of this size with two threads. */
Test(batches, keep_their_order_and_their_results_in_a_run_of_puts)
{
	const size_t count = 600, size = 64 * KIB;
	struct test_mount *mount =
	        mount_tierfs(.memory = "32M", .options = WORDS("--class", "cache"));
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = sample_items("k", count, size, 1);
	struct tierfs_item *gets = blank_items("k", count, size);

	assert_sys(mkdir(in_mount(mount, "dir"), 0755));
	for (size_t i = 0; i < count; i += 5) {
		items[i].key = i % 2 ? "dir" : "../k";
		items[i + 1].key = items[i + 2].key;
	}
	assert_ok(tierfs_put(client, items, count));
	assert_ok(tierfs_get(client, gets, count));
	for (size_t i = 0; i < count; i += 5) {
		assert_error(items[i].status, i % 2 ? EISDIR : EINVAL);
		assert_statuses(items + i + 1, 4, 0);
		assert_statuses(gets + i, 2, TIERFS_MISS);
		assert_samples(gets + i + 2, 3, size, 1 + i + 2);
	}
	assert_nothing_held(mount);
	test_mount_stop(mount);
}

static struct tierfs_item in_pieces(char *bytes, size_t size, size_t count)
{
	struct iovec *segments = test_alloc(count * sizeof(*segments));

	/* The segments have uneven lengths, and some are empty. */
	for (size_t i = 0, at = 0; i < count; at += segments[i++].iov_len) {
		size_t end = i % 5 == 0 ? at : size * (i + 1) / count;

		segments[i] = (struct iovec){bytes + at, (i + 1 == count ? size : end) - at};
	}
	return (struct tierfs_item){.key = "f", .segments = segments, .segment_count = count};
}

Test(batches, gather_and_scatter)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct tierfs *client = connect_to(mount->path);
	const size_t lengths[] = {999, 5 * MIB + 3, 9 * MIB};

	for (size_t i = 0; i < COUNT_OF(lengths); i++) {
		char *got = test_alloc(lengths[i]);
		struct tierfs_item put = in_pieces(sample_bytes(i, lengths[i]), lengths[i], 3000);
		struct tierfs_item get = in_pieces(got, lengths[i], 1777);

		assert_ok(run_item(client, TIERFS_PUT, &put));
		assert_ok(sample_verify(in_mount(mount, "f"), i, lengths[i]));
		assert_ok(run_item(client, TIERFS_GET, &get));
		assert_that(sample_matches(i, 0, got, lengths[i]));
	}
}

Test(batches, start_from_the_path_that_they_connected_by)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client;

	put_samples(connect_to(mount->path), "a/b/f", 1, 5, 1);
	get_samples(connect_to(in_mount(mount, "a")), "b/f", 1, 5, 1);
	get_samples(connect_to(in_mount(mount, "a/b/f0")), "f", 1, 5, 1);

	assert_that(tierfs_connect(scratch_root(), NULL, &client) < 0);
	assert_contains(tierfs_error(), "is not in a tierfs mount");
	assert_error(tierfs_connect(in_mount(mount, "absent"), NULL, &client), ENOENT);
	assert_error(tierfs_connect(mount->path, &(struct tierfs_options){0}, &client), EINVAL);
}

static int put_and_get_as_the_owner(void *path)
{
	static char out[3 * MIB], in[3 * MIB];
	struct tierfs *client;

	sample_fill(1, 0, out, sizeof(out));
	return tierfs_connect(path, NULL, &client) ||
	       run_one(client, TIERFS_PUT, .key = "d/f", .data = out, .length = sizeof(out)) ||
	       run_one(client, TIERFS_GET, .key = "d/f", .data = in, .length = sizeof(in)) ||
	       !sample_matches(1, 0, in, sizeof(in));
}

Test(batches, need_no_root)
{
	allow_user_mounts();

	struct test_mount *mount = mount_tierfs(.user = NOBODY);

	succeeds(process_wait(process_fork(put_and_get_as_the_owner, (void *)mount->path, NOBODY)));
}

Test(batches, fetch_cold_items_in_parallel)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy);
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = blank_items("block", 24, 100 * KIB);
	struct tierfs_job *job;

	put_samples(client, "block", 24, 100 * KIB, 1);
	assert_ok(run_one(client, TIERFS_SYNC, .key = ""));
	assert_that(test_bucket_has_sample(bucket, "block3", 4, 100 * KIB));
	assert_ok(run_one(client, TIERFS_EVICT, .key = "", .target = TIERFS_TIER_REMOTE));

	int hold = proxy_inject(proxy, .kind = FAULT_HOLD, .methods = "GET", .target = "/block");

	assert_ok(tierfs_submit(client, TIERFS_GET, items, 24, TIERFS_FOREVER, &job));
	wait_until(proxy_hits(proxy, hold) >= 8);
	proxy_remove(proxy, hold);
	assert_ok(tierfs_wait(job, WAIT_MAX_MS));
	assert_samples(items, 24, 100 * KIB, 1);
	for (size_t i = 0; i < 24; i++)
		assert_equal(items[i].tier, TIERFS_TIER_REMOTE);
}

Test(batches, fetch_cold_ranges_of_a_large_file_in_parallel)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy, .memory = "128M");
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = blank_items("", 8, 100 * KIB);
	struct tierfs_job *job;
	int holds[8];

	assert_ok(sample_write(in_mount(mount, "pool"), 1, 72 * MIB));
	assert_ok(run_one(client, TIERFS_EVICT, .key = "", .target = TIERFS_TIER_REMOTE));
	for (size_t i = 0; i < 8; i++) {
		items[i].key = "pool";
		items[i].offset = (8 - i) * 8 * MIB + i;
		holds[i] = proxy_inject(proxy, .kind = FAULT_HOLD, .methods = "GET",
		                        .header = strf("bytes=%zu-", items[i].offset - i));
	}
	assert_ok(tierfs_submit(client, TIERFS_READ, items, 8, TIERFS_FOREVER, &job));
	for (size_t i = 0; i < 8; i++)
		wait_until(proxy_hits(proxy, holds[i]));
	proxy_heal(proxy);
	assert_ok(tierfs_wait(job, WAIT_MAX_MS));
	assert_statuses(items, 8, 0);
	for (size_t i = 0; i < 8; i++)
		assert_that(sample_matches(1, items[i].offset, items[i].data, 100 * KIB));
}

Test(admin, moves_files_between_tiers)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item where = {.key = "d/f1"};

	put_samples(client, "d/f", 3, MIB, 1);
	assert_ok(run_one(client, TIERFS_EVICT, .key = "d"));
	assert_ok(run_item(client, TIERFS_LOCATE, &where));
	assert_equal(where.tier, TIERFS_TIER_DISK);
	assert_ok(run_one(client, TIERFS_WARM, .key = "d/"));
	assert_ok(run_item(client, TIERFS_LOCATE, &where));
	assert_equal(where.tier, TIERFS_TIER_MEMORY);

	assert_ok(run_one(client, TIERFS_PIN, .key = "d/f1"));
	assert_equal(test_mount_counter(mount, "memory_pinned_bytes"), MIB);
	assert_ok(run_one(client, TIERFS_UNPIN, .key = ""));
	assert_equal(test_mount_counter(mount, "memory_pinned_bytes"), 0);

	assert_equal(run_one(client, TIERFS_WARM, .key = "absent"), TIERFS_MISS);
	assert_error(run_one(client, TIERFS_WARM, .key = "d", .target = TIERFS_TIER_REMOTE),
	             EINVAL);
	assert_contains(tierfs_error(), "memory or the disk");
}

Test(admin, sync_names_what_is_not_uploaded)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	struct tierfs *client = connect_to(mount_tierfs(.bucket = bucket, .proxy = proxy)->path);
	struct tierfs_item all = {.key = ""};

	proxy_inject(proxy, .kind = FAULT_HOLD, .methods = "PUT");
	put_samples(client, "stuck", 1, 10, 1);
	/* On a busy machine the daemon's answer can come too late to be heard. */
	wait_until(tierfs_run(client, TIERFS_SYNC, &all, 1, 100) == 0);
	assert_equal(all.status, -ETIMEDOUT);
	assert_contains(tierfs_error(), "stuck0");
}

Test(ranges, are_read_and_written_in_a_presized_file)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct tierfs *client = connect_to(mount->path);
	const size_t count = 12, size = MIB + MIB / 2;
	struct tierfs_item *out = sample_items("", count, size, 1),
	                   *in = blank_items("", count, size);

	for (size_t i = 0; i < count; i++) {
		out[i].key = in[i].key = i == 5 ? "pool/other" : "pool/pages";
		out[i].offset = in[i].offset = (count - i) * 3 * GIB + 4096;
	}
	assert_ok(run_one(client, TIERFS_ALLOCATE, .key = "pool/pages", .length = 64 * GIB));
	assert_ok(run_one(client, TIERFS_ALLOCATE, .key = "pool/other", .length = 64 * GIB));
	assert_ok(tierfs_run(client, TIERFS_WRITE, out, count, WAIT_MAX_MS));
	assert_statuses(out, count, 0);
	assert_ok(run_one(client, TIERFS_FLUSH, .key = "pool/pages"));
	assert_ok(run_one(client, TIERFS_FLUSH, .key = "pool/other"));
	test_mount_lose_memory(mount);
	test_mount_start(mount);

	assert_ok(run_one(client, TIERFS_ALLOCATE, .key = "pool/pages", .length = 1));
	assert_ok(tierfs_run(client, TIERFS_READ, in, count, WAIT_MAX_MS));
	assert_statuses(in, count, 0);
	for (size_t i = 0; i < count; i++)
		assert_that(in[i].size == 64 * GIB && sample_matches(1 + i, 0, in[i].data, size));
	assert_nothing_held(mount);
}

Test(ranges, are_checked_one_by_one)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	const uint64_t offsets[] = {2 * MIB + 1, UINT64_MAX - 5, 4 * MIB, 2 * MIB};
	struct tierfs_item *items = blank_items("", 4, 2 * MIB);

	put_samples(client, "f", 1, 4 * MIB, 1);
	for (size_t i = 0; i < 4; i++) {
		items[i].key = "f0";
		items[i].offset = offsets[i];
	}
	assert_ok(tierfs_run(client, TIERFS_READ, items, 4, WAIT_MAX_MS));
	assert_statuses(items, 3, -ERANGE);
	assert_that(items[3].status == 0 && sample_matches(1, 2 * MIB, items[3].data, 2 * MIB));

	assert_ok(tierfs_run(client, TIERFS_WRITE, items, 4, WAIT_MAX_MS));
	assert_statuses(items, 3, -ERANGE);
	assert_equal(items[3].status, 0);
	assert_ok(sample_verify(in_mount(mount, "f0"), 1, 4 * MIB));

	items[0].key = items[1].key = "absent";
	assert_ok(tierfs_run(client, TIERFS_WRITE, items, 4, WAIT_MAX_MS));
	assert_statuses(items, 2, TIERFS_MISS);
	assert_equal(items[3].status, 0);
}

Test(ranges, show_at_once_in_a_file_that_is_open_in_the_mount)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);

	put_samples(client, "f", 1, MIB, 1);

	int fd = assert_sys(open(in_mount(mount, "f0"), O_RDONLY));

	assert_ok(sample_verify_at(fd, 1, 0, MIB));
	assert_ok(run_item(client, TIERFS_WRITE, sample_items("f", 1, MIB, 2)));
	assert_ok(sample_verify_at(fd, 2, 0, MIB));
	close(fd);
}
