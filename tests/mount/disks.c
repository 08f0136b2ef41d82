/* A disk that loses power, fills up or rots, and a disk folder that cannot be used. */
#include "tests/mount/helpers.h"

#include <sqlite3.h>
#include <sys/mount.h>
#include <sys/resource.h>

static struct test_mount *mount_on(struct volume volume, const char *const *options)
{
	return mount_tierfs(.memory = "16M", .disk_dir = strf("%s/disk", volume.path),
	                    .options = options);
}

/* The filesystem stops with its cache and journal unwritten, and the memory tier goes too. */
static void cut_power(struct test_mount *mount, struct volume volume)
{
	volume_shut_down(volume);
	if (process_running(mount->daemon))
		test_mount_kill(mount);
	if (is_mounted(mount->memory_dir))
		assert_sys(umount2(mount->memory_dir, MNT_DETACH));
	volume_unmount(volume);
	volume_mount(volume);
	test_mount_start(mount);
}

Test(power, loss_spares_what_was_fsynced_and_garbles_nothing)
{
	struct volume volume = volume_create(256 * MIB);
	struct test_mount *mount = mount_on(volume, WORDS("--set", "kv class=cache"));

	for (uint64_t round = 1; round <= (soaking() ? 50 : 3); round++) {
		watchdog_set(4 * WAIT_MAX);
		assert_sys(mkdir(in_mount(mount, "d"), 0755));
		write_and_fsync(in_mount(mount, "d/synced"), round, 3 * MIB + round);
		write_and_fsync(in_mount(mount, "replaced"), 1, MIB);
		assert_ok(sample_write(in_mount(mount, "new"), 2, MIB));
		assert_sys(rename(in_mount(mount, "new"), in_mount(mount, "replaced")));
		write_many(mount, "d/f", round % 3 * 4, 3 * MIB);
		write_many(mount, "kv/f", round % 3 * 4, MIB);
		cut_power(mount, volume);
		assert_ok(sample_verify(in_mount(mount, "d/synced"), round, 3 * MIB + round));
		if (sample_verify(in_mount(mount, "replaced"), 1, MIB))
			assert_ok(sample_verify(in_mount(mount, "replaced"), 2, MIB));
		for (unsigned i = 0; i < 8; i++) {
			int err = sample_verify(in_mount(mount, "kv/f%u", i), i, MIB);

			assert_that(!err || err == -ENOENT, "%s", strerror(-err));
			assert_no_garbage(in_mount(mount, "d/f%u", i), i);
		}
		tierctl("check", mount->path);
		succeeds(run_program("rm", "-r", in_mount(mount, "d")));
	}
	test_mount_stop(mount);
}

Test(power, loss_spares_what_has_had_a_few_seconds_or_a_clean_stop)
{
	struct volume volume = volume_create(128 * MIB);
	struct test_mount *mount = mount_on(volume, NULL);

	write_many(mount, "waited", 3, MIB);
	wait_until(test_mount_counter(mount, "unsaved_files") == 0);
	cut_power(mount, volume);
	write_many(mount, "stopped", 3, MIB);
	test_mount_stop(mount);
	cut_power(mount, volume);
	verify_many(mount, "waited", 3, MIB);
	verify_many(mount, "stopped", 3, MIB);
	test_mount_stop(mount);
}

/* Another program takes every block that is left. */
static const char *fill_up(struct volume volume)
{
	const char *path = strf("%s/filler", volume.path);
	int fd = opened(path, O_WRONLY | O_CREAT);
	off_t size = stat_of(path).st_size;

	assert_sys(syncfs(fd));
	for (off_t step = 16 * MIB; step >= 4096; step /= 4)
		while (fallocate(fd, 0, size, step) == 0)
			size += step;
	assert_sys(close(fd));
	return path;
}

Test(full_disk, refuses_keep_writers_and_loses_nothing_they_closed)
{
	struct volume volume = volume_create(96 * MIB);
	struct test_mount *mount = mount_on(volume, NULL);
	unsigned count = 0;
	int err;

	write_many(mount, "before", 4, MIB);
	const char *filler = fill_up(volume);

	while (!(err = sample_write(in_mount(mount, "f%u", count), count, MIB)))
		assert_that(++count < 40);
	assert_error(err, ENOSPC);
	verify_many(mount, "before", 4, MIB);
	verify_many(mount, "f", count, MIB);
	test_mount_kill(mount);
	verify_many(test_mount_start(mount), "f", count, MIB);
	assert_sys(unlink(filler));
	wait_until(sample_write(in_mount(mount, "after"), 1, 20 * MIB) == 0);
	test_mount_stop(mount);
	verify_many(test_mount_start(mount), "before", 4, MIB);
	verify_many(mount, "f", count, MIB);
	test_mount_stop(mount);
}

Test(full_disk, does_not_stop_cache_writers)
{
	struct volume volume = volume_create(96 * MIB);
	struct test_mount *mount = mount_on(volume, WORDS("--class", "cache"));

	write_many(mount, "before", 24, MIB);
	fill_up(volume);
	write_many(mount, "f", 60, MIB);
	for (unsigned i = 0; i < 60; i++) {
		int err = sample_verify(in_mount(mount, "f%u", i), i, MIB);

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
	}
	test_mount_stop(mount);
}

Test(full_disk, does_not_stop_a_start_reading_or_deleting)
{
	struct volume volume = volume_create(96 * MIB);
	struct test_mount *mount = mount_on(volume, NULL);

	write_many(mount, "f", 4, 8 * MIB);
	test_mount_stop(mount);
	fill_up(volume);
	verify_many(test_mount_start(mount), "f", 4, 8 * MIB);
	fill_up(volume);
	for (unsigned i = 1; i < 4; i++)
		assert_sys(unlink(in_mount(mount, "f%u", i)));
	wait_until(sample_write(in_mount(mount, "after"), 1, MIB) == 0);
	test_mount_stop(mount);
	assert_text(folder_names(test_mount_start(mount)->path), "after f0");
	test_mount_stop(mount);
}

Test(rot, is_healed_or_reported_and_never_served)
{
	struct test_mount *mount =
	        mount_bucket(.options = WORDS("--set", "kv class=cache upload=never", "--set",
	                                      "s class=local"));

	write_many(mount, "f", 2, MIB);
	write_many(mount, "kv/f", 1, MIB);
	write_many(mount, "s/only", 1, MIB);
	test_mount_stop(mount);
	for (const char **copy = folder_files(strf("%s/data", mount->disk_dir)); *copy; copy++)
		damage_file(*copy, 1000);
	verify_many(test_mount_start(mount), "f", 1, MIB);
	assert_error(sample_verify(in_mount(mount, "kv/f0"), 0, MIB), ENOENT);
	assert_error(sample_verify(in_mount(mount, "s/only0"), 0, MIB), EIO);
	struct outcome check = run_tierctl("check", mount->path);

	assert_contains(strf("%s%s", fails(check), check.out), "f1");
	check = run_tierctl("check", "--repair", mount->path);
	assert_contains(strf("%s%s", fails(check), check.out), "s/only0");
	assert_sys(unlink(in_mount(mount, "s/only0")));
	tierctl("check", mount->path);
	verify_many(mount, "f", 2, MIB);
	assert_equal(test_mount_counter(mount, "healed_files"), 2);
	test_mount_stop(mount);
}

/* Names, sizes and times of everything in a folder. */
static const char *inventory(const char *folder)
{
	return succeeds(run_program("find", folder, "-type", "f", "-printf", "%p %s %T@\\n"));
}

Test(catalog, of_an_unknown_format_is_refused_and_left_alone)
{
	struct test_mount *mount = mount_tierfs(0);
	sqlite3 *catalog;

	write_many(mount, "f", 2, MIB);
	test_mount_stop(mount);
	assert_ok(sqlite3_open(strf("%s/catalog.db", mount->disk_dir), &catalog));
	assert_ok(sqlite3_exec(catalog, "PRAGMA user_version = 999", NULL, NULL, NULL));
	assert_ok(sqlite3_close(catalog));
	const char *before = inventory(mount->disk_dir);

	assert_contains(test_mount_refused(mount), "999");
	assert_text(inventory(mount->disk_dir), before);
	assert_that(!is_mounted(mount->memory_dir));
}

static void damage_catalog(uint64_t offset)
{
	struct test_mount *mount = mount_bucket(.options = WORDS("--set", "s class=local"));
	const char *catalog = strf("%s/catalog.db", mount->disk_dir);
	bool catalog_kept = false, data_kept = false;

	write_many(mount, "f", 2, MIB);
	assert_ok(sample_write(in_mount(mount, "s/only"), 7, MIB));
	test_mount_stop(mount);
	int fd = opened(catalog, O_WRONLY);

	assert_ok(sample_write_at(fd, 9, offset, 8192));
	assert_sys(close(fd));
	verify_many(test_mount_start(mount), "f", 2, MIB);
	assert_contains(test_mount_log(mount), "damaged");
	test_mount_stop(mount);
	for (const char **file = folder_files(mount->disk_dir); *file; file++) {
		fd = opened(*file, O_RDONLY);
		catalog_kept |= sample_verify_at(fd, 9, offset, 8192) == 0;
		data_kept |= sample_verify_at(fd, 7, 0, MIB) == 0;
		assert_sys(close(fd));
	}
	assert_that(catalog_kept && data_kept);
}

Test(catalog, with_a_damaged_header_is_set_aside)
{
	damage_catalog(0);
}

Test(catalog, with_damaged_tables_is_set_aside)
{
	damage_catalog(4096);
}

Test(catalog, serves_one_daemon_only)
{
	struct test_mount *first = mount_tierfs(0);
	struct test_mount *second =
	        test_mount_create(&(struct test_mount_config){.disk_dir = first->disk_dir});

	write_many(first, "f", 2, MIB);
	assert_contains(test_mount_refused(second), "in use");
	verify_many(first, "f", 2, MIB);
	test_mount_stop(first);
}

Test(privacy, another_user_is_kept_out_of_every_tier)
{
	require_root();
	const char *disk_dir = scratch_folder("made-beforehand");
	struct test_mount *mount = mount_tierfs(.disk_dir = disk_dir);
	const char *secret = in_mount(mount, "secret");
	struct command command = {.user = NOBODY};

	write_text(secret, "the secret");
	write_text(in_mount(mount, "public"), "for all");
	assert_sys(chmod(secret, 0600));
	test_mount_sync(mount);
	command.words = WORDS("cat", in_mount(mount, "public"));
	assert_text(succeeds(run_command(&command)), "for all");
	command.words = WORDS("cat", secret);
	assert_contains(fails(run_command(&command)), "Permission denied");
	command.words = WORDS("rm", "-f", secret);
	fails(run_command(&command));
	command.words = WORDS(built_program("tierctl"), "evict", "--to", "disk", secret);
	fails(run_command(&command));
	assert_contains(succeeds(run_program("grep", "-rl", "secret", disk_dir)), "/data/");
	command.words = WORDS("grep", "-rls", "secret", disk_dir, mount->memory_dir);
	assert_text(run_command(&command).out, "");
	command.words = WORDS("find", disk_dir, mount->memory_dir, "-writable");
	assert_text(run_command(&command).out, "");
	test_mount_stop(mount);
}

Test(user, files_survive_a_kill_without_root_too)
{
	become_ordinary_user();
	struct test_mount *mount = mount_tierfs(.memory = "16M");

	write_many(mount, "f", 6, 3 * MIB);
	assert_equal(stat_of(mount->memory_dir).st_mode & 077, 0);
	test_mount_kill(mount);
	verify_many(test_mount_start(mount), "f", 6, 3 * MIB);
	test_mount_stop(mount);
	assert_that(!path_exists(mount->memory_dir));
}

Test(catalog, that_refuses_a_rename_leaves_no_stale_name_in_the_kernel)
{
	struct test_mount *mount = mount_tierfs(0);
	struct rlimit before;

	assert_ok(sample_write(in_mount(mount, "old"), 1, 100));
	test_mount_sync(mount);
	assert_sys(prlimit(test_mount_server(mount), RLIMIT_FSIZE, NULL, &before));
	assert_sys(prlimit(test_mount_server(mount), RLIMIT_FSIZE,
	                   &(struct rlimit){4096, before.rlim_max}, NULL));
	assert_errno(rename(in_mount(mount, "old"), in_mount(mount, "new")), EIO);
	assert_sys(prlimit(test_mount_server(mount), RLIMIT_FSIZE, &before, NULL));
	wait_until(!path_exists(in_mount(mount, "old")));
	assert_ok(sample_verify(in_mount(mount, "new"), 1, 100));
	test_mount_stop(mount);
}
