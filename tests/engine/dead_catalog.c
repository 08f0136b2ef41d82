/* The drive that has the catalog dies, turns read-only or freezes. */
#include "tests/engine/rig.h"

#include "cache/node/offline.h"

#define BLOCKS 40

#define start_with_kv(...) \
	start_engine(.memory = 16 * MIB, .sets = WORDS("kv class=cache"), __VA_ARGS__)

/* The memory tier may be mounted in the disk folder, and is no part of the drive. */
static const char *whole_drive(const struct rig *rig)
{
	return strf("%s/[!m]*", rig->disk_dir);
}

static void break_drive(struct rig *rig)
{
	fail_syscall(SYSCALL_READ | SYSCALL_WRITE | SYSCALL_SYNC | SYSCALL_SYNCFS,
	             .path = whole_drive(rig), .error = EIO);
}

static void make_read_only(struct rig *rig)
{
	fail_syscall(SYSCALL_WRITE, .path = whole_drive(rig), .error = EROFS);
}

static int ask_status(struct rig *rig)
{
	return rig_status(rig).drives[0].failure ? -ENODEV : 0;
}

/* Returns once the engine has noticed. The clock is left stopped. */
static void freeze_drive(struct rig *rig)
{
	struct background *status;

	fail_syscall(SYSCALL_WRITE, .path = whole_drive(rig), .freeze = true);
	do {
		fake_clock_advance(SECOND);
		status = background_start(ask_status, rig);
		advance_until(500 * MILLISECOND, background_done(status));
	} while (!background_result(status));
}

static void mend_drive(struct rig *rig)
{
	syscall_fault_clear();
	advance_until(500 * MILLISECOND, !gauge_of(rig, catalog_offline));
}

/* Returns whether it is a hit. */
static bool is_right_or_missing(struct rig *rig, const char *path, uint64_t seed, uint64_t size)
{
	int err = rig_verify(rig, path, seed, size);

	assert_that(!err || err == -ENOENT, "%s: %s", path, strerror(-err));
	return !err;
}

static int use_cache(struct rig *rig)
{
	int hits = 0;

	for (unsigned i = 0; i < BLOCKS; i++) {
		const char *path = strf("kv/new%u", i);

		assert_ok(rig_put(rig, "kv/tmp", i, MIB));
		assert_ok(rig_rename(rig, "kv/tmp", path, 0));
		hits += is_right_or_missing(rig, path, i, MIB);
		is_right_or_missing(rig, strf("kv/old%u", i), i, MIB);
	}
	return hits;
}

static void assert_cache_goes_on(struct rig *rig)
{
	struct background *client = background_start(use_cache, rig);

	advance_until(100 * MILLISECOND, background_done(client));
	assert_that(background_result(client) > BLOCKS / 2);
	assert_contains(rig_names(rig, "kv"), strf("new%u", BLOCKS - 1));
	assert_that(gauge_of(rig, catalog_offline) && rig_status(rig).drives[0].failure);
	rig_check(rig);
}

static int fill_and_save(struct rig *rig)
{
	rig_put_many(rig, "kv/old", BLOCKS, MIB);
	rig_put_many(rig, "f", 3, MIB);
	rig_sync(rig);
	return 0;
}

static void assert_nothing_is_lost(struct rig *rig)
{
	rig_verify_many(rig, "kv/old", BLOCKS, MIB);
	rig_verify_many(rig, "f", 3, MIB);
	assert_ok(rig_put(rig, "later", 1, MIB));
	rig_fsync(rig, "later");
}

static void assert_outlives(void (*fail)(struct rig *rig))
{
	struct rig *rig = start_with_kv(.disk = 256 * MIB);

	fill_and_save(rig);
	fail(rig);
	assert_cache_goes_on(rig);
	assert_error(rig_put(rig, "refused", 1, MIB), EIO);
	assert_error(rig_mkdir(rig, "refused"), EIO);
	assert_error(rig_unlink(rig, "f0"), EIO);
	mend_drive(rig);
	assert_that(!rig_has(rig, "refused"));
	assert_nothing_is_lost(rig);
}

EngineTest(dead_catalog, a_cache_outlives_a_read_only_drive)
{
	assert_outlives(make_read_only);
}

/* A failed sync would hold until the next start. */
static void break_all_but_syncs(struct rig *rig)
{
	fail_syscall(SYSCALL_READ | SYSCALL_WRITE, .path = whole_drive(rig), .error = EIO);
}

EngineTest(dead_catalog, a_cache_outlives_a_dead_drive)
{
	assert_outlives(break_all_but_syncs);
}

static int put_kept(struct rig *rig)
{
	return rig_put(rig, "kept", 1, MIB);
}

EngineTest(dead_catalog, a_cache_outlives_a_frozen_drive_and_other_writers_wait_a_while)
{
	fake_clock_stop();
	struct rig *rig = start_with_kv(.disk = 256 * MIB, .drives_time_out = true);
	struct background *writer = background_start(fill_and_save, rig);

	advance_until(MILLISECOND, background_done(writer));
	assert_ok(background_result(writer));
	freeze_drive(rig);
	writer = background_start(put_kept, rig);
	fake_clock_run_for(5 * SECOND);
	assert_that(!background_done(writer));
	mend_drive(rig);
	advance_until(MILLISECOND, background_done(writer));
	assert_ok(background_result(writer));

	freeze_drive(rig);
	assert_cache_goes_on(rig);
	writer = background_start(put_kept, rig);
	advance_until(SECOND, background_done(writer));
	assert_error(background_result(writer), EIO);
	mend_drive(rig);
	fake_clock_resume();
	assert_nothing_is_lost(rig);
	assert_ok(rig_verify(rig, "kept", 1, MIB));
}

EngineTest(dead_catalog, uploaded_files_come_from_the_bucket)
{
	struct rig *rig = start_with_kv(.folder = scratch_folder("remote"));

	fill_and_save(rig);
	break_drive(rig);
	rig_verify_many(rig, "kv/old", BLOCKS, MIB);
	rig_verify_many(rig, "f", 3, MIB);
	assert_that(counter_of(rig, downloaded_bytes) > 0);
	rig_kill(rig);
	syscall_fault_clear();
	assert_nothing_is_lost(rig_start(rig));
}

EngineTest(dead_catalog, a_crash_brings_back_no_block_that_was_changed_meanwhile)
{
	struct rig *rig = start_with_kv(0);

	rig_put_many(rig, "kv/saved", 4, MIB);
	rig_sync(rig);
	rig_put_many(rig, "kv/unsaved", 2, MIB);
	assert_equal(gauge_of(rig, files), 7);
	make_read_only(rig);
	assert_ok(rig_unlink(rig, "kv/saved0"));
	assert_ok(rig_put(rig, "kv/saved1", 11, MIB));
	assert_ok(rig_put(rig, "kv/tmp", 12, MIB));
	assert_ok(rig_rename(rig, "kv/tmp", "kv/saved2", 0));
	struct handle *file = rig_opened(rig, "kv/unsaved0", O_WRONLY);

	assert_ok(rig_write_at(file, 13, 0, KIB));
	rig_kill(rig);
	syscall_fault_clear();
	assert_text(rig_names(rig_start(rig), "kv"), "saved3 unsaved1");
	assert_ok(rig_verify(rig, "kv/saved3", 3, MIB));
	assert_ok(rig_verify(rig, "kv/unsaved1", 1, MIB));
}

EngineTest(dead_catalog, a_crash_brings_back_no_block_that_was_a_miss_and_was_written_again)
{
	struct rig *rig = start_with_kv(0);

	rig_put_many(rig, "kv/f", 2, MIB);
	rig_evict(rig, "kv", TIER_DISK);
	rig_sync(rig);
	break_all_but_syncs(rig);
	advance_until(SECOND, ask_status(rig));
	assert_that(!rig_has(rig, "kv/f0"));
	assert_ok(rig_put(rig, "kv/f0", 10, MIB));
	rig_kill(rig);
	syscall_fault_clear();
	assert_text(rig_names(rig_start(rig), "kv"), "f1");
}

EngineTest(dead_catalog, a_block_that_was_changed_meanwhile_is_kept_once_it_is_committed)
{
	struct rig *rig = start_with_kv(0);

	assert_ok(rig_put(rig, "kv/f", 1, MIB));
	rig_sync(rig);
	make_read_only(rig);
	assert_ok(rig_put(rig, "kv/f", 2, MIB));
	mend_drive(rig);
	rig_sync(rig);
	rig_kill(rig);
	assert_ok(rig_verify(rig_start(rig), "kv/f", 2, MIB));
}

/* The drive comes back without its latest commits, on a machine that has stayed up. */
EngineTest(dead_catalog, a_memory_tier_that_is_ahead_of_its_catalog_is_not_trusted)
{
	fake_clock_stop();
	struct rig *rig = start_with_kv(0);

	assert_ok(rig_put(rig, "f", 1, 3 * MIB));
	rig_fsync(rig, "");
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_truncate(rig, "f", 0));
	assert_ok(rig_write_at(file, 2, 3 * MIB, 1));
	assert_ok(rig_close(file));
	fail_syscall(SYSCALL_SYNC, .path = CATALOG_LOG, .error = EIO);
	assert_error(engine_fsync(rig->engine, &as_root, ENGINE_ROOT), EIO);
	rig_kill(rig);
	syscall_fault_clear();
	drive_lose_power(rig->drive, test_seed());
	assert_text(rig_names(rig_start(rig), ""), "kv");
}

/* No row is in memory after a start, so each name has to be guessed. */
static void restart_and_break(struct rig *rig)
{
	/* The walk that --set has queued would otherwise load the nodes in the next run. */
	rig_sync(rig);
	rig_stop(rig);
	assert_that(rig_has(rig_start(rig), "kv"));
	break_all_but_syncs(rig);
	advance_until(SECOND, ask_status(rig));
}

static struct rig *start_cold_and_break(void)
{
	struct rig *rig = start_with_kv(0);

	assert_ok(rig_mkdir(rig, "kv/d"));
	rig_put_many(rig, "kv/f", 3, KIB);
	rig_put_many(rig, "f", 1, KIB);
	restart_and_break(rig);
	return rig;
}

EngineTest(dead_catalog, a_name_that_was_given_out_again_has_no_older_version_afterwards)
{
	struct rig *rig = start_cold_and_break();

	assert_error(rig_verify(rig, "f0", 0, KIB), EIO);
	assert_error(rig_verify(rig, "kv/f0", 0, KIB), ENOENT);
	assert_ok(rig_put(rig, "kv/f0", 10, KIB));
	assert_ok(rig_put(rig, "kv/f1", 11, KIB));
	assert_ok(rig_unlink(rig, "kv/f1"));
	assert_text(rig_names(rig, "kv"), "f0");
	mend_drive(rig);
	for (int start = 0; start < 2; start++) {
		assert_text(rig_names(rig, "kv"), "d f0 f2");
		assert_ok(rig_verify(rig, "kv/f0", 10, KIB));
		assert_ok(rig_verify(rig, "kv/f2", 2, KIB));
		rig_stop(rig);
		rig_start(rig);
	}
}

static _Thread_local bool is_test_thread, is_slower_thread;
static atomic_bool stop_readers, slower_has_read;

static void stop_after_read(struct engine *engine)
{
	(void)engine;
	if (is_test_thread || !stop_readers)
		return;
	if (is_slower_thread)
		slower_has_read = true;
	wait_until(!stop_readers);
}

static bool is_online(struct rig *rig)
{
	engine_lock(rig->engine);
	return unlock_and_return(rig->engine, !catalog_is_offline(rig->engine));
}

static int commit_and_trim(struct rig *rig)
{
	is_slower_thread = !is_test_thread;
	engine_lock(rig->engine);
	int err = commit_durably(rig->engine);

	nodes_apply_changes(rig->engine);
	nodes_trim(rig->engine);
	return unlock_and_return(rig->engine, err);
}

EngineTest(dead_catalog, two_threads_that_check_one_guess_bring_no_older_version_back)
{
	lookup_seam.after_read = stop_after_read;
	struct rig *rig = start_with_kv(0);

	/* An empty file has no slots to free, which would keep its node in memory. */
	assert_ok(rig_put(rig, "kv/f0", 0, 0));
	restart_and_break(rig);
	assert_ok(rig_put(rig, "kv/f0", 10, KIB));
	is_test_thread = true;
	stop_readers = true;
	syscall_fault_clear();
	advance_until(500 * MILLISECOND, is_online(rig));
	struct background *slower = background_start(commit_and_trim, rig);

	wait_until(slower_has_read);
	assert_ok(commit_and_trim(rig));
	stop_readers = false;
	assert_ok(background_result(slower));
	rig_sync(rig);
	assert_ok(rig_verify(rig, "kv/f0", 10, KIB));
}

EngineTest(dead_catalog, the_next_server_checks_the_names_that_were_guessed)
{
	struct rig *rig = start_cold_and_break();
	int journal = dup(shared_log_fd(rig->journal));
	struct resumption resumption = {.disk_lock = dup(engine_disk_lock(rig->engine))};

	assert_ok(rig_put(rig, "kv/f0", 10, KIB));
	rig_kill(rig);
	syscall_fault_clear();
	rig_resume(rig, journal, resumption);
	assert_text(rig_names(rig, "kv"), "d f0 f1 f2");
	assert_ok(rig_verify(rig, "kv/f0", 10, KIB));
}

EngineTest(dead_catalog, a_directory_whose_name_was_given_out_again_is_not_lost)
{
	struct rig *rig = start_cold_and_break();

	assert_ok(rig_put(rig, "kv/d", 1, KIB));
	syscall_fault_clear();
	advance_until(SECOND, !ask_status(rig));
	assert_error(engine_fsync(rig->engine, &as_root, ENGINE_ROOT), EIO);
	assert_ok(rig_verify(rig, "kv/d", 1, KIB));
	assert_ok(rig_put(rig, "kv/new", 1, KIB));
	rig_kill(rig);
	assert_text(rig_names(rig_start(rig), "kv"), "d f0 f1 f2");
	assert_text(rig_names(rig, "kv/d"), "");
}

EngineTest(dead_catalog, the_nodes_in_memory_stay_bounded)
{
	lookup_seam.cold = true;
	struct rig *rig = start_with_kv(0);

	make_read_only(rig);
	advance_until(SECOND, ask_status(rig));
	for (unsigned i = 0; i < 1000; i++)
		assert_ok(rig_put(rig, strf("kv/f%u", i), i, i % 2 ? 128 * KIB : 0));
	engine_lock(rig->engine);
	size_t nodes = nodes_in_memory(rig->engine);

	engine_unlock(rig->engine);
	assert_that(nodes < 300, "%zu nodes", nodes);
	mend_drive(rig);
}

EngineTest(dead_catalog, hits_keep_no_nodes_in_memory)
{
	lookup_seam.cold = true;
	struct rig *rig = start_with_kv(.disk = 256 * MIB);

	rig_put_many(rig, "kv/f", BLOCKS, MIB);
	/* The first read of a file changes its row. */
	rig_verify_many(rig, "kv/f", BLOCKS, MIB);
	rig_stop(rig);
	rig_sync(rig_start(rig));
	make_read_only(rig);
	advance_until(SECOND, ask_status(rig));
	rig_verify_many(rig, "kv/f", BLOCKS, MIB);
	engine_lock(rig->engine);
	nodes_trim(rig->engine);
	size_t dirty = commit_status(rig->engine)->dirty_count;

	engine_unlock(rig->engine);
	assert_that(dirty < BLOCKS / 4, "%zu dirty nodes", dirty);
	mend_drive(rig);
}

static unsigned reads;

static void free_nodes_at_second_read(struct engine *engine)
{
	if (!is_test_thread || ++reads != 2)
		return;
	engine_lock(engine);
	lookup_seam.cold = true;
	nodes_trim(engine);
	lookup_seam.cold = false;
	engine_unlock(engine);
}

EngineTest(dead_catalog, a_listing_has_the_names_whose_nodes_are_freed_meanwhile)
{
	lookup_seam = (struct lookup_seam){.after_read = free_nodes_at_second_read};
	struct rig *rig = start_engine(0);

	/* These are more rows than a listing reads at a time. */
	for (unsigned i = 0; i < 100; i++)
		assert_ok(rig_mkdir(rig, strf("%u", i)));
	const char *names = rig_names(rig, "");

	make_read_only(rig);
	advance_until(SECOND, ask_status(rig));
	is_test_thread = true;
	assert_text(rig_names(rig, ""), names);
	mend_drive(rig);
}
