/* Taking up a healthy folder that was set aside, as tierfs 0.1.0 did under SQLite 3.46 and later.
 */
#include "tests/mount/helpers.h"

#define SET_ASIDE "damaged-1700000000000"

/* Leaves the files of a first run set aside, and a second run that has started empty. */
static struct test_mount *mount_after_setting_aside(void)
{
	struct test_mount *mount =
	        mount_bucket(.options = WORDS("--set", "own class=local", "--drain-timeout", "0s"));

	write_many(mount, "sent", 2, MIB);
	test_mount_sync(mount);
	proxy_inject(mount->config.proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	write_many(mount, "unsent", 2, 3 * MIB);
	write_many(mount, "own/f", 2, MIB);
	test_mount_stop(mount);
	proxy_heal(mount->config.proxy);
	succeeds(run_command(&(struct command){
	        .words = WORDS("sh", "-ec", "mkdir " SET_ASIDE "; mv catalog.db* data " SET_ASIDE),
	        .folder = mount->disk_dir}));
	test_mount_await_listing(test_mount_start(mount));
	assert_contains(test_mount_log(mount), SET_ASIDE " holds files that were set aside");
	assert_that(!path_exists(in_mount(mount, "own/f0")));
	return mount;
}

static void assert_all_is_back(struct test_mount *mount)
{
	verify_many(mount, "sent", 2, MIB);
	verify_many(mount, "unsent", 2, 3 * MIB);
	verify_many(mount, "own/f", 2, MIB);
	test_mount_sync(mount);
	assert_that(test_bucket_has_sample(mount->config.bucket, "unsent1", 1, 3 * MIB));
}

/* The manual's own commands. */
static void move_back(const struct test_mount *mount)
{
	const char *section = strstr(read_text("docs/reliability.md"), "## Taking up a folder");

	assert_that(section);
	const char *script = strstr(section, "```sh\n") + strlen("```sh\n");

	succeeds(run_command(&(struct command){
	        .words = WORDS("sh", "-ec",
	                       strf("%.*s", (int)(strstr(script, "```") - script), script)),
	        .folder = mount->disk_dir}));
}

Test(set_aside, folder_can_be_moved_back)
{
	struct test_mount *mount = mount_after_setting_aside();

	write_many(mount, "since", 1, MIB);
	test_mount_sync(mount);
	test_mount_stop(mount);
	move_back(mount);
	assert_all_is_back(test_mount_await_listing(test_mount_start(mount)));
	verify_many(mount, "since", 1, MIB);
	test_mount_stop(mount);
}

/* Its catalog still names the memory tier that the running daemon now has. */
Test(set_aside, folder_can_be_mounted_beside_the_new_one)
{
	struct test_mount *mount = mount_after_setting_aside();
	struct test_mount_config config = mount->config;

	write_many(mount, "own/since", 8, KIB);
	config.disk_dir = strf("%s/" SET_ASIDE, mount->disk_dir);
	struct test_mount *old = test_mount_start(test_mount_create(&config));

	assert_all_is_back(old);
	test_mount_stop(old);
	test_mount_kill(mount);
	verify_many(test_mount_start(mount), "own/since", 8, KIB);
	test_mount_stop(mount);
}

Test(set_aside, folder_does_not_take_the_memory_tier_of_a_daemon_that_was_killed)
{
	require_root();
	struct test_mount *mount = mount_after_setting_aside();

	write_many(mount, "own/since", 8, KIB);
	test_mount_kill(mount);
	move_back(mount);
	assert_contains(test_mount_refused(mount), "another catalog");
	assert_that(folder_bytes(mount->memory_dir) >= 8 * KIB);
}
