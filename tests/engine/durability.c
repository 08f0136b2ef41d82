/* What survives a crash, a power loss and rot. */
#include "tests/engine/rig.h"

EngineTest(crash, closed_files_and_renames_survive)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .sets = WORDS("scratch class=local"));

	rig_put_many(rig, "f", 12, MIB + 1);
	rig_put_many(rig, "scratch/f", 3, 100);
	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_rename(rig, "f11", "d/moved", 0));
	assert_ok(rig_unlink(rig, "f10"));
	for (int crashes = 0; crashes < 2; crashes++) {
		rig_kill(rig);
		rig_start(rig);
	}
	rig_verify_many(rig, "f", 10, MIB + 1);
	rig_verify_many(rig, "scratch/f", 3, 100);
	assert_ok(rig_verify(rig, "d/moved", 11, MIB + 1));
	assert_that(!rig_has(rig, "f10") && !rig_has(rig, "f11"));
}

EngineTest(crash, an_overwrite_that_was_closed_beats_the_older_copy_on_disk)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "f", 1, 5 * MIB));
	rig_fsync(rig, "f");
	struct handle *writer = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, 5 * MIB));
	assert_ok(rig_close(writer));
	rig_kill(rig);
	rig_evict(rig_start(rig), "f", TIER_DISK);
	assert_ok(rig_verify(rig, "f", 2, 5 * MIB));
}

/* The page in memory has changed, but the catalog still says that it matches the one on disk. */
EngineTest(crash, a_write_that_was_cut_short_reads_the_same_from_every_tier)
{
	struct rig *rig = start_engine(0);
	char before[100], after[100];
	size_t got;

	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_fsync(rig, "f");
	assert_ok(rig_write_at(rig_opened(rig, "f", O_WRONLY), 2, 0, 100));
	rig_kill(rig);
	struct handle *reader = rig_opened(rig_start(rig), "f", O_RDONLY);

	assert_ok(rig_read(reader, 0, before, 100, &got));
	engine_close(reader);
	rig_evict(rig, "f", TIER_DISK);
	reader = rig_opened(rig, "f", O_RDONLY);
	assert_ok(rig_read(reader, 0, after, 100, &got));
	engine_close(reader);
	assert_that(memcmp(before, after, 100) == 0);
}

EngineTest(crash, bytes_past_the_last_close_do_not_show_in_a_later_hole)
{
	struct rig *rig = start_engine(0);
	struct stat status;

	assert_ok(rig_put(rig, "f", 1, 100));
	assert_ok(rig_write_at(rig_opened(rig, "f", O_WRONLY), 1, 100, 3 * MIB));
	rig_kill(rig);
	assert_ok(rig_stat(rig_start(rig), "f", &status));
	assert_that(status.st_size >= 100);
	assert_ok(rig_truncate(rig, "f", 4 * MIB));
	struct handle *reader = rig_opened(rig, "f", O_RDONLY);

	assert_ok(rig_verify_at(reader, 1, 0, status.st_size));
	assert_that(reads_as_zeros(reader, status.st_size, 4 * MIB - status.st_size));
	engine_close(reader);
}

EngineTest(crash, uploads_and_deletions_are_taken_up_again)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	rig_put_many(rig, "old", 2, 100);
	rig_sync(rig);
	proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	rig_put_many(rig, "f", 3, MIB);
	assert_ok(rig_unlink(rig, "old0"));
	assert_ok(rig_rename(rig, "old1", "new1", 0));
	wait_until(counter_of(rig, upload_failures) > 0);
	rig_kill(rig);
	write_text(strf("%s/staging/stray.tmp", rig->disk_dir), "left over");
	proxy_heal(rig->proxy);
	assert_text(rig_names(rig_start(rig), ""), "f0 f1 f2 new1");
	wait_until(strcmp(test_bucket_files(rig->bucket), "f0 f1 f2 new1") == 0);
	assert_that(test_bucket_has_sample(rig->bucket, "f2", 2, MIB));
	wait_until(!folder_files(strf("%s/staging", rig->disk_dir))[0]);
}

/* The file is deleted, the node is killed, and only then does the upload reach the bucket. */
EngineTest(crash, an_upload_that_was_never_confirmed_is_still_deleted)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int hold =
	        proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = KEY("f"));

	assert_ok(rig_put(rig, "f", 1, 100));
	wait_until(proxy_hits(rig->proxy, hold));
	assert_ok(rig_unlink(rig, "f"));
	rig_kill(rig);
	proxy_heal(rig->proxy);
	wait_until(test_bucket_has(rig->bucket, "f"));
	rig_sync(rig_start(rig));
	assert_text(rig_names(rig, ""), "");
	assert_text(test_bucket_files(rig->bucket), "");
}

EngineTest(crash, a_cache_file_that_was_being_written_is_never_uploaded)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .class = "cache", .memory = 8 * MIB);

	assert_ok(rig_write_at(rig_opened(rig, "half", O_WRONLY | O_CREAT), 1, 0, 12 * MIB));
	assert_ok(rig_put(rig, "whole", 2, MIB));
	assert_ok(rig_put(rig, "empty", 3, 0));
	rig_sync(rig);
	rig_kill(rig);
	rig_sync(rig_start(rig));
	assert_text(test_bucket_files(rig->bucket), "whole");
	assert_that(!rig_has(rig, "half"));
}

EngineTest(crash, an_unlinked_open_file_leaves_nothing_behind)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);

	assert_ok(rig_write_at(rig_opened(rig, "f", O_WRONLY | O_CREAT), 1, 0, 12 * MIB));
	rig_fsync(rig, "f");
	assert_ok(rig_unlink(rig, "f"));
	rig_kill(rig);
	rig_start(rig);
	wait_until(gauge_of(rig, disk_used_bytes) == 0 && !rig_disk_copies(rig)[0]);
	wait_until(folder_bytes(rig->memory_dir) < MIB);
}

EngineTest(power, fsync_and_a_clean_stop_are_enough)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "stopped", 1, 3 * MIB));
	rig_stop(rig);
	assert_that(!is_mounted(rig->memory_dir));
	assert_ok(rig_put(rig_start(rig), "synced", 2, 3 * MIB + 1));
	rig_fsync(rig, "synced");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "stopped", 1, 3 * MIB));
	assert_ok(rig_verify(rig, "synced", 2, 3 * MIB + 1));
}

EngineTest(power, a_few_seconds_are_enough_even_for_an_open_file)
{
	struct rig *rig = start_engine(0);

	fake_clock_stop();
	assert_ok(rig_put(rig, "closed", 1, 3 * MIB));
	assert_ok(rig_write_at(rig_opened(rig, "open", O_WRONLY | O_CREAT), 2, 0, MIB));
	assert_equal(gauge_of(rig, unsaved_files), 2);
	fake_clock_run_for(5 * SECOND);
	wait_until(gauge_of(rig, unsaved_files) == 0);
	rig_cut_power(rig);
	fake_clock_resume();
	assert_ok(rig_verify(rig_start(rig), "closed", 1, 3 * MIB));
	assert_ok(rig_verify(rig, "open", 2, MIB));
}

/* Memory is too small for the new bytes, so some reach the disk before the power goes. */
EngineTest(power, an_unsaved_overwrite_leaves_a_state_that_the_file_once_had)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);
	uint64_t seed = 2;

	assert_ok(rig_put(rig, "f", 1, 20 * MIB));
	rig_fsync(rig, "f");
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	for (uint64_t at = 20 * MIB; at; at -= MIB)
		assert_ok(rig_write_at(file, 2, at - MIB, MIB));
	assert_ok(rig_close(file));
	rig_cut_power(rig);
	file = rig_opened(rig_start(rig), "f", O_RDONLY);
	for (uint64_t at = 20 * MIB; at; at -= MIB) {
		if (rig_verify_at(file, seed, at - MIB, MIB))
			seed = 1;
		assert_ok(rig_verify_at(file, seed, at - MIB, MIB));
	}
	engine_close(file);
}

EngineTest(power, replacing_by_rename_leaves_one_version_or_the_other)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	rig_put_many(rig, "f", 2, 3 * MIB);
	rig_fsync(rig, "f0");
	rig_evict(rig, "f1", TIER_REMOTE);
	for (unsigned i = 0; i < 2; i++) {
		for (int again = 0; again < 2; again++) {
			assert_ok(rig_put(rig, "new", 9, MIB));
			assert_ok(rig_rename(rig, "new", strf("f%u", i), 0));
		}
	}
	rig_cut_power(rig);
	rig_start(rig);
	for (unsigned i = 0; i < 2; i++)
		if (rig_verify(rig, strf("f%u", i), 9, MIB))
			assert_ok(rig_verify(rig, strf("f%u", i), i, 3 * MIB));
}

/* The file's current bytes no longer need its old object, but its durable version still does. */
EngineTest(power, a_renamed_and_changed_file_outlasts_the_reuse_of_its_old_key)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_evict(rig, "f", TIER_REMOTE);
	struct handle *writer = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(writer, 1, 0, 10));
	assert_ok(rig_rename(rig, "f", "g", 0));
	assert_ok(rig_put(rig, "f", 2, 100));
	assert_ok(
	        engine_sync(rig->engine, within(WAIT_MAX), rig_ino(rig, "f"), &(struct report){0}));
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "g", 1, 100));
}

/* Leaves the files in the remote, with a copy on disk that nothing has synced. */
static void download_to_disk(struct rig *rig)
{
	rig_evict(rig, "", TIER_REMOTE);
	assert_ok(engine_warm(rig->engine, within(WAIT_MAX), ENGINE_ROOT,
	                      &(struct warm_request){.to = TIER_DISK}, &(struct report){0}));
	rig_fsync(rig, "");
}

EngineTest(power, downloaded_pages_whose_first_sync_failed_are_written_again)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	download_to_disk(rig);
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	assert_ok(rig_write_at(file, 1, 0, 100));
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	syscall_fault_clear();
	rig_fsync(rig, "f");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "f", 1, 3 * MIB));
}

/* Moves a to a/b. The directory needs the file's old key, so the file has to give its object up. */
static struct rig *move_download_while_syncs_fail(void)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	assert_ok(rig_put(rig, "a", 1, MIB));
	download_to_disk(rig);
	fail_syscall(SYSCALL_SYNC, .path = DATA_FILES, .error = EIO);
	fake_clock_stop();
	assert_ok(rig_rename(rig, "a", "t", 0));
	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_rename(rig, "t", "a/b", 0));
	fake_clock_resume();
	return rig;
}

EngineTest(power, downloaded_pages_are_synced_before_their_object_is_given_up)
{
	struct rig *rig = move_download_while_syncs_fail();

	wait_until(syscall_fault_hits() || path_exists(scratch_path("remote/a/b")));
	rig_fsync(rig, "");
	rig_cut_power(rig);
	syscall_fault_clear();
	rig_sync(rig_start(rig));
	assert_ok(rig_verify(rig, "a/b", 1, MIB));
}

/* The power loss takes the file back to its download, which only the copy can heal. */
EngineTest(power, downloaded_pages_are_healed_from_a_copy_that_a_write_overtook)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	download_to_disk(rig);
	/* No write-back is to sync the download. */
	fake_clock_stop();
	fail_syscall(SYSCALL_SYNC, .path = "*/remote/.tierfs-tmp*", .freeze = true);
	assert_ok(rig_rename(rig, "f", "g", 0));
	advance_until(250 * MILLISECOND, syscall_fault_hits());
	struct handle *writer = rig_opened(rig, "g", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, 100));
	syscall_fault_clear();
	wait_until(counter_of(rig, uploads) == 2);
	rig_fsync(rig, "");
	/* With this seed the drive does not keep the whole download. */
	rig->random = 1;
	rig_cut_power(rig);
	fake_clock_resume();
	assert_ok(rig_verify(rig_start(rig), "g", 1, 3 * MIB));
}

/* The first attempt to give the object up leaves a durable version that seems not to need it. */
EngineTest(power, downloaded_pages_of_a_changed_file_keep_their_object_until_a_sync)
{
	struct rig *rig = move_download_while_syncs_fail();

	advance_until(250 * MILLISECOND, syscall_fault_hits());
	assert_ok(rig_rename(rig, "a/b", "a/c", 0));
	rig_fsync(rig, "");
	assert_ok(rig_write_at(rig_opened(rig, "a/c", O_WRONLY), 1, 0, 100));
	assert_ok(rig_mkdir(rig, "a/d"));
	fake_clock_run_for(10 * SECOND);
	rig_fsync(rig, "");
	rig_cut_power(rig);
	syscall_fault_clear();
	assert_ok(rig_verify(rig_start(rig), "a/c", 1, MIB));
}

EngineTest(power, unsaved_cache_files_are_absent_or_whole)
{
	struct rig *rig = start_engine(.class = "cache", .memory = 8 * MIB);
	unsigned whole = 0;

	rig_put_many(rig, "f", 6, 3 * MIB);
	rig_fsync(rig, "");
	rig_cut_power(rig);
	rig_start(rig);
	for (unsigned i = 0; i < 6; i++) {
		int err = rig_verify(rig, strf("f%u", i), i, 3 * MIB);

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
		whole += !err;
	}
	assert_that(whole < 6);
}

/* Deletes, cuts short or alters each disk copy in turn. Returns how many there were. */
static size_t rot_disk_copies(struct rig *rig)
{
	const char **copies = rig_disk_copies(rig);
	size_t count = 0;

	for (; copies[count]; count++) {
		if (count % 3 == 0)
			damage_file(copies[count], 70000);
		else if (count % 3 == 1)
			assert_sys(truncate(copies[count], 4096));
		else
			assert_sys(unlink(copies[count]));
	}
	return count;
}

static struct rig *with_rotten_files(struct rig *rig, unsigned count)
{
	rig_put_many(rig, "f", count, 3 * MIB);
	rig_evict(rig, "", TIER_DISK);
	rig_sync(rig);
	assert_equal(rot_disk_copies(rig), count);
	return rig;
}

EngineTest(rot, is_healed_from_the_remote)
{
	struct rig *rig = with_rotten_files(start_engine(.folder = scratch_folder("remote")), 3);

	rig_verify_many(rig, "f", 3, 3 * MIB);
	assert_equal(counter_of(rig, healed_files), 3);
	assert_that(counter_of(rig, checksum_failures) > 0);
	rig_evict(rig, "", TIER_DISK);
	rig_verify_many(rig, "f", 3, 3 * MIB);
}

EngineTest(rot, in_the_only_copy_is_an_error_until_the_file_is_rewritten)
{
	struct rig *rig = with_rotten_files(start_engine(0), 3);

	for (int run = 0; run < 2; run++) {
		for (unsigned i = 0; i < 3; i++)
			assert_error(rig_verify(rig, strf("f%u", i), i, 3 * MIB), EIO);
		rig_stop(rig);
		rig_start(rig);
	}
	rig_put_many(rig, "f", 3, MIB);
	rig_verify_many(rig, "f", 3, MIB);
}

EngineTest(rot, makes_a_cache_file_disappear)
{
	struct rig *rig = with_rotten_files(start_engine(.class = "cache"), 3);
	struct handle *handle;

	for (unsigned i = 0; i < 3; i++)
		assert_error(rig_open(rig, strf("f%u", i), O_RDONLY, &handle), ENOENT);
	assert_text(rig_names(rig, ""), "");
}

EngineTest(rot, is_never_uploaded)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct findings *found = findings_create();

	proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = "PUT");
	assert_ok(rig_put(rig, "rotten", 1, MIB));
	rig_stop(rig);
	assert_equal(rot_disk_copies(rig), 1);
	/* A PUT from before the stop may still be on its way, so the old proxy goes on dropping. */
	rig->proxy = proxy_start(rig->bucket->port);
	assert_ok(rig_put(rig_start(rig), "sound", 2, MIB));
	wait_until(counter_of(rig, checksum_failures) && test_bucket_has(rig->bucket, "sound"));
	assert_that(engine_sync(rig->engine, within(SECOND), ENGINE_ROOT, &found->report) != 0);
	assert_contains(found->text, "rotten");
	assert_text(test_bucket_files(rig->bucket), "sound");
}

EngineTest(rot, check_finds_it_and_repair_mends_it)
{
	struct rig *rig = with_rotten_files(start_engine(.folder = scratch_folder("remote")), 3);
	struct findings *found = findings_create();

	assert_ok(rig_put(rig, "sound", 9, MIB));
	assert_error(engine_check(rig->engine, &as_root, ENGINE_ROOT, false, &found->report), EIO);
	assert_equal(found->report.tally.failures, 3);
	assert_contains(found->text, "f1");
	assert_that(!strstr(found->text, "sound"));
	assert_ok(
	        engine_check(rig->engine, &as_root, ENGINE_ROOT, true, &findings_create()->report));
	assert_ok(engine_check(rig->engine, &as_root, ENGINE_ROOT, false, &(struct report){0}));
	rig_verify_many(rig, "f", 3, 3 * MIB);
}

EngineTest(rot, a_second_engine_is_kept_off_the_folder)
{
	struct rig *first = start_engine(0), *second = rig_create(&(struct rig_config){0});

	assert_ok(rig_put(first, "f", 1, MIB));
	second->disk_dir = first->disk_dir;
	assert_that(rig_try_start(second) != 0);
	assert_contains(second->problem.text, "--disk-dir");
	assert_ok(rig_verify(first, "f", 1, MIB));
}
