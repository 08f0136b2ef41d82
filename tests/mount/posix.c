/* Runs every check on each kind of mount, since each takes another path to the bytes. */
#include "tests/mount/posix.h"
#include "tests/mount/helpers.h"

static void run_checks(const struct test_mount *mount, const struct posix_check *checks)
{
	for (; checks->name; checks++) {
		const char *folder = in_mount(mount, "%s", checks->name);

		assert_sys(mkdir(folder, 0755));
		assert_sys(chdir(folder));
		checks->run();
	}
	assert_sys(chdir(scratch_root()));
}

static void check_mount(struct test_mount *mount)
{
	umask(022);
	run_checks(mount, posix_data_checks);
	run_checks(mount, posix_name_checks);
	test_mount_sync(mount);
	tierctl("check", mount->path);
	wait_until(test_mount_counter(mount, "open_files") == 0);
	test_mount_stop(mount);
}

/* Older kernels lack passthrough, and then these repeat the checks without it. */
Test(posix, with_the_fast_paths)
{
	check_mount(mount_tierfs(.memory = "32M"));
}

Test(posix, with_direct_writes)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));

	if (test_mount_counter(mount, "passthrough.on")) {
		test_mount_stop(mount);
		mount->config.options = words_kept(WORDS("--class", "cache", "--direct-writes"));
		test_mount_start(mount);
	}
	check_mount(mount);
}

Test(posix, without_passthrough_or_io_uring)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "8M",
	                     .options = WORDS("--passthrough", "off", "--disk-io", "threads"));

	assert_equal(test_mount_counter(mount, "passthrough.on"), 0);
	assert_equal(test_mount_counter(mount, "io_uring.on"), 0);
	check_mount(mount);
}

Test(posix, through_the_page_cache)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M", .options = WORDS("--page-cache"));

	assert_equal(test_mount_counter(mount, "page_cache"), true);
	assert_equal(test_mount_counter(mount, "passthrough.on"), false);
	check_mount(mount);
}

Test(posix, with_a_bucket)
{
	check_mount(mount_bucket(.memory = "16M"));
}

Test(posix, as_an_ordinary_user)
{
	become_ordinary_user();
	check_mount(mount_tierfs(.memory = "16M"));
}
