/* Views and reservations. */
#include "tests/client/helpers.h"

#include <sys/mman.h>

static struct tierfs_item *reserve_samples(struct tierfs *client, size_t count, size_t size)
{
	struct tierfs_item *items = blank_items("r", count, 0);

	for (size_t i = 0; i < count; i++)
		items[i].length = size;
	assert_ok(tierfs_reserve(client, items, count));
	assert_statuses(items, count, 0);
	for (size_t i = 0; i < count; i++)
		sample_fill(1 + i, 0, items[i].data, size);
	return items;
}

static void commit_samples(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	assert_ok(tierfs_commit(client, items, count));
	assert_statuses(items, count, 0);
	get_samples(client, "r", count, items[0].length, 1);
}

Test(views, outlast_eviction_replacement_and_the_daemon)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *views = blank_items("f", 4, 0);

	put_samples(client, "f", 3, MIB + 5, 1);
	assert_ok(tierfs_view(client, views, 4));
	assert_that(views[3].status == TIERFS_MISS && !views[3].data);
	assert_that(test_mount_counter(mount, "memory_lent_bytes") >= 3 * MIB);
	assert_errno(mprotect(views[0].data, MIB, PROT_READ | PROT_WRITE), EACCES);

	put_samples(client, "f", 1, MIB, 77);
	assert_ok(run_one(client, TIERFS_REMOVE, .key = "f1"));
	put_samples(client, "flood", 10, 4 * MIB, 1);
	assert_samples(views, 3, MIB + 5, 1);

	tierfs_disconnect(client);
	test_mount_stop(mount);
	assert_samples(views, 3, MIB + 5, 1);
	tierfs_release(NULL, views, 4);
}

Test(views, are_copies_when_memory_cannot_lend)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M");
	struct tierfs *client = connect_to(mount->path);
	const size_t sizes[] = {0, 300 * KIB, 9 * MIB}, counts[] = {1, 100, 2};

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct tierfs_item *views = blank_items("f", counts[i], 0);

		put_samples(client, "f", counts[i], sizes[i], i);
		assert_ok(tierfs_view(client, views, counts[i]));
		assert_samples(views, counts[i], sizes[i], i);
		assert_that(views[0].data && views[0].length == sizes[i]);
		tierfs_release(client, views, counts[i]);
	}
	assert_nothing_held(mount);
}

Test(views, leave_room_for_a_read_across_pages)
{
	struct tierfs *client = connect_to(mount_tierfs(.memory = "8M")->path);
	struct tierfs_item *views = blank_items("f", 5, 0), *range = blank_items("large", 1, MIB);

	put_samples(client, "large", 1, 6 * MIB, 1);
	/* Together the sizes are just under the half that may be lent, and the pages just over. */
	put_samples(client, "f", 5, 4 * MIB / 5, 1);
	assert_ok(run_one(client, TIERFS_EVICT, .key = "large0"));
	assert_ok(tierfs_view(client, views, 5));

	range->offset = 2 * MIB - 1;
	assert_ok(run_item(client, TIERFS_READ, range));
	assert_that(sample_matches(1, range->offset, range->data, MIB));
	tierfs_release(client, views, 5);
}

Test(reservations, appear_only_when_committed)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = reserve_samples(client, 3, 3 * MIB);

	assert_text(folder_names(mount->path), "");
	commit_samples(client, items, 2);
	memset(items[0].data, 0xff, 3 * MIB);
	assert_ok(tierfs_commit(client, items, 1));
	assert_equal(items[0].status, -EINVAL);
	tierfs_release(client, items, 3);

	assert_text(folder_names(mount->path), "r0 r1");
	assert_ok(sample_verify(in_mount(mount, "r0"), 1, 3 * MIB));
	assert_nothing_held(mount);
}

Test(reservations, may_be_empty_huge_or_many)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "16M", .options = WORDS("--class", "cache"));
	struct tierfs *client = connect_to(mount->path);
	const size_t sizes[] = {0, 17 * MIB, 100}, counts[] = {1, 1, 1100};

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct tierfs_item *items = reserve_samples(client, counts[i], sizes[i]);

		commit_samples(client, items, counts[i]);
		tierfs_release(client, items, counts[i]);
	}
	assert_nothing_held(mount);
}

Test(reservations, survive_a_restart)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = reserve_samples(client, 2, MIB);

	test_mount_kill(mount);
	assert_error(tierfs_commit(client, items, 2), ENOTCONN);
	test_mount_start(mount);
	commit_samples(client, items, 2);
	tierfs_release(client, items, 2);
}

Test(reservations, that_timed_out_are_never_committed_as_zeros)
{
	struct test_mount *mount = mount_tierfs();
	/* The timeout also covers the connection and the reservation, which must not hit it. */
	struct tierfs_options options = {.size = sizeof(options), .timeout_ms = 4000};
	struct tierfs *client;

	assert_ok(tierfs_connect(mount->path, &options, &client));

	struct tierfs_item *item = reserve_samples(client, 1, MIB);

	test_mount_freeze(mount);
	assert_error(tierfs_commit(client, item, 1), ETIMEDOUT);
	test_mount_thaw(mount);
	assert_ok(tierfs_commit(client, item, 1));
	assert_equal(item->status, -EINVAL);
	tierfs_release(client, item, 1);
	assert_nothing_held(mount);
	assert_text(folder_names(mount->path), "");
}

struct scribbler {
	struct tierfs_item *item;
	int go[2];
};

static int scribble_when_told(void *context)
{
	struct scribbler *scribbler = context;
	char byte;

	if (read(scribbler->go[0], &byte, 1) != 1)
		return 1;
	memset(scribbler->item->data, 0xff, scribbler->item->length);
	return 0;
}

Test(reservations, are_out_of_a_forked_childs_reach_once_committed)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct scribbler scribbler = {.item = reserve_samples(client, 1, 3 * MIB)};

	assert_sys(pipe(scribbler.go));

	struct process *child = process_fork(scribble_when_told, &scribbler, 0);

	commit_samples(client, scribbler.item, 1);
	assert_sys(write(scribbler.go[1], "", 1));
	succeeds(process_wait(child));
	get_samples(client, "r", 1, 3 * MIB, 1);
	tierfs_release(client, scribbler.item, 1);
	assert_nothing_held(mount);
}
