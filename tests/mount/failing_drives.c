/* Drives on loop devices that are shut down or frozen, and drives that come and go at a restart. */
#include "tests/mount/helpers.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

/* From linux/fs.h, which clashes with sys/mount.h on older systems. */
#define FIFREEZE _IOWR('X', 119, int)
#define FITHAW _IOWR('X', 120, int)

#define BLOCKS 24

static int frozen = -1;

/* A test that fails must not leave a filesystem frozen, since nothing could end what it holds. */
static void thaw(void)
{
	if (frozen >= 0 && !ioctl(frozen, FITHAW, 0))
		close(frozen);
	frozen = -1;
}

/* The watchdog cannot kill a process in a frozen filesystem, so this thaws it if a test hangs. */
static int thaw_before_the_watchdog(void *context)
{
	(void)context;
	sleep(75);
	thaw();
	return 0;
}

static json_t *drives_of(const struct test_mount *mount)
{
	return json_find(json_parsed(tierctl("status", "--json", mount->path)), "disks");
}

static bool has_failed(const struct test_mount *mount, size_t drive)
{
	json_t *state = json_object_get(json_array_get(drives_of(mount), drive), "state");

	return !strcmp(json_string_value(state), "failed");
}

/* Writes more than memory holds, and reads each block back at once. */
static void assert_cache_works(const struct test_mount *mount, const char *prefix)
{
	unsigned hits = 0;

	for (unsigned i = 0; i < BLOCKS; i++) {
		const char *path = in_mount(mount, "kv/%s%u", prefix, i);

		assert_ok(sample_write(path, i, MIB));
		int own = sample_verify(path, i, MIB);
		int old = sample_verify(in_mount(mount, "kv/old%u", i), i, MIB);

		assert_that((!own || own == -ENOENT) && (!old || old == -ENOENT), "%d, %d", own,
		            old);
		hits += !own;
	}
	assert_that(hits > BLOCKS / 2);
}

static struct test_mount *mount_and_fill(const char *disk_dir, const char *extra)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "16M", .disk_dir = disk_dir,
	                     .options =
	                             extra ? WORDS("--set", "kv class=cache", "--extra-disk", extra)
	                                   : WORDS("--set", "kv class=cache"));

	write_many(mount, "f", 8, MIB);
	write_many(mount, "kv/old", BLOCKS, MIB);
	test_mount_sync(mount);
	return mount;
}

Test(failing_drives, one_that_dies_can_be_mounted_again_under_the_running_daemon)
{
	struct volume volume = volume_create(256 * MIB);
	struct test_mount *mount = mount_and_fill(NULL, strf("%s/tierfs", volume.path));

	tierctl("evict", "--to", "disk", mount->path);
	volume_sync(volume);
	volume_shut_down(volume);
	assert_cache_works(mount, "new");
	wait_until(has_failed(mount, 1));
	write_and_fsync(in_mount(mount, "meanwhile"), 1, 8 * MIB);
	assert_contains(tierctl("status", mount->path), "FAILED");
	assert_contains(run_tierctl("doctor", mount->path).out, "failed   extra_disk");
	assert_contains(run_tierctl("check", mount->path).out, "failed drive");
	volume_unmount(volume);
	assert_that(has_failed(mount, 1));
	assert_text(folder_names(volume.path), "");
	volume_mount(volume);
	wait_until(!has_failed(mount, 1));
	verify_many(mount, "f", 8, MIB);
	verify_many(mount, "kv/old", BLOCKS, MIB);
	assert_equal(test_mount_counter(mount, "server_restarts"), 0);
	test_mount_stop(mount);
}

/* The steps are those of docs/drives.md. */
Test(failing_drives, the_catalogs_dies_and_is_mounted_again_under_the_memory_tier)
{
	struct volume volume = volume_create(256 * MIB);
	struct test_mount *mount = mount_and_fill(strf("%s/tierfs", volume.path), NULL);
	const char *aside = scratch_folder("tier");

	volume_sync(volume);
	volume_shut_down(volume);
	assert_ok(sample_write(in_mount(mount, "kv/old0"), 0, MIB));
	assert_ok(sample_write(in_mount(mount, "kv/old1"), 1, MIB));
	assert_cache_works(mount, "new");
	assert_sys(unlink(in_mount(mount, "kv/new%u", BLOCKS - 1)));
	assert_error(sample_write(in_mount(mount, "refused"), 1, MIB), EIO);
	assert_that(has_failed(mount, 0) && test_mount_counter(mount, "catalog_offline"));
	assert_contains(fails(run_tierctl("restart", mount->path)), "mend it first");
	process_signal(mount->daemon, SIGTERM);
	assert_equal(process_wait(mount->daemon).status, 1);

	succeeds(run_program("mount", "--bind", mount->memory_dir, aside));
	assert_sys(umount(mount->memory_dir));
	volume_unmount(volume);
	volume_mount(volume);
	succeeds(run_program("mount", "--bind", aside, mount->memory_dir));
	assert_sys(umount(aside));
	verify_many(test_mount_start(mount), "f", 8, MIB);
	assert_that(!path_exists(in_mount(mount, "kv/old1")));
	assert_ok(sample_verify(in_mount(mount, "kv/old2"), 2, MIB));
	test_mount_stop(mount);
}

Test(failing_drives, all_frozen_leave_the_cache_and_the_status_working, .fini = thaw)
{
	struct volume volume = volume_create(256 * MIB);
	struct test_mount *mount =
	        mount_and_fill(strf("%s/main", volume.path), strf("%s/extra", volume.path));

	frozen = opened(volume.path, O_RDONLY | O_DIRECTORY);
	process_fork(thaw_before_the_watchdog, NULL, 0);
	assert_sys(ioctl(frozen, FIFREEZE, 0));
	assert_cache_works(mount, "new");
	wait_until(has_failed(mount, 0) && has_failed(mount, 1));
	assert_contains(folder_names(in_mount(mount, "kv")), strf("new%u", BLOCKS - 1));
	assert_contains(fails(run_tierctl("restart", mount->path)), "does not answer");
	thaw();
	wait_until(!has_failed(mount, 0) && !has_failed(mount, 1));
	write_and_fsync(in_mount(mount, "later"), 1, MIB);
	verify_many(mount, "f", 8, MIB);
	assert_equal(test_mount_counter(mount, "server_restarts"), 0);
	test_mount_stop(mount);
}

Test(extra_disks, on_one_filesystem_share_its_free_space)
{
	struct volume volume = volume_create(128 * MIB);
	struct statvfs space;

	assert_sys(statvfs(volume.path, &space));
	struct test_mount *mount =
	        mount_tierfs(.disk_dir = strf("%s/main", volume.path),
	                     .options = WORDS("--extra-disk", strf("%s/a:100%%", volume.path),
	                                      "--extra-disk", strf("%s/b:1T", volume.path)));
	uint64_t limit = test_mount_counter(mount, "disk_limit_bytes");

	assert_that(limit < space.f_bavail * space.f_frsize && limit > 64 * MIB);
	test_mount_stop(mount);
}

Test(extra_disks, come_and_go_at_a_restart_under_an_open_file)
{
	const char *first = scratch_path("first"), *second = scratch_path("se\"co:nd\n");
	struct test_mount *mount = mount_and_fill(NULL, strf("%s:128M", first));
	int fd = opened(in_mount(mount, "open"), O_RDWR | O_CREAT);

	assert_ok(sample_write_at(fd, 1, 0, 20 * MIB));
	tierctl("restart", mount->path, "--extra-disk", strf("%s:128M", second));
	tierctl("restart", mount->path, "--extra-disk", strf("%s:0", first));
	wait_until(json_array_size(drives_of(mount)) == 2 && !folder_names(first)[0]);
	assert_text(json_string_value(json_find(json_array_get(drives_of(mount), 1), "dir")),
	            second);
	assert_contains(tierctl("status", mount->path), "nd\\x0a");
	tierctl("restart", mount->path);
	assert_ok(sample_verify_at(fd, 1, 0, 20 * MIB));
	assert_sys(close(fd));
	verify_many(mount, "f", 8, MIB);
	verify_many(mount, "kv/old", BLOCKS, MIB);
	assert_text(folder_names(first), "");
	test_mount_stop(mount);
}

Test(extra_disks, of_another_mount_are_refused_and_the_old_settings_serve_on)
{
	const char *extra = scratch_path("extra");
	struct test_mount *owner = mount_tierfs(.options = WORDS("--extra-disk", extra));
	struct test_mount *other = mount_tierfs(0);

	write_many(owner, "f", 4, MIB);
	assert_contains(fails(run_tierctl("restart", other->path, "--extra-disk", extra)),
	                "in use");
	test_mount_stop(owner);
	assert_contains(fails(run_tierctl("restart", other->path, "--extra-disk", extra)),
	                "another disk folder");
	assert_equal(json_array_size(drives_of(other)), 1);
	verify_many(test_mount_start(owner), "f", 4, MIB);
}
