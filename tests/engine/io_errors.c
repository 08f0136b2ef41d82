/* A call returns success only if what it promises has happened. */
#include "tests/engine/rig.h"
#include "util/text.h"

#include <linux/magic.h>

#define ZFS_MAGIC 0x2fc12fc1
/* Just too large for a slab. */
#define OWN_FILE (513 * KIB)

static int make_directory(struct rig *rig)
{
	return rig_mkdir(rig, "new");
}

static int make_symlink(struct rig *rig)
{
	return rig_symlink(rig, "f", "link");
}

static int rename_file(struct rig *rig)
{
	return rig_rename(rig, "f", "g", 0);
}

static int unlink_file(struct rig *rig)
{
	return rig_unlink(rig, "g");
}

static int remove_directory(struct rig *rig)
{
	return rig_rmdir(rig, "new");
}

static int change_mode(struct rig *rig)
{
	struct attributes changed;

	return engine_setattr(rig->engine, &as_root, rig_ino(rig, "f"),
	                      &(struct stat){.st_mode = 0600}, CHANGE_MODE, &changed);
}

static int set_xattr(struct rig *rig)
{
	return engine_setxattr(rig->engine, &as_root, rig_ino(rig, "f"), "user.a", "b", 1, 0);
}

static int publish_block(struct rig *rig)
{
	struct handle *handle;

	assert_ok(engine_create_unnamed(rig->engine, &as_root, rig_ino(rig, "kv"), 0644, &handle));
	int err = engine_publish(handle, &as_root, "block");

	engine_close(handle);
	return err;
}

static int unlink_block(struct rig *rig)
{
	return rig_unlink(rig, "kv/block");
}

EngineTest(io_errors, a_change_whose_commit_fails_says_so)
{
	int (*const changes[])(struct rig *) = {make_directory, make_symlink,     change_mode,
	                                        set_xattr,      rename_file,      unlink_file,
	                                        publish_block,  remove_directory, unlink_block};
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "f", 1, 100));
	assert_ok(rig_put(rig, "kv/block", 2, 100));
	for (size_t i = 0; i < COUNT_OF(changes); i++) {
		rig_sync(rig);
		fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
		int err = changes[i](rig);

		syscall_fault_clear();
		assert_that(err == -EIO, "change %zu gave %d", i, err);
	}
}

/* Linux reports a failed write-back once and marks the pages clean, so a retry proves nothing. */
EngineTest(io_errors, a_failed_sync_of_the_catalog_holds_until_the_next_start)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "old", 1, MIB));
	rig_fsync(rig, "old");
	fail_syscall(SYSCALL_SYNC, .path = CATALOG_LOG, .error = EIO, .times = 1);
	int made = rig_put(rig, "new", 2, MIB);

	for (int attempt = 0; attempt < 3; attempt++)
		assert_error(engine_fsync(rig->engine, &as_root, ENGINE_ROOT), EIO);
	assert_error(rig_mkdir(rig, "d"), EIO);
	assert_ok(rig_verify(rig, "old", 1, MIB));
	rig_kill(rig);

	/* The next start must write what the log holds to the database, and sync that. */
	fail_syscall(SYSCALL_SYNC, .path = "*/catalog.db", .error = EIO);
	assert_error(rig_try_start(rig), EIO);
	syscall_fault_clear();
	rig_fsync(rig_start(rig), "");
	assert_ok(rig_verify(rig, "old", 1, MIB));
	assert_ok(made ? 0 : rig_verify(rig, "new", 2, MIB));
	assert_ok(rig_mkdir(rig, "later"));
	rig_fsync(rig, "later");
	rig_cut_power(rig);
	assert_that(rig_has(rig_start(rig), "later"));
	assert_ok(rig_verify(rig, "old", 1, MIB));
}

/* A retry is not safe, as SQLite would skip the pages that an earlier checkpoint had copied. */
EngineTest(io_errors, a_failed_sync_in_a_wal_checkpoint_holds_until_the_next_start)
{
	static const char value[64 * KIB];
	struct rig *rig = start_engine(0);
	char name[16];

	fail_syscall(SYSCALL_SYNC, .path = "*/catalog.db", .error = EIO, .times = 1);
	for (int i = 0, err = 0; i < 100 && !err; i++) {
		struct attributes made;

		text_format(name, sizeof(name), "d%d", i);
		err = engine_make(rig->engine, &as_root, ENGINE_ROOT, name,
		                  &(struct new_node){.mode = S_IFDIR | 0755}, &made);
		if (!err)
			err = engine_setxattr(rig->engine, &as_root, made.stat.st_ino, "user.a",
			                      value, sizeof(value), 0);
	}
	wait_until(syscall_fault_hits());
	wait_until(engine_fsync(rig->engine, &as_root, ENGINE_ROOT) == -EIO);
	rig_kill(rig);
	rig_fsync(rig_start(rig), "d0");
}

EngineTest(io_errors, data_whose_sync_failed_is_written_again)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	/* The bytes that the fsync() should have made durable are lost. */
	assert_sys(truncate(rig_disk_copies(rig)[0], 0));
	syscall_fault_clear();
	rig_fsync(rig, "f");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "f", 1, 3 * MIB));
}

EngineTest(io_errors, data_whose_sync_failed_is_written_again_although_it_reads_back_well)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	syscall_fault_clear();
	rig_fsync(rig, "f");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "f", 1, 3 * MIB));
}

EngineTest(io_errors, data_whose_sync_failed_and_that_is_gone_is_never_called_safe)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	rig_evict(rig, "f", TIER_DISK);
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	assert_sys(truncate(rig_disk_copies(rig)[0], 0));
	rig_kill(rig);
	syscall_fault_clear();
	rig_start(rig);
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	assert_ok(rig_unlink(rig, "f"));
}

EngineTest(io_errors, a_subfolder_whose_name_was_not_synced_is_not_relied_on)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNC, .path = "*/data", .error = EIO);
	assert_ok(rig_put(rig, "f", 1, MIB));
	for (int attempt = 0; attempt < 2; attempt++)
		assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	syscall_fault_clear();
	rig_fsync(rig, "f");
}

/* Only fsync() sees this fault, as on a system whose syncfs() hides errors. */
static void assert_each_file_is_synced(void)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	rig_put_many(rig, "f", 40, OWN_FILE);
	assert_error(engine_sync(rig->engine, &as_root, ENGINE_ROOT, &(struct report){0}), EIO);
	syscall_fault_clear();
}

EngineTest(io_errors, files_that_a_failed_syncfs_covered_are_written_again)
{
	pretend_filesystem_type(EXT4_SUPER_MAGIC);
	pretend_kernel_release("5.8.0");
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_SYNCFS, .path = "*", .error = EIO);
	/* Write-back must not take the files in batches that are too small for syncfs(). */
	fake_clock_stop();
	rig_put_many(rig, "f", 40, OWN_FILE);
	fake_clock_resume();
	rig_sync(rig);
	assert_that(syscall_fault_hits() > 0);
	assert_that(counter_of(rig, disk_written_bytes) > 40 * OWN_FILE);

	/* syncfs() reports an error only once, so later files must each be synced too. */
	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	rig_put_many(rig, "later", 40, OWN_FILE);
	assert_error(engine_sync(rig->engine, &as_root, ENGINE_ROOT, &(struct report){0}), EIO);
	syscall_fault_clear();
}

EngineTest(io_errors, syncfs_is_not_trusted_before_linux_5_8)
{
	pretend_filesystem_type(EXT4_SUPER_MAGIC);
	pretend_kernel_release("5.4.0-150-generic");
	assert_each_file_is_synced();
}

EngineTest(io_errors, syncfs_is_not_trusted_on_zfs)
{
	pretend_filesystem_type(ZFS_MAGIC);
	assert_each_file_is_synced();
}

EngineTest(io_errors, a_cache_block_whose_write_was_refused_is_never_seen)
{
	const char *folder = scratch_folder("remote");
	struct rig *rig = start_engine(.class = "cache", .sets = WORDS("scratch class=local"),
	                               .memory = 8 * MIB, .disk = 8 * MIB, .folder = folder);

	assert_ok(rig_put(rig, "scratch/f", 1, 7 * MIB));
	assert_error(rig_put(rig, "block", 2, 16 * MIB), ENOSPC);
	assert_that(!rig_has(rig, "block"));
	assert_ok(rig_unlink(rig, "scratch/f"));
	rig_sync(rig);
	assert_that(!path_exists(strf("%s/block", folder)));
}

EngineTest(io_errors, a_cache_block_that_the_memory_tier_cut_short_is_never_seen)
{
	struct rig *rig = start_engine(.class = "cache");
	struct handle *file = rig_opened(rig, "block", O_WRONLY | O_CREAT);

	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->memory_dir), .skip = 1,
	             .partial = 100, .error = EFBIG);
	int err = rig_write_at(file, 1, 0, 2 * MIB);

	syscall_fault_clear();
	assert_error(err, EFBIG);
	assert_error(rig_write_at(file, 1, 2 * MIB, 100), EFBIG);
	assert_error(rig_close(file), EFBIG);
	assert_that(!rig_has(rig, "block"));
}

static int overwrite_block(struct rig *rig)
{
	struct handle *file;
	int err = rig_open(rig, "f", O_WRONLY, &file);

	if (err)
		return err;
	err = rig_write_at(file, 2, 0, 500);
	engine_close(file);
	return err;
}

EngineTest(io_errors, a_second_writer_does_not_change_a_block_that_the_catalog_still_names)
{
	struct rig *rig = start_engine(.class = "cache");

	assert_ok(rig_put(rig, "f", 1, 1000));
	assert_equal(gauge_of(rig, files), 1);
	/* The failed write drops the block. Given time, that drop would outlast the kill. */
	fake_clock_stop();
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .freeze = true);
	struct background *first = background_start(overwrite_block, rig);

	wait_until(syscall_fault_hits());
	struct background *second = background_start(overwrite_block, rig);

	wait_for_idle_threads();
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
	assert_that(background_result(first) && background_result(second));
	rig_kill(rig);
	fake_clock_resume();
	syscall_fault_clear();
	assert_ok(rig_verify(rig_start(rig), "f", 1, 1000));
}
