/* Short and torn writes, and a drive that stops answering. */
#include "tests/engine/rig.h"

EngineTest(disk_faults, short_writes_are_finished_in_every_tier_and_in_the_catalog)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_WRITE, .path = DATA_FILES, .partial = 64 * KIB);
	assert_ok(rig_put(rig, "disk", 1, 3 * MIB));
	rig_fsync(rig, "disk");
	assert_that(syscall_fault_hits() >= 48);
	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->memory_dir), .partial = 1000);
	fake_clock_stop();
	assert_ok(rig_put(rig, "memory", 2, 100 * KIB));
	assert_that(syscall_fault_hits() > 100);
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .partial = 1000);
	fake_clock_resume();
	rig_fsync(rig, "memory");
	assert_that(syscall_fault_hits() > 0);
	syscall_fault_clear();
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "disk", 1, 3 * MIB));
	assert_ok(rig_verify(rig, "memory", 2, 100 * KIB));
}

static void assert_torn_write_spares_saved_version(const char *pattern)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	rig_fsync(rig, "f");
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	fail_syscall(SYSCALL_WRITE, .path = pattern, .partial = 4 * KIB, .error = EIO);
	assert_ok(rig_write_at(file, 2, 0, 3 * MIB));
	assert_error(engine_fsync(rig->engine, &as_root, rig_ino(rig, "f")), EIO);
	rig_cut_power(rig);
	syscall_fault_clear();
	assert_ok(rig_verify(rig_start(rig), "f", 1, 3 * MIB));
}

EngineTest(disk_faults, a_torn_write_of_data_spares_the_saved_version)
{
	assert_torn_write_spares_saved_version(DATA_FILES);
}

EngineTest(disk_faults, a_torn_write_of_the_catalog_spares_the_saved_version)
{
	assert_torn_write_spares_saved_version(CATALOG_LOG);
}

static int fsync_unsaved(struct rig *rig)
{
	return engine_fsync(rig->engine, &as_root, rig_ino(rig, "unsaved"));
}

EngineTest(disk_faults, frozen_data_files_do_not_stop_what_memory_can_serve)
{
	struct rig *rig = start_engine(0);

	fail_syscall(SYSCALL_READ | SYSCALL_WRITE | SYSCALL_SYNC, .path = DATA_FILES,
	             .freeze = true);
	assert_ok(rig_put(rig, "unsaved", 1, MIB));
	struct background *fsync = background_start(fsync_unsaved, rig);

	wait_until(syscall_fault_hits());
	rig_put_many(rig, "f", 4, MIB);
	fake_clock_run_for(60 * SECOND);
	rig_verify_many(rig, "f", 4, MIB);
	assert_ok(rig_verify(rig, "unsaved", 1, MIB));
	assert_that(!background_done(fsync));
	syscall_fault_clear();
	assert_ok(background_result(fsync));
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "unsaved", 1, MIB));
}

EngineTest(disk_faults, an_upload_that_the_catalog_cannot_record_is_not_taken_for_damaged)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST",
	                        .target = KEY("f"), .times = 1);

	assert_ok(rig_put(rig, "f", 1, 2 * MULTIPART_THRESHOLD));
	wait_until(proxy_hits(rig->proxy, hold));
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
	proxy_remove(rig->proxy, hold);
	wait_until(strstr(read_text(scratch_path("engine.log")), "cannot upload f"));
	assert_contains(read_text(scratch_path("engine.log")), "the catalog cannot record");
	syscall_fault_clear();
	wait_until(test_bucket_has(rig->bucket, "f"));
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, 2 * MULTIPART_THRESHOLD));
}

EngineTest(disk_faults, an_upload_whose_claim_cannot_be_committed_is_soon_tried_again)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	fake_clock_stop();
	assert_ok(rig_put(rig, "f", 1, KIB));
	rig_fsync(rig, "f");
	wait_for_idle_threads();
	fail_syscall(SYSCALL_WRITE, .path = CATALOG_LOG, .error = EIO);
	advance_until(100 * MILLISECOND, syscall_fault_hits());
	wait_for_idle_threads();
	syscall_fault_clear();
	int64_t mended_at = clock_now();

	advance_until(100 * MILLISECOND, counter_of(rig, uploads));
	assert_that(clock_now() - mended_at < 50 * SECOND);
}
