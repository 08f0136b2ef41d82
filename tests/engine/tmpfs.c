/* The memory tier on a tmpfs that holds more than the engine's own files, or has gone. */
#include "tests/engine/rig.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/statfs.h>

/* Another program takes all but `left` bytes of what the tmpfs has free. */
static const char *fill_tmpfs(struct rig *rig, uint64_t left)
{
	const char *path = strf("%s/another-program", rig->memory_dir);
	int fd = assert_sys(open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
	struct statfs tmpfs;

	assert_that(is_mounted(rig->memory_dir));
	assert_sys(fstatfs(fd, &tmpfs));
	assert_sys(fallocate(fd, 0, 0, (off_t)(tmpfs.f_bavail * tmpfs.f_bsize - left)));
	assert_sys(close(fd));
	return path;
}

EngineTest(tmpfs, that_another_program_fills_leads_to_eviction)
{
	require_root();
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache"));

	rig_put_many(rig, "old", 8, MIB);
	const char *other = fill_tmpfs(rig, 0);

	rig_put_many(rig, "f", 20, MIB + 1);
	rig_put_many(rig, "kv/f", 20, MIB + 1);
	assert_ok(rig_put(rig, "large", 1, 20 * MIB));
	rig_verify_many(rig, "old", 8, MIB);
	rig_verify_many(rig, "f", 20, MIB + 1);
	rig_verify_many(rig, "kv/f", 20, MIB + 1);
	assert_ok(rig_verify(rig, "large", 1, 20 * MIB));
	assert_that(gauge_of(rig, memory_limit_bytes) < 32 * MIB);
	assert_sys(unlink(other));
	wait_until(gauge_of(rig, memory_limit_bytes) == 32 * MIB);
}

static void fill_before_copy(void *rig)
{
	fill_tmpfs(rig, 0);
}

EngineTest(tmpfs, that_fills_after_an_append_was_answered_loses_nothing)
{
	require_root();
	struct rig *rig = start_engine(.class = "cache");

	rig_put_many(rig, "old", 8, MIB);
	struct handle *file = rig_opened(rig, "f", O_WRONLY | O_CREAT);

	assert_ok(engine_write_behind(file, &as_root, 0, sample_bytes(9, MIB), MIB,
	                              fill_before_copy, rig));
	assert_ok(rig_close(file));
	assert_ok(rig_verify(rig, "f", 9, MIB));
	rig_verify_many(rig, "old", 8, MIB);
}

EngineTest(tmpfs, with_no_room_at_all_refuses_a_write_before_answering_it)
{
	require_root();
	struct rig *rig = start_engine(0);
	const char *other = fill_tmpfs(rig, 0);

	wait_until(gauge_of(rig, memory_limit_bytes) < MIB);
	assert_error(rig_put(rig, "f", 1, MIB), ENOSPC);
	assert_sys(unlink(other));
	wait_until(rig_put(rig, "f", 1, MIB) == 0);
}

/* A user's quota on a tmpfs does not show in statfs(). */
EngineTest(tmpfs, whose_quota_runs_out_leads_to_eviction)
{
	struct rig *rig = start_engine(0);

	rig_put_many(rig, "old", 16, MIB);
	fail_syscall(SYSCALL_WRITE, .path = strf("%s/*", rig->memory_dir), .error = EDQUOT,
	             .times = 1);
	assert_ok(rig_put(rig, "f", 1, MIB));
	assert_equal(syscall_fault_hits(), 1);
	assert_that(counter_of(rig, memory_evicted_bytes) > 0);
	assert_ok(rig_verify(rig, "f", 1, MIB));
	rig_verify_many(rig, "old", 16, MIB);
}

EngineTest(tmpfs, is_counted_in_its_own_page_size)
{
	pretend_tmpfs_page_size(64 * KIB);
	struct rig *rig = start_engine(0);
	struct handle *unnamed;
	int fd;

	assert_ok(rig_put(rig, "f", 1, 65 * KIB));
	assert_equal(gauge_of(rig, memory_used_bytes), 128 * KIB);
	rig_kill(rig);
	rig_start(rig);
	assert_equal(gauge_of(rig, memory_used_bytes), 128 * KIB);
	rig_evict(rig, "f", TIER_DISK);
	assert_ok(rig_verify(rig, "f", 1, 65 * KIB));
	assert_ok(engine_create_unnamed(rig->engine, &as_root, ENGINE_ROOT, 0600, &unnamed));
	assert_ok(engine_lend_writable(unnamed, &as_root, KIB, &fd));
	wait_until(gauge_of(rig, memory_used_bytes) == 192 * KIB);
	assert_sys(close(fd));
	engine_close(unnamed);
}

/* With 64 KiB pages a huge page has 512 MiB, which one touch of a large file would take. */
EngineTest(tmpfs, gets_huge_pages_only_if_they_have_2_mib)
{
	static const char size[] = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

	require_root();
	assert_sys(unshare(CLONE_NEWNS));
	assert_sys(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	write_text(scratch_path("size"), "536870912\n");
	if (path_exists(size))
		assert_sys(mount(scratch_path("size"), size, NULL, MS_BIND, NULL));
	struct rig *rig = start_engine(0);
	const char *line = strstr(read_text("/proc/thread-self/mounts"), rig->memory_dir);

	assert_that(line && !memmem(line, strcspn(line, "\n"), "huge=", 5));
	assert_that(!rig_status(rig).huge_pages);
}

/* The daemon must allocate the pages, because a page is charged to the cgroup that does. */
EngineTest(tmpfs, pages_of_a_put_are_allocated_before_the_client_writes)
{
	struct rig *rig = start_engine(0);
	struct handle *unnamed;
	struct stat file;
	int fd;

	assert_ok(engine_create_unnamed(rig->engine, &as_root, ENGINE_ROOT, 0600, &unnamed));
	assert_ok(engine_lend_writable(unnamed, &as_root, 3 * MIB, &fd));
	assert_sys(fstat(fd, &file));
	assert_that((uint64_t)file.st_blocks * 512 >= 3 * MIB);
	assert_sys(close(fd));
	engine_close(unnamed);
}

/* logind empties /dev/shm of a user's files at their last logout. */
EngineTest(tmpfs, folder_that_is_removed_is_made_again)
{
	/* With few descriptors, most memory files are not held open. */
	limit_descriptors();
	struct rig *rig =
	        start_engine(.memory_parent = "/dev/shm", .sets = WORDS("kv class=cache"));

	rig_put_many(rig, "kv/f", 8, 100);
	rig_put_many(rig, "saved", 40, 100);
	rig_fsync(rig, "saved0");
	wait_until(gauge_of(rig, unsaved_files) == 0);
	assert_ok(rig_put(rig, "recent", 1, MIB));
	remove_tree(rig->memory_dir);
	assert_ok(rig_put(rig, "new", 2, MIB));
	wait_until(!rig_locate(rig, "saved0").memory_bytes && !rig_has(rig, "kv/f0"));
	for (unsigned i = 0; i < 40; i++)
		wait_until(rig_verify(rig, strf("saved%u", i), i, 100) == 0);
	wait_until(gauge_of(rig, unsaved_files) == 0);
	assert_ok(rig_put(rig, "last", 3, MIB));
	rig_kill(rig);
	assert_ok(rig_verify(rig_start(rig), "recent", 1, MIB));
	assert_ok(rig_verify(rig, "new", 2, MIB));
	assert_ok(rig_verify(rig, "last", 3, MIB));
}

EngineTest(tmpfs, file_that_was_busy_when_the_folder_went_is_loaded_again)
{
	int loan;

	limit_descriptors();
	struct rig *rig = start_engine(.memory_parent = "/dev/shm");

	rig_put_many(rig, "f", 2, 100);
	rig_sync(rig);
	struct handle *reader = rig_opened(rig, "f0", O_RDONLY);

	assert_ok(engine_lend(reader, 0, &loan));
	engine_close(reader);
	remove_tree(rig->memory_dir);
	assert_ok(rig_put(rig, "new", 2, 100));
	wait_until(!rig_locate(rig, "f1").memory_bytes);
	assert_sys(close(loan));
	wait_until(!gauge_of(rig, memory_lent_bytes));
	rig_put_many(rig, "more", 40, 100);
	wait_until(rig_verify(rig, "f0", 0, 100) == 0);
}

/* Runs in the middle of a read of f0, whose page cannot be evicted meanwhile. */
static void lose_memory_file(void *rig, const void *data, size_t length)
{
	(void)data, (void)length;
	remove_tree(((struct rig *)rig)->memory_dir);
	rig_put_many(rig, "more", 40, 100);
	assert_error(rig_verify(rig, "f0", 0, 100), EIO);
	rig_sync(rig);
}

EngineTest(tmpfs, file_that_was_being_read_when_its_loss_was_noticed_is_loaded_again)
{
	limit_descriptors();
	struct rig *rig = start_engine(.memory_parent = "/dev/shm");

	assert_ok(rig_put(rig, "f0", 0, 100));
	rig_sync(rig);
	struct handle *reader = rig_opened(rig, "f0", O_RDONLY);

	assert_ok(engine_read(reader, &as_root, 0, 100, lose_memory_file, rig));
	engine_close(reader);
	wait_until(rig_verify(rig, "f0", 0, 100) == 0);
}

/* Reading through a mapping would allocate the holes, for which there is no room. */
EngineTest(tmpfs, that_is_full_still_lets_a_sparse_page_be_read)
{
	require_root();
	struct rig *rig = start_engine(0);
	struct handle *file = rig_opened(rig, "f", O_RDWR | O_CREAT);

	assert_ok(rig_write_at(file, 1, MIB, 100));
	fill_tmpfs(rig, 0);
	assert_that(reads_as_zeros(file, 0, MIB));
	assert_ok(rig_close(file));
}

static int stat_briefly(struct rig *rig)
{
	struct attributes found;

	return engine_resolve(rig->engine, within(MILLISECOND), ENGINE_ROOT, "f", &found);
}

static void stat_before_copy(void *rig)
{
	assert_error(background_result(background_start(stat_briefly, rig)), ETIMEDOUT);
}

/* An append's copy can take seconds if it has to wait for eviction. */
EngineTest(tmpfs, a_caller_who_waits_for_an_answered_append_can_give_up)
{
	struct rig *rig = start_engine(0);
	struct handle *file = rig_opened(rig, "f", O_WRONLY | O_CREAT);

	assert_ok(engine_write_behind(file, &as_root, 0, "x", 1, stat_before_copy, rig));
	assert_ok(rig_close(file));
}
