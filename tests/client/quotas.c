/* max-size, as the library and the mount show it. */
#include "tests/client/helpers.h"

#include <sys/statvfs.h>

Test(quotas, a_batch_larger_than_the_bound_evicts_within_it)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--set", "kv class=cache max-size=8M"));
	struct tierfs *client = connect_to(mount->path);

	put_samples(client, "kv/small", 1000, 16 * KIB, 1);
	put_samples(client, "kv/large", 24, MIB + 1, 1);
	assert_that(test_mount_stat(mount, in_mount(mount, "kv"), "size") <= 8 * MIB);
	assert_that(test_mount_stat(mount, in_mount(mount, "kv"), "size") > 4 * MIB);
	assert_equal(test_mount_counter(mount, "quota_refusals"), 0);
	assert_nothing_held(mount);
	test_mount_stop(mount);
}

Test(quotas, a_run_of_puts_fills_a_small_bound_in_order)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--set", "own class=local max-size=1536K", "--set",
	                                      "kv class=cache max-size=256K"));
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *items = sample_items("own/", 32, 64 * KIB, 1);

	put_samples(client, "kv/", 200, 64 * KIB, 1);
	assert_equal(test_mount_counter(mount, "quota_refusals"), 0);
	assert_ok(tierfs_put(client, items, 32));
	assert_statuses(items + 24, 8, -EDQUOT);
	get_samples(client, "own/", 24, 64 * KIB, 1);
	assert_nothing_held(mount);
	test_mount_stop(mount);
}

Test(quotas, what_does_not_fit_gets_edquot_on_every_path)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--direct-writes", "--set",
	                                      "own class=local max-size=4M", "--set",
	                                      "kv class=cache max-size=4M"));
	struct tierfs *client = connect_to(mount->path);
	struct statvfs numbers;

	put_samples(client, "own/", 3, MIB, 1);
	assert_sys(statvfs(in_mount(mount, "own"), &numbers));
	assert_equal(numbers.f_blocks * numbers.f_frsize, 4 * MIB);
	assert_equal(numbers.f_bavail * numbers.f_frsize, MIB);
	assert_equal(run_item(client, TIERFS_PUT, sample_items("own/more", 1, 2 * MIB, 1)),
	             -EDQUOT);
	assert_equal(run_item(client, TIERFS_PUT, sample_items("kv/", 1, 5 * MIB, 1)), -EDQUOT);
	assert_error(sample_write(in_mount(mount, "kv/large"), 1, 5 * MIB), EDQUOT);
	assert_text(folder_names(in_mount(mount, "kv")), "");
	assert_text(folder_names(in_mount(mount, "own")), "0 1 2");
	assert_error(sample_write(in_mount(mount, "own/more"), 1, 2 * MIB), EDQUOT);
	get_samples(client, "own/", 3, MIB, 1);
	test_mount_stop(mount);
}
