/* The guard of a bare mountpoint, and what doctor says of it. */
#include "tests/cli/helpers.h"

#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

/*
 * Makes a folder on a filesystem of its own, so that no immutable folder outlasts a failed test.
 * A tmpfs has the immutable flag, and a ramfs has not. It is shared, as systemd makes every mount.
 */
static const char *folder_on(const char *type)
{
	require_root();
	assert_sys(mount("test", scratch_folder(type), type, 0, NULL));
	assert_sys(mount(NULL, scratch_path(type), NULL, MS_SHARED, NULL));
	return scratch_folder(strf("%s/kv", type));
}

static struct test_mount *mount_on(const char *folder)
{
	struct test_mount *mount = test_mount_create(&(struct test_mount_config){.memory = "16M"});

	mount->path = folder;
	return test_mount_start(mount);
}

static bool takes_writes(const char *folder)
{
	return mkdir(strf("%s/new", folder), 0755) == 0 && rmdir(strf("%s/new", folder)) == 0;
}

static const char *diagnosis(const char *folder, uid_t user)
{
	return verdict_on(json_parsed(tierctl_as(user, "doctor", "--json", folder).out),
	                  "mountpoint");
}

static void check_guard_outlasts_a_mount(const char *folder)
{
	assert_sys(chmod(folder, 0751));
	assert_contains(diagnosis(folder, 0), strf("run tierctl guard %s", folder));
	for (int twice = 0; twice < 2; twice++)
		succeeds(run_tierctl("guard", folder));
	assert_that(!takes_writes(folder));
	assert_contains(diagnosis(folder, 0), "ok: guarded");

	struct test_mount *mount = mount_on(folder);
	struct stat root;

	assert_sys(stat(folder, &root));
	assert_equal(root.st_mode & ALLPERMS, 0751);
	succeeds(run_tierctl("guard", folder));
	assert_contains(diagnosis(folder, 0), "ok: guarded");
	assert_that(takes_writes(folder));
	succeeds(run_tierctl("unmount", folder));
	assert_equal(process_wait(mount->daemon).status, 0);
	assert_that(!takes_writes(folder));

	for (int twice = 0; twice < 2; twice++)
		succeeds(run_tierctl("guard", "--remove", folder));
	assert_that(takes_writes(folder));
	assert_sys(rmdir(folder));
}

Test(guard, makes_the_folder_immutable)
{
	check_guard_outlasts_a_mount(folder_on("tmpfs"));
}

Test(guard, covers_a_folder_that_cannot_be_immutable)
{
	check_guard_outlasts_a_mount(folder_on("ramfs"));
}

Test(guard, reaches_under_a_running_or_a_dead_mount)
{
	const char *folder = folder_on("tmpfs");
	struct test_mount *mount = mount_on(folder);

	write_text(in_mount(mount, "file"), "text");
	assert_contains(diagnosis(folder, 0), strf("run tierctl guard %s", folder));
	assert_equal(json_number_at(tierctl_json("guard", folder), "ok"), true);
	assert_contains(diagnosis(folder, 0), "ok: guarded");
	assert_text(read_text(in_mount(mount, "file")), "text");
	assert_contains(one_complaint(run_tierctl("guard", in_mount(mount, "file")), 1),
	                "is not the mountpoint");
	test_mount_stop(mount);
	assert_that(!takes_writes(folder));

	test_mount_kill(test_mount_start(mount));
	succeeds(run_tierctl("guard", "--remove", folder));
	succeeds(run_tierctl("unmount", folder));
	assert_that(takes_writes(folder));
}

Test(guard, says_what_it_cannot_guard)
{
	const char *folder = folder_on("tmpfs");

	assert_contains(one_complaint(tierctl_as(NOBODY, "guard", folder), 1), "needs root");
	write_text(strf("%s/stray", folder), "text");
	assert_contains(one_complaint(run_tierctl("guard", folder), 1), "holds files");
	assert_contains(diagnosis(folder, 0), "warning: the bare folder holds files");
	assert_contains(one_complaint(run_tierctl("guard", strf("%s/stray", folder)), 1),
	                "Not a directory");
	assert_that(takes_writes(folder));
	assert_contains(one_complaint(run_tierctl("guard", mount_on(folder_on("ramfs"))->path), 1),
	                "while no tierfs is mounted");
}

Test(guard, of_an_ordinary_user_is_the_mode)
{
	const char *folder = folder_on("tmpfs");

	assert_sys(chown(folder, NOBODY, NOBODY));
	assert_contains(diagnosis(folder, NOBODY), strf("run chmod a-w %s", folder));
	assert_sys(chmod(folder, 0555));
	assert_contains(diagnosis(folder, NOBODY), "ok: guarded");
}
